"""Evaluates both sides of a site on the oracle as if no type rounded, from the same exact inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.views import Grid, View, grid_of, may_be_float
from onnxcheck.backends.base import Value
from onnxcheck.graph import traced
from onnxcheck.graph.region import Region, name_of
from onnxcheck.numerics.differences import typical_size
from onnxcheck.numerics.dtypes import Array, is_float, is_float_tensor
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import NoOracle, evaluate


@dataclass(frozen=True)
class IdealSite:
    """A site whose results come in float64 and in the original's layout. Evaluating raises as the oracle does.

    A quantiser may leave a last Relu or Clip to the range of its codes, so results are clipped to that range.
    """

    alignment: Alignment
    site: Site
    original: Region  # the site's own nodes, or more where that makes both sides read the same tensors

    @classmethod
    def of(cls, alignment: Alignment, site: Site) -> "IdealSite":
        """Returns a site whose sides start from the same tensors, unless that takes far more nodes."""
        grown = alignment.from_same_inputs(site)
        is_small = grown and len(grown.nodes) <= len(site.original.nodes) + thresholds.SITE_MAX_NODES
        return cls(alignment, site, grown if grown and is_small else site.original)

    def original_result(self, constants: Mapping[ir.Value, Array], *, with_bounds: bool = False) -> Interval:
        """Returns the original's result, with these arrays in place of its constants. Bounds are float32's."""
        inputs = {value: _widened(self.alignment.original[value]) for value in self.original.inputs}
        # Integers that have wrapped around are the fault of the site that made them.
        altered = self.alignment.altered_inputs(self.site).items()
        inputs |= {value: data for value, data in altered if not is_float_tensor(data)}
        evaluated = _replayed if self.site.is_exported else _evaluated
        result = evaluated(self.original, inputs | dict(constants), with_bounds=with_bounds)
        value, lo, hi = (self._clipped(each) for each in (result.value, result.lo, result.hi))
        return Interval(value, lo, hi, np.dtype(np.float64))

    def converted_result(self, constants: Mapping[ir.Value, Array]) -> Array:
        """Returns the converted nodes' result, with these arrays in place of their constants."""
        view = self.site.view
        inputs = {value: self._given(value) for value in self.site.converted.inputs}
        result = _evaluated(self.site.converted, inputs | dict(constants), with_bounds=False).value
        if view.grid and view.holds_codes:
            result = (result - view.grid.zero) * view.grid.scale
        return self._clipped(_only_moving(view).decode(result))

    def _given(self, value: ir.Value) -> Value:
        original, view = self.alignment.twins[value]
        data = self.alignment.original[original]
        if not is_float_tensor(data):
            return view.encode(data)
        moved = _only_moving(view).encode(_widened(data))
        return moved / view.grid.scale + view.grid.zero if view.grid and view.holds_codes else moved

    def _clipped(self, result: Array) -> Array:
        [output] = self.original.outputs
        result = result.astype(np.float64, copy=False)
        for grid in filter(None, (self.site.view.grid, grid_of(output))):
            result = np.asarray(result.clip(*_inner_range(grid, of_codes=not may_be_float(output))))
        return result


def _evaluated(region: Region, given: Mapping[ir.Value, Value], *, with_bounds: bool) -> Interval:
    stored = {
        x: x.const_value.numpy() for x in region.constants if x.const_value is not None and x not in given
    }
    inputs = {name_of(value): _widened(data) for value, data in stored.items() if is_float(data.dtype)}
    inputs |= {name_of(value): data for value, data in given.items()}
    [result] = evaluate(region, inputs, Arithmetic(ideal=True, values_only=not with_bounds))
    if not isinstance(result, Interval) or result.dtype.kind == "O":
        raise NoOracle("its result is no tensor of numbers")
    return result


def _replayed(region: Region, given: Mapping[ir.Value, Value], *, with_bounds: bool) -> Interval:
    """Evaluates a module's ops in torch. They have no bounds, so each element gets what a site's worst may have."""
    try:
        [result] = traced.replay(region, given, wide=True)
    except traced.ReplayError as error:
        raise NoOracle(f"PyTorch cannot run it in float64: {error}") from error
    if not isinstance(result, np.ndarray) or result.dtype.kind == "c":
        raise NoOracle("its result is no tensor of real numbers")
    if not (with_bounds and is_float(result.dtype)):
        return Interval.of(result)
    units = thresholds.EXPORT_SAME_UNITS * thresholds.EXPORT_WORST_OVER_RMS
    sizes = np.nan_to_num(np.abs(result), posinf=0) + typical_size(result)
    return Interval.around(result, units * unit_roundoff(np.float32) * sizes, result.dtype)


def _inner_range(grid: Grid, *, of_codes: bool) -> tuple[float, float]:
    """Returns a grid's range less a step at each end, since rounding the zero point shifts the ends."""
    (low, high), step = (grid.limits, 1) if of_codes else (grid.range, abs(grid.scale))
    return low + step, high - step


def _only_moving(view: View) -> View:
    wide = np.dtype(np.float64)
    return replace(view, original=wide, converted=wide, grid=None)


def _widened(data: Value) -> Value:
    return data.astype(np.float64) if is_float_tensor(data) else data
