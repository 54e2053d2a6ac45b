"""Runs the model uncut on the candidate and has that run judged, since cutting it can lose a fault."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.placement import fell_back
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.findings import Note, Symptom
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.plan import Plan
from onnxcheck.graph.region import Region, all_nodes
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.check.host import Host
from onnxcheck.jobs.check.inaccuracy import InaccuracySearch
from onnxcheck.jobs.check.map_nodes import is_map_node
from onnxcheck.jobs.check.replay import Replayer
from onnxcheck.jobs.check.sample_run import SampleRun
from onnxcheck.jobs.check.zero_signs import zero_sign_suspect
from onnxcheck.jobs.results import EndToEnd
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.uncut_model import UncutModel
from onnxcheck.jobs.whole_failure import Culprit, FailedRun
from onnxcheck.judge import symptoms
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.verdict import Gap
from onnxcheck.judge.visibility import differ_visibly
from onnxcheck.judge.whole_model import (
    Parts,
    Values,
    WholeRun,
    are_within_rounding,
    gap_left_by,
    judge_failed_whole_model,
    judge_whole_model,
)
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.distance import distance, is_exact


@dataclass
class WholeModelResult:
    """What the whole-model runs of all samples have shown."""

    end_to_end: EndToEnd = field(default_factory=EndToEnd)
    suspects: list[Suspect] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    gap: Gap | None = None
    #: The nodes that did not run on the candidate's own device; None unless a run passed.
    fallback: set[str] | None = None


@dataclass(frozen=True)
class WholeModelStage:
    """The stage of `check` that follows the regions. `known` are the suspects among those."""

    loaded: Loaded
    host: Host
    pair: Pair
    policy: Policy
    settings: Settings
    known: Sequence[Suspect]
    order_matters: bool = False  # see `RaceSearch`
    on_outputs: Callable[[Values, Values, Values], None] | None = None  # takes both sides', and the inputs
    first: Callable[[], Outcome] | None = None  # see `start_ahead`

    def run(self, runs: Sequence[SampleRun]) -> WholeModelResult:
        """Runs each sample, up to the first that does not pass."""
        result = WholeModelResult(gap=self._obstacle(runs))
        if result.gap:
            return result
        fed = [step.region.nodes[0] for step in self.host.plan.steps if step.role in ("random", "python")]
        self.pair.candidate.release()
        with UncutModel(self.loaded, fed) as model:
            for run in runs:
                self.settings.tell("the whole model", run.number, len(runs))
                if not self._run_sample(model, run, result):
                    break
        self.pair.candidate.release()
        return result

    def _obstacle(self, runs: Sequence[SampleRun]) -> Gap | None:
        if any(step.role == "skipped" for step in self.host.plan.steps):
            return Gap("the whole model: only some nodes were selected")
        if any(len(results) > 1 for run in runs for results in run.once.values()):
            what = "the whole model: a random op or Python kernel in a loop cannot be replayed"
            next_step = "select regions with --nodes or --ops, which asks for no run of the whole model"
            return Gap(what, next_step if self.host.plan.asks_for_all else None)
        wrong = (each.region for each in self.known if each.symptom.wrong_side != "reference")
        if any(is_map_node(region.nodes[0]) for region in wrong):
            return Gap("the whole model: a replay cannot include the fault of a node with maps")
        if "timeout" in self._known_kinds():
            return Gap("the whole model: it would hang as its region did")
        return None

    def _known_kinds(self) -> set[str]:
        """Returns the kinds of faults that the regions have shown on the candidate."""
        return {each.symptom.kind for each in self.known if each.symptom.wrong_side != "reference"}

    def _run_sample(self, model: UncutModel, run: SampleRun, result: WholeModelResult) -> bool:
        job = model.job(run.sample.feeds, run.recorded())
        outcome = self.first() if self.first and run.number == 0 else None
        if not isinstance(outcome, Outputs):
            outcome = self.pair.candidate.run(job)
        if isinstance(outcome, Outputs):
            judgement = self._judge(model, run, job, outcome, result)
        elif self._follows_from_known(outcome):
            result.gap = Gap(f"the whole model, which the candidate cannot run: {outcome.message}")
            return False
        else:
            judgement = judge_failed_whole_model(outcome, partial(self.pair.reference.run, job))
            if suspect := self._fault_of_the_model(model, run, outcome, judgement):
                result.suspects.append(suspect)
                return False
        result.notes += judgement.notes
        result.gap = gap_left_by(judgement)
        if judgement.symptom:
            suspect = self._misled(model, run, judgement.symptom) if isinstance(outcome, Outputs) else None
            result.suspects.append(
                suspect or model.suspect(judgement, run.sample.feeds, run.recorded(), run.number)
            )
        if judgement.status != "pass" or isinstance(outcome, Failure):
            return False
        everything = Region.carve(all_nodes(model.model.graph), [], model.model.opset_imports)
        result.fallback = (result.fallback or set()) | fell_back(everything, outcome)
        return True

    def _fault_of_the_model(
        self, model: UncutModel, run: SampleRun, failure: Failure, judgement: Judgement
    ) -> Suspect | None:
        """Returns the node to blame if both sides fail, or if the candidate does for a false declaration."""
        if failure.kind != "error":
            return None
        failed = FailedRun(self.loaded, self.pair.candidate, run.sample.feeds, run.recorded(), model.fed)
        on_both_sides = judgement.status == "refused"
        culprit = failed.culprit() if on_both_sides else failed.misdeclared()
        return _suspect(
            model, run, culprit, symptoms.of_failure(failure, "both" if on_both_sides else "candidate")
        )

    def _misled(self, model: UncutModel, run: SampleRun, symptom: Symptom) -> Suspect | None:
        """Returns the node whose false declaration makes the candidate's outputs wrong, if there is one."""
        assert run.outputs is not None
        expected = dict(zip(model.output_names, run.outputs, strict=True))
        accepted = [gap for gaps in run.differences.values() for gap in gaps]

        def is_right(outcome: Outputs) -> bool:
            actual = dict(zip(model.output_names, outcome.values, strict=True))
            return are_within_rounding(expected, actual, self.policy, accepted)

        wrong = FailedRun(
            self.loaded, self.pair.candidate, run.sample.feeds, run.recorded(), model.fed, is_right
        )
        return _suspect(model, run, wrong.misdeclared(), symptom)

    def _follows_from_known(self, failure: Failure) -> bool:
        """Tells whether a region's fault explains a failure. A wrong value can make a later node reject it."""
        kinds = self._known_kinds()
        return failure.kind in kinds or (bool(kinds) and not failure.loading)

    def _judge(
        self, model: UncutModel, run: SampleRun, job: Job, outcome: Outputs, result: WholeModelResult
    ) -> Judgement:
        assert run.outputs is not None
        expected = dict(zip(model.output_names, run.outputs, strict=True))
        actual = dict(zip(model.output_names, outcome.values, strict=True))
        for name, right in expected.items():
            result.end_to_end.add(name, distance(right, actual[name]), as_share=is_exact(right))

        if self.on_outputs:
            self.on_outputs(expected, actual, job.feeds)

        replayer = Replayer(self.host, self.pair, run)
        accepted = [gap for gaps in run.differences.values() for gap in gaps]
        if not are_within_rounding(expected, actual, self.policy, accepted):
            result.suspects += filter(None, [zero_sign_suspect(replayer, expected, self.policy)])
        if differ_visibly(expected, actual) and not self.policy.has_tolerances:
            blamed = {suspect.region for suspect in (*self.known, *result.suspects)}
            result.suspects += InaccuracySearch(replayer, expected, self.policy, blamed).suspects()
        has_faults = bool(self.known or result.suspects)
        # The oracle would only find the regions' faults again.
        for_oracle = None if has_faults else model.as_region(run.sample.feeds, run.recorded())
        whole = WholeRun(self.pair, job, outcome, model.output_names, for_oracle)
        parts = Parts(expected, replayer, accepted, differ=has_faults, order_matters=self.order_matters)
        return judge_whole_model(whole, parts, self.policy)


def start_ahead(loaded: Loaded, plan: Plan, candidate: Worker, first: Sample) -> Callable[[], Outcome] | None:
    """Starts the run of the first sample before the regions, for a worker that has loaded the file as it started.

    It gets no more time than a region, which may yet turn out to hang.
    """
    is_plain = isinstance(loaded.original, Path) and all(step.role == "checked" for step in plan.steps)
    if not (is_plain and candidate.takes_links):
        candidate.release()  # it may still be loading the file, which must not count as a region's time
        return None
    return candidate.start(replace(UncutModel(loaded).job(first.feeds, {}), key=None, patience=1))


def _suspect(model: UncutModel, run: SampleRun, culprit: Culprit | None, symptom: Symptom) -> Suspect | None:
    """Returns the suspect for a node that is to blame only within the whole model, and so is not shrunk."""
    if culprit is None or culprit.node is None:
        return None
    region = Region.carve([culprit.node], culprit.node.outputs, model.model.opset_imports)
    return Suspect(
        region, None, symptom, run.number, cause=culprit.cause or "the nodes run apart, but not together"
    )
