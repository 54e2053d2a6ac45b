"""Runs submodels, and tells whether they still show the fault."""

import re
import time
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.backends.worker import Outputs, Worker
from onnxcheck.findings import Symptom
from onnxcheck.judge.region import Assessment, assess
from onnxcheck.judge.values import Policy
from onnxcheck.judge.whole_model import gaps
from onnxcheck.localize.submodel import Submodel
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values

#: Bounds carried through more nodes than this are too wide to tell anything, and slow.
BOUNDED_NODES = 48


class OutOfTime(Exception):
    pass


@dataclass
class Predicate:
    """For one symptom."""

    pair: Pair
    policy: Policy
    symptom: Symptom
    deadline: float
    threshold: float | None = None  # see `Suspect`
    attempts: int = 1  # more than one for a flaky fault
    #: Options that cured the original. A submodel that they do not cure has another fault.
    cure: Mapping[str, str] = field(default_factory=dict)

    @property
    def faulty_backend(self) -> Worker:
        return self.pair.reference if self.symptom.wrong_side == "reference" else self.pair.candidate

    def assess(self, submodel: Submodel) -> Assessment:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        seen = self.pair.observe(submodel.region, submodel.inputs)
        if self.threshold is None or len(submodel.nodes) <= BOUNDED_NODES:
            result = assess(seen, self.policy)
            if self.threshold is None or result.status != "unjudged":
                return result
        if not (isinstance(seen.expected, Outputs) and isinstance(seen.actual, Outputs)):
            return assess(seen, self.policy)
        worst = max(
            gaps(*sides).max() for sides in zip(seen.expected.values, seen.actual.values, strict=True)
        )
        failed = worst > self.threshold
        return Assessment(
            "fail" if failed else "pass", seen.expected.values, self.symptom if failed else None
        )

    def symptom_of(self, submodel: Submodel) -> Symptom | None:
        """The submodel's symptom, if it is the one under study."""
        for _ in range(self.attempts if submodel.outputs else 0):
            symptom = self.assess(submodel).symptom
            if symptom and is_same(symptom, self.symptom):
                return symptom
        return None

    def shows(self, submodel: Submodel) -> bool:
        return self.symptom_of(submodel) is not None and (not self.cure or self.is_cured(submodel, self.cure))

    def is_cured(self, submodel: Submodel, options: Mapping[str, str]) -> bool:
        with self.faulty_backend.configured(options):
            return all(self.assess(submodel).status == "pass" for _ in range(self.attempts))

    def cut(self, submodel: Submodel, dropped: Set[str]) -> Submodel | None:
        """None if nothing can compute what the dropped nodes gave to the others."""
        if not (severed := submodel.severed(dropped)):
            return submodel.cut(dropped, {})
        source = submodel.producing(severed)
        values = self.right_values(source)
        return (
            None if values is None else submodel.cut(dropped, dict(zip(source.outputs, values, strict=True)))
        )

    def right_values(self, submodel: Submodel) -> list[Value] | None:
        """From the side that is not under suspicion, and failing that from the oracle."""
        if self.symptom.wrong_side != "both":
            trusted = (
                self.pair.reference if self.faulty_backend is self.pair.candidate else self.pair.candidate
            )
            [outcome] = run_region([trusted], submodel.region, submodel.inputs)
            if isinstance(outcome, Outputs):
                return outcome.values
        with suppress(NoOracle, InvalidInputs):
            return right_values(submodel.region, submodel.inputs)
        return None


def is_same(symptom: Symptom, other: Symptom) -> bool:
    sides = {symptom.wrong_side, other.wrong_side}
    return gist(symptom) == gist(other) and len(sides - {"unknown"}) <= 1


def gist(symptom: Symptom) -> str:
    """What stays the same from one occurrence of a fault to the next."""
    if symptom.kind in ("value", "special"):  # a wrong value can turn infinite downstream, and back
        return "value"
    if symptom.kind == "crash":
        return symptom.message.split(":")[0]
    if symptom.kind == "error":  # without names and sizes
        return " ".join(
            re.findall("[A-Za-z]+", re.sub(r"'.*?'|\".*?\"|\(.*?\)|\S*[\d/]\S*", "", symptom.message))
        )
    return symptom.kind
