"""Takes one `compare` through its stages, from two loaded models to the report.

For each sample:

1. Both models run, and their tensors are aligned into sites (`sample`).
2. Each site is judged, and its impact on the outputs is measured (`sites`).
3. Both models run uncut, and the converted one is judged unless a site has failed (`whole_model`).

A further sample starts from the sites of the one before (`further_samples`). The steps of a loop are samples too
(`jobs/steps`), and most of them take a still shorter way (`later_steps`).

After the last sample, a search may add more (`searched`). Then the end-to-end error is held to
--max-error (`accuracy`) and the figures to their gates, and a remedy is looked for (`budget`).
"""

from collections.abc import Sequence

from msgspec.structs import replace

from onnxcheck.align.signature import Rejected, Signature
from onnxcheck.align.stencil import Stencil
from onnxcheck.align.store import Store
from onnxcheck.backends.pair import Pair
from onnxcheck.errors import Interrupted
from onnxcheck.findings import Note, Remedy, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.accuracy import Accuracy
from onnxcheck.jobs.compare.ahead import RunAhead, running_ahead
from onnxcheck.jobs.compare.broken import one_breakdown
from onnxcheck.jobs.compare.budget import Budget
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.further_samples import FurtherSamples
from onnxcheck.jobs.compare.goal import Goal
from onnxcheck.jobs.compare.interface import interface_notes, lacking_outputs, refuse_wrong_guess, rejection
from onnxcheck.jobs.compare.later_steps import LaterSteps
from onnxcheck.jobs.compare.original import Original
from onnxcheck.jobs.compare.reproducers import Reproducers
from onnxcheck.jobs.compare.results import SiteResults
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.searched import CompareSearch
from onnxcheck.jobs.compare.sites import JudgedSite, judge_sites, with_ranks
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.results import model_report, notes_on_backends
from onnxcheck.jobs.scoreboard import Scoreboard
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.plan import StepPlan
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.races import RaceSearch
from onnxcheck.judge.verdict import INTERRUPTED, Gap
from onnxcheck.search.space import InputSpace
from onnxcheck.search.trial import Trial

_TURNED_ASIDE = Gap(
    "the whole model, which takes another branch than the original",
    "a finding sends the converted model down another branch; no baseline makes up for that, so mend it",
)


