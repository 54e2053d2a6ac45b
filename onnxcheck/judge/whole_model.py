"""Whether rounding explains a difference at the end of a whole model.

No fixed threshold can say: a healthy int8 model moves by 10% when one weight moves by one ulp. So the
difference is held against the spread of runs in which every region's results are given rounding noise.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.numerics.precision import Precision, unit_roundoff

#: The seed of each run, and its noise in units of rounding. A near tie flips in one of two opposite runs.
RUNS = ((0, 1), (1, 3), (2, 8), (2, -8), (3, 8), (3, -8))
# Healthy differences were within 4 times the spread, and a relative fault of 1e-4 at least 1,400 times.
_MARGIN = 10
# In units of rounding. Two runs this close differ by no more than the last few ops' rounding.
_FLOOR = 8
# The regions' own differences may raise that, but only so far: a fault of 1e-5 is 168 units of float32.
_HIGHEST_FLOOR = 64
_DRAWS = 65521  # for each tensor, repeated. A prime, so that the noise does not line up with an axis
_TYPICAL_CODE = 32


class Noise:
    def __init__(self, precision: Precision, seed: int, amplitude: float) -> None:
        self.precision, self.amplitude, self.rng = precision, amplitude, np.random.default_rng(seed)

    def add(self, value: Value, least: float, *, rounded: bool) -> Value:
        """`least` is the `distance` that the two sides showed for this tensor, and was accepted."""
        if not isinstance(value, np.ndarray) or not value.size:
            return value
        if is_float(value.dtype):
            return self._jitter(value, max(unit_roundoff(value.dtype, self.precision), least * (least < 1)))
        if rounded and value.dtype.kind in "iu" and value.itemsize <= 2 and value.size > 1:
            return self._flip(value, max(_TYPICAL_CODE * unit_roundoff(np.float32, self.precision), least))
        return value

    @np.errstate(all="ignore")
    def _jitter(self, value: Array, size: float) -> Array:
        wide: Array = value.astype(np.float64 if value.dtype == np.float64 else np.float32).reshape(-1)
        if all(np.array_equal(x, np.rint(x)) for x in (wide[:64], wide)):  # sizes and masks do not round
            return value
        noise = self.rng.random(min(wide.size, _DRAWS), np.float32) - 0.5
        noise *= math.sqrt(12) * self.amplitude * size  # that of a uniform draw with unit variance
        for start in range(0, wide.size, _DRAWS):
            chunk = wide[start : start + _DRAWS]
            moved = (chunk + chunk * noise[: chunk.size]).astype(value.dtype, copy=False)
            np.copyto(chunk, moved, "unsafe", where=np.isfinite(moved))
        return wide.astype(value.dtype, copy=False).reshape(value.shape)

    def _flip(self, codes: Array, share: float) -> Array:
        """Quantised values do not move a little. A few of them move by one code."""
        places = self.rng.integers(
            codes.size, size=self.rng.poisson(abs(self.amplitude) * share * codes.size)
        )
        result, limits = codes.copy(), np.iinfo(codes.dtype)
        result.flat[places] = np.clip(
            codes.flat[places] + self.rng.choice([-1, 1], places.size), limits.min, limits.max
        )
        return result


def gaps(expected: Value, actual: Value) -> np.ndarray:
    """The `distance`, and the worst element's difference against the largest: one wrong element shows in that."""
    overall = worst = distance(expected, actual)
    if 0 < overall < np.inf and _is_float_tensor(expected):
        right, got = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (expected, actual))
        worst = float(np.abs(got - right).max() / max(np.abs(right).max(), np.abs(got).max()))
    return np.array([overall, worst])


class Divergence:
    """One output of a run, against the same output of a baseline run."""

    def __init__(self, baseline: Value, actual: Value, precision: Precision, carried: float) -> None:
        self.baseline, self.gaps = baseline, gaps(baseline, actual)
        self.smooth = _is_float_tensor(baseline)
        unit = unit_roundoff(baseline.dtype, precision) if self.smooth else 0.0
        self.allowed = np.full(2, np.clip(carried, _FLOOR * unit, _HIGHEST_FLOOR * unit))

    def admit(self, noisy: Value, amplitude: float) -> None:
        spread = gaps(self.baseline, noisy) / (abs(amplitude) if self.smooth else 1)
        self.allowed = np.maximum(self.allowed, _MARGIN * spread)

    @property
    def explained(self) -> bool:
        return bool((self.gaps <= self.allowed).all())


def divergences(
    baseline: Sequence[Value], actual: Sequence[Value], precision: Precision, accepted: Iterable[float] = ()
) -> list[Divergence]:
    """`accepted` are the regions' differences between the two runs' backends."""
    # Independent errors add up in squares. MiniLM and ResNet-50 amplify that sum by at most 3.
    carried = 4 * math.hypot(*accepted)
    return [Divergence(right, got, precision, carried) for right, got in zip(baseline, actual, strict=True)]


def _is_float_tensor(value: Value) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)
