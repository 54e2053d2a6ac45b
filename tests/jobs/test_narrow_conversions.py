"""A narrow type hides no fault of a conversion, and what it costs raises no alarm."""

import warnings

import converters
import numpy as np
import onnx
import pytest
from converters import with_weight
from helpers import model, run_plain
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import (
    KQuantWeightOnlyQuantConfig,
    MatMulNBitsQuantizer,
)

import onnxcheck
from onnxcheck.report import terminal
from onnxcheck.testing import assert_same_model

WIDTH = 128
RNG = np.random.default_rng(0)
SAMPLES = [{"x": RNG.normal(size=(16, WIDTH)).astype(np.float32)} for _ in range(3)]
WEIGHTS = {name: RNG.standard_t(5, (WIDTH, WIDTH)) / 14 for name in ("w1", "w2")}
WEIGHTS |= {"gain": RNG.uniform(0.5, 1.5, WIDTH), "shift": RNG.normal(0, 0.1, WIDTH), "heat": np.array(1.0)}
BODY = """
    normed = LayerNormalization (x, gain, shift)
    first = MatMul (normed, w1)
    active = Tanh (first)
    second = MatMul (active, w2)
    logits = Mul (second, heat)
    y = Softmax (logits)
"""
# Seven bits of weights saturate on no CPU.
SEVEN_BITS = {"activation_type": QuantType.QUInt8, "reduce_range": True, "per_channel": True}


def with_weights(proto, weights):
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in weights.items()
    )
    return proto


def network(body=BODY, **weights):
    return with_weights(model(f"(float[16, {WIDTH}] x) => (float[16, {WIDTH}] y)", body), WEIGHTS | weights)


@pytest.fixture
def convert(tmp_path):
    def run(converter, proto, samples=SAMPLES, **options):
        onnx.save(proto, source := tmp_path / "source.onnx")
        return onnx.load(converter(source, tmp_path / "target.onnx", samples, **options))

    return run


def four_bits(proto, **options):
    quantizer = MatMulNBitsQuantizer(proto, block_size=32, **options)
    quantizer.process()
    return quantizer.model.model


def only_finding(original, converted, sample=SAMPLES[0], **options):
    [finding] = onnxcheck.compare(original, converted, sample, **options).findings
    return finding


def scaled(index, factor):
    def change(array):
        changed = array.reshape(WIDTH, -1).copy()
        changed[index] *= factor
        return changed.reshape(array.shape)

    return change


@pytest.mark.parametrize(
    ("changed", "culprit"),
    [
        ({"heat": 1.004}, "logits"),
        ({"gain": WEIGHTS["gain"] * 1.004}, "normed"),
        ({"body": BODY.replace("LayerNormalization", "LayerNormalization <epsilon = 1e-4>")}, "normed"),
        ({"w2": WEIGHTS["w2"] * 1.004}, "second"),
    ],
    ids=["temperature", "gain", "epsilon", "weight"],
)
@pytest.mark.parametrize(
    ("converter", "options"),
    [(converters.float16, {}), (converters.qdq, SEVEN_BITS | {"op_types_to_quantize": ["MatMul"]})],
    ids=["float16", "int8"],
)
def test_a_change_below_the_error_of_the_type_is_found(convert, converter, options, changed, culprit):
    assert_same_model(network(), convert(converter, network(), **options), SAMPLES[0])
    assert only_finding(network(), convert(converter, network(**changed), **options)).nodes == [culprit]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("w1_scales", scaled(..., 1.03), "is about 1.0"),
        ("w1_scales", scaled(5, -1), "is negated in channel 5"),
        ("w1_scales", scaled((5, 2), 2), "in block 2 of channel 5"),
        ("w1_zero_points", lambda points: points + np.uint8(0x11), "wrong zero point"),
    ],
    ids=["all scales", "a channel", "a block", "zero points"],
)
def test_a_wrong_parameter_of_four_bits_is_named(name, change, cause):
    finding = only_finding(network(), with_weight(four_bits(network(), is_symmetric=False), name, change))
    assert finding.nodes == ["first"]
    assert cause in finding.cause


def test_a_factor_on_one_input_channel_is_found_though_it_has_no_scale_of_its_own():
    finding = only_finding(network(), four_bits(network(w2=scaled(7, 1.3)(WEIGHTS["w2"]))))
    assert finding.nodes == ["second"]
    assert "in channel 7" in finding.cause


