"""Comparisons, logic, bit operations and Where."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import (
    broadcast_shape,
    freed,
    hull,
    monotone,
    moved,
    require,
    stepped,
    unspecified,
)
from onnxcheck.oracle.registry import kernel


def _register_monotone(op_type: str, function: Callable[..., Any], since: int = 7) -> None:
    kernel(op_type, since=since)(lambda *xs: stepped(function, *xs, dtype=bool))


_register_monotone("Less", np.less)
_register_monotone("LessOrEqual", np.less_equal)
_register_monotone("Greater", np.greater)
_register_monotone("GreaterOrEqual", np.greater_equal)
_register_monotone("And", np.logical_and)
_register_monotone("Or", np.logical_or)
_register_monotone("Xor", np.logical_xor)
_register_monotone("Not", np.logical_not, since=1)
_register_monotone("IsNaN", np.isnan)


@kernel("Equal", since=7)
def equal(a: Interval, b: Interval) -> Interval:
    result = stepped(np.equal, a, b, dtype=bool)
    if a.lo is a.hi and b.lo is b.hi:
        return result
    return freed(result, (a.lo <= b.hi) & (b.lo <= a.hi) & ((a.lo < a.hi) | (b.lo < b.hi)))


@kernel("IsInf")
def is_inf(x: Interval, *, detect_negative: int = 1, detect_positive: int = 1) -> Interval:
    wanted = [-np.inf] * bool(detect_negative) + [np.inf] * bool(detect_positive)
    return stepped(lambda v: np.isin(v, wanted), x, dtype=bool)


def _bitwise(function: Callable[..., Any], *xs: Interval) -> Interval:
    result = monotone(function, *xs)
    for x in xs:
        result = freed(result, x.lo != x.hi)
    return result


def _register_bitwise(op_type: str, function: Callable[..., Any]) -> None:
    kernel(op_type)(lambda *xs: _bitwise(function, *xs))


_register_bitwise("BitwiseAnd", np.bitwise_and)
_register_bitwise("BitwiseOr", np.bitwise_or)
_register_bitwise("BitwiseXor", np.bitwise_xor)
_register_bitwise("BitwiseNot", np.invert)


@kernel("BitShift")
def bit_shift(x: Interval, y: Interval, *, direction: str, opset: int) -> Interval:
    require(direction in ("LEFT", "RIGHT"), f"{direction} is not a direction")
    result = _bitwise(np.left_shift if direction == "LEFT" else np.right_shift, x, y)
    too_far = (y.value < 0) | (y.value >= 8 * x.dtype.itemsize)
    return unspecified(result, too_far & (opset < 28), "a shift by the type's width or more")


@kernel("Where")
def where(condition: Interval, a: Interval, b: Interval) -> Interval:
    broadcast_shape(condition.shape, a.shape, b.shape)
    chosen = moved(lambda x, y: np.where(condition.value, x, y), a, b)
    if condition.is_exact:
        return chosen
    return hull(
        chosen, moved(lambda x, y: np.where(condition.value, y, x), a, b), condition.lo != condition.hi
    )
