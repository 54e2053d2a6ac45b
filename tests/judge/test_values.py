import ml_dtypes
import numpy as np
import pytest
from judged_regions import Case, normal

from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.values import judge_values
from onnxcheck.oracle import slicing


def blamed(judgement):
    return judgement.symptom and (judgement.symptom.wrong_side, judgement.symptom.kind)


def kinds(judgement):
    return {note.kind for note in judgement.notes}


def one_term_at_a_time(x, w):
    result = np.zeros((x.shape[0], w.shape[1]), x.dtype)
    for k in range(x.shape[1]):
        result += x[:, k, None] * w[k]
    return result


LAYER_NORM = """m = ReduceMean(s, last) d = Sub(s, m) q = Mul(d, d) v = ReduceMean(q, last)
    e = Constant <value_float = 1e-12> () ve = Add(v, e) r = Sqrt(ve) y = Div(d, r)"""


def matmul(terms=1536, dtype=np.float32):
    return Case(
        "y = MatMul(x, w)", x=normal(48, terms, dtype=dtype), w=normal(terms, 64, scale=0.05, dtype=dtype)
    )


def conv_block(channels=512):
    return Case(
        "c = Conv <pads = [1, 1, 1, 1]> (x, w) n = BatchNormalization(c, g, b, mean, var) y = Relu(n)",
        x=np.maximum(normal(1, channels, 8, 8), 0),
        w=normal(32, channels, 3, 3, scale=0.02),
        g=normal(32, seed=1),
        b=normal(32, seed=2),
        mean=normal(32, seed=3),
        var=normal(32, seed=4) ** 2 + 0.5,
    )


def residual_block():
    return Case(
        "p = MatMul(x, w) a = Add(p, b) s = Add(a, skip)" + LAYER_NORM,
        x=normal(48, 1536),
        w=normal(1536, 384, scale=0.012),
        b=normal(384, scale=0.1),
        skip=normal(48, 384),
        last=np.array([-1]),
    )


def masked_scores():
    mask = np.where(np.arange(64) < 20, 0, -1e4).astype(np.float32)
    return Case("p = MatMul(x, w) y = Add(p, mask)", x=normal(48, 32), w=normal(32, 64), mask=mask)


def matmul_chain():
    body = (
        "t0 = Identity(x)" + "".join(f" t{i + 1} = MatMul(t{i}, v)" for i in range(7)) + " y = MatMul(t7, w)"
    )
    return Case(body, x=normal(16, 128), v=normal(128, 128, scale=0.09), w=normal(128, 128, seed=1))


@pytest.mark.parametrize("make", [matmul, conv_block, residual_block, masked_scores, matmul_chain])
def test_weights_that_are_off_by_1e_5_are_found_on_the_right_side(make):
    case = make()
    good, bad = case.run(), case.run(w=case.inputs["w"] * np.float32(1 + 1e-5))
    assert case.judge(good, screen=False).status == "pass"
    assert blamed(case.judge(bad)) == ("candidate", "value")
    assert blamed(case.judge(good, expected=bad)) == ("reference", "value")
    assert case.judge(bad).lower_precision is None


def test_random_errors_of_1e_5_are_found():
    case = matmul()
    assert blamed(case.judge(case.run() * (1 + normal(48, 64, scale=1e-5)))) == ("candidate", "value")


@pytest.mark.parametrize("make", [matmul, conv_block, residual_block, matmul_chain])
def test_one_wrong_element_is_found_and_shown(make):
    case = make()
    bad = case.run()
    place = np.unravel_index(np.argsort(bad, None)[-100], bad.shape)
    bad[place] *= 1.002
    judgement = case.judge(bad)
    assert judgement.symptom.worst.index == list(place)
    assert judgement.symptom.message.startswith(f"1 of {bad.size:,} elements")
    assert judgement.lower_precision is None