def test_a_wrong_scale_is_found_in_weights_that_the_oracle_cannot_read():
    """Blocks that run on from one row to the next are not read."""
    quantizer = MatMulBnb4Quantizer(network(), MatMulBnb4Quantizer.NF4, block_size=2 * WIDTH)
    quantizer.process()
    assert "coarse" in {
        note.kind for note in assert_same_model(network(), quantizer.model.model, SAMPLES[0]).notes
    }
    damaged = with_weight(quantizer.model.model, "w2_absmax", lambda scales: scales * 1.15)
    assert only_finding(network(), damaged).nodes == ["second"]


def test_a_quantiser_may_search_for_its_scales(tmp_path):
    onnx.save(network(), source := tmp_path / "source.onnx")
    assert_same_model(source, four_bits(str(source), algo_config=KQuantWeightOnlyQuantConfig()), SAMPLES[0])


@pytest.mark.parametrize("bits", [4, 8])
def test_factors_may_move_between_a_normalisation_and_a_weight_if_they_cancel(convert, bits):
    """That is what SmoothQuant and AWQ do."""

    def quantized(proto):
        return four_bits(proto) if bits == 4 else convert(converters.qdq, proto, **SEVEN_BITS)

    factors = np.random.default_rng(1).uniform(0.6, 1.6, WIDTH)
    divided = {name: WEIGHTS[name] / factors for name in ("gain", "shift")}
    multiplied = {"w1": WEIGHTS["w1"] * factors[:, None]}
    assert_same_model(network(), quantized(network(**divided, **multiplied)), SAMPLES[0])
    assert "normed" in only_finding(network(), quantized(network(**divided))).nodes
    assert "first" in only_finding(network(), quantized(network(**multiplied))).nodes


def test_a_folded_channel_whose_codes_are_all_zero_is_no_finding(convert):
    rng, signature = np.random.default_rng(0), "(float[1, 64, 6, 6] x) => (float[1, 16, 6, 6] y)"
    weight, gain = rng.normal(size=(16, 64, 1, 1)), np.where(np.arange(16) == 3, 0.002, 1.0)
    constants = {"w": weight, "gain": gain, "zero": np.zeros(16), "one": np.ones(16)}
    body = "c = Conv (x, w) y = BatchNormalization <epsilon = 0.0> (c, gain, zero, zero, one)"
    original = with_weights(model(signature, body), constants)
    folded = with_weights(model(signature, "y = Conv (x, w)"), {"w": weight * gain[:, None, None, None]})
    sample = {"x": rng.uniform(3, 4, (1, 64, 6, 6)).astype(np.float32)}
    unsigned = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    assert_same_model(original, convert(converters.qdq, folded, [sample], **unsigned), sample)


def test_a_relu_is_left_to_a_range_only_if_that_starts_at_zero(convert):
    """ONNX Runtime's QOperator format also drops a Relu whose input has a second reader, and so negative codes."""

    def pair(last):
        body = f"first = MatMul (x, w1) active = Relu (first) second = MatMul (active, w2) y = {last}"
        return network(body), convert(
            converters.qdq, network(body), **SEVEN_BITS, quant_format=QuantFormat.QOperator
        )

    assert_same_model(*pair("Tanh (second)"), SAMPLES[0])
    original, converted = pair("Add (second, first)")
    if any(node.op_type == "Relu" for node in converted.graph.node):
        pytest.skip("the quantiser has fixed this fault")
    finding = only_finding(original, converted)
    assert (finding.nodes, finding.cause) == (["active"], "Relu was dropped")


def test_a_wrong_weight_is_blamed_and_not_the_relu_that_its_range_stands_for(convert):
    body = "first = MatMul (x, w1) active = Relu (first) y = MatMul (active, w2)"
    damaged = convert(converters.qdq, network(body, w1=WEIGHTS["w1"] * 1.1), **SEVEN_BITS)
    assert "first" in only_finding(network(body), damaged).nodes


