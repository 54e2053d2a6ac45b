"""Compares the models on the samples that a search adds, and keeps from each only the faults that it shows.

Errors, impacts and --max-error stay those of the job's own samples, since searched ones are not typical.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxcheck import thresholds
from onnxcheck.align.alignment import Site
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.differences import DifferenceFinder
from onnxcheck.align.pairing import Pairing
from onnxcheck.align.signature import Rejected
from onnxcheck.align.store import Store
from onnxcheck.align.views import Layout, View
from onnxcheck.backends.base import Value
from onnxcheck.backends.connection import Unavailable
from onnxcheck.errors import InputError
from onnxcheck.findings import Finding, Note
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.results import SiteResults
from onnxcheck.jobs.compare.sample import AlignedSample, ConvertedOutput
from onnxcheck.jobs.compare.searched_sample import SearchedSample
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.compare.unexercised import Unexercised
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.searching import SearchStage
from onnxcheck.numerics.precision import format_of
from onnxcheck.search.aims import Aim
from onnxcheck.search.driver import Search
from onnxcheck.search.scout import Side
from onnxcheck.search.space import Feeds
from onnxcheck.search.trial import Trial


class _Narrowed(NamedTuple):
    """The result of a site whose type has a range that inputs can leave."""

    type_name: str
    largest: float
    nodes: list[str]


class CompareSearch(SearchStage):
    """The search of one `compare`. What it finds joins `results`."""

    def __init__(
        self,
        comparison: Comparison,
        results: SiteResults,
        samples: Sequence[Sample],
        coverage: Coverage,
        ledger: Ledger,
    ) -> None:
        super().__init__(samples, coverage, ledger, comparison.settings)
        self._comparison, self._results = comparison, results
        graphs = (each.model for each in comparison.models)
        finder = DifferenceFinder(*graphs) if comparison.original.is_graph else None
        self._unexercised = Unexercised(finder, coverage)
        self._outputs: Mapping[str, ConvertedOutput] = {}
        self._harmless: dict[tuple[str, ...], str] = {}  # see `SearchedSample`
        self._pairing: Pairing | None = None
        self._narrowed: dict[str, _Narrowed] = {}  # by the names of the original's tensors

    def add_sample(self, aligned: AlignedSample, judged: Sequence[JudgedSite]) -> None:
        """Takes what one of the job's own samples has exercised."""
        self._outputs = self._outputs or aligned.outputs
        self._unexercised.add_sample(aligned.alignment, judged)
        if not self._comparison.original.is_graph:
            return
        self._pairing = self._pairing or Pairing.of(aligned.alignment)
        for site in (each.site for each in judged if each.site.narrowed):
            if largest := _largest_in(site):
                self._narrowed[own_name(site.original.outputs[0])] = _Narrowed(
                    site.narrowed.name, largest, site.node_names
                )

    def go_on(self) -> None:
        """Searches on from the job's samples, and records what is still not exercised."""
        if not self._outputs:  # no sample could be aligned
            return
        converted, pair = self._comparison.converted, self._comparison.pair
        names = {name_of(value): name for name, value in self._comparison.signature.inputs.items()}
        sides = (
            self._comparison.original.as_side(),
            Side(converted, pair.candidate, self._encode, self._decode, names),
        )
        self.run(sides, tries_scales=self._unexercised.has_differences)
        self._coverage.record_in(self._ledger)
        self._unexercised.record_in(self._ledger, self._results.blamed().union(*self._harmless))
        for nodes, change in self._harmless.items():
            if self._results.blamed().isdisjoint(nodes):
                message = f"{change}, but that does not reach the outputs"
                self._ledger.note(Note(kind="harmless", message=message), nodes)

    def aims(self) -> list[Aim]:
        """Returns the branches that never ran, and the differences that were not exercised."""
        return [*self._coverage.aims(), *self._unexercised.aims()]

    def _has_faults(self) -> bool:
        """Tells whether a fault is known."""
        return bool(self._results.findings())

    def _conclude(self, search: Search) -> None:
        largest = {tensor: each.largest for tensor, each in self._narrowed.items()}
        if not self._has_faults() and (found := search.overflow(largest)):
            trial, tensor = found
            self._left_range(self._narrowed[tensor].type_name, trial, self._narrowed[tensor].nodes)

    def _encode(self, feeds: Feeds) -> Feeds | None:
        try:
            return self._comparison.signature.encoded(feeds)
        except Rejected:
            return None

    def _decode(self, results: Feeds) -> Feeds:
        return {name: _decoded(results[x.name], x.view) for name, x in self._outputs.items()}

    def _judge(self, trial: Trial, number: int, met: Sequence[Aim], gap: float) -> bool:
        """Judges the sample with the first one's pairs, and if a site then fails, with pairs of its own.

        Either alignment proves the conversion right if all its sites pass, so a fault must show in both.
        """
        for pairing in (self._pairing, None):
            with Store() as store:
                try:
                    sample = SearchedSample(self._comparison, self._results, trial, number, store, pairing)
                except Unavailable:
                    raise
                except InputError:  # the reference took the whole model, but not each of its nodes
                    return False
                sample.judge_sites(gap, self._ledger.has_run)
                if pairing and any(self._is_news(x, met) for x in sample.results.findings()):
                    continue
                if not (sample.results.findings() or self._has_faults()):
                    sample.judge_whole_models()
                self._unexercised.add_sample(sample.aligned.alignment, sample.judged, met)
                break
        return self._adopt(sample, trial, met)

    def _adopt(self, sample: SearchedSample, trial: Trial, met: Sequence[Aim]) -> bool:
        """Takes what a searched sample has shown, and returns whether that is a finding or a note."""
        findings = [x for x in sample.results.findings() if self._is_news(x, met)]
        self._results.adopt(findings)
        self._results.adopt_failures(sample.results)
        self._ledger.adopt(sample.ledger)
        self._harmless |= sample.harmless
        if sample.out_of_range and not findings:
            nodes, type_name = next(iter(sample.out_of_range.items()))
            self._left_range(type_name, trial, nodes)
        return bool(findings or sample.out_of_range)

    def _is_news(self, finding: Finding, met: Sequence[Aim]) -> bool:
        """Tells whether a finding is another fault than the known ones, which other values can move about."""
        if not self._has_faults():
            return True
        if self._settings.has_baseline:  # the known ones may be accepted
            return any(map(self._results.blamed().isdisjoint, finding.places))
        aimed_at = {name for aim in met for name in aim.nodes}
        is_aimed_at = any(name in aimed_at or not self._ledger.has_run(name) for name in finding.nodes)
        opens_added_branch = any(aim.way and aim.side for aim in met)
        return (is_aimed_at or opens_added_branch) and self._results.blamed().isdisjoint(finding.nodes)


def _largest_in(site: Site) -> float | None:
    """Returns the magnitude beyond which a site's converted result overflows or is clearly clipped."""
    if site.view.grid:
        return max(map(abs, site.view.grid.range)) * (1 + thresholds.EDGE_MARGIN)
    return format_of(np.dtype(np.float16)).largest if site.narrowed.name == "float16" else None


def _decoded(data: Value, view: View) -> Value:
    """Decodes an output whose sizes need not be those that its view was made for."""
    layout = view.layout
    if layout and isinstance(data, np.ndarray) and data.shape != layout.converted:
        is_permuted = layout.split == layout.converted and data.ndim == len(layout.axes)
        if not is_permuted:
            return data
        moved = Layout(data.shape, data.shape, layout.axes, data.transpose(layout.axes).shape)
        view = View(view.original, view.converted, view.grid, moved)
    return view.decode(data)
