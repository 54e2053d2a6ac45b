"""Quantisation. A quotient near a tie may take either code, and an exact tie must go to the even one."""

from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import from_onnx
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import (
    axis_of,
    hull,
    increasing,
    monotone,
    require,
    rounded,
    stepped,
    unspecified,
)
from onnxcheck.oracle.ops.cast import converted
from onnxcheck.oracle.ops.convolution import conv
from onnxcheck.oracle.ops.elementwise import add, div, neg, number, retyped, sub
from onnxcheck.oracle.ops.movement import along, part
from onnxcheck.oracle.ops.products import matmul
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel

_NO_OFFSET = Interval.of(np.uint8(0))


def spread(parameter: Interval, x: Interval, axis: int, block_size: int = 0) -> Interval:
    """A scale or a zero point for the tensor, an axis or blocks along it, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return reshaped(parameter)
    axis = axis_of(axis, x.ndim)
    if not block_size:
        require(parameter.shape == (x.shape[axis],), "a quantisation parameter does not match its axis")
        return reshaped(parameter, x.shape[axis], *[1] * (x.ndim - axis - 1))
    blocks = (*x.shape[:axis], -(-x.shape[axis] // block_size), *x.shape[axis + 1 :])
    require(parameter.shape == blocks, "a quantisation parameter does not match the blocks")
    return part(parameter, along(axis, np.arange(x.shape[axis]) // block_size))


def centred(x: Interval, zero: Interval | None) -> Interval:
    """`x - zero`, exactly, in float64."""
    return monotone(np.subtract, retyped(x, np.float64), retyped(zero or _NO_OFFSET, np.float64))


def scaled(x: Interval, dtype: np.dtype[Any], *scales: Interval) -> Interval:
    """Whole numbers times scales: one rounding to convert, and one for each product."""
    for scale in scales:
        x = monotone(np.multiply, x, retyped(scale, np.float64))
    return rounded(retyped(x, dtype), 1 + sum(1 + (scale.dtype != dtype) for scale in scales))


def dequantized(x: Interval, scale: Interval, zero: Interval | None, dtype: Any = None) -> Interval:
    result = scaled(centred(x, zero), dtype or scale.dtype, scale)
    if zero is not None and zero.value.any() and (current().fused or current().lenient):
        return rounded(result, 0, scale=4 * zero.magnitude * scale.magnitude)  # as x * scale - zero * scale
    return result


def quantized(x: Interval, scale: Interval, zero: Interval, saturate: int = 1, opset: int = 24) -> Interval:
    """Divides in the type of `scale`. The result has the type of `zero`."""
    x, offset = converted(x, scale.dtype), retyped(zero, np.float64)
    if current().ideal:
        return monotone(np.add, retyped(monotone(np.divide, x, scale), np.float64), offset)
    sure = (x.lo == x.hi) & (scale.lo == scale.hi) & (np.frexp(scale.magnitude)[0] == 0.5)  # a power of two
    # Before it rounds, a backend may add the zero point, and shift signed codes to start at zero.
    shift = offset.magnitude - (0 if zero.is_float else span(zero.dtype)[0])
    quotient = div(x, scale).widened(
        4 * shift * (current().format(x.dtype).unit if current().lenient else 2.0**-24)
    )
    quotient = retyped(hull(monotone(np.divide, x, scale), quotient, ~sure), np.float64)
    if zero.is_float:
        return converted(monotone(np.add, quotient, offset), zero.dtype, saturate, opset)

    def code(steps: Any, shift: Any) -> Any:
        return np.clip(np.rint(np.nan_to_num(steps)) + shift, *span(zero.dtype))

    result = stepped(code, quotient, offset, dtype=zero.dtype)
    return unspecified(result, np.isnan(quotient.value), "quantising NaN")


@kernel("QuantizeLinear")
@kernel("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Interval,
    scale: Interval,
    zero: Interval | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    opset: int,
) -> Interval:
    zero = zero or Interval.of(0, from_onnx(output_dtype) if output_dtype else np.uint8)
    if precision:
        scale = converted(scale, from_onnx(precision))
    if not scale.is_float or scale.dtype.itemsize == 1:
        raise NoOracle(f"the oracle does not divide in {scale.dtype}")
    scale, zero = (spread(each, x, axis, block_size) for each in (scale, zero))
    return quantized(x, scale, zero, saturate, opset)


@kernel("DequantizeLinear")
@kernel("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Interval,
    scale: Interval,
    zero: Interval | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Interval:
    scale, zero = (spread(each, x, axis, block_size) for each in (scale, zero or _NO_OFFSET))
    result = dequantized(x, scale, zero, from_onnx(output_dtype) if output_dtype else None)
    if current().lenient and not x.is_float and x.dtype.itemsize <= 2:
        # OpenVINO's FakeQuantize counts up from the lowest value, and errs in proportion to the whole range.
        lowest, highest = span(x.dtype)
        return rounded(result, 0, scale=4 * (highest - lowest) * scale.magnitude)
    return result


@kernel("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Interval) -> tuple[Interval, Interval, Interval]:
    if not np.isfinite(x.magnitude).all():
        raise Unspecified("the spec gives no scale for a range that is not finite")
    low, high = increasing(lambda v: v.min(initial=0), x), increasing(lambda v: v.max(initial=0), x)
    scale = div(sub(high, low), number(255, x)) if x.magnitude.any() else number(1, x)
    zero = quantized(neg(low), scale, _NO_OFFSET)
    return quantized(x, scale, zero), scale, zero


def accumulated(sums: Interval) -> Interval:
    """Sums of whole products, taken in float64, as the int32 accumulator holds them."""
    if current().ideal:
        return sums
    lo, hi = np.ceil(sums.lo), np.floor(sums.hi)
    lowest, highest = span(np.dtype(np.int32))
    result = Interval.between(sums.value, lo, hi, np.int32)
    return unspecified(result, (lo < lowest) | (hi > highest), "integer overflow")


def _by_row(parameter: Interval) -> Interval:
    return reshaped(parameter, -1, 1) if parameter.ndim == 1 and parameter.size > 1 else _by_column(parameter)


def _by_column(parameter: Interval) -> Interval:
    return reshaped(parameter) if parameter.size == 1 else parameter


@kernel("MatMulInteger")
def matmul_integer(
    a: Interval, b: Interval, a_zero: Interval | None = None, b_zero: Interval | None = None
) -> Interval:
    return accumulated(
        matmul(centred(a, a_zero and _by_row(a_zero)), centred(b, b_zero and _by_column(b_zero)))
    )


@kernel("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_integer_to_float(
    a: Interval,
    b: Interval,
    a_scale: Interval,
    b_scale: Interval,
    a_zero: Interval | None = None,
    b_zero: Interval | None = None,
    bias: Interval | None = None,
) -> Interval:
    sums = retyped(matmul_integer(a, b, a_zero, b_zero), np.float64)
    result = scaled(sums, a_scale.dtype, _by_row(a_scale), _by_column(b_scale))
    return result if bias is None else add(result, bias)


@kernel("QLinearMatMul")
def qlinear_matmul(
    a: Interval,
    a_scale: Interval,
    a_zero: Interval,
    b: Interval,
    b_scale: Interval,
    b_zero: Interval,
    scale: Interval,
    zero: Interval,
) -> Interval:
    if (a.is_float or b.is_float) and not current().ideal:
        raise Unspecified("the spec does not say how products of 8-bit floats accumulate")
    real = matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero)
    return quantized(real, _by_column(scale), _by_column(zero))


@kernel("ConvInteger", like=conv)
def conv_integer(
    x: Interval, w: Interval, x_zero: Interval | None = None, w_zero: Interval | None = None, **geometry: Any
) -> Interval:
    return accumulated(
        conv(centred(x, x_zero and reshaped(x_zero)), centred(w, w_zero and spread(w_zero, w, 0)), **geometry)
    )


@kernel("QLinearConv", like=conv)
def qlinear_conv(
    x: Interval,
    x_scale: Interval,
    x_zero: Interval,
    w: Interval,
    w_scale: Interval,
    w_zero: Interval,
    scale: Interval,
    zero: Interval,
    bias: Interval | None = None,
    **geometry: Any,
) -> Interval:
    sums = conv_integer(x, w, x_zero, w_zero, **geometry)
    sums = sums if bias is None else add(sums, spread(bias, sums, 1))
    real = scaled(retyped(sums, np.float64), scale.dtype, reshaped(x_scale), spread(w_scale, sums, 1))
    return quantized(real, spread(scale, sums, 1), spread(zero, sums, 1))
