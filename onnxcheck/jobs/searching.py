"""Runs the search for `check` or `compare` within its budget, and records what it had to leave."""

import time
from collections.abc import Sequence
from itertools import islice
from typing import Protocol

from onnxcheck import thresholds
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.findings import Note, SearchResult
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.results import seconds_since
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.verdict import Gap
from onnxcheck.report.words import count
from onnxcheck.search.driver import Job, Search
from onnxcheck.search.scout import OutOfTime, Scout, Side
from onnxcheck.search.trial import Trial


class SearchedJob(Job, Protocol):
    """A job that takes further samples from a search."""

    sides: Sequence[Side]
    samples: list[Sample]  # those that the search has added
    tries_scales: bool  # whether large and small values are of interest whatever the ops


class FailedFast(Exception):
    """A searched sample has a finding, and --fail-fast asks for no more."""


def search(
    job: SearchedJob, samples: Sequence[Sample], coverage: Coverage, ledger: Ledger, settings: Settings
) -> SearchResult | None:
    """Searches on from the samples that a job has judged. Returns None if the models allow no search."""
    if settings.fail_fast and job.has_findings():
        return None
    if any(kernel_of(node) for side in job.sides for node in side.loaded.model.graph.all_nodes()):
        ledger.leave_out(Gap("other inputs: the search cannot run Python kernels"))
        return None
    started, finished = time.monotonic(), False

    def tell() -> None:
        settings.tell("searching, in seconds", int(time.monotonic() - started), int(settings.search_budget))

    with Scout(job.sides, started + settings.search_budget, tell) as scout:
        driver = Search(job, coverage.space, scout, tries_scales=job.tries_scales)
        try:
            driver.run([Trial(x.feeds) for x in islice(samples, thresholds.SEARCH_MAX_STARTS // 2)])
            finished = True
        except OutOfTime:
            ledger.leave_out(Gap(f"the rest of the search: --search-budget {settings.search_budget:g} ran out"))
        except FailedFast:
            ledger.leave_out(Gap("the rest of the search: --fail-fast stopped at the first finding"))
    for side in job.sides if scout.tried else ():
        side.worker.release()
    if coverage.space.refused_for_memory:
        limit = f"{thresholds.SEARCH_MAX_BYTES >> 30} GiB"
        ledger.leave_out(Gap(f"sizes at which the model's tensors would take more than {limit}"))
    if driver.splits.left_out:
        ledger.leave_out(Gap(f"{count(driver.splits.left_out, 'split')} of the trees"))
    return SearchResult(
        trials=scout.tried,
        discarded=scout.discarded,
        judged=len(job.samples),
        finished=finished,
        seconds=seconds_since(started),
    )


class RangeNotes:
    """Keeps for each type the mildest trial, larger and smaller, on which values left its range."""

    def __init__(self) -> None:
        self._mildest: dict[tuple[str, bool], tuple[Trial, list[str]]] = {}

    def add(self, type_name: str, trial: Trial, nodes: Sequence[str]) -> None:
        """Takes the first nodes at which a trial's values left the range of a type."""
        key = type_name, trial.scale >= 1
        if key not in self._mildest or _excess(trial) < _excess(self._mildest[key][0]):
            self._mildest[key] = trial, list(nodes)

    def notes(self) -> list[Note]:
        """Returns a note for each."""
        notes = []
        for (type_name, _), (trial, nodes) in self._mildest.items():
            when = f"with {trial.description}"
            if _excess(trial) >= 2:
                when = f"on inputs of about {trial.scale:.3g} times the scale, and beyond"
            notes.append(Note(kind="range", message=f"values leave the range of {type_name} {when}", nodes=nodes))
        return notes


def _excess(trial: Trial) -> float:
    return max(trial.scale, 1 / trial.scale)


def found_by(trial: Trial) -> str:
    """Returns the remark for a finding of a searched sample."""
    return f"the search found it with {trial.description}"
