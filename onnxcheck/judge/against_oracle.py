"""Holds one side's results to the oracle."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from onnxcheck.findings import Element, Kind
from onnxcheck.graph.region import Region, name_of
from onnxcheck.judge.noise import Errors
from onnxcheck.numerics import rules
from onnxcheck.numerics.distance import distance, l2, zero_flips
from onnxcheck.numerics.dtypes import Array, from_onnx, to_onnx
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import Precision, unit_roundoff
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import Bounded, NoOracle, Value, evaluate
from onnxcheck.oracle.registry import DependsOnRounding
from onnxcheck.oracle.slicing import Slice, slices

_FEW_ELEMENTS, _MOST_DRAWS = 4096, 6  # a large tensor is its own sample
_GROSS = 0.1  # a relative error that wide bounds alone must not excuse
_HOLDERS: dict[Precision, int] = {"bf16": 16, "f16": 10}  # the ONNX types of these precisions
_OPERANDS: list[Precision] = ["tf32", "f16", "bf16"]
_FEW_ERRORS = 32  # too few to show whether they are noise
_SKEW = 1e-9
_ALIKE = 0.9
_FAINT = 0.02  # of a precision's typical rounding: an error this small has another cause


class Tier(NamedTuple):
    precision: Precision
    lenient: bool = False
    fast_products: bool = False


@dataclass(frozen=True)
class Fault:
    kind: Kind
    output: str
    problem: str  # follows "N of M elements", if there is a count
    count: int = 0
    worst: Element | None = None
    severity: float = math.inf  # of the worst element, in bounds
    lower_precision: Precision | None = None


@dataclass
class Standing:
    """What the oracle makes of one side."""

    fault: Fault | None = None
    zero_sign: Fault | None = None  # of a zero that arithmetic made
    inaccurate: bool = False  # beyond good practice, within a published limit
    unproven: bool = False  # far from the right values, within bounds too wide to mean much
    open_cases: set[str] = field(default_factory=set)
    norms: dict[str, tuple[float, float]] = field(
        default_factory=dict
    )  # by output: of errors, and of right values

    def add_errors(self, output: str, got: Array, right: Interval) -> None:
        if right.dtype.kind != "O":
            value = right.value.astype(np.float64)
            error = got.astype(np.float64) - value
            counted = np.isfinite(error) & ~right.free
            errors, values = self.norms.get(output, (0, 0))
            self.norms[output] = (
                math.hypot(errors, l2(error[counted])),
                math.hypot(values, l2(value[counted])),
            )

    def relative_error(self, output: str) -> float | None:
        error, right = self.norms.get(output, (0, 0))
        return error / right if right and math.isfinite(error / right) else None


def arbitrate(
    region: Region, inputs: Mapping[str, Value], sides: Sequence[tuple[Sequence[Value], Precision]]
) -> list[Standing]:
    """Raises `NoOracle` or `InvalidInputs` where the oracle has no opinion."""
    standings = [Standing() for _ in sides]
    with np.errstate(all="ignore"):
        for part in slices(region, inputs, [results for results, _ in sides]):
            oracle = _Oracle(region, part)
            for (results, precision), standing in zip(sides, standings, strict=True):
                oracle.assess([part.of(result) for result in results], precision, standing)
    return standings


class _Oracle:
    """The evaluations of one slice, made when first needed and shared by both sides."""

    def __init__(self, region: Region, part: Slice) -> None:
        self.region, self.part = region, part
        self.evaluations: dict[tuple[Tier, int | None], tuple[list[Interval], Arithmetic]] = {}
        self.structure: list[Bounded] = []
        self.skewed: list[Interval] = []

    def evaluated(self, tier: Tier, seed: int | None = None) -> tuple[list[Interval], Arithmetic]:
        """The output tensors in a row, with bounds; or with a seed, one draw of typical rounding."""
        if (tier, seed) not in self.evaluations:
            arithmetic = Arithmetic(*tier, noise=None if seed is None else np.random.default_rng(seed))
            try:
                self.structure = evaluate(self.region, self.part.inputs, arithmetic)
            except NoOracle as error:
                if arithmetic.straddled or arithmetic.open_cases:
                    raise DependsOnRounding(str(error)) from error
                raise
            self.evaluations[tier, seed] = list(_leaves(self.structure)), arithmetic
        return self.evaluations[tier, seed]

    def draws(self, tier: Tier, index: int) -> list[Interval]:
        right = self.evaluated(tier)[0][index]
        count = min(_MOST_DRAWS, 1 + 4 * _FEW_ELEMENTS // max(right.size, 1))
        return [self.evaluated(tier, seed)[0][index] for seed in range(count)]

    def assess(self, results: Sequence[Value], precision: Precision, standing: Standing) -> None:
        tier = Tier(precision)
        rights, arithmetic = self.evaluated(tier)
        standing.open_cases |= arithmetic.open_cases
        tensors: list[tuple[str, Array]] = []
        for value, right, result in zip(self.region.outputs, self.structure, results, strict=True):
            if isinstance(right, Interval) and value.dtype and from_onnx(value.dtype) != right.dtype:
                raise NoOracle(f"the oracle and the model disagree on the type of {value.name}")
            if mismatch := _mismatch(name_of(value), right, result):
                standing.fault = mismatch
                return
            tensors += [(name_of(value), tensor) for tensor in _leaves(result)]

        for index, ((name, got), right) in enumerate(zip(tensors, rights, strict=True)):
            fault = self._value_fault(name, got, index, tier)
            if fault and (gain := self._wrong_factor(got, index, tier)):
                factor = f"1{gain:+.2g}" if abs(gain) < 0.1 else f"{1 + gain:.2f}"
                fault = replace(fault, problem=f"{fault.problem}, as if a product were scaled by {factor}")
            elif fault and self._within_published_limits(got, index, tier):
                fault, standing.inaccurate = None, True
            elif fault:
                fault = replace(fault, lower_precision=self._lower_precision(got, index, precision))
            standing.unproven |= not fault and self._is_unproven(got, index, tier)
            if (flips := self._zero_fault(name, got, right)) and right.verbatim:
                fault = fault or flips
            elif flips:
                standing.zero_sign = _merged(standing.zero_sign, flips)
            standing.fault = _merged(standing.fault, fault)
            standing.add_errors(name, got, right)

    def _errors(self, got: Array, index: int, tier: Tier, beyond: Tier | None = None) -> Errors:
        """Given `beyond`, only of the elements where `tier` allows much more than that does."""
        rights, arithmetic = self.evaluated(tier)
        skipped = np.asarray(rights[index].free & bool(arithmetic.open_cases))
        if beyond:
            coarser = unit_roundoff(got.dtype, tier.precision) / unit_roundoff(got.dtype, beyond.precision)
            skipped |= rights[index].radius < math.sqrt(coarser) * self.evaluated(beyond)[0][index].radius
        return Errors.of(got, rights[index], self.draws(tier, index), skipped)

    def _value_fault(self, name: str, got: Array, index: int, tier: Tier) -> Fault | None:
        rights, arithmetic = self.evaluated(tier)
        right = rights[index]
        if (places := np.flatnonzero(~right.contains(got))).size:
            return self._fault(name, got, right, places, "wrong" if right.is_exact else "out of bounds")
        # One elementwise op has a tight bound already, and errors that jump are not noise.
        compound = arithmetic.multiplied or arithmetic.fused
        if compound and right.is_float and not right.is_exact and not arithmetic.straddled:
            errors = self._errors(got, index, tier)
            # Only a sum's roundings are sure to be independent. The error of a fitted function is not.
            if errors.excess > (1 if arithmetic.multiplied else 4):
                places, allowed = errors.outliers()
                return self._fault(name, got, right, places, "further off than rounding explains", allowed)
        return None

    def _looks_like_noise(self, errors: Errors, index: int, tier: Tier) -> bool:
        """Rules out a wrong factor, on the result or on a product inside the region."""
        return errors.look_like_noise([self.evaluated(tier)[0][index].value, self._slope(index, tier)])

    def _slope(self, index: int, tier: Tier) -> Array:
        """How an output changes with a factor on every product."""
        rights, arithmetic = self.evaluated(tier)
        if not arithmetic.multiplied:
            return rights[index].value
        if not self.skewed:
            skewed = Arithmetic(values_only=True, gain=1 + _SKEW)
            self.skewed = list(_leaves(evaluate(self.region, self.part.inputs, skewed)))
        return np.asarray((self.skewed[index].value - rights[index].value) / _SKEW)

    def _wrong_factor(self, got: Array, index: int, tier: Tier) -> float:
        """The relative error of the products, if that is nearly all of the error. No rounding looks like it."""
        rights, arithmetic = self.evaluated(tier)
        if not (arithmetic.multiplied and rights[index].is_float) or arithmetic.straddled:
            return 0.0
        errors = self._errors(got, index, tier)
        gain, correlation = errors.fit(self._slope(index, tier))
        # Where a bias cancels one product, that product's own rounding can be nearly all of the error.
        beyond_rounding = abs(gain) > unit_roundoff(got.dtype, tier.precision)
        return gain if beyond_rounding and correlation > _ALIKE and errors.shares.size >= _FEW_ERRORS else 0.0

    def _zero_fault(self, name: str, got: Array, right: Interval) -> Fault | None:
        places = (
            zero_flips(right.value, got)
            if right.is_float and "fnuz" not in got.dtype.name
            else np.zeros(0, int)
        )
        places = places[right.lo.flat[places] == right.hi.flat[places]] if places.size else places
        return self._fault(name, got, right, places, "zero with the wrong sign") if places.size else None

    def _fault(
        self, name: str, got: Array, right: Interval, places: Array, problem: str, radius: Array | None = None
    ) -> Fault:
        values, results, severity = right.value.flat[places], got.flat[places], np.ones(places.size)
        radius = right.radius.flat[places] if radius is None else radius
        if right.dtype.kind != "O":
            error = np.abs(results.astype(np.float64) - values.astype(np.float64))
            severity = np.nan_to_num(error / radius if radius.all() else error, nan=np.inf, posinf=np.inf)
        worst = int(severity.argmax())
        index = [int(each) for each in np.unravel_index(places[worst], right.shape)]
        if self.part.stop is not None:
            index[self.part.axis] += self.part.start
        result, value = results[worst], values[worst : worst + 1].astype(right.dtype)[0]
        special = right.is_float and (
            not math.isfinite(result) or not math.isfinite(value) or result == value == 0
        )
        allowed = f"{radius[worst]:.2g}" if radius[worst] else ""
        element = Element(index=index, got=str(result), right=str(value), allowed=allowed)
        return Fault("special" if special else "value", name, problem, places.size, element, severity[worst])

    def _fits(self, got: Array, index: int, tier: Tier) -> bool:
        try:
            return self._value_fault("", got, index, tier) is None
        except NoOracle:  # wider bounds can leave a shape in doubt
            return False

    def _within_published_limits(self, got: Array, index: int, tier: Tier) -> bool:
        lenient, fast = Tier(tier.precision, True), Tier(tier.precision, True, True)
        rights, arithmetic = self.evaluated(tier)
        right, node = rights[index], self.region.nodes[0]
        if self._fits(got, index, lenient):
            return True
        if not right.is_float:
            return arithmetic.multiplied and self._fits(got, index, fast)
        if (
            arithmetic.multiplied
        ):  # these limits are wide enough for a fault, so the errors must also look right
            return self._fits(got, index, fast) and self._looks_like_noise(
                self._errors(got, index, fast), index, fast
            )
        operands = [self.part.inputs.get(name_of(value)) for value in node.inputs if value]
        arrays = [x for x in operands if isinstance(x, np.ndarray)]
        if len(self.region.nodes) > 1 or len(arrays) < len(operands) or got.dtype == np.float64:
            return False
        allowed = rules.published_error(node.op_type, arrays, right.value, got.dtype)
        return allowed is not None and bool(rules.within(right.value, got, allowed).all())

    def _lower_precision(self, got: Array, index: int, declared: Precision) -> Precision | None:
        """The precision that would explain these errors: their bounds, their size and their randomness."""
        if got.dtype != np.float32:
            return None
        arithmetic = self.evaluated(Tier(declared))[1]
        # Results that all fit a narrow type were held in it. Otherwise only a product's operands were
        # narrowed.
        held = [name for name, code in _HOLDERS.items() if (got.astype(from_onnx(code)) == got).all()]
        for precision in dict.fromkeys(held + _OPERANDS * arithmetic.multiplied):
            tier = Tier(precision, lenient=True)
            lower = unit_roundoff(got.dtype, precision) > unit_roundoff(got.dtype, declared)
            if lower and self._fits(got, index, tier):
                errors = self._errors(got, index, tier, beyond=Tier(declared))
                if errors.shares.size < _FEW_ERRORS:
                    if precision in held and got.any() and not self.evaluated(tier)[1].straddled:
                        return precision
                elif errors.ratio > _FAINT and self._looks_like_noise(errors, index, tier):
                    return precision
        return None

    def _is_unproven(self, got: Array, index: int, tier: Tier) -> bool:
        """Whether a gross error passed only because bounds widen: no draw of rounding comes near it."""
        rights, arithmetic = self.evaluated(tier)
        right = rights[index]
        if right.is_exact or arithmetic.open_cases or not arithmetic.fused:
            return False
        if right.is_float:  # an overflow that the bound foresees is no gross error
            got = np.where(np.isinf(got) & ~right.free, right.to_array(), got)
        error = distance(right.to_array(), got)
        if error < _GROSS or np.mean(right.radius > _GROSS * np.abs(right.value)) < _GROSS:
            return False
        return all(
            4 * distance(right.to_array(), draw.to_array()) < error for draw in self.draws(tier, index)
        )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _mismatch(name: str, right: Bounded, got: Value) -> Fault | None:
    """A difference in structure, type or shape."""
    if isinstance(right, list) and isinstance(got, list) and len(right) == len(got):
        return next(filter(None, (_mismatch(name, *items) for items in zip(right, got, strict=True))), None)
    if (
        isinstance(right, Interval)
        and isinstance(got, np.ndarray)
        and to_onnx(got.dtype) != to_onnx(right.dtype)
    ):
        return Fault("dtype", name, f"the type is {got.dtype}, and should be {right.dtype}")
    if outline(right) != outline(got):
        return Fault("shape", name, f"the shape is {outline(got)}, and should be {outline(right)}")
    return None


def outline(value: object) -> str:
    if isinstance(value, list | dict):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return str(list(value.shape)) if isinstance(value, Interval | np.ndarray) else "nothing"


def _merged(old: Fault | None, new: Fault | None) -> Fault | None:
    """One fault for the slices of the first output that has any."""
    if old is None or new is None or old.output != new.output:
        return old or new
    precision = old.lower_precision if old.lower_precision == new.lower_precision else None
    return replace(
        max(old, new, key=lambda fault: fault.severity),
        count=old.count + new.count,
        lower_precision=precision,
    )
