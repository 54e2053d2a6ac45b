"""Ops that rearrange, join, cut and pad tensors."""

from itertools import pairwise
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import axis_of, exact, ints, moved, require
from onnxcheck.oracle.ops.shapes import axes_of, listed, reshaped
from onnxcheck.oracle.registry import Unspecified, kernel


def part(x: Interval, key: Any) -> Interval:
    """`x[key]`."""
    return moved(lambda v: v[key], x)


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis, counted from the front."""
    return (*[slice(None)] * axis, key)


def blank(like: Interval) -> Interval:
    """The scalar that fills gaps: zero, false or the empty string."""
    return Interval.of("" if like.dtype.kind == "O" else 0, like.dtype, verbatim=True)


@kernel("Transpose")
def transpose(x: Interval, *, perm: list[int] | None = None) -> Interval:
    require(perm is None or sorted(perm) == list(range(x.ndim)), f"{perm} does not permute {x.ndim} axes")
    return moved(lambda v: v.transpose(perm), x)


@kernel("Concat", since=4)
def concat(*xs: Interval, axis: int) -> Interval:
    axis = axis_of(axis, xs[0].ndim)
    others = {(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in xs}
    require(len(others) == 1, f"the shapes to concatenate differ outside axis {axis}")
    return moved(lambda *vs: np.concatenate(vs, axis), *xs)


def pieces(x: Interval, sizes: list[int], axis: int) -> list[Interval]:
    require(min(sizes, default=0) >= 0, f"cannot split {x.shape[axis]} into {sizes}")
    require(sum(sizes) == x.shape[axis], f"cannot split {x.shape[axis]} into {sizes}")
    return [part(x, along(axis, slice(*ends))) for ends in pairwise(np.cumsum([0, *sizes]))]


@kernel("Split", since=2)
def split_(
    x: Interval,
    given: Interval | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Interval, ...]:
    axis, sizes = axis_of(axis, x.ndim), listed(given, split)
    if not sizes:
        count = num_outputs or outputs
        size = -(-x.shape[axis] // count)
        sizes = [size] * (count - 1) + [x.shape[axis] - size * (count - 1) if num_outputs else size]
    return tuple(pieces(x, sizes, axis))


@kernel("Slice")
def slice_by_attributes(
    x: Interval, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Interval:
    return slice_(x, *(Interval.of(each, np.int64) for each in (starts, ends, axes) if each is not None))


@kernel("Slice", since=10)
def slice_(
    x: Interval, starts: Interval, ends: Interval, axes: Interval | None = None, steps: Interval | None = None
) -> Interval:
    chosen = axes_of(listed(axes) or list(range(starts.size)), x.ndim)
    strides = listed(steps) or [1] * starts.size
    require(len(chosen) == starts.size == ends.size == len(strides), "a slice's parameters differ in length")
    require(all(strides), "a slice's step cannot be 0")
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), strides, strict=True):
        # Going backwards from before the first element, ONNX starts at it, where Python takes nothing.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return part(x, tuple(key))


@kernel("Tile", since=6)
def tile(x: Interval, repeats: Interval) -> Interval:
    require(repeats.size == x.ndim and (exact(repeats) >= 0).all(), "Tile needs a count for each axis")
    return moved(lambda v: np.tile(v, ints(repeats)), x)


@kernel("Pad", since=2)
def pad_by_attributes(x: Interval, *, pads: list[int], mode: str = "constant", value: float = 0) -> Interval:
    return pad(x, Interval.of(pads, np.int64), Interval.of(np.array(value).astype(x.dtype)), mode=mode)


@kernel("Pad", since=11)
def pad(
    x: Interval,
    pads: Interval,
    value: Interval | None = None,
    axes: Interval | None = None,
    *,
    mode: Any = "constant",
) -> Interval:
    chosen = range(x.ndim) if axes is None else axes_of(ints(axes), x.ndim)
    require(pads.size == 2 * len(chosen), "Pad needs two numbers for each axis")
    require(mode in ("constant", "reflect", "edge", "wrap"), f"{mode} is not a mode of Pad")
    fill = reshaped(value) if value is not None and mode == "constant" else blank(x)
    widths = dict(zip(chosen, exact(pads).reshape(2, -1).T, strict=True))
    sources = [_padded_positions(size, mode, *widths.get(axis, ())) for axis, size in enumerate(x.shape)]

    def move(array: Array, filler: Array) -> Array:
        framed = np.full([size + 1 for size in array.shape], filler, array.dtype)
        framed[tuple(slice(size) for size in array.shape)] = array[()]
        return framed[np.ix_(*sources)]

    return moved(move, x, fill)


def _padded_positions(size: int, mode: Any, before: int = 0, after: int = 0) -> Array:
    """Where each element along an axis comes from; `size` stands for the constant."""
    require(size + before + after >= 0, "Pad removes more than there is")
    if mode == "constant":
        source = np.arange(-before, size + after)
        return np.where((source >= 0) & (source < size), source, size)
    grow, start, stop = (max(before, 0), max(after, 0)), max(-before, 0), size + min(after, 0)
    require(stop > start or not any(grow), f"there is nothing to pad in mode {mode}")
    cut_first = np.pad(np.arange(start, stop), grow, mode)
    if not np.array_equal(cut_first, np.pad(np.arange(size), grow, mode)[start : start + cut_first.size]):
        raise Unspecified("the spec does not say whether Pad removes elements before or after it adds others")
    return cut_first


@kernel("Trilu")
def trilu(x: Interval, k: Interval | None = None, *, upper: int = 1) -> Interval:
    require(x.ndim >= 2, "Trilu needs matrices")
    diagonal, first = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None], 0 if k is None else ints(k)[0]
    return moved(
        lambda v, zero: np.where(diagonal >= first if upper else diagonal <= first, v, zero), x, blank(x)
    )


@kernel("DepthToSpace")
def depth_to_space(x: Interval, *, blocksize: int, mode: str = "DCR") -> Interval:
    require(x.ndim == 4 and x.shape[1] % blocksize**2 == 0, "the channels do not divide into blocks")
    (n, c, h, w), b = x.shape, blocksize
    c //= b * b
    if mode == "DCR":
        x = transpose(reshaped(x, n, b, b, c, h, w), perm=[0, 3, 4, 1, 5, 2])
    else:
        x = transpose(reshaped(x, n, c, b, b, h, w), perm=[0, 1, 4, 2, 5, 3])
    return reshaped(x, n, c, h * b, w * b)


@kernel("SpaceToDepth")
def space_to_depth(x: Interval, *, blocksize: int, mode: str = "DCR") -> Interval:
    require(
        x.ndim == 4 and not any(size % blocksize for size in x.shape[2:]), "the image is not whole blocks"
    )
    (n, c, h, w), b = x.shape, blocksize
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return reshaped(
        transpose(reshaped(x, n, c, h // b, b, w // b, b), perm=order), n, c * b * b, h // b, w // b
    )


@kernel("ReverseSequence")
def reverse_sequence(x: Interval, lengths: Interval, *, batch_axis: int = 1, time_axis: int = 0) -> Interval:
    require({batch_axis, time_axis} == {0, 1} and x.ndim >= 2, "batch and time must be the first two axes")
    length, time = exact(lengths), np.arange(x.shape[time_axis])[:, None]
    require(length.shape == (x.shape[batch_axis],), "each sequence needs one length")
    require(((length >= 0) & (length <= time.size)).all(), "a sequence's length is out of range")
    source, batch = np.where(time < length, length - 1 - time, time), np.arange(length.size)
    return part(x, (source, batch) if batch_axis else (batch[:, None], source.T))
