import numpy as np
import pytest
from custom_op_support import assert_same, call

from onnxcheck.custom_ops import parallel_check
from onnxcheck.custom_ops.parallel_check import mismatches

X = np.float32([[1, -2, np.nan], [np.inf, 0, 1e6]])


def join(expected, actual, **attributes):
    return call("ParallelCheck", [*expected, *actual], [x.dtype for x in expected], **attributes)


def test_a_mismatch_is_logged_and_the_expected_values_go_on(caplog):
    expected, actual = [X, np.zeros((5, 5))], [X, np.arange(25.0).reshape(5, 5) * 1e-5]
    for got, right in zip(join(expected, actual), expected, strict=True):
        assert_same(got, right)
    [record] = caplog.records
    lines = record.getMessage().splitlines()
    assert record.name == "onnxcheck"
    assert lines[0] == "ParallelCheck 'node': output 1: 23 of 25 elements out of tolerance"
    assert lines[1] == "  [0, 2]: got 2e-05, expected 0.0"
    assert len(lines) == 12 and lines[-1].startswith("  worst [4, 4]")


def test_failfast_fails_the_run_only_on_a_mismatch(caplog):
    join([X], [X * np.float32(1 + 5e-6)], failfast=1)
    assert not caplog.records
    with pytest.raises(Exception, match="3 of 6 elements"):
        join([X], [X * np.float32(1.001)], failfast=1)


@pytest.mark.parametrize(
    ("actual", "kind"),
    [(X.reshape(3, 2), "shape"), (X.astype("f8"), "dtype"), (X * 2, "value"), (np.nan_to_num(X), "special")],
)
def test_symptoms(actual, kind):
    [symptom] = mismatches([X, X], [X, actual], {})
    assert (symptom.kind, symptom.output, symptom.wrong_side) == (kind, "1", "unknown")


def test_no_pairs_pass():
    assert parallel_check.parallel_check() == ()


def test_a_tolerance_means_its_decimal_and_not_the_nearest_float32():
    join([np.float64([0])], [np.float64([1e-5])], atol=1e-5, failfast=1)
    assert mismatches([np.float64([0])], [np.float64([1.0000001e-5])], {"atol": np.float32(1e-5)})


@pytest.mark.parametrize(
    ("mode", "passes"),
    [
        ("exact", False),
        ("ulp:ulp=1", False),
        ("ulp:ulp=2", True),
        ("abs_error:base_bound=1", False),
        ("abs_error:base_bound=1,bound=1", True),
        ("fp_special:strict=true", True),
        ("dot_product:ksb=2,bound=1", False),  # each element passes, but not their variance
        ("dot_product:ksb=16,bound=1", True),
    ],
)
def test_tosa_modes(mode, passes):
    expected = np.ones(4, np.float16)
    assert (mismatches([expected], [expected + np.float16(2**-9)], {"mode": mode}) == []) == passes


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"atol": -1.0}, "`atol`"), ({"rtol": np.nan}, "`rtol`"), ({"mode": "ulp:ulps=1"}, "`ulps`")],
)
def test_a_bad_attribute_is_an_error(attributes, message):
    with pytest.raises(Exception, match=message):
        join([X], [X], **attributes)


def test_an_odd_number_of_inputs_is_an_error():
    with pytest.raises(Exception, match="N expected"):
        join([X], [X, X])


def test_a_region_that_was_judged_is_not_compared_again():
    parallel_check.judged_regions.messages[1] = "region 1 is wrong"
    assert_same(join([X], [X + 1], region=0, failfast=1)[0], X)
    with pytest.raises(Exception, match="region 1 is wrong"):
        join([X], [X], region=1, failfast=1)
