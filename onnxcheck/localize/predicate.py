"""Runs submodels, and tells whether they still show the fault under study."""

import time
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field

from onnxcheck.backends.base import Value
from onnxcheck.backends.messages import without_specifics
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import Pair, Solo, run_region
from onnxcheck.backends.worker import Worker
from onnxcheck.findings import Symptom
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.region import judge_region
from onnxcheck.judge.whole_model import judge_part_of_whole
from onnxcheck.localize.submodel import Submodel
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values


class OutOfTime(Exception):
    """The time for shrinking is over."""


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
        return not self.workaround or self.passes_with(submodel, self.workaround)

    def passes_with(self, submodel: Submodel, options: Mapping[str, str]) -> bool:
        """Tells whether a submodel passes when the faulty backend gets these options."""
        with self.faulty_backend.configured(options):
            return all(self.judge(submodel).status == "pass" for _ in range(self.attempts))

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


def _is_same(symptom: Symptom, other: Symptom) -> bool:
    known_sides = {symptom.wrong_side, other.wrong_side} - {"unknown"}
    return gist(symptom) == gist(other) and len(known_sides) <= 1
