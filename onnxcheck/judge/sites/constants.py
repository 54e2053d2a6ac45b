"""Finds the original's constant that each converted one was made from, and tells whether it is a rounding of that."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxcheck import thresholds
from onnxcheck.align.constants import Coded, Constant, rounding_in
from onnxcheck.align.node_changes import describe_difference, gain
from onnxcheck.judge.sites.weights import fault_of_codes, rescaled, steps_of
from onnxcheck.numerics.distance import distance, l2
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.precision import format_of

Arrange = Callable[
    [Array], Array
]  # puts a number for each of the original's elements where the converted has it


@dataclass(frozen=True)
class Origin:
    """A converted constant, and what it was in the original."""

    constant: Constant
    source: Constant | None = None  # None if the original has none of its size left
    right: Array | None = None  # the source's numbers, arranged as the converted constant's
    fault: str = ""  # how it departs from a rounding of those
    wrong: Array | bool = False  # where it does
    out_of_range: bool = (
        False  # it is a rounding, but its type cannot hold it: it was clamped, or underflowed
    )

    def __str__(self) -> str:
        return f"{self.source} {self.fault}"

    @property
    def may_be_a_correction(self) -> bool:
        """Whether it changed as a bias does that makes up for a quantised weight: all over, and by no factor."""
        real = self.constant.real
        if (
            self.right is None
            or real.size < thresholds.CORRECTION_MIN_ELEMENTS
            or real.size != max(real.shape)
        ):
            return False
        changed = int((np.abs(real - self.right) > _rounding(self.constant, self.right)).sum())
        return 2 * changed > real.size and bool(real.any()) and gain(self.right, real) is None


class Estimate(NamedTuple):
    """What a constant was before it was rounded, as far as that can be told."""

    real: Array
    # Errors that it may have, each with the shape of the parts that err independently.
    uncertainties: Sequence[tuple[Array, tuple[int, ...]]] = ()
    fault: str = ""

    def drawn(self, rng: np.random.Generator, sign: int) -> Array:
        """Returns the numbers with every error at its limit, and of a random sign."""
        errors = (
            size * (2 * rng.integers(2, size=shape, dtype=np.int8) - 1) for size, shape in self.uncertainties
        )
        return np.asarray(self.real + sign * sum(errors))


@np.errstate(all="ignore")
def origins(original: Sequence[Constant], converted: Sequence[Constant]) -> list[Origin]:
    """Pairs each converted constant with the closest of the original's. Only roundings may share one."""
    options = [
        (_gap(constant, source, arrange) * thresholds.TWIN_TIE_FACTOR**rank, constant, source, arrange)
        for constant in converted
        for source in original
        for rank, arrange in enumerate(_arrangements(source.stored.shape, constant))
    ]
    found: dict[Constant, Origin] = {}
    for _, constant, source, arrange in sorted(options, key=lambda option: option[0]):
        if constant not in found:
            origin = _judged(constant, source, arrange)
            if not origin.fault or all(each.source is not source for each in found.values()):
                found[constant] = origin
    return [found.get(constant, Origin(constant)) for constant in converted]


@np.errstate(all="ignore")
def estimate(origin: Origin, *, folded_narrow: bool) -> Estimate:
    """Estimates a constant into which a converter has folded others.

    With `folded_narrow` it did so in a narrow type, where terms that cancel leave errors of their own size.
    """
    constant, real = origin.constant, origin.constant.real
    if not isinstance(constant, Coded):
        finite = np.nan_to_num(real, posinf=0, neginf=0)
        size = 2 * (np.abs(finite) + l2(finite) / math.sqrt(real.size)) if folded_narrow else finite
        return Estimate(real, [(_rounding(constant, size), real.shape)])
    if origin.fault and not real.any():  # its steps say nothing
        return Estimate(real, fault=origin.fault)
    if origin.right is not None and real.ndim > 1 and (fit := rescaled(constant, origin.right)).fits:
        fault = fault_of_codes(constant, fit.real, fit.real * sum(fit.uncertainties))
        of_factors = [(fit.real * fit.known * each, each.shape) for each in fit.uncertainties]
        of_codes = [] if fit.known.all() else [(_rounding(constant, real) * ~fit.known, real.shape)]
        return Estimate(fit.real, [*of_factors, *of_codes], fault)
    return Estimate(real, [(_rounding(constant, real), real.shape)])