class CompareRunner:
    """One `compare` of a converted model with its original."""

    def __init__(
        self,
        original: Original,
        converted: Loaded,
        signature: Signature,
        goal: Goal,
        pair: Pair,
        settings: Settings,
        steps: StepPlan | None = None,
    ) -> None:
        self._original, self._converted, self._signature = original.loaded, converted, signature
        self._goal, self._pair, self._settings = goal, pair, settings
        policy, races = Policy.of(pair, settings.atol, settings.rtol), RaceSearch(pair.candidate)
        self._comparison = Comparison(original, converted, signature, goal, pair, policy, races, settings)
        self._ledger = Ledger(original.loaded)
        self._results = self._new_results(self._ledger)
        self._accuracy = Accuracy(goal.max_error)
        outputs = [value for value in original.loaded.model.graph.outputs if value.name in goal.outputs]
        self._board = Scoreboard(outputs, goal.mask, steps, settings)
        has_limits = goal.max_error is not None or settings.gates
        self._budget = Budget(self._comparison, self._board) if has_limits else None
        self._later: LaterSteps | None = None
        self._further: FurtherSamples | None = None
        self._remedy: Remedy | None = None
        self._finished = 0  # samples

    def run(self, samples: Sequence[Sample], space: InputSpace, started: float) -> Report:
        """Returns the report. Ctrl-C raises `Interrupted`, with a report of what was known by then."""
        if self._board.steps is None:
            return self._run(samples, space, started)
        with self._board.steps as steps:
            with (
                self._comparison.original.stepping() as reference,
                self._comparison.stepping_converted(samples[0]) as candidate,
            ):
                steps.run(reference, candidate, self._pair)
            return self._run(steps.samples, space, started)

    def _run(self, samples: Sequence[Sample], space: InputSpace, started: float) -> Report:
        self._check_signature()
        search = self._new_search(samples, space)
        try:
            for number, sample in enumerate(samples):
                if self._must_stop():
                    self._ledger.leave_out(Gap("the other samples: --fail-fast stopped at the first finding"))
                    break
                self._settings.tell("samples", number, len(samples))
                self._compare_on(sample, number, search, is_last=number + 1 == len(samples))
                self._finished += 1
            self._drop_stencils()
            self._ledger.has_run_samples = self._finished == len(samples)
            search.go_on()
            self._judge_end_to_end()
            report = self._report(samples, started)
            search.complete(report)
            Reproducers(self._comparison).write(report, search.samples, self._name_options())
        except KeyboardInterrupt:
            self._ledger.leave_out(INTERRUPTED)
            raise Interrupted(self._report(samples, started)) from None
        return report

    def _new_results(self, ledger: Ledger) -> SiteResults:
        return SiteResults(self._original, ledger)

    def _new_search(self, samples: Sequence[Sample], space: InputSpace) -> CompareSearch:
        coverage = Coverage(self._comparison.models, space)
        return CompareSearch(self._comparison, self._results, samples, coverage, self._ledger)

    def _name_options(self) -> list[str]:
        """Returns the --map options of a command that pairs inputs and outputs in the same way."""
        signature, words = self._signature, []
        for name, value in (signature.inputs | signature.outputs).items():
            if name != value.name and name not in signature.guessed:
                words += ["--map", f"{name}={value.name}"]
        return words

    def _must_stop(self) -> bool:
        return self._settings.fail_fast and self._results.has_findings()

    def _judges_whole(self) -> bool:
        """Tells whether the uncut model is judged. After a finding only a baseline needs that, to give a pass."""
        return self._settings.has_baseline or not self._results.has_findings()

    def _compare_on(self, sample: Sample, number: int, search: CompareSearch, *, is_last: bool) -> None:
        is_whole = self._is_run_whole(sample, number)
        if not is_whole:
            self._ledger.whole_runs += 1  # the loop's own
        if not is_whole and self._later and self._later.passes(sample, self._ledger, self._results.blamed()):
            search.saw(Trial(sample.feeds))
            return
        if not self._is_like_the_last(sample, number, search):
            self._drop_stencils()
            self._align_and_judge(sample, number, search, is_last=is_last)

    def _is_like_the_last(self, sample: Sample, number: int, search: CompareSearch) -> bool:
        """Takes a sample on which the known sites are sound. For any other it records nothing, and returns false."""
        with Store() as store:
            if not (self._further and (known := self._further.judged(sample, store))):
                return False
            aligned, judged = known
            self._results.add_sample(aligned.alignment, judged, number)
            search.add_sample(aligned, judged)
            if grown := self._further.take_grown(judged):
                self._results.add_costs(with_ranks(aligned, grown, self._pair, self._settings))
            self._run_whole(aligned, judged, number, None, is_ranked=False)
        return True

    def _align_and_judge(self, sample: Sample, number: int, search: CompareSearch, *, is_last: bool) -> None:
        is_whole = self._is_run_whole(sample, number)
        is_idle = (
            is_whole
            and not self._comparison.original.is_graph
            and self._pair.reference.spec == self._pair.candidate.spec
        )
        idle = self._pair.reference if is_idle else None
        with Store() as store, running_ahead(self._converted, sample.feeds if idle else {}, idle) as ahead:
            try:
                aligned, judge = self._comparison.align(sample, store)
            except Rejected as rejected:
                self._results.add_rejection(rejection(rejected, *self._comparison.models, number))
                return
            judged = one_breakdown(
                aligned.alignment, judge_sites(aligned, self._pair, judge, self._settings, ranks=is_whole)
            )
            refuse_wrong_guess(self._signature, aligned, judged)
            self._results.add_sample(aligned.alignment, judged, number)
            search.add_sample(aligned, judged)
            if is_whole and not self._must_stop():
                self._run_whole(aligned, judged, number, ahead)
            if is_last:
                return
            if sample.step is None and FurtherSamples.can_follow(aligned, judged):
                self._further = FurtherSamples(aligned, judged, judge, self._comparison)
            elif sample.step is not None and Stencil.fits(aligned.alignment) and not self._follows_findings():
                self._later = LaterSteps(aligned.alignment, judged, self._comparison)

    def _follows_findings(self) -> bool:
        """Tells whether later steps must judge the sites with a finding too: to clear it, or to see it worsen."""
        return self._results.has_open_findings() or (
            self._settings.has_baseline and self._results.has_findings()
        )

    def _drop_stencils(self) -> None:
        for each in (self._later, self._further):
            if each:
                each.close()
        self._later = self._further = None

    def _is_run_whole(self, sample: Sample, number: int) -> bool:
        """Tells whether a sample is ranked and run uncut. The loop has run the later steps so, if not judged them."""
        steps = self._board.steps
        if steps is None or not sample.step:
            return True
        is_limited = self._goal.max_error is not None and bool(self._settings.feedback)
        return is_limited or (number == steps.stands_out() and self._judges_whole())

    def _run_whole(
        self,
        aligned: AlignedSample,
        judged: Sequence[JudgedSite],
        number: int,
        ahead: RunAhead | None,
        *,
        is_ranked: bool = True,
    ) -> None:
        self._settings.tell("the whole model")
        stage = self._comparison.whole_models(aligned, judged)
        judge = self._judges_whole()
        if judge and self._results.has_findings() and aligned.alignment.converted.has_detour:
            self._ledger.leave_out(_TURNED_ASIDE)
            judge = False
        result = stage.run(number, judge=judge, ahead=ahead)
        if not is_ranked and self._accuracy.is_worst(result):
            judged = with_ranks(aligned, judged, self._pair, self._settings)
            self._results.add_costs(judged)
        self._accuracy.add_sample(aligned, judged, result, number)
        for note in result.notes:
            self._ledger.note(note)
        spoilt = {name for x in self._results.findings() if x.kind == "special" for name in x.nodes}
        for finding in result.findings:
            # A NaN in the outputs is no further fault if it comes from a site that has that finding.
            if not (finding.kind == "special" and finding.nodes and spoilt.issuperset(finding.nodes)):
                self._results.add_finding(finding)
        if result.gap:
            self._ledger.leave_out(result.gap)
        original = aligned.alignment.original
        feeds = {name: original[value] for name, value in original.inputs.items()}
        if result.outputs:
            self._board.add_sample(*result.outputs, feeds)
        if self._budget and result.errors:
            self._budget.add_sample(aligned, judged, max(result.errors.values()), feeds)

    def _check_signature(self) -> None:
        for note in (*notes_on_backends(self._pair, self._converted), *interface_notes(self._signature)):
            self._ledger.note(note)
        if lacking := lacking_outputs(self._signature, self._goal.outputs):
            self._results.add_finding(lacking)

    def _judge_end_to_end(self) -> None:
        missed = self._accuracy.missed_budget()
        if missed:
            self._results.blame(missed, missed.output)
        elif not self._results.findings() and (note := self._accuracy.note()):
            self._ledger.note(note)
        gates = self._board.judge(self._ledger)
        for finding in gates:
            costliest = [name for site in self._results.ranking()[:1] for name in site.nodes]
            self._results.blame(replace(finding, nodes=costliest), self._goal.outputs[0])
        if (missed or gates) and self._budget and not self._settings.fail_fast:
            self._remedy, caveat = self._budget.remedy()
            if caveat:
                self._ledger.note(Note(kind="remedy", message=caveat))

    def _report(self, samples: Sequence[Sample], started: float) -> Report:
        findings = list(map(self._results.with_occurrences, self._results.findings()))
        report = model_report(self._ledger, findings, self._pair, samples, self._finished, started)
        report.job = "compare"
        report.model, report.converted = self._original.label, self._converted.label
        report.sites, report.remedy = self._results.ranking(), self._remedy
        report.end_to_end = self._accuracy.results()
        self._board.complete(report)
        return report
