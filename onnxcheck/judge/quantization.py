"""Whether the steps of a quantised site explain its error, and what is wrong if they do not."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck.align.changes import gain
from onnxcheck.align.views import Grid, grid_after
from onnxcheck.align.walk import Site, Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.worker import Failure
from onnxcheck.numerics.distance import distance, l2
from onnxcheck.numerics.dtypes import Array, is_float, is_integer

_STEP_NOISE = 12**-0.5  # the rms error of rounding to the nearest step, in steps
_PACKED_NOISE = 2  # units: a block of normal weights spans about 6 deviations, and 6 / sqrt(12) is 1.7
_MOST_ELEMENTS = 1 << 16  # from which a tensor's spread is taken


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
        (bottom, top), step = grid.range, abs(grid.scale)
        low, high = float(data.min()), float(data.max())
        beyond = data[(data < bottom - step) | (data > top + step)].astype(np.float64)
        error = l2(beyond - beyond.clip(bottom, top)) / l2(data.astype(np.float64)) if beyond.size else 0.0
        used = (max(high, 0) - min(low, 0)) / (top - bottom)
        return cls(grid, low, high, beyond.size / data.size, error, used, of_result)

    def __str__(self) -> str:
        bottom, top = self.grid.range
        return (
            f"scale {self.grid.scale:.3g} and zero point {self.grid.zero} cover {bottom:.3g} to {top:.3g}, "
            f"but the values run from {self.low:.3g} to {self.high:.3g}"
        )


def fits(walk: Walk, site: Site) -> Iterator[Fit]:
    """For the site's result, and for the inputs that it quantises itself."""
    tensors = [(site.view.grid, walk.results(site)[0], True)] if site.view.grid else []
    for node in site.converted.nodes:
        grid = grid_after(node, 0) if node.op_type == "QuantizeLinear" else None
        # On the result's own grid, what is clipped here may be what the original's Relu removes.
        if grid and grid != site.view.grid and (value := node.inputs[0]) and value in site.converted.inputs:
            tensors.append((grid, walk.given(value), False))
    return (Fit.of(grid, data, own) for grid, data, own in tensors if _is_float_tensor(data))


def explained_errors(walk: Walk, site: Site) -> Iterator[float]:
    """The relative error that the site's steps lead one to expect: first as they are, then, at the cost of a
    run, with what the nodes make of them. The result's own steps come after every node, and do not grow.
    """
    noises, last = dict(_noises(walk, site)), site.converted.nodes[-1]
    yield math.hypot(*noises.values())
    codes = last.inputs[0] if last.op_type == "DequantizeLinear" else site.converted.outputs[0]
    final = noises.pop(codes, 0.0)
    if inner := math.hypot(*noises.values()):
        yield math.hypot(final, amplified(walk, site, inner))


def amplified(walk: Walk, site: Site, noise: float) -> float:
    """The relative error of the original's nodes when their inputs have this much noise, and no less."""
    rng, inputs = np.random.default_rng(0), walk.inputs(site)
    for value, data in inputs.items():
        if _is_float_tensor(data):
            inputs[value] = np.asarray(data + noise * _rms(data) * rng.standard_normal(data.shape)).astype(
                data.dtype
            )
    noisy = walk.original.run(site.original, inputs.__getitem__)
    spread = 0 if isinstance(noisy, Failure) else distance(walk.results(site)[0], noisy[0])
    return max(noise, spread if math.isfinite(spread) else 0)


def diagnosis(expected: Value, actual: Value) -> str:
    """What the errors themselves say of their cause."""
    if not _is_float_tensor(expected) or expected.shape != actual.shape:
        return ""
    if (factor := gain(expected, actual)) is not None:
        return f"the result is {factor:.3g} times the original's, as from a wrong scale"
    errors = actual.astype(np.float64) - expected
    if abs(errors.mean()) > errors.std():
        return f"the result is off by {errors.mean():+.3g} throughout, as from a wrong zero point"
    return "no one factor or offset explains it, so look at the quantised weights and their zero points"


def _noises(walk: Walk, site: Site) -> Iterator[tuple[ir.Value | None, float]]:
    """The relative rounding noise of each quantised tensor: a step against the spread of its codes."""
    trace, shown = walk.converted, False
    if site.narrowed.unit > 2.0**-8:  # too few bits for this estimate, or packed
        yield None, _PACKED_NOISE * site.narrowed.unit
    tensors: dict[ir.Value, None] = {}
    for node in site.converted.nodes:
        codes = [x for x in (*node.inputs, *node.outputs) if x and x.dtype and _holds_codes(x.dtype.numpy())]
        weights = [x for x in codes if x.const_value is not None]  # and their zero points, which are smaller
        tensors |= dict.fromkeys(x for x in codes if x in trace)
        tensors |= dict.fromkeys(sorted(weights, key=lambda x: -x.const_value.size)[:1])  # type: ignore[union-attr]
    for value in tensors:
        if (data := trace[value]).size > 1:
            shown |= value in trace
            yield value, _STEP_NOISE / max(float(_thinned(data).std()), _STEP_NOISE)
    for value, data in () if shown else walk.inputs(site).items():  # a fused op may quantise its input inside
        if _is_float_tensor(data) and (rms := _rms(data)):
            yield value, _STEP_NOISE * float(np.ptp(data)) / 255 / rms


def _holds_codes(dtype: np.dtype[np.generic]) -> bool:
    return is_integer(dtype) and dtype.itemsize <= 2


def _is_float_tensor(data: Value) -> bool:
    return isinstance(data, np.ndarray) and is_float(data.dtype) and data.size > 0


def _thinned(data: Array) -> Array:
    places = np.random.default_rng(0).integers(data.size, size=_MOST_ELEMENTS)
    return (data.flat[places] if data.size > _MOST_ELEMENTS else data).astype(np.float64)


def _rms(data: Array) -> float:
    return l2(data.astype(np.float64)) / math.sqrt(data.size)
