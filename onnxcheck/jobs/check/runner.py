"""Takes one `check` through its stages, from a plan to the report.

A model with state first runs its loop, whose steps are then the samples (`jobs/steps`).

1. Every sample goes through the regions (`regions`).
2. If asked for, the errors that add up along the graph are measured (`accumulation`).
3. Every sample goes through the uncut model (`whole_model`). That needs the regions' results, to know what
   they explain. If an output has moved visibly, inaccurate regions are tried as the cause (`inaccuracy`).
4. Range coders are checked (`range_coders`), but not downstream of a suspect from stage 1 or 3.
5. If asked for, a search finds further samples, which go through stages 1 and 3 (`searched`).
6. The suspects are shrunk and explained (`suspects`).
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outcome
from onnxcheck.backends.pair import Pair
from onnxcheck.errors import InputError, Interrupted
from onnxcheck.findings import Finding, Note, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.plan import Plan, Step
from onnxcheck.graph.weights import weight_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.check.accumulation import accumulated_errors
from onnxcheck.jobs.check.host import HostError
from onnxcheck.jobs.check.hosted_nodes import record_hosted_nodes
from onnxcheck.jobs.check.hosting import open_host
from onnxcheck.jobs.check.range_coders import check_range_coders
from onnxcheck.jobs.check.regions import Refused, RegionChecker, Stop
from onnxcheck.jobs.check.replay import Replayer
from onnxcheck.jobs.check.sample_run import SampleRun
from onnxcheck.jobs.check.searched import CheckSearch
from onnxcheck.jobs.check.suspects import Suspects
from onnxcheck.jobs.check.whole_model import WholeModelResult, WholeModelStage, start_ahead
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.results import advice, model_report, notes_on_backends
from onnxcheck.jobs.scoreboard import Scoreboard
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.plan import StepPlan
from onnxcheck.jobs.steps.sides import stepping
from onnxcheck.jobs.witnesses import add_witnesses
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.races import RaceSearch
from onnxcheck.judge.verdict import INTERRUPTED, Gap
from onnxcheck.localize.non_finite import NonFiniteWatch
from onnxcheck.search.space import InputSpace


class CheckRunner:
    """One `check` of one model. After `run`, `runs` has what each sample gave."""

    def __init__(
        self, loaded: Loaded, plan: Plan, pair: Pair, settings: Settings, steps: StepPlan | None = None
    ) -> None:
        self._board = Scoreboard(loaded.model.graph.outputs, None, steps, settings)
        self._loaded, self._plan, self._pair, self._settings = loaded, plan, pair, settings
        self._host = open_host(loaded, plan, pair, settings)
        self._policy = Policy.of(pair, settings.atol, settings.rtol)
        self._ledger = Ledger(loaded, asks_for_all=plan.asks_for_all)
        self._suspects = Suspects()
        self._races = RaceSearch(pair.candidate)
        self._checker = RegionChecker(pair, self._policy, self._ledger, self._suspects, self._races)
        self._non_finite = NonFiniteWatch(pair.reference)
        self._whole = WholeModelResult()
        self.runs: list[SampleRun] = []

    def run(self, samples: Sequence[Sample], space: InputSpace, started: float) -> Report:
        """Returns the report. Ctrl-C raises `Interrupted`, with a report of what was known by then."""
        if self._board.steps is None:
            return self._run(samples, space, started)
        sides = self._pair.reference, self._pair.candidate
        size = sum(weight_of(step.region) for step in self._plan.steps)  # a shared weight is in each session
        with self._board.steps as steps:
            with stepping(self._loaded, sides[0]) as reference, stepping(self._loaded, sides[1]) as candidate:
                steps.run(reference, candidate, self._pair)
            for worker in sides:
                worker.hold(size)
            return self._run(steps.samples, space, started)

    def _run(self, samples: Sequence[Sample], space: InputSpace, started: float) -> Report:
        self._note_backends()
        first = (
            None
            if self._board.steps
            else start_ahead(self._loaded, self._plan, self._pair.candidate, samples[0])
        )
        coverage = Coverage([self._loaded], space)
        search = CheckSearch(self._loaded, self._host, self._checker, samples, coverage, self._settings)
        try:
            if self._check_regions(samples):
                self._ledger.has_run_samples = True
                self._accumulate()
                self._check_whole_model(first)
                self._check_range_coders()
                search.go_on()
            record_hosted_nodes(self._plan, self._ledger, self._whole.fallback)
            findings = [*self._explain(), *self._board.judge(self._ledger)]
        except KeyboardInterrupt:
            self._ledger.leave_out(INTERRUPTED)
            finished = sum(run.outputs is not None for run in self.runs)
            raise Interrupted(
                self._report(self._suspects.findings(None), samples, finished, started)
            ) from None
        report = self._report(findings, samples, len(self.runs), started)
        search.complete(report)
        add_witnesses(report, search.samples, self._settings)
        return report

    def _check_regions(self, samples: Sequence[Sample]) -> bool:
        """Returns whether every sample got to the end. Only a finding can excuse one that does not."""
        total, done = len(samples) * len(self._plan.steps), 0

        def look_at(step: Step, inputs: Mapping[str, Value], values: list[Value]) -> None:
            nonlocal done
            self._settings.tell("regions", done, max(total, done + 1))  # a loop runs its steps again
            done += 1
            self._non_finite.look_at_region(step.region, inputs, values)
            if self._settings.fail_fast and self._suspects:
                raise Stop("--fail-fast stopped at the first finding")

        for number, sample in enumerate(samples):
            run = SampleRun(number, sample, self._board.steps.store if self._board.steps else None)
            self.runs.append(run)
            try:
                has_more = len(samples) > 1 or self._settings.search
                run.outputs = outputs = self._checker.check(run, self._host, look_at, keep=has_more)
            except (Stop, Refused, HostError) as error:
                if not self._suspects:
                    raise InputError(f"{self._loaded.label}: {error}{advice(sample, str(error))}") from error
                self._ledger.leave_out(Gap(f"the rest of the model: {error}"))
                return False
            self._non_finite.look_at_model(sample.feeds, outputs)
        return True

    def _accumulate(self) -> None:
        would_hang = any(suspect.symptom.kind == "timeout" for suspect in self._suspects.all())
        if would_hang or not self._settings.accumulated_errors:
            return
        for run in self.runs:
            self._settings.tell("accumulated errors", run.number, len(self.runs))
            self._ledger.measure(
                "accumulated_error", accumulated_errors(Replayer(self._host, self._pair, run))
            )

    def _check_whole_model(self, first: Callable[[], Outcome] | None) -> None:
        known = self._suspects.all()
        stage = WholeModelStage(
            self._loaded,
            self._host,
            self._pair,
            self._policy,
            self._settings,
            known,
            self._races.order_matters,
            self._board.add_sample,
            first,
        )
        self._whole = stage.run(self.runs)
        for suspect in self._whole.suspects:
            self._suspects.add(suspect)
        for note in self._whole.notes:
            self._ledger.note(note)
        if self._whole.gap:
            self._ledger.leave_out(self._whole.gap)
            self._note_zero_signs()

    def _note_zero_signs(self) -> None:
        """Mentions zeros of the other sign, when no whole-model run has shown whether they matter."""
        for step in (step for run in self.runs for step in run.zero_signs):
            message = (
                "arithmetic gives a zero of the other sign; a check of the whole model shows if it matters"
            )
            self._ledger.note(Note(kind="zero-sign", message=message), step.region.node_names)

    def _check_range_coders(self) -> None:
        for coder, outcome in check_range_coders(self._plan, self._pair, self.runs, self._suspects.all()):
            if isinstance(outcome, Gap):
                self._ledger.leave_out(outcome)
            elif isinstance(outcome, Note):
                self._ledger.note(outcome, coder.node_names)
            else:
                self._suspects.add(outcome)

    def _explain(self) -> list[Finding]:
        if not self._suspects:
            return []
        from onnxcheck.localize.explain import Explainer

        settings = self._settings
        settings.tell("explaining")
        explainer = Explainer(
            self._pair,
            self._policy,
            settings.shrink_budget,
            None if settings.reproducers is None else Path(settings.reproducers),
            settings.anonymize,
            on_cleared=lambda region, judgement: self._ledger.record(region.node_names, judgement),
        )
        return self._suspects.findings(explainer)

    def _note_backends(self) -> None:
        reference, candidate = self._pair.reference, self._pair.candidate
        if reference.spec == candidate.spec:
            message = "both sides are the same backend, so they share every fault; try --reference oracle"
            self._ledger.note(Note(kind="backend", message=message))
        for note in notes_on_backends(self._pair, self._loaded):
            self._ledger.note(note)

    def _report(self, findings: list[Finding], samples: Sequence[Sample], ran: int, started: float) -> Report:
        for note in self._non_finite.notes():
            self._ledger.note(note)
        report = model_report(self._ledger, findings, self._pair, samples, ran, started)
        report.model = self._loaded.label
        report.end_to_end = self._whole.end_to_end.results()
        self._board.complete(report)
        return report
