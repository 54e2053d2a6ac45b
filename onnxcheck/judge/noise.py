"""Judges a tensor's errors together, against evaluations with typical rounding drawn at random.

A bound must hold for the unluckiest element, and widens with every node. Across many elements luck averages
out, so this sees faults that are several times smaller, and sees through long regions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxcheck.judge.screen import l2
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval


@dataclass(frozen=True)
class Errors:
    """A float tensor's errors, each as a share of its bound."""

    shares: Array
    values: Array  # the right values, on the same scale
    noise: Array  # the shares that the draws have, all in a row
    places: Array  # flat indices
    scale: Array  # the bounds

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, got: Array, right: Interval, draws: Sequence[Interval], *, skip_free: bool) -> "Errors":
        value, radius, result = right.value.ravel(), right.radius.ravel(), got.astype(np.float64).ravel()
        usable = (radius > 0) & np.isfinite(result - value) & ~(skip_free & np.isinf(radius))
        for draw in draws:
            usable &= np.isfinite(draw.value.ravel())
        places = np.flatnonzero(usable)
        value = value[places]
        # A bound beyond the size of the values is no measure of anything.
        scale = np.minimum(radius[places], np.abs(value) + l2(value) / math.sqrt(max(value.size, 1)))
        scale[scale == 0] = np.inf
        noise = np.concatenate([(draw.value.ravel()[places] - value) / scale for draw in draws])
        return cls((result[places] - value) / scale, value / scale, noise, places, scale)

    @property
    def ratio(self) -> float:
        """Their rms over that of typical rounding."""
        noise = l2(self.noise)
        return l2(self.shares) / noise * math.sqrt(self.noise.size / self.shares.size) if noise else 0.0

    @property
    def excess(self) -> float:
        """Above 1 where chance cannot explain the ratio."""
        squares = self.noise**2
        if not (fourth := float(np.vdot(squares, squares))):
            return 0.0
        count = squares.sum() ** 2 / fourth * self.shares.size / squares.size  # of the elements that matter
        return self.ratio / (2 + 10 / math.sqrt(count))

    @property
    def look_like_noise(self) -> bool:
        """Spread out and unrelated to the values, unlike a few wrong elements or a wrong factor."""
        size, count = l2(self.shares), self.shares.size
        if not size:
            return False
        spread = np.abs(self.shares).mean() * math.sqrt(count) / size  # 0.8 for a bell curve
        correlation = abs(float(np.vdot(self.shares, self.values))) / size / (l2(self.values) or 1)
        return bool(spread > 0.25 and correlation < min(0.9, 0.2 + 3 / math.sqrt(count)))