@pytest.mark.parametrize(
    ("x", "w"),
    [
        (normal(8, 4096), normal(4096, 64)),
        (np.abs(normal(8, 4096)), np.abs(normal(4096, 64))),
        (np.full((8, 4096), 0.1), np.full((4096, 64), 0.7)),
        (1 + normal(8, 4096, scale=0.01), np.sin(np.outer(np.arange(4096), np.arange(1, 65)) * np.pi / 2048)),
        (normal(8, 4096) + 3e3 * np.isin(np.arange(4096), [0, 4095]), normal(4096, 64)),
    ],
    ids=["random", "positive", "constant", "ordered", "outliers"],
)
def test_the_least_accurate_order_of_summation_is_healthy(x, w):
    case = Case("y = MatMul(x, w)", x=x.astype(np.float32), w=w.astype(np.float32))
    judgement = case.judge(one_term_at_a_time(**case.inputs), screen=False)
    assert (judgement.status, judgement.notes) == ("pass", ())


def winograd(x, w):
    """F(4x4, 3x3) of Lavin and Gray, in float32, with a padding of 1."""
    points = np.array([0, 1, -1, 2, -2.0])
    g = np.vstack([np.vander(points, 3, True) / [[4], [-6], [-6], [24], [24]], [0, 0, 1]]).astype("f")
    a = np.vstack([np.vander(points, 4, True), [0, 0, 0, 1]]).T.astype("f")
    b = np.float32([[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
                    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]])  # fmt: skip
    tiles = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (6, 6), (1, 2))
    tiles = a @ np.einsum("mcij,chwij->mhwij", g @ w @ g.T, b @ tiles[:, ::4, ::4] @ b.T) @ a.T
    return tiles.transpose(0, 1, 3, 2, 4).reshape(1, len(w), *x.shape[2:])


@pytest.mark.parametrize("channels", [4, 64, 512])
def test_winograd_is_at_most_a_note(channels):
    x, w = np.maximum(normal(1, channels, 16, 16), 0), normal(32, channels, 3, 3)
    x[..., :6] = 0
    assert Case("y = Conv <pads = [1, 1, 1, 1]> (x, w)", x=x, w=w).judge(winograd(x, w)).status == "pass"


def test_folding_batch_normalization_is_healthy():
    case = conv_block(64)
    x, w, g, b, mean, var = case.inputs.values()
    factor = g / np.sqrt(var + np.float32(1e-5))
    folded = Case(
        "c = Conv <pads = [1, 1, 1, 1]> (x, w, b) y = Relu(c)",
        x=x,
        w=w * factor[:, None, None, None],
        b=b - mean * factor,
    )
    judgement = case.judge(folded.run(), screen=False)
    assert (judgement.status, judgement.notes) == ("pass", ())


@pytest.mark.parametrize("body", [LAYER_NORM, "y = LayerNormalization <epsilon = 1e-12> (s, ones)"])
@pytest.mark.parametrize("offset", [0, 3, 30])
def test_a_variance_in_one_pass_is_healthy_and_a_wrong_epsilon_is_not(body, offset):
    s = normal(64, 384) + np.float32(offset)
    case = Case(body, s=s, last=np.array([-1]), ones=np.ones(384, "f"))
    mean = s.mean(-1, keepdims=True)
    variance = (s * s).mean(-1, keepdims=True) - mean * mean
    assert case.judge((s - mean) / np.sqrt(variance)).status == "pass"
    epsilon = np.float32(3e-5 * (1 + offset**2))
    assert blamed(case.judge((s - mean) / np.sqrt(variance + epsilon))) == ("candidate", "value")


def narrowed(x, precision):
    if precision == "tf32":
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return x.astype({"f16": np.float16, "bf16": ml_dtypes.bfloat16}[precision]).astype(np.float32)


@pytest.mark.parametrize("precision", ["tf32", "f16", "bf16"])
def test_a_lower_precision_is_named_unless_it_is_declared(precision):
    case = matmul(384)
    result = case.run(**{name: narrowed(x, precision) for name, x in case.inputs.items()})
    result = result if precision == "tf32" else narrowed(result, precision)
    assert case.judge(result).lower_precision == precision
    assert case.judge(result, candidate=precision, screen=False).status == "pass"
    assert case.judge(result * np.float32(1.05), candidate=precision).status == "fail"


@pytest.mark.parametrize("make", [matmul, conv_block, residual_block])
@pytest.mark.parametrize("size", [1e-4, 1e-3, 1e-2])
def test_a_wrong_factor_is_not_taken_for_a_lower_precision(make, size):
    case = make()
    judgement = case.judge(case.run(w=case.inputs["w"] * np.float32(1 + size)))
    assert judgement.status == "fail" and judgement.lower_precision is None


