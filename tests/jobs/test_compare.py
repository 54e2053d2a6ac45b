"""A healthy conversion passes, and a damaged one fails at the damage and nowhere else."""

import json

import converters
import numpy as np
import onnx
import pytest
from converters import with_weight
from helpers import ROOT, cli, model, need_backend, real_model, run_plain, statuses
from onnx import numpy_helper

import onnxcheck
from onnxcheck.report import html
from onnxcheck.testing import assert_runs_correctly, assert_same_model

RNG = np.random.default_rng(0)
SAMPLES = [{"x": RNG.normal(size=(4, 16, 32)).astype(np.float32)} for _ in range(3)]
WEIGHTS = {f"w{k}": RNG.normal(0, 0.2, (32, 32)).astype(np.float32) for k in (1, 2, 3)}
WEIGHTS |= {name: RNG.uniform(0.5, 1.5, 32).astype(np.float32) for name in ("bias", "gain")}
BODY = """
    first = MatMul (x, w1)
    biased = Add (first, bias)
    active = LeakyRelu <alpha = 0.1> (biased)
    second = MatMul (active, w2)
    normed = LayerNormalization <epsilon = 1e-5> (second, gain)
    third = MatMul (normed, w3)
    y = Tanh (third)
"""


def network(body=BODY, **weights):
    proto = model("(float[n, 16, 32] x) => (float[n, 16, 32] y)", body)
    used = {name for node in proto.graph.node for name in node.input}
    proto.graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in (WEIGHTS | weights).items() if name in used
    )
    return proto


def renamed(proto):
    """No name inside is left, and the nodes' names have moved on by one."""
    names = [node.name for node in proto.graph.node]
    for node, name in zip(proto.graph.node, names[1:] + names[:1], strict=True):
        node.name = name
    return onnx.compose.add_prefix(proto, "t_", rename_nodes=False, rename_inputs=False, rename_outputs=False)


@pytest.fixture
def original(tmp_path):
    onnx.save(network(), path := tmp_path / "original.onnx")
    return path


def convert(converter, original, **options):
    return converter(original, original.with_name("converted.onnx"), SAMPLES, **options)


def true_error(original, converted, sample):
    [right], [got] = run_plain(original, sample), run_plain(converted, sample)
    return np.linalg.norm(got - right) / np.linalg.norm(right)


@pytest.mark.parametrize("name", ["optimized", "float16", "dynamic", "qdq", "qoperator", "four_bit"])
def test_a_healthy_conversion_passes_with_its_true_error(original, name):
    converted = convert(getattr(converters, name), original)
    report = assert_same_model(original, converted, SAMPLES)
    assert set(statuses(report).values()) == {"pass"}
    worst = max(true_error(original, converted, sample) for sample in SAMPLES)
    assert report.end_to_end[0].relative_error == pytest.approx(worst, rel=0.01, abs=1e-6)
    impacts = [site.impact for site in report.sites]
    assert impacts == sorted(impacts, reverse=True)
    assert bool(impacts) == (name != "optimized")


@pytest.mark.parametrize("disguise", [lambda proto: proto, renamed], ids=["same names", "other names"])
@pytest.mark.parametrize(
    ("damaged", "culprit", "cause"),
    [
        (lambda: network(w2=WEIGHTS["w2"] * np.float32(1.001)), "second", "'w2' is 1.001 times what it was"),
        (lambda: network(w1=WEIGHTS["w1"].T), "first", "is transposed"),
        (lambda: network(BODY.replace("0.1", "0.2")), "active", "alpha is 0.2, and was 0.1"),
        (lambda: network(BODY.replace("1e-5", "1e-3")), "normed", "epsilon is 0.001"),
        (lambda: network(BODY.replace("Tanh", "Erf")), "y", "Tanh became Erf"),
    ],
    ids=["weight", "transposed", "attribute", "epsilon", "op"],
)
def test_a_change_is_named_and_nothing_after_it_is_blamed(damaged, culprit, cause, disguise):
    [finding] = onnxcheck.compare(network(), disguise(damaged()), SAMPLES[0]).findings
    assert finding.nodes == [culprit]
    assert cause in finding.cause


