"""Finds out why a case fails: cheaply for each one, to sort it, and in full for one of each group."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxcheck import thresholds
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import Solo
from onnxcheck.findings import Finding, Symptom
from onnxcheck.graph.region import Region, name_of
from onnxcheck.graph.shared_writes import shared_writes
from onnxcheck.jobs.conformance.case import CaseRun
from onnxcheck.jobs.conformance.records import Record
from onnxcheck.judge.case import case_policy
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.region import judge_region
from onnxcheck.localize.cause import find_cause
from onnxcheck.localize.explain import Explainer
from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Submodel
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.distance import identical
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values

_UNHURRIED = math.inf  # a limit on time would make the report depend on the machine, and cases are small


@dataclass
class _RememberingPredicate(Predicate):
    """A predicate for one submodel, which gives the same few results whichever passes are disabled."""

    judged: list[tuple[Outputs, Judgement]] = field(default_factory=list)

    def judge(self, submodel: Submodel) -> Judgement:
        """Runs the submodel, and asks the oracle only about results that are new."""
        seen = self.backends.observe(submodel.region, submodel.inputs)
        if not isinstance(seen.actual, Outputs):
            return judge_region(seen, self.policy)
        for outputs, judgement in self.judged:
            if identical(outputs.values, seen.actual.values):
                return judgement
        judgement = judge_region(seen, self.policy)
        self.judged.append((seen.actual, judgement))
        return judgement


def narrow_down(run: CaseRun, record: Record, symptom: Symptom) -> None:
    """Records the optimiser pass behind a failure of several nodes, or else a node that fails by itself."""
    whole = Submodel.of(run.region, run.data.feeds)
    question = Solo(run.worker), case_policy(run.worker.precision), symptom, _UNHURRIED
    record.op_types = [run.case.op_type]
    predicate = _RememberingPredicate(*question)
    if symptom.kind == "timeout" or predicate.symptom_of(whole):  # else any pass would seem to be the cause
        record.optimizers = find_cause(whole, predicate).passes
    if record.optimizers:
        return
    made = [value for node in run.region.nodes for value in node.outputs if value.name]
    with suppress(NoOracle, InvalidInputs):
        values = right_values(Region.carve(run.region.nodes, made, whole.opsets), whole.feeds)
        feeds = {**whole.feeds, **dict(zip(map(name_of, made), values, strict=True))}
        for node in whole.nodes:
            lone = replace(whole, nodes=(node,), outputs=tuple(filter(None, node.output)), feeds=feeds)
            if Predicate(*question).symptom_of(lone):
                run.attribute_to(record, lone.region.nodes[0], feeds)
                return


def explain_case(run: CaseRun, symptom: Symptom, reproducers: Path | None) -> Finding:
    """Confirms a failure in a new process, then shrinks it and finds its cause."""
    backend, policy = Solo(run.worker), case_policy(run.worker.precision)
    may_race = any(shared_writes(node, run.data.feeds) for node in run.region.nodes)
    suspect = Suspect(run.region, run.data.feeds, symptom, on_threads=may_race)
    run.worker.restart()
    if symptom.kind != "timeout" and not any(run.run().symptom for _ in range(thresholds.FLAKY_REPEATS)):
        remark = "it passes in a new process: it is flaky, or earlier cases leave state behind in the backend"
        return suspect.finding(remarks=[remark])
    if (
        run.data.answer
        and not may_race
        and not judge_region(backend.observe(run.region, run.data.feeds), policy).symptom
    ):
        return suspect.finding(
            remarks=["not shrunk: only the outputs that come with the case show the fault"]
        )
    return Explainer(backend, policy, _UNHURRIED, reproducers).explain([suspect])[0]