def _judged(constant: Constant, source: Constant, arrange: Arrange) -> Origin:
    real, right = constant.real, arrange(source.real)
    if isinstance(source, Coded) and _is_coarser(source, constant):
        own_step = _rearranged(_rounding(constant, real), arrange, source)
        fault = fault_of_codes(source, _rearranged(real, arrange, source), own_step)
        fault = fault and describe_difference(right, real)
        return Origin(constant, source, right, fault, bool(fault))
    if isinstance(constant, Coded):
        fault = fault_of_codes(
            constant, right, arrange(steps_of(source)) if isinstance(source, Coded) else 0.0
        )
        return Origin(constant, source, right, fault, bool(fault))

    clamped = (np.abs(real) >= thresholds.CLAMPED_FROM) & (np.sign(real) == np.sign(right))
    clamped &= (np.abs(right) > np.abs(real)) | (np.abs(right) > format_of(constant.stored.dtype).largest)
    same = (real == right) | (np.isnan(real) & np.isnan(right))
    is_narrower = format_of(constant.stored.dtype).unit > format_of(source.stored.dtype).unit
    if is_narrower or constant.stored.itemsize >= 4:
        same |= np.abs(real - right) <= _rounding(constant, np.nan_to_num(right, posinf=0, neginf=0))
    wrong = ~(same | (clamped & is_narrower))
    if wrong.any():
        shown = np.where(wrong, real, right) if wrong.sum() == 1 else real
        fault = describe_difference(right.astype(np.float32), shown.astype(np.float32))
        return Origin(constant, source, right, fault or describe_difference(right, shown), wrong)
    few_roundings = thresholds.NARROW_FLOAT_SITE_UNITS * format_of(constant.stored.dtype).unit
    return Origin(constant, source, right, out_of_range=distance(right, real) > few_roundings)


def _rounding(constant: Constant, right: Array) -> Array:
    """Returns how far rounding can take each number: to either of its neighbours in the constant's type."""
    if isinstance(constant, Coded):
        return np.asarray(steps_of(constant) + _rounding(Constant(constant.value, constant.scale), right))
    return rounding_in(constant.stored.dtype, right)


def _is_coarser(source: Coded, constant: Constant) -> bool:
    return not isinstance(constant, Coded) or steps_of(source).mean() > steps_of(constant).mean()


def _arrangements(source: tuple[int, ...], constant: Constant) -> list[Arrange]:
    """Returns the ways in which converters rearrange a constant, the usual one first: a reshape, or a transpose."""
    target = constant.stored.shape
    if math.prod(source) != math.prod(target):
        return []
    ways: list[Arrange] = [lambda array: array.reshape(target)]
    if len(source) == 2 and min(source) > 1:
        ways.append(lambda array: array.T.reshape(target))
    is_packed = any(reader.op_type in ("MatMulNBits", "MatMulBnb4") for reader in constant.value.consumers())
    return ways[::-1] if is_packed else ways


def _rearranged(array: Array, arrange: Arrange, source: Constant) -> Array:
    """Undoes an arrangement."""
    result = np.empty(array.size)
    result[arrange(np.arange(array.size).reshape(source.stored.shape)).ravel()] = array.ravel()
    return result.reshape(source.stored.shape)


def _gap(constant: Constant, source: Constant, arrange: Arrange) -> float:
    """Returns how far apart two constants are, from 0 to 1. A clamped mask counts as close."""
    (one, size), (other, other_size) = _clamped(constant.real), _clamped(arrange(source.real))
    return l2(one - other) / (size + other_size or 1)


def _clamped(numbers: Array) -> tuple[Array, float]:
    """Returns numbers within the range that a narrow type keeps, and their norm."""
    limit = thresholds.CLAMPED_FROM
    if (norm := l2(numbers)) <= limit:
        return numbers, norm
    numbers = np.nan_to_num(numbers).clip(-limit, limit)
    return numbers, l2(numbers)
