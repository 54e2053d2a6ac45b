"""Elementwise arithmetic. Other families compose their kernels from `add`, `sub`, `mul`, `div` and `sqrt`."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import (
    broadcast_shape,
    exact,
    freed,
    hull,
    monotone,
    require,
    rounded,
    stepped,
    unspecified,
)
from onnxcheck.oracle.registry import kernel

# GPUs divide by an approximate reciprocal: WGSL allows 2.5 ulp for a quotient, and takes a square root as the
# reciprocal of a 2 ulp inverse root. An ulp is up to two units of rounding.
DIVISION_UNITS = 5
ROOT_UNITS = 9


def number(value: float, like: Interval) -> Interval:
    """An exact scalar of another tensor's type."""
    return Interval.of(value, like.dtype)


def approximate(x: Interval, units: float | Array, absolute: float | Array | None = None) -> Interval:
    """Adds an error in roundings of float32. Narrow types borrow its routines, and round once more."""
    share = min(1.0, 2.0**-24 / current().format(x.dtype).unit)
    if share == 1 or current().lenient:
        return rounded(x, units, scale=absolute)
    return rounded(x, 1 + units * share, scale=None if absolute is None else absolute * share)


def integer_op(
    function: Callable[..., Any], *xs: Interval, through: Callable[..., Interval] = monotone
) -> Interval:
    """Exact arithmetic on integers. The spec does not say that overflow wraps."""
    result = through(function, *xs)
    wide = through(function, *(retyped(x, np.float64) for x in xs))
    lowest, highest = span(xs[0].dtype)
    # Near the ends of a 64-bit type float64 cannot tell, but a result that wrapped is far from the true one.
    wrapped = (np.abs(wide.lo - result.lo) > highest / 2) | (np.abs(wide.hi - result.hi) > highest / 2)
    return unspecified(result, wrapped | (wide.lo < lowest) | (wide.hi > highest), "integer overflow")


def retyped(x: Interval, dtype: DTypeLike) -> Interval:
    """The same numbers under another type, with no rounding."""
    return Interval.of(x.value, dtype) if x.lo is x.hi else Interval.between(x.value, x.lo, x.hi, dtype)


def is_short(x: Interval) -> bool:
    """Whether these are exact numbers of a few bits, such as masks and sizes, which nothing rounds."""

    def short(array: Array) -> bool:
        fraction = np.frexp(array)[0] * min(2.0**16, 1 / current().format(x.dtype).unit)
        return bool(((fraction == np.rint(fraction)) & (array * 256 == np.rint(array * 256))).all())

    return x.lo is x.hi and short(x.value.flat[:16]) and short(x.value) and x.magnitude.max(initial=0) < 2**15


def _additive(function: Callable[..., Any], a: Interval, b: Interval) -> Interval:
    if not a.is_float:
        return integer_op(function, a, b)
    result = monotone(function, a, b)
    if all(map(is_short, (a, b, result))):
        return result
    if not current().fused:
        return rounded(result)
    # Reassociated, or with a factor distributed over it, a sum rounds each of its terms as well.
    # The lenient bound is a sound result's one rounding, plus the 2 units of the float next to it.
    return rounded(
        result, 3 if current().admits_an_ulp else 2.5, scale=np.minimum(a.magnitude, b.magnitude) * 4
    )


@kernel("Add", since=7)
def add(a: Interval, b: Interval) -> Interval:
    return _additive(np.add, a, b)


@kernel("Sub", since=7)
def sub(a: Interval, b: Interval) -> Interval:
    return _additive(np.subtract, a, b)


@kernel("Mul", since=7)
def mul(a: Interval, b: Interval) -> Interval:
    if not a.is_float:
        return integer_op(np.multiply, a, b)
    result = monotone(np.square, absolute(a)) if a is b else monotone(np.multiply, a, b)
    return result if all(map(is_short, (a, b, result))) else rounded(result, 2 if current().fused else 1)