def test_two_faults_are_two_findings():
    damaged = renamed(network(BODY.replace("Tanh", "Erf"), w1=WEIGHTS["w1"] * np.float32(1.01)))
    assert [x.nodes for x in onnxcheck.compare(network(), damaged, SAMPLES[0]).findings] == [["first"], ["y"]]


def test_a_wrongly_folded_node_is_told_from_a_dropped_one():
    original = ROOT / "models/tiny_cnn.onnxtxt"
    [folded] = onnxcheck.compare(original, ROOT / "models/tiny_cnn_folded.onnxtxt").findings
    assert folded.cause == "BatchNormalization was folded wrongly into Conv"
    without = network(BODY.replace("biased = Add (first, bias)", "").replace("(biased)", "(first)"))
    [dropped] = onnxcheck.compare(network(), without, SAMPLES[0]).findings
    assert dropped.cause == "Add was dropped"


def test_another_layout_is_no_finding():
    turned = "t = Transpose <perm = [0, 2, 1]> (biased) u = LeakyRelu <alpha = 0.1> (t) "
    turned += "active = Transpose <perm = [0, 2, 1]> (u)"
    converted = network(BODY.replace("active = LeakyRelu <alpha = 0.1> (biased)", turned))
    assert_same_model(network(), renamed(converted), SAMPLES[0])


def test_a_regrouped_product_is_no_finding_though_its_first_part_is_still_made():
    def products(last):
        signature = "(float[999] a, float[999] b, float[999] c) => (float[999] t, float[999] y)"
        return model(signature, f"t = Mul (a, b) {last}", constants="float k = {1.00001}")

    original = products("y = Mul (t, c)")
    assert_same_model(original, products("u = Mul (b, c) y = Mul (a, u)"))
    [finding] = onnxcheck.compare(original, products("u = Mul (b, c) v = Mul (u, k) y = Mul (a, v)")).findings
    assert finding.nodes == ["y"]


def test_a_change_inside_a_loop_is_found_there():
    def looping(op):
        body = f"""body = g (int64 i, bool go, float[4] v) => (bool on, float[4] w) {{
            on = Identity (go) s = Sin (v) w = {op} (s, x) }}"""
        return model(
            "(float[4] x) => (float[4] y)", f'y = Loop <{body}> (n, "", x)', constants="int64 n = {3}"
        )

    assert_same_model(looping("Add"), looping("Add"))
    [finding] = onnxcheck.compare(looping("Add"), looping("Sub")).findings
    assert (finding.nodes, finding.cause) == (["w"], "Add became Sub")


def test_an_overflow_in_float16_is_a_finding(tmp_path):
    body = "large = Mul (x, factor) back = Div (large, factor) y = Tanh (back)"
    onnx.save(network(body, factor=np.float32(50000)), original := tmp_path / "original.onnx")
    [finding] = onnxcheck.compare(original, convert(converters.float16, original), SAMPLES[0]).findings
    assert (finding.nodes, finding.kind) == (["large"], "special")
    assert "overflow float16" in finding.cause


@pytest.mark.parametrize(
    ("name", "change"),
    [("second_scale", lambda x: x / 10), ("second_zero_point", lambda x: x * 0 + 120)],
    ids=["scale", "zero point"],
)
def test_a_wrong_quantisation_parameter_is_found_at_its_node(original, name, change):
    damaged = with_weight(convert(converters.qdq, original), name, change)
    report = onnxcheck.compare(original, damaged, SAMPLES[0])
    assert [finding.nodes for finding in report.findings] == [["second"]]
    assert report.sites[0].nodes == ["second"]
    assert report.sites[0].clipped > 0.2


