"""Fits a pattern to a tensor's errors by least squares, and says whether the fit can be chance."""

import math
from dataclasses import dataclass

import numpy as np

from onnxcheck import thresholds
from onnxcheck.numerics.distance import inner, l2
from onnxcheck.numerics.dtypes import Array


@dataclass(frozen=True)
class Fit:
    """`errors = gain * pattern + residuals`, where the residuals are as small as they can be."""

    pattern: Array
    gain: float
    residuals: Array
    along: float  # the L2 norm of the part that follows the pattern
    rest: float  # that of the residuals

    @classmethod
    def of(cls, errors: Array, pattern: Array) -> "Fit":
        """Fits two flat, finite arrays."""
        length = l2(pattern)
        gain = inner(errors, pattern / length) / length if length else 0.0
        residuals = errors - gain * pattern
        return cls(pattern, gain, residuals, abs(gain) * length, l2(residuals))

    @property
    def correlation(self) -> float:
        """How well the pattern explains the errors, from 0 to 1."""
        return self.along and self.along / math.hypot(self.along, self.rest)

    @property
    def is_close(self) -> bool:
        """Whether the pattern is nearly all of the errors."""
        return self.correlation > thresholds.WRONG_FACTOR_MIN_CORRELATION

    def is_beyond_chance(self, values: Array) -> bool:
        """Applies Student's test to the gain. Equal right `values` round alike, so they count once."""
        direction = self.pattern / l2(self.pattern)
        weights = direction**2
        distinct = np.unique(values).size
        freedom = min(1 / inner(weights, weights), distinct) - 1  # a few elements may carry the pattern
        if freedom < 1:
            return False
        repeats = values.size / distinct
        standard_error = l2(direction * self.residuals) * math.sqrt(repeats * (freedom + 1) / freedom)
        return self.along > student(freedom, thresholds.TREND_CHANCE) * standard_error


def factor_between(expected: Array, actual: Array, unit: float) -> float:
    """Returns the gain from one tensor to the other if it is large and nearly all that parts them, and else 0."""
    values, results = (x.astype(np.float64).ravel() for x in (expected, actual))
    usable = np.isfinite(results - values) & (values != 0)
    values, results = values[usable], results[usable]
    if not values.size:
        return 0.0
    scale = np.abs(values) + np.median(np.abs(values))  # so that a few huge elements do not decide
    fit = Fit.of((results - values) / scale, values / scale)
    is_factor = abs(fit.gain) >= large_gain(unit) and fit.is_close and fit.is_beyond_chance(values)
    return fit.gain if is_factor else 0.0


def student(freedom: float, chance: float) -> float:
    """Returns the number of standard errors that noise exceeds with this chance, by Student's distribution."""
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, chance))


def large_gain(unit: float) -> float:
    """Returns the gain from which a wrong factor is large, in a type with this unit."""
    return max(thresholds.TREND_LARGE_GAIN, thresholds.TREND_LARGE_UNITS * unit)


def scaled_by(gain: float) -> str:
    """Returns "scaled by" and the factor `1 + gain`, with enough digits to tell it from 1."""
    return f"scaled by 1{gain:+.2g}" if round(gain, 1) == 0 else f"scaled by {1 + gain:.2f}"
