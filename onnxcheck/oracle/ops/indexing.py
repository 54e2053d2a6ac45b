"""Ops that read or write elements by index, or find indices."""

from collections.abc import Callable

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import axis_of, exact, increasing, ints, moved, require, total, unspecified
from onnxcheck.oracle.ops.elementwise import add, div, maximum, minimum, mul
from onnxcheck.oracle.ops.movement import along, part
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel

Key = tuple[Array, ...]
_REDUCTIONS: dict[str, Callable[..., Interval]] = {
    "add": add,
    "mean": add,
    "mul": mul,
    "max": maximum,
    "min": minimum,
}


def checked(indices: Array, size: int) -> Array:
    require(((indices >= -size) & (indices < size)).all(), f"an index is out of range for size {size}")
    return indices


def _element_key(x: Interval, indices: Interval, axis: int) -> Key:
    axis = axis_of(axis, x.ndim)
    require(indices.ndim == x.ndim, "the indices need the rank of the data")
    key = [*np.indices(indices.shape, sparse=True)]
    key[axis] = exact(indices)
    return tuple(map(checked, key, x.shape))


def _tuple_key(x: Interval, indices: Interval, batch_dims: int = 0) -> Key:
    require(batch_dims < indices.ndim and indices.shape[-1] + batch_dims <= x.ndim, "too many indices")
    require(indices.shape[:batch_dims] == x.shape[:batch_dims], "the batch dimensions differ")
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return tuple(map(checked, (*batch, *np.moveaxis(exact(indices), -1, 0)), x.shape))


@kernel("Gather")
def gather(x: Interval, indices: Interval, *, axis: int = 0) -> Interval:
    axis = axis_of(axis, x.ndim)
    return part(x, along(axis, checked(exact(indices), x.shape[axis])))


@kernel("GatherElements")
def gather_elements(x: Interval, indices: Interval, *, axis: int = 0) -> Interval:
    return part(x, _element_key(x, indices, axis))


@kernel("GatherND")
def gather_nd(x: Interval, indices: Interval, *, batch_dims: int = 0) -> Interval:
    require(indices.ndim and indices.shape[-1], "too few indices")
    return part(x, _tuple_key(x, indices, batch_dims))


def positions(x: Interval) -> Array:
    return np.arange(x.size).reshape(x.shape)


def scattered(x: Interval, targets: Array, updates: Interval, reduction: str = "none") -> Interval:
    """Writes each update to a position in the flattened `x`, or combines it with what is there."""
    require(targets.shape == updates.shape, "the updates do not have the shape that the indices give")
    shape, x, targets, updates = x.shape, reshaped(x, -1), targets.ravel(), reshaped(updates, -1)
    counts = np.bincount(targets, minlength=x.size)
    if reduction == "none":
        if x.dtype.kind == "O" and (counts > 1).any():
            raise Unspecified("the spec leaves open which of several updates to one element wins")
        result = unspecified(_written(x, targets, updates), counts > 1, "several updates to one element")
    elif x.dtype.kind in "bO":
        raise NoOracle("the oracle reduces only numbers")
    elif reduction in ("add", "mean") and x.is_float:
        every, terms = np.r_[: x.size, targets], moved(lambda *vs: np.concatenate(vs), x, updates)
        result = total(lambda v: np.bincount(every, v), terms, counts.max(initial=0) + 1)
        result = div(result, Interval.of(counts + 1, x.dtype)) if reduction == "mean" else result
        result = moved(lambda old, new: np.where(counts, new, old), x, result)
    else:
        combine = _REDUCTIONS[reduction]
        result, waiting = x, np.arange(targets.size)
        while waiting.size:  # each round takes one update for every element that still has any
            where, first = np.unique(targets[waiting], return_index=True)
            result = _written(result, where, combine(part(result, where), part(updates, waiting[first])))
            waiting = np.delete(waiting, first)
        if reduction == "mean":
            if not result.is_exact:
                raise NoOracle("the sum behind this mean overflows")
            result = increasing(lambda v: v // (counts + 1).astype(v.dtype), result)
    return reshaped(result, *shape)


def _written(x: Interval, targets: Array, updates: Interval) -> Interval:
    def write(old: Array, new: Array) -> Array:
        result = old.copy()
        result[targets] = new
        return result

    return moved(write, x, updates)


@kernel("ScatterElements", "Scatter")
def scatter_elements(
    x: Interval, indices: Interval, updates: Interval, *, axis: int = 0, reduction: str = "none"
) -> Interval:
    return scattered(x, positions(x)[_element_key(x, indices, axis)], updates, reduction)


@kernel("ScatterND")
def scatter_nd(x: Interval, indices: Interval, updates: Interval, *, reduction: str = "none") -> Interval:
    key = _tuple_key(x, indices)
    targets = np.broadcast_to(positions(x)[key], indices.shape[:-1] + x.shape[len(key) :])
    return scattered(x, targets, updates, reduction)


@kernel("TensorScatter")
def tensor_scatter(
    cache: Interval, update: Interval, starts: Interval | None = None, *, axis: int = -2, mode: str = "linear"
) -> Interval:
    axis = axis_of(axis, cache.ndim)
    key, size = [*np.indices(update.shape, sparse=True)], cache.shape[axis]
    if starts is not None:
        key[axis] = key[axis] + exact(starts)[key[0]]
    require(mode == "circular" or ((key[axis] >= 0) & (key[axis] < size)).all(), "the update does not fit")
    key[axis] = key[axis] % size
    return scattered(cache, positions(cache)[tuple(key)], update)


@kernel("OneHot")
def one_hot(indices: Interval, depth: Interval, values: Interval, *, axis: int = -1, opset: int) -> Interval:
    count, index = ints(depth)[0], exact(indices).astype(np.int64)
    require(count > 0 and values.shape == (2,), "OneHot needs a positive depth and two values")
    if opset < 11 and (index < 0).any():
        raise NoOracle("negative indices have no meaning before opset 11")
    hot = np.where(index < 0, index + count, index)[..., None] == np.arange(count)
    return part(values, np.moveaxis(hot, -1, axis_of(axis, hot.ndim)).astype(np.intp))


@kernel("NonZero")
def non_zero(x: Interval) -> Interval:
    if x.lo is not x.hi and ((x.lo <= 0) & (x.hi >= 0) & (x.lo < x.hi)).any():
        raise NoOracle("whether an element is zero depends on rounding")
    return Interval.of(np.argwhere(x.value).T, np.int64)


@kernel("Compress")
def compress(x: Interval, condition: Interval, *, axis: int | None = None) -> Interval:
    return gather(
        reshaped(x, -1) if axis is None else x, Interval.of(np.flatnonzero(exact(condition))), axis=axis or 0
    )


@kernel("Unique")
def unique(x: Interval, *, axis: int | None = None, sorted: int = 1) -> tuple[Interval, ...]:
    x, axis = (reshaped(x, -1), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if x.is_float and np.isnan(x.value).any():
        raise Unspecified("the spec does not say whether NaN equals NaN here")
    ranks = np.unique(exact(x), return_inverse=True)[1]  # NumPy cannot compare slices of strings
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis=axis)
    order = np.arange(first.size) if sorted else np.argsort(first)
    found = (first[order], np.argsort(order)[inverse.ravel()], counts[order])
    # Either zero may stand for both, so the values do not count as copies.
    return Interval.of(x.value.take(found[0], axis), x.dtype), *(
        Interval.of(each, np.int64) for each in found
    )
