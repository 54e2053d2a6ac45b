"""One case on one backend: its status, and nothing that it did not prove."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace
from onnx.shape_inference import InferenceError

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import run_region
from onnxcheck.backends.placement import fell_back
from onnxcheck.backends.worker import Failure, Outputs, Worker
from onnxcheck.cases.case import Answer, Case, Stimulus
from onnxcheck.cases.traits import traits_of
from onnxcheck.findings import CaseResult, CaseStatus, Symptom
from onnxcheck.graph.load import load
from onnxcheck.graph.region import Region, is_random
from onnxcheck.graph.save import region_bytes
from onnxcheck.jobs.conformance.records import Record
from onnxcheck.judge.screen import screen
from onnxcheck.judge.values import Judgement, Policy, judge_region
from onnxcheck.numerics.distance import identical, pairs, zero_flips
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, evaluate, right_values


@dataclass(frozen=True)
class Trial:
    case: Case
    worker: Worker

    @cached_property
    def stimulus(self) -> Stimulus:
        return self.case.build()

    @cached_property
    def region(self) -> Region:
        return Region.whole(load(self.stimulus.model).model)

    @property
    def policy(self) -> Policy:
        return Policy(candidate=self.worker.precision, screen=False)

    def run(self) -> Record:
        try:
            feeds = self.stimulus.feeds
        except InferenceError as error:  # another release of onnx may be stricter
            return self._record("mistrusted", f"not run, since onnx rejects its model: {error}".strip())
        [outcome] = run_region([self.worker], self.region, feeds)
        record = self._failed(outcome) if isinstance(outcome, Failure) else self._answered(outcome)
        if len(self.region.nodes) == 1 and (record.symptom or record.result.status == "pass"):
            self.blame(record, self.region.nodes[0], feeds)
        if record.symptom:
            record.size = self.stimulus.model.ByteSize() + sum(map(_bytes, feeds.values()))
        return record

    def blame(self, record: Record, node: ir.Node, feeds: Mapping[str, Value]) -> None:
        record.op_types, record.traits = [node.op_type], traits_of(node, feeds, self.case.opset)

    def _record(self, status: CaseStatus, reason: str = "", symptom: Symptom | None = None) -> Record:
        case = self.case
        result = CaseResult(id=case.id, op_type=case.op_type, status=status, dtype=case.dtype, reason=reason)
        return Record(result=result, symptom=symptom)

    def _failed(self, failure: Failure) -> Record:
        if failure.kind == "unsupported":
            return self._record("unsupported", failure.message)
        if self.worker.is_ort and self.worker.spec.name != "cpu" and not failure.loading:
            placed = self.worker.placement(region_bytes(self.region, self.stimulus.feeds))
            if isinstance(placed, Outputs) and placed.elsewhere and not placed.on_device:
                return self._record(
                    "fallback", f"ran on another provider, where it failed: {failure.message}"
                )
        if failure.kind == "error" and self.stimulus.answer is None:
            try:
                right_values(self.region, self.stimulus.feeds)
            except (NoOracle, InvalidInputs) as error:
                return self._undecided(f"refused, and {error}")
        message = f"cannot be loaded: {failure.message}" if failure.loading else failure.message
        symptom = Symptom(kind=failure.kind, wrong_side="candidate", message=message)
        return self._record("fail" if failure.kind == "error" else failure.kind, message, symptom)

    def _undecided(self, reason: str) -> Record:
        record = self._record("mistrusted", reason)
        if "the spec" in reason:
            record.notes.append(("unspecified", reason.removeprefix("refused, and ")))
        return record

    def _answered(self, outputs: Outputs) -> Record:
        elsewhere = fell_back(self.region, outputs)
        if elsewhere.issuperset(self.region.node_names) and not outputs.on_device:
            return self._record("fallback", "ran on another provider")
        judgement = self._judge(outputs.values)
        notes = [(note.kind, note.message) for note in judgement.notes if note.kind != "vacuous"]
        if outputs.after:
            notes.append(("flaky", "the process died, and a new one got through; an earlier case may be why"))
        # Runtimes fold Constant nodes away, and there is nothing in them to run.
        away = {x.op_type for x in self.region.nodes if x.name in elsewhere} - {"Constant"}
        if symptom := judgement.symptom:
            record = self._record("fail", symptom.message, replace(symptom, wrong_side="candidate"))
        elif away:
            record = self._record("fallback", f"{', '.join(sorted(away))} may have run on another provider")
        elif judgement.status == "unjudged":
            record = self._undecided(judgement.reason)
        elif hollow := self.stimulus.hollow or self._hollowness(judgement):
            record = self._record("mistrusted", hollow)
        else:
            record = self._record("pass")
        record.notes += notes
        return record

    def _judge(self, values: list[Value]) -> Judgement:
        answer = self.stimulus.answer
        if answer and self._passes_screen(answer, values):  # as in `check`, that spares the oracle
            return judge_region(self.region, self.stimulus.feeds, values, values, Policy())
        judgement = judge_region(self.region, self.stimulus.feeds, None, values, self.policy)
        if answer is None or judgement.symptom or (judgement.status == "pass" and not answer.binding):
            return judgement
        if any(map(is_random, self.region.nodes)):
            return Judgement("unjudged", reason="the result is random")
        if judgement.notes and not answer.binding:  # what the spec leaves open, an example does not close
            return judgement
        by_answer = self._compare(answer, values)
        # The answer's tolerance is one for float32.
        return judgement if by_answer.symptom and self.worker.precision != "f32" else by_answer

    def _passes_screen(self, answer: Answer, values: list[Value]) -> bool:
        if answer.binding or any(map(is_random, self.region.nodes)):
            return False
        with np.errstate(all="ignore"):
            return all(
                identical(right, got)
                or (
                    screen(self.region, output, right, got, unit_roundoff(np.float32))
                    and not any(zero_flips(*pair).size for pair in pairs(right, got))  # type: ignore[arg-type]
                )
                for output, right, got in zip(self.region.outputs, answer.values, values, strict=True)
            )

    def _compare(self, answer: Answer, values: list[Value]) -> Judgement:
        policy = Policy(atol=answer.atol, rtol=answer.rtol)
        return judge_region(self.region, self.stimulus.feeds, answer.values, values, policy)

    def _hollowness(self, judgement: Judgement) -> str:
        """Why a pass proves nothing, if it does not. An empty result proves its shape."""
        if not any(note.kind in ("vacuous", "unspecified") for note in judgement.notes):
            return ""
        try:
            rights = evaluate(self.region, self.stimulus.feeds, Arithmetic(self.worker.precision))
        except NoOracle:
            return ""
        filled = [x for x in rights if isinstance(x, Interval) and x.size]
        if not filled or any(x.dtype == object for x in filled):
            return ""
        if all(x.free.all() for x in filled):
            return "the spec leaves every element of the result open"
        for name, trivial in (("zero", 0), ("NaN", np.nan)):
            if all(x.is_float and x.contains(np.full(x.shape, trivial)).all() for x in filled):
                return f"a result that is all {name} is right on these inputs"
        return ""


def _bytes(value: Value) -> int:
    return sum(map(_bytes, value)) if isinstance(value, list) else getattr(value, "nbytes", 0)