def test_float16_is_held_to_a_few_ulps_and_narrow_accumulators_are_a_note():
    case = matmul(384, np.float16)
    assert blamed(case.judge(case.run() * np.float16(1.003))) == ("candidate", "value")
    judgement = case.judge(one_term_at_a_time(**case.inputs))
    assert (judgement.status, kinds(judgement)) == ("pass", {"accuracy"})


def test_overflow_in_float16_is_allowed_but_not_required():
    case = Case("s = Mul(x, x) y = Sqrt(s)", x=np.float16([300, 2]))
    assert case.judge(np.float16([np.inf, 2]), np.float16([300, 2])).status == "pass"
    assert blamed(case.judge(np.float16([300, np.inf]), np.float16([300, 2]))) == ("candidate", "special")


def test_an_edge_accepts_both_outcomes_only_where_rounding_reaches_it():
    case = Case(
        "r = Reciprocal(a) q = Mul(r, b) y = Floor(q)", a=np.float32([41, 41]), b=np.float32([41, 50])
    )
    assert case.judge(np.float32([0, 1]), np.float32([1, 1])).status == "pass"
    assert blamed(case.judge(np.float32([1, 0]), np.float32([1, 1]))) == ("candidate", "value")


def test_a_tie_is_open_only_between_rounded_values():
    x = np.float32([[0.3, 0.3, 0.1]])
    rounded, given = (
        Case("t = Tanh(x) y = ArgMax <axis = 1> (t)", x=x),
        Case("y = ArgMax <axis = 1> (x)", x=x),
    )
    assert rounded.judge(np.array([[1]])).status == "pass"
    assert (
        blamed(rounded.judge(np.array([[2]])))
        == blamed(given.judge(np.array([[1]])))
        == ("candidate", "value")
    )


def test_one_ulp_is_a_fault_in_data_movement():
    case = Case("y = Transpose(x)", x=normal(30, 40))
    bad = case.run()
    bad[3, 4] = np.nextafter(bad[3, 4], 9)
    assert blamed(case.judge(bad)) == ("candidate", "value")


def test_the_sign_of_zero_is_a_fault_in_selection_and_left_to_the_whole_model_in_arithmetic():
    x, plus, minus = np.float32([-0.0, 1]), np.float32([0.0, 1]), np.float32([-0.0, 1])
    selection = Case("y = Where(c, x, x)", c=np.array([True, False]), x=x)
    assert blamed(selection.judge(minus, plus)) == ("reference", "special")
    judgement = Case("y = Mul(x, k)", x=x, k=np.float32([1])).judge(plus, minus)
    assert (judgement.status, judgement.zero_sign.wrong_side) == ("pass", "candidate")


def test_shapes_types_and_special_values_are_exact():
    case = Case("y = Log(x)", x=np.float32([[-1, 0, 2]]))
    good = case.run()
    assert blamed(case.judge(good.T)) == ("candidate", "shape")
    assert blamed(case.judge(good.astype(np.float64))) == ("candidate", "dtype")
    assert blamed(case.judge(np.nan_to_num(good, neginf=-np.inf))) == ("candidate", "special")
    assert blamed(case.judge(np.nan_to_num(good, nan=np.nan))) == ("candidate", "special")


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y = Div(x, x)", np.int32([0, 1])),
        ("y = Mul(x, x)", np.int32([2**20, 1])),
        ("y = Mul(x, x)", np.int64([2**40, 1])),
        ("y = Cast <to = 6> (x)", np.float32([np.nan, 1])),
        ("y = Cast <to = 6> (x)", np.float32([2**31, 1])),
        ("y = Relu(x)", np.float32([np.nan, 1])),
    ],
)
def test_what_the_spec_leaves_open_is_a_note(body, x):
    case = Case(body, x=x)
    dtype = case.region.outputs[0].dtype.numpy()
    judgement = case.judge(np.array([7, 1], dtype), np.array([0, 1], dtype))
    assert (judgement.status, kinds(judgement)) == ("pass", {"unspecified"})
    assert case.judge(np.array([7, 2], dtype), np.array([0, 1], dtype)).status == "fail"


