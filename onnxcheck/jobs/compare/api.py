"""Offers `compare` to Python and to the command line. It starts its workers first, and imports the rest after."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnxcheck import defaults
from onnxcheck.errors import InputError
from onnxcheck.files import StrPath
from onnxcheck.findings import Report
from onnxcheck.jobs.baseline.option import using_baseline
from onnxcheck.jobs.compare.export.source import is_module, open_module
from onnxcheck.jobs.gates import Gates
from onnxcheck.jobs.settings import Progress, Settings, listed

if TYPE_CHECKING:
    from onnxcheck.graph.load import ModelSource
    from onnxcheck.inputs.samples import InputSource


def compare(
    original: ModelSource | Any,
    converted: ModelSource,
    inputs: InputSource | Any = None,
    *,
    candidate: str = defaults.REFERENCE,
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
    names: Mapping[str, str] | None = None,
    outputs: Sequence[str] = (),
    mask: str | None = None,
    max_error: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    fail_fast: bool = False,
    timeout: float = defaults.TIMEOUT,
    custom_ops: Sequence[StrPath] = (),
    baseline: StrPath | None = None,
    write_baseline: StrPath | None = None,
    reproducers: StrPath | None = None,
    progress: Progress | None = None,
) -> Report:
    """Says whether a converted model is still the same model, and where it lost accuracy.

    The arguments are the options of `onnxcheck compare`, with `names` for `--map`. Inputs, outputs and nodes
    go by their names in the original. Raises `InputError` for bad input.

    The original may be a PyTorch module, `(module, args, kwargs)` or "net.py:build". Then names are those of the
    ONNX file, and `inputs` may be the module's example: a tensor, or a tuple or a dict that has tensors.
    """
    started = time.monotonic()
    if max_error is not None and not 0 <= max_error < math.inf:
        raise InputError(f"--max-error {max_error}: must be a finite number, 0 or more")
    settings = Settings(
        atol=atol,
        rtol=rtol,
        fail_fast=fail_fast,
        timeout=timeout,
        custom_ops=custom_ops,
        baseline=baseline,
        write_baseline=write_baseline,
        reproducers=reproducers,
        generate=generate,
        prompt=prompt,
        feedback=feedback or {},
        gates=Gates(min_top1, min_top5, min_cosine, max_kl, min_same_steps),
        search_budget=search_budget,
        progress=progress,
    )
    is_export = is_module(original)
    with (
        using_baseline("compare", settings, max_error) as settle,
        settings.workers(reference, candidate) as workers,
    ):
        settings.tell("loading")
        module, inputs = open_module(original, inputs) if is_export else (None, inputs)
        settings = settings.with_default_search(search, inputs)

        from onnxcheck.align.signature import Signature
        from onnxcheck.backends.pair import Pair
        from onnxcheck.graph.defects import InvalidModel
        from onnxcheck.graph.infer import infer
        from onnxcheck.graph.load import label_of, load
        from onnxcheck.inputs.samples import gather_samples
        from onnxcheck.jobs.compare.broken import load_converted, report_on_invalid, require_an_output
        from onnxcheck.jobs.compare.goal import Goal
        from onnxcheck.jobs.compare.original import OnnxOriginal
        from onnxcheck.jobs.compare.runner import CompareRunner
        from onnxcheck.jobs.steps.plan import Planner
        from onnxcheck.jobs.witnesses import add_witnesses
        from onnxcheck.search.space import InputSpace

        if module:
            from onnxcheck.jobs.compare.export.job import ExportJob

            options = dims or {}, shapes or {}, seed, names or {}, listed(outputs), mask, max_error
            return ExportJob(module, inputs, *options, Pair(*workers), settings).run(
                converted, started, settle
            )
        before = load(original, in_place=True)
        infer(before.model)
        graph = before.model.graph
        goal = Goal.of(graph, listed(outputs), mask, max_error)
        planner = Planner(
            before.model, inputs, dims or {}, shapes or {}, seed, settings, [original, converted]
        )
        try:
            after = load_converted(converted, before)
            signature = Signature(graph, after.model.graph, names or {})
            require_an_output(signature, goal)
        except InvalidModel as invalid:
            steps = planner.plan()
            samples = (
                steps.starts()
                if steps
                else gather_samples(before.model, inputs, dims=dims, shapes=shapes, seed=seed)
            )
            report = report_on_invalid(before, label_of(converted), invalid, Pair(*workers), samples, started)
            add_witnesses(report, samples, settings, goal.as_options(graph))
            return settle(report, before)
        pinned_dims = {**signature.fixed_dims(), **(dims or {})}
        pinned_shapes = {**signature.fixed_shapes(), **(shapes or {})}
        if steps := (planner if inputs else replace(planner, dims=pinned_dims)).plan():
            samples, pinned_shapes = steps.starts(), {**pinned_shapes, **steps.pinned()}
        elif inputs:
            samples = gather_samples(before.model, inputs, dims=dims, shapes=shapes, seed=seed)
        else:  # generated inputs must suit both models
            slots = signature.fixed_slots()
            samples = gather_samples(
                before.model, dims=pinned_dims, shapes=pinned_shapes, slots=slots, seed=seed
            )
        runner = CompareRunner(
            OnnxOriginal(before, workers[0]), after, signature, goal, Pair(*workers), settings, steps
        )
        report = runner.run(samples, InputSpace(before.model, pinned_dims, pinned_shapes, seed), started)
        return settle(report, before)
