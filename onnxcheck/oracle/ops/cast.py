"""Conversions between element types."""

from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array, from_onnx, is_float, is_narrow
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.numerics.precision import format_of
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import exact, freed, hull, monotone, rounded, stepped, unspecified
from onnxcheck.oracle.ops.elementwise import is_short, number, retyped
from onnxcheck.oracle.ops.logic import equal
from onnxcheck.oracle.registry import NoOracle, kernel


@kernel("Cast", since=6)
def cast(x: Interval, *, to: int, saturate: int = 1, round_mode: str = "up", opset: int) -> Interval:
    return converted(x, from_onnx(to), saturate, opset)


@kernel("CastLike")
def cast_like(
    x: Interval, like: Interval, *, saturate: int = 1, round_mode: str = "up", opset: int
) -> Interval:
    return converted(x, like.dtype, saturate, opset)


def converted(x: Interval, dtype: np.dtype[Any], saturate: int = 1, opset: int = 24) -> Interval:
    if dtype == x.dtype:
        return x
    if dtype.kind in "Oc" or dtype.name == "float8_e8m0fnu":  # the only type that `round_mode` applies to
        raise NoOracle(f"the oracle does not cast to {'text' if dtype.kind == 'O' else dtype}")
    if x.dtype.kind == "O":
        x = Interval.of(exact(x).astype(np.float64 if is_float(dtype) else np.int64))
    if dtype.kind == "b":
        return monotone(np.logical_not, equal(x, number(0, x)))
    if not is_float(dtype):
        return _to_integer(x, dtype)
    if current().ideal:
        return retyped(x, np.float64)
    return _to_float8(x, dtype, saturate, opset) if dtype.itemsize == 1 else _to_float(x, dtype)


def _to_integer(x: Interval, dtype: np.dtype[Any]) -> Interval:
    lowest, highest = span(dtype)
    if x.dtype.kind == "b":
        return retyped(x, dtype)
    if not x.is_float:  # wraps
        result = monotone(lambda v: v.astype(dtype), x, dtype=dtype)
        return freed(result, (x.lo != x.hi) & ((x.lo < lowest) | (x.hi > highest)))
    whole = stepped(np.trunc, x)
    if is_narrow(dtype):  # the spec does not say, and runtimes round to nearest for 4-bit types
        whole = hull(whole, stepped(np.rint, x))
    fits = (whole.lo >= lowest) & (whole.hi < highest + 1)
    result = monotone(lambda v: np.where(fits, v, 0).astype(dtype), whole, dtype=dtype)
    return unspecified(result, ~fits, "a cast of NaN or of an out-of-range number to an integer")


def _to_float(x: Interval, dtype: np.dtype[Any]) -> Interval:
    """Rounds to nearest. A backend may keep the precision, or round to float32 on the way."""
    arithmetic, unrounded = current(), retyped(x, dtype)
    if is_short(unrounded):
        return unrounded
    nearest = monotone(lambda v: v.astype(dtype), unrounded)
    result = hull(nearest, unrounded)
    if dtype.itemsize < 4:
        result = hull(result, monotone(lambda v: v.astype(np.float32).astype(dtype), unrounded))
    if not x.is_float:  # a 64-bit integer was rounded once already, to float64
        result = hull(result, rounded(unrounded), unrounded.magnitude > 2.0**53)
    if arithmetic.format(dtype).unit > 2 * format_of(dtype).unit:
        result = hull(result, rounded(unrounded))
    if arithmetic.lenient and x.is_float:  # TOSA allows truncation
        result = hull(result, rounded(unrounded, 2), np.abs(nearest.value) > np.abs(unrounded.value))
    return result


def _to_float8(x: Interval, dtype: np.dtype[Any], saturate: int, opset: int) -> Interval:
    largest = format_of(dtype).largest

    def convert(array: Array) -> Array:
        return (np.clip(array, -largest, largest) if saturate else array).astype(dtype)

    wide = retyped(x, np.float64)
    result = hull(
        stepped(convert, wide, dtype=dtype), stepped(lambda v: convert(v.astype("f")), wide, dtype=dtype)
    )
    if dtype.name.startswith("float4"):
        return unspecified(result, np.isnan(wide.value), "a cast of NaN to a type without it")
    changed = opset < 24 and dtype.name.endswith("fnuz")  # opset 24 went from NaN to the largest number
    return unspecified(result, changed & np.isinf(wide.value), "a cast of infinity to a type without it")
