"""Products and look-ups whose weights are codes of a few bits, with a scale for each block."""

import math

import ml_dtypes
import numpy as np

from onnxcheck.numerics.dtypes import unpack_rows
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import axis_of, drawn, exact, moved, require, rounded
from onnxcheck.oracle.codebooks import bnb4_levels
from onnxcheck.oracle.ops.contrib import microsoft, summed
from onnxcheck.oracle.ops.elementwise import retyped
from onnxcheck.oracle.ops.movement import along, concat, part, transpose
from onnxcheck.oracle.ops.products import matmul
from onnxcheck.oracle.ops.quantization import dequantized, quantized, scaled, spread
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle

_SHARED_INPUTS = 128  # WebGPU gives so many inputs one int8 scale, whatever the size of a block
_WEIGHTS_AT_ONCE = 2**21  # each takes 70 bytes with its bounds


def fields(packed: Interval, rows: int, bits: int, count: int) -> Interval:
    """The first `count` numbers of each row. Floats are not packed: zero points, or ideal codes."""
    if packed.is_float:
        return reshaped(packed, rows, -1)
    return Interval.of(unpack_rows(exact(packed), rows, bits, count))


def middle(bits: int) -> Interval:
    """The zero point of unsigned codes that have none."""
    return Interval.of(np.uint8(2 ** (bits - 1)))


def coarsened(a: Interval, accuracy_level: int, block_size: int) -> Interval:
    """An input as its node allows it to be held: float16, bfloat16, or int8 with a scale for each block.

    Typical noise is drawn here and not after the product, where each term would count with its worst error.
    """
    arithmetic = current()
    if arithmetic.ideal or accuracy_level < 2 or not a.size:
        return a
    if accuracy_level < 4:
        held = a.widened(a.magnitude * 2.0 ** (-10 if accuracy_level == 2 else -7))
        return drawn(held, arithmetic.noise) if arithmetic.noise else held
    width, size = a.shape[-1], max(block_size, _SHARED_INPUTS)
    steps = np.maximum.reduceat(a.magnitude, np.arange(0, width, size), -1) / 127
    step = steps.repeat(size, -1)[..., :width]
    if arithmetic.noise is None:
        return rounded(a.widened(step / 2))
    # A grid that is shifted at random errs evenly, and by the same for equal inputs, as the real one does.
    places = a.value / step + arithmetic.noise.uniform(size=steps.shape).repeat(size, -1)[..., :width]
    error = np.nan_to_num((np.rint(places) - places) * step)
    return Interval.between(a.value + error, a.lo + error, a.hi + error, a.dtype)


