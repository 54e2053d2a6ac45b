"""Runs the model as users deploy it, since cutting it into regions can lose a fault."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Observation, Pair, run_region
from onnxcheck.backends.placement import fell_back
from onnxcheck.backends.program import WHOLE_PATIENCE, WholeModel, fed_name
from onnxcheck.backends.worker import Failure, Job, Outcome, Outputs
from onnxcheck.execute.engine import Engine
from onnxcheck.findings import OutputError, Symptom
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, is_constant, name_of, subgraphs
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.regions import RegionPass, Trace
from onnxcheck.jobs.replay import Change, replay
from onnxcheck.judge.assess import assess
from onnxcheck.judge.screen import distance
from onnxcheck.judge.spread import AMPLITUDES, Divergence, divergences, perturbed
from onnxcheck.localize.incident import Incident
from onnxcheck.localize.trial import BOUNDED_NODES
from onnxcheck.numerics.precision import unit_roundoff


@dataclass
class UntouchedRun:
    loaded: Loaded
    engine: Engine
    regions: RegionPass
    errors: dict[str, float] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    #: Nodes that did not run on the candidate's device; None until the model has run and agreed.
    fallback: set[str] | None = None

    def __post_init__(self) -> None:
        self._pair: Pair = self.regions.pair
        self._ledger = self.regions.ledger
        self._once = [step for step in self.engine.plan.steps if step.role in ("random", "python")]
        policy = self.regions.policy
        self._precision = max(policy.reference, policy.candidate, key=lambda x: unit_roundoff(np.float32, x))

    def check(self, samples: Sequence[Sample]) -> None:
        if obstacle := self._obstacle():
            self._ledger.not_checked.append(f"the untouched model: {obstacle}")
            return
        self._pair.candidate.release()
        with WholeModel(self.loaded, [step.region.nodes[0] for step in self._once]) as whole:
            for number, (sample, trace) in enumerate(zip(samples, self.regions.traces, strict=True)):
                self.regions.settings.tell("untouched model", number, len(samples))
                feeds = sample.feeds
                job = Job(
                    whole.program, feeds | self._recorded(trace), whole, whole=True, patience=WHOLE_PATIENCE
                )
                outcome = self._pair.candidate.run(job)
                if isinstance(outcome, Failure):
                    self._failed(outcome, job, number)
                    break
                self._compare(outcome, feeds, trace, number)
                if self.incidents:
                    break
        self._pair.candidate.release()

    def end_to_end(self) -> list[OutputError]:
        return [
            OutputError(output=name, relative_error=x if x < math.inf else None)
            for name, x in self.errors.items()
        ]

    def _obstacle(self) -> str:
        if any(step.role == "skipped" for step in self.engine.plan.steps):
            return "only some nodes were selected"
        if any(len(results) > 1 for trace in self.regions.traces for results in trace.once.values()):
            return "a random op or Python kernel in a loop cannot be replayed"
        if any(
            x.symptom.kind == "timeout" and x.symptom.wrong_side != "reference"
            for x in self._region_incidents()
        ):
            return "it would hang as its region did"
        return ""

    def _region_incidents(self) -> list[Incident]:
        return [
            *self.regions.incidents.values(),
            *(x for alike in self.regions.coarse.values() for x in alike),
        ]

    def _recorded(self, trace: Trace) -> dict[str, Value]:
        feeds = {}
        for step in self._once:
            for index, value in enumerate(step.region.outputs):
                if step in trace.once:
                    feeds[fed_name(value)] = trace.once[step][0][index]
                elif value.dtype is not None:  # in a branch that was not taken
                    shape = [dim if isinstance(dim, int) else 1 for dim in value.shape or ()]
                    feeds[fed_name(value)] = np.zeros(shape, value.dtype.numpy())
        return feeds

    def _failed(self, failure: Failure, job: Job, sample: int) -> None:
        blamed = {x.symptom.kind for x in self._region_incidents() if x.symptom.wrong_side != "reference"}
        # A wrong value or shape upstream can make a later node reject its inputs.
        if failure.kind == "unsupported" or failure.kind in blamed or (blamed and not failure.loading):
            self._ledger.not_checked.append(
                f"the untouched model, which the candidate cannot run: {failure.message}"
            )
            return
        expected = self._pair.reference.run(job)
        if isinstance(expected, Failure) and expected.kind == failure.kind == "error":
            self._ledger.not_checked.append(
                f"the untouched model, which neither side can run: {failure.message}"
            )
            return
        message = f"cannot be loaded: {failure.message}" if failure.loading else failure.message
        symptom = Symptom(kind=failure.kind, wrong_side="candidate", message=message)
        self._blame(symptom, job.feeds, sample, threshold=math.inf)

    def _compare(self, outcome: Outputs, feeds: Mapping[str, Value], trace: Trace, sample: int) -> None:
        names = [name_of(value) for value in self.loaded.model.graph.outputs]
        for name, right, got in zip(names, trace.outputs, outcome.values, strict=True):
            self.errors[name] = max(self.errors.get(name, 0), distance(right, got))
        apart = divergences(trace.outputs, outcome.values, self._precision)
        if not all(each.explained for each in apart):
            self._check_zero_signs(feeds, trace, sample)
            apart = self._beyond_the_regions(apart, outcome, feeds, trace)
        if unexplained := [
            (name, each) for name, each in zip(names, apart, strict=True) if not each.explained
        ]:
            self._diverged(*unexplained[0], outcome, {**feeds, **self._recorded(trace)}, trace, sample)
        if not self.incidents:
            self.fallback = (self.fallback or set()) | self._placement(outcome)

    def _beyond_the_regions(
        self, apart: list[Divergence], outcome: Outputs, feeds: Mapping[str, Value], trace: Trace
    ) -> list[Divergence]:
        """Discounts what the regions' own differences, and then what rounding, does to the outputs."""
        worker = self._pair.reference
        if (chained := replay(self.engine, self._pair, feeds, trace, self._pair.candidate)) is not None:
            from_chained = divergences(chained, outcome.values, self._precision)
            if self._region_incidents() or all(each.explained for each in from_chained):
                apart, worker = from_chained, self._pair.candidate
            else:
                for each, value in zip(apart, chained, strict=True):
                    each.admit(value, 1)
        elif self._region_incidents():
            return divergences(outcome.values, outcome.values, self._precision)  # nothing to tell them apart
        for seed, amplitude in enumerate(AMPLITUDES):
            if all(each.explained for each in apart):
                break
            noisy = replay(self.engine, self._pair, feeds, trace, worker, self._noise(trace, seed, amplitude))
            for each, value in zip(apart, noisy or (), strict=False):
                each.admit(value, amplitude)
        return apart

    def _noise(self, trace: Trace, seed: int, amplitude: float) -> Change:
        rng = np.random.default_rng(seed)

        def change(step: Step, _: Mapping[str, Value], values: list[Value]) -> list[Value]:
            seen = trace.differences.get(step) or [0.0] * len(values)
            return [
                perturbed(x, least, self._precision, amplitude, rng)
                for x, least in zip(values, seen, strict=True)
            ]

        return change

    def _check_zero_signs(self, feeds: Mapping[str, Value], trace: Trace, sample: int) -> None:
        """The sign of an arithmetic zero is a finding only if it changes an output."""

        def changes_an_output(steps: Sequence[Step]) -> bool:
            def change(step: Step, inputs: Mapping[str, Value], values: list[Value]) -> list[Value]:
                if step not in steps:
                    return values
                [theirs] = run_region([self._pair.candidate], step.region, inputs, keep=True)
                if isinstance(theirs, Failure):
                    return values
                return [
                    np.where((x == 0) & (y == 0), y, x) for x, y in zip(values, theirs.values, strict=True)
                ]

            outputs = replay(self.engine, self._pair, feeds, trace, self._pair.reference, change)
            return not all(
                each.explained
                for each in divergences(trace.outputs, outputs or trace.outputs, self._precision)
            )

        if (steps := list(trace.zero_signs)) and changes_an_output(steps):
            step = next((step for step in steps if len(steps) == 1 or changes_an_output([step])), steps[0])
            self.regions.incidents.setdefault(
                step.region, Incident(step.region, None, trace.zero_signs[step], sample)
            )

    def _diverged(
        self,
        name: str,
        apart: Divergence,
        outcome: Outcome,
        feeds: Mapping[str, Value],
        trace: Trace,
        sample: int,
    ) -> None:
        gap, allowed = float(apart.gaps.max()), float(apart.allowed.max())
        message = (
            f"only the untouched model shows it: off by {gap:.2g}, where rounding explains {allowed:.2g}"
        )
        symptom = Symptom(kind="value", wrong_side="unknown", message=message, output=name)
        if len(self.loaded.model.graph) <= BOUNDED_NODES and not self._once and not self._region_incidents():
            # A few noisy runs can miss a tie, which the oracle's intervals do not.
            region = Region.whole(self.loaded.model)
            seen = Observation(region, self._with_defaults(feeds), Outputs(trace.outputs), outcome)
            result = assess(seen, self.regions.policy)
            if result.status == "pass":
                return
            symptom = result.symptom or symptom
        self._blame(symptom, feeds, sample, threshold=math.sqrt(min(gap, 1) * allowed))

    def _blame(self, symptom: Symptom, feeds: Mapping[str, Value], sample: int, threshold: float) -> None:
        model, once = self.loaded.model, {step.region.nodes[0] for step in self._once}
        nodes = [node for node in model.graph if node not in once]
        outputs = [
            *model.graph.outputs,
            *(x for node in once for x in node.inputs if x and x.graph is model.graph),
        ]
        region = Region.carve(nodes, outputs, model.opset_imports)
        recorded = {name_of(x): feeds[fed_name(x)] for step in self._once for x in step.region.outputs}
        separable = all(node.graph is model.graph for node in once)
        inputs = self._with_defaults(feeds) | recorded if separable else None
        self.incidents.append(Incident(region, inputs, symptom, sample, threshold))

    def _with_defaults(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        inputs = self.loaded.model.graph.inputs
        return {name_of(x): x.const_value.numpy() for x in inputs if x.const_value is not None} | dict(feeds)

    def _placement(self, outcome: Outputs) -> set[str]:
        model = self.loaded.model
        return fell_back(Region.carve(list(model.graph.all_nodes()), [], model.opset_imports), outcome)

    def settle_hosted_nodes(self) -> None:
        """Control flow, and nodes whose values cannot cross a region's edge, are only checked in this run."""
        main, ledger = self.loaded.model.graph, self._ledger
        ran = {
            node.graph
            for step in self.engine.plan.steps
            for node in step.region.nodes
            if ledger.has_run(name_of(node))
        }
        for node in self.engine.plan.hosted():
            inner = [x for graph in subgraphs(node) for x in (graph, *graph.subgraphs())]
            reached = node.graph is main or node.graph in ran or not ran.isdisjoint(inner)
            if any(map(is_constant, node.outputs)) or not reached:
                continue
            if self.fallback is None:
                ledger.mark([name_of(node)], "skipped", "only the untouched model could check it")
            elif node.name in self.fallback:
                ledger.mark([name_of(node)], "fallback")
            else:
                ledger.prove([name_of(node)])
