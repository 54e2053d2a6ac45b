"""Runs each step of a plan when the host reaches it, and has it judged while its inputs live."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.backends.once import operand_arrays, run_once
from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.pair import Observation, Pair, run_region
from onnxcheck.custom_ops.parallel_check import mismatches
from onnxcheck.custom_ops.registry import DOMAIN
from onnxcheck.errors import InputError
from onnxcheck.findings import Note
from onnxcheck.graph.batch import Batch
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, as_declared, attribute_values, name_of
from onnxcheck.jobs.check.host import Host
from onnxcheck.jobs.check.judging import Foreseen, Prejudged
from onnxcheck.jobs.check.lookahead import Lookahead
from onnxcheck.jobs.check.map_nodes import MapSteps, is_map_node
from onnxcheck.jobs.check.sample_run import SampleRun
from onnxcheck.jobs.check.suspects import Suspects
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge import symptoms
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.races import RaceSearch
from onnxcheck.judge.region import judge_region, values_to_pass_on
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.distance import identical

#: Is told of each step that has run: its inputs, and the values that later steps get.
OnStep = Callable[[Step, Mapping[str, Value], list[Value]], None]


class Stop(Exception):
    """The run cannot or should not go on. What was found so far stands."""


class Refused(Exception):
    """Neither backend can run a region, so the model or its inputs are at fault."""


@dataclass(frozen=True)
class RegionChecker:
    """Checks regions. Statuses go to the ledger, failures to the suspects, and the rest to the sample's run."""

    pair: Pair
    policy: Policy
    ledger: Ledger
    suspects: Suspects
    races: RaceSearch

    def check(self, run: SampleRun, host: Host, on_step: OnStep | None = None, *, keep: bool) -> list[Value]:
        """Takes a sample through all steps, and returns the model's outputs. `keep` is for further samples.

        Raises `Stop`, `Refused` or `HostError`.
        """
        ahead: Lookahead | None = None

        def preview(tensors: Mapping[str, Value]) -> None:
            nonlocal ahead
            ahead = Lookahead(self.pair, self.policy, host.plan, tensors, keep=keep)

        def visit(step: Step, inputs: dict[str, Value]) -> list[Value]:
            if step.role != "checked":
                values = self._run_once(run, step, inputs)
            elif ahead:
                values = self._check(run, step, step.region, inputs, ahead.take(step, inputs))
            else:
                values = self._check(run, step, step.region, inputs)
                self._check_maps(run, zip(step.region.outputs, values, strict=True), step.region.opsets)
            if on_step:
                on_step(step, inputs, values)
            return values

        self._check_feeds(run, host.plan.model)
        outputs = host.run(run.sample.feeds, visit, self.pair.interrupt, preview)
        if ahead and ahead.failed:
            self._note_failed_batches(run, ahead.failed)
        return outputs

    def _note_failed_batches(self, run: SampleRun, batches: Iterable[tuple[Batch, Failure]]) -> None:
        """Mentions those whose regions have all run alone without a fault."""
        sound = {step.region for step, differences in run.differences.items() if differences}
        for batch, failure in batches:
            if failure.kind != "unsupported" and sound.issuperset(batch.regions):
                message = f"the candidate runs these nodes apart, but failed on them side by side: {failure.message}"
                names = (name for region in batch.regions for name in region.node_names)
                self.ledger.note(Note(kind="flaky", message=message), names)

    def _check_feeds(self, run: SampleRun, model: ir.Model) -> None:
        """Checks the map nodes that read the model's own inputs."""
        inputs = [value for value in model.graph.inputs if any(map(is_map_node, value.consumers()))]
        feeds = run.sample.feeds if inputs else {}
        self._check_maps(
            run, [(x, feeds[name_of(x)]) for x in inputs if x.name in feeds], model.opset_imports
        )

    @cached_property
    def _map_steps(self) -> MapSteps:
        return MapSteps()

    def _check_maps(
        self, run: SampleRun, known: Iterable[tuple[ir.Value, Value]], opsets: Mapping[str, int]
    ) -> None:
        for value, data in known:
            for step in self._map_steps.reading(value, opsets):
                self._check(run, step, step.region, {name_of(value): data})

    def _check(
        self,
        run: SampleRun,
        step: Step,
        region: Region,
        inputs: Mapping[str, Value],
        known: Prejudged | None = None,
    ) -> list[Value]:
        """Checks the step's region, or one node of it."""
        seen = known.foreseen.seen if known else self.pair.observe(region, inputs, keep=True)
        judgement = known.judgement() if known else judge_region(seen, self.policy)
        if known and judgement.status != "pass" and not seen.failed:
            seen, judgement = self._confirmed(known.foreseen, judgement)
        if (
            len(region.nodes) > 1
            and seen.failed
            and judgement.status in ("unsupported", "unjudged", "refused")
        ):
            return self._check_each_node(run, step, inputs)
        if judgement.status == "refused":
            raise Refused(f"the reference cannot run {_describe(region)}: {judgement.reason}")

        race = None if judgement.symptom else self._race_in(seen)
        self.ledger.record(region.node_names, race or judgement)
        if not seen.failed:
            self.ledger.measure("local_error", zip(region.outputs, judgement.differences, strict=True))
        if judgement.symptom:
            self.suspects.add_region(region, inputs, judgement.symptom, run.number, judgement.lower_precision)
        elif race and race.symptom:
            self.suspects.add_race(region, inputs, race.symptom, run.number)
        elif region is step.region:
            run.differences[step] = judgement.differences
            if judgement.zero_sign:
                run.zero_signs[step] = judgement.zero_sign

        values = values_to_pass_on(seen, judgement)
        if values is None:
            raise _no_result(region)
        return as_declared(region, values)

    def _confirmed(self, foreseen: Foreseen, judgement: Judgement) -> tuple[Observation, Judgement]:
        """Runs a region alone that did not pass in a batch, which is a model that the user does not have.

        If it passes now, the batch's result stands only where it is a fault that comes and goes.
        """
        seen = foreseen.seen
        alone = self.pair.observe(seen.region, seen.inputs, keep=True)
        is_same = _are_equal(alone.actual, seen.actual)
        if is_same and _are_equal(alone.expected, seen.expected):
            return seen, judgement
        second = judge_region(alone, self.policy)
        if is_same or second.status != "pass" or not judgement.symptom:
            return alone, second
        for _ in range(thresholds.BATCH_REPEATS):
            [again] = run_region([self.pair.candidate], seen.region, seen.inputs)
            if not (_are_equal(again, alone.actual) and _are_equal(foreseen.again(), seen.actual)):
                return seen, judgement
        foreseen.give_up()  # on this backend, a batch does not stand for its regions
        return alone, second

    def _race_in(self, seen: Observation) -> Judgement | None:
        """Returns the failure that a region shows when it is repeated with several threads, if there is one."""
        if isinstance(seen.actual, Failure):
            return None
        return self.races.judge(
            seen.region, seen.inputs, lambda: seen, partial(judge_region, policy=self.policy)
        )

    def _check_each_node(self, run: SampleRun, step: Step, inputs: Mapping[str, Value]) -> list[Value]:
        """Checks a region node by node, so that an op which a backend declines does not take others along."""
        known = dict(inputs)
        for single in step.region.single_nodes:
            given = {name_of(value): known[name_of(value)] for value in single.inputs}
            values = self._check(run, step, single, given)
            known.update(zip(map(name_of, single.outputs), values, strict=True))
        return [known[name_of(value)] for value in step.region.outputs]

    def _run_once(self, run: SampleRun, step: Step, inputs: Mapping[str, Value]) -> list[Value]:
        region = step.region
        if region.nodes[0].op_identifier()[:2] == (DOMAIN, "ParallelCheck"):
            outcome = self._run_users_check(run, region, inputs)
        else:
            outcome = run_once(step, inputs, self.pair)
        if isinstance(outcome, Failure) and outcome.kind in ("crash", "timeout"):
            self.suspects.add(Suspect(region, None, symptoms.of_failure(outcome, "reference"), run.number))
            raise _no_result(region)
        if isinstance(outcome, Failure):
            who = "the Python kernel" if step.role == "python" else "the reference"
            raise Refused(f"{who} cannot run {_describe(region)}: {outcome.message}")
        assert step.role != "checked"
        self.ledger.mark(region.node_names, step.role)
        if step.role != "skipped":
            run.once.setdefault(step, []).append(outcome.values)
        return as_declared(region, outcome.values)

    def _run_users_check(self, run: SampleRun, region: Region, inputs: Mapping[str, Value]) -> Outcome:
        """Runs a ParallelCheck that the user placed. Its first mismatch is a finding."""
        [node], tensors = region.nodes, operand_arrays(region, inputs)
        count = len(node.outputs)
        if len(tensors) != 2 * count:
            return Failure("error", "its inputs must be N expected tensors, then N actual ones")
        try:
            found = mismatches(tensors[:count], tensors[count:], attribute_values(node))
        except InputError as error:
            return Failure("error", str(error))
        if found:
            symptom = replace(found[0], output=name_of(node.outputs[int(found[0].output)]))
            self.suspects.add(Suspect(region, None, symptom, run.number))
        self.ledger.record(region.node_names, Judgement())
        passed_on = zip(node.outputs, tensors, strict=False)
        return Outputs([np.array(data) for value, data in passed_on if value in region.outputs])


def _are_equal(one: Outcome | None, other: Outcome) -> bool:
    return isinstance(one, Outputs) and isinstance(other, Outputs) and identical(one.values, other.values)


def _no_result(region: Region) -> Stop:
    return Stop(f"no backend gave a result for {_describe(region)}, so what follows it did not run")


def _describe(region: Region) -> str:
    return f"the {region.nodes[-1].op_type} node {region.nodes[-1].name!r}"
