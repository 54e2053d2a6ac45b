"""Judges one sample that the search of a `compare` has made, apart from all other samples."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from onnxcheck.align.alignment import Site
from onnxcheck.align.narrowing import types_in
from onnxcheck.align.pairing import Pairing
from onnxcheck.align.store import Store
from onnxcheck.findings import Finding
from onnxcheck.jobs.compare.broken import one_breakdown
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.impact import ImpactMeter
from onnxcheck.jobs.compare.results import SiteResults
from onnxcheck.jobs.compare.sites import JudgedSite, judge_sites
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.searched import stands_for_whole_model
from onnxcheck.judge.sites.searched import has_no_witness, range_left_by_site
from onnxcheck.search.trial import Trial

_OUT_OF_RANGE = Judgement(vacuous="values left the range of its type on the only inputs that reached it")


class SearchedSample:
    """The models aligned on a trial, and what judging them shows. Raises `InputError` if the original fails."""

    def __init__(
        self,
        comparison: Comparison,
        known: SiteResults,
        trial: Trial,
        number: int,
        store: Store,
        pairing: Pairing | None,
    ) -> None:
        # No reproducer is written yet, since a finding may not stand.
        self._comparison = replace(comparison, settings=replace(comparison.settings, reproducers=None))
        self._trial, self._number = trial, number
        self.aligned, self._judge = comparison.align(trial.as_sample(), store, pairing)
        if trial.mask and not comparison.goal.mask:
            meter = self.aligned.meter.without_padding(trial.feeds[trial.mask])
            self.aligned = replace(self.aligned, meter=meter)
        self.ledger = Ledger(comparison.models[0])
        self.results = known.for_one_sample(self.ledger)
        self.judged: list[JudgedSite] = []
        self.out_of_range: dict[tuple[str, ...], str] = {}  # nodes, with the type whose range was left there
        self.harmless: dict[tuple[str, ...], str] = {}  # nodes, with what differs in them to no effect

    def judge_sites(self, gap: float, has_run: Callable[[str], bool]) -> None:
        """Judges the sites. One that `has_run` on other samples fails only if the outputs, `gap` apart, show it."""
        alignment = self.aligned.alignment
        for each in one_breakdown(alignment, self._judged_sites(ranks=False)):
            names, symptom = each.site.node_names, each.judgement.symptom
            if (
                symptom
                and all(map(has_run, names))
                and has_no_witness(
                    alignment, each.site, each.impact, gap, partial(self._impact_of_rounding, each.site)
                )
            ):
                self.harmless[tuple(names)] = each.judgement.cause or symptom.message
                self.judged.append(replace(each, judgement=Judgement()))
            else:
                self.judged.append(each)
        self.results.add_sample(alignment, self.judged, self._number)

    def judge_whole_models(self) -> None:
        """Judges the uncut run, after sites that have all passed."""
        findings, strain = self._of_whole_models(self.judged), self._trial.strain
        if any(x.kind == "special" and stands_for_whole_model(x, strain) for x in findings):
            findings = self._of_whole_models(self._judged_sites(ranks=True))  # impacts say where a NaN begins
        for finding in findings:
            if stands_for_whole_model(finding, strain):
                self.results.add_finding(finding)
            elif finding.kind == "special":
                narrowest = max(types_in(self.aligned.alignment.converted.graph.nodes), default=None)
                self.out_of_range[tuple(finding.nodes)] = narrowest.name if narrowest else "their type"

    def _judged_sites(self, *, ranks: bool) -> list[JudgedSite]:
        pair, settings = self._comparison.pair, self._comparison.settings
        return judge_sites(self.aligned, pair, self._judge, settings, self._excused, ranks=ranks)

    def _impact_of_rounding(self, site: Site) -> float:
        tell = partial(self._comparison.settings.tell, "impacts")
        meter = ImpactMeter(self.aligned.alignment, self.aligned.meter, self._comparison.pair, tell)
        return meter.of_rounding([site])[site]

    def _excused(self, site: Site, judgement: Judgement) -> Judgement:
        alignment, policy = self.aligned.alignment, self._comparison.policy
        type_name = range_left_by_site(alignment, site, judgement, policy, self._trial.strain)
        if not type_name:
            return judgement
        self.out_of_range[tuple(site.node_names)] = type_name
        return _OUT_OF_RANGE

    def _of_whole_models(self, judged: list[JudgedSite]) -> list[Finding]:
        stage = self._comparison.whole_models(self.aligned, judged)
        return stage.run(self._number, judge=True, deployed=False).findings
