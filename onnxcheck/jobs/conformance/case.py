"""Runs one conformance case on a backend, and turns its judgement into the record that a sweep keeps."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir
from onnx.shape_inference import InferenceError

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.pair import Observation, run_region
from onnxcheck.backends.worker import Worker
from onnxcheck.cases.case import Case, CaseData
from onnxcheck.cases.traits import traits_of
from onnxcheck.findings import CaseResult, CaseStatus
from onnxcheck.graph.load import load
from onnxcheck.graph.region import Region
from onnxcheck.graph.save import region_bytes
from onnxcheck.jobs.conformance.records import Record
from onnxcheck.judge.case import judge_case, judge_failed_case
from onnxcheck.judge.judgement import Doubt, Judgement
from onnxcheck.judge.races import RaceSearch


@dataclass(frozen=True)
class CaseRun:
    """One case and the backend that it is to run on."""

    case: Case
    worker: Worker

    @cached_property
    def data(self) -> CaseData:
        """The case's model and inputs."""
        return self.case.build()

    @cached_property
    def region(self) -> Region:
        """The case's model as one region."""
        return Region.whole(load(self.data.model).model)

    def run(self) -> Record:
        """Runs the case, and returns its record."""
        try:
            feeds = self.data.feeds
        except InferenceError as error:  # another release of onnx may be stricter
            reason = f"not run, since onnx rejects its model: {error}".strip()
            return self._record(Judgement.unjudged(Doubt.INVALID_INPUTS, reason))
        [outcome] = run_region([self.worker], self.region, feeds)
        if isinstance(outcome, Failure):
            record = self._record(
                judge_failed_case(self.region, self.data, outcome, self._placement(outcome))
            )
        else:
            record = self._record(self._judge(outcome))
        if len(self.region.nodes) == 1 and (record.symptom or record.result.status == "pass"):
            self.attribute_to(record, self.region.nodes[0], feeds)
        if record.symptom:
            record.size = self.data.model.ByteSize() + sum(map(_bytes, feeds.values()))
        return record

    def attribute_to(self, record: Record, node: ir.Node, feeds: Mapping[str, Value]) -> None:
        """Gives a record the op and the traits of one node, by which failures are grouped."""
        record.op_types, record.traits = [node.op_type], traits_of(node, feeds, self.case.opset)

    def _judge(self, outputs: Outputs) -> Judgement:
        """Judges the results, and if they pass, those of any repeats with several threads."""
        region, data = self.region, self.data

        def judge(seen: Observation) -> Judgement:
            if isinstance(seen.actual, Failure):
                return judge_failed_case(region, data, seen.actual, None)
            return judge_case(region, data, seen.actual, self.worker.precision)

        seen = Observation(region, data.feeds, Failure("unsupported", "there is no reference"), outputs)
        judgement = judge(seen)
        if judgement.status != "pass":
            return judgement
        return RaceSearch(self.worker).judge(region, data.feeds, lambda: seen, judge) or judgement

    def _placement(self, failure: Failure) -> Outputs | None:
        """Asks where a case that failed while running had been placed, if its backend can fall back."""
        name = self.worker.spec.name
        can_fall_back = name == "web" or (self.worker.is_ort and name != "cpu")
        if not can_fall_back or failure.loading or failure.kind == "unsupported":
            return None
        placement = self.worker.placement(region_bytes(self.region, self.data.feeds), self.data.feeds)
        return placement if isinstance(placement, Outputs) else None

    def _record(self, judgement: Judgement) -> Record:
        case, symptom = self.case, judgement.symptom
        reason = symptom.message if symptom else judgement.reason or judgement.vacuous
        result = CaseResult(
            id=case.id, op_type=case.op_type, status=_status(judgement), dtype=case.dtype, reason=reason
        )
        return Record(result=result, symptom=symptom, notes=[(x.kind, x.message) for x in judgement.notes])


def _status(judgement: Judgement) -> CaseStatus:
    if judgement.symptom:
        kind = judgement.symptom.kind
        return kind if kind == "crash" or kind == "timeout" else "fail"
    if judgement.status == "unsupported" or judgement.status == "fallback":
        return judgement.status
    return "pass" if judgement.status == "pass" and not judgement.vacuous else "mistrusted"


def _bytes(value: Value) -> int:
    return sum(map(_bytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
