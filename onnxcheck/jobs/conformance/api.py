"""Offers `conformance` to Python and to the command line."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import loky

from onnxcheck import defaults
from onnxcheck.backends.spec import Spec
from onnxcheck.cases.catalogue import CaseSelection
from onnxcheck.errors import InputError, Interrupted
from onnxcheck.files import StrPath, claiming
from onnxcheck.findings import Report
from onnxcheck.jobs.baseline.files import require_whole_run
from onnxcheck.jobs.conformance import pool
from onnxcheck.jobs.conformance.baseline import Baseline
from onnxcheck.jobs.conformance.journal import Journal
from onnxcheck.jobs.conformance.records import Target
from onnxcheck.jobs.conformance.runner import Sweep
from onnxcheck.jobs.results import own_versions
from onnxcheck.jobs.settings import Progress, Settings, listed

_WORTH_A_PROCESS = 500  # cases, which take about as long as a process needs to start
_MOST_HELPERS = 4  # to make onnx's cases, of which one module takes a third of the time


def conformance(
    candidate: str = defaults.CANDIDATE,
    *,
    ops: Sequence[str] = (),
    types: Sequence[str] = (),
    opsets: Sequence[int | str] = (),
    cases: Sequence[str] = (),
    depth: int = 1,
    baseline: StrPath | None = None,
    write_baseline: StrPath | None = None,
    resume: StrPath | None = None,
    reproducers: StrPath | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    fail_fast: bool = False,
    timeout: float = defaults.TIMEOUT,
    custom_ops: Sequence[StrPath] = (),
    progress: Progress | None = None,
) -> Report:
    """Tests a backend op by op against the oracle, and groups its failures by cause.

    The arguments are the options of `onnxcheck conformance`. Raises `InputError` for bad input.
    """
    started = time.monotonic()
    if jobs is not None and (jobs < 1 or scheduler):
        raise InputError(f"--jobs {jobs}: must be 1 or more, and has no meaning with --scheduler")
    require_whole_run(write_baseline, "sweep", fail_fast=fail_fast)
    with claiming([write_baseline, resume]):
        settings = Settings(
            fail_fast=fail_fast,
            timeout=timeout,
            custom_ops=custom_ops,
            reproducers=reproducers,
            progress=progress,
        )
        known = Baseline() if baseline is None else Baseline.read(baseline)
    target = Target(str(Spec.parse(candidate)), tuple(settings.libraries), timeout)
    journal = None if resume is None else Journal(resume, target, own_versions())
    settings.tell("listing the cases")
    selection = CaseSelection(listed(ops), listed(types), listed(opsets), listed(cases), depth)  # type: ignore[arg-type]
    helpers = partial(pool.local, min(jobs or loky.cpu_count(), _MOST_HELPERS))
    sweep = Sweep(target, selection.cases(helpers), settings, known, selection.is_everything)
    processes = jobs or min(loky.cpu_count(), len(sweep.cases) // _WORTH_A_PROCESS)
    try:
        with pool.cluster(scheduler) if scheduler else pool.local(processes) as executor:
            sweep.run(executor, journal)
            sweep.explain(executor)
    except KeyboardInterrupt:
        raise Interrupted(sweep.report(started)) from None
    if write_baseline is not None:
        sweep.write_baseline(Path(write_baseline))
    if journal and sweep.finished and not sweep.has_others:
        journal.path.unlink()  # or a later sweep, of a rebuilt backend, would run nothing
    return sweep.report(started)
