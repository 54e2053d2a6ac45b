"""Measures what the steps and ranges of a quantised site explain of its error. `site` decides from that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.narrowing import EIGHT_BIT_UNIT
from onnxcheck.align.node_changes import gain
from onnxcheck.align.views import Grid, grid_after
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.judge.sites.weights import STEP_NOISE
from onnxcheck.numerics.differences import sample_of
from onnxcheck.numerics.distance import distance, l2
from onnxcheck.numerics.dtypes import Array, is_float_tensor, is_integer

_SAMPLE = 1 << 16  # elements from which a tensor's spread is taken
_UINT8_STEPS = 255


@dataclass(frozen=True)
class Fit:
    """How the original's values lie on the grid that the converted model gives them."""

    grid: Grid
    low: float
    high: float
    clipped: float  # the share of the values
    clipping_error: float  # relative L2
    used: float  # the share of the codes from the lowest value to the highest
    of_result: bool  # or of an input

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, grid: Grid, data: Array, of_result: bool) -> "Fit":
        """Measures one tensor. A value within a step of the range does not count as clipped."""
        (bottom, top), step = grid.range, abs(grid.scale)
        low, high = float(data.min()), float(data.max())
        beyond = data[(data < bottom - step) | (data > top + step)].astype(np.float64)
        error = l2(beyond - beyond.clip(bottom, top)) / l2(data.astype(np.float64)) if beyond.size else 0.0
        used = (max(high, 0) - min(low, 0)) / (top - bottom)
        return cls(grid, low, high, beyond.size / data.size, error, used, of_result)

    @property
    def uses_its_codes(self) -> bool:
        """Whether the values span enough of the range to show that the scale is not too large."""
        return self.used >= thresholds.FEW_CODES_SHARE

    def __str__(self) -> str:
        bottom, top = self.grid.range
        return (
            f"scale {self.grid.scale:.3g} and zero point {self.grid.zero} cover {bottom:.3g} to {top:.3g}, "
            f"but the values run from {self.low:.3g} to {self.high:.3g}"
        )


def fits(alignment: Alignment, site: Site) -> list[Fit]:
    """Returns the fit of the site's result, and of each input that the site quantises itself."""
    tensors = [(site.view.grid, alignment.results(site)[0], True)] if site.view.grid else []
    for node in site.converted.nodes:
        grid = grid_after(node, 0) if node.op_type == "QuantizeLinear" else None
        source = node.inputs[0] if grid else None
        # On the result's own grid, what is clipped here may be what the original's Relu removes.
        if grid and grid != site.view.grid and source and source in site.converted.inputs:
            tensors.append((grid, alignment.given(source), False))
    return [Fit.of(grid, data, of_result) for grid, data, of_result in tensors if _has_floats(data)]


def unexplained_beyond(alignment: Alignment, site: Site, site_fits: Sequence[Fit]) -> float | None:
    """Returns the error that steps and clipping explain if the site's is far beyond it, and else None."""
    # What clipping does to the result is known. What it does through an input is only estimated.
    known = sum(fit.clipping_error for fit in site_fits if fit.of_result)
    of_inputs = math.hypot(*(fit.clipping_error for fit in site_fits if not fit.of_result))
    for steps in _errors_of_steps(alignment, site):
        explained = math.hypot(min(thresholds.CLIPPING_MAX_ERROR, of_inputs), steps)
        if site.error <= known + thresholds.QUANTIZED_SITE_MARGIN * explained:
            return None
    return explained


def amplified(alignment: Alignment, site: Site, noise: float) -> float:
    """Returns the error of the original's nodes when their inputs have this much noise, and no less than that."""
    rng, inputs = np.random.default_rng(0), alignment.inputs(site)
    for value, data in inputs.items():
        if _has_floats(data):
            noisy = data + noise * _rms(data) * rng.standard_normal(data.shape)
            inputs[value] = np.asarray(noisy).astype(data.dtype)
    outcome = alignment.original.runner.run(site.original, inputs.__getitem__)
    spread = 0 if isinstance(outcome, Failure) else distance(alignment.results(site)[0], outcome[0])
    return max(noise, spread if math.isfinite(spread) else 0)


