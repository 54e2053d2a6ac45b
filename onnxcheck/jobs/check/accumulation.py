"""Measures how far the candidate drifts from the reference when each side runs on its own results."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.graph.plan import Step
from onnxcheck.jobs.check.replay import Replayer
from onnxcheck.numerics.distance import l2
from onnxcheck.numerics.dtypes import Array, is_float

# A norm taken from n sums has a standard error of 1 / sqrt(2n), here 3%. With a prime, a channel's elements
# do not all fall into the same sum.
_SUMS = 509
_CHUNK = 128 * _SUMS


def accumulated_errors(replayer: Replayer) -> Iterator[tuple[ir.Value, float]]:
    """Yields the relative L2 difference of each float tensor that leaves a region; in a loop, the last one.

    The sides run one after the other, so each tensor is kept only as a sketch of 4 kB.
    """
    sides: list[dict[ir.Value, tuple[object, Array]]] = []

    def record(step: Step, _: Mapping[str, Value], values: list[Value]) -> list[Value]:
        for value, data in zip(step.region.outputs, values, strict=True):
            if isinstance(data, np.ndarray) and is_float(data.dtype):
                sides[-1][value] = (data.shape, np.count_nonzero(np.isfinite(data))), sketch(data)
        return values

    for worker in (replayer.pair.reference, replayer.pair.candidate):
        sides.append({})
        replayer.changed(worker, record)
    for value in sides[0].keys() & sides[1].keys():
        (form, right), (other_form, got) = (side[value] for side in sides)
        with np.errstate(all="ignore"):
            error, norm = l2(got - right), l2(right)
        relative = error / norm if norm else float(error > 0)
        yield value, relative if form == other_form else math.inf


@np.errstate(all="ignore")
def sketch(array: Array) -> Array:
    """Returns sums of the finite elements with fixed random signs, which keep L2 distances (a count sketch)."""
    rng, flat, sums = np.random.default_rng(0), array.reshape(-1), np.zeros(_SUMS)
    for start in range(0, flat.size, _CHUNK):
        chunk = flat[start : start + _CHUNK].astype(np.float64)
        chunk[~np.isfinite(chunk)] = 0
        chunk *= 2 * rng.integers(2, size=chunk.size, dtype=np.int8) - 1
        sums += np.pad(chunk, (0, -chunk.size % _SUMS)).reshape(-1, _SUMS).sum(0)
    return sums
