"""Tells whether the codes of a quantised constant are what a sound quantiser makes of the original's numbers.

Errors are measured in steps. Rounding to the nearest code leaves none above half a step. Quantisers that clip,
search for scales or compensate errors leave larger ones, but those are still noise. So a fault is an error that
*follows* the codes, in the whole tensor, a channel or a block, or one that stands far out from all others.
"""

import math
from typing import NamedTuple

import numpy as np

from onnxcheck import thresholds
from onnxcheck.align.constants import Coded
from onnxcheck.align.narrowing import EIGHT_BIT_UNIT
from onnxcheck.numerics.distance import l2
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.precision import unit_roundoff

STEP_NOISE = 1 / math.sqrt(12)  # the rms error of rounding to the nearest step, in steps
_HALF_STEP = 0.5
_FITTING_ROUNDS = 12
_FITTING_SAMPLE = 1 << 16


class _Errors(NamedTuple):
    """A constant's errors and codes, in steps. Both are zero at the codes that may have been clipped."""

    errors: Array
    codes: Array
    counted: Array  # where they are not
    beyond: Array  # where the error is more than that of rounding to the nearest code


class Rescaled(NamedTuple):
    """A weight with a fitted factor on each row and each column, and how well those are known."""

    real: Array
    uncertainties: tuple[Array, ...]  # relative; each broadcasts against the weight
    known: Array  # false where the codes are too small to tell a factor, and `real` is just what they say
    fits: bool  # whether that explains most of the codes


@np.errstate(all="ignore")
def fault_of_codes(coded: Coded, right: Array, own_step: Array | float = 0.0) -> str:
    """Says how the codes depart from a quantisation of `right`, or returns "" if they do not.

    `own_step` is that of `right`, if it was quantised itself.
    """
    if blank := _blank(coded, right):
        return blank
    width, real = coded.width, coded.real
    errors = np.asarray(real - right)
    errors /= coded.step * width
    if (
        errors.min(initial=0) >= -_HALF_STEP and errors.max(initial=0) <= _HALF_STEP
    ):  # as most quantisers leave it
        return ""
    errors = np.where(real == right, 0, errors)
    # Scales are rounded too, often after the codes were chosen.
    blur = thresholds.CONSTANT_MAX_UNITS * max(unit_roundoff(coded.scale.dtype), unit_roundoff(np.float32))
    slack = (2 * blur * (np.abs(coded.centred) + 1) + np.abs(own_step / coded.step) / 2) / width
    beyond = ~(np.abs(errors) <= _HALF_STEP + np.nan_to_num(slack))
    if not beyond.any():
        return ""
    if not np.isfinite(errors).all():
        return "has a scale of zero, or one that is not finite"

    lowest, highest = _at_the_ends(coded)
    counted = ~(lowest | highest)
    clipped = (lowest & (errors > 0)) | (highest & (errors < 0))
    inner = _Errors(errors * counted, coded.centred / width * counted, counted, beyond & counted)
    fault = _pattern(coded, inner) or _slices(inner) or _scatter(np.abs(errors), ~clipped)
    lost = l2((real - right)[clipped & beyond]) / (l2(right) or 1)
    return fault or (
        f"is clipped, by {lost:.2g} in relative L2" if lost > thresholds.CLIPPING_MAX_ERROR else ""
    )


