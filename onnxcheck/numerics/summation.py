"""How much a floating-point sum errs, in whatever order it is taken.

The worst case, one rounding of the whole for each term, would hide a fault of 1e-4 in a long sum. Roundings
are as good as independent, so K of them add up to sqrt(K) times one rounding of a partial sum. The data shows
how large the partial sums get, and when roundings are not independent after all.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxcheck import thresholds
from onnxcheck.numerics.dtypes import Array

_SAMPLE = 256
_SHORT_AXIS = 8


def summation_units(
    terms: int, result: Array, size: Array, norm: Array, operands: Sequence[Array], *, typical: bool
) -> Array:
    """The error of sums of `terms` terms, in units of rounding.

    `size` and `norm` are the L1 and L2 norms of each sum's terms, which are products of the `operands`. The
    answer is a bound, or if `typical`, the half-width of a uniform draw.
    """
    norm = np.where(
        np.isfinite(norm) & (norm > 1e-150), np.minimum(norm, size), size
    )  # squares have less range
    if all(map(_keeps_its_sign, operands)):  # long runs of one sign build up before they cancel
        norm = np.maximum(norm, (size - np.abs(result)) / 2)
    spread = np.sqrt(terms) * (
        thresholds.SUM_NOISE_OF_NORM * norm + thresholds.SUM_NOISE_OF_RESULT * np.abs(result)
    )
    units = spread
    if not typical:
        likely = thresholds.SUM_BOUND_UNITS * size + thresholds.SUM_BOUND_WIDTHS * spread
        units = np.minimum(likely, (terms + 1) * size)
    if all(map(_repeats, operands)):  # equal terms round alike, so their errors add up
        return np.maximum(units, terms / 2 * size)
    return units


def _keeps_its_sign(array: Array) -> bool:
    return any(
        np.mean(np.sign(one) != -np.sign(other)) > thresholds.SUM_SAME_SIGN_SHARE
        for one, other in _neighbours(array)
    )


def _repeats(array: Array) -> bool:
    return any(np.mean(one == other) > thresholds.SUM_REPEATED_SHARE for one, other in _neighbours(array))


def _neighbours(array: Array) -> Iterator[tuple[Array, Array]]:
    """For each long axis, a sample of elements that are not zero, and the ones next to them."""
    if not array.size:
        return
    rng = np.random.default_rng(0)
    at = [rng.integers(length, size=_SAMPLE) for length in array.shape]
    for axis, length in enumerate(array.shape):
        if length >= _SHORT_AXIS:
            one, other = array[tuple(at)], array[(*at[:axis], at[axis] - 1, *at[axis + 1 :])]
            if (kept := (one != 0) & (other != 0)).sum() >= _SAMPLE // 16:
                yield one[kept], other[kept]
