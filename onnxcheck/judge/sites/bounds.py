"""Holds the results that a site really gave to the oracle's bounds: those of the original's nodes, or its own."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.backends.base import Value
from onnxcheck.findings import Note
from onnxcheck.graph.region import name_of
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.sites.failures import failed, off_by
from onnxcheck.judge.values import judge_values
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values

ROUNDS_MORE = Note(kind="accuracy", message="the converted nodes are equivalent, but round more")
_BACKENDS_FAULT = (
    "the converted nodes are equivalent, and the backend computes them wrongly; try `onnxcheck check`"
)


def by_originals_bounds(alignment: Alignment, site: Site, policy: Policy) -> Judgement:
    """Judges the converted result as if the original's nodes had given it."""
    expected, actual = alignment.results(site)
    judgement = judge_values(site.original, _by_name(alignment.inputs(site)), [expected], [actual], policy)
    if judgement.symptom:
        return failed(alignment, site, judgement.symptom)
    gross = thresholds.REDUCED_NO_BOUND_MAX_ERROR if site.narrowed else thresholds.GROSS_ERROR
    if judgement.status == "unjudged" and site.error > gross:
        return failed(alignment, site, off_by(site, "and no bound could be derived"))
    return judgement


def by_own_bounds(alignment: Alignment, site: Site, policy: Policy) -> Judgement:
    """Judges the backend alone, for converted nodes that are known to be the right function."""
    inputs = _by_name({value: alignment.given(value) for value in site.converted.inputs})
    actual = alignment.computed(site.converted.outputs[0])
    judgement = judge_values(site.converted, inputs, None, [actual], policy)
    return replace(judgement, cause=_BACKENDS_FAULT) if judgement.symptom else judgement


def second_opinion(alignment: Alignment, site: Site, policy: Policy, failure: Judgement) -> Judgement:
    """Asks whether the converted nodes are right in exact arithmetic.

    If they are, the fault is that of their rounding, which is only a note, or that of the backend.
    """
    inputs = _by_name({value: alignment.given(value) for value in site.converted.inputs})
    expected, _ = alignment.results(site)
    try:
        [exact] = right_values(site.converted, inputs)
    except (NoOracle, InvalidInputs):
        return failure
    original = alignment.from_same_inputs(site)
    if original is None or len(original.nodes) > thresholds.SITE_MAX_NODES:
        original = site.original
    given = {value: alignment.original[value] for value in original.inputs} | alignment.altered_inputs(site)
    if (
        judge_values(original, _by_name(given), [expected], [site.view.decode(exact)], policy).status
        != "pass"
    ):
        return failure
    if by_own_bounds(alignment, site, policy).status == "pass":
        return Judgement().noting(ROUNDS_MORE)
    return replace(failure, cause=_BACKENDS_FAULT)


def without_bounds(site: Site, gross: float) -> Judgement:
    """Judges a site that is too large for bounds. It fails above the error `gross`."""
    if site.error > gross:
        return Judgement.failed(off_by(site, "and no tensor inside matches one of the converted model's"))
    return Judgement.unjudged(
        Doubt.NOT_ALIGNED, f"not aligned; together these nodes differ by {site.error:.2g}"
    )


def is_unaligned(site: Site) -> bool:
    """Tells whether a site is too large for bounds. Shape arithmetic does not count."""
    size = sum(x.dtype != ir.DataType.INT64 for node in site.original.nodes for x in node.outputs[:1])
    return size > thresholds.SITE_MAX_NODES


def _by_name(tensors: Mapping[ir.Value, Value]) -> dict[str, Value]:
    return {name_of(value): data for value, data in tensors.items()}
