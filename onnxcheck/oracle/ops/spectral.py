"""Spectra, and determinants. The error of a transform is bounded by a norm, and not element by element."""

import numpy as np

from onnxcheck.numerics.dtypes import Array, from_onnx, is_float
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import axis_of, exact, ints, require
from onnxcheck.oracle.ops.elementwise import approximate, mul
from onnxcheck.oracle.ops.movement import along, part
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel


def _finite(x: Interval) -> None:
    if not np.isfinite(x.magnitude).all():
        raise NoOracle("where NaN and infinity spread depends on the algorithm")


def _transformed(x: Interval, length: int, axis: int, inverse: int, onesided: int) -> Interval:
    _finite(x)
    require(length > 0 and x.shape[-1] in (1, 2), "a transform needs a length, and real or complex numbers")
    require(
        not onesided or x.shape[-1] == 1 + inverse, "a one-sided transform joins a real signal and a spectrum"
    )
    x = part(x, along(axis, slice(length)))
    if onesided and not inverse:
        result: Array = np.fft.rfft(x.value[..., 0], length, axis)
    else:
        transform = np.fft.irfft if onesided else np.fft.ifft if inverse else np.fft.fft
        result = transform(x.value @ np.array([1, 1j])[: x.shape[-1]], length, axis)
    value = np.stack([result.real, result.imag][: 1 if onesided and inverse else 2], -1)
    gain = (1 + onesided) / length if inverse else 1
    inherited = gain * x.radius.sum((axis, -1), keepdims=True)
    # An FFT errs by a few roundings of the signal's norm at each stage.
    # Summing directly, with angles of up to 2 pi n rounded, errs by n of them.
    units = 8 * length if current().lenient else 8 * np.log2(2 * length)
    norm = np.sqrt((x.magnitude**2).sum((axis, -1), keepdims=True))
    return approximate(Interval.around(value, inherited, x.dtype), units, units * gain * norm)


@kernel("DFT")
def dft(
    x: Interval,
    length: Interval | None = None,
    given: Interval | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Interval:
    axis = axis_of(ints(given)[0] if given else axis if opset < 20 else -2, x.ndim)
    require(axis < x.ndim - 1, "the last axis holds the parts of complex numbers")
    whole = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    return _transformed(x, ints(length)[0] if length else whole, axis, inverse, onesided)


@kernel("STFT")
def stft(
    x: Interval,
    step: Interval,
    window: Interval | None = None,
    length: Interval | None = None,
    *,
    onesided: int = 1,
) -> Interval:
    size, hop = ints(length)[0] if length else window.size if window else x.shape[1], ints(step)[0]
    require(x.ndim == 3 and size <= x.shape[1] and hop > 0, "the frames do not fit the signal")
    frames = part(x, along(1, np.add.outer(np.arange(0, x.shape[1] - size + 1, hop), np.arange(size))))
    return _transformed(mul(frames, reshaped(window, -1, 1)) if window else frames, size, 2, 0, onesided)


@kernel("MelWeightMatrix")
def mel_weight_matrix(
    bands: Interval,
    length: Interval,
    rate: Interval,
    low: Interval,
    high: Interval,
    *,
    output_datatype: int = 1,
) -> Interval:
    """The spec gives only the mel scale. The corners lie on whole bins, as in onnx's own case."""
    [count], [size], [hertz], dtype = ints(bands), ints(length), ints(rate), from_onnx(output_datatype)
    first, last = (np.log1p(exact(edge).item() / 700) for edge in (low, high))
    corners = 700 * np.expm1(np.linspace(first, last, count + 2, endpoint=False)) * (size + 1) / hertz
    require(0 <= corners[0] <= corners[-1] < size // 2 + 1, "the bands must lie within the spectrum")
    if (np.abs(corners - np.rint(corners)) < 64 * current().format(low.dtype).unit * corners).any():
        raise NoOracle("the bin of a band's corner depends on rounding")
    if not is_float(dtype):
        raise Unspecified("the spec does not say how the weights round to an integer")
    bins, corners = np.arange(size // 2 + 1)[:, None], np.floor(corners)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return approximate(Interval.around(np.where(bins == peak, 1, slopes.clip(0)), 0, dtype), 2)


@kernel("Det")
def det(x: Interval) -> Interval:
    _finite(x)
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], "Det needs square matrices")
    # Elimination is exact for a matrix a few roundings away, which moves each singular value by no more.
    singular = np.linalg.svd(x.value, compute_uv=False)
    shift = (
        8 * current().format(x.dtype).unit * singular[..., :1]
        + np.linalg.norm(x.radius, axis=(-2, -1))[..., None]
    )
    radius = (singular + shift).prod(-1) - singular.prod(-1)
    return approximate(Interval.around(np.linalg.det(x.value), radius, x.dtype), 2 * x.shape[-1])
