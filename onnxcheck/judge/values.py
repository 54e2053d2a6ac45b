"""Judges the results that a region gave on two sides. Regions, sites and cases all come here.

1. With --atol or --rtol, those decide.
2. Results that are identical, or that pass the screen, pass.
3. The oracle holds each side to its bounds. The side that leaves them is the wrong one.
4. Where the oracle cannot tell, a difference as small as rounding passes, a gross one or a factor is a
   finding, and anything between is `unjudged`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from msgspec import structs

from onnxcheck import thresholds
from onnxcheck.findings import Note, Side, Symptom
from onnxcheck.graph.region import Region, name_of
from onnxcheck.judge import symptoms
from onnxcheck.judge.against_oracle import judge_against_oracle
from onnxcheck.judge.closeness import differ_by_rounding, rounds
from onnxcheck.judge.fit import factor_between, scaled_by
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.pool_rounding import name_roundings
from onnxcheck.judge.screen import passes_screen
from onnxcheck.numerics import tolerance
from onnxcheck.numerics.distance import distance, identical, pairs, zero_flips
from onnxcheck.numerics.dtypes import is_float
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, Value, right_values
from onnxcheck.oracle.registry import DependsOnRounding, Unspecified


@np.errstate(all="ignore")
def judge_values(
    region: Region,
    inputs: Mapping[str, Value],
    expected: Sequence[Value] | None,
    actual: Sequence[Value] | None,
    policy: Policy,
) -> Judgement:
    """Judges the reference's and the candidate's outputs. If one is None, the other faces the oracle alone."""
    may_screen = policy.screen and not policy.has_tolerances
    if may_screen and expected and actual and all(map(identical, expected, actual)):  # as most are
        return Judgement(vacuous=vacuity(region, actual), differences=(0.0,) * len(actual))
    both: dict[Side, Sequence[Value] | None] = {"candidate": actual, "reference": expected}
    results = {side: values for side, values in both.items() if values is not None}
    sides = _Sides(region, inputs, results, policy)
    judgement = replace(sides.judge(), differences=sides.differences)
    if judgement.status == "pass":
        judgement = replace(
            judgement, vacuous=vacuity(region, next(iter(results.values()))) or judgement.vacuous
        )
    roundings = name_roundings(region, inputs, results) if sides.unequal or judgement.symptom else ""
    return judgement.noting(Note(kind="rounding", message=roundings)) if roundings else judgement


def within_tolerances(expected: Value, actual: Value, policy: Policy) -> bool:
    """Tells whether two values meet --atol and --rtol."""
    return _beyond_tolerances([_Output(ir.Value(), expected, actual)], *policy.tolerances) is None


def doubt_from(error: NoOracle | InvalidInputs) -> Doubt:
    """Returns the reason for which the oracle raised this."""
    if isinstance(error, InvalidInputs):
        return Doubt.INVALID_INPUTS
    if isinstance(error, Unspecified) or isinstance(error.__cause__, Unspecified):
        return Doubt.UNSPECIFIED
    return Doubt.ROUNDING_DECIDES if isinstance(error, DependsOnRounding) else Doubt.NO_ORACLE


class _Output(NamedTuple):
    """One output of a region, on both sides."""

    value: ir.Value
    expected: Value
    actual: Value


@dataclass(frozen=True)
class _Sides:
    """The results of one region, on one side or on two."""

    region: Region
    inputs: Mapping[str, Value]
    results: Mapping[Side, Sequence[Value]]
    policy: Policy

    @cached_property
    def unequal(self) -> list[_Output]:
        """The outputs in which two sides differ."""
        if len(self.results) == 1:
            return []
        outputs = map(_Output, self.region.outputs, self.results["reference"], self.results["candidate"])
        return [each for each in outputs if not identical(each.expected, each.actual)]

    @cached_property
    def differences(self) -> tuple[float, ...]:
        """The distance between the sides in each output."""
        distances = {each.value: distance(each.expected, each.actual) for each in self.unequal}
        return tuple(distances.get(value, 0.0) for value in self.region.outputs)

    def judge(self) -> Judgement:
        """Takes the steps that the module lists."""
        if self.policy.has_tolerances:
            return self._by_tolerances()
        may_screen = len(self.results) == 2 and self.policy.screen
        if may_screen and all(passes_screen(self.region, self.inputs, *x) for x in self.unequal):
            return Judgement(zero_sign=self._opposite_zeros())
        judgement = self._by_oracle()
        if judgement.status == "unjudged" and len(self.results) == 2 and self._differ_by_rounding():
            return Judgement(notes=judgement.notes, zero_sign=self._opposite_zeros())
        return judgement

    def _by_oracle(self) -> Judgement:
        try:
            sides = judge_against_oracle(self.region, self.inputs, self.results, self.policy)
        except InvalidInputs as error:
            note = Note(
                kind="unspecified", message="the spec rejects these inputs, so no result is right or wrong"
            )
            return Judgement.unjudged(doubt_from(error), f"invalid inputs: {error}").noting(note)
        except NoOracle as error:
            # If rounding decides a shape or a branch, results that differ entirely may both be right.
            is_open = isinstance(error, DependsOnRounding)
            gross = None if is_open else self._gross_difference() or self._wrong_factor()
            return Judgement.failed(gross) if gross else Judgement.unjudged(doubt_from(error), str(error))
        notes = {(x.kind, x.message): x for side in sides.values() for x in side.notes}
        zero_signs = [side.zero_sign for side in sides.values() if side.zero_sign]
        return replace(
            self._joined(sides).noting(*notes.values()),
            zero_sign=zero_signs[0] if len(zero_signs) == 1 else None,
            left_open=any(side.left_open for side in sides.values()),
        )

    def _joined(self, sides: Mapping[Side, Judgement]) -> Judgement:
        """Makes one judgement of those that the sides got from the oracle."""
        faults = [side.symptom for side in sides.values() if side.symptom]
        if not faults:
            doubtful = next((side for side in sides.values() if side.doubt), None)
            return (
                replace(doubtful, notes=())
                if doubtful
                else Judgement(vacuous=max(x.vacuous for x in sides.values()))
            )
        symptom = faults[0]
        if len(faults) == 2 and self.policy.screen and self._agree_on(symptom):
            # Two runtimes against the oracle is not what was asked, and the oracle can be wrong too.
            reason = "both sides differ from the oracle in the same way"
            note = Note(kind="oracle", message=f"{reason}; see --reference oracle")
            return Judgement.unjudged(Doubt.SHARED_FAULT, reason).noting(note)
        if len(faults) == 2:
            symptom = structs.replace(symptom, wrong_side="both")
        precisions = {side.lower_precision for side in sides.values() if side.symptom}
        return Judgement.failed(symptom, lower_precision=precisions.pop() if len(precisions) == 1 else None)

    def _agree_on(self, symptom: Symptom) -> bool:
        """Tells whether the sides are far closer to each other than to the oracle."""
        error = (symptom.relative_error if symptom.kind == "value" else None) or 1
        return max(self.differences) < min(
            thresholds.NO_BOUND_MAX_ERROR, error / thresholds.SHARED_FAULT_FACTOR
        )

    def _differ_by_rounding(self) -> bool:
        return all(differ_by_rounding(self.region, *each, self.policy) for each in self.unequal)

    def _gross_difference(self) -> Symptom | None:
        """Returns a difference that no rounding could cause. Its wrong side is unknown."""
        for value, expected, actual in self.unequal:
            must_be_exact = not rounds(self.region, value) and self.policy.coarser == "f32"
            for one, other in pairs(expected, actual):
                limit = 0.0
                if one is not None and not must_be_exact:
                    units = thresholds.NO_BOUND_MAX_UNITS * self.policy.unit(one.dtype)
                    limit = max(thresholds.NO_BOUND_MAX_ERROR, units)
                if one is None or distance(one, other) > limit:
                    # Then some element is off by this share of the larger of its two values.
                    return _beyond_tolerances([_Output(value, expected, actual)], 0, limit / (1 + limit))
        return None

    def _wrong_factor(self) -> Symptom | None:
        """Returns a difference that is a large factor between the sides. Its wrong side is unknown."""
        for value, expected, actual in self.unequal:
            for one, other in pairs(expected, actual):
                assert one is not None and other is not None
                gain = is_float(one.dtype) and factor_between(one, other, self.policy.unit(one.dtype))
                if gain and (found := tolerance.compare(one, other, atol=0, rtol=abs(gain) / 2)):
                    problem = f"different, as if the result were {scaled_by(gain)}"
                    return symptoms.of_mismatches(name_of(value), one, other, found, problem)
        return None

    def _opposite_zeros(self) -> Symptom | None:
        """Returns the symptom of zeros whose sign differs between the sides, if there are any."""
        for value, expected, actual in self.unequal:
            for one, other in pairs(expected, actual):
                assert one is not None and other is not None
                if flips := tolerance.describe(one, other, zero_flips(one, other)):
                    return symptoms.of_mismatches(name_of(value), one, other, flips, "zeros of opposite sign")
        return None

    def _by_tolerances(self) -> Judgement:
        outputs: Iterable[_Output] = self.unequal
        if len(self.results) == 1:
            try:
                rights = right_values(self.region, self.inputs)
            except (NoOracle, InvalidInputs) as error:
                return Judgement.unjudged(doubt_from(error), str(error))
            outputs = map(_Output, self.region.outputs, rights, *self.results.values())
        symptom = _beyond_tolerances(outputs, *self.policy.tolerances)
        return (
            Judgement.failed(structs.replace(symptom, wrong_side=self._wrong_side()))
            if symptom
            else Judgement()
        )

    def _wrong_side(self) -> Side:
        """Names the side that is wrong, once tolerances have shown that one is."""
        if len(self.results) == 1:
            return next(iter(self.results))
        try:
            sides = judge_against_oracle(self.region, self.inputs, self.results, self.policy)
        except (NoOracle, InvalidInputs):
            return "unknown"
        wrong = [side for side, judgement in sides.items() if judgement.symptom]
        return "both" if len(wrong) == 2 else wrong[0] if wrong else "unknown"


def _beyond_tolerances(outputs: Iterable[_Output], atol: float, rtol: float) -> Symptom | None:
    """Returns the first difference beyond fixed tolerances."""
    for value, expected, actual in outputs:
        if symptom := symptoms.of_form(name_of(value), expected, actual, "unknown"):
            return symptom
        for one, other in pairs(expected, actual):
            if one is None or other is None:
                return Symptom(
                    kind="shape", wrong_side="unknown", message="its structure differs", output=name_of(value)
                )
            if found := tolerance.compare(one, other, atol=atol, rtol=rtol):
                return symptoms.of_mismatches(name_of(value), one, other, found, "different")
    return None


def vacuity(region: Region, results: Sequence[Value]) -> str:
    """Says why a pass with these results proves little, or returns "" if it does prove something."""
    form = _trivial_form(region, results)
    return form and f"the result is {form} on these inputs, so the pass proves little"


def _trivial_form(region: Region, results: Sequence[Value]) -> str:
    # A look at the first element spares most tensors a full pass.
    first = results[0] if results else None
    if isinstance(first, np.ndarray) and first.size and first.dtype.kind == "f" and abs(first.item(0)) > 0:
        return ""
    tensors = [x for x, _ in pairs(list(results), list(results)) if x is not None]
    filled = [x for x in tensors if x.size]
    if not filled:
        return "empty" if tensors else ""
    if not all(is_float(x.dtype) for x in filled):
        return ""
    if all(np.isnan(x.flat[0]) and np.isnan(x).all() for x in filled):
        return "all NaN"
    if any(x.flat[0] or x.any() for x in filled):
        return ""
    # Zeros that are made from a shape alone are what was asked for.
    read = {value for node in region.nodes if node.op_type not in ("Shape", "Size") for value in node.inputs}
    reads_floats = any(x in read and x.dtype and x.dtype.is_floating_point() for x in region.inputs)
    return "all zero" if reads_floats else ""
