"""Resize and GridSample. Backends round coordinates, so each is tried at both ends of its error."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import exact, hull, moved, require, unspecified
from onnxcheck.oracle.ops.elementwise import approximate, retyped
from onnxcheck.oracle.ops.movement import along, blank, part
from onnxcheck.oracle.ops.shapes import axes_of
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Roundings of the neighbours' mean size. A cubic's weights are differences of terms as large as 12.
_UNITS = {"linear": 8, "cubic": 64}


def _coordinate_error(size: Array, dtype: np.dtype[np.generic]) -> Array:
    """A scale, a quotient and two sums, each rounded. Good practice keeps them in float32."""
    arithmetic = current()
    return 6 * size * max(2.0**-24, arithmetic.format(dtype).unit if arithmetic.lenient else 0)


def _taps(at: Array, mode: str, a: float = -0.75, stretch: float = 1.0) -> tuple[Array, Array]:
    """The cells around each coordinate and their weights, along a new first axis."""
    require(mode in _UNITS, f"{mode} is not a mode of interpolation")
    reach = math.ceil(stretch * (1 if mode == "linear" else 2))
    cells = np.add.outer(np.arange(1 - reach, reach + 1), np.floor(at))
    d = np.abs(cells - at) / stretch
    if mode == "linear":
        return cells.astype(np.intp), np.maximum(1 - d, 0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
    return cells.astype(np.intp), np.where(d <= 1, near, np.where(d < 2, far, 0))


def _blended(cells: Interval, weights: Array, axis: int, units: float | Array) -> Interval:
    """A weighted sum. Written as a + (b - a) * t, it errs with the cells' size whatever their weights."""
    if not np.isfinite(cells.value).all():
        raise Unspecified("the spec does not say whether a cell of weight zero can spread NaN")
    result = Interval.around(
        (cells.value * weights).sum(axis), (cells.radius * np.abs(weights)).sum(axis), cells.dtype
    )
    return approximate(result, 2, units * cells.magnitude.mean(axis))


def _either(outcomes: Sequence[Interval], mode: str) -> Interval:
    result = reduce(hull, outcomes)
    if mode == "nearest":
        current().straddled |= len(outcomes) > 1 and not result.is_exact
        return result
    return Interval.around(result.value, result.radius, result.dtype)  # a peak may lie between the tries


def _as_floats(x: Interval) -> Interval:
    if x.dtype.kind in "bO":
        raise NoOracle("the oracle interpolates only numbers")
    return x if x.is_float else retyped(x, np.float32)


def _as_type(result: Interval, like: Interval) -> Interval:
    """The spec does not say which way an interpolated integer rounds."""
    if result.dtype == like.dtype:
        return result
    ends = np.rint(result.value), np.floor(result.lo), np.ceil(result.hi)
    value, lo, hi = (np.clip(each, *span(like.dtype)) for each in ends)
    return Interval.between(value, lo, hi, like.dtype)


def _line(transform: str, old: int, new: int, scale: float, start: float, end: float) -> tuple[float, float]:
    """The slope and the offset of the map from new coordinates to old ones."""
    centred, width = 0.5 / scale - 0.5, (end - start) * (old - 1)
    lines = {
        "half_pixel": (1 / scale, centred),
        "half_pixel_symmetric": (1 / scale, centred + (old - new / scale) / 2),
        "pytorch_half_pixel": (1 / scale, centred if new > 1 else 0),
        "asymmetric": (1 / scale, 0),
        "tf_half_pixel_for_nn": (1 / scale, 0.5 / scale),
        "align_corners": ((old - 1) / max(new - 1, 1), 0),
        "tf_crop_and_resize": (width / max(new - 1, 1), start * (old - 1) + (new == 1) * width / 2),
    }
    require(transform in lines, f"{transform} is not a coordinate transformation")
    return lines[transform]


