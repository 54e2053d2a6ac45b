"""The verdict on one site, from its own error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
from msgspec import structs

from onnxcheck.align.changes import changes, draw_changed, settings_changed
from onnxcheck.align.trace import draws
from onnxcheck.align.walk import Site, Walk
from onnxcheck.backends.base import Value
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.findings import Note, Status, Symptom
from onnxcheck.graph.region import name_of
from onnxcheck.judge import quantization
from onnxcheck.judge.against_oracle import outline
from onnxcheck.judge.screen import screen
from onnxcheck.judge.values import Policy, judge_region
from onnxcheck.numerics.distance import distance, pairs
from onnxcheck.numerics.dtypes import is_float
from onnxcheck.numerics.precision import Precision
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values

_LARGEST = 96  # nodes: a site beyond this was not aligned, and bounds that long would prove nothing
_GROSS, _GROSS_REDUCED = 1e-2, 0.5  # relative errors at which such a site is wrong all the same
_PRECISIONS: dict[str, Precision] = {"float32": "all-f32", "float16": "all-f16", "bfloat16": "all-bf16"}
_ROUNDINGS = 4  # units of a narrow float that need no closer look

# docs/compare.md states these too.
_MARGIN = 4  # times the error that a quantised site's steps explain
_CALIBRATED = 0.15  # the relative error by clipping that a calibration may accept
_FEW_CODES = 1 / 8  # of those that the type has
_FEW_CODES_IMPACT = 0.05


@dataclass
class Ruling:
    status: Status = "pass"
    symptom: Symptom | None = None
    cause: str = ""
    reason: str = ""
    notes: list[Note] = field(default_factory=list)
    clipped: float | None = None
    few_codes: bool = False  # the symptom is that these inputs leave most codes unused
    uses_codes: bool = False  # and these do not


def is_reduced(site: Site, policy: Policy) -> bool:
    """Whether the site's error is judged by what it does to the outputs."""
    return bool(site.narrowed) and not site.failure and (policy.atol, policy.rtol) == (None, None)


def rule(walk: Walk, site: Site, policy: Policy) -> Ruling:
    """At equal precision, or by fixed tolerances."""
    node = site.converted.nodes[-1]
    if draws(node):
        return _rule_random(walk, site)
    if failure := site.failure:
        if failure.kind == "unsupported":
            return Ruling("unsupported", reason=failure.message)
        symptom = Symptom(kind=failure.kind, wrong_side="candidate", message=failure.message)
        return _failed(walk, site, symptom)
    if site.copied:
        return Ruling("python" if kernel_of(node) else "pass")
    ruling = _held_to_bounds(walk, site, policy)
    if ruling.symptom and ruling.symptom.kind == "value" and (policy.atol, policy.rtol) == (None, None):
        return _second_opinion(walk, site, policy, ruling)
    if ruling.status == "pass" and len(site.original.nodes) == len(site.converted.nodes) == 1:
        for change in settings_changed(walk, site):
            if "'s weight" in change:
                ruling.notes.append(_note("unexercised", f"{change}, to no effect on these inputs"))
    return ruling


def rule_reduced(walk: Walk, site: Site, policy: Policy, impact: float) -> Ruling:
    """An error that the new type does not explain is a finding if it reaches the outputs, and else a note."""
    expected, actual = walk.results(site)
    fits = list(quantization.fits(walk, site))
    if site.error == math.inf:
        ruling = _rule_special(walk, site, expected, actual)
    elif _is_unaligned(site):
        ruling = _rule_unaligned(walk, site, _GROSS_REDUCED)
    elif site.narrowed.is_quantized:
        ruling = _rule_quantized(walk, site, fits, impact)
    elif site.error > _ROUNDINGS * site.narrowed.unit and (held := _PRECISIONS.get(site.narrowed.name)):
        ruling = _rule_narrow(walk, site, replace(policy, candidate=held))
    else:
        ruling = Ruling()
    if ruling.symptom and impact <= min(site.narrowed.unit, 2.0**-8):
        told = f"{ruling.cause or ruling.symptom.message}, but that does not reach the outputs"
        ruling = Ruling(notes=[_note("harmless", told)])
    return replace(
        ruling,
        clipped=max((fit.clipped for fit in fits), default=None),
        uses_codes=all(fit.used >= _FEW_CODES for fit in fits),
    )


def _rule_random(walk: Walk, site: Site) -> Ruling:
    if not (changed := draw_changed(walk, site)):
        return Ruling("random")
    symptom = Symptom(kind="value", wrong_side="candidate", message="it draws from another distribution")
    return Ruling("fail", symptom, "; ".join(changed))


def _rule_narrow(walk: Walk, site: Site, policy: Policy) -> Ruling:
    """The bounds of a narrow float allow for sums in that type, so a setting that changed is held to less."""
    ruling = replace(_held_to_bounds(walk, site, policy), notes=[])
    if not ruling.symptom and any(settings_changed(walk, site)):
        explained = quantization.amplified(walk, site, _ROUNDINGS * site.narrowed.unit)
        if site.error > explained:
            return _failed(walk, site, _off_by(site, f"where {site.narrowed.name} explains {explained:.2g}"))
    return ruling


