"""Judges a tensor's errors together, against evaluations with typical rounding drawn at random.

A bound must hold for the unluckiest element, and widens with every node. Across many elements luck averages
out, so this sees faults that are several times smaller, and sees through long regions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcheck import thresholds
from onnxcheck.judge.fit import Fit
from onnxcheck.numerics.distance import inner, l2
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval


@dataclass(frozen=True)
class Errors:
    """A float tensor's errors, each as a share of its bound."""

    shares: Array
    noise: Array  # the shares that the draws have, all in a row
    places: Array  # flat indices
    scale: Array  # the bounds

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, got: Array, right: Interval, draws: Sequence[Interval], skipped: Array) -> "Errors":
        """Measures `got` and the draws against the right values, leaving out the `skipped` elements."""
        value, radius, result = right.value.ravel(), right.radius.ravel(), got.astype(np.float64).ravel()
        usable = (radius > 0) & np.isfinite(result - value) & ~skipped.ravel()
        for draw in draws:
            usable &= np.isfinite(draw.value.ravel())
        places = np.flatnonzero(usable)
        value = value[places]
        # A bound beyond the size of the values is no measure of anything.
        scale = np.minimum(radius[places], np.abs(value) + l2(value) / math.sqrt(max(value.size, 1)))
        scale[scale == 0] = np.inf
        noise = np.ravel([(draw.value.ravel()[places] - value) / scale for draw in draws])
        return cls((result[places] - value) / scale, noise, places, scale)

    @property
    def show_a_pattern(self) -> bool:
        """Whether there are enough errors to tell a wrong factor from noise."""
        return self.shares.size >= thresholds.PATTERN_MIN_ELEMENTS

    @property
    def ratio(self) -> float:
        """The rms of the errors over that of typical rounding."""
        noise = l2(self.noise)
        return l2(self.shares) / noise * math.sqrt(self.noise.size / self.shares.size) if noise else 0.0

    @property
    def excess(self) -> float:
        """The ratio over what chance can explain. Above 1, the errors are too large."""
        squares = self.noise**2
        fourth = inner(squares, squares)
        if not fourth:
            return 0.0
        count = squares.sum() ** 2 / fourth * self.shares.size / squares.size  # of the elements that matter
        return self.ratio / (thresholds.NOISE_MAX_RATIO + thresholds.NOISE_RATIO_CHANCE / math.sqrt(count))

    def most_excess(self, draws: int) -> float:
        """Returns the most that `excess` can be once there are this many draws: if the others have no noise."""
        if not self.shares.any():
            return 0.0
        if not self.noise.any():
            return math.inf
        ratio = self.ratio * math.sqrt(draws * self.shares.size / self.noise.size)
        return ratio / (
            thresholds.NOISE_MAX_RATIO + thresholds.NOISE_RATIO_CHANCE / math.sqrt(self.shares.size)
        )

    @property
    def are_spread(self) -> bool:
        """Whether the errors lie all over the tensor, and not in a few elements."""
        size, count = l2(self.shares), self.shares.size
        return bool(
            size and np.abs(self.shares).mean() * math.sqrt(count) >= thresholds.NOISE_MIN_SPREAD * size
        )

    def look_like_noise(self, patterns: Sequence[Array]) -> bool:
        """Tells whether the errors are spread over the tensor, and unrelated to each of the patterns."""
        if not self.are_spread:
            return False
        count = self.shares.size
        limit = thresholds.NOISE_MAX_CORRELATION + thresholds.NOISE_CORRELATION_CHANCE / math.sqrt(count)
        limit = min(limit, thresholds.WRONG_FACTOR_MIN_CORRELATION)
        return all(self.fit(pattern).correlation <= limit for pattern in patterns)

    def fit(self, pattern: Array) -> Fit:
        """Returns the multiple of a pattern that is closest to the errors."""
        return Fit.of(self.shares, self.shares_of(pattern))

    def shares_of(self, errors: Array) -> Array:
        """Returns other errors of the same tensor as shares. Those that are not finite count as none."""
        return np.nan_to_num(errors.ravel()[self.places] / self.scale, posinf=0, neginf=0)

    def outliers(self) -> tuple[Array, Array]:
        """Returns the flat indices of the elements that stand out from the noise, and what each was allowed."""
        typical, sizes = l2(self.noise) / math.sqrt(self.noise.size), np.abs(self.shares)
        limit = min(thresholds.OUTLIER_DEVIATIONS * typical, sizes.max() / 2)
        return self.places[sizes > limit], limit * self.scale[sizes > limit]
