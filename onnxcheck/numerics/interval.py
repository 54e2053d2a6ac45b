"""The oracle's currency: a tensor's right values, and for each the range that rounding can explain."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnxcheck.numerics.dtypes import Array, is_float, is_integer, is_narrow


@dataclass(frozen=True, eq=False)
class Interval:
    """`lo <= value <= hi`, in three arrays of one shape that are never written to.

    Floats are held as float64 and narrow integers as int8; `dtype` is the tensor's ONNX type. NaN in all
    three arrays requires NaN. An element that spans its whole type is *free*: anything is right, NaN
    included.
    """

    value: Array
    lo: Array
    hi: Array
    dtype: np.dtype[Any]
    verbatim: bool = False  # the elements are copies of given ones, so even a zero's sign is defined

    @classmethod
    def of(cls, value: ArrayLike, dtype: DTypeLike | None = None, *, verbatim: bool = False) -> Interval:
        """An exact tensor. Floats are not rounded to `dtype`, which defaults to the array's own."""
        array = np.asarray(value)
        kind = array.dtype if dtype is None else np.dtype(dtype)
        if kind.kind in "SUT":
            kind = np.dtype(object)
        array = array.astype(_storage(kind), copy=False)
        return cls(array, array, array, kind, verbatim)

    @classmethod
    def between(cls, value: ArrayLike, lo: ArrayLike, hi: ArrayLike, dtype: DTypeLike) -> Interval:
        """Broadcasts the three. An element is free where they disagree on being NaN."""
        dtype = np.dtype(dtype)
        mid, low, high = np.broadcast_arrays(*(np.asarray(part, _storage(dtype)) for part in (value, lo, hi)))
        if is_float(dtype) and not ((low <= mid) & (mid <= high)).all():
            nans = np.isnan(mid).astype(np.int8) + np.isnan(low) + np.isnan(high)
            free = (nans == 1) | (nans == 2)
            low, high = (
                np.where(free, -np.inf, np.minimum(low, mid)),
                np.where(free, np.inf, np.maximum(high, mid)),
            )
        return cls(mid, low, high, dtype)

    @classmethod
    def around(cls, value: Array, radius: ArrayLike, dtype: DTypeLike) -> Interval:
        """Floats within `radius` of `value`."""
        return cls.of(value, dtype).widened(radius)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def is_exact(self) -> bool:
        return self.lo is self.hi or not (self.lo < self.hi).any()

    @property
    def magnitude(self) -> Array:
        """The largest absolute value of each element, as float64."""
        high = np.abs(self.hi, dtype=np.float64)
        return high if self.lo is self.hi else np.maximum(np.abs(self.lo, dtype=np.float64), high)

    @property
    def radius(self) -> Array:
        """How far each element may lie from its value, as float64: 0 for a required NaN or infinity."""
        if self.lo is self.hi or self.dtype.kind == "O":
            return np.zeros(self.shape)
        value = self.value.astype(np.float64, copy=False)
        radius = np.asarray(np.fmax(self.hi - value, value - self.lo))
        if self.is_float and radius.max(initial=0) < np.inf:
            return radius
        return np.where(self.free, np.inf, np.where(np.isnan(radius), 0, radius))

    @property
    def free(self) -> Array:
        if self.lo is self.hi or self.dtype.kind == "O":
            return np.zeros(self.shape, bool)
        lowest, highest = span(self.dtype)
        return np.asarray((self.lo == lowest) & (self.hi == highest))

    def widened(self, radius: ArrayLike) -> Interval:
        """Infinities and NaN stay as they are. A finite element with a radius that is not becomes free."""
        radius = np.asarray(radius)
        if not (plain := 0 <= radius.min(initial=0) <= radius.max(initial=0) < np.inf):
            radius = np.where(np.isfinite(self.value), radius, 0)
        lo, hi = self.lo - radius, -(-self.hi - radius)  # subtracting keeps the sign of an exact zero
        if plain and self.is_float and self.ndim and lo.shape == self.shape:
            return Interval(self.value, lo, hi, self.dtype)
        return Interval.between(self.value, lo, hi, self.dtype)

    def contains(self, array: Array) -> Array:
        """Whether each element of a result of the same shape is acceptable."""
        got = array.astype(self.value.dtype, copy=False)
        inside = got == self.value if self.lo is self.hi else (self.lo <= got) & (got <= self.hi)
        if self.is_float and not inside.all():
            inside = inside | self.free | (np.isnan(got) & np.isnan(self.value))
        return np.asarray(inside)

    def to_array(self) -> Array:
        """The right values, rounded to the tensor's type."""
        with np.errstate(all="ignore"):
            return self.value.astype(self.dtype)


def span(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The lowest and the highest value of a type."""
    if is_integer(dtype):
        info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return int(info.min), int(info.max)
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _storage(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if is_float(dtype):
        return np.dtype(np.float64)
    return np.dtype(np.int8) if is_narrow(dtype) else dtype