@pytest.mark.parametrize(("name", "culprit"), [("w2", "y"), ("shift", "moved")])
def test_a_constant_that_became_zero_is_found_though_its_step_is_huge(convert, name, culprit):
    body = "first = MatMul (x, w1) moved = Add (first, shift) y = MatMul (moved, w2)"
    converter = converters.dynamic if name == "w2" else converters.qdq
    finding = only_finding(network(body), convert(converter, network(body, **{name: 0 * WEIGHTS[name]})))
    assert (finding.nodes, "is zero" in finding.cause) == ([culprit], True)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_a_quantised_input_is_not_taken_for_its_normalisation(convert, form):
    body = """
        square = Mul (x, x) mean = ReduceMean (square, last) root = Sqrt (mean)
        unit = Div (x, root) scaled = Mul (unit, gain) y = Add (scaled, x)
    """
    original = with_weights(
        model("(float[4, 2048] x) => (float[4, 2048] y)", body, constants="int64[1] last = {-1}"),
        {"gain": np.linspace(0.5, 1.5, 2048)},
    )
    sample = {"x": np.random.default_rng(0).normal(size=(4, 2048)).astype(np.float32)}
    assert_same_model(
        original,
        convert(converters.qdq, original, [sample], quant_format=form, activation_type=QuantType.QUInt8),
        sample,
    )


def test_a_single_quantised_result_may_be_a_step_off(convert):
    def classifier(weight):
        proto = model(
            f"(float[1, {WIDTH}] x) => (float[1, 1] y)", "logit = MatMul (x, w) y = Sigmoid (logit)"
        )
        return with_weights(proto, {"w": weight})

    rows, weight = [{"x": row[None]} for row in SAMPLES[0]["x"]], 3 * WEIGHTS["w1"][:, :1]
    assert_same_model(
        classifier(weight), convert(converters.qdq, classifier(weight), rows, **SEVEN_BITS), rows[:6]
    )
    damaged = convert(converters.qdq, classifier(1.05 * weight), rows, **SEVEN_BITS)
    assert only_finding(classifier(weight), damaged, rows[0]).nodes == ["logit"]


def test_an_embedding_may_share_its_product_with_a_weight_by_channel(tmp_path):
    proto = model(f"(int64[4] ids) => (float[4, {WIDTH}] y)", "e = Gather (w1, ids) y = MatMul (e, w2)")
    onnx.save(
        with_weights(proto, {name: WEIGHTS[name] for name in ("w1", "w2")}), source := tmp_path / "a.onnx"
    )
    quantize_dynamic(source, target := tmp_path / "b.onnx", per_channel=True, reduce_range=True)
    assert_same_model(source, target, {"ids": np.arange(4)})


def test_a_weight_that_is_nearly_symmetric_is_not_taken_for_its_transpose():
    nearly_identity = {name: np.eye(WIDTH) + WEIGHTS[name] / 10 for name in ("w1", "w2")}
    assert_same_model(network(**nearly_identity), four_bits(network(**nearly_identity)), SAMPLES[0])


def test_a_sequence_may_be_narrowed_but_not_changed():
    def splitting(kind, op):
        return model(f"({kind}[4, 8] x) => (seq({kind}[1, 8]) y)", f"t = {op} (x) y = SplitToSequence (t)")

    assert_same_model(splitting("float", "Tanh"), splitting("float16", "Tanh"))
    assert only_finding(splitting("float", "Tanh"), splitting("float16", "Erf"), None).nodes == ["t"]


def test_a_quantised_original_may_be_quantised_again_but_not_changed(convert):
    original = convert(converters.qdq, network(), SAMPLES[:1], **SEVEN_BITS)
    assert_same_model(original, convert(converters.qdq, network(), **SEVEN_BITS), SAMPLES[0])
    damaged = convert(converters.qdq, network(w2=WEIGHTS["w2"] * 1.1), **SEVEN_BITS)
    assert "second" in only_finding(original, damaged).nodes


def test_a_bias_that_dynamic_quantisation_splits_off_is_no_finding(convert):
    rng, signature = (
        np.random.default_rng(0),
        "(float[1, 32, 40] x, float[1, 1, 40] m) => (float[1, 29, 40] y)",
    )
    constants = {"w": rng.normal(0, 0.2, (29, 32, 1)), "b": rng.normal(0, 0.01, 29)}
    original = with_weights(
        model(signature, "c = Conv (x, w, b) kept = Mul (c, m) y = Tanh (kept)"), constants
    )
    sample = {"x": rng.normal(size=(1, 32, 40)).astype(np.float32), "m": np.ones((1, 1, 40), np.float32)}
    assert_same_model(original, convert(converters.dynamic, original), sample)


