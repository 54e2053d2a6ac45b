import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from onnxcheck.errors import InputError
from onnxcheck.numerics import rules

VECTORS = Path(__file__).parents[1] / "data" / "vectors"
TYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4m3": ml_dtypes.float8_e4m3fn,
    "fp8e5m2": ml_dtypes.float8_e5m2,
}


def rows(name):
    return json.loads((VECTORS / f"{name}.json").read_text())["rows"]


def floats(texts, dtype=np.float64):
    return np.array([float(text) for text in texts]).astype(dtype)


def test_every_mode_agrees_with_the_verify_library():
    def verdict(row):
        rule = rules.from_parameters(row["mode"], row["params"])
        actual = floats(row["actual"], TYPES[row["dtype"]])
        return rule.verify(floats(row["reference"]), actual, floats(row["bound"] or ["0"]))

    assert [row for row in rows("tosa_modes") if verdict(row) != row["ok"]] == []


@pytest.mark.parametrize(
    ("column", "strict", "bound"),
    [("strict", True, 1), ("current", False, 1), ("current_nan_bound", False, np.nan)],
)
def test_fp_special_agrees_with_the_verify_library(column, strict, bound):
    def verdict(row):
        dtype = np.dtype(TYPES[row["dtype"]])
        actual = np.array([row["actual_bits"]], f"u{dtype.itemsize}").view(dtype)
        return rules.FpSpecial(strict).verify(floats([row["reference"]]), actual, bound)

    assert [row for row in rows("fp_special") if row[column] not in (None, verdict(row))] == []


def test_a_wrong_shape_or_no_elements_fails():
    assert not rules.Exact().verify(np.ones((2, 3)), np.ones((3, 2), np.float32))
    assert not rules.Exact().verify(np.ones(0), np.ones(0, np.float32))


def test_integers_are_exact_in_every_mode():
    assert rules.Ulp(4).passes(np.array([2**60, 1]), np.array([2**60 + 1, 1])).tolist() == [False, True]


def test_dot_product_limits_the_variance_and_on_tosa_data_the_mean():
    ones = np.ones(1000)
    one_ulp_up = np.nextafter(np.ones(1000, np.float32), 2)  # an error of 2 units
    assert rules.DotProduct(ksb=1).passes(ones, one_ulp_up, ones).all()
    assert not rules.DotProduct(ksb=1).verify(ones, one_ulp_up, ones)
    assert rules.DotProduct(ksb=4).verify(ones, one_ulp_up, ones)
    assert not rules.DotProduct(ksb=4, s=3).verify(ones, one_ulp_up, ones)


@pytest.mark.parametrize(
    ("op_type", "function"),
    [
        ("Exp", np.exp),
        ("Log", np.log),
        ("Tanh", np.tanh),
        ("Cos", np.cos),
        ("Sin", np.sin),
        ("Pow", np.power),
    ],
)
def test_published_limits_admit_float32_and_refuse_a_one_percent_error(op_type, function):
    inputs = [np.linspace(0.1, 0.9, 50, dtype=np.float32)] * function.nin
    reference = function(*(x.astype(np.float64) for x in inputs))
    error = rules.published_error(op_type, inputs, reference, np.dtype(np.float32))
    assert rules.within(reference, function(*inputs), error).all()
    assert not rules.within(reference, function(*inputs) * np.float32(1.01), error).any()


@pytest.mark.parametrize(
    ("mode", "parameters", "named"),
    [("ulps", {}, "ulps"), ("ulp", {}, "`ulp`"), ("ulp", {"ulp": "-1"}, "`ulp`"), ("exact", {"n": 2}, "`n`")],
)
def test_bad_parameters_are_named(mode, parameters, named):
    with pytest.raises(InputError, match=named):
        rules.from_parameters(mode, parameters)
