"""Tells whether two results of the same inputs are one tensor, and whether a tensor's values could show that."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.narrowing import types_in
from onnxcheck.backends.base import Value
from onnxcheck.graph.traced import traced_call
from onnxcheck.numerics.differences import measure, sample_of
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.numerics.precision import unit_roundoff

FLOAT32_UNIT = unit_roundoff(np.float32)
_ROUND_STEPS = 256  # to 1: masks, factors and counts are multiples of such a step


def gap(right: Value, got: Value) -> float:
    """Returns how far apart two tensors are: in rms, or in a share of the worst element if that is more.

    For anything but floats it is 0 or infinite.
    """
    if not (isinstance(right, np.ndarray) and isinstance(got, np.ndarray)) or right.shape != got.shape:
        return math.inf
    if not is_float(right.dtype):
        return 0.0 if np.array_equal(right, got) else math.inf
    found = measure(right, got, 1.0)
    return max(found.rms, found.worst / thresholds.EXPORT_WORST_OVER_RMS)


def pair_gap(unit: float) -> float:
    """Returns the gap up to which two tensors are one, if types with this unit had a part in them."""
    return min(thresholds.EXPORT_PAIR_UNITS * max(unit, FLOAT32_UNIT), thresholds.RELATED_MAX_GAP)


def coarsest_unit(nodes: Iterable[ir.Node]) -> float:
    """Returns the unit of the narrowest type that these nodes read or make."""
    return max((each.unit for each in types_in(nodes)), default=0.0)


@np.errstate(all="ignore")
def is_telling(data: Value) -> bool:
    """Tells whether a tensor's values identify it. Masks and zeros equal one another by chance."""
    if not isinstance(data, np.ndarray) or data.dtype.kind in "OSUTc" or not data.size:
        return False
    values = sample_of(data)
    values = values[np.isfinite(values)]
    return not is_round(values).all() or len(np.unique(values)) > 2


@np.errstate(all="ignore")
def is_round(data: Array) -> Array:
    """Tells for each element whether it is a short binary fraction, which no rounding has made."""
    return np.asarray(data.astype(np.float64) * _ROUND_STEPS % 1 == 0)


def picks_the_same(node: ir.Node, source: Value, right: Value, got: Value) -> bool:
    """Tells whether a result of a topk or a sort differs from the right one only in the order of equal values."""
    picked = traced_call(node).picked
    if not picked or not source.ndim or (right.shape, right.dtype) != (got.shape, got.dtype):
        return False
    places = np.arange(source.size).reshape(source.shape)
    try:
        repeats = right.dtype.kind == "i" and len(np.unique(picked(places, got))) < got.size
        return not repeats and gap(picked(source, right), picked(source, got)) <= pair_gap(0)
    except IndexError:
        return False
