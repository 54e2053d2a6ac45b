"""Offers `check`, `rewrite` and `run` to Python and to the command line.

Each starts its workers first and imports the rest after: importing onnx takes as long as they need to start.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxcheck import defaults
from onnxcheck.backends.connection import Unavailable
from onnxcheck.errors import InputError
from onnxcheck.files import StrPath, claiming
from onnxcheck.findings import Report
from onnxcheck.jobs.baseline.option import using_baseline
from onnxcheck.jobs.gates import Gates
from onnxcheck.jobs.settings import Progress, Settings, listed

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxcheck.graph.load import ModelSource
    from onnxcheck.inputs.samples import InputSource


class RunResult(NamedTuple):
    """What `run` returns."""

    report: Report
    outputs: list[dict[str, Any]]  # the reference's, for each sample that ran to its end


def check(
    model: ModelSource,
    inputs: InputSource = None,
    *,
    candidate: str = defaults.CANDIDATE,
    reference: str = defaults.REFERENCE,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    search: bool | None = None,
    search_budget: float = defaults.SEARCH_BUDGET,
    generate: int | None = None,
    prompt: str | None = None,
    feedback: Mapping[str, str] | None = None,
    min_top1: float | None = None,
    min_top5: float | None = None,
    min_cosine: float | None = None,
    max_kl: float | None = None,
    min_same_steps: int | None = None,
    regions: str = "auto",
    nodes: Sequence[str] = (),
    ops: Sequence[str] = (),
    atol: float | None = None,
    rtol: float | None = None,
    fail_fast: bool = False,
    timeout: float = defaults.TIMEOUT,
    custom_ops: Sequence[StrPath] = (),
    baseline: StrPath | None = None,
    write_baseline: StrPath | None = None,
    reproducers: StrPath | None = None,
    anonymize: bool = False,
    shrink_budget: float = defaults.SHRINK_BUDGET,
    accumulated_errors: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Runs every region of a model on both backends, and says which are wrong, on which side, and why.

    The arguments are the options of `onnxcheck check`; `--html` sets `accumulated_errors`, which takes one more
    run on each side. Raises `InputError` for bad input.
    """
    started = time.monotonic()
    settings = Settings(
        atol=atol,
        rtol=rtol,
        fail_fast=fail_fast,
        timeout=timeout,
        custom_ops=custom_ops,
        baseline=baseline,
        write_baseline=write_baseline,
        reproducers=reproducers,
        anonymize=anonymize,
        generate=generate,
        prompt=prompt,
        feedback=feedback or {},
        gates=Gates(min_top1, min_top5, min_cosine, max_kl, min_same_steps),
        search_budget=search_budget,
        shrink_budget=shrink_budget,
        accumulated_errors=accumulated_errors,
        progress=progress,
    ).with_default_search(search, inputs)
    with using_baseline("check", settings) as settle, settings.workers(reference, candidate) as workers:
        if regions == "auto" and isinstance(model, str | PathLike) and Path(model).suffix == ".onnx":
            workers[1].optimize_ahead(Path(model).absolute(), preload=not (nodes or ops or generate))
        from onnxcheck.backends.pair import Pair
        from onnxcheck.inputs.samples import gather_samples
        from onnxcheck.jobs.check.misdeclared import report_on_misdeclared
        from onnxcheck.jobs.check.plan import load_plain, make_plan
        from onnxcheck.jobs.check.runner import CheckRunner
        from onnxcheck.jobs.steps.plan import Planner
        from onnxcheck.jobs.witnesses import add_witnesses
        from onnxcheck.rewriter.divide import NodeSelection
        from onnxcheck.search.space import InputSpace

        pair = Pair(*workers)
        loaded = load_plain(model, settings, in_place=True)
        steps = Planner(loaded.model, inputs, dims or {}, shapes or {}, seed, settings, [model]).plan()
        samples = (
            steps.starts()
            if steps
            else gather_samples(loaded.model, inputs, dims=dims, shapes=shapes, seed=seed)
        )
        plan = make_plan(loaded, pair.candidate, regions, NodeSelection(listed(nodes), listed(ops)))
        space = InputSpace(
            loaded.model, dims or {}, {**(shapes or {}), **(steps.pinned() if steps else {})}, seed
        )
        try:
            report = CheckRunner(loaded, plan, pair, settings, steps).run(samples, space, started)
        except Unavailable:
            raise
        except InputError:
            if found := report_on_misdeclared(loaded, pair, samples, started):
                add_witnesses(found, samples, settings)
                return settle(found, loaded)
            raise
        return settle(report, loaded)