@microsoft("MatMulNBits")
def matmul_n_bits(
    a: Interval,
    b: Interval,
    scales: Interval,
    zeros: Interval | None = None,
    groups: Interval | None = None,
    bias: Interval | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
) -> Interval:
    if weight_prepacked or bits not in (2, 4, 8):
        raise NoOracle("the oracle has no MatMulNBits for this layout")
    require(a.shape[-1] == K, f"the input does not have {K} features")
    if not b.size:  # a projection that is left out
        return summed(Interval.of(np.zeros((*a.shape[:-1], N)), a.dtype), bias)
    current().fused = True
    scales = reshaped(scales, N, -1)
    blocks = np.arange(K) // block_size if groups is None else exact(groups)[:K]
    codes, offsets = fields(b, N, bits, K), zeros and fields(zeros, N, bits, scales.shape[1])
    a, step = coarsened(a, accuracy_level, block_size), max(_WEIGHTS_AT_ONCE // K, 1)

    def columns(rows: slice) -> Interval:
        zero = part(offsets, np.s_[rows, blocks]) if offsets else middle(bits)
        return matmul(a, transpose(dequantized(part(codes, rows), part(scales, np.s_[rows, blocks]), zero)))

    return summed(concat(*(columns(slice(at, at + step)) for at in range(0, N, step)), axis=-1), bias)


@microsoft("MatMulBnb4")
def matmul_bnb4(
    a: Interval,
    b: Interval,
    peaks: Interval,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Interval:
    """Blocks run on from one row of the weight to the next. Ideal codes are the levels themselves."""
    require(quant_type in (0, 1), f"{quant_type} is neither FP4 nor NF4")
    current().fused = True
    levels = reshaped(b, -1) if b.is_float else Interval.of(bnb4_levels(exact(b), quant_type, N * K))
    peaks = part(reshaped(peaks, -1), np.arange(N * K) // block_size)
    weights = reshaped(scaled(retyped(levels, np.float64), a.dtype, peaks), N, K)
    return matmul(a, transpose(weights) if transB else weights)


@microsoft("MatMulBlockQuantizedFp4Weight")
def matmul_fp4(
    a: Interval,
    b: Interval,
    scales: Interval,
    overall: Interval,
    input_scale: Interval | None = None,
    bias: Interval | None = None,
    *,
    block_size: int = 16,
) -> Interval:
    """The schema gives `input_scale` no effect."""
    current().fused = True
    codes = unpack_rows(exact(b), b.shape[0], 4, 2 * b.shape[1])
    levels = Interval.of(codes.view(ml_dtypes.float4_e2m1fn), np.float64)
    scales = spread(Interval.of(exact(scales).view(ml_dtypes.float8_e4m3fn)), levels, 1, block_size)
    return summed(matmul(a, transpose(scaled(levels, a.dtype, scales, reshaped(overall)))), bias)


@microsoft("MatMulBlockQuantizedFp8Weight")
def matmul_fp8(
    a: Interval,
    b: Interval,
    scales: Interval,
    input_scale: Interval | None = None,
    bias: Interval | None = None,
    *,
    block_size: int = 128,
) -> Interval:
    current().fused = True
    if input_scale is not None:
        codes = quantized(a, reshaped(input_scale), Interval.of(0, ml_dtypes.float8_e4m3fn))
        a = dequantized(codes, reshaped(input_scale), None, a.dtype)
    return summed(matmul(a, transpose(dequantized(b, spread(scales, b, 1, block_size), None, a.dtype))), bias)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Interval,
    indices: Interval,
    scales: Interval,
    zeros: Interval | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Interval:
    """Only the gathered codes are unpacked, since the table may be a vocabulary. A wild index gives zeros."""
    axis, blocked = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    size, given = data.shape[axis], exact(indices).astype(np.int64).ravel()
    inside = (-size <= given) & (given < size)
    at = np.where(inside, given % size, 0)
    codes = _unpacked(part(data, along(axis, at)), bits)

    def parameter(x: Interval) -> Interval:
        """One for each gathered code."""
        for each in range(data.ndim):
            places = at if each == axis else np.arange(codes.shape[each])
            if x.shape[each] > 1 and each in (axis, blocked):
                x = part(x, along(each, places // block_size if each == blocked else places))
        return x

    if zeros is not None:
        zeros = parameter(_unpacked(zeros, bits, scales.shape[-1]))
    elif data.dtype == np.uint8:
        zeros = middle(bits)
    result = dequantized(codes, parameter(scales), zeros)
    kept = inside.reshape(-1, *[1] * (data.ndim - axis - 1))
    shape = (*result.shape[:axis], *indices.shape, *result.shape[axis + 1 :])
    return moved(lambda v: np.where(kept, v, 0).reshape(shape), result)


def _unpacked(x: Interval, bits: int, count: int | None = None) -> Interval:
    """The codes that bytes hold along their last axis. Other types have one code to an element."""
    if x.dtype != np.uint8:
        return x
    count = count or x.shape[-1] * 8 // bits
    rows = math.prod(x.shape[:-1])
    return reshaped(fields(x, rows, bits, count) if rows else x, *x.shape[:-1], count)
