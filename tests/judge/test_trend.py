"""An error that follows the values is a finding whatever the limit, and rounding that does so is none."""

import ml_dtypes
import numpy as np
import pytest
from judged_regions import Case, normal
from real_sized_ops import real_sized, scaled, shifted

from onnxcheck.numerics.precision import unit_roundoff

HALF = np.float16
WIDE_LIMITS = [
    *("Softmax", "Softmax of one row", "LayerNormalization", "LpNormalization", "ReduceMean", "CumSum"),
    *("DFT", "Erf", "Acos", "Sin"),
]
BLOCK = """p = MatMul(x, w) s = Add(p, skip) m = ReduceMean(s, last) d = Sub(s, m) q = Mul(d, d)
    v = ReduceMean(q, last) r = Sqrt(v) y = Div(d, r)"""


def message(judgement):
    assert judgement.symptom.wrong_side == "candidate"
    return judgement.symptom.message


@pytest.mark.parametrize("op", WIDE_LIMITS)
@pytest.mark.parametrize(("dtype", "size"), [(HALF, 0.02), (HALF, -0.02), (np.float32, 1e-3)])
def test_a_factor_is_found_whatever_the_published_limit(op, dtype, size):
    case, right = real_sized(op, dtype)
    assert case.judge(right, right, screen=False).status == "pass"
    assert f"were scaled by 1{size:+}" in message(case.judge(scaled(right, size), right))


@pytest.mark.parametrize("op", ["Softmax", "LayerNormalization", "ReduceMean", "Tanh"])
@pytest.mark.parametrize("dtype", [HALF, ml_dtypes.bfloat16])
@pytest.mark.parametrize("damage", [scaled, shifted])
def test_four_roundings_of_a_narrow_type_are_found(op, dtype, damage):
    case, right = real_sized(op, dtype)
    assert case.judge(damage(right, 4 * unit_roundoff(dtype)), right).symptom.wrong_side == "candidate"


def test_an_offset_is_named():
    case = Case("y = Sin(x)", x=normal(100))
    assert message(case.judge(case.run() + np.float32(2e-4))).endswith("were shifted by +0.0002")


def test_a_lone_sum_is_held_to_less_than_two_per_cent():
    case = Case("y = ReduceMean(x)", x=np.abs(normal(50_000, dtype=HALF)))
    assert case.judge(scaled(case.run(), 0.02)).status == "fail"


def block_in_float16(x, w, skip, last, product=1.0, mean=1.0):
    """Rounds every node's result, as a GPU does."""
    p = (x.astype("f") @ w.astype("f") * product).astype(HALF)
    s = p + skip
    d = s - (s.mean(-1, "f", keepdims=True) * mean).astype(HALF)
    return d / np.sqrt((d * d).mean(-1, "f", keepdims=True).astype(HALF))


@pytest.mark.parametrize(
    ("fault", "subject"), [("product", "a product"), ("mean", "the result of ReduceMean")]
)
def test_a_factor_on_an_inner_node_is_found_within_the_bounds(fault, subject):
    inputs = {"x": normal(64, 256), "w": normal(256, 96, scale=0.006), "skip": normal(64, 96) + 0.1}
    case = Case(BLOCK, last=np.array([-1]), **{name: x.astype(HALF) for name, x in inputs.items()})
    assert case.judge(block_in_float16(**case.inputs), screen=False).status == "pass"
    found = message(case.judge(block_in_float16(**case.inputs, **{fault: 1.02})))
    assert f"as if {subject} were scaled by 1+0.02" in found


def test_a_cast_to_float32_does_not_hide_the_float16_before_it():
    x = normal(1, 512, scale=0.5, dtype=HALF)
    case = Case("s = Softmax(x) y = Cast <to = 1> (s)", x=x)
    powers = np.exp(x.astype("f") - x.max()).astype(HALF)
    assert case.judge((powers / summed_in_float16(powers, 1)).astype("f")).status == "pass"
    assert "scaled by 1+0.02" in message(case.judge(scaled(case.run(), 0.02)))


def test_a_term_that_rounding_absorbs_is_no_factor():
    x = normal(4096, scale=0.1, dtype=HALF)
    case = Case("s = Add(x, big) y = Sub(s, big)", x=x, big=HALF([256]))
    assert case.judge(x + HALF(256) - HALF(256), x).status == "pass"


@pytest.mark.parametrize("seed", range(8))
def test_a_scalar_that_was_rounded_is_no_factor(seed):
    a, x = HALF([1.1]) + normal(1, seed=seed, scale=0.01, dtype=HALF), normal(4096, dtype=HALF)
    case = Case("q = Mul(a, a) k = Sub(q, b) y = Mul(x, k)", x=x, a=a, b=HALF([1.15]))
    assert case.judge(x * (a * a - HALF(1.15)), screen=False).status == "pass"


def test_the_tail_of_a_fitted_function_is_no_factor():
    x = HALF(-13) + normal(4096, scale=0.3, dtype=HALF)
    case = Case("y = Sigmoid(x)", x=x)
    right = 1 / (1 + np.exp(-x.astype(np.float64)))
    assert case.judge((right + 4e-7).astype(HALF), right.astype(HALF)).status == "pass"


def summed_in_float16(x, lanes):
    total = np.zeros((len(x), lanes), HALF)
    for terms in x.reshape(len(x), -1, lanes).swapaxes(0, 1):
        total += terms
    return total.sum(-1, "f", keepdims=True).astype(HALF)


@pytest.mark.parametrize("rows", [1, 2, 4, 64])
@pytest.mark.parametrize("seed", range(4))
def test_the_factors_that_a_float16_accumulator_gives_to_rows_are_no_finding(rows, seed):
    x = normal(rows, 512, seed=seed, scale=0.5, dtype=HALF)
    powers = np.exp(x.astype("f") - x.max(-1, keepdims=True)).astype(HALF)
    assert Case("y = Softmax(x)", x=x).judge(powers / summed_in_float16(powers, 1)).status == "pass"


def test_a_float16_accumulator_is_named_and_a_factor_is_not_taken_for_one():
    x = np.abs(normal(32, 8192, dtype=HALF))
    case = Case("y = ReduceSum(x, last)", x=x, last=np.array([-1]))
    assert message(case.judge(summed_in_float16(x, 1))).endswith("as from a float16 accumulator")
    assert "accumulator" not in message(case.judge(scaled(case.run(), 0.98 - 1)))
    short = Case("y = ReduceSum(x, last)", x=x[:, :512], last=np.array([-1]))
    [note] = short.judge(summed_in_float16(x[:, :512], 1)).notes
    assert note.message.endswith("as from a float16 accumulator")


@pytest.mark.parametrize(("dtype", "size"), [(HALF, 0.02), (np.float32, 1e-3)])
def test_a_factor_is_found_without_an_oracle_and_noise_of_its_size_is_unjudged(dtype, size):
    x = normal(1000, dtype=dtype)
    case = Case("y = my.Op(x)", x=x)
    symptom = case.judge(scaled(x, size), x).symptom
    assert symptom.wrong_side == "unknown" and symptom.message.endswith(f"scaled by 1+{size}")
    assert case.judge(scaled(x, size * normal(1000, seed=1)), x).status == "unjudged"


def test_the_small_results_of_a_float16_sigmoid_are_judged():
    case = Case("y = Sigmoid(x)", x=normal(4096, scale=3, dtype=HALF))
    right = case.run()
    assert case.judge(np.where(right < 1e-3, 0, right)).status == "fail"