def rewrite(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    candidate: str = defaults.CANDIDATE,
    reference: str = defaults.REFERENCE,
    regions: str = "auto",
    nodes: Sequence[str] = (),
    ops: Sequence[str] = (),
    atol: float | None = None,
    rtol: float | None = None,
    fail_fast: bool = False,
    timeout: float = defaults.TIMEOUT,
    custom_ops: Sequence[StrPath] = (),
) -> ir.Model:
    """Returns the instrumented model, and saves it if `output` is given."""
    settings = Settings(atol=atol, rtol=rtol, timeout=timeout, custom_ops=custom_ops)
    with claiming([output, output and f"{output}.data"]), settings.workers(reference, candidate) as workers:
        from onnxcheck.backends.pair import Pair
        from onnxcheck.graph.outline import with_weights
        from onnxcheck.graph.save import save
        from onnxcheck.jobs.check.hosting import open_session_host
        from onnxcheck.jobs.check.plan import load_plain, make_plan
        from onnxcheck.jobs.results import versions
        from onnxcheck.rewriter.divide import NodeSelection
        from onnxcheck.rewriter.instrument import Manifest, instrument

        pair = Pair(*workers)
        loaded = load_plain(model, settings)
        plan = make_plan(loaded, pair.candidate, regions, NodeSelection(listed(nodes), listed(ops)))
        versions(pair)  # refuses a backend that is not there
        open_session_host(loaded, plan, pair, settings)  # and a model that would not load
    stored = {"atol": atol, "rtol": rtol, "fail_fast": fail_fast, "calls": loaded.calls}
    manifest = Manifest.of(pair.reference.spec, pair.candidate.spec, **stored)
    checked = with_weights(instrument(plan, manifest), loaded.model)
    if output is not None:
        save(checked, output)
    return checked


def run(
    checked: ModelSource,
    inputs: InputSource = None,
    *,
    candidate: str | None = None,
    reference: str | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    fail_fast: bool = False,
    timeout: float = defaults.TIMEOUT,
    custom_ops: Sequence[StrPath] = (),
    shrink_budget: float = defaults.SHRINK_BUDGET,
    accumulated_errors: bool = False,
    progress: Progress | None = None,
) -> RunResult:
    """Runs an instrumented model, on the backends that it stores unless others are given."""
    from onnxcheck.backends.pair import Pair
    from onnxcheck.graph.load import load
    from onnxcheck.inputs.samples import gather_samples
    from onnxcheck.jobs.check.plan import stored_plan
    from onnxcheck.jobs.check.runner import CheckRunner
    from onnxcheck.jobs.steps.plan import Planner
    from onnxcheck.search.space import InputSpace

    started = time.monotonic()
    settings = Settings(
        timeout=timeout,
        custom_ops=custom_ops,
        shrink_budget=shrink_budget,
        accumulated_errors=accumulated_errors,
        progress=progress,
    )
    stored = stored_plan(load(checked), settings)
    loaded, manifest = stored.loaded, stored.manifest
    settings = replace(
        settings, atol=manifest.atol, rtol=manifest.rtol, fail_fast=fail_fast or manifest.fail_fast
    )
    with settings.workers(reference or manifest.reference, candidate or manifest.candidate) as workers:
        # Each sample has one result, so a decoder reads only its prompt.
        steps = Planner(loaded.model, inputs, dims or {}, shapes or {}, seed, settings, []).plan()
        samples = (
            steps.starts()
            if steps
            else gather_samples(loaded.model, inputs, dims=dims, shapes=shapes, seed=seed)
        )
        runner = CheckRunner(loaded, stored.plan, Pair(*workers), settings)
        report = runner.run(samples, InputSpace(loaded.model, {}, {}, seed), started)
    report.job = "run"
    names = [value.name or "" for value in loaded.model.graph.outputs]
    finished = [each.outputs for each in runner.runs if each.outputs]
    return RunResult(report, [dict(zip(names, outputs, strict=True)) for outputs in finished])
