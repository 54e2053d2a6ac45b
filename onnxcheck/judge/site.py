"""Judges one site of `compare`: whether the converted nodes compute what the original's do.

| the site | is judged by |
|---|---|
| at equal precision, or with --atol or --rtol | `_at_equal_precision`: the bounds of a region |
| in float16, bfloat16, or float32 from float64 | `_in_narrow_float`: the bounds of that type |
| in integers or 8-bit floats | `_quantized`: its steps, which `quantization` measures |

In the last two, `weigh` then drops a fault that does not reach the model's outputs.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from msgspec import structs

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.changes import Change, changes, draw_changed, settings_changed
from onnxcheck.align.sameness import draws
from onnxcheck.backends.base import Value
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.findings import Kind, Note, Symptom
from onnxcheck.graph.region import name_of
from onnxcheck.judge import quantization, symptoms
from onnxcheck.judge.closeness import differ_by_rounding
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.quantization import Fit
from onnxcheck.judge.values import judge_values
from onnxcheck.numerics.distance import pairs
from onnxcheck.numerics.dtypes import is_float
from onnxcheck.numerics.precision import Precision
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values

_PRECISIONS: dict[str, Precision] = {"float32": "all-f32", "float16": "all-f16", "bfloat16": "all-bf16"}
_SHOWN_CHANGES = 3


def is_reduced(site: Site, policy: Policy) -> bool:
    """Tells whether a site is judged as one at reduced precision."""
    return bool(site.narrowed) and not site.failure and not policy.has_tolerances


def judge_site(alignment: Alignment, site: Site, policy: Policy, fits: Sequence[Fit]) -> Judgement:
    """Judges a site by its own error. `fits` says how its values lie on their quantised ranges, if it has any."""
    if not is_reduced(site, policy):
        judgement = _at_equal_precision(alignment, site, policy)
    elif site.error == math.inf:
        judgement = _with_other_special_values(alignment, site)
    elif _is_unaligned(site):
        judgement = _without_bounds(site, thresholds.REDUCED_NO_BOUND_MAX_ERROR)
    elif site.narrowed.is_quantized:
        judgement = _quantized(alignment, site, fits)
    else:
        judgement = _in_narrow_float(alignment, site, policy)
    if judgement.status == "pass" and all(
        map(kernel_of, site.converted.nodes)
    ):  # no backend had a part in it
        return Judgement("python")
    return replace(judgement, fallback=frozenset(site.node_names)) if alignment.fell_back(site) else judgement


def weigh(
    judgement: Judgement, site: Site, policy: Policy, impact: float | None, of_zero_signs: float | None
) -> Judgement:
    """Takes into account what the site's error, and the signs of its zeros, do to the model's outputs.

    An impact of None was not measured. That is not zero, and excuses nothing.
    """
    if judgement.zero_sign and of_zero_signs is not None and of_zero_signs > thresholds.NO_BOUND_MAX_ERROR:
        return _failed_with(judgement.zero_sign, [])
    if impact is None or not (judgement.symptom and is_reduced(site, policy)):
        return judgement
    passed = Judgement(fallback=judgement.fallback)
    if judgement.provisional and impact <= thresholds.FEW_CODES_MIN_IMPACT:
        return passed
    if impact <= min(site.narrowed.unit, thresholds.HARMLESS_MAX_IMPACT):
        message = f"{judgement.cause or judgement.symptom.message}, but that does not reach the outputs"
        return passed.noting(Note(kind="harmless", message=message))
    return judgement


def _at_equal_precision(alignment: Alignment, site: Site, policy: Policy) -> Judgement:
    last = site.converted.nodes[-1]
    if draws(last):
        changed = draw_changed(alignment, site)
        return (
            _failed_with(_symptom("value", "it draws from another distribution"), changed)
            if changed
            else Judgement("random")
        )
    if site.failure and site.failure.kind == "unsupported":
        return Judgement("unsupported", site.failure.message)
    if site.failure:
        return _failed(alignment, site, symptoms.of_failure(site.failure, "candidate"))
    if site.copied:
        return Judgement()
    if _is_unaligned(site) and not policy.has_tolerances:
        is_close = differ_by_rounding(
            site.original, site.original.outputs[0], *alignment.results(site), policy
        )
        return Judgement() if is_close else _without_bounds(site, thresholds.NO_BOUND_MAX_ERROR)
    judgement = _held_to_bounds(alignment, site, policy)
    if judgement.symptom and judgement.symptom.kind == "value" and not policy.has_tolerances:
        return _second_opinion(alignment, site, policy, judgement)
    if judgement.status == "pass" and len(site.original.nodes) == len(site.converted.nodes) == 1:
        weights = (x.description for x in settings_changed(alignment, site) if x.kind == "weight")
        return judgement.noting(
            *(Note(kind="unexercised", message=f"{x}, to no effect on these inputs") for x in weights)
        )
    return judgement


def _in_narrow_float(alignment: Alignment, site: Site, policy: Policy) -> Judgement:
    """Holds a site to the bounds of its narrow type.

    Those allow for sums in that type, so a site with a changed attribute or weight is held to less.
    """
    few_roundings = thresholds.NARROW_FLOAT_SITE_UNITS * site.narrowed.unit
    if site.error <= few_roundings or site.narrowed.name not in _PRECISIONS:
        return Judgement()
    judgement = _held_to_bounds(alignment, site, replace(policy, candidate=_PRECISIONS[site.narrowed.name]))
    if not judgement.symptom and any(settings_changed(alignment, site)):
        explained = quantization.amplified(alignment, site, few_roundings)
        if site.error > explained:
            return _failed(
                alignment, site, _off_by(site, f"where {site.narrowed.name} explains {explained:.2g}")
            )
    return replace(judgement, notes=())  # they would say that a narrow type is less accurate


def _quantized(alignment: Alignment, site: Site, fits: Sequence[Fit]) -> Judgement:
    """Holds a site to what its quantisation steps explain, and its ranges to the values that they get."""
    too_much_clipping = max(thresholds.CLIPPING_MAX_ERROR, thresholds.CLIPPING_MIN_SHARE * site.error)
    for fit in fits:
        if fit.clipping_error > too_much_clipping:
            return Judgement.failed(_off_by(site, f"with {fit.clipped:.1%} of the values clipped"), str(fit))
    explained = quantization.unexplained_beyond(alignment, site, fits)
    wasteful = next((fit for fit in fits if fit.used and not fit.uses_its_codes), None)
    if wasteful and site.error > thresholds.CLIPPING_MAX_ERROR and explained is None:
        # One faint sample leaves most codes unused, so other samples may yet clear the site.
        symptom = _off_by(site, f"with {wasteful.used:.1%} of the codes in use")
        return Judgement.failed(symptom, str(wasteful), provisional=True)
    if explained is None:
        return Judgement()
    judgement = _failed(
        alignment, site, _off_by(site, f"where the quantisation steps explain {explained:.2g}")
    )
    return replace(judgement, cause=judgement.cause or quantization.diagnosis(*alignment.results(site)))


def _held_to_bounds(alignment: Alignment, site: Site, policy: Policy) -> Judgement:
    """Judges the converted result as if the original's nodes had given it."""
    expected, actual = alignment.results(site)
    judgement = judge_values(site.original, _by_name(alignment.inputs(site)), [expected], [actual], policy)
    if judgement.symptom:
        return _failed(alignment, site, judgement.symptom)
    gross = thresholds.REDUCED_NO_BOUND_MAX_ERROR if site.narrowed else thresholds.GROSS_ERROR
    if judgement.status == "unjudged" and site.error > gross:
        return _failed(alignment, site, _off_by(site, "and no bound could be derived"))
    return judgement


