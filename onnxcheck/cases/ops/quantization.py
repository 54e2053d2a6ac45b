"""Ops on quantised tensors. Codes span their type, so that sums overflow 16 bits and results saturate."""

from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxcheck.cases.draw import Shape
from onnxcheck.cases.generators import generates
from onnxcheck.cases.ops.movement import resized
from onnxcheck.cases.ops.products import matrices
from onnxcheck.cases.ops.windows import convolution, window
from onnxcheck.cases.sketch import Sketch, allowed_types
from onnxcheck.numerics.dtypes import Array, is_float, to_onnx
from onnxcheck.numerics.interval import span

_BYTES = ("uint8", "int8")


def codes(d: Sketch, shape: Shape, dtype: Any = None) -> Array:
    dtype = np.dtype(dtype or d.dtype)
    if d.flavour in ("extreme", "ties", "special") or is_float(dtype):
        return d.values(shape, dtype)
    return d.uniform(shape, *span(dtype), dtype)


def scales(d: Sketch, shape: Shape = (), size: float = 0.05, dtype: Any = np.float32) -> Array:
    """For ties they are powers of two, so that a half is exactly a half."""
    values = d.uniform(shape, size / 2, size * 2, np.float64)
    return np.asarray(2 ** np.rint(np.log2(values)) if d.flavour == "ties" else values).astype(dtype)


def zeros(d: Sketch, shape: Shape = (), dtype: Any = None) -> Array:
    """Floats and int32 have no zero point but 0."""
    dtype = np.dtype(dtype or d.dtype)
    if is_float(dtype) or dtype == np.int32:
        return np.zeros(shape, dtype)
    low, high = span(dtype)
    return d.uniform(shape, low + (high - low) // 4, high - (high - low) // 4, dtype)


def _granularity(d: Sketch, shape: Shape) -> tuple[list[int], dict[str, int]]:
    """The shape of the scale, and the attributes that go with it."""
    kind = d.between(0, d.has("axis") + d.has("block_size")) if shape and all(shape) else 0
    if not kind:
        return [], {}
    axis, block = d.axis(len(shape)), d.pick(2, 4, 16)
    if kind == 1 or shape[axis] <= block:
        return [shape[axis]], {"axis": axis}
    return resized(shape, axis, -(-shape[axis] // block)), {"axis": axis, "block_size": block}


@generates("QuantizeLinear", rounds=8, types=["float32", "float16"])
def quantize_linear(d: Sketch) -> None:
    kind = d.dtype if d.opset >= 19 else np.dtype(np.float32)
    target = d.pick(
        *allowed_types(d.op_type, d.opset, "T3" if d.opset >= 23 else "T2"), *map(np.dtype, _BYTES)
    )
    x = d.values(d.shape(), kind)
    shape, attributes = _granularity(d, x.shape)
    zero = d.maybe(zeros(d, shape, target))
    d.node(
        x,
        scales(d, shape, d.pick(0.01, 1), kind),
        zero,
        output_dtype=to_onnx(target) if zero is None else None,
        saturate=d.maybe(0, 1) if "float8" in target.name else None,
        **attributes,
    )


@generates("DequantizeLinear", rounds=3)
def dequantize_linear(d: Sketch) -> None:
    x = codes(d, d.shape())
    shape, attributes = _granularity(d, x.shape)
    kind = (
        d.pick(np.float32, np.float32, np.float16) if d.opset >= 19 and d.dtype.itemsize == 1 else np.float32
    )
    scale, zero = scales(d, shape, dtype=kind), d.maybe(zeros(d, shape))
    d.node(
        x, scale, zero, output_dtype=d.pick(None, None, TensorProto.FLOAT, TensorProto.FLOAT16), **attributes
    )


@generates("DynamicQuantizeLinear", rounds=4, without=["special", "empty"])
def dynamic_quantize_linear(d: Sketch) -> None:
    d.node(d.values(d.shape(), within=d.pick(None, (0.5, 3), (-3, -0.5))), outputs=3)


def _coded(d: Sketch, shape: Shape, channels: Shape = (), dtype: Any = None) -> list[Array]:
    """A tensor, its scale and its zero point."""
    return [codes(d, shape, dtype), scales(d, channels), zeros(d, channels, dtype)]


@generates("MatMulInteger", "QLinearMatMul", rounds=5, types=_BYTES)
def quantized_matmul(d: Sketch) -> None:
    left, right = matrices(d)
    columns = d.pick([], right[-1:]) if len(right) == 2 and right[-1] else []
    a, b = _coded(d, left), _coded(d, right, columns, d.pick(*_BYTES))
    if d.op_type == "MatMulInteger":
        d.node(a[0], b[0], d.maybe(a[2]), d.maybe(b[2]))
    else:
        d.node(*a, *b, scales(d, size=0.2 * max(left[-1], 1) ** 0.5), zeros(d))


@generates("ConvInteger", "QLinearConv", rounds=8, types=_BYTES)
def quantized_conv(d: Sketch) -> None:
    image, weights, attributes = convolution(d)
    x, w = _coded(d, image), _coded(d, weights, d.pick([], weights[:1]), d.pick(*_BYTES))
    if d.op_type == "ConvInteger":
        d.node(x[0], w[0], d.maybe(x[2]), d.maybe(w[2]), **attributes)
    else:
        bias = d.maybe(d.uniform(weights[:1], -5000, 5000, np.int32))
        d.node(*x, *w, scales(d, size=0.2 * prod(weights[1:]) ** 0.5), zeros(d), bias, **attributes)


@generates(
    "com.microsoft.QLinearAveragePool",
    "com.microsoft.QLinearGlobalAveragePool",
    rounds=8,
    types=_BYTES,
    without=["empty"],
)
def quantized_average_pool(d: Sketch) -> None:
    (batch, channels), (size, attributes), last = d.sizes(2), window(d, dilated=False), d.flag()
    attributes |= {"ceil_mode": d.flag(), "count_include_pad": d.flag()}
    x = _coded(d, [batch, *size, channels] if last else [batch, channels, *size])
    result = x[1:] if d.chance() else [scales(d), zeros(d)]
    d.node(*x, *result, channels_last=last, **({} if "Global" in d.op_type else attributes))


@generates("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", rounds=3, types=_BYTES, without=["empty"])
def quantized_binary(d: Sketch) -> None:
    a, b = (_coded(d, shape) for shape in d.broadcasting(2))
    d.node(*a, *b, scales(d, size=0.2), zeros(d))


@generates("com.microsoft.QLinearSoftmax", rounds=3, types=_BYTES, without=["empty"])
def quantized_softmax(d: Sketch) -> None:
    """The result has the grid that quantisers give it: 256 steps up from the lowest code."""
    shape, lowest = d.shape(1), np.array(span(d.dtype)[0], d.dtype)
    d.node(*_coded(d, shape), np.float32(1 / 256), lowest, axis=d.axis(len(shape)), opset=d.pick(11, 13))


@generates("com.microsoft.QLinearWhere", rounds=2, types=_BYTES, without=["empty"])
def quantized_where(d: Sketch) -> None:
    condition, *shapes = d.broadcasting(3)
    a, b = (_coded(d, shape) for shape in shapes)
    d.node(d.values(condition, bool), *a, *b, *d.pick(a[1:], [scales(d), zeros(d)]))
