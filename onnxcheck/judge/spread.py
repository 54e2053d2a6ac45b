"""Whether rounding explains a difference at the end of a whole model.

No fixed threshold can say: a healthy int8 model moves by 10% when one weight moves by one ulp. So the
difference is held against the spread of runs in which every region's results are given rounding noise.
"""

from collections.abc import Sequence

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.judge.screen import distance
from onnxcheck.numerics.dtypes import is_float
from onnxcheck.numerics.precision import Precision, unit_roundoff

#: The noise of each run, in units of rounding. It grows so that a near tie is all but sure to flip.
AMPLITUDES = (1, 2, 4, 8, 8, 8)
# Healthy differences were within 4 times the spread, and a relative fault of 1e-4 at least 1,400 times.
_MARGIN = 10
# Two runs this close, in units of rounding, differ by no more than the last few ops' rounding.
_FLOOR = 8


def perturbed(
    value: Value, least: float, precision: Precision, amplitude: float, rng: np.random.Generator
) -> Value:
    """`least` is the relative difference that the two sides showed for this tensor, and was accepted."""
    if not _is_float_tensor(value):
        return value
    wide = value.astype(np.promote_types(np.float32, value.dtype if value.dtype.kind == "f" else np.float32))
    if np.array_equal(wide, np.rint(wide)):  # sizes, indices and masks do not round
        return value
    size = amplitude * max(unit_roundoff(value.dtype, precision), least if least < 1 else 0)
    with np.errstate(all="ignore"):
        # Uniform noise of unit variance, which is much cheaper to draw than normal.
        noise = (rng.random(value.shape, np.float32) - 0.5) * np.float32(12**0.5 * size)
        result = np.asarray(wide + wide * noise).astype(value.dtype)
        return np.where(np.isfinite(result), result, value)


def gaps(expected: Value, actual: Value) -> np.ndarray:
    """The relative L2 difference, and the worst element's against the largest: one wrong element shows in that."""
    overall = worst = distance(expected, actual)
    if 0 < overall < np.inf and _is_float_tensor(expected):
        right, got = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (expected, actual))
        worst = float(np.abs(got - right).max() / max(np.abs(right).max(), np.abs(got).max()))
    return np.array([overall, worst])


class Divergence:
    """One output of a run, against the same output of a baseline run."""

    def __init__(self, baseline: Value, actual: Value, precision: Precision) -> None:
        self.baseline, self.gaps = baseline, gaps(baseline, actual)
        self.smooth = _is_float_tensor(baseline)
        self.allowed = np.full(2, _FLOOR * unit_roundoff(baseline.dtype, precision) if self.smooth else 0.0)

    def admit(self, noisy: Value, amplitude: float) -> None:
        spread = gaps(self.baseline, noisy) / (amplitude if self.smooth else 1)
        self.allowed = np.maximum(self.allowed, _MARGIN * spread)

    @property
    def explained(self) -> bool:
        return bool((self.gaps <= self.allowed).all())


def divergences(baseline: Sequence[Value], actual: Sequence[Value], precision: Precision) -> list[Divergence]:
    return [Divergence(right, got, precision) for right, got in zip(baseline, actual, strict=True)]


def _is_float_tensor(value: Value) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)
