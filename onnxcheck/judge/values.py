"""The verdict on one region: screen the two sides, and let the oracle arbitrate where they differ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from onnxcheck.findings import Note, Side, Symptom
from onnxcheck.graph.region import Region, name_of
from onnxcheck.judge.against_oracle import Fault, Standing, arbitrate, outline
from onnxcheck.judge.pool_rounding import name_roundings
from onnxcheck.judge.screen import rounds, screen
from onnxcheck.numerics import tolerance
from onnxcheck.numerics.distance import distance, identical, pairs, zero_flips
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.numerics.precision import Precision, unit_roundoff
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, Value, right_values
from onnxcheck.oracle.registry import DependsOnRounding

_DEFAULT_TOLERANCE = 1e-5
_GROSS, _GROSS_UNITS = 1e-2, 64  # with no oracle, a relative difference beyond both is a finding
_CHEAP = 2**16  # elements: up to here the oracle is asked about a zero's sign even if it is only a note


@dataclass(frozen=True)
class Policy:
    reference: Precision = "f32"
    candidate: Precision = "f32"
    atol: float | None = None  # with either tolerance, ParallelCheck's rule replaces the bounds
    rtol: float | None = None
    screen: bool = True  # if false, even identical results go to the oracle


@dataclass
class Judgement:
    status: Literal["pass", "fail", "unjudged"] = "pass"
    symptom: Symptom | None = None
    notes: list[Note] = field(default_factory=list)
    differences: list[float] = field(default_factory=list)  # by output, the `distance` between the sides
    lower_precision: Precision | None = None  # would explain the failure, had the wrong side declared it
    zero_sign: Symptom | None = None  # a zero that arithmetic made differs in sign
    reason: str = ""  # why the region is unjudged
    arbitrated: bool = False  # whether the oracle was asked


def judge_region(
    region: Region,
    inputs: Mapping[str, Value],
    expected: Sequence[Value] | None,
    actual: Sequence[Value] | None,
    policy: Policy,
) -> Judgement:
    """A side is None when it gave no result. The other is then held to the oracle alone."""
    trial = _Trial(region, inputs, expected, actual, policy)
    with np.errstate(all="ignore"):
        trial.run()
    return trial.judgement


class _Trial:
    def __init__(
        self,
        region: Region,
        inputs: Mapping[str, Value],
        expected: Sequence[Value] | None,
        actual: Sequence[Value] | None,
        policy: Policy,
    ) -> None:
        self.region, self.inputs, self.policy = region, inputs, policy
        both: dict[Side, Sequence[Value] | None] = {"candidate": actual, "reference": expected}
        self.results = {side: results for side, results in both.items() if results is not None}
        self.judgement = Judgement(differences=[0.0] * len(region.outputs))
        self.unequal = []  # the outputs that are not identical, each with both results
        if expected is not None and actual is not None:
            for index, (output, e, a) in enumerate(zip(region.outputs, expected, actual, strict=True)):
                if not identical(e, a):
                    self.unequal.append((output, e, a))
                    self.judgement.differences[index] = distance(e, a)

    def run(self) -> None:
        if not self.results:
            return self.leave_unjudged("neither side gave a result")
        compared = len(self.results) == 2
        if (self.policy.atol, self.policy.rtol) != (None, None):
            self.apply_tolerances()
        elif not (compared and self.policy.screen and self.passes_screen()):
            self.ask_oracle()
        if self.judgement.status == "pass" and (
            emptiness := _emptiness(self.region, next(iter(self.results.values())))
        ):
            self.note("vacuous", f"the result is {emptiness} on these inputs, so the pass proves little")
        if (self.unequal or self.judgement.symptom) and (
            roundings := name_roundings(self.region, self.inputs, self.results)
        ):
            self.note("rounding", roundings)
        if self.judgement.zero_sign:
            self.note("zero-sign", "arithmetic gives a zero of the other sign")
        return None

    def note(self, kind: str, message: str) -> None:
        self.judgement.notes.append(Note(kind=kind, message=message, nodes=self.region.node_names))

    def fail(self, symptom: Symptom) -> None:
        self.judgement.status, self.judgement.symptom = "fail", symptom

    def leave_unjudged(self, reason: str) -> None:
        self.judgement.status, self.judgement.reason = "unjudged", reason

    def unit(self, dtype: np.dtype[Any]) -> float:
        return max(unit_roundoff(dtype, each) for each in (self.policy.reference, self.policy.candidate))

    def passes_screen(self) -> bool:
        for output, expected, actual in self.unequal:
            if not screen(self.region, output, expected, actual, self.unit(np.dtype(np.float32))):
                return False
            for e, a in pairs(expected, actual):
                assert e is not None and a is not None
                if flips := tolerance.describe(e, a, zero_flips(e, a)):
                    self.judgement.zero_sign = _unequal(
                        name_of(output), e, a, flips, "zeros of opposite sign"
                    )
                    if e.size <= _CHEAP or not rounds(self.region, output):
                        return False
        return True

    def standings(self) -> dict[Side, Standing]:
        self.judgement.arbitrated = True
        precisions = {"reference": self.policy.reference, "candidate": self.policy.candidate}
        sides = [(results, precisions[side]) for side, results in self.results.items()]
        return dict(zip(self.results, arbitrate(self.region, self.inputs, sides), strict=True))

    def ask_oracle(self) -> None:
        try:
            standings = self.standings()
        except InvalidInputs as error:
            self.note("unspecified", "the spec rejects these inputs, so no result is right or wrong")
            return self.leave_unjudged(f"invalid inputs: {error}")
        except DependsOnRounding as error:
            return self.leave_unjudged(str(error))
        except NoOracle as error:
            return self.do_without_oracle(str(error))

        for side, standing in standings.items():
            if standing.inaccurate:
                self.note(
                    "accuracy", f"the {side} is less accurate than good practice, within published limits"
                )
        for case in sorted({case for standing in standings.values() for case in standing.open_cases}):
            self.note("unspecified", f"the spec leaves open {case}, so any result passes there")
        if len(signs := {side: each.zero_sign for side, each in standings.items() if each.zero_sign}) == 1:
            self.judgement.zero_sign = self.symptom(signs, standings)

        faults = {side: each.fault for side, each in standings.items() if each.fault}
        if not faults:
            if any(each.unproven for each in standings.values()) and (self.unequal or len(standings) == 1):
                self.leave_unjudged("the results are far apart, and the bounds too wide to say why")
        elif len(faults) == 2 and self.policy.screen and self.sides_agree(faults["candidate"], standings):
            # Two runtimes against the oracle is not what was asked, and the oracle can be wrong too.
            self.note("oracle", "both sides differ from the oracle in the same way; see --reference oracle")
            self.leave_unjudged("both sides differ from the oracle in the same way")
        else:
            self.fail(self.symptom(faults, standings))
            precisions = {fault.lower_precision for fault in faults.values()}
            self.judgement.lower_precision = precisions.pop() if len(precisions) == 1 else None
        return None

    def sides_agree(self, fault: Fault, standings: Mapping[Side, Standing]) -> bool:
        """Whether the sides are far closer to each other than to the oracle."""
        error = standings["candidate"].relative_error(fault.output) if fault.kind == "value" else None
        return max(self.judgement.differences) < min(_GROSS, (error or 1) / 10)

    def symptom(self, faults: Mapping[Side, Fault], standings: Mapping[Side, Standing]) -> Symptom:
        side, fault = next(iter(faults.items()))
        message = fault.problem
        if fault.count:
            result = self.results[side][[value.name for value in self.region.outputs].index(fault.output)]
            message = _counted(
                fault.count, sum(x.size for x, _ in pairs(result, result) if x is not None), fault.problem
            )
        return Symptom(
            kind=fault.kind,
            wrong_side="both" if len(faults) == 2 else side,
            message=message,
            output=fault.output,
            worst=fault.worst,
            relative_error=standings[side].relative_error(fault.output),
        )

    def do_without_oracle(self, reason: str) -> None:
        """Only a difference that no rounding could cause is a finding, and its wrong side is unknown."""
        for output, expected, actual in self.unequal:
            exact = not rounds(self.region, output) and self.unit(np.dtype(np.float32)) == 2.0**-24
            for e, a in pairs(expected, actual):
                gross = 0.0 if exact or e is None else max(_GROSS, _GROSS_UNITS * self.unit(e.dtype))
                differs = e is None or distance(e, a) > gross
                if differs and (symptom := _compared(name_of(output), expected, actual, 0, gross / 4)):
                    return self.fail(symptom)
        if self.judgement.zero_sign and not any(self.judgement.differences):
            return None
        return self.leave_unjudged(reason)

    def apply_tolerances(self) -> None:
        atol, rtol = (
            _DEFAULT_TOLERANCE if each is None else each for each in (self.policy.atol, self.policy.rtol)
        )
        if len(self.results) == 1:
            ((side, results),) = self.results.items()
            try:
                rights = right_values(self.region, self.inputs)
            except (NoOracle, InvalidInputs) as error:
                return self.leave_unjudged(str(error))
            unequal = list(zip(self.region.outputs, rights, results, strict=True))
        else:
            side, unequal = "unknown", self.unequal
        for output, expected, actual in unequal:
            if symptom := _compared(name_of(output), expected, actual, atol, rtol):
                return self.fail(
                    replace(symptom, wrong_side=self.wrong_side() if side == "unknown" else side)
                )
        return None

    def wrong_side(self) -> Side:
        try:
            wrong = [side for side, standing in self.standings().items() if standing.fault]
        except (NoOracle, InvalidInputs):
            return "unknown"
        return "both" if len(wrong) == 2 else wrong[0] if wrong else "unknown"


def _compared(name: str, expected: Value, actual: Value, atol: float, rtol: float) -> Symptom | None:
    """How the candidate differs from the reference, by fixed tolerances."""
    for e, a in pairs(expected, actual):
        if e is None or a is None or e.shape != a.shape:
            got, right = (actual, expected) if e is None else (a, e)
            message = f"the shape is {outline(got)}, against {outline(right)}"
            return Symptom(kind="shape", wrong_side="unknown", message=message, output=name)
        if e.dtype != a.dtype:
            message = f"the type is {a.dtype}, against {e.dtype}"
            return Symptom(kind="dtype", wrong_side="unknown", message=message, output=name)
        if found := tolerance.compare(e, a, atol=atol, rtol=rtol):
            return _unequal(name, e, a, found, "different")
    return None


def _unequal(name: str, e: Array, a: Array, found: tolerance.Mismatches, problem: str) -> Symptom:
    error = distance(e, a)
    return Symptom(
        kind="special" if found.special else "value",
        wrong_side="unknown",
        message=_counted(found.count, e.size, problem),
        output=name,
        worst=found.worst,
        relative_error=error if math.isfinite(error) and is_float(e.dtype) else None,
    )


def _counted(count: int, size: int, problem: str) -> str:
    return f"{count:,} of {size:,} elements {'is' if count == 1 else 'are'} {problem}"


def _emptiness(region: Region, results: Sequence[Value]) -> str | None:
    """How every result is trivial, if it is. Zeros made from a shape alone are not."""
    tensors = [x for x, _ in pairs(list(results), list(results)) if x is not None]
    if not (filled := [x for x in tensors if x.size]):
        return "empty" if tensors else None
    if not all(is_float(x.dtype) for x in filled):
        return None
    if all(np.isnan(x.flat[0]) and np.isnan(x).all() for x in filled):
        return "all NaN"
    if any(x.flat[:256].any() or x.any() for x in filled):
        return None
    read = {value for node in region.nodes if node.op_type not in ("Shape", "Size") for value in node.inputs}
    return (
        "all zero"
        if any(x in read and x.dtype and x.dtype.is_floating_point() for x in region.inputs)
        else None
    )
