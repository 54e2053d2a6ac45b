"""Finds the scale of the inputs at which a tensor first outgrows the narrow type that a conversion gave it.

A runtime may compute in a wider type than the model says, so the outputs need not show this.
"""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache

from onnxcheck.search.patterns import Patterns
from onnxcheck.search.scout import Scout
from onnxcheck.search.trial import Trial, peak

_EXPONENTS = range(1, 25)  # of the scales, as powers of two


def first_overflow(
    scout: Scout, patterns: Patterns, start: Trial, largest: Mapping[str, float]
) -> tuple[Trial, str] | None:
    """Returns the mildest scaled trial on which one of the first model's tensors exceeds its `largest`, and that."""
    if not largest or not patterns.scaled(start, 1):
        return None

    def beyond(trial: Trial | None) -> list[str]:
        peaks = scout.tensors(trial, 0, list(largest), as_peaks=True) if trial else {}
        return [name for name in largest if name in peaks and peak(peaks[name]) > largest[name]]

    anyway = set(beyond(start))  # as masks are

    @cache
    def at(exponent: int) -> tuple[Trial, str] | None:
        trial = patterns.scaled(start, exponent)
        first = next((name for name in beyond(trial) if name not in anyway), None)
        return (trial, first) if trial and first else None

    # Doubling the exponent stays near the scales at which the first model's own types still hold.
    upper = next((x for x in (1, 2, 4, 8, 16, _EXPONENTS[-1]) if at(x)), None)
    if upper is None:
        return None
    return at(_EXPONENTS[bisect_left(_EXPONENTS, True, upper // 2, upper - 1, key=lambda x: bool(at(x)))])
