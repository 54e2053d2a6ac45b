"""Measures how far rounding can move the outputs of a whole model.

No fixed threshold can say: a healthy int8 model moves by 10% when one weight moves by one ulp. So a
difference is held against the *spread* of replays in which every part's results are given rounding noise.
"""

import math

import numpy as np

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import Array, is_float, is_float_tensor
from onnxcheck.numerics.maps import as_tensor
from onnxcheck.numerics.precision import Precision, unit_roundoff

_PERIOD = 65521  # draws for each tensor, repeated. A prime, so that the noise does not line up with an axis
_GLANCE = 64  # elements, which spare most tensors a full pass


class Noise:
    """Adds random errors like those of rounding to the tensors of one replay. `amplitude` is in units."""

    def __init__(self, precision: Precision, seed: int, amplitude: float) -> None:
        self.precision, self.amplitude, self._rng = precision, amplitude, np.random.default_rng(seed)

    def add(self, value: Value, accepted: float = 0.0, *, rounded: bool) -> Value:
        """Returns a noisy copy of a value. `rounded` says that arithmetic made it.

        `accepted` is the distance that the two sides showed for it, and passed with. The noise is no smaller.
        """
        if not isinstance(value, np.ndarray) or not value.size:
            return value
        if is_float(value.dtype):
            unit = unit_roundoff(value.dtype, self.precision)
            return self._jitter(value, max(unit, accepted) if accepted < 1 else unit)
        if rounded and value.dtype.kind in "iu" and value.itemsize <= 2 and value.size > 1:
            share = thresholds.TYPICAL_CODE * unit_roundoff(np.float32, self.precision)
            return self._flip(value, max(share, accepted))
        return value

    @np.errstate(all="ignore")
    def _jitter(self, value: Array, size: float) -> Array:
        wide: Array = value.astype(np.float64 if value.dtype == np.float64 else np.float32).reshape(-1)
        if all(np.array_equal(x, np.rint(x)) for x in (wide[:_GLANCE], wide)):  # sizes and masks do not round
            return value
        noise = self._rng.random(min(wide.size, _PERIOD), np.float32) - 0.5
        noise *= math.sqrt(12) * self.amplitude * size  # that of a uniform draw with unit variance
        for start in range(0, wide.size, _PERIOD):
            chunk = wide[start : start + _PERIOD]
            moved = (chunk + chunk * noise[: chunk.size]).astype(value.dtype, copy=False)
            np.copyto(chunk, moved, "unsafe", where=np.isfinite(moved))
        return wide.astype(value.dtype, copy=False).reshape(value.shape)

    def _flip(self, codes: Array, share: float) -> Array:
        """Moves a few quantised values by one code, since none can move a little."""
        count = self._rng.poisson(abs(self.amplitude) * share * codes.size)
        places = self._rng.integers(codes.size, size=count)
        steps = self._rng.choice([-1, 1], places.size)
        result, limits = codes.copy(), np.iinfo(codes.dtype)
        result.flat[places] = np.clip(codes.flat[places] + steps, limits.min, limits.max)
        return result


def gaps(expected: Value, actual: Value) -> Array:
    """Returns two gaps: the `distance`, and the worst element's difference over the largest element.

    One wrong element among many shows only in the second.
    """
    overall = worst = distance(expected, actual)
    if 0 < overall < np.inf and is_float_tensor(as_tensor(expected)):
        sides = (as_tensor(x).astype(np.float64) for x in (expected, actual))
        right, got = (np.nan_to_num(x, posinf=0, neginf=0) for x in sides)
        worst = float(np.abs(got - right).max() / max(np.abs(right).max(), np.abs(got).max()))
    return np.array([overall, worst])


class Divergence:
    """How far one output is from the same output of a baseline run, and how much of that rounding explains.

    `accepted` is the root of the sum of squares of the differences with which the model's parts passed.
    """

    def __init__(self, baseline: Value, actual: Value, precision: Precision, accepted: float = 0.0) -> None:
        self.baseline, self.gaps = baseline, gaps(baseline, actual)
        tensor = as_tensor(baseline)
        self.is_smooth = is_float_tensor(tensor)
        unit = unit_roundoff(tensor.dtype, precision) if self.is_smooth else 0.0
        floor = np.clip(
            thresholds.WHOLE_MODEL_AMPLIFICATION * accepted,
            thresholds.WHOLE_MODEL_FLOOR_UNITS * unit,
            thresholds.WHOLE_MODEL_MAX_FLOOR_UNITS * unit,
        )
        self.allowed = np.full(2, floor)
        self._actual = actual
        self._ignored: Array | None = None

    def admit_known(self, expected: Value) -> None:
        """Allows for what the parts are known to do, which is to turn `expected` into the baseline.

        Elements that they make non-finite are left out, so that those excuse nothing elsewhere.
        """
        alike = (
            is_float_tensor(x) and x.shape == self.baseline.shape
            for x in (self.baseline, expected, self._actual)
        )
        if all(alike):
            self._ignored = np.isfinite(self.baseline) != np.isfinite(expected)
            self.gaps = self._gaps_to(self._actual)
        self.allowed = np.maximum(self.allowed, thresholds.KNOWN_DIFFERENCE_FACTOR * self._gaps_to(expected))

    def admit(self, noisy: Value, amplitude: float) -> None:
        """Widens what is allowed, given the output of a replay with noise of this amplitude."""
        spread = self._gaps_to(noisy) / (abs(amplitude) if self.is_smooth else 1)
        self.allowed = np.maximum(self.allowed, thresholds.WHOLE_MODEL_MARGIN * spread)

    @property
    def is_explained(self) -> bool:
        """Whether both gaps are within what is allowed so far."""
        return bool((self.gaps <= self.allowed).all())

    @property
    def is_sensitive(self) -> bool:
        """Whether the output differs, and so much is allowed that it proves little."""
        return bool(self.gaps[0] and self.allowed[0] > thresholds.SENSITIVE_OUTPUT_ERROR)

    def _gaps_to(self, other: Value) -> Array:
        ignored = self._ignored
        if ignored is None or np.shape(other) != ignored.shape:
            return gaps(self.baseline, other)
        return gaps(self.baseline[~ignored], other[~ignored])
