"""Finds errors that follow the values: a wrong factor or offset, on a result or on any node behind it.

Rounding scatters, so it averages out over a tensor, while a factor does not. The errors are fitted to what each
possible fault would look like, and the best fit is a *trend* if rounding cannot have made it. No published
limit excuses one, and it shows even where every element is within its bound.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.judge.closeness import only_copies
from onnxcheck.judge.evaluations import Evaluations, Tier
from onnxcheck.judge.fit import Fit, large_gain, scaled_by, student
from onnxcheck.judge.noise import Errors
from onnxcheck.numerics.distance import l2
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle


class Fault(NamedTuple):
    """A fault that a region might have."""

    subject: str  # such as "the result"
    pattern: Array  # what it does to the output, if it has the gain 1
    offset: float | None = None  # what it adds to the subject, if it has the gain 1; None for a factor


class Trend(NamedTuple):
    """A fault, and how well it explains the errors."""

    fault: Fault
    fit: Fit

    def __str__(self) -> str:
        fault, gain = self.fault, self.fit.gain
        change = scaled_by(gain) if fault.offset is None else f"shifted by {gain * fault.offset:+.2g}"
        return f"{'as' if self.fit.is_close else 'partly as'} if {fault.subject} were {change}"


@dataclass(frozen=True)
class TrendSearch:
    """The search in one side's tensor, `got`, which is number `index` of the region's output tensors."""

    oracle: Evaluations
    index: int
    got: Array
    tier: Tier

    @property
    def is_narrow(self) -> bool:
        """Whether anything rounds more than float32 does."""
        return self._unit > unit_roundoff(np.float32)

    @cached_property
    def in_result(self) -> Trend | None:
        """The trend of the result itself, or of the dot products behind it, if there is one."""
        return self._find(in_every_node=False)

    @cached_property
    def in_any_node(self) -> Trend | None:
        """The same, or that of a node behind the result. That takes two evaluations for each node."""
        return self._find(in_every_node=True)

    def _find(self, *, in_every_node: bool) -> Trend | None:
        right = self._right
        if not right.is_float or right.is_exact or self.oracle.bounds(self.tier).arithmetic.straddled:
            return None
        if self._is_rounded_once():
            return None
        try:
            best = self._best_fit(in_every_node)
            return best if best and self._stands_out(best) and not self._may_be_rounding(best) else None
        except (NoOracle, InvalidInputs):  # another rounding changes a shape, so errors need not be small
            return None

    @property
    def _right(self) -> Interval:
        return self.oracle.bounds(self.tier).tensors[self.index]

    @property
    def _unit(self) -> float:
        """A float32 result that was cast from float16 is no better than that."""
        inside = self.oracle.bounds(self.tier).arithmetic.coarsest_unit
        return max(inside, unit_roundoff(self.got.dtype, self.tier.precision))

    @cached_property
    def _errors(self) -> Errors:
        # A result of zero may have been flushed or clamped, and says nothing about a factor.
        errors = Errors.of(self.got, self._right, [], self._right.free | (self.got == 0))
        if not errors.scale.size:
            return errors
        scale = np.maximum(errors.scale, np.quantile(errors.scale, thresholds.TREND_LEVELLED_SHARE))
        return replace(errors, shares=errors.shares * errors.scale / scale, scale=scale)

    def _is_rounded_once(self) -> bool:
        """Tells whether the result is about as good as its type can hold, which leaves no room for a fault."""
        unavoidable = l2(self._errors.shares_of(self._right.to_array() - self._right.value))
        return l2(self._errors.shares) <= thresholds.TREND_MIN_ERROR_RATIO * unavoidable

    def _best_fit(self, in_every_node: bool) -> Trend | None:
        best = None
        for fault in self._faults(in_every_node):
            fit = self._errors.fit(fault.pattern)
            # A factor on a tensor looks the same as one on the next. Then the one nearer the result stands.
            if best is None or fit.rest * thresholds.TREND_BETTER_FIT_FACTOR < best.fit.rest:
                best = Trend(fault, fit)
        return best

    def _faults(self, in_every_node: bool) -> Iterator[Fault]:
        right, slopes = self._right, self.oracle.slopes
        if self.oracle.bounds(self.tier).arithmetic.multiplied:
            yield Fault("a product", self.oracle.slope(self.tier, self.index))
        size = _typical_size(right.value)
        yield Fault("the result", right.value)
        yield Fault("the result", np.full(right.shape, size), size)
        if not in_every_node or len(self.oracle.region.nodes) == 1:
            return
        for value, tensor in slopes.inner_tensors():
            node, size = value.producer(), _typical_size(tensor)
            if node is None or node not in self.oracle.region.nodes or not self._may_err(node):
                continue
            for direction, offset in ((tensor, None), (size, size)):
                pattern = slopes.by_tensor(self.index, value, direction)
                if pattern is not None and pattern.shape == right.shape:
                    yield Fault(f"the result of {node.op_type}", pattern, offset)

    def _may_err(self, node: ir.Node) -> bool:
        """Leaves out constants, and copies of inner tensors, whose faults look like those of their source."""
        sources = [value.producer() for value in node.inputs if value]
        is_inner_copy = only_copies(node) and len(sources) == 1 and sources[0] in self.oracle.region.nodes
        return bool(sources) and not is_inner_copy

    def _stands_out(self, trend: Trend) -> bool:
        """Tells whether the fault explains enough of the errors, on enough elements."""
        fit = trend.fit
        is_large = abs(fit.gain) >= large_gain(self._unit)
        explains = fit.is_close or (is_large and fit.correlation >= thresholds.TREND_PARTIAL_CORRELATION)
        if not explains or abs(fit.gain) < thresholds.TREND_MIN_UNITS * self._unit:
            return False
        # Where many results have vanished, those that are left are the ones that erred upwards.
        vanished = int(np.count_nonzero((self.got == 0) & (self._right.to_array() != 0)))
        places = self._errors.places
        return vanished < places.size and fit.is_beyond_chance(self._right.value.flat[places])

    def _may_be_rounding(self, trend: Trend) -> bool:
        """Goes through the ways in which rounding does follow the values."""
        return (
            self._is_fit_of_a_function(trend)
            or self._is_shared_rounding(trend)
            or self._is_narrow_sum_of_few_rows(trend)
        )

    def _is_fit_of_a_function(self, trend: Trend) -> bool:
        """A polynomial's errors are smooth, and may all lie on one side. They are those of float32."""
        tier = replace(self.tier, in_float32=self.is_narrow)
        noise = l2(self._errors.shares_of(self.oracle.noise(tier, self.index, 0)))
        return trend.fit.along <= thresholds.TREND_MIN_NOISE_RATIO * noise

    def _is_shared_rounding(self, trend: Trend) -> bool:
        """One rounding of a scalar or of a row's sum is in many elements, and a small term is lost in all."""
        limit = abs(trend.fit.gain) / thresholds.TREND_DEVIATIONS
        stepwise = self.oracle.rounded_stepwise(self.tier, self.index) - self._right.value
        if abs(self._fit_to(stepwise, trend).gain) >= limit:
            return True
        return _rms([self._fit_to(each, trend).gain for each in self._draws]) >= limit

    def _is_narrow_sum_of_few_rows(self, trend: Trend) -> bool:
        """A narrow accumulator gives each row a factor of its own. A few rows can have the same by chance."""
        fit, places = trend.fit, self._errors.places
        if not self.oracle.bounds(self.tier).arithmetic.summed_narrow:
            return False
        effect = abs(fit.gain) * l2(np.nan_to_num(trend.fault.pattern.flat[places]))
        if effect >= large_gain(self._unit) * l2(self._right.value.flat[places]):
            return False
        # Draws with the same seed differ only by what the accumulators add.
        narrow = self._drawn(replace(self.tier, narrow_sums=True))
        fits = [self._fit_to(one - other, trend) for one, other in zip(narrow, self._draws, strict=True)]
        along, rest = _rms([each.along for each in fits]), _rms([each.rest for each in fits])
        if fit.along > thresholds.TREND_DEVIATIONS * along:
            return False
        # The side's own sums may be far better than those drawn. How little its rows scatter tells.
        freedom = (rest / along) ** 2
        return (
            freedom < 1
            or fit.along <= student(freedom, thresholds.TREND_ROWS_CHANCE) * fit.rest * along / rest
        )

    @cached_property
    def _draws(self) -> list[Array]:
        return self._drawn(self.tier)

    def _drawn(self, tier: Tier) -> list[Array]:
        seeds = range(thresholds.NOISE_MAX_DRAWS)
        return [self.oracle.noise(replace(tier, stepwise=True), self.index, seed) for seed in seeds]

    def _fit_to(self, errors: Array, trend: Trend) -> Fit:
        return Fit.of(self._errors.shares_of(errors), trend.fit.pattern)


def _typical_size(array: Array) -> float:
    """Returns the median size of the elements that are not zero, which a mask's few huge ones do not move."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    return float(np.median(sizes)) if sizes.size else 0.0


def _rms(numbers: list[float]) -> float:
    return math.hypot(*numbers) / math.sqrt(len(numbers))