@kernel("Div", since=7)
def div(a: Interval, b: Interval) -> Interval:
    if a.is_float:
        pole = (np.signbit(b.lo) != np.signbit(b.hi)) & ~np.isnan(b.lo)
        return approximate(freed(monotone(np.divide, a, b), pole), DIVISION_UNITS)
    quotient = monotone(lambda x, y: (x - np.fmod(x, y)) // y, a, b)
    quotient = unspecified(
        quotient, (a.lo == span(a.dtype)[0]) & (b.lo <= -1) & (b.hi >= -1), "integer overflow"
    )
    return unspecified(quotient, (b.lo <= 0) & (b.hi >= 0), "integer division by zero")


@kernel("Reciprocal")
def reciprocal(x: Interval) -> Interval:
    return div(number(1, x), x)


@kernel("Sqrt")
def sqrt(x: Interval) -> Interval:
    return approximate(monotone(np.sqrt, x), ROOT_UNITS)


@kernel("Mod")
def mod(a: Interval, b: Interval, *, fmod: int = 0, opset: int) -> Interval:
    require(fmod or not a.is_float or opset >= 28, "Mod of floats needs fmod=1")
    function = np.fmod if fmod else np.mod
    result = monotone(function, a, b)
    if not a.is_float:
        result = freed(result, (a.lo != a.hi) | (b.lo != b.hi))
        return unspecified(result, b.value == 0, "integer division by zero")
    quotient = monotone(np.divide, a, b)
    if current().lenient:  # WGSL takes the remainder as a - b * trunc(a / b)
        quotient, result = div(a, b), rounded(result, scale=2 * a.magnitude)
    wraps = stepped(np.trunc if fmod else np.floor, quotient)
    return freed(result if fmod else rounded(result), wraps.lo < wraps.hi)


@kernel("Neg")
def neg(x: Interval) -> Interval:
    if x.is_float:
        return monotone(np.negative, x)
    return integer_op(np.negative, x)


@kernel("Abs")
def absolute(x: Interval) -> Interval:
    result = monotone(np.abs, x) if x.is_float else integer_op(np.abs, x)
    return result if x.lo is x.hi else hull(result, number(0, x), (x.lo < 0) & (x.hi > 0))


@kernel("Sum")
def sum_(*xs: Interval) -> Interval:
    current().fused |= len(xs) > 2
    return reduce(add, xs)


@kernel("Mean")
def mean(*xs: Interval) -> Interval:
    return div(sum_(*xs), number(len(xs), xs[0]))


def _extreme(function: Callable[..., Any], *xs: Interval) -> Interval:
    result = reduce(lambda a, b: monotone(function, a, b), xs)
    return unspecified(result, result.is_float and np.isnan(result.value), "NaN in a maximum or a minimum")


@kernel("Max")
def maximum(*xs: Interval) -> Interval:
    return _extreme(np.maximum, *xs)


@kernel("Min")
def minimum(*xs: Interval) -> Interval:
    return _extreme(np.minimum, *xs)


@kernel("Clip", since=11)
def clip(x: Interval, low: Interval | None = None, high: Interval | None = None) -> Interval:
    result = x if low is None else maximum(x, low)
    result = result if high is None else minimum(result, high)
    if x.is_float and (low is None or high is None):  # a missing limit is the type's largest finite number
        largest = current().format(x.dtype).largest
        result = hull(
            result, monotone(lambda v: np.clip(v, -largest, largest), result), np.isinf(result.value)
        )
    return result


@kernel("Clip")
def clip_by_attributes(x: Interval, *, min: float | None = None, max: float | None = None) -> Interval:
    limits = (None if end is None else Interval.of(np.array(end).astype(x.dtype)) for end in (min, max))
    return clip(x, *limits)


@kernel("Floor")
def floor(x: Interval) -> Interval:
    return stepped(np.floor, x)


@kernel("Ceil")
def ceil(x: Interval) -> Interval:
    return stepped(np.ceil, x)


@kernel("Round")
def round_(x: Interval) -> Interval:
    return stepped(np.rint, x)


@kernel("Sign")
def sign(x: Interval) -> Interval:
    return unspecified(stepped(np.sign, x), x.is_float and np.isnan(x.value), "the sign of NaN")


@kernel("Pow", since=7)
def power(x: Interval, y: Interval) -> Interval:
    broadcast_shape(x.shape, y.shape)
    if not x.is_float:
        return _integer_power(x, y)
    y = retyped(y, x.dtype)
    result = monotone(np.power, x, y)
    if x.lo is not x.hi:
        crosses = (x.lo < 0) & (x.hi > 0)
        result = freed(hull(result, number(0, x), crosses & (y.value > 0)), crosses & (y.lo < 0))
    # GPUs take exp2(y * log2(x)), which multiplies the logarithm's error by its size.
    logarithm = np.nan_to_num(np.abs(np.log(np.abs(result.value))), posinf=0)
    return approximate(result, 8 + 4 * np.abs(y.value) + 4 * logarithm)


def _integer_power(x: Interval, y: Interval) -> Interval:
    base, exponent = np.broadcast_arrays(exact(x), exact(y))
    real = np.power(base.astype(np.float64), exponent.astype(np.float64))
    whole = (exponent >= 0) & (exponent == np.floor(exponent))
    lowest, highest = span(x.dtype)
    fits = (lowest <= real) & (real < highest + 1)
    natural = np.power(base, np.where(whole & fits, exponent, 0).astype(np.uint64).astype(base.dtype))
    result = Interval.of(np.where(whole, natural, np.where(fits, real, 0).astype(base.dtype)), x.dtype)
    result = unspecified(result, ~whole & (np.abs(base) != 1), "an integer to a negative or fractional power")
    return unspecified(result, ~fits, "integer overflow")
