"""How two values differ: whether at all, and by how much. A value is a tensor, a sequence or a map."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.numerics.maps import table_of

_CHUNK = 2**16  # elements at a time, so that temporaries stay in the cache
_PIECE = 2**12
_BITS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}  # by the bytes of an element


def identical(expected: object, actual: object) -> bool:
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        return (expected.shape, expected.dtype) == (actual.shape, actual.dtype) and same_bytes(
            expected, actual
        )
    return all(
        e is not None and a is not None and (e.shape, e.dtype) == (a.shape, a.dtype) and same_bytes(e, a)
        for e, a in pairs(expected, actual)
    )


def zero_flips(expected: Array, actual: Array) -> Array:
    """The flat indices where both are zero, with opposite signs."""
    if not is_float(expected.dtype):
        return np.zeros(0, int)
    places = [np.zeros(0, int)]
    for number, (one, other) in enumerate(_chunks(expected, actual)):
        if (zero := one == 0).any() and (zero := zero & (_bits(one) != _bits(other))).any():
            flipped = zero & (other == 0) & (np.signbit(one) != np.signbit(other))
            places.append(np.flatnonzero(flipped) + number * _CHUNK)
    return np.concatenate(places)


def distance(expected: object, actual: object) -> float:
    """The relative L2 difference of floats, or the share of other elements that differ.

    It is infinite where shapes, types or the places of NaN and infinities differ. For a sequence it is that of
    the worst tensor, and maps count as the one tensor of their table.
    """
    return max((_distance(e, a) for e, a in pairs(expected, actual)), default=0.0)


def finite_or_none(number: float) -> float | None:
    """A distance as a report holds it, since JSON has no infinity."""
    return float(number) if math.isfinite(number) else None


def is_exact(value: object) -> bool:
    """Whether `distance` counts this value's unequal elements: it has no floats."""
    return not any(x is not None and _is_inexact(x) for x, _ in pairs(value, value))


def _is_inexact(array: Array) -> bool:
    return is_float(array.dtype) or array.dtype.kind == "c"


def pairs(expected: object, actual: object) -> Iterator[tuple[Array | None, Array | None]]:
    """The tensors of two values, side by side. A pair of None stands for structures that differ."""
    if (one := table_of(expected)) and (other := table_of(actual)):
        yield (one.cells, other.cells) if one.keys == other.keys else (None, None)
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for items in zip(expected, actual, strict=True):
            yield from pairs(*items)
    elif isinstance(expected, np.ndarray | np.generic) and isinstance(actual, np.ndarray | np.generic):
        yield np.asarray(expected), np.asarray(actual)
    elif expected is not None or actual is not None:
        yield None, None


def _chunks(e: Array, a: Array) -> Iterator[tuple[Array, Array]]:
    e, a = e.reshape(-1), a.reshape(-1)
    for start in range(0, e.size, _CHUNK):
        yield e[start : start + _CHUNK], a[start : start + _CHUNK]


def same_bytes(e: Array, a: Array) -> bool:
    if e.dtype.hasobject:
        return np.array_equal(e, a)
    if e.size <= _CHUNK or e.itemsize not in _BITS:
        return e.tobytes() == a.tobytes()
    return all((one == other).all() for one, other in _chunks(_bits(e), _bits(a)))


def _bits(array: Array) -> Array:
    return array.view(_BITS[array.itemsize])


def working_type(array: Array) -> np.dtype[Any]:
    """A type that holds the difference of two close elements exactly."""
    return np.promote_types(array.dtype if array.dtype.kind in "fc" else np.float32, np.float32)


def error_chunks(e: Array, a: Array) -> Iterator[tuple[Array, Array]]:
    """Chunks of `e` and of `a - e`. A NaN or an infinity is no error if both have it, or else an infinite one."""
    working = working_type(e)
    for one, other in _chunks(e, a):
        values, results = one.astype(working, copy=False), other.astype(working, copy=False)
        errors = results - values
        if not np.isfinite(errors).all():
            same = (values == results) | (np.isnan(values) & np.isnan(results))
            errors = np.where(np.isfinite(errors), errors, np.where(same, 0, np.inf))
            values = np.where(np.isfinite(values), values, 0)
        yield values, errors


@np.errstate(all="ignore")
def _distance(e: Array | None, a: Array | None) -> float:
    if e is None or a is None or (e.shape, e.dtype) != (a.shape, a.dtype):
        return math.inf
    if not _is_inexact(e):
        return np.count_nonzero(e != a) / max(e.size, 1)
    error = norm = 0.0
    for values, errors in error_chunks(e, a):
        error, norm = math.hypot(error, l2(errors)), math.hypot(norm, l2(values))
    return error / norm if norm else error if error == math.inf else float(error > 0)


@np.errstate(all="ignore")
def inner(one: Array, other: Array) -> float:
    """Returns the dot product, from pieces too short for BLAS's threads, which would spin against the workers."""
    one, other = one.ravel().conj(), other.ravel()
    whole = one.size - one.size % _PIECE
    pieces = one[:whole].reshape(-1, 1, _PIECE) @ other[:whole].reshape(-1, _PIECE, 1)
    return float((pieces.sum() + one[whole:] @ other[whole:]).real)


def l2(array: Array) -> float:
    """The L2 norm, even where the squares leave the range of the type."""
    norm = math.sqrt(inner(array, array))
    if 1e-14 < norm < math.inf or not 0 < (top := float(np.abs(array).max(initial=0))) < math.inf:
        return norm
    return top * l2(array / top)
