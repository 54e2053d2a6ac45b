import json

import ml_dtypes
import numpy as np
import pytest
from custom_op_support import VECTORS

from onnxcheck.numerics.tolerance import compare

# (type, expected, actual, the original's verdict)
DELIBERATE = {
    # NaN matches NaN.
    *((dtype, "nan", "nan", False) for dtype in ("float32", "float64")),
    # An infinity matches only itself.
    *(
        (dtype, *pair, True)
        for dtype in ("float32", "float64")
        for pair in [("inf", "-inf"), ("inf", "1.0"), ("1.0", "-inf")]
    ),
    # The tolerance is not rounded to float32.
    ("float64", "0.0", "1e-05", False),
    ("float64", "1e+44", "-1e+44", True),
    ("float64", "1e-50", "1.000001e-50", False),
}


def test_the_original_is_followed_except_in_its_defects():
    differences = set()
    for row in json.loads((VECTORS / "parallel_check.json").read_text())["rows"]:
        parse = float if "float" in row["dtype"] else int
        e, a = (np.array([parse(row[side])], row["dtype"]) for side in ("expected", "actual"))
        if (compare(e, a, atol=row["atol"], rtol=row["rtol"]) is None) != row["ok"]:
            differences.add((row["dtype"], row["expected"], row["actual"], row["ok"]))
    assert differences == DELIBERATE


def test_the_count_is_true_and_the_worst_is_furthest_beyond_its_tolerance():
    expected = np.float32([1000] * 20 + [1]).reshape(3, 7)
    found = compare(expected, expected + np.float32([1] * 20 + [0.5]).reshape(3, 7), atol=0, rtol=1e-5)
    assert (found.count, len(found.first), found.first[8].index) == (21, 10, [1, 1])
    assert (found.worst.index, found.worst.got, found.worst.right, found.special) == (
        [2, 6],
        "1.5",
        "1.0",
        False,
    )


@pytest.mark.parametrize(
    "dtype",
    ["?", "u1", "i8", "f2", "c8", object, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4],
)
@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_every_type(dtype, shape):
    one, zero = np.ones(shape, dtype), np.zeros(shape, dtype)
    assert compare(one, one, atol=0, rtol=0) is None
    assert compare(one, zero, atol=1e-5, rtol=1e-5).worst.index == [0] * len(shape)


def test_integers_are_exact_whatever_the_tolerance():
    expected = np.array([2**60, -(2**63)])
    found = compare(expected, np.array([2**60 + 1, 2**63 - 1]), atol=9, rtol=9)
    assert (found.count, found.worst.index) == (2, [1])


def test_a_nan_is_the_worst():
    found = compare(np.float32([1, 1]), np.float32([1e30, np.nan]), atol=0, rtol=0.1)
    assert (found.count, found.worst.got, found.special) == (2, "nan", True)


def test_the_sign_of_zero_counts_on_request():
    zero, nan = np.float32([0, np.nan]), np.float32([-0.0, -np.nan])
    assert compare(zero, nan, atol=1, rtol=1) is None
    found = compare(zero, nan, atol=1, rtol=1, signed_zeros=True)
    assert (found.count, found.special) == (1, True)
