"""Why a case fails: cheaply for each one, to sort it, and in full for one of each group."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from dataclasses import replace as changed
from pathlib import Path
from typing import cast

from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Failure, Job, Outputs, Worker
from onnxcheck.findings import Finding, Symptom
from onnxcheck.graph.region import Region, name_of
from onnxcheck.jobs.conformance.case import Trial
from onnxcheck.jobs.conformance.records import Record
from onnxcheck.judge.region import Assessment, assess
from onnxcheck.localize.cause import find_cure
from onnxcheck.localize.explain import Explainer
from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Submodel
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.distance import identical
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values

_REPEATS = 3
_UNHURRIED = math.inf  # a limit on time would make the report depend on the machine, and cases are small


class _Nobody:
    """A reference that declines every job, which leaves the verdict and the right values to the oracle."""

    def submit(self, job: Job) -> None:
        pass

    def collect(self, job: Job) -> Failure:
        return Failure("unsupported", "there is no reference")


@dataclass
class _Remembering(Predicate):
    """For one submodel, which gives the same few results whichever passes are disabled."""

    verdicts: list[tuple[Outputs, Assessment]] = field(default_factory=list)

    def assess(self, submodel: Submodel) -> Assessment:
        seen = self.pair.observe(submodel.region, submodel.inputs)
        if not isinstance(seen.actual, Outputs):
            return assess(seen, self.policy)
        for outputs, verdict in self.verdicts:
            if identical(outputs.values, seen.actual.values):
                return verdict
        self.verdicts.append((seen.actual, verdict := assess(seen, self.policy)))
        return verdict


def _alone(trial: Trial) -> Pair:
    return Pair(cast(Worker, _Nobody()), trial.worker)


def narrow_down(trial: Trial, record: Record, symptom: Symptom) -> None:
    """Records the optimiser pass behind a failure of several nodes, or else a node that fails by itself."""
    whole, record.op_types = Submodel.of(trial.region, trial.stimulus.feeds), [trial.case.op_type]
    settings = _alone(trial), trial.policy, symptom, _UNHURRIED
    if passes := find_cure(whole, _Remembering(*settings)).passes:
        record.optimizers = passes
        return
    made = [value for node in trial.region.nodes for value in node.outputs if value.name]
    with suppress(NoOracle, InvalidInputs):
        values = right_values(Region.carve(trial.region.nodes, made, whole.opsets), whole.feeds)
        feeds = {**whole.feeds, **dict(zip(map(name_of, made), values, strict=True))}
        for node in whole.nodes:
            lone = changed(whole, nodes=(node,), outputs=tuple(filter(None, node.output)), feeds=feeds)
            if Predicate(*settings).symptom_of(lone):
                trial.blame(record, lone.region.nodes[0], feeds)
                return


def diagnose(trial: Trial, symptom: Symptom, reproducers: Path | None) -> Finding:
    pair, suspect = _alone(trial), Suspect(trial.region, trial.stimulus.feeds, symptom)
    trial.worker.restart()
    if symptom.kind != "timeout" and not any(trial.run().symptom for _ in range(_REPEATS)):
        remark = "it passes in a new process: it is flaky, or earlier cases leave state behind in the backend"
        return suspect.finding(remarks=[remark])
    if (
        trial.stimulus.answer
        and not assess(pair.observe(trial.region, trial.stimulus.feeds), trial.policy).symptom
    ):
        return suspect.finding(
            remarks=["not shrunk: only the outputs that come with the case show the fault"]
        )
    return Explainer(pair, trial.policy, _UNHURRIED, reproducers).explain([suspect])[0]