@pytest.mark.parametrize("name", ["dynamic", "qdq", "four_bit", "float16"])
def test_the_remedy_meets_the_budget_in_the_real_quantiser(original, name):
    converter = getattr(converters, name)
    budget = 0.7 * true_error(original, converted := convert(converter, original), SAMPLES[0])
    report = onnxcheck.compare(original, converted, SAMPLES[0], max_error=budget)
    assert report.verdict == "fail"
    assert 0 < len(report.remedy.nodes) < len(report.nodes)
    assert json.dumps(report.remedy.nodes).replace('"', "&#34;") in html.render(report).decode()
    cured = convert(converter, original, keep=report.remedy.nodes)
    assert true_error(original, cured, SAMPLES[0]) <= budget


def test_no_remedy_lists_names_that_the_model_lacks(tmp_path):
    unnamed = network()
    for node in unnamed.graph.node:
        node.name = ""
    onnx.save(unnamed, original := tmp_path / "original.onnx")
    report = onnxcheck.compare(original, convert(converters.dynamic, original), SAMPLES[0], max_error=0.005)
    assert report.remedy is None
    assert any("name the original's nodes" in note.message for note in report.notes)


@pytest.mark.parametrize("factor", [2, 10])
@pytest.mark.parametrize("name", ["qdq", "qoperator"])
def test_a_wrong_weight_before_a_folded_relu_is_one_finding(tmp_path, name, factor):
    body = "first = MatMul (x, w1) active = Relu (first) y = MatMul (active, w2)"
    onnx.save(network(body), original := tmp_path / "original.onnx")
    assert_same_model(original, converted := convert(getattr(converters, name), original), SAMPLES[0])
    damaged = with_weight(converted, "w1_scale", lambda x: x * factor)
    [finding] = onnxcheck.compare(original, damaged, SAMPLES[0]).findings
    assert finding.nodes[0] == "first"
    assert "clipped" not in finding.message


def test_a_large_mask_excuses_no_error_of_a_softmax_that_reads_it_in_float(tmp_path):
    def attention(axis):
        body = f"masked = Add (x, mask) share = Softmax <axis = {axis}> (masked) y = MatMul (share, w1)"
        path = tmp_path / f"{axis}.onnx"
        onnx.save(network(body, mask=np.float32([0] * 24 + [-1e4] * 8)), path)
        return path

    only = {"op_types_to_quantize": ["MatMul"]}
    assert_same_model(attention(2), convert(converters.qdq, attention(2), **only), SAMPLES[0])
    [finding] = onnxcheck.compare(
        attention(2), convert(converters.qdq, attention(1), **only), SAMPLES[0]
    ).findings
    assert finding.cause == "Softmax's axis is 1, and was 2"


def test_a_scale_is_too_large_only_if_no_sample_uses_its_codes(original):
    converted, faint = convert(converters.qdq, original), {"x": SAMPLES[0]["x"] / 50}
    assert_same_model(original, converted, [faint, SAMPLES[0]])
    damaged = with_weight(converted, "second_scale", lambda x: x * 50)
    [finding] = onnxcheck.compare(original, damaged, [faint, SAMPLES[0]]).findings
    assert finding.nodes == ["second"]


def test_a_changed_epsilon_is_found_under_float16(tmp_path):
    onnx.save(network(BODY.replace("1e-5", "2e-2")), damaged := tmp_path / "damaged.onnx")
    [finding] = onnxcheck.compare(network(), convert(converters.float16, damaged), SAMPLES[0]).findings
    assert finding.cause == "LayerNormalization's epsilon is 0.02, and was 1e-05"


