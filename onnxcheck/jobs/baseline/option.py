"""Gives `check` and `compare` their --baseline and --write-baseline. Without them, it imports nothing more."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onnxcheck.files import claiming, protect
from onnxcheck.findings import Report
from onnxcheck.jobs.settings import Settings

if TYPE_CHECKING:
    from onnxcheck.graph.load import Loaded

#: Takes a finished report and the model whose nodes it names, if there is one. Returns the final report.
Settle = Callable[[Report, "Loaded | None"], Report]


@contextmanager
def using_baseline(job: str, settings: Settings, max_error: float | None = None) -> Iterator[Settle]:
    """Reads the baseline before any work is done, and keeps the one to write from replacing an input."""
    if not settings.has_baseline:
        yield lambda report, loaded: report
        return
    from onnxcheck.jobs.baseline import entries, files

    files.require_whole_run(settings.write_baseline, "run", fail_fast=settings.fail_fast)

    def settle(report: Report, loaded: Loaded | None) -> Report:
        from onnxcheck.jobs.baseline.match import Match
        from onnxcheck.jobs.baseline.verdict import settled

        limits = [*settings.gates.as_options()[::2], *(["--max-error"] * (max_error is not None))]
        match = Match(known, report, loaded, limits)
        if settings.write_baseline is not None:
            entries.write(settings.write_baseline, job, match.updated())
        return settled(report, match, fail_fast=settings.fail_fast)

    with claiming([settings.write_baseline]):
        protect(settings.libraries)
        known = [] if settings.baseline is None else entries.read(settings.baseline, job)
        yield settle