def _second_opinion(alignment: Alignment, site: Site, policy: Policy, failure: Judgement) -> Judgement:
    """Asks whether the converted nodes are right in exact arithmetic.

    If they are, the fault is that of their rounding, which is only a note, or that of the backend.
    """
    inputs = _by_name({value: alignment.given(value) for value in site.converted.inputs})
    expected, actual = alignment.results(site)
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
    if judge_values(site.converted, inputs, None, [site.view.encode(actual)], policy).status == "pass":
        return Judgement().noting(
            Note(kind="accuracy", message="the converted nodes are equivalent, but round more")
        )
    cause = "the converted nodes are equivalent, and the backend computes them wrongly; try `onnxcheck check`"
    return replace(failure, cause=cause)


def _with_other_special_values(alignment: Alignment, site: Site) -> Judgement:
    """Describes a site whose error is infinite: its shape, its type, or its NaN and infinities differ."""
    expected, actual = alignment.results(site)
    if symptom := symptoms.of_form("", expected, actual, "candidate"):
        return _failed(alignment, site, symptom)
    for right, got in pairs(expected, actual):
        if right is None or got is None or not is_float(right.dtype):
            continue
        wrong = np.isfinite(right) != np.isfinite(got)
        if not wrong.any():
            continue
        symptom = _symptom(
            "special", f"{wrong.sum():,} of {wrong.size:,} elements are finite on one side only"
        )
        largest = np.abs(right[wrong]).max()
        if largest < math.inf and np.isinf(site.view.encode(right)).any():
            return Judgement.failed(symptom, f"values up to {largest:.3g} overflow {site.narrowed.name}")
        judgement = _failed(alignment, site, symptom)
        return replace(
            judgement, cause=judgement.cause or f"a value inside leaves the range of {site.narrowed.name}"
        )
    return _failed(alignment, site, _symptom("special", "its NaN or infinities differ"))


def _without_bounds(site: Site, gross: float) -> Judgement:
    if site.error > gross:
        return Judgement.failed(_off_by(site, "and no tensor inside matches one of the converted model's"))
    return Judgement.unjudged(
        Doubt.NOT_ALIGNED, f"not aligned; together these nodes differ by {site.error:.2g}"
    )


def _is_unaligned(site: Site) -> bool:
    """Tells whether a site is too large for bounds. Shape arithmetic does not count."""
    size = sum(x.dtype != ir.DataType.INT64 for node in site.original.nodes for x in node.outputs[:1])
    return size > thresholds.SITE_MAX_NODES


def _symptom(kind: Kind, message: str) -> Symptom:
    return Symptom(kind=kind, wrong_side="candidate", message=message)


def _off_by(site: Site, detail: str) -> Symptom:
    symptom = _symptom("value", f"its own relative error is {site.error:.2g}, {detail}")
    return structs.replace(symptom, relative_error=site.error if math.isfinite(site.error) else None)


def _failed(alignment: Alignment, site: Site, symptom: Symptom) -> Judgement:
    return _failed_with(symptom, changes(alignment, site)[:_SHOWN_CHANGES])


def _failed_with(symptom: Symptom, changed: Iterable[Change]) -> Judgement:
    if symptom.wrong_side == "unknown":  # the original is what the converted model should equal
        symptom = structs.replace(symptom, wrong_side="candidate")
    return Judgement.failed(symptom, "; ".join(change.description for change in changed))


def _by_name(tensors: Mapping[ir.Value, Value]) -> dict[str, Value]:
    return {name_of(value): data for value, data in tensors.items()}
