"""Finds the element of an input that an element of a tensor follows, if it is that one scaled and shifted.

It looks at runs and not at ops, so it sees through any chain of reshapes, slices, casts and scalers: over a
few runs on random inputs, such a pair of elements is perfectly correlated.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnxcheck import thresholds
from onnxcheck.numerics.dtypes import Array
from onnxcheck.search.space import InputSpace
from onnxcheck.search.trial import Trial

#: Computes a tensor on a trial, or gives None if that trial does not reach it.
Observe = Callable[[Trial], Array | None]

_RUNS = 8
_MAX_PAIRS = 1 << 24  # of elements whose correlations are held at once


class Source(NamedTuple):
    """An element of a tensor is `slope` times `element` of a flattened input, plus `offset`."""

    input: str
    element: int
    slope: float
    offset: float

    def giving(self, wanted: Array | float, dtype: np.dtype) -> Array:
        """Returns the values of the input that give these."""
        with np.errstate(all="ignore"):
            exact = (np.asarray(wanted, np.float64) - self.offset) / self.slope
            if dtype.kind in "iu":
                exact = np.rint(np.nan_to_num(exact)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            return np.asarray(exact).astype(dtype)


def trace(
    space: InputSpace,
    start: Trial,
    observe: Observe,
    elements: Sequence[int],
) -> dict[int, Source]:
    """Returns the sources of those of these flat elements that have one."""
    trials = [start.changed(space.redrawn(start.feeds), "other values") for _ in range(_RUNS)]
    runs = [(trial, data) for trial in trials if (data := observe(trial)) is not None]
    runs = [(trial, data) for trial, data in runs if data.size > max(elements)]
    if len(runs) < _RUNS - 2:
        return {}
    results = np.stack([data.ravel()[list(elements)].astype(np.float64) for _, data in runs], axis=1)
    found = {}
    for name in (name for name, data in start.feeds.items() if trials[0].feeds[name] is not data):
        given = np.stack([trial.feeds[name].ravel().astype(np.float64) for trial, _ in runs], axis=1)
        for at, index in _correlated(results, given):
            found[elements[at]] = Source(name, index, *_line(given[index], results[at]))
    return found


@np.errstate(all="ignore")
def _correlated(results: Array, given: Array) -> list[tuple[int, int]]:
    """Returns the pairs of rows, one of each, whose correlation is 1 or -1."""

    def standardized(rows: Array) -> Array:
        centred = rows - rows.mean(axis=1, keepdims=True)
        return np.nan_to_num(centred / np.linalg.norm(centred, axis=1, keepdims=True), posinf=0, neginf=0)

    results, given, found = standardized(results), standardized(given), []
    step = max(_MAX_PAIRS // len(given), 1)
    for first in range(0, len(results), step):
        fits = np.abs(np.einsum("ir,jr->ij", results[first : first + step], given))
        good = np.flatnonzero(fits.max(axis=1) > 1 - thresholds.TRACING_MAX_MISFIT)
        found += [(first + int(at), int(fits[at].argmax())) for at in good]
    return found


def _line(x: Array, y: Array) -> tuple[float, float]:
    """Returns the slope and the offset. They are exact where values are only moved."""
    if np.array_equal(x, y):
        return 1.0, 0.0
    if np.ptp(y - x) == 0:
        return 1.0, float(y[0] - x[0])
    slope, offset = np.polyfit(x, y, 1)
    return float(slope), float(offset)
