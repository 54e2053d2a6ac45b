"""TensorFlow's QuantizedAvgPool and QuantizedMaxPool, which pool raw codes and pass their range on."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from onnxcheck.custom_ops.registry import onnx_op
from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import Array

Padding = Literal["SAME", "VALID"]
Rounding = Literal["onednn", "eigen", "half_even"]

# (sums, cells) -> averages. No two differ by more than one code.
ROUNDINGS: dict[Rounding, Callable[[Array, Array], Array]] = {
    # The rounded reciprocal moves some ties: 91 / 14 gives 7.
    "onednn": lambda sums, cells: np.rint(
        np.multiply(sums, (1 / cells).astype(np.float32), dtype=np.float32)
    ),
    "eigen": lambda sums, cells: np.trunc(sums / cells),
    "half_even": lambda sums, cells: np.rint(sums / cells),
}


class Window(NamedTuple):
    """Along one axis, output i covers `size` cells from `i * stride - pad`, clipped to the input."""

    size: int
    stride: int
    pad: int
    outputs: int


@onnx_op("QuantizedAvgPool", outputs=lambda types, _: [types[0], np.float32, np.float32])
def quantized_avg_pool(
    x: Array,
    min: Array,
    max: Array,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding = "SAME",
    rounding: Rounding = "onednn",
) -> tuple[Array, Array, Array]:
    _check_range(min, max)
    if rounding not in ROUNDINGS:
        raise InputError(f"`rounding` must be one of {', '.join(ROUNDINGS)}, not {rounding!r}")
    sums, cells = window_sums(x, _windows(x, ksize, strides, padding))
    y = np.empty(sums.shape, x.dtype)
    for image, image_sums in zip(y, sums, strict=True):  # one at a time, so that the floats stay in cache
        image[...] = ROUNDINGS[rounding](image_sums, cells[0])
    return y, min, max


@onnx_op("QuantizedMaxPool", outputs=lambda types, _: [types[0], np.float32, np.float32])
def quantized_max_pool(
    x: Array,
    min: Array,
    max: Array,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Padding = "SAME",
) -> tuple[Array, Array, Array]:
    _check_range(min, max)
    return window_maxima(x, _windows(x, ksize, strides, padding)), min, max


def window_sums(x: Array, windows: Mapping[int, Window]) -> tuple[Array, Array]:
    """The exact sum of the 8-bit codes in each window, and its number of real cells. `windows` is by axis."""
    largest = 256 * math.prod(min(window.size, x.shape[axis]) for axis, window in windows.items())
    total = np.min_scalar_type(-largest - 1)
    cells = np.ones([1] * x.ndim, np.int64)
    for axis, window in windows.items():
        ones = np.ones([n if k == axis else 1 for k, n in enumerate(x.shape)], np.int64)
        cells = cells * _reduce(np.add, ones, axis, window, 0, np.int64)
        x = _reduce(np.add, x, axis, window, 0, total)
    return x, cells


def window_maxima(x: Array, windows: Mapping[int, Window]) -> Array:
    for axis, window in windows.items():
        x = _reduce(np.maximum, x, axis, window, np.iinfo(x.dtype).min, x.dtype)
    return x


def _reduce(combine: np.ufunc, x: Array, axis: int, window: Window, initial: int, dtype: DTypeLike) -> Array:
    """Combines one strided slice for each position in the window."""
    size, stride, pad, outputs = window
    length, before = x.shape[axis], (slice(None),) * axis
    result = np.full((*x.shape[:axis], outputs, *x.shape[axis + 1 :]), initial, dtype)
    for shift in range(max(-pad, -(outputs - 1) * stride), min(size - pad, length)):
        first = max(0, -(shift // stride))  # the first output whose cell is not padding
        cells = x[(*before, slice(first * stride + shift, (outputs - 1) * stride + shift + 1, stride))]
        target = result[(*before, slice(first, first + cells.shape[axis]))]
        combine(target, cells, out=target)
    return result


def _windows(x: Array, ksize: Sequence[int], strides: Sequence[int], padding: Padding) -> dict[int, Window]:
    if x.ndim != 4 or x.dtype not in (np.uint8, np.int8):
        raise InputError(f"`x` must be uint8 or int8 in NHWC order, not {x.dtype}{list(x.shape)}")
    for name, values in (("ksize", ksize), ("strides", strides)):
        if len(values) != 4 or min(values) < 1 or (values[0], values[3]) != (1, 1):
            raise InputError(f"`{name}` must be [1, height, width, 1] and positive, not {list(values)}")
    if padding not in ("SAME", "VALID"):
        raise InputError(f"`padding` must be SAME or VALID, not {padding!r}")
    windows = {}
    for axis in (1, 2):
        length, size, stride = x.shape[axis], ksize[axis], strides[axis]
        outputs = -(-length // stride) if padding == "SAME" else (length - size) // stride + 1
        if outputs < 0:
            raise InputError(f"`ksize` {list(ksize)} does not fit in `x`, of shape {list(x.shape)}")
        pad = max((outputs - 1) * stride + size - length, 0) // 2 if padding == "SAME" else 0
        windows[axis] = Window(size, stride, pad, outputs)
    return windows


def _check_range(low: Array, high: Array) -> None:
    for name, value in (("min", np.asarray(low)), ("max", np.asarray(high))):
        if value.size != 1 or value.dtype.kind != "f" or not np.isfinite(value).all():
            raise InputError(
                f"`{name}` must be one finite float, not {value.dtype}{list(value.shape)} {value.flat[:3]}"
            )
    if low > high:
        raise InputError(f"`min` ({low}) is above `max` ({high})")


def quantize(x: Array, low: float, high: float, dtype: DTypeLike = np.uint8) -> Array:
    """TensorFlow's FloatToQuantized: the codes for floats in the range [low, high]."""
    if np.isnan(x).any():
        raise InputError("`x` holds NaN, which has no code")
    codes, span = np.iinfo(dtype), _span(low, high)
    factor = 256 / span if span else 0
    steps = _away(np.nan_to_num(np.float32(x)).astype(np.float64) * factor) - _away(
        float(np.float32(low)) * factor
    )
    return np.clip(steps + codes.min, codes.min, codes.max).astype(dtype)


def dequantize(codes: Array, low: float, high: float) -> Array:
    """TensorFlow's QuantizedToFloat. `low` is snapped to a multiple of the step, so the ends can move."""
    step = _span(low, high) / 256
    base = np.float32(low)
    if step:
        base = np.float32(_away(float(base / np.float32(step)))) * np.float32(step)
    return (float(base) + (codes.astype(np.float64) - np.iinfo(codes.dtype).min) * step).astype(np.float32)


def _span(low: float, high: float) -> float:
    _check_range(np.asarray(low, np.float32), np.asarray(high, np.float32))
    return float(np.float32(high) - np.float32(low)) * (256 / 255)


def _away(x: Array | float) -> Array:
    """Rounds halves away from zero."""
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))
