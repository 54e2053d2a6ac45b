"""Runs submodels, and tells whether they still show the fault under study."""

import time
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.backends.messages import without_specifics
from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.pair import Observation, Pair, Solo, run_region
from onnxcheck.backends.worker import Worker
from onnxcheck.findings import Symptom
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.races import ONCE, Effort, repeat_on_threads
from onnxcheck.judge.region import judge_region
from onnxcheck.judge.whole_model import judge_part_of_whole
from onnxcheck.localize.submodel import Submodel
from onnxcheck.numerics.distance import identical
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values


class OutOfTime(Exception):
    """The time for shrinking is over."""


class _Sighting(NamedTuple):
    submodel: Submodel
    seen: Observation
    judgement: Judgement

    def recurs_in(self, submodel: Submodel, seen: Observation) -> bool:
        """Tells whether a run gave the very same results, as it does with most passes of an optimiser disabled."""
        sides = (self.seen.expected, seen.expected), (self.seen.actual, seen.actual)
        return submodel is self.submodel and all(_is_same_outcome(*each) for each in sides)


@dataclass
class Predicate:
    """The question "does this submodel have the same fault?", for one symptom."""

    backends: Pair | Solo
    policy: Policy
    symptom: Symptom
    deadline: float  # by `time.monotonic`
    shrink_above: float | None = None  # see `Judgement`
    attempts: int = 1  # more than one for a flaky fault
    #: Backend options that remove the fault. A submodel that fails even with them has another fault.
    workaround: Mapping[str, str] = field(default_factory=dict)
    effort: Effort | None = None  # of each attempt, for a fault that needs several threads
    _sighting: _Sighting | None = None  # the latest run that failed

    @property
    def is_flaky(self) -> bool:
        """Whether the fault shows in only some runs."""
        return self.attempts > 1 or self.effort not in (None, ONCE)

    @property
    def faulty_backend(self) -> Worker:
        """The backend that is to blame, which is the candidate unless the reference is known to be."""
        reference = self.backends.reference
        return reference if reference and self.symptom.wrong_side == "reference" else self.backends.candidate

    def judge(self, submodel: Submodel) -> Judgement:
        """Runs a submodel on both sides and judges it. Raises `OutOfTime`."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        seen = self.backends.observe(submodel.region, submodel.inputs)
        last = self._sighting if self.shrink_above is None else None  # or the judge goes by `symptom` too
        judgement = last.judgement if last and last.recurs_in(submodel, seen) else self._judge(seen)
        if self.effort and not judgement.symptom:
            found = repeat_on_threads(self.faulty_backend, seen, self._judge, self.effort, self._faulty_side)
            seen, judgement = found or (seen, judgement)
        if judgement.symptom:
            self._sighting = _Sighting(submodel, seen, judgement)
        return judgement

    @property
    def _faulty_side(self) -> str:
        return "actual" if self.faulty_backend is self.backends.candidate else "expected"

    def _judge(self, seen: Observation) -> Judgement:
        if self.shrink_above is None:
            return judge_region(seen, self.policy)
        return judge_part_of_whole(seen, self.policy, self.symptom, self.shrink_above)

    def symptom_of(self, submodel: Submodel) -> Symptom | None:
        """Returns the submodel's symptom, if it is the one under study."""
        for _ in range(self.attempts if submodel.outputs else 0):
            symptom = self.judge(submodel).symptom
            if symptom and _is_same(symptom, self.symptom):
                return symptom
        return None

    def shows(self, submodel: Submodel) -> bool:
        """Tells whether a submodel has the same symptom, and loses it with the same workaround."""
        if self.symptom_of(submodel) is None:
            return False
        brief = replace(self, effort=self.effort and ONCE)  # another fault is unlikely to be a race too
        return not self.workaround or brief.passes_with(submodel, self.workaround)

    def passes_with(self, submodel: Submodel, options: Mapping[str, str]) -> bool:
        """Tells whether a submodel passes when the faulty backend gets these options."""
        with self.faulty_backend.configured(options):
            return all(self.judge(submodel).status == "pass" for _ in range(self.attempts))

    def is_cured_by(self, submodel: Submodel, options: Mapping[str, str]) -> bool:
        """Tells whether options remove a fault that may be flaky, in so many runs that it is hardly luck."""
        attempts = self.attempts * thresholds.FLAKY_CONFIRMATIONS if self.is_flaky else 1
        return replace(self, attempts=attempts).passes_with(submodel, options)

    def wrong_values(self, submodel: Submodel) -> list[Value] | None:
        """Returns the faulty backend's outputs: from the latest run that failed, if that was of this submodel."""
        if self._sighting and self._sighting.submodel is submodel:
            outcome = getattr(self._sighting.seen, self._faulty_side)
        else:
            [outcome] = run_region([self.faulty_backend], submodel.region, submodel.inputs)
        return outcome.values if isinstance(outcome, Outputs) else None

    def cut(self, submodel: Submodel, dropped: Set[str]) -> Submodel | None:
        """Drops nodes, and feeds the others what those gave them. Returns None if nothing can compute that."""
        severed = submodel.severed(dropped)
        if not severed:
            return submodel.cut(dropped, {})
        source = submodel.producing(severed)
        values = self.right_values(source)
        if values is None:
            return None
        return submodel.cut(dropped, dict(zip(source.outputs, values, strict=True)))

    def right_values(self, submodel: Submodel) -> list[Value] | None:
        """Returns a submodel's outputs from the side that is not to blame, or else from the oracle."""
        reference, candidate = self.backends.reference, self.backends.candidate
        trusted = reference if self.faulty_backend is candidate else candidate
        if trusted and self.symptom.wrong_side != "both":
            [outcome] = run_region([trusted], submodel.region, submodel.inputs)
            if isinstance(outcome, Outputs):
                return outcome.values
        with suppress(NoOracle, InvalidInputs):
            return right_values(submodel.region, submodel.inputs)
        return None


def gist(symptom: Symptom) -> tuple[str, str]:
    """Returns what stays the same from one occurrence of a fault to the next: a kind, and a detail."""
    if symptom.kind in ("value", "special"):  # a wrong value can turn infinite downstream, and back
        return "value", ""
    if symptom.kind == "error":
        return "error", without_specifics(symptom.message)
    return symptom.kind, symptom.exit_status


def _is_same_outcome(one: Outcome, other: Outcome) -> bool:
    if isinstance(one, Outputs) and isinstance(other, Outputs):
        return replace(one, values=[]) == replace(other, values=[]) and identical(one.values, other.values)
    return isinstance(one, Failure) and one == other


def _is_same(symptom: Symptom, other: Symptom) -> bool:
    known_sides = {symptom.wrong_side, other.wrong_side} - {"unknown"}
    return gist(symptom) == gist(other) and len(known_sides) <= 1
