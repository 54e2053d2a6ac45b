"""The layers around a language model's attention: weights of a few bits, experts, gates and states."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from against_runtime import bounds, check, codes, label, node, normal, run
from converters import with_weight
from helpers import model, need_backend
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnxcheck
from onnxcheck.cases.catalogue import CaseSelection
from onnxcheck.graph.load import load
from onnxcheck.graph.region import Region
from onnxcheck.judge.case import case_policy
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.values import judge_values
from onnxcheck.oracle.evaluate import right_values
from onnxcheck.testing import assert_same_model

X, SCORES = normal(6, 32), normal(6, 4)
UP, DOWN = normal(4, 64, 32, scale=0.2), normal(4, 32, 32, scale=0.2)
GATED = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
IDS = np.int32([[1, 0, 3], [2, 2, 1]])
STEP, ZERO = np.float32(0.01), np.uint8(120)
MICROSOFT = '"": 21, "com.microsoft": 1'


def scales(*shape):
    return np.abs(normal(*shape, scale=0.02)) + np.float32(0.01)


def quantized_experts(*more, blocks=(), **attributes):
    up, down = (codes(4, 64, 16), scales(4, 64, *blocks)), (codes(4, 32, 16), scales(4, 32, *blocks))
    return node("ms.QMoE", X, SCORES, *up, None, *down, None, None, None, None, *more, **GATED | attributes)


def accepts(case, *results):
    return all(x.contains(result).all() for x, result in zip(bounds(case), results, strict=False))


HEALTHY = [
    node("ms.GatherBlockQuantized", codes(4, 32), np.int64([3, -4, 4, -5]), scales(4, 2), block_size=32),
    node("ms.GatherBlockQuantized", codes(4, 12), IDS, scales(4, 3), codes(4, 1), bits=2, block_size=16),
    node("ms.MatMulBnb4", X, codes(80), scales(3), K=32, N=5, block_size=64, quant_type=0),
    node(
        "ms.MatMulNBits",
        *(X, codes(5, 2, 8), scales(5, 2), None, np.int32([0, 1] * 16)),
        K=32,
        N=5,
        block_size=16,
    ),
    node("ms.MatMulNBits", X, codes(0, 2, 8), scales(0), None, None, normal(5), K=32, N=5, block_size=16),
    node("ms.MoE", X, SCORES, UP, normal(4, 64), DOWN, normal(4, 32), swiglu_limit=0.7, **GATED),
    node("ms.MoE", X, SCORES, UP[:, :32], None, DOWN, activation_type="silu", k=3),
    quantized_experts(codes(4, 32), codes(4, 16)),
    quantized_experts(codes(4, 64, 1), codes(4, 32, 1), blocks=[2], block_size=16),
    quantized_experts(None, None, None, np.abs(normal(6, 4, seed=1))),
    node(
        "ms.QEmbedLayerNormalization",
        *(
            IDS,
            IDS % 2,
            codes(4, 16),
            codes(3, 16),
            codes(2, 16),
            codes(16),
            codes(16)[::-1],
            np.sign(IDS + 1),
        ),
        *[STEP] * 5,
        *[ZERO] * 5,
        outputs=2,
    ),
    node("ms.QLinearSoftmax", codes(3, 2, 5), STEP, ZERO, np.float32(1 / 256), np.uint8(0), axis=1, opset=22),
]
HEALTHY[-1][0].graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 11))


@pytest.mark.parametrize("case", HEALTHY, ids=label)
def test_the_runtime_is_accepted_and_a_fault_is_not(case):
    check(case, 1e-3)


def test_experts_that_tie_leave_only_their_token_open():
    scores = SCORES.copy()
    scores[2] = 3, 1, 1, 0
    [y] = bounds(node("ms.MoE", X, scores, UP, None, DOWN, **GATED))
    assert y.free.any(1).tolist() == [False, False, True, False, False, False]


def test_a_gate_may_be_interleaved_concatenated_or_a_layer_of_its_own():
    [y] = run(node("ms.MoE", X, SCORES, UP, None, DOWN, **GATED))
    gate, linear = UP[:, ::2], UP[:, 1::2]
    joined = np.concatenate([gate, linear], 1)
    assert accepts(node("ms.MoE", X, SCORES, joined, None, DOWN, **GATED | {"swiglu_fusion": 2}), y)
    assert accepts(
        node("ms.MoE", X, SCORES, gate, None, DOWN, None, linear, **GATED | {"swiglu_fusion": 0}), y
    )
    assert not accepts(node("ms.MoE", X, SCORES, joined, None, DOWN, **GATED), y)


def test_linear_attention_stays_tight_over_a_long_sequence():
    keys = normal(1, 300, 16)
    keys /= np.linalg.norm(keys, axis=2, keepdims=True)
    gates = -np.abs(normal(1, 300, 1, scale=0.01)), np.full((1, 300, 1), 0.9, "f")
    inputs = normal(1, 300, 32), keys, normal(1, 300, 8), None, *gates
    check(node("ms.LinearAttention", *inputs, q_num_heads=2, kv_num_heads=1, outputs=2))


def test_a_quantised_lstm_may_round_its_input_and_its_state():
    def lstm(step):
        weights = codes(2, 8, 24, dtype="i1", high=63), codes(2, 6, 24, dtype="i1", high=63)
        grid = np.full((2, 24), step, "f"), np.zeros((2, 24), "i1")
        inputs = normal(9, 2, 8), *weights, normal(2, 48), *[None] * 4, *grid, *grid
        return node("ms.DynamicQuantizeLSTM", *inputs, hidden_size=6, direction="bidirectional", outputs=3)

    assert accepts(lstm(0.01), *run(lstm(0.01)))
    assert not accepts(lstm(0.01), *run(lstm(0.011)))


def test_ops_without_a_cpu_kernel_agree_with_their_standard_spelling():
    image, filters, weights = normal(1, 3, 6, 6), normal(4, 3, 3, 3), normal(32, 5)
    [y] = run(node("Conv", image, filters, strides=[1, 2]))
    last = [np.moveaxis(x, 1, -1) for x in (image, filters, y)]
    assert accepts(node("ms.NhwcConv", *last[:2], strides=[1, 2]), last[2])
    assert accepts(node("ms.GemmFastGelu", X, weights), *run(node("ms.FastGelu", X @ weights)))

    eights = weights.T.astype(ml_dtypes.float8_e4m3fn)
    real = eights.astype("f") * scales(5, 2).repeat(16, 1)
    assert accepts(
        node("ms.MatMulBlockQuantizedFp8Weight", X, eights, scales(5, 2), block_size=16), X @ real.T
    )
    fours = np.full((5, 16), 0xB7, "u1"), np.uint8([[0x38, 0x40]] * 5), np.float32(0.5)  # 6, -1.5; 1, 2
    real = np.tile(np.float32([6, -1.5]), 16) * np.float32([0.5, 1]).repeat(16)
    assert accepts(node("ms.MatMulBlockQuantizedFp4Weight", X, *fours), (X @ real)[:, None].repeat(5, 1))


@pytest.mark.parametrize(("level", "size"), [(0, 1e-4), (1, 1e-4), (2, 0.005), (3, 0.03), (4, 0.03)])
def test_a_wrong_factor_is_found_at_every_accuracy_level(level, size):
    body = f"y = com.microsoft.MatMulNBits <K=512, N=64, block_size=32, accuracy_level={level}> (x, w, s)"
    proto = stored(
        model("(float[8, 512] x) => (float[8, 64] y)", body, opsets=MICROSOFT),
        w=codes(64, 16, 16),
        s=scales(64, 16),
    )
    feed = {"x": normal(8, 512)}
    assert onnxcheck.check(proto, feed, reference="oracle", candidate="cpu").verdict == "pass"
    [finding] = onnxcheck.check(proto, feed, candidate=f"faulty:op=MatMulNBits,size={size}").findings
    assert finding.wrong_side == "candidate"


def stored(proto, **weights):
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return proto


def cause_of_wrong_scales(original, converted, name, feed):
    """The conversion is sound, and with scales that are 7% too large it is not."""
    assert_same_model(original, converted, feed)
    damaged = with_weight(converted, name, lambda x: x * 1.07)
    [finding] = onnxcheck.compare(original, damaged, feed).findings
    return finding.cause


def four_bits(weights, block):
    """Bytes of two codes around 8, and a scale for each block of the last axis."""
    blocks = weights.reshape(*weights.shape[:-1], -1, block)
    steps = np.abs(blocks).max(-1) / 7
    held = (np.rint(blocks / steps[..., None]) + 8).astype("u1").reshape(weights.shape)
    return held[..., ::2] | held[..., 1::2] << 4, steps


def embedding():
    signature = "(int32[2, 3] ids) => (float[2, 3, 64] y)"
    return stored(model(signature, "y = Gather (table, ids)", opsets=MICROSOFT), table=normal(50, 64))


@pytest.mark.parametrize("symmetric", [False, True])
def test_compare_reads_a_quantised_embedding(symmetric):
    quantizer = MatMulNBitsQuantizer(
        embedding(), block_size=32, is_symmetric=symmetric, op_types_to_quantize=("Gather",)
    )
    quantizer.process()
    cause = cause_of_wrong_scales(embedding(), quantizer.model.model, "table_scales", {"ids": IDS})
    assert "is about 1.0" in cause


def test_compare_reads_an_embedding_that_is_tied_to_a_product():
    body = "rows = Reshape (packed, shape) y = com.microsoft.GatherBlockQuantized <block_size=32> (rows, ids, steps)"
    packed, steps = four_bits(normal(50, 64), 32)
    converted = model("(int32[2, 3] ids) => (float[2, 3, 64] y)", body, opsets=MICROSOFT)
    stored(converted, packed=packed.reshape(50, 2, 16), shape=np.int64([50, 32]), steps=steps)
    assert "is about 1.0" in cause_of_wrong_scales(embedding(), converted, "steps", {"ids": IDS})


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_compare_reads_the_levels_of_bitsandbytes(kind):
    def product():
        return stored(model("(float[6, 64] x) => (float[6, 64] y)", "y = MatMul (x, w)"), w=normal(64, 64))

    quantizer = MatMulBnb4Quantizer(product(), kind, block_size=32)
    quantizer.process()
    assert "is about 1.0" in cause_of_wrong_scales(
        product(), quantizer.model.model, "w_absmax", {"x": normal(6, 64)}
    )


def test_compare_reads_quantised_experts():
    def experts(op, inputs, **weights):
        settings = 'activation_type="swiglu", swiglu_fusion=1, k=2, normalize_routing_weights=1'
        settings += ", expert_weight_bits=8" * (op == "QMoE")
        body = f"y = com.microsoft.{op} <{settings}> (x, scores, {inputs})"
        return stored(
            model("(float[6, 32] x, float[6, 4] scores) => (float[6, 32] y)", body, opsets=MICROSOFT),
            **weights,
        )

    a, b = (np.abs(x).max(2) / 127 for x in (UP, DOWN))
    up, down = ((np.rint(x / steps[..., None]) + 128).astype("u1") for x, steps in ((UP, a), (DOWN, b)))
    original = experts("MoE", 'up, "", down', up=UP, down=DOWN)
    converted = experts("QMoE", 'up, a, "", down, b', up=up, a=a, down=down, b=b)
    assert "is about 1.0" in cause_of_wrong_scales(original, converted, "b", {"x": X, "scores": SCORES})


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = LSTM <hidden_size=32> (x, w, r)", (1, 128, 32)),
        ("y = com.microsoft.Attention <num_heads=2> (x, w, bias)", (32, 96)),
    ],
    ids=["DynamicQuantizeLSTM", "QAttention"],
)
def test_compare_reads_dynamically_quantised_layers(body, shape, tmp_path):
    original = model(
        f"(float[2, 6, 32] x) => (float[2, {'1, ' * (len(shape) - 2)}6, 32] y)", body, opsets=MICROSOFT
    )
    others = {"r": normal(*shape, scale=0.2, seed=1)} if "LSTM" in body else {"bias": normal(96)}
    stored(original, w=normal(*shape, scale=0.2), **others)
    quantize_dynamic(
        onnx.load_from_string(original.SerializeToString()), tmp_path / "q.onnx", reduce_range=True
    )
    converted = onnx.load(tmp_path / "q.onnx")
    assert "is about 1.0" in cause_of_wrong_scales(original, converted, "w_scale", {"x": normal(2, 6, 32)})


OPS = [
    "Attention", "BiasGelu", "CausalConvWithState", "EmbedLayerNormalization", "FastGelu", "GatedAdd",
    "GatedRMSNorm", "GatherBlockQuantized", "GroupQueryAttention", "LinearAttention", "LinearAttentionGate",
    "MoE", "MultiHeadAttention", "QAttention", "QLinearSoftmax", "QLinearWhere", "QuickGelu", "RotaryEmbedding",
    "SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
]  # fmt: skip


def ids(ops, pattern):
    return [f"{'com.microsoft.' * (not op.startswith('Simplified'))}{op}-17/{pattern}" for op in ops]


def test_the_cpu_provider_passes_the_cases_of_these_ops():
    report = onnxcheck.conformance(cases=ids(OPS, "*/plain.*"), jobs=1)
    assert not report.findings
    assert {case.op_type for case in report.cases if case.status == "pass"} == set(OPS)


def test_the_cases_of_each_op_catch_a_fault():
    for case in CaseSelection(ids=ids([*OPS, "MatMulBnb4", "MatMulNBits", "QMoE"], "*/plain.1")).cases():
        data = case.build()
        region, feeds = Region.whole(load(data.model).model), dict(data.feeds)
        first, *others = right_values(region, feeds)
        damaged = first ^ 4 if first.dtype.kind != "f" else (first * 1.05).astype(first.dtype)
        assert judge_values(region, feeds, None, [damaged, *others], case_policy("f32")).symptom, case.id


def test_a_transposed_weight_is_read_as_the_schema_says():
    def product(x, **attributes):
        return node(
            "ms.MatMulBnb4", x, codes(80), scales(10), K=32, N=5, block_size=16, quant_type=1, **attributes
        )

    [weight] = run(product(np.eye(32, dtype="f")))
    assert accepts(product(X[:, :5], transB=0), X[:, :5] @ weight.T)


def test_webgpu_passes_the_cases_of_ops_that_have_no_cpu_kernel():
    ops = "BiasAdd", "BiasSplitGelu", "GroupNorm", "SkipGroupNorm"
    cases = [f"com.microsoft.{op}-*/float32/plain.[01]" for op in ops]
    report = onnxcheck.conformance(need_backend("webgpu"), cases=cases, jobs=1)
    assert {case.status for case in report.cases} == {"pass"}


@pytest.mark.parametrize("mask", [-np.inf, -1e9])
def test_masked_experts_make_no_tie(mask):
    scores = SCORES.copy()
    scores[:, 3] = mask
    case = node("ms.MoE", X, scores, UP, None, DOWN, **GATED)
    assert not bounds(case)[0].free.any()
    check(case, 1e-3)


@pytest.mark.parametrize("tied", [5, 6])
def test_a_result_that_is_left_wholly_open_is_vacuous(tied):
    scores = SCORES.copy()
    scores[:tied] = 3, 1, 1, 0
    proto, feed = case = node("ms.MoE", X, scores, UP, None, DOWN, **GATED)
    [y] = run(case)
    other = np.concatenate([2 * y[:tied], y[tied:]])
    judgement = judge_values(Region.whole(load(proto).model), feed, [y], [other], Policy())
    assert (judgement.status, bool(judgement.vacuous)) == ("pass", tied == len(scores))
