"""ONNX Runtime's other ops for language models: weights of a few bits, fused normalisations, experts, gates."""

from typing import Any

import ml_dtypes
import numpy as np

from onnxcheck.cases.draw import Shape
from onnxcheck.cases.generators import generates
from onnxcheck.cases.ops.attention import FLOATS, ORDINARY
from onnxcheck.cases.ops.quantization import scales
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import span


def _bytes(d: Sketch, shape: Shape) -> Array:
    return d.uniform(shape, 0, 255, np.uint8)


def _with_stored_weights(d: Sketch, inputs: list[Any], fed: int = 1, **attributes: Any) -> None:
    """Adds the op with all but its first inputs as constants, which providers repack when they load it."""
    d.op(d.op_type, *map(d.input, inputs[:fed]), *inputs[fed:], **attributes)


@generates("com.microsoft.MatMulNBits", rounds=24, types=FLOATS, without=ORDINARY)
def matmul_n_bits(d: Sketch) -> None:
    bits, block, (rows, columns) = d.pick(2, 4, 4, 4, 8), d.pick(16, 32, 32, 64, 128), d.sizes(2)
    terms = d.pick(block, 128, 256, 2 * block + 8)
    columns, blocks = d.pick(columns, 16 * d.between(1, 3)), -(-terms // block)
    packed, real = _bytes(d, [columns, -(-blocks * bits // 8)]), d.uniform([columns, blocks], 0, 2**bits - 1)
    groups = d.random.permutation(np.arange(terms, dtype=np.int32) // block)  # as GPTQ's act-order gives
    inputs = [
        d.values([*d.pick([], [1], [2]), rows, terms]),
        _bytes(d, [columns, blocks, block * bits // 8]),
        scales(d, [columns, blocks], 0.5 / 2**bits, d.dtype),
        d.pick(None, None, packed, packed, real if bits == 4 else None),
        groups if bits == 4 and terms % block == 0 and d.chance(0.15) else None,
        d.pick(None, None, d.uniform([columns])),
    ]
    level = d.pick(None, 0, 1, 2, 3, 4, 4, 4)
    _with_stored_weights(d, inputs, K=terms, N=columns, accuracy_level=level, bits=bits, block_size=block)


@generates("com.microsoft.MatMulBnb4", rounds=4, types=FLOATS, without=ORDINARY)
def matmul_bnb4(d: Sketch) -> None:
    (rows, columns), terms, block = d.sizes(2), d.pick(16, 40, 64), d.pick(16, 32, 64)
    count, backward = terms * columns, d.chance(0.15)
    inputs = [
        d.values([rows, columns if backward else terms]),
        _bytes(d, [-(-count // 2)]),
        d.uniform([-(-count // block)], 0.1, 1),
    ]
    _with_stored_weights(
        d,
        inputs,
        K=terms,
        N=columns,
        block_size=block,
        quant_type=d.between(0, 1),
        transB=0 if backward else None,
    )


@generates("com.microsoft.GatherBlockQuantized", rounds=12, types=FLOATS, without=[*ORDINARY, "ties"])
def gather_block_quantized(d: Sketch) -> None:
    kind, block = np.dtype(d.pick(np.uint8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4)), d.pick(16, 32)
    is_packed, shape = kind == np.uint8, d.sizes(d.between(2, 3))
    bits = d.pick(2, 4, 4, 8) if is_packed else 4
    axis, blocked = (0, len(shape) - 1) if is_packed else d.several(2, 0, len(shape) - 1)
    shape[blocked] = d.pick(block, 2 * block, 3 * block, block + 8)
    blocks = [*shape[:blocked], -(-shape[blocked] // block), *shape[blocked + 1 :]]

    def codes(sizes: list[int]) -> Array:
        if is_packed:
            return _bytes(d, [*sizes[:-1], -(-sizes[-1] * bits // 8)])
        return d.uniform(sizes, *span(kind), kind)

    indices = d.uniform(d.sizes(d.between(1, 2)), d.pick(0, -shape[axis]), shape[axis] - 1, d.pick("i", "q"))
    d.op(
        d.op_type,
        codes(shape),
        d.input(indices),
        scales(d, blocks, dtype=d.dtype),
        d.maybe(codes(blocks)),
        bits=bits if is_packed else None,
        block_size=block,
        gather_axis=axis,
        quantize_axis=blocked,
    )


@generates(
    "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
    rounds=5,
    types=FLOATS,
    without=ORDINARY,
)
def skip_normalization(d: Sketch) -> None:
    *rows, width = shape = d.sizes(3)
    shifts = [d.maybe(d.uniform([width])) for _ in range(1 if "Simplified" in d.op_type else 2)]
    skip = d.values(d.pick(shape, shape, [1, rows[1], width]))
    outputs = d.pick(1, 4)
    d.node(d.values(shape), skip, d.uniform([width]), *shifts, epsilon=d.maybe(1e-5, 0.01), outputs=outputs)
    if outputs > 1:  # the sum, without the statistics that only training reads
        d.graph.node[0].output[1:3] = "", ""


@generates("SimplifiedLayerNormalization", rounds=3, types=FLOATS, without=ORDINARY)
def simplified_layer_normalization(d: Sketch) -> None:
    shape = d.shape(1, 3)
    d.node(
        d.values(shape), d.uniform(shape[-1:]), axis=d.maybe(-1, len(shape) - 1), epsilon=d.maybe(1e-6, 0.01)
    )


@generates("com.microsoft.EmbedLayerNormalization", rounds=3, types=FLOATS, without=ORDINARY)
def embed_layer_normalization(d: Sketch) -> None:
    (batch, length, width), has_segments = d.sizes(3), d.chance()
    d.result_types = [d.dtype, np.dtype(np.int32)]
    d.op(
        d.op_type,
        d.input(d.uniform([batch, length], 0, 6, np.int32)),
        d.input(d.uniform([batch, length], 0, 1, np.int32)) if has_segments else None,
        d.values([7, width]),
        d.values([length + 1, width]),
        d.values([2, width]) if has_segments else None,
        *d.uniform([2, width]),
        d.input((np.arange(length) < d.uniform([batch, 1], 1, length, int)).astype(np.int32)),
        epsilon=d.maybe(1e-5, 0.01),
        outputs=2,
    )


@generates(
    "com.microsoft.BiasGelu", "com.microsoft.FastGelu", rounds=2, types=FLOATS, without=["empty", "special"]
)
def gelu_with_bias(d: Sketch) -> None:
    shape = d.shape(1, 3)
    d.node(d.values(shape), d.uniform(shape[-1:]))


@generates("com.microsoft.QuickGelu", rounds=2, types=FLOATS, without=["empty", "special"])
def quick_gelu(d: Sketch) -> None:
    d.node(d.values(d.shape(1)), alpha=d.maybe(1.0, 0.5))


@generates("com.microsoft.MoE", "com.microsoft.QMoE", rounds=12, types=FLOATS, without=[*ORDINARY, "ties"])
def mixture_of_experts(d: Sketch) -> None:
    tokens, experts, width, inner = d.sizes(1)[0], d.pick(2, 4, 8), d.pick(32, 64), d.pick(32, 64)
    activation = d.pick("relu", "gelu", "silu", "identity", *["swiglu"] * 6)
    attributes = {"activation_type": activation, "k": d.between(1, 2), "normalize_routing_weights": d.flag()}
    if activation == "swiglu":
        attributes |= {"activation_alpha": d.maybe(1.702), "activation_beta": d.maybe(1.0)}
        attributes |= {"swiglu_fusion": 1, "swiglu_limit": d.maybe(0.5, 7.0)}
    inputs: list[Any] = [d.values([*d.pick([], [1]), tokens, width]), d.values([tokens, experts])]
    bits, block = d.pick(4, 8), d.pick(None, 32)
    for rows, terms in ((inner * (1 + (activation == "swiglu")), width), (width, inner)):
        if d.op_type.endswith("QMoE"):
            blocks = [terms // block] if block else []
            inputs += [_bytes(d, [experts, rows, terms * bits // 8])]
            inputs += [scales(d, [experts, rows, *blocks], 0.3 / 2**bits, d.dtype)]
            attributes |= {"block_size": block, "expert_weight_bits": bits}
        else:
            inputs.append(d.uniform([experts, rows, terms], -0.2, 0.2))
        inputs.append(d.maybe(d.uniform([experts, rows])))
    _with_stored_weights(d, inputs, 2, **attributes)


@generates("com.microsoft.CausalConvWithState", rounds=5, types=FLOATS, without=ORDINARY)
def causal_conv_with_state(d: Sketch) -> None:
    (batch, channels, length), taps, dilation = d.sizes(3), d.between(2, 4), d.pick(None, None, 2)
    last = d.pick(None, None, 1)

    def sequence(steps: int) -> Array:
        return d.values([batch, steps, channels] if last else [batch, channels, steps])

    d.node(
        sequence(length),
        d.uniform([channels, 1, taps]),
        d.maybe(d.uniform([channels])),
        d.maybe(sequence((taps - 1) * (dilation or 1))),
        activation=d.maybe("silu", "none"),
        channels_last=last,
        dilation=dilation,
        outputs=2,
    )


@generates("com.microsoft.LinearAttentionGate", rounds=2, types=FLOATS, without=ORDINARY)
def linear_attention_gate(d: Sketch) -> None:
    shape = d.sizes(3)
    bias, scale, rate = (
        d.uniform(shape[2:], dtype="f"),
        d.uniform(shape[2:], -2, 0, "f"),
        d.maybe(d.values(shape)),
    )
    d.node(d.values(shape), bias, scale, rate, outputs=1 if rate is None else 2)


@generates("com.microsoft.GatedAdd", rounds=2, types=FLOATS, without=ORDINARY)
def gated_add(d: Sketch) -> None:
    shape = d.shape(2)
    d.node(d.values(shape), d.values(shape), d.uniform([*shape[:-1], 1]))


@generates("com.microsoft.GatedRMSNorm", rounds=3, types=FLOATS, without=ORDINARY)
def gated_rms_norm(d: Sketch) -> None:
    *rows, size = d.sizes(3)
    shape = [*rows, size * d.between(1, 3)]
    settings = {"activation": d.maybe("silu", "sigmoid"), "epsilon": d.maybe(1e-6, 0.01)}
    d.node(d.values(shape), d.uniform([size]), d.values(shape), **settings)


@generates("com.microsoft.BiasAdd", "com.microsoft.BiasSplitGelu", types=FLOATS, without=ORDINARY)
def diffusion_bias(d: Sketch) -> None:
    """Providers take only the widths of Stable Diffusion."""
    is_add = d.op_type.endswith("Add")
    shape = [d.between(1, 2), d.between(1, 3), 320 if is_add else 2560]
    d.node(d.values(shape), d.uniform(shape[2:]), d.values(shape) if is_add else None)


@generates("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm", rounds=3, types=FLOATS, without=ORDINARY)
def group_norm(d: Sketch) -> None:
    groups = d.between(1, 3)
    batch, *_, channels = shape = [*d.sizes(3), groups * d.pick(2, 4, 10)]
    inputs: list[Any] = [d.values(shape), *d.uniform([2, channels])]
    if "Skip" in d.op_type:
        inputs += [d.values(d.pick(shape, [batch, 1, 1, channels], [batch, channels]))]
        inputs += [d.maybe(d.uniform([channels]))]
    d.node(*inputs, activation=d.between(0, 1), epsilon=d.maybe(1e-6, 0.01), groups=groups)