def _target(old: Array, scales: Interval | None, sizes: Interval | None, policy: str) -> tuple[Array, Array]:
    """The new lengths, and the scales that coordinates are divided by."""
    given = [each for each in (scales, sizes) if each is not None and each.size]
    require(len(given) == 1 and given[0].size == old.size, "Resize needs a scale or a size for each axis")
    wanted = exact(given[0])
    require((wanted >= 0).all(), "a scale or a size is negative")
    if given[0] is sizes and policy == "stretch":
        return wanted, wanted / old
    if given[0] is sizes:
        wanted = np.full(old.size, (np.min if policy == "not_larger" else np.max)(wanted / old))
    half = 0.5 * (given[0] is sizes)
    new = np.floor(old * wanted + half)
    if (new != np.floor(old.astype("f") * wanted.astype("f") + half)).any():
        raise NoOracle("the size of this Resize depends on rounding")
    return new.astype(np.intp), wanted


@kernel("Resize", since=11)
def resize(
    x: Interval,
    roi: Interval | None = None,
    scales: Interval | None = None,
    sizes: Interval | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Interval:
    chosen = axes_of(axes or [*range(x.ndim)], x.ndim)
    lengths, factors = _target(np.take(x.shape, chosen), scales, sizes, keep_aspect_ratio_policy)
    if not (x.size and lengths.all()):
        require(not lengths.all() or 0 in np.delete(x.shape, chosen), "there is nothing to resize")
        return Interval.of(
            np.empty([dict(zip(chosen, lengths, strict=True)).get(*each) for each in enumerate(x.shape)]),
            x.dtype,
        )
    crops, window = coordinate_transformation_mode == "tf_crop_and_resize", np.repeat([0, 1], len(chosen))
    if crops:
        require(
            roi is not None and roi.size == window.size, "cropping needs a start and an end for each axis"
        )
        window = exact(roi) if roi else window
        if not (sizes and sizes.size):
            raise Unspecified("the spec's formula and its examples give a scaled crop different sizes")

    def sampled(image: Interval, axis: int, at: Array, scale: float) -> Interval:
        last, trailing = image.shape[axis] - 1, tuple(range(axis + 1 - x.ndim, 0))
        if mode == "nearest":
            result = part(image, along(axis, _NEAREST[nearest_mode](at).clip(0, last).astype(np.intp)))
        else:
            cells, weights = _taps(at, mode, cubic_coeff_a, max(1 / scale, 1) if antialias else 1)
            weights = weights * ((cells >= 0) & (cells <= last) | (not exclude_outside))
            weights = np.expand_dims(weights, trailing)
            norm = np.where(weights.any(0), weights.sum(0), 1)
            units = _UNITS[mode] / np.minimum(np.abs(norm), 1)
            result = _blended(part(image, along(axis, cells.clip(0, last))), weights / norm, axis, units)
        if not crops:
            return result
        outside, fill = (
            np.expand_dims((at < 0) | (at > last), trailing),
            np.array(extrapolation_value).astype(x.dtype),
        )
        return moved(lambda v: np.where(outside, fill.astype(v.dtype), v), result)

    result = x if mode == "nearest" else _as_floats(x)
    for axis, new, scale, start, end in zip(chosen, lengths, factors, *window.reshape(2, -1), strict=True):
        slope, offset = _line(coordinate_transformation_mode, x.shape[axis], new, scale, start, end)
        if (slope, offset, new) == (1, 0, x.shape[axis]):
            continue
        at = slope * np.arange(new) + offset
        tries = [at]
        if abs(math.frexp(slope)[0]) != 0.5 or offset * 256 % 1:  # halving and doubling are exact
            symmetric = coordinate_transformation_mode == "half_pixel_symmetric"
            size = np.abs(at) + 2 * abs(offset) + bool(offset) + symmetric * x.shape[axis] / 2
            error = _coordinate_error(size, x.dtype if x.is_float else np.dtype("f"))
            tries += [at - error, at + error]
        if new == x.shape[axis] and not crops:  # the spec also defines the scale as new / old
            tries.append(np.arange(new) + 0.5 * (coordinate_transformation_mode == "tf_half_pixel_for_nn"))
        result = _either([sampled(result, axis, each, scale) for each in tries], mode)
    return _as_type(result, x)


@kernel("Upsample", since=7)
@kernel("Resize")
def upsample(
    x: Interval, given: Interval | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Interval:
    """These opsets name no coordinate transformation. This is the one that onnx's version converter picks."""
    given = given or Interval.of(scales, np.float32)
    if mode == "nearest" and (given.value % 1).any():
        raise Unspecified("before opset 11 the spec does not say which cell is nearest")
    return resize(
        x, None, given, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _reflected(at: Array, low: float, high: float) -> Array:
    width = high - low
    return high - np.abs((at - low) % (2 * width) - width) if width else np.zeros_like(at)


@kernel("GridSample")
def grid_sample(
    x: Interval, grid: Interval, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Interval:
    rank, mode, size = x.ndim - 2, mode.removeprefix("bi"), np.array(x.shape[2:])
    require(
        grid.ndim == x.ndim and grid.shape[-1] == rank and grid.shape[0] == x.shape[0],
        "the grid does not fit",
    )
    if not (x.size and (grid.magnitude < 2**20).all() and (grid.radius * size.max() < 0.5).all()):
        raise NoOracle(
            "the oracle samples only an image with cells, at coordinates that are finite and known"
        )
    image, margin = x if mode == "nearest" else _as_floats(x), 0 if align_corners else 0.5
    half, batch = (size - 1) / 2 + margin, np.arange(x.shape[0]).reshape(-1, *[1] * rank)

    def padded(at: Array, length: int) -> Array:
        return _reflected(at, -margin, length - 1 + margin) if padding_mode == "reflection" else at

    def sampled(points: Array) -> Interval:
        key, weights, inside = [], np.ones(1), np.ones(1, bool)
        for axis, length in enumerate(size):  # each axis's taps get a dimension of their own, in front
            at, others = padded(points[..., axis], length), (*range(axis), *range(axis + 1, rank))
            cells, weight = (
                (np.rint(at)[None], np.ones_like(at)[None]) if mode == "nearest" else _taps(at, mode)
            )
            cells, weights = (
                np.expand_dims(padded(cells, length), others),
                weights * np.expand_dims(weight, others),
            )
            inside = inside & ((cells >= 0) & (cells < length) | (padding_mode != "zeros"))
            key.append(cells.clip(0, length - 1).astype(np.intp))
        shape = (math.prod(weights.shape[:rank]), *points.shape[:-1])
        found = moved(
            lambda v, zero: np.where(inside[..., None], v[(batch, slice(None), *key)], zero).reshape(
                *shape, x.shape[1]
            ),
            image,
            blank(image),
        )
        if mode == "nearest":
            return part(found, 0)
        return _blended(found, weights.reshape(*shape, 1), 0, rank * _UNITS[mode])

    value, radius = grid.value[..., ::-1], grid.radius[..., ::-1]
    # Short coordinates stay exact, but the spec does not say whether a tie is broken before it is reflected.
    doubtful = (value * 256 % 1 != 0) | (np.abs(value) >= 1) & (padding_mode == "reflection")
    error = (radius + _coordinate_error(np.abs(value) + 1, grid.dtype) * doubtful) * half
    shifts = [0, *(error * signs for signs in product((-1, 1), repeat=rank) if error.any())]
    result = _either([sampled((value + 1) * half - margin + shift) for shift in shifts], mode)
    if (mode, padding_mode) == ("cubic", "border"):
        beyond = (grid.magnitude >= 1).any(-1, keepdims=True)
        result = unspecified(result, beyond, "whether a cubic's centre or only its cells move to the border")
    return moved(lambda v: np.moveaxis(v, -1, 1), _as_type(result, x))
