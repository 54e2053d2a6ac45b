"""Reductions, running totals, and ops that rank elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.oracle.bounds import (
    axis_of,
    freed,
    increasing,
    ints,
    moved,
    require,
    rounded,
    total,
    unspecified,
)
from onnxcheck.oracle.ops.elementwise import absolute, div, integer_op, is_short, mul, number, sqrt
from onnxcheck.oracle.ops.transcendental import log
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel

Axes = tuple[int, ...]
Reduction = Callable[[Interval, Axes], Interval]  # keeps the reduced axes, with length 1
_NAN_IN_ORDER = "NaN in a maximum or a minimum"


def reduced_axes(x: Interval, given: Interval | None, attribute: list[int] | None, noop: int) -> Axes:
    """The axes were an attribute, and then became an input."""
    axes = attribute or (ints(given) if given is not None else [])
    if not axes:
        return () if noop else tuple(range(x.ndim))
    return tuple(sorted({axis_of(axis, x.ndim) for axis in axes}))


def reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    def register(function: Reduction) -> Reduction:
        @kernel(op_type)
        def reduce(
            x: Interval,
            given: Interval | None = None,
            *,
            axes: list[int] | None = None,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Interval:
            chosen = reduced_axes(x, given, axes, noop_with_empty_axes)
            result = function(x, chosen)
            return result if keepdims else moved(lambda v: v.squeeze(chosen), result)

        return function

    return register


def _count(x: Interval, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _summed(add_up: Callable[..., Any], x: Interval, terms: int) -> Interval:
    return total(add_up, x, terms) if x.is_float else integer_op(add_up, x, through=increasing)


@reduction("ReduceSum")
def reduce_sum(x: Interval, axes: Axes) -> Interval:
    return _summed(lambda v: v.sum(axes, v.dtype, keepdims=True), x, _count(x, axes))


@reduction("ReduceMean")
def reduce_mean(x: Interval, axes: Axes) -> Interval:
    count = _count(x, axes)
    if x.is_float:
        result = total(lambda v: v.sum(axes, keepdims=True) / count, x, count)
        return unspecified(result, count == 0, "the mean of no elements")
    if count > span(x.dtype)[1]:
        raise NoOracle("the number of elements does not fit their type")
    return div(reduce_sum(x, axes), number(count, x))


@reduction("ReduceL1")
def reduce_l1(x: Interval, axes: Axes) -> Interval:
    return reduce_sum(absolute(x), axes)


@reduction("ReduceSumSquare")
def reduce_sum_square(x: Interval, axes: Axes) -> Interval:
    return reduce_sum(mul(x, x), axes)


@reduction("ReduceL2")
def reduce_l2(x: Interval, axes: Axes) -> Interval:
    return sqrt(reduce_sum_square(floats(x), axes))


@reduction("ReduceLogSum")
def reduce_log_sum(x: Interval, axes: Axes) -> Interval:
    return log(reduce_sum(floats(x), axes))


def floats(x: Interval) -> Interval:
    if not x.is_float:
        raise Unspecified("the spec does not say how this reduction rounds to an integer")
    return x


def _product(multiply: Callable[..., Any], x: Interval, factors: int) -> Interval:
    if not x.is_float:
        if not x.is_exact:
            raise NoOracle("a product of integers that depend on rounding")
        return integer_op(multiply, x, through=increasing)
    value, size = multiply(x.value), x.magnitude
    result = rounded(Interval.around(value, multiply(size) - np.abs(value), x.dtype), factors)
    # In some order the partial products reach that of all the large factors, or of all the small ones.
    held = np.finfo(np.float64 if x.dtype == np.float64 else np.float32)
    large, small = multiply(np.where(size > 1, size, 1)), multiply(np.where((size < 1) & (size > 0), size, 1))
    risky = (large > held.max) & (np.abs(value) < held.max) | (small < held.tiny) & (large > 1)
    return unspecified(result, risky, "a product whose partial products may overflow or underflow")


@reduction("ReduceProd")
def reduce_prod(x: Interval, axes: Axes) -> Interval:
    return _product(lambda v: v.prod(axes, v.dtype, keepdims=True), x, _count(x, axes))


def _extreme(function: Callable[..., Any], x: Interval, axes: Axes, empty: Any) -> Interval:
    result = increasing(lambda v: function(v, axes, keepdims=True, initial=empty), x)
    return unspecified(result, x.is_float and np.isnan(result.value), _NAN_IN_ORDER)


@reduction("ReduceMax")
def reduce_max(x: Interval, axes: Axes) -> Interval:
    return _extreme(np.max, x, axes, span(x.dtype)[0])


@reduction("ReduceMin")
def reduce_min(x: Interval, axes: Axes) -> Interval:
    return _extreme(np.min, x, axes, span(x.dtype)[1])


def _running(
    function: Callable[..., Any], empty: int, axis: int, exclusive: int, reverse: int
) -> Callable[[Array], Array]:
    def run(array: Array) -> Array:
        array = np.moveaxis(array, axis, 0)[:: -1 if reverse else 1]
        if exclusive:
            array = np.concatenate([np.full_like(array[:1], empty), array[:-1]])
        return np.moveaxis(function(array, 0, array.dtype)[:: -1 if reverse else 1], 0, axis)

    return run


@kernel("CumSum")
def cumulative_sum(x: Interval, along: Interval, *, exclusive: int = 0, reverse: int = 0) -> Interval:
    axis = axis_of(ints(along)[0], x.ndim)
    run = _running(np.cumsum, 0, axis, exclusive, reverse)
    if x.is_float and is_short(x) and is_short(counts := increasing(run, x)):
        return counts
    return _summed(run, x, x.shape[axis])


@kernel("CumProd")
def cumulative_product(x: Interval, along: Interval, *, exclusive: int = 0, reverse: int = 0) -> Interval:
    axis = axis_of(ints(along)[0], x.ndim)
    return _product(_running(np.cumprod, 1, axis, exclusive, reverse), x, x.shape[axis])


def _reversed_order(x: Interval) -> Interval:
    """Turns the largest into the smallest. Unlike negation, inverting an integer's bits cannot overflow."""
    flip = np.negative if x.is_float else np.invert
    value = flip(x.value)
    return Interval.of(value, x.dtype) if x.lo is x.hi else Interval(value, flip(x.hi), flip(x.lo), x.dtype)


