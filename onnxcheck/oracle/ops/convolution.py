"""Convolutions, as one matrix product for each position in the kernel."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import moved, require, rounded
from onnxcheck.oracle.ops.elementwise import mul
from onnxcheck.oracle.ops.products import product
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel

Ints = Sequence[int]

_WINOGRAD = 4  # how much more than a direct convolution F(4x4, 3x3) errs; see the tests of the verdict


@kernel("Conv")
def conv(
    x: Interval,
    w: Interval,
    bias: Interval | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Interval:
    strides, dilations, reach = _geometry(x, w, kernel_shape, strides, dilations)
    require(x.shape[1] == w.shape[1] * group and w.shape[0] % group == 0, "channels do not match the weights")
    size = np.array(x.shape[2:])
    before, after = _padding(
        auto_pad, pads, np.maximum((-(-size // strides) - 1) * strides + reach - size, 0)
    )
    require((size + before + after >= reach).all(), "the kernel is larger than the padded input")
    out = ((size + before + after - reach) // strides + 1).tolist()
    batch, filters, channels, terms = x.shape[0], w.shape[0], w.shape[1], math.prod(w.shape[1:])

    def convolve(image: Array, weights: Array) -> Array:
        if before.any() or after.any():
            image = np.pad(image, [(0, 0), (0, 0), *zip(before, after, strict=True)])
        # It is cheaper to copy the image than the weights, or it needs no copy.
        if batch * math.prod(out) < 4 * filters // group or terms == channels > 1:
            windows = [image[window] for _, window in _taps(weights[:0], out, strides, dilations)]
            cells = windows[0] if len(windows) == 1 else np.stack(windows, 2)
            rows = weights.reshape(group, filters // group, terms)
            return (rows @ cells.reshape(batch, group, terms, math.prod(out))).reshape(batch, filters, *out)
        result = np.zeros((batch, group, filters // group, math.prod(out)), image.dtype)
        for tap, window in _taps(weights, out, strides, dilations):
            patch = image[window].reshape(batch, group, channels, math.prod(out))
            result += _times(tap.reshape(group, filters // group, channels), patch)
        return result.reshape(batch, filters, *out)

    result = product(convolve, x, w, terms, _per_channel(bias, filters, x.ndim))
    if current().fast_products and x.is_float and result.size and min(w.shape[2:]) >= 3 and max(strides) == 1:
        radius = result.radius
        return result.widened(_WINOGRAD * (radius + radius.mean()))  # a tile's elements share their errors
    return result


@kernel("ConvTranspose")
def conv_transpose(
    x: Interval,
    w: Interval,
    bias: Interval | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    opset: int,
) -> Interval:
    strides, dilations, reach = _geometry(x, w, kernel_shape, strides, dilations)
    require(x.shape[1] == w.shape[0] and w.shape[0] % group == 0, "channels do not match the weights")
    size = np.array(x.shape[2:])
    full = (size - 1) * strides + reach + (output_padding or 0)
    excess = full - (output_shape[-len(size) :] if output_shape else size * strides)
    if output_shape or auto_pad.startswith("SAME"):
        if (excess < 0).any() or (opset < 11 and (excess % 2).any()):
            raise Unspecified("the spec does not say where this ConvTranspose pads")
        auto_pad = "SAME_UPPER" if auto_pad == "SAME_UPPER" else "SAME_LOWER"
    before, after = _padding(auto_pad, pads, excess)
    require((full > before + after).all(), "the pads leave no output")
    batch, filters, channels = x.shape[0], w.shape[1] * group, w.shape[0] // group

    def convolve(image: Array, weights: Array) -> Array:
        image = image.reshape(batch, group, channels, math.prod(x.shape[2:]))
        result = np.zeros((batch, filters, *full), image.dtype)
        for tap, window in _taps(weights, x.shape[2:], strides, dilations):
            matrix = tap.reshape(group, channels, w.shape[1]).swapaxes(1, 2)
            result[window] += _times(matrix, image).reshape(batch, filters, *x.shape[2:])
        return result[:, :, *map(slice, before, full - after)]

    return product(convolve, x, w, channels * math.prod(w.shape[2:]), _per_channel(bias, filters, x.ndim))


@kernel("DeformConv")
def deform_conv(
    x: Interval,
    w: Interval,
    offset: Interval,
    bias: Interval | None = None,
    mask: Interval | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Interval:
    strides, dilations, _ = _geometry(x, w, kernel_shape, strides, dilations)
    (batch, channels, *size), rank, out = x.shape, x.ndim - 2, offset.shape[2:]
    taps, cells, filters = math.prod(w.shape[2:]), math.prod(out), w.shape[0]
    require(
        channels == w.shape[1] * group and channels % offset_group == 0, "channels do not match the groups"
    )
    require(offset.shape[:2] == (batch, offset_group * taps * rank), "the offsets do not match the kernel")
    if not (x.size and np.isfinite(x.magnitude).all() and (offset.magnitude < 2**20).all()):
        raise NoOracle("the oracle samples only a finite image with cells, at finite offsets")
    within = np.indices(w.shape[2:]).reshape(rank, taps).T * dilations - (pads[:rank] or 0)
    base = within[..., None] + (np.indices(out).reshape(rank, cells).T * strides).T
    shape = (batch, offset_group, 1, taps, rank, cells)
    at = rounded(moved(lambda v: v.reshape(shape) + base, offset), 2)
    image, value = x.value.reshape(batch, offset_group, -1, math.prod(size)), 0.0
    for corner in np.ndindex(*[2] * rank):
        cell = np.floor(at.value) + np.array(corner)[:, None]
        inside = (cell >= 0) & (cell < np.array(size)[:, None])
        flat = np.ravel_multi_index(tuple(np.moveaxis(cell, 4, 0).astype(np.intp)), size, "clip")
        found = np.take_along_axis(image, flat.reshape(batch, offset_group, 1, taps * cells), 3)
        value += found.reshape(*image.shape[:3], taps, cells) * ((1 - abs(at.value - cell)) * inside).prod(4)
    largest = x.magnitude.max()  # a step of one cell changes a sample by twice this at most
    samples = Interval.around(np.asarray(value), 2 * largest * at.radius.sum(4) + x.radius.max(), x.dtype)
    samples = rounded(samples, scale=4 * rank * largest)
    if mask is not None:
        samples = mul(samples, moved(lambda v: v.reshape(batch, offset_group, 1, taps, cells), mask))

    def convolve(columns: Array, weights: Array) -> Array:
        rows = weights.reshape(group, filters // group, -1)
        return (rows @ columns.reshape(batch, group, -1, cells)).reshape(batch, filters, *out)

    return product(convolve, samples, w, w.shape[1] * taps, _per_channel(bias, filters, x.ndim))


def _geometry(
    x: Interval, w: Interval, kernel_shape: Ints, strides: Ints, dilations: Ints
) -> tuple[Ints, Ints, Array]:
    """The strides and dilations with their defaults, and how far the dilated kernel reaches."""
    require(x.ndim == w.ndim >= 3, "the input and the weights differ in rank")
    require(not kernel_shape or tuple(kernel_shape) == w.shape[2:], "kernel_shape does not match the weights")
    if w.is_float and not np.isfinite(w.value).all():
        raise Unspecified(
            "the spec does not say whether padding is multiplied by a weight that is not finite"
        )
    ones = [1] * (x.ndim - 2)
    return strides or ones, dilations or ones, (np.array(w.shape[2:]) - 1) * (dilations or ones) + 1


def _padding(auto_pad: str, pads: Ints, same: Array) -> tuple[Array, Array]:
    """The padding before and after each axis. `same` is the total for the SAME modes."""
    if auto_pad.startswith("SAME"):
        before = same // 2 if auto_pad == "SAME_UPPER" else same - same // 2
        return before, same - before
    before, after = np.reshape(pads if pads and auto_pad != "VALID" else [0] * 2 * len(same), (2, -1))
    return before, after


def _taps(
    weights: Array, size: Ints, strides: Ints, dilations: Ints
) -> Iterator[tuple[Array, tuple[slice, ...]]]:
    """For each position in the kernel: its weights, and the cells of the larger image that they meet."""
    for position in np.ndindex(weights.shape[2:]):
        axes = zip(position, size, strides, dilations, strict=True)
        window = (slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, count, step, gap in axes)
        yield np.ascontiguousarray(weights[(..., *position)]), (slice(None), slice(None), *window)


def _times(matrix: Array, patch: Array) -> Array:
    return matrix * patch if matrix.shape[-1] == 1 else matrix @ patch  # BLAS is slow for depthwise kernels


def _per_channel(bias: Interval | None, channels: int, rank: int) -> Interval | None:
    if bias is None:
        return None
    require(bias.shape == (channels,), "the bias does not match the weights")
    return moved(lambda v: v.reshape(-1, *[1] * (rank - 2)), bias)
