"""Tells whether a change inside a model moves one of its outputs so far that a user would see it."""

from collections.abc import Callable
from functools import cache

from onnxcheck import thresholds
from onnxcheck.judge.spread import Divergence, Noise, gaps
from onnxcheck.judge.whole_model import Values
from onnxcheck.numerics.precision import Precision


def differ_visibly(expected: Values, actual: Values) -> bool:
    """Tells whether any output has moved visibly, be it through rounding or not."""
    return any(gaps(x, actual[name]).max() > thresholds.VISIBLE_OUTPUT_ERROR for name, x in expected.items())


class Visibility:
    """Holds runs of a model against its `expected` outputs. `replay` gives those with noise on every part."""

    def __init__(
        self, expected: Values, replay: Callable[[Noise], Values | None], precision: Precision
    ) -> None:
        self._expected, self._precision = expected, precision
        self._noisy = cache(lambda seed, amplitude: replay(Noise(precision, seed, amplitude)))

    def moved_output(self, outputs: Values) -> tuple[str, float] | None:
        """Returns an output that has moved visibly, and further than rounding moves it, with its gap."""
        for name, value in self._expected.items():
            divergence = Divergence(value, outputs[name], self._precision)
            divergence.allowed = divergence.allowed.clip(min=thresholds.VISIBLE_OUTPUT_ERROR)
            for seed, amplitude in thresholds.NOISY_REPLAYS:
                if not divergence.is_explained and (noisy := self._noisy(seed, amplitude)) is not None:
                    divergence.admit(noisy[name], amplitude)
            if not divergence.is_explained:
                return name, float(divergence.gaps.max())
        return None
