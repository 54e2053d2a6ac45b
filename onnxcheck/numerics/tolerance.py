"""The fixed-tolerance rule: an element passes when |e - a| <= max(atol, rtol * |e|, rtol * |a|)."""

import math
from typing import NamedTuple

import numpy as np

from onnxcheck.findings import Element
from onnxcheck.numerics.dtypes import Array, is_float

LISTED = 10


class Mismatches(NamedTuple):
    count: int  # type: ignore[assignment]
    first: list[Element]  # at most LISTED, in row-major order
    worst: Element
    special: bool  # whether the worst is a NaN, an infinity or the sign of a zero


def compare(
    expected: Array, actual: Array, *, atol: float, rtol: float, signed_zeros: bool = False
) -> Mismatches | None:
    """The mismatches between two arrays of one shape and type, or None if there are none.

    Integers, booleans and strings must be equal. NaN matches only NaN, and an infinity only itself. +0
    matches -0 unless `signed_zeros`. The worst element exceeds its tolerance by the largest factor.
    """
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        raise ValueError(f"cannot compare {expected.dtype}{expected.shape} with {actual.dtype}{actual.shape}")
    inexact = is_float(expected.dtype) or expected.dtype.kind == "c"
    with np.errstate(all="ignore"):
        differs = expected != actual
        if signed_zeros and is_float(expected.dtype):
            differs |= np.signbit(expected) != np.signbit(actual)
        places = np.flatnonzero(differs)
        if not inexact or not places.size:
            return describe(expected, actual, places)
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        e, a = expected.flat[places].astype(wide), actual.flat[places].astype(wide)
        allowed = np.fmax(atol, rtol * np.maximum(np.abs(e), np.abs(a)))
        allowed[~(np.isfinite(e) & np.isfinite(a)) | (e == a)] = 0
        passes = ((np.abs(e - a) <= allowed) & (e != a)) | (np.isnan(e) & np.isnan(a))
    return describe(expected, actual, places[~passes], allowed[~passes])


def describe(
    expected: Array, actual: Array, places: Array, allowed: Array | None = None
) -> Mismatches | None:
    """The record for the elements at the flat indices `places`, each with the error that it was allowed."""
    if not places.size:
        return None
    limits = np.zeros(places.size) if allowed is None else allowed
    e, a = expected.flat[places], actual.flat[places]

    def element(k: int) -> Element:
        index = [int(i) for i in np.unravel_index(places[k], expected.shape)]
        show = repr if expected.dtype.hasobject else str
        return Element(
            index=index, got=show(a[k]), right=show(e[k]), allowed=f"{limits[k]:.3g}" if limits[k] else ""
        )

    with np.errstate(all="ignore"):
        distance = _distance(e, a)
        worst = int(np.argmax(distance / limits if limits.all() else distance))  # argmax ranks NaN highest
    special = is_float(e.dtype) and (
        not (math.isfinite(e[worst]) and math.isfinite(a[worst])) or e[worst] == a[worst]
    )
    return Mismatches(
        places.size, [element(k) for k in range(min(places.size, LISTED))], element(worst), bool(special)
    )


def _distance(e: Array, a: Array) -> Array:
    if e.dtype.kind in "OSUT":
        return np.ones(e.size)
    if e.dtype.kind in "iu":  # exact, though the difference may not fit the type
        return np.maximum(e, a).astype(np.uint64) - np.minimum(e, a).astype(np.uint64)
    wide = np.complex128 if e.dtype.kind == "c" else np.float64
    return np.abs(e.astype(wide) - a.astype(wide))