def _held_to_bounds(walk: Walk, site: Site, policy: Policy) -> Ruling:
    expected, actual = walk.results(site)
    if _is_unaligned(site) and (policy.atol, policy.rtol) == (None, None):
        close = screen(site.original, site.original.outputs[0], expected, actual, 2.0**-24)
        return Ruling() if close else _rule_unaligned(walk, site, _GROSS)
    judgement = judge_region(site.original, _by_name(walk.inputs(site)), [expected], [actual], policy)
    if judgement.symptom:
        return _failed(walk, site, judgement.symptom)
    if judgement.status == "unjudged" and site.error > (_GROSS_REDUCED if site.narrowed else 10 * _GROSS):
        return _failed(walk, site, _off_by(site, "and no bound could be derived"))
    return Ruling(judgement.status, reason=judgement.reason, notes=judgement.notes)


def _second_opinion(walk: Walk, site: Site, policy: Policy, ruling: Ruling) -> Ruling:
    """The converted nodes may be right in exact arithmetic. Then their rounding is at fault, or the backend."""
    if _is_unaligned(site):
        return ruling
    inputs = _by_name({value: walk.given(value) for value in site.converted.inputs})
    expected, actual = walk.results(site)
    try:
        [exact] = right_values(site.converted, inputs)
    except (NoOracle, InvalidInputs):
        return ruling
    if distance(expected, site.view.decode(exact)) > site.error / 8:
        return ruling
    if judge_region(site.converted, inputs, None, [site.view.encode(actual)], policy).status == "pass":
        return Ruling(notes=[_note("accuracy", "the converted nodes are equivalent, but round more")])
    cause = "the converted nodes are equivalent, and the backend computes them wrongly; try `onnxcheck check`"
    return replace(ruling, cause=cause)


def _rule_special(walk: Walk, site: Site, expected: Value, actual: Value) -> Ruling:
    for right, got in pairs(expected, actual):
        if right is None or got is None or right.shape != got.shape:
            message = f"the shape is {outline(actual)}, and should be {outline(expected)}"
            return _failed(walk, site, Symptom(kind="shape", wrong_side="candidate", message=message))
        if right.dtype != got.dtype:
            message = f"the type is {got.dtype}, and should be {right.dtype}"
            return _failed(walk, site, Symptom(kind="dtype", wrong_side="candidate", message=message))
        if is_float(right.dtype) and (wrong := np.isfinite(right) != np.isfinite(got)).any():
            message = f"{wrong.sum():,} of {wrong.size:,} elements are finite on one side only"
            symptom = Symptom(kind="special", wrong_side="candidate", message=message)
            if (largest := np.abs(right[wrong]).max()) < math.inf and np.isinf(site.view.encode(right)).any():
                return Ruling("fail", symptom, f"values up to {largest:.3g} overflow {site.narrowed.name}")
            ruling = _failed(walk, site, symptom)
            return replace(
                ruling, cause=ruling.cause or f"a value inside leaves the range of {site.narrowed.name}"
            )
    return _failed(
        walk, site, Symptom(kind="special", wrong_side="candidate", message="its NaN or infinities differ")
    )


def _rule_quantized(walk: Walk, site: Site, fits: list[quantization.Fit], impact: float) -> Ruling:
    for fit in fits:
        if fit.clipping_error > max(_CALIBRATED, site.error / 2):
            return Ruling("fail", _off_by(site, f"with {fit.clipped:.1%} of the values clipped"), str(fit))
        if 0 < fit.used < _FEW_CODES and impact > _FEW_CODES_IMPACT and site.error > _CALIBRATED:
            symptom = _off_by(site, f"with {fit.used:.1%} of the codes in use")
            return Ruling("fail", symptom, str(fit), few_codes=True)
    # What clipping does to the result is known. What it does through an input is only estimated.
    known = sum(fit.clipping_error for fit in fits if fit.of_result)
    clipping = min(_CALIBRATED, math.hypot(*(fit.clipping_error for fit in fits if not fit.of_result)))
    for steps in quantization.explained_errors(walk, site):
        if site.error <= known + _MARGIN * (explained := math.hypot(clipping, steps)):
            return Ruling()
    ruling = _failed(walk, site, _off_by(site, f"where the quantisation steps explain {explained:.2g}"))
    return replace(ruling, cause=ruling.cause or quantization.diagnosis(*walk.results(site)))


def _rule_unaligned(walk: Walk, site: Site, gross: float) -> Ruling:
    if site.error > gross:
        return Ruling("fail", _off_by(site, "and no tensor inside matches one of the converted model's"))
    return Ruling("unjudged", reason=f"not aligned; together these nodes differ by {site.error:.2g}")


def _is_unaligned(site: Site) -> bool:
    return (
        sum(x.dtype != ir.DataType.INT64 for node in site.original.nodes for x in node.outputs[:1]) > _LARGEST
    )


def _off_by(site: Site, detail: str) -> Symptom:
    error = site.error if math.isfinite(site.error) else None
    message = f"its own relative error is {site.error:.2g}, {detail}"
    return Symptom(kind="value", wrong_side="candidate", message=message, relative_error=error)


def _failed(walk: Walk, site: Site, symptom: Symptom) -> Ruling:
    if symptom.wrong_side == "unknown":  # the original is what the converted model should equal
        symptom = structs.replace(symptom, wrong_side="candidate")
    return Ruling("fail", symptom, "; ".join(changes(walk, site)[:3]))


def _note(kind: str, message: str) -> Note:
    return Note(kind=kind, message=message)


def _by_name(tensors: Mapping[ir.Value, Value]) -> dict[str, Value]:
    return {name_of(value): data for value, data in tensors.items()}