def test_a_published_limit_makes_a_note():
    case = Case("y = Sin(x)", x=normal(100))
    noise = np.sign(normal(100, seed=1))
    judgement = case.judge(case.run() + 2e-4 * noise)
    assert (judgement.status, kinds(judgement)) == ("pass", {"accuracy"})
    assert case.judge(case.run() + 2e-3 * noise).status == "fail"


def test_without_an_oracle_only_a_gross_difference_fails():
    x = normal(100)
    case = Case("y = my.Op(x)", x=x)
    assert case.judge(x.copy(), x).status == "pass"
    assert case.judge(x * np.float32(1.0001), x).status == "unjudged"
    assert blamed(case.judge(x * np.float32(1.1), x)) == ("unknown", "value")
    assert blamed(case.judge(x[1:], x)) == ("unknown", "shape")


def test_a_gross_difference_does_not_pass_on_wide_bounds():
    chain = matmul_chain()
    body = "t0 = Identity(x)" + "".join(f" t{i + 1} = MatMul(t{i}, v)" for i in range(8)) + " y = Round(t8)"
    case = Case(body, **chain.inputs)
    assert case.judge(case.run(), screen=False).status == "pass"
    assert case.judge(case.run() + 1).status == "unjudged"


def test_a_fault_that_both_sides_share_needs_the_oracle_as_reference():
    case = matmul(64)
    bad = case.run() * np.float32(1.01)
    assert case.judge(bad, bad).status == "pass"
    assert blamed(case.judge(bad, bad, screen=False)) == ("both", "value")
    assert blamed(case.judge(bad, -bad)) == ("both", "value")
    assert blamed(judge_values(case.region, case.inputs, None, [bad], Policy())) == ("candidate", "value")
    assert blamed(judge_values(case.region, case.inputs, [bad], None, Policy())) == ("reference", "value")


def test_fixed_tolerances_replace_the_bounds():
    case = matmul(64)
    bad = case.run() * np.float32(1.001)
    assert case.judge(bad, rtol=1e-2).status == "pass"
    assert blamed(case.judge(bad, atol=1e-6)) == ("candidate", "value")
    assert blamed(case.judge(one_term_at_a_time(**case.inputs), atol=0.0, rtol=0.0)) == ("unknown", "value")


@pytest.mark.parametrize(
    ("x", "word"), [([-1, -2], "all NaN"), ([0, 0], "all zero"), ([], "empty"), ([0, 1], None)]
)
def test_a_vacuous_pass_is_called_out(x, word):
    case = Case("y = Sqrt(x)", x=np.float32(x))
    vacuous = case.judge(case.run()).vacuous
    assert word in vacuous if word else not vacuous


def test_sequences_are_judged_tensor_by_tensor():
    x = normal(4)
    case = Case("y = SequenceConstruct(x, x)", x=x)
    assert blamed(case.judge([x, -x])) == ("candidate", "value")
    assert blamed(case.judge([x])) == ("candidate", "shape")


@pytest.mark.parametrize(
    ("body", "sliced"),
    [
        ("p = MatMul(x, w) s = Add(p, b) y = Softmax(s)", True),
        ("t = Transpose <perm = [0, 2, 1]> (x) y = MatMul(x, t)", True),
        ("m = ReduceMean(x) y = Sub(x, m)", False),
        ("s = Softmax <axis = 0> (x) t = Softmax <axis = 1> (s) y = Softmax(t)", False),
    ],
)
def test_slices_give_the_verdict_of_the_whole(monkeypatch, body, sliced):
    case = Case(body, x=normal(6, 40, 40), w=normal(40, 40, scale=0.1), b=normal(40, 1))
    bad = case.run()
    bad[1, 2, 3] += 0.1
    bad[5, 30, 7] += 5
    whole = case.judge(bad).symptom
    monkeypatch.setattr(slicing, "SLICE_ELEMENTS", 1000)
    assert (len(list(slicing.slices(case.region, case.inputs, [[bad]]))) > 1) == sliced
    parts = case.judge(bad).symptom
    assert (parts.wrong_side, parts.message, parts.worst.index) == ("candidate", whole.message, [5, 30, 7])
    assert parts.relative_error == pytest.approx(whole.relative_error)