@pytest.mark.parametrize(("narrow", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_narrowed_float64_model_is_held_to_the_bounds_of_its_new_type(narrow, dtype):
    weight = np.random.default_rng(0).normal(size=(8, 8))

    def layer(name, op, w):
        proto = model(f"({name}[4, 8] x) => ({name}[4, 8] y)", f"m = MatMul (x, w) y = {op} (m)")
        proto.graph.initializer.append(numpy_helper.from_array(w, "w"))
        return proto

    original = layer("double", "Sigmoid", weight)
    assert_same_model(original, layer(narrow, "Sigmoid", weight.astype(dtype)))
    report = onnxcheck.compare(original, layer(narrow, "Tanh", (weight * 1.05).astype(dtype)))
    assert [finding.nodes for finding in report.findings] == [["m"], ["y"]]


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("RandomNormalLike (x)", "RandomNormalLike <scale = 1.0, seed = 3.0> (x)", None),
        ("RandomNormalLike (x)", "RandomNormal <shape = [4]> ()", None),
        (
            "RandomNormalLike (x)",
            "RandomNormalLike <scale = 5.0> (x)",
            "RandomNormalLike's scale is 5, and was 1",
        ),
        ("RandomNormalLike (x)", "RandomUniformLike (x)", "RandomNormalLike became RandomUniformLike"),
        ("Dropout (x, p)", "Dropout (x, p, on)", "Dropout became random"),
        ("Dropout (x, p, on)", "Dropout (x, q, on)", "Dropout's constant ratio is 0.9, and was 0.5"),
    ],
)
def test_a_random_op_must_keep_its_distribution(before, after, cause):
    constants = "float p = {0.5}, float q = {0.9}, bool on = {1}"
    models = (
        model("(float[4] x) => (float[4] y)", f"r = {op} y = Add (x, r)", constants=constants)
        for op in (before, after)
    )
    assert [finding.cause for finding in onnxcheck.compare(*models).findings] == [cause] * bool(cause)


def test_a_site_that_fell_back_is_no_pass():
    both = model("(float[2, 3, 3] x) => (float[2] y)", "a = Abs (x) y = Det (a)")
    report = onnxcheck.compare(both, both, candidate=need_backend("webgpu"))
    assert statuses(report) == {"a": "pass", "y": "fallback"}


def test_the_mask_leaves_padding_out_of_the_error():
    def scaling(last):
        signature = "(float[1, 3, 2] x, int64[1, 3] mask) => (float[1, 3, 2] y, int64[1, 3] m)"
        constants = f"float[3, 1] w = {{1, 1, {last}}}"
        return model(signature, "y = Mul (x, w) m = Abs (mask)", constants=constants)

    feeds = {"x": np.ones((1, 3, 2), np.float32), "mask": np.array([[1, 1, 0]])}
    whole, masked = (
        onnxcheck.compare(scaling(1), scaling(2), feeds, outputs=["y"], mask=mask).end_to_end
        for mask in (None, "mask")
    )
    assert [x.relative_error for x in whole + masked] == [pytest.approx(3**-0.5), 0]


def test_renamed_inputs_are_matched_and_can_be_mapped():
    original = model("(float[4] a, float[4] b) => (float[4] y)", "y = Sub (a, b)")
    swapped = model("(float[4] q, float[4] p) => (float[4] z)", "z = Sub (p, q)")
    with pytest.raises(onnxcheck.InputError, match="--map"):
        onnxcheck.compare(original, swapped)
    assert_same_model(original, swapped, names={"a": "p", "b": "q"})


def test_inputs_that_cannot_match_give_both_signatures(tmp_path):
    onnx.save(model("(float[4] a) => (float[4] y)", "y = Abs (a)"), tmp_path / "a.onnx")
    onnx.save(
        model("(float[4] p, float[2] q) => (float[6] y)", "y = Concat <axis = 0> (p, q)"), tmp_path / "b.onnx"
    )
    done = cli("compare", "a.onnx", "b.onnx", cwd=tmp_path)
    assert done.returncode == 1
    assert "needs an input 'q', float[2]" in done.stdout
    done = cli("compare", "a.onnx", "b.onnx", "--map", "a=q", cwd=tmp_path)
    assert done.returncode == 2
    assert all(text in done.stderr for text in ("(a: float[4])", "(p: float[4], q: float[2])"))


def test_a_failed_assertion_starts_with_the_verdict_and_names_the_node():
    with pytest.raises(AssertionError, match=r"(?s)^fail: 1 finding.*Tanh became Erf"):
        assert_same_model(network(), network(BODY.replace("Tanh", "Erf")), SAMPLES[0])
    assert_runs_correctly(network(), SAMPLES[0])
    with pytest.raises(AssertionError, match=r"(?s)^fail: 1 finding.*--> second"):
        assert_runs_correctly(network(), SAMPLES[0], candidate="faulty:node=second")


