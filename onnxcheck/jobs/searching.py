"""Runs the search for `check` or `compare` within its budget, and keeps the samples that it adds."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from onnxcheck import thresholds
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.findings import Note, Report, SearchResult
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.results import seconds_since
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.verdict import Gap
from onnxcheck.report.words import count
from onnxcheck.search.aims import Aim
from onnxcheck.search.trial import Trial

if TYPE_CHECKING:
    from onnxcheck.search.driver import Search
    from onnxcheck.search.scout import Side


class _FailedFast(Exception):
    """A searched sample has a finding, and --fail-fast asks for no more."""


class SearchStage(ABC):
    """The stage of a job that follows its own samples. `samples` are those, and then the ones that it adds."""

    def __init__(
        self, samples: Sequence[Sample], coverage: Coverage, ledger: Ledger, settings: Settings
    ) -> None:
        self.samples = list(samples)
        self.result: SearchResult | None = None
        self._coverage, self._ledger, self._settings = coverage, ledger, settings
        self._trials: dict[int, Trial] = {}  # by the number of their sample
        # For each type, the mildest trial, larger and smaller, on which values left its range, and where.
        self._out_of_range: dict[tuple[str, bool], tuple[Trial, Sequence[str]]] = {}

    @abstractmethod
    def aims(self) -> list[Aim]:
        """Returns what no sample has exercised yet."""

    @abstractmethod
    def _has_faults(self) -> bool:
        """Tells whether a fault is known."""

    def has_findings(self) -> bool:
        """Tells whether the job is sure to fail, so that the search may try less. A baseline leaves that open."""
        return self._has_faults() and (self._settings.fail_fast or not self._settings.has_baseline)

    @abstractmethod
    def _judge(self, trial: Trial, number: int, met: Sequence[Aim], gap: float) -> bool:
        """Judges the sample of a trial, and returns whether it gave a finding or left a type's range."""

    def _conclude(self, search: Search) -> None:  # noqa: B027 (a job need not)
        """Does what a job has left to do with a search that has run."""

    def run(self, sides: Sequence[Side], *, tries_scales: bool = False) -> None:
        """Searches, if that is asked for. `tries_scales` asks for large and small values whatever the ops."""
        if not self._settings.search or (self._settings.fail_fast and self.has_findings()):
            return
        if any(kernel_of(node) for side in sides for node in side.loaded.model.graph.all_nodes()):
            self._ledger.leave_out(Gap("other inputs: the search cannot run Python kernels"))
            return
        from onnxcheck.search.driver import Search
        from onnxcheck.search.scout import Scout

        started, budget = time.monotonic(), self._settings.search_budget

        def tell() -> None:
            self._settings.tell("searching, in seconds", int(time.monotonic() - started), int(budget))

        starts = [Trial(sample.feeds) for sample in self.samples[: thresholds.SEARCH_MAX_STARTS // 2]]
        with Scout(sides, starts[0], started + budget, tell) as scout:
            search = Search(self, self._coverage.space, scout, tries_scales=tries_scales)
            finished = self._finishes(search, starts)
        self._record(search)
        self.result = SearchResult(
            trials=scout.tried,
            discarded=scout.discarded,
            judged=len(self._trials),
            finished=finished,
            seconds=seconds_since(started),
        )

    def confirm(self, trial: Trial, met: Sequence[Aim], gap: float) -> bool:
        """Judges a trial as a further sample, and returns whether that gave a finding or a note."""
        number = len(self.samples)
        self.samples.append(trial.as_sample())
        self._trials[number] = trial
        is_telling = self._judge(trial, number, met, gap)
        self.saw(trial)
        if self._settings.fail_fast and self.has_findings():
            raise _FailedFast
        return is_telling

    def saw(self, trial: Trial) -> None:
        """Takes a trial that both sides have run."""
        self._coverage.add_sizes(trial.feeds)

    def complete(self, report: Report) -> None:
        """Adds to a report what the search did, and to its findings how their samples were made."""
        report.search = self.result
        report.samples += len(self._trials)
        for at, finding in enumerate(report.findings):
            if trial := self._trials.get(finding.sample):
                remark = f"the search found it with {trial.description}"
                report.findings[at] = replace(finding, remarks=[*finding.remarks, remark])

    def _left_range(self, type_name: str, trial: Trial, nodes: Sequence[str]) -> None:
        """Takes the first nodes at which a trial's values left the range of a type."""
        key = type_name, trial.scale >= 1
        if key not in self._out_of_range or trial.excess < self._out_of_range[key][0].excess:
            self._out_of_range[key] = trial, nodes

    def _finishes(self, search: Search, starts: Sequence[Trial]) -> bool:
        from onnxcheck.search.scout import OutOfTime

        try:
            search.run(starts)
            self._conclude(search)
        except OutOfTime:
            cause = f"--search-budget {self._settings.search_budget:g} ran out"
        except _FailedFast:
            cause = "--fail-fast stopped at the first finding"
        else:
            return True
        self._ledger.leave_out(Gap(f"the rest of the search: {cause}"))
        return False

    def _record(self, search: Search) -> None:
        if self._coverage.space.refused_for_memory:
            limit = f"{thresholds.SEARCH_MAX_BYTES >> 30} GiB"
            self._ledger.leave_out(Gap(f"sizes at which the model's tensors would take more than {limit}"))
        if search.splits.left_out:
            self._ledger.leave_out(Gap(f"{count(search.splits.left_out, 'split')} of the trees"))
        for (type_name, _), (trial, nodes) in self._out_of_range.items():
            when = f"at about {_rounded(trial.scale)} times the scale of the inputs"
            when = when if trial.excess >= 2 else f"with {trial.description}"
            self._ledger.note(
                Note(kind="range", message=f"values leave the range of {type_name} {when}"), nodes
            )


def _rounded(scale: float) -> str:
    return f"{scale:,.0f}" if scale >= 10 else f"{scale:.2g}"