def _has_nan(x: Interval, axis: int) -> Array:
    return np.asarray(x.is_float and np.isnan(x.value).any(axis, keepdims=True))


@kernel("ArgMax")
def argmax(x: Interval, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Interval:
    axis = axis_of(axis, x.ndim)
    require(x.shape[axis], "an empty axis has no largest element")

    def first(array: Array) -> Array:
        return array.argmax(axis, keepdims=True)

    def last(array: Array) -> Array:
        return x.shape[axis] - 1 - first(np.flip(array, axis))

    pick = last if select_last_index else first
    result = Interval.of(pick(x.value), np.int64)
    if x.lo is not x.hi:
        # Any element may win that can reach what the best one is sure of. Exact ties go by position.
        possible, sure = x.hi >= x.lo.max(axis, keepdims=True), x.lo == x.hi
        position = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
        possible &= ~sure | (position == pick(possible & sure))
        result = Interval.between(result.value, first(possible), last(possible), np.int64)
    result = unspecified(result, _has_nan(x, axis), _NAN_IN_ORDER)
    return result if keepdims else moved(lambda v: v.squeeze(axis), result)


@kernel("ArgMin")
def argmin(x: Interval, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Interval:
    return argmax(_reversed_order(x), axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@kernel("TopK")
def top_k(
    x: Interval,
    count: Interval | None = None,
    *,
    axis: int = -1,
    k: int = 0,
    largest: int = 1,
    sorted: int = 1,
    opset: int,
) -> tuple[Interval, Interval]:
    axis, k = axis_of(axis, x.ndim), k if count is None else ints(count)[0]
    require(0 <= k <= x.shape[axis], f"k is {k}, for an axis of {x.shape[axis]}")
    keys = moved(lambda v: np.moveaxis(v, axis, -1), _reversed_order(x) if largest else x)
    order = np.argsort(keys.value, kind="stable")
    best = increasing(lambda v: np.sort(v)[..., :k], keys)

    # A place is in doubt when its element's bound overlaps that of one ranked before or after it.
    ranked = moved(lambda v: np.take_along_axis(v, order, -1), keys)
    before, after = (
        np.maximum.accumulate(ranked.hi, -1),
        np.minimum.accumulate(ranked.lo[..., ::-1], -1)[..., ::-1],
    )
    sure = ranked.lo == ranked.hi
    tied = (before[..., :-1] == after[..., 1:]) & (~sure[..., :-1] | ~sure[..., 1:] | (opset < 11))
    overlap = (before[..., :-1] > after[..., 1:]) | tied
    edge = [(0, 0)] * (x.ndim - 1)
    doubt = np.pad(overlap, [*edge, (1, 0)]) | np.pad(overlap, [*edge, (0, 1)])
    indices = freed(Interval.of(order[..., :k], np.int64), doubt[..., :k])

    def finished(result: Interval) -> Interval:
        result = unspecified(result, _has_nan(keys, -1), _NAN_IN_ORDER)
        result = unspecified(result, not sorted and k > 1, "the order of an unsorted TopK")
        return moved(lambda v: np.moveaxis(v, -1, axis), result)

    return finished(_reversed_order(best) if largest else best), finished(indices)