def test_an_inconclusive_check_fails_the_assertion():
    with pytest.raises(AssertionError, match=r"^inconclusive"):
        assert_runs_correctly(model("(float[4] x) => (float[4] y)", "y = RandomUniformLike (x)"))


def test_a_quantised_resnet_passes_until_a_scale_is_too_small(tmp_path):
    original, feeds = real_model("resnet")
    converted = converters.qdq(original, tmp_path / "qdq.onnx", [feeds], per_channel=True)
    assert_same_model(original, converted, feeds)
    damaged = with_weight(converted, "layer2.1.conv2.out_scale", lambda x: x / 10)
    [finding] = onnxcheck.compare(original, damaged, feeds).findings
    assert finding.nodes == ["layer2.1.conv2"]


def test_the_cell_state_of_an_lstm_does_not_stand_for_its_hidden_state():
    def lstm(*outputs):
        proto = model(
            "(float[5, 2, 3] x) => (float[1, 2, 4] y)", "s = LSTM <hidden_size = 4> (x, w, r) y = Neg (s)"
        )
        proto.graph.node[0].output[:] = outputs
        rng = np.random.default_rng(0)
        proto.graph.initializer.extend(
            numpy_helper.from_array(rng.standard_normal((1, 16, size), np.float32), name)
            for name, size in (("w", 3), ("r", 4))
        )
        return proto

    assert_same_model(lstm("", "s", ""), lstm("", "s", ""), search=False)
    [finding] = onnxcheck.compare(lstm("", "s", ""), lstm("", "", "s"), search=False).findings
    assert "s" in finding.nodes


@pytest.mark.parametrize(
    ("before", "after", "is_wrong"),
    [
        ("r = Dropout (b, p, on)", "e = Exp (b) r = Dropout (e, p, on)", True),
        ("r = Bernoulli (b)", "r = Bernoulli (a)", True),
        ("e = Identity (b) r = Dropout (e, p, on)", "r = Dropout (b, p, on)", False),
        (
            "r = Dropout (b, p, on)",
            "h = Cast <to = 10> (b) d = Dropout (h, p, on) r = Cast <to = 1> (d)",
            False,
        ),
        (
            "r = Bernoulli (b)",
            "q = QuantizeLinear (b, step) e = DequantizeLinear (q, step) r = Bernoulli (e)",
            False,
        ),
        ("d = Bernoulli (p) r = Add (d, a)", "d = Bernoulli (step) r = Add (d, a)", True),
        (
            "e = LogSoftmax (b) d = Multinomial <sample_size = 8> (e) r = Cast <to = 1> (d)",
            "d = Multinomial <sample_size = 8> (b) r = Cast <to = 1> (d)",
            False,
        ),
    ],
    ids=[
        "another op",
        "another tensor",
        "no Identity",
        "float16",
        "quantised",
        "constant",
        "shifted",
    ],
)
def test_a_random_op_must_draw_from_the_same_values(before, after, is_wrong):
    constants = "float p = {0.1}, bool on = {1}, float step = {0.004}"
    models = (
        model(
            "(float[4, 8] x) => (float[4, 8] y)",
            f"a = Sigmoid (x) b = Cos (a) {draw} y = Add (r, b)",
            constants=constants,
        )
        for draw in (before, after)
    )
    report = onnxcheck.compare(*models, search=False)
    assert report.verdict == ("fail" if is_wrong else "pass")
    assert ["other values" in finding.cause for finding in report.findings] == [True] * is_wrong


def test_a_random_op_may_draw_from_its_values_in_another_order():
    bodies = "b = Dropout (a, p, on) y = Transpose (b)", "b = Transpose (a) y = Dropout (b, p, on)"
    signature, constants = "(float[4, 16] x) => (float[16, 4] y)", "float p = {0.5}, bool on = {1}"
    models = (model(signature, f"a = Relu (x) {body}", constants=constants) for body in bodies)
    assert not onnxcheck.compare(*models, search=False).findings
