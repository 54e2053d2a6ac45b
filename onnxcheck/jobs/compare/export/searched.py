"""Keeps from the search of an export only what is a fault of the export."""

from collections.abc import Sequence
from functools import cached_property

from onnxcheck import thresholds
from onnxcheck.align.control_flow import own_name
from onnxcheck.findings import Finding, Note
from onnxcheck.graph.traced import has_statistics
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.searched import CompareSearch
from onnxcheck.jobs.compare.searched_sample import SearchedSample
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.report.words import module_name
from onnxcheck.search.aims import Aim
from onnxcheck.search.code import ExampleSpace
from onnxcheck.search.trial import Trial


class ExportSearch(CompareSearch):
    """The search of one export. Two kinds of difference are no finding.

    - Exporters and PyTorch agree on no result for a sequence in which every token is masked.
    - Running statistics hold the rounding of the data that they were gathered on. So a batch norm may differ on
      other data by as much as was accepted on the job's own.
    """

    def add_sample(self, aligned: AlignedSample, judged: Sequence[JudgedSite]) -> None:
        """Takes one of the job's own samples."""
        super().add_sample(aligned, judged)
        for each in judged:
            if not (each.judgement.symptom or each.site.narrowed) and has_statistics(each.site.original):
                self._accepted[own_name(each.value)] = each.site.error

    @cached_property
    def _accepted(self) -> dict[str, float]:
        """The errors of the sites that have a batch norm, by their results."""
        return {}

    def _adopt(self, sample: SearchedSample, trial: Trial, met: Sequence[Aim]) -> bool:
        space, blamed = self._coverage.space, self._results.blamed()
        findings = [x for x in sample.results.findings() if not (x.nodes and blamed.issuperset(x.nodes))]
        if findings and all(map(self._was_accepted, findings)):
            return False
        if sample.results.findings() and isinstance(space, ExampleSpace) and space.hides_a_row(trial.feeds):
            if not findings:
                return False
            where = module_name(findings[0].module or "")
            message = f"if a mask hides every token of a sequence, the file differs, first in {where}"
            self._ledger.note(Note(kind="masked", message=message), findings[0].places[0])
            return True
        return super()._adopt(sample, trial, met)

    def _was_accepted(self, finding: Finding) -> bool:
        limit = thresholds.STANDS_OUT_FACTOR * self._accepted.get(finding.output, 0.0)
        return bool(finding.relative_error and finding.relative_error <= limit)
