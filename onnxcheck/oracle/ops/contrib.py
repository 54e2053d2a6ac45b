"""The fused and quantised ops that ONNX Runtime's optimiser and quantiser write."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import axis_of, exact, freed
from onnxcheck.oracle.ops import activations, transcendental
from onnxcheck.oracle.ops.convolution import conv
from onnxcheck.oracle.ops.elementwise import add, clip_by_attributes, mul, retyped
from onnxcheck.oracle.ops.indexing import gather
from onnxcheck.oracle.ops.logic import where
from onnxcheck.oracle.ops.movement import concat, transpose
from onnxcheck.oracle.ops.normalization import inverse_root, layer_normalization, rms_normalization, stashed
from onnxcheck.oracle.ops.products import gemm, matmul
from onnxcheck.oracle.ops.quantization import (
    dequantized,
    dynamic_quantize_linear,
    matmul_integer,
    matmul_integer_to_float,
    quantize_linear,
    scaled,
)
from onnxcheck.oracle.ops.reductions import reduce_mean
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle, kernel

microsoft = partial(kernel, domain="com.microsoft")
_EPSILON = float(np.float32(1e-12))

# Each activation that can be fused, and the attributes that its parameters stand for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Interval], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Relu": (activations.relu, ()),
    "Tanh": (transcendental.tanh, ()),
    "Sigmoid": (transcendental.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "Clip": (clip_by_attributes, ("min", "max")),
}


def summed(*xs: Interval | None) -> Interval:
    """The sum of the inputs that are present, in any order."""
    current().fused = True
    return reduce(add, (x for x in xs if x is not None))


def _activated(x: Interval, name: str, values: Sequence[float | None]) -> Interval:
    if name not in _ACTIVATIONS:
        raise NoOracle(f"the oracle has no fused {name}")
    function, names = _ACTIVATIONS[name]
    return function(x, **{key: value for key, value in zip(names, values, strict=False) if value is not None})


@microsoft("Gelu", "BiasGelu")
def bias_gelu(x: Interval, bias: Interval | None = None) -> Interval:
    return activations.gelu(summed(x, bias))


@microsoft("FastGelu")
def fast_gelu(x: Interval, bias: Interval | None = None) -> Interval:
    return activations.gelu(summed(x, bias), approximate="tanh")


@microsoft("GemmFastGelu")
def gemm_fast_gelu(x: Interval, w: Interval, bias: Interval | None = None) -> Interval:
    return fast_gelu(matmul(x, w), bias)


@microsoft("QuickGelu")
def quick_gelu(x: Interval, *, alpha: float = float(np.float32(1.702))) -> Interval:
    return activations.swish(x, alpha=alpha)


@microsoft("FusedMatMul")
def fused_matmul(
    a: Interval,
    b: Interval,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Interval:
    def arranged(x: Interval, matrix: int, batch: int) -> Interval:
        order = [*range(1, x.ndim - 1), 0, x.ndim - 1] if batch else [*range(x.ndim)]
        return transpose(x, perm=order[:-2] + order[-2:][:: -1 if matrix else 1])

    current().fused = True
    result = matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return mul(result, activations.parameter(alpha, a))


@microsoft("FusedGemm", like=gemm)
def fused_gemm(
    *xs: Any,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **attributes: Any,
) -> Interval:
    return _activated(gemm(*xs, **attributes), activation, (activation_alpha, activation_beta))


@microsoft("FusedConv", like=conv)
def fused_conv(
    x: Interval,
    w: Interval,
    bias: Interval | None = None,
    skip: Interval | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Interval:
    return _activated(summed(conv(x, w, bias, **geometry), skip), activation, activation_params)


@kernel("SimplifiedLayerNormalization")  # ONNX Runtime registers it in the standard domain
def simplified_layer_normalization(
    x: Interval,
    scale: Interval,
    *,
    axis: int = -1,
    epsilon: float = float(np.float32(1e-5)),
    stash_type: int = 1,
) -> tuple[Interval, Interval]:
    wide = stashed(x, stash_type)
    inverse = inverse_root(reduce_mean(mul(wide, wide), tuple(range(axis_of(axis, x.ndim), x.ndim))), epsilon)
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type), inverse


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Interval,
    skip: Interval,
    scale: Interval,
    shift: Interval | None = None,
    bias: Interval | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Interval, ...]:
    x = summed(x, skip, bias)
    return *layer_normalization(x, scale, shift, epsilon=epsilon), x


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Interval, skip: Interval, scale: Interval, bias: Interval | None = None, *, epsilon: float = _EPSILON
) -> tuple[Interval, ...]:
    x = summed(x, skip, bias)
    y, inverse = simplified_layer_normalization(x, scale, epsilon=epsilon)
    return y, freed(inverse, True), inverse, x  # this normalisation has no mean


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    word_ids: Interval,
    segment_ids: Interval | None,
    words: Interval,
    places: Interval,
    segments: Interval | None,
    scale: Interval,
    shift: Interval,
    mask: Interval | None = None,
    place_ids: Interval | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Interval, Interval, Interval]:
    place_ids = place_ids or Interval.of(np.arange(word_ids.shape[1]))
    x = summed(
        gather(words, word_ids),
        gather(places, place_ids),
        segments and segment_ids and gather(segments, segment_ids),
    )
    kept = np.zeros(word_ids.shape, bool) if mask is None else exact(mask) != 0
    first_zero = kept.cumprod(1).sum(1)  # "the position of the first 0, or the number of words"
    lengths = freed(Interval.of(first_zero, np.int32), (first_zero != kept.sum(1)) | (mask is None))
    return layer_normalization(x, scale, shift, epsilon=epsilon)[0], lengths, x


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    word_ids: Interval, segment_ids: Interval | None, *xs: Any, epsilon: float = _EPSILON
) -> tuple[Interval, ...]:
    """Five tables of codes, the mask, their scales and their zero points."""
    words, places, segments, scale, shift = (
        codes and _real(codes, step, zero)
        for codes, step, zero in zip(xs[:5], xs[6:11], xs[11:], strict=True)
    )
    return embed_layer_normalization(
        word_ids, segment_ids, words, places, segments, scale, shift, xs[5], epsilon=epsilon
    )[:2]


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Interval, b: Interval, b_scale: Interval, b_zero: Interval | None = None, bias: Interval | None = None
) -> Interval:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


def _real(x: Interval, scale: Interval, zero: Interval | None) -> Interval:
    current().fused = True
    return dequantized(x, reshaped(scale), zero and reshaped(zero))


def _coded(real: Interval, like: Interval, scale: Interval, zero: Interval | None = None) -> Interval:
    return quantize_linear(real, scale, zero or Interval.of(0, like.dtype), opset=1)


@microsoft("QLinearAdd")
def qlinear_add(*xs: Any) -> Interval:
    return _coded(add(_real(*xs[:3]), _real(*xs[3:6])), xs[0], *xs[6:])


@microsoft("QLinearMul")
def qlinear_mul(*xs: Any) -> Interval:
    return _coded(mul(_real(*xs[:3]), _real(*xs[3:6])), xs[0], *xs[6:])


@microsoft("QLinearSigmoid")
def qlinear_sigmoid(*xs: Any) -> Interval:
    return _coded(transcendental.sigmoid(_real(*xs[:3])), xs[0], *xs[3:])


@microsoft("QLinearLeakyRelu", like=activations.leaky_relu)
def qlinear_leaky_relu(*xs: Any, **slope: float) -> Interval:
    return _coded(activations.leaky_relu(_real(*xs[:3]), **slope), xs[0], *xs[3:])


@microsoft("QLinearSoftmax")
def qlinear_softmax(*xs: Any, axis: int = -1, opset: int) -> Interval:
    """`opset` is an attribute here: that of the Softmax which the node stands for."""
    x = _real(*xs[:3])
    axis = axis_of(axis, x.ndim)
    rows = x if opset >= 13 else reshaped(x, *x.shape[:axis], math.prod(x.shape[axis:]))
    return _coded(reshaped(activations.softmax(rows, axis=axis), *x.shape), xs[0], *xs[3:])


@microsoft("QLinearWhere")
def qlinear_where(condition: Interval, *xs: Any) -> Interval:
    return _coded(where(condition, _real(*xs[:3]), _real(*xs[3:6])), xs[0], *xs[6:])


@microsoft("QLinearConcat")
def qlinear_concat(scale: Interval, zero: Interval, *xs: Any, axis: int) -> Interval:
    reals = (_real(*xs[start : start + 3]) for start in range(0, len(xs), 3))
    return _coded(concat(*reals, axis=axis), zero, scale, zero)


@microsoft("QGemm")
def qgemm(
    a: Interval,
    a_scale: Interval,
    a_zero: Interval,
    b: Interval,
    b_scale: Interval,
    b_zero: Interval | None = None,
    bias: Interval | None = None,
    scale: Interval | None = None,
    zero: Interval | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Interval:
    sums = summed(
        matmul_integer(transpose(a) if transA else a, transpose(b) if transB else b, a_zero, b_zero), bias
    )
    real = scaled(retyped(sums, np.float64), a_scale.dtype, a_scale, b_scale, Interval.of(np.float32(alpha)))
    return real if scale is None else _coded(real, a, scale, zero)
