"""Measures two float tensors element by element, each against its own size plus a typical one."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnxcheck import thresholds
from onnxcheck.numerics.distance import error_chunks, inner, l2, working_type
from onnxcheck.numerics.dtypes import Array

_SAMPLE = 1024  # elements from which a typical size is taken


class Differences(NamedTuple):
    """How two tensors differ, in units of rounding of each element's size plus the typical size."""

    worst: float
    rms: float
    bias: float  # the mean, signed away from zero: what a wrong factor shows and noise does not


@np.errstate(all="ignore")
def measure(expected: Array, actual: Array, unit: float) -> Differences:
    """Measures how two float tensors differ."""
    floor = max(typical_size(expected), float(np.finfo(working_type(expected)).smallest_normal))
    worst = squares = bias = 0.0
    for values, errors in error_chunks(expected, actual):
        scale = np.abs(values)
        scale += floor
        errors /= scale
        worst = max(worst, float(errors.max(initial=0)), -float(errors.min(initial=0)))
        squares += inner(errors, errors)
        bias += inner(errors, np.divide(values, scale, out=scale))
    count = max(expected.size, 1)
    return Differences(worst / unit, math.sqrt(squares / count) / unit, abs(bias) / count / unit)


def typical_size(array: Array) -> float:
    """Returns the rms of a sample, kept from growing with a few huge elements or with an attention mask."""
    if not array.size:
        return 0.0
    sample = sample_of(array)
    sizes = np.abs(sample[(sample != 0) & (sample > thresholds.MASKED_BELOW) & (sample < np.inf)])
    if not sizes.size:
        return 0.0
    return min(l2(sizes) / math.sqrt(sizes.size), thresholds.TYPICAL_SIZE_MEDIANS * float(np.median(sizes)))


def sample_of(array: Array, count: int = _SAMPLE) -> Array:
    """Returns up to `count` elements in float64, from the same places in all tensors of one size."""
    elements = array.reshape(-1) if array.flags.c_contiguous else array.flat  # the first is much faster
    return np.asarray(elements[_places(array.size, count)]).astype(np.float64)


@lru_cache(256)
def _places(size: int, count: int) -> Array:
    return np.arange(size) if size <= count else np.random.default_rng(0).integers(size, size=count)