def test_an_epsilon_that_underflows_is_blamed_and_not_the_division():
    def normalising(kind, epsilon):
        body = "square = Mul (x, x) safe = Add (square, epsilon) root = Sqrt (safe) y = Div (x, root)"
        return model(f"({kind}[4] x) => ({kind}[4] y)", body, constants=f"{kind} epsilon = {{{epsilon}}}")

    with warnings.catch_warnings(action="error"):
        sample = {"x": np.float32([0, 1, 2, 3])}
        finding = only_finding(normalising("float", "1e-8"), normalising("float16", "0"), sample)
    assert finding.nodes == ["safe"]
    assert "is 0.0, and was 1e-08" in finding.cause


def test_a_cast_that_kept_its_old_type_is_blamed():
    original = model("(float[4] x, int64[4] m) => (float[4] y)", "f = Cast <to = 1> (m) y = Mul (x, f)")
    converted = model("(float16[4] x, int64[4] m) => (float16[4] y)", "f = Cast <to = 1> (m) y = Mul (x, f)")
    converted.graph.value_info.append(onnx.helper.make_tensor_value_info("f", onnx.TensorProto.FLOAT16, [4]))
    finding = only_finding(original, converted, None)
    assert finding.nodes == ["f"]
    assert "still converts to FLOAT" in finding.cause


@pytest.mark.parametrize("between", ["Identity", "Concat <axis = 0>"])
def test_float16_models_with_identical_outputs_have_no_error(between):
    def cosine(body):
        proto = model("(float16[8, 16] x) => (float16[8, 16] y)", f"phase = Mul (x, k) {body}")
        proto.graph.initializer.append(numpy_helper.from_array(np.float16(701), "k"))
        return proto

    original, converted = cosine(f"same = {between} (phase) y = Cos (same)"), cosine("y = Cos (phase)")
    sample = {"x": np.random.default_rng(0).normal(size=(8, 16)).astype(np.float16)}
    np.testing.assert_array_equal(run_plain(original, sample), run_plain(converted, sample))
    for other in (original, converted):
        assert assert_same_model(original, other, sample, max_error=0).end_to_end[0].relative_error == 0


def test_a_large_error_on_a_pass_names_the_top_k_that_reorders():
    def selecting(scores):
        body = f"{scores} top, at = TopK (scores, k) y = Gather (boxes, at)"
        constants = "int64[1] k = {20}, float three = {3}, float seven = {7}, float both = {21}"
        proto = model("(float[200] x) => (float[20] y)", body, constants=constants)
        return with_weights(proto, {"boxes": np.random.default_rng(0).normal(size=200)})

    original = selecting("half = Mul (x, three) scores = Mul (half, seven)")
    sample = {"x": np.float32(1.7) + np.arange(200, dtype=np.float32) * np.float32(2**-23)}
    report = assert_same_model(original, selecting("scores = Mul (x, both)"), sample)
    [note] = [note for note in report.notes if note.kind == "accuracy"]
    assert (note.nodes, "TopK" in note.message) == (["top"], True)


def test_a_large_error_of_quantised_sites_has_its_reason_and_a_budget_its_own_title():
    converted = four_bits(network())
    [note] = assert_same_model(network(), converted, SAMPLES[0]).notes
    assert "2 sites in int4 add up" in note.message

    report = onnxcheck.compare(network(), converted, SAMPLES[0], max_error=0.001)
    text = terminal.render(report).plain
    assert [finding.max_error for finding in report.findings] == [0.001]
    assert "misses --max-error 0.001" in text
    assert "wrong values" not in text
    assert report.remedy.weight_share == pytest.approx(2 * WIDTH / (2 * WIDTH + 2), abs=0.001)
    assert "99.2% of the weights" in text


def test_a_result_of_zeros_proves_nothing_in_float16():
    signature = "(float[3] x) => (float[3] y)"
    original = model(signature, "y = Relu (x)")
    converted = model(signature, "h = Cast <to = 10> (x) r = Relu (h) y = Cast <to = 1> (r)")
    dead, live = ({"x": np.float32([-1, -2, last])} for last in (-3, 3))
    report = onnxcheck.compare(original, converted, dead)
    assert report.verdict == "inconclusive" and "vacuous" in [note.kind for note in report.notes]
    assert_same_model(original, converted, [dead, live])
