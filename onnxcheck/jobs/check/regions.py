"""The pass over a model's regions: each runs on both backends, and is judged while its inputs live."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from onnxcheck.backends.base import Value
from onnxcheck.backends.once import operand_arrays, run_once
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Failure, Outputs
from onnxcheck.custom_ops.parallel_check import mismatches
from onnxcheck.custom_ops.registry import DOMAIN
from onnxcheck.errors import InputError
from onnxcheck.findings import Symptom
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, attribute_values, name_of
from onnxcheck.jobs.check.run_on import Result
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.region import Assessment, assess
from onnxcheck.judge.values import Policy
from onnxcheck.localize.non_finite import NonFiniteWatch
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.precision import Precision

_KEPT_BYTES = 512 << 20  # of failing regions' inputs; further suspects are reported without shrinking


class Stop(Exception):
    """The run cannot or should not go on. What was found so far stands."""


class Refused(Exception):
    """Neither backend can run a region, so the model or its inputs are at fault."""


@dataclass
class Trace:
    """What one sample leaves behind for the run of the untouched model."""

    outputs: list[Value] = field(default_factory=list)
    # The results of random ops and Python kernels, for each time that they ran.
    once: dict[Step, list[list[Value]]] = field(default_factory=dict)
    differences: dict[Step, list[float]] = field(default_factory=dict)  # accepted, for each output
    zero_signs: dict[Step, Symptom] = field(default_factory=dict)


class RegionPass:
    def __init__(self, pair: Pair, policy: Policy, ledger: Ledger, settings: Settings) -> None:
        self.pair, self.policy, self.ledger, self.settings = pair, policy, ledger, settings
        self.suspects: dict[Region, Suspect] = {}
        self.coarse: dict[tuple[str, Precision], list[Suspect]] = {}  # explained by a lower precision
        self.traces: list[Trace] = []
        self._non_finite = NonFiniteWatch(pair)
        self._room = _KEPT_BYTES

    def visit(self, step: Step, inputs: dict[str, Value]) -> Result:
        checked = step.role == "checked"
        values = self._check(step, step.region, inputs) if checked else self._run_once(step, inputs)
        for note in self._non_finite.look(step, inputs, values):
            self.ledger.note(note)
        if self.settings.fail_fast and (self.suspects or self.coarse):
            raise Stop("--fail-fast stopped at the first finding")
        return Result(values, values)

    def _check(self, step: Step, region: Region, inputs: Mapping[str, Value]) -> list[Value]:
        """`region` is the step's, or one node of it."""
        trace, intact = self.traces[-1], region is step.region
        result = assess(seen := self.pair.observe(region, inputs, keep=True), self.policy)
        if len(region.nodes) > 1 and result.status in ("unsupported", "unjudged", "refused") and seen.failed:
            return self._check_each_node(step, inputs)
        if result.status == "refused":
            raise Refused(f"the reference cannot run {_describe(region)}: {result.reason}")
        self.ledger.record(region, result)
        if result.judgement and isinstance(seen.expected, Outputs) and isinstance(seen.actual, Outputs):
            errors = result.judgement.differences
            if not self.policy.screen:  # then the judge saw the candidate alone
                errors = list(map(distance, seen.expected.values, seen.actual.values))
            self.ledger.measure("local_error", zip(region.outputs, errors, strict=True))
        if result.symptom:
            self._report(region, inputs, result.symptom, result)
        elif result.judgement and intact:
            trace.differences[step] = result.judgement.differences
            if result.judgement.zero_sign:
                trace.zero_signs[step] = result.judgement.zero_sign
        if result.values is None:
            raise Stop(f"no backend gave a result for {_describe(region)}, so what follows it did not run")
        return as_declared(region, result.values)

    def _check_each_node(self, step: Step, inputs: Mapping[str, Value]) -> list[Value]:
        """So that one op which a backend declines does not take its neighbours along."""
        known = dict(inputs)
        for part in step.region.single_nodes:
            given = {name_of(value): known[name_of(value)] for value in part.inputs}
            known.update(zip(map(name_of, part.outputs), self._check(step, part, given), strict=True))
        return [known[name_of(value)] for value in step.region.outputs]

    def _run_once(self, step: Step, inputs: Mapping[str, Value]) -> list[Value]:
        region = step.region
        if region.nodes[0].op_identifier()[:2] == (DOMAIN, "ParallelCheck"):
            outcome: Outputs | Failure = self._join_by_hand(region, inputs)
        else:
            outcome = run_once(step, inputs, self.pair)
        if isinstance(outcome, Failure):
            if outcome.kind != "crash" and outcome.kind != "timeout":
                who = "the Python kernel" if step.role == "python" else "the reference"
                raise Refused(f"{who} cannot run {_describe(region)}: {outcome.message}")
            self._report(
                region, None, Symptom(kind=outcome.kind, wrong_side="reference", message=outcome.message)
            )
            raise Stop(f"no backend gave a result for {_describe(region)}, so what follows it did not run")
        assert step.role != "checked"
        self.ledger.mark(region.node_names, step.role)
        if step.role != "skipped":
            self.traces[-1].once.setdefault(step, []).append(outcome.values)
        return as_declared(region, outcome.values)

    def _join_by_hand(self, region: Region, inputs: Mapping[str, Value]) -> Outputs | Failure:
        """A ParallelCheck of the user's own: its mismatches are findings."""
        [node], tensors = region.nodes, operand_arrays(region, inputs)
        count = len(node.outputs)
        if len(tensors) != 2 * count:
            return Failure("error", "its inputs must be N expected tensors, then N actual ones")
        try:
            symptoms = mismatches(tensors[:count], tensors[count:], attribute_values(node))
        except InputError as error:
            return Failure("error", str(error))
        for symptom in symptoms[:1]:
            self._report(region, None, replace(symptom, output=name_of(node.outputs[int(symptom.output)])))
        self.ledger.prove(region.node_names)
        return Outputs(
            [np.array(x) for value, x in zip(node.outputs, tensors, strict=False) if value in region.outputs]
        )

    def _report(
        self,
        region: Region,
        inputs: Mapping[str, Value] | None,
        symptom: Symptom,
        result: Assessment | None = None,
    ) -> None:
        sample = len(self.traces) - 1
        if result and result.judgement and (precision := result.judgement.lower_precision):
            alike = self.coarse.setdefault((symptom.wrong_side, precision), [])
            if not any(suspect.region is region for suspect in alike):
                alike.append(Suspect(region, None if alike else self._keep(inputs), symptom, sample))
        elif region not in self.suspects:
            self.suspects[region] = Suspect(region, self._keep(inputs), symptom, sample)

    def _keep(self, inputs: Mapping[str, Value] | None) -> Mapping[str, Value] | None:
        size = sum(getattr(array, "nbytes", 0) for array in (inputs or {}).values())
        if size > self._room:
            return None
        self._room -= size
        return copy.deepcopy(inputs)


def as_declared(region: Region, values: Sequence[Value]) -> list[Value]:
    """A wrong type is a finding of its own. The regions that follow still need the right one."""
    return [
        data.astype(value.dtype.numpy(), copy=False) if isinstance(data, np.ndarray) and value.dtype else data
        for value, data in zip(region.outputs, values, strict=True)
    ]


def _describe(region: Region) -> str:
    return f"the {region.nodes[-1].op_type} node {region.nodes[-1].name!r}"