@np.errstate(all="ignore")
def rescaled(coded: Coded, right: Array) -> Rescaled:
    """Fits a factor to each row and each column of a weight, by alternating least squares.

    That is what folding a normalisation does to a weight, and so do SmoothQuant, AWQ and equalisation.
    """
    step = np.abs(coded.step * coded.width)
    lowest, highest = _at_the_ends(coded)
    weights = np.where(lowest | highest | (step == 0), 0, step**-2)
    products, squares = (_as_matrix(weights * right * each) for each in (coded.real, right))
    rows, columns = np.ones(products.shape[0]), np.ones(products.shape[1])
    for _ in range(_FITTING_ROUNDS):
        rows = np.nan_to_num(products @ columns / (squares @ columns**2))
        columns = np.nan_to_num(rows @ products / (rows**2 @ squares))

    trailing = (1,) * (right.ndim - 2)
    fitted = right * np.outer(rows, columns).reshape(*products.shape, *trailing)
    power = squares * np.outer(rows, columns) ** 2  # of the fitted weight, in steps
    # Numbers of less than half a step mostly round to zero, which says nothing of their factor.
    by_row, by_column = (power.sum(axis, keepdims=True).reshape(-1) for axis in (1, 0))
    is_known = np.outer(*(x > max(1, _HALF_STEP**2 * right.size / x.size) for x in (by_row, by_column)))
    is_known = is_known.reshape(*products.shape, *trailing)
    fitted = np.where(is_known, fitted, coded.real)
    errors = np.nan_to_num((coded.real - fitted) / step)[weights > 0]
    noise = max(STEP_NOISE, l2(errors) / math.sqrt(max(errors.size, 1)))
    chance = thresholds.FITTED_FACTOR_DEVIATIONS * noise
    shrinkage = thresholds.WEIGHT_MAX_SHRINKAGE * noise**2 * errors.size / max(power.sum(), 1)
    uncertainties = (
        (chance / np.sqrt(np.maximum(by_row, 1))).reshape(-1, 1, *trailing),
        (chance / np.sqrt(np.maximum(by_column, 1))).reshape(1, -1, *trailing),
        np.array(shrinkage),
    )
    fits = errors.size > 0 and np.median(np.abs(errors[:_FITTING_SAMPLE])) < _HALF_STEP
    return Rescaled(fitted, uncertainties, is_known, bool(fits))


def steps_of(coded: Coded) -> Array:
    """Returns the distance from each number to the next that the constant can hold."""
    return np.asarray(np.abs(coded.step) * coded.width)


def _blank(coded: Coded, right: Array) -> str:
    """Looks for numbers that share a scale and have all become zero. Quantisers then make up a huge step."""
    if coded.stored.itemsize > 2 or right.size < thresholds.CORRECTION_MIN_ELEMENTS:
        return ""  # a bias has the scale of its product, and may round to zero
    largest = np.abs(coded.by_scale(right)).max(-1)
    blank = ~coded.by_scale(coded.centred).any(-1) & (largest > EIGHT_BIT_UNIT * largest.max())
    blank &= np.abs(coded.by_scale(coded.step)).max(-1) > largest.max()
    return f"is zero{'' if blank.all() else _place(blank)}" if blank.any() else ""


def _pattern(coded: Coded, inner: _Errors) -> str:
    """Looks for a wrong factor or offset: in the whole tensor, then in each channel, then in each block."""
    by_block = _sums(_Errors(*map(coded.by_scale, inner)), (-1,))
    by_channel = by_block.sum(2, keepdims=True)
    for sums in (by_channel.sum(1, keepdims=True), by_channel, by_block):
        count, unrounded, total, squares, products, power = sums
        gain, offset, wrong_gain = products / power, total / count, _has_wrong_gain(sums)
        noise = np.sqrt(np.maximum(squares / count - offset**2, STEP_NOISE**2))
        allowed = np.maximum(_HALF_STEP, thresholds.WEIGHT_CHANCE_DEVIATIONS * noise / np.sqrt(count))
        wrong_offset = (unrounded > 0) & (np.abs(offset) > allowed)
        # What is wrong in a part also pulls at the whole, but explains little of the errors there.
        is_last = sums is by_block
        wrong_gain &= (gain * products >= offset * total) & (
            is_last | _holds_throughout(by_block, sums, gain)
        )
        if wrong_gain.any():
            return f"{_factor(gain[wrong_gain][0])}{_place(wrong_gain)}"
        if wrong_offset.any():
            return f"is off by {offset[wrong_offset][0]:+.1f} steps{_place(wrong_offset)}, as from a wrong zero point"
    return ""


