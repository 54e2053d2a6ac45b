"""ONNX Runtime's quantised average pools, on the exact window sums of the QuantizedAvgPool kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcheck.custom_ops.pooling import window_sums
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import exact, require, unspecified
from onnxcheck.oracle.ops.pooling import Windows, average_pool, global_average_pool
from onnxcheck.oracle.ops.quantization import dequantized, quantized
from onnxcheck.oracle.registry import NoOracle, kernel


class Averages(NamedTuple):
    """`sums / cells + zero`, rounded, is the result. `sums` are in steps of the output."""

    sums: Array
    cells: Array
    zero: int
    gain: float  # output steps for each step of the input
    disputed: Array  # where the divisor is in doubt


def averages(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Any,
) -> Averages:
    """Without a `kernel_shape`, the window is the whole image."""
    require(x.dtype in (np.uint8, np.int8) and x.ndim > 2, "the input is not an image of 8-bit codes")
    require(
        all(p is None or p.size == 1 for p in (x_scale, x_zero, y_scale, y_zero)), "a scale is not a scalar"
    )
    gain = float(np.float64(x_scale.item()) / y_scale.item())
    if not 0 < gain < np.inf:
        raise NoOracle("a scale is not positive")
    first = 1 if channels_last else 2
    size = x.shape[first : first + x.ndim - 2]
    windows = Windows.over(size, **{"kernel_shape": size, **window})
    if (windows.dilations != 1).any():
        raise NoOracle("the quantised pools have no dilations")
    sums, cells = window_sums(x, windows.by_axis(first))
    sums = (sums - cells * (0 if x_zero is None else x_zero.item())) * gain
    disputed = cells == 0
    if count_include_pad:  # ONNX Runtime counts what hangs over the padding, and AveragePool does not
        cells = windows.cells(with_padding=1).reshape(cells.shape)
        disputed = cells != windows.terms
    return Averages(sums, np.maximum(cells, 1), 0 if y_zero is None else y_zero.item(), gain, disputed)


def _ideal_pool(x: Interval, parameters: Sequence[Any], *, channels_last: int, **window: Any) -> Interval:
    if channels_last:
        raise NoOracle("the oracle averages ideal codes with their channels first")
    x_scale, x_zero, y_scale, *rest = parameters
    real = dequantized(x, x_scale, x_zero)
    mean = average_pool(real, opset=19, **window) if window else global_average_pool(real)
    return quantized(mean, y_scale, (rest and rest[0]) or Interval.of(0))


def _pool(x: Interval, parameters: Sequence[Interval | None], **attributes: Any) -> Interval:
    if current().ideal:
        return _ideal_pool(x, parameters, **attributes)
    given: list[Any] = [None if each is None else exact(each) for each in parameters]
    right = averages(x.value, *given, **attributes)
    low, high = (right if x.is_exact else averages(end, *given, **attributes) for end in (x.lo, x.hi))
    # A runtime may add up dequantised codes one at a time in float32, and then divides, scales and shifts.
    unit, largest = current().format(np.dtype(np.float32)).unit, 255 * max(right.gain, 1)
    error = (right.cells * 2.0**-24 + 4 * unit) * largest
    codes = (
        np.rint(each.sums / each.cells + each.zero + shift).clip(*span(x.dtype))
        for each, shift in ((right, 0), (low, -error), (high, error))
    )
    result = Interval.between(*codes, dtype=x.dtype)  # type: ignore[misc]
    return unspecified(result, right.disputed, "the divisor of a window that lies outside the input")


@kernel("QLinearAveragePool", domain="com.microsoft")
def qlinear_average_pool(
    x: Interval,
    *parameters: Interval | None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Interval:
    window = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "auto_pad": auto_pad}
    return _pool(
        x,
        parameters,
        channels_last=channels_last,
        count_include_pad=count_include_pad,
        ceil_mode=ceil_mode,
        **window,
    )


@kernel("QLinearGlobalAveragePool", domain="com.microsoft")
def qlinear_global_average_pool(
    x: Interval, *parameters: Interval | None, channels_last: int = 0
) -> Interval:
    return _pool(x, parameters, channels_last=channels_last)
