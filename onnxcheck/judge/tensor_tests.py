"""Tests one result tensor against the oracle: element by element, and as a whole."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from onnxcheck import thresholds
from onnxcheck.graph.region import name_of
from onnxcheck.judge.evaluations import Evaluations, Tier
from onnxcheck.judge.noise import Errors
from onnxcheck.judge.trend import Fault, Trend, TrendSearch
from onnxcheck.numerics import rules
from onnxcheck.numerics.distance import distance, l2, zero_flips
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import Precision, format_of, unit_roundoff
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import NoOracle

_HOLDERS: dict[Precision, type] = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}
_TOO_NOISY = "further off than rounding explains"
_OPERAND_PRECISIONS: list[Precision] = ["tf32", "f16", "bf16"]


@dataclass(frozen=True)
class WrongElements:
    """Some elements of a tensor, and what is wrong with them."""

    problem: str  # follows "3 of 8 elements are"
    places: Array  # flat indices
    allowed: Array  # the error that rounding explains at each


@dataclass(frozen=True)
class TensorTests:
    """The tests of one side's tensor, `got`, which is number `index` of the region's output tensors."""

    oracle: Evaluations
    index: int
    got: Array
    tier: Tier

    @property
    def right(self) -> Interval:
        """The right values with their bounds."""
        return self.oracle.bounds(self.tier).tensors[self.index]

    @property
    def _arithmetic(self) -> Arithmetic:
        return self.oracle.bounds(self.tier).arithmetic

    @property
    def narrowest_type(self) -> str:
        """The name of the narrowest type in a region that has one narrower than float32."""
        is_half = self._arithmetic.coarsest_unit <= unit_roundoff(np.float16)
        return "float16" if is_half else "bfloat16"

    def wrong_values(self) -> WrongElements | None:
        """Returns the elements that leave their bounds, or whose errors are too large for noise."""
        right, arithmetic = self.right, self._arithmetic
        places = np.flatnonzero(~right.contains(self.got))
        if places.size:
            return WrongElements(
                "wrong" if right.is_exact else "out of bounds", places, right.radius.flat[places]
            )
        # One elementwise op has a tight bound already, and errors that jump are not noise.
        compound = arithmetic.multiplied or arithmetic.fused
        if not compound or not right.is_float or right.is_exact or arithmetic.straddled:
            return None
        limit = 1 if arithmetic.multiplied else thresholds.NOISE_ALLOWANCE_WITHOUT_PRODUCT
        needed = self.oracle.draws_needed(self.tier, self.index)
        if any(self._errors(draws=count).most_excess(needed) <= limit for count in range(1, needed)):
            return None  # no further draw can change that
        errors = self._errors()
        return None if errors.excess <= limit else WrongElements(_TOO_NOISY, *errors.outliers())

    def wrong_zero_signs(self) -> WrongElements | None:
        """Returns the elements that must be zero, and are, but with the other sign."""
        right = self.right
        if not right.is_float or "fnuz" in self.got.dtype.name:  # those types have one zero
            return None
        places = zero_flips(right.value, self.got)
        places = places[right.lo.flat[places] == right.hi.flat[places]]
        return (
            WrongElements("zero with the wrong sign", places, np.zeros(places.size)) if places.size else None
        )

    def trend(self, *, in_every_node: bool) -> Trend | None:
        """Returns the factor or the offset that the errors follow, if rounding cannot have made it."""
        return self._trends.in_any_node if in_every_node else self._trends.in_result

    @cached_property
    def _trends(self) -> TrendSearch:
        return TrendSearch(self.oracle, self.index, self.got, self.tier)

    def scaled_products(self) -> Trend | None:
        """Returns a factor on the dot products that is nearly all of errors which are beyond good practice.

        That needs less proof than any other trend, since the rounding of many products has no common part.
        """
        if not (self._arithmetic.multiplied and self.right.is_float) or self._arithmetic.straddled:
            return None
        errors, slope = self._errors(), self.oracle.slope(self.tier, self.index)
        fit = errors.fit(slope)
        # Where a bias cancels one product, that product's own rounding can be nearly all of the error.
        beyond_rounding = abs(fit.gain) > unit_roundoff(self.got.dtype, self.tier.precision)
        is_factor = beyond_rounding and fit.is_close and errors.show_a_pattern
        return Trend(Fault("a product", slope), fit) if is_factor else None

    def may_hide_a_trend(self) -> bool:
        """Tells whether a wrong factor can lie within the bounds. In float32 that would be a fit's error."""
        return self._trends.is_narrow

    def furthest_off(self) -> WrongElements:
        """Returns the elements that show a trend best, in a tensor that is within its bounds."""
        return WrongElements(_TOO_NOISY, *self._errors().outliers())

    def is_far_beyond_good_practice(self) -> bool:
        """Tells whether the errors are several times what good practice allows, in rms or in one element."""
        right = self.right
        if not right.is_float or self._errors().excess > thresholds.FAR_BEYOND_FACTOR:
            return True
        return not right.widened((thresholds.FAR_BEYOND_FACTOR - 1) * right.radius).contains(self.got).all()

    def has_narrow_accumulator(self) -> bool:
        """Tells whether the errors are those of sums that were kept in a narrow type."""
        if not (self.right.is_float and self._arithmetic.summed_narrow):
            return False
        narrow = replace(self, tier=Tier(self.tier.precision, narrow_sums=True))
        try:
            if not narrow.right.contains(self.got).all():
                return False
        except NoOracle:
            return False
        errors = self._errors()
        if not errors.are_spread:
            return False
        # Each sum errs in its own way, so no factor or offset explains all of it.
        patterns = [self.right.value, self.oracle.slope(self.tier, self.index), np.ones(self.got.shape)]
        if trend := self.trend(in_every_node=True):
            patterns.append(trend.fault.pattern)
        rest = min(errors.fit(pattern).rest for pattern in patterns)
        return errors.shares.size == 1 or rest * errors.ratio > l2(errors.shares)

    def is_within_published_limits(self) -> bool:
        """Tells whether the errors, though beyond good practice, are what TOSA or WGSL allows."""
        lenient = replace(self, tier=Tier(self.tier.precision, lenient=True))
        fast = replace(self, tier=Tier(self.tier.precision, lenient=True, fast_products=True))
        if lenient._passes():
            return True
        if self._arithmetic.multiplied:
            # These limits are wide enough for a fault, so the errors of floats must also look right.
            return fast._passes() and (not self.right.is_float or fast._look_like_noise(fast._errors()))
        return self.right.is_float and self._is_within_limit_of_lone_op()

    def lower_precision(self) -> Precision | None:
        """Returns the precision that would explain the errors: their bounds, their size and their randomness."""
        got, declared = self.got, self.tier.precision
        if got.dtype != np.float32:
            return None
        # Results that all fit a narrow type were held in it. Otherwise only a product's operands were narrowed.
        held = [name for name, dtype in _HOLDERS.items() if _was_held_in(dtype, got)]
        for precision in dict.fromkeys(held + (_OPERAND_PRECISIONS if self._arithmetic.multiplied else [])):
            lower = replace(self, tier=Tier(precision, lenient=True))
            if (
                unit_roundoff(got.dtype, precision) <= unit_roundoff(got.dtype, declared)
                or not lower._passes()
            ):
                continue
            errors = lower._errors(beyond=self)
            if not errors.show_a_pattern:
                if precision in held and got.any() and not lower._arithmetic.straddled:
                    return precision
            elif errors.ratio > thresholds.LOWER_PRECISION_MIN_RATIO and lower._look_like_noise(errors):
                return precision
        return None

    def passes_only_on_wide_bounds(self) -> bool:
        """Tells whether a gross error is within the bounds although no draw of rounding comes near it."""
        right, arithmetic, got = self.right, self._arithmetic, self.got
        if right.is_exact or right.dtype.kind == "O" or arithmetic.open_cases or not arithmetic.fused:
            return False
        values = right.to_array()
        if right.is_float:  # an overflow that the bound foresees is no gross error
            got = np.where(np.isinf(got) & ~right.free, values, got)
        error = distance(values, got)
        if error < thresholds.GROSS_ERROR:
            return False
        if (
            np.mean(right.radius > thresholds.GROSS_ERROR * np.abs(right.value))
            < thresholds.WIDE_BOUNDS_MIN_SHARE
        ):
            return False
        drawn = (distance(values, draw.to_array()) for draw in self.oracle.draws(self.tier, self.index))
        return all(thresholds.GROSS_ERROR_DRAW_FACTOR * each < error for each in drawn)

    def _passes(self) -> bool:
        try:
            return self.wrong_values() is None
        except NoOracle:  # wider bounds can leave a shape in doubt
            return False

    def _errors(self, beyond: "TensorTests | None" = None, draws: int | None = None) -> Errors:
        """Returns the errors; given `beyond`, only those where this tier allows much more than that one."""
        right = self.right
        skipped = np.asarray(right.free & bool(self._arithmetic.open_cases))
        if beyond:
            unit, finer_unit = (unit_roundoff(self.got.dtype, x.tier.precision) for x in (self, beyond))
            skipped |= right.radius < math.sqrt(unit / finer_unit) * beyond.right.radius
        return Errors.of(self.got, right, self.oracle.draws(self.tier, self.index, draws), skipped)

    def _look_like_noise(self, errors: Errors) -> bool:
        """Rules out a wrong factor, on the result or on a product inside the region."""
        return errors.look_like_noise([self.right.value, self.oracle.slope(self.tier, self.index)])

    def _is_within_limit_of_lone_op(self) -> bool:
        node, *others = self.oracle.region.nodes
        operands = [self.oracle.inputs.get(name_of(value)) for value in node.inputs if value]
        arrays = [x for x in operands if isinstance(x, np.ndarray)]
        if others or len(arrays) < len(operands) or self.got.dtype == np.float64:
            return False
        allowed = rules.published_error(node.op_type, arrays, self.right.value, self.got.dtype)
        return allowed is not None and bool(rules.within(self.right.value, self.got, allowed).all())


def _was_held_in(dtype: DTypeLike, got: Array) -> bool:
    """Tells whether float32 results fit a narrow type. QNN keeps more digits below the type's normal range."""
    fits, is_tiny = got.astype(dtype) == got, np.abs(got) < format_of(np.dtype(dtype)).smallest_normal
    return bool(fits.all() or ((fits | is_tiny).all() and not is_tiny.all()))