def _slices(inner: _Errors) -> str:
    """Looks for a wrong factor on an input or an output channel, whichever of them has a scale of its own."""
    axes = range(inner.errors.ndim)
    for axis in axes[:2] if len(axes) > 1 else ():
        sums = _sums(inner, tuple(other for other in axes if other != axis))
        *_, products, power = sums
        if wrong := np.flatnonzero(_has_wrong_gain(sums)).tolist():
            more = f" and {len(wrong) - 1:,} more" * bool(wrong[1:])
            return f"{_factor(products[wrong[0]] / power[wrong[0]])} in channel {wrong[0]}{more}"
    return ""


def _sums(inner: _Errors, axes: tuple[int, ...]) -> Array:
    """Returns what a straight line through the errors is fitted from, for each group of codes."""
    errors, codes, counted, beyond = inner
    parts = counted, beyond, errors, errors * errors, errors * codes, codes * codes
    return np.stack([each.sum(axes, dtype=np.float64) for each in parts])


def _has_wrong_gain(sums: Array) -> Array:
    """Tells for each group whether its errors follow its codes further than chance and shrinkage explain."""
    count, unrounded, _, squares, products, power = sums
    gain = products / power
    noise = np.sqrt(np.maximum((squares - gain * products) / count, STEP_NOISE**2))
    allowed = thresholds.WEIGHT_CHANCE_DEVIATIONS * noise / np.sqrt(power)
    allowed += thresholds.WEIGHT_MAX_SHRINKAGE * noise**2 * count / power
    return np.asarray((unrounded > 0) & (np.abs(gain) > allowed))


def _holds_throughout(by_block: Array, sums: Array, gain: Array) -> Array:
    """Tells for each group of blocks whether most of its blocks are nearer to its gain than to none."""
    *_, products, power = by_block
    agrees = np.abs(products / power - gain) < np.abs(products / power)
    axes = tuple(axis for axis in (0, 1) if sums.shape[axis + 1] == 1)
    return np.asarray(2 * agrees.sum(axes, keepdims=True) > (power > 0).sum(axes, keepdims=True))


def _scatter(sizes: Array, counted: Array) -> str:
    """Looks for errors that are large throughout, or that stand out from the others."""
    if not counted.any():
        return ""
    typical, large = np.quantile(sizes[counted], [0.5, 0.99], method="lower")
    if typical > thresholds.WEIGHT_MAX_TYPICAL_STEPS:
        return f"has other codes, which are typically {typical:.2g} steps off"
    limit = thresholds.WEIGHT_OUTLIER_FACTOR * max(min(large, 4 * typical), _HALF_STEP)
    places = np.argwhere(counted & (sizes > limit))
    if not len(places):
        return ""
    more = f", and wrong in {len(places) - 1:,} more places" * (len(places) > 1)
    return f"is {sizes[tuple(places[0])]:.0f} steps off at {places[0].tolist()}{more}"


def _factor(gain: float) -> str:
    factor = 1 / (1 - gain)
    return "is negated" if round(factor, 1) == -1 else f"is about {factor:.3g} times what it was"


def _place(wrong: Array) -> str:
    """Names the first of the channels or blocks that are wrong, unless the whole tensor is."""
    if wrong.size == 1:
        return ""
    (channel, block), more = np.argwhere(wrong)[0], int(wrong.sum()) - 1
    place = f" in block {block} of channel {channel}" if wrong.shape[1] > 1 else f" in channel {channel}"
    return place + f" and {more:,} more" * bool(more)


def _at_the_ends(coded: Coded) -> tuple[Array, Array]:
    """Returns where the lowest and the highest code are. Nobody clips a bias, or a handful of numbers."""
    codes = coded.stored.astype(np.float32)
    may_clip = coded.stored.itemsize <= 2 and codes.size >= thresholds.PATTERN_MIN_ELEMENTS
    return (codes == codes.min()) & may_clip, (codes == codes.max()) & may_clip


def _as_matrix(array: Array) -> Array:
    """Sums over all but the first two axes, which in a Conv are those of its channels."""
    return np.asarray(array.reshape(*array.shape[:2], -1).sum(-1))
