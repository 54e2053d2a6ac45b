"""Runs the model as users deploy it, since cutting it into regions can lose a fault."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Observation, Pair, run_region
from onnxcheck.backends.placement import fell_back
from onnxcheck.backends.program import WholeModel, fed_name
from onnxcheck.backends.worker import WHOLE_PATIENCE, Failure, Job, Outcome, Outputs, Worker
from onnxcheck.findings import Note, OutputError, Symptom
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, is_constant, name_of, subgraphs
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.check.host import Host
from onnxcheck.jobs.check.regions import RegionPass, Trace
from onnxcheck.jobs.check.replay import Change, replay
from onnxcheck.judge.region import assess
from onnxcheck.judge.screen import rounds
from onnxcheck.judge.threads import moves_as_much, on_one_thread
from onnxcheck.judge.whole_model import RUNS, Divergence, Noise, divergences
from onnxcheck.localize.predicate import BOUNDED_NODES
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.distance import distance, is_exact
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.rewriter.divide import undivided

_CHAOTIC = 0.3  # an output that may differ by this much has proved little
# Faults that were found may act differently in the whole model. As noise of this amplitude, twice as much.
_KNOWN_FAULTS = 5


@dataclass
class UntouchedRun:
    loaded: Loaded
    host: Host
    regions: RegionPass
    errors: dict[str, float] = field(default_factory=dict)
    suspects: list[Suspect] = field(default_factory=list)
    #: Nodes that did not run on the candidate's device; None until the model has run and agreed.
    fallback: set[str] | None = None

    def __post_init__(self) -> None:
        self._pair: Pair = self.regions.pair
        self._ledger = self.regions.ledger
        self._once = [step for step in self.host.plan.steps if step.role in ("random", "python")]
        self._exact: set[str] = set()  # the outputs whose error is a share of unequal elements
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
                    whole.program,
                    feeds | self._recorded(trace),
                    whole,
                    whole=True,
                    patience=WHOLE_PATIENCE,
                    outputs=len(trace.outputs),
                )
                outcome = self._pair.candidate.run(job)
                if isinstance(outcome, Failure):
                    self._failed(outcome, job, number)
                    break
                self._compare(outcome, job, feeds, trace, number)
                if self.suspects:
                    break
        self._pair.candidate.release()

    def end_to_end(self) -> list[OutputError]:
        return [
            OutputError(output=name, relative_error=None, unequal_share=x)
            if name in self._exact and x < math.inf
            else OutputError(output=name, relative_error=x if x < math.inf else None)
            for name, x in self.errors.items()
        ]

    def _obstacle(self) -> str:
        if any(step.role == "skipped" for step in self.host.plan.steps):
            return "only some nodes were selected"
        if any(len(results) > 1 for trace in self.regions.traces for results in trace.once.values()):
            return "a random op or Python kernel in a loop cannot be replayed"
        if any(
            x.symptom.kind == "timeout" and x.symptom.wrong_side != "reference"
            for x in self._region_suspects()
        ):
            return "it would hang as its region did"
        return ""

    def _region_suspects(self) -> list[Suspect]:
        return [
            *self.regions.suspects.values(),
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
        blamed = {x.symptom.kind for x in self._region_suspects() if x.symptom.wrong_side != "reference"}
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

    def _compare(
        self, outcome: Outputs, job: Job, feeds: Mapping[str, Value], trace: Trace, sample: int
    ) -> None:
        names = [name_of(value) for value in self.loaded.model.graph.outputs]
        for name, right, got in zip(names, trace.outputs, outcome.values, strict=True):
            self.errors[name] = max(self.errors.get(name, 0), distance(right, got))
            if is_exact(right):
                self._exact.add(name)
        apart = self._beyond_the_regions(outcome, feeds, trace, sample)
        if not _explained(apart) and (alone := on_one_thread(self._pair.candidate, job, outcome)):
            before, apart = apart, self._beyond_the_regions(alone, feeds, trace, sample)
            if _explained(apart):
                name = names[[each.explained for each in before].index(False)]
                self._blame_threads(name, job, distance(alone.values, outcome.values), sample)
        for name, each in zip(names, apart, strict=True):
            if not each.explained:
                self._diverged(name, each, outcome, {**feeds, **self._recorded(trace)}, trace, sample)
                return
            if _is_chaotic(each):
                message = (
                    f"rounding alone moves {name!r} so far that it could hide a fault which no region shows"
                )
                self._ledger.note(Note(kind="sensitive", message=message))
        self.fallback = (self.fallback or set()) | self._placement(outcome)

    def _blame_threads(self, name: str, job: Job, effect: float, sample: int) -> None:
        message = f"{name!r} depends on the number of threads"
        if moves_as_much(self._pair.reference, job, effect):
            self._ledger.note(Note(kind="sensitive", message=f"{message}, on the reference too"))
            return
        message = f"only the untouched model shows it: {message}, and is right with one"
        symptom = Symptom(kind="value", wrong_side="candidate", message=message, output=name)
        self.suspects.append(Suspect(Region.whole(self.loaded.model), None, symptom, sample))

    def _beyond_the_regions(
        self, outcome: Outputs, feeds: Mapping[str, Value], trace: Trace, sample: int
    ) -> list[Divergence]:
        """Discounts what rounding, and the regions' own differences, do to the outputs. Cheap steps come first."""

        def add_noise(apart: list[Divergence], worker: Worker, runs: Sequence[tuple[int, int]]) -> None:
            for seed, amplitude in runs:
                if not _explained(apart):
                    change = _noisy(Noise(self._precision, seed, amplitude), trace)
                    noisy = replay(self.host, self._pair, feeds, trace, worker, change)
                    for each, value in zip(apart, noisy or (), strict=False):
                        each.admit(value, amplitude)

        accepted = (x for differences in trace.differences.values() for x in differences)
        apart = divergences(trace.outputs, outcome.values, self._precision, accepted)
        if not self._region_suspects():
            add_noise(apart, self._pair.reference, RUNS[:1])  # the reference still has its sessions
        if _explained(apart) and not any(map(_is_chaotic, apart)):
            return apart
        self._check_zero_signs(feeds, trace, sample)

        chained = replay(self.host, self._pair, feeds, trace, self._pair.candidate)
        # Without that run, nothing tells a fault of the whole from the effect of those that were found.
        from_chained = divergences(chained or outcome.values, outcome.values, self._precision)
        if self._region_suspects():
            for each, value in zip(from_chained, trace.outputs, strict=True):
                each.admit(value, _KNOWN_FAULTS)
            add_noise(from_chained, self._pair.candidate, RUNS)
            return from_chained
        if chained and _explained(from_chained):
            return from_chained
        for each, value in zip(apart, chained or (), strict=False):
            each.admit(value, 1)
        add_noise(apart, self._pair.reference, RUNS[1:])
        return apart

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

            outputs = replay(self.host, self._pair, feeds, trace, self._pair.reference, change)
            return not _explained(divergences(trace.outputs, outputs or trace.outputs, self._precision))

        if (steps := list(trace.zero_signs)) and changes_an_output(steps):
            step = next((step for step in steps if len(steps) == 1 or changes_an_output([step])), steps[0])
            self.regions.suspects.setdefault(
                step.region, Suspect(step.region, None, trace.zero_signs[step], sample)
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
        if gap == math.inf:
            extent = "it differs in shape, type, NaN or infinity"
        elif name in self._exact:
            extent = f"{100 * gap:.3g}% of the elements differ, where rounding explains {100 * allowed:.3g}%"
        else:
            extent = f"off by {gap:.2g}, where rounding explains {allowed:.2g}"
        message = f"only the untouched model shows it: {extent}"
        symptom = Symptom(kind="value", wrong_side="unknown", message=message, output=name)
        if len(self.loaded.model.graph) <= BOUNDED_NODES and not self._once and not self._region_suspects():
            # A few noisy runs can miss a tie, which the oracle's intervals do not.
            region = Region.whole(self.loaded.model)
            seen = Observation(region, self._with_defaults(feeds), Outputs(trace.outputs), outcome)
            result = assess(seen, self.regions.policy)
            if result.status == "pass":
                for note in result.judgement.notes if result.judgement else ():
                    self._ledger.note(note)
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
        self.suspects.append(Suspect(region, inputs, symptom, sample, threshold))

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
            for step in self.host.plan.steps
            for node in step.region.nodes
            if ledger.has_run(name_of(node))
        }
        opaque = undivided(self.loaded.model)
        for node in self.host.plan.hosted():
            inner = [x for graph in subgraphs(node) for x in (graph, *graph.subgraphs())]
            if node.graph in opaque:
                ledger.mark([name_of(node)], "skipped", "it is checked only through its SequenceMap's result")
            reached = node.graph is main or node.graph in ran or not ran.isdisjoint(inner)
            if any(map(is_constant, node.outputs)) or not reached:
                continue
            if self.fallback is None:
                ledger.mark([name_of(node)], "skipped", "only the untouched model could check it")
            elif node.name in self.fallback:
                ledger.mark([name_of(node)], "fallback")
            else:
                ledger.prove([name_of(node)])


def _explained(apart: Sequence[Divergence]) -> bool:
    return all(each.explained for each in apart)


def _is_chaotic(each: Divergence) -> bool:
    return bool(each.gaps[0] and each.allowed[0] > _CHAOTIC)


def _noisy(noise: Noise, trace: Trace) -> Change:
    def change(step: Step, _: Mapping[str, Value], values: list[Value]) -> list[Value]:
        seen = trace.differences.get(step) or [0.0] * len(values)
        return [
            noise.add(x, least, rounded=rounds(step.region, output))
            for output, x, least in zip(step.region.outputs, values, seen, strict=True)
        ]

    return change
