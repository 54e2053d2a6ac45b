"""Passes results that are so close to the reference's that the oracle would pass them too.

The screen only saves time. It gives each element a part of the oracle's own bound (`allowance`), and where it
knows none, it passes nothing. Like two identical results, it trusts that the sides do not share a fault.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.graph.region import Region
from onnxcheck.judge.allowance import Allowance, Estimator
from onnxcheck.judge.region_tensors import RegionTensors
from onnxcheck.numerics.distance import inner, zero_flips
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, Value
from onnxcheck.oracle.slicing import Slice, slices
from onnxcheck.threads import THREADS, thread_pool

_UNIFORM_VARIANCE = 1 / 3  # of a uniform draw, over the square of its half-width


def passes_screen(
    region: Region, inputs: Mapping[str, Value], output: ir.Value, expected: Value, actual: Value
) -> bool:
    """Tells whether one output, in which the sides differ, passes without the oracle."""
    if not (isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)):
        return False
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype not in (np.float32, np.float64):  # in a narrow type, one ulp is more than the bound
        return False
    if expected.size <= thresholds.ZERO_SIGN_MAX_ELEMENTS and zero_flips(expected, actual).size:
        return False
    # An estimate takes many times a tensor's memory, so large ones go a slice at a time, as in the oracle.
    parts = list(slices(replace(region, outputs=(output,)), inputs, [[expected]], THREADS))

    def passes(part: Slice) -> bool:
        return _passes(region, part.inputs, output, part.of(expected), part.of(actual))

    if len(parts) == 1:
        return passes(*parts)
    with thread_pool() as pool:
        return all(pool.map(passes, parts))


@np.errstate(all="ignore")
def _passes(
    region: Region, inputs: Mapping[str, Value], output: ir.Value, expected: Value, actual: Value
) -> bool:
    assert isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
    estimator = Estimator(RegionTensors(region, inputs, output, expected), actual)
    try:
        allowance = estimator.allowance(output)
    except (NoOracle, InvalidInputs):
        return False
    if allowance is None:
        return False
    return _is_within(expected, actual, allowance)


def _is_within(expected: Array, actual: Array, allowance: Allowance) -> bool:
    """Applies the oracle's two tests: one to each element, and one to their rms."""
    # An estimate that overflowed, or is NaN, allows nothing.
    worst, noise = allowance
    if not noise.max(initial=0) < np.inf:
        worst, noise = (np.where(noise < np.inf, each, 0) for each in allowance)
    shares = np.atleast_1d(actual - expected)
    shares /= unit_roundoff(expected.dtype)
    np.abs(shares, out=shares)
    if not (shares <= worst).all():
        shares[np.atleast_1d(expected == actual)] = 0  # equal infinities, as in a mask
        if not (shares <= worst).all():
            return False
    weights = np.maximum(np.broadcast_to(worst, shares.shape), np.finfo(shares.dtype).smallest_normal)
    np.reciprocal(weights, out=weights)
    shares *= weights
    # The oracle's limit is for both errors together, and the reference's may be typical.
    limit = thresholds.NOISE_MAX_RATIO - 1
    return inner(shares, shares) <= limit**2 * _UNIFORM_VARIANCE * inner(noise * weights, weights)
