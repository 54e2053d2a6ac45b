"""The `conformance` command."""

from pathlib import Path
from typing import Annotated

import typer

from onnxcheck import defaults
from onnxcheck.cli import options as o

Ops = Annotated[list[str] | None, o.option("--ops", "A,B", "Only these ops, or patterns as in 'pattern:*'.")]
Types = Annotated[list[str] | None, o.option("--types", "float16,int64", "Only these element types.")]
Opsets = Annotated[list[str] | None, o.option("--opsets", "13,18-21", "Only cases written for these opsets.")]
Cases = Annotated[list[str] | None, o.option("--cases", "ID", "Only this case; * is a wildcard. Repeatable.")]
Depth = Annotated[int, o.option("--depth", "N", "N times as many seeds for each generator.")]
Listing = Annotated[bool, o.option("--list", None, "Print the ids of the chosen cases, and run nothing.")]
Baseline = Annotated[
    Path | None, o.option("--baseline", "FILE", "Known failures, which do not fail the run.")
]
WriteBaseline = Annotated[
    Path | None, o.option("--write-baseline", "FILE", "Write the failures as a baseline.")
]
Resume = Annotated[Path | None, o.option("--resume", "FILE", "Keep a journal here, and go on from it.")]
Jobs = Annotated[int | None, o.option("--jobs", "N", "Local processes. Default: one for each core.")]
Scheduler = Annotated[str | None, o.option("--scheduler", "ADDRESS", "Run on this Dask cluster.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every finding in full, and every note.")]


def conformance(
    candidate: o.Candidate = defaults.CANDIDATE,
    ops: Ops = None,
    types: Types = None,
    opsets: Opsets = None,
    cases: Cases = None,
    depth: Depth = 1,
    listing: Listing = False,
    baseline: Baseline = None,
    write_baseline: WriteBaseline = None,
    resume: Resume = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    fail_fast: o.FailFast = False,
    timeout: o.Timeout = defaults.TIMEOUT,
    custom_ops: o.CustomOps = None,
    reproducers: o.Reproducers = None,
    json: o.Json = None,
    junit: o.Junit = None,
    html: o.Html = None,
    verbose: Verbose = False,
) -> None:
    """Test a backend op by op: what it gets right, gets wrong, crashes on or hands back to the CPU."""
    from onnxcheck.cases.catalogue import Selection
    from onnxcheck.cli.output import Reporter
    from onnxcheck.jobs.sweep import api

    chosen = Selection(o.split(ops), o.split(types), o.split(opsets), o.split(cases), depth)
    if listing:
        print("\n".join(case.id for case in chosen.cases()))
        return
    Reporter({"json": json, "junit": junit, "html": html}, verbose).conclude(
        lambda progress: api.conformance(
            candidate,
            ops=chosen.ops,
            types=chosen.types,
            opsets=chosen.opsets,
            cases=chosen.ids,
            depth=depth,
            baseline=baseline,
            write_baseline=write_baseline,
            resume=resume,
            reproducers=reproducers,
            jobs=jobs,
            scheduler=scheduler,
            fail_fast=fail_fast,
            timeout=timeout,
            custom_ops=custom_ops or (),
            progress=progress,
        )
    )