@np.errstate(all="ignore")
def wrong_factor(expected: Value, actual: Value) -> float | None:
    """Returns the factor between two results, if the noise of quantised weights cannot have made it.

    A weight's errors are the same in every row of the result, so only its channels count as independent.
    """
    if not _has_floats(expected) or not expected.ndim:
        return None
    right, got = (x.astype(np.float64).reshape(-1, x.shape[-1]) for x in (expected, actual))
    powers = (right * right).sum(0)
    factor = (right * got).sum() / powers.sum()
    noise, channels = l2(got - factor * right) / l2(right), powers.sum() ** 2 / (powers * powers).sum()
    chance = thresholds.WEIGHT_CHANCE_DEVIATIONS * noise / np.sqrt(channels)
    allowed = max(chance + thresholds.WEIGHT_MAX_SHRINKAGE * noise**2, EIGHT_BIT_UNIT)
    return float(factor) if abs(factor - 1) > allowed else None


def diagnosis(expected: Value, actual: Value) -> str:
    """Says what the errors themselves show of their cause."""
    if not _has_floats(expected) or expected.shape != actual.shape:
        return ""
    factor = gain(expected, actual)
    if factor is not None:
        return f"the result is {factor:.3g} times the original's, as from a wrong scale"
    errors = actual.astype(np.float64) - expected
    if abs(errors.mean()) > errors.std():
        return f"the result is off by {errors.mean():+.3g} throughout, as from a wrong zero point"
    return "no one factor or offset explains it, so look at the quantised weights and their zero points"


def _errors_of_steps(alignment: Alignment, site: Site) -> Iterator[float]:
    """Yields the error to expect from the steps: as they are, and then with what the nodes make of them.

    The second costs a run. The result's own steps come after every node, and do not grow.
    """
    noises = dict(_noises(alignment, site))
    yield math.hypot(*noises.values())
    of_result = noises.pop(_codes_of_result(site), 0.0)
    inner = math.hypot(*noises.values())
    if inner:
        yield math.hypot(of_result, amplified(alignment, site, inner))


def _codes_of_result(site: Site) -> ir.Value | None:
    last = site.converted.nodes[-1]
    return last.inputs[0] if last.op_type == "DequantizeLinear" else site.converted.outputs[0]


def _noises(alignment: Alignment, site: Site) -> Iterator[tuple[ir.Value | None, float]]:
    """Yields the relative rounding noise of each quantised tensor: a step against the spread of its codes."""
    trace, shows_activations = alignment.converted, False
    if site.narrowed.unit > EIGHT_BIT_UNIT:  # too few bits for this estimate, or packed
        yield None, thresholds.PACKED_NOISE_UNITS * site.narrowed.unit
    for value in _coded_tensors(alignment, site):
        data = trace[value]
        if data.size > 1:
            shows_activations |= value in trace
            yield value, STEP_NOISE / max(float(sample_of(data, _SAMPLE).std()), STEP_NOISE)
        elif site.view.grid and value is _codes_of_result(site):
            yield value, STEP_NOISE / max(abs(float(data.sum()) - site.view.grid.zero), STEP_NOISE)
    if not shows_activations:  # a fused op may quantise its input inside
        for value, data in alignment.inputs(site).items():
            rms = _rms(data) if _has_floats(data) else 0
            if rms:
                yield value, STEP_NOISE * float(np.ptp(data)) / _UINT8_STEPS / rms


def _coded_tensors(alignment: Alignment, site: Site) -> list[ir.Value]:
    """Returns the site's quantised activations, and each node's weight. Smaller constants are zero points."""
    tensors = []
    for node in site.converted.nodes:
        codes = [x for x in (*node.inputs, *node.outputs) if x and x.dtype and _holds_codes(x.dtype.numpy())]
        tensors += [value for value in codes if value in alignment.converted]
        sizes = {value: value.const_value.size for value in codes if value.const_value is not None}
        if sizes:
            tensors.append(max(sizes, key=sizes.__getitem__))
    return list(dict.fromkeys(tensors))


def _holds_codes(dtype: np.dtype[np.generic]) -> bool:
    return is_integer(dtype) and dtype.itemsize <= 2


def _has_floats(data: Value) -> bool:
    return is_float_tensor(data) and data.size > 0


def _rms(data: Array) -> float:
    return l2(data.astype(np.float64)) / math.sqrt(data.size)
