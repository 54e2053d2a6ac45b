"""Tells which failures of a site on a searched sample are faults, as `judge/searched.py` does for regions."""

import math
from collections.abc import Callable

import numpy as np

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.changes import settings_changed
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.searched import OF_VALUES, strained_type
from onnxcheck.judge.sites.function import judge_function
from onnxcheck.numerics.dtypes import is_float_tensor
from onnxcheck.numerics.precision import format_of, unit_roundoff
from onnxcheck.search.trial import Strain


def range_left_by_site(
    alignment: Alignment, site: Site, judgement: Judgement, policy: Policy, strain: Strain
) -> str:
    """Returns the type whose range explains the failure of a site on a searched sample, or "" if it is a fault."""
    symptom = judgement.symptom
    if not symptom or symptom.kind not in OF_VALUES or site.failure:
        return ""
    if judgement.provisional or (site.narrowed.is_quantized and not judgement.whatever_the_type):
        return site.narrowed.name  # ranges were calibrated on other data than a search makes
    if strain is Strain.NONE or _holds_another_constant(alignment, site):
        return ""
    if site.is_exported and judgement.whatever_the_type and strain is Strain.DEGENERATE:
        return ""  # the sides differ in float64, whose range values of the usual scale do not leave
    made = (value for node in site.converted.nodes for value in node.outputs if value in alignment.keys)
    tensors = [*map(alignment.given, site.converted.inputs), *map(alignment.computed, made)]
    strained = strained_type(tensors, policy.candidate)
    if not strained and symptom.kind != "special" and not site.narrowed:
        return ""
    sameness = judge_function(alignment, site)
    if sameness.answer == "different":  # unless float64 itself has overflowed
        return strained if sameness.gap == math.inf else ""
    if sameness.answer == "same" and not strained:  # single elements have underflowed
        return next((x.dtype.name for x in tensors[::-1] if is_float_tensor(x)), "")
    return strained or ("" if sameness.obstacle else site.narrowed.name)


def has_no_witness(
    alignment: Alignment, site: Site, impact: float | None, gap: float, of_rounding: Callable[[], float]
) -> bool:
    """Tells whether the outputs of a searched sample show nothing of a site that differs.

    `gap` is that of the whole conversion. `impact` is that of the site alone, if it could be measured, and says
    nothing where the fault lies in which branch is taken. An impact includes the site's sound rounding and what
    later nodes make of that, so a faint one must stand out from `of_rounding`, which measures those alone.
    """
    rounding = thresholds.WITNESS_MIN_UNITS * unit_roundoff(np.float32)
    if site.failure or gap <= rounding:
        return not site.failure
    if impact is None or impact > thresholds.SEARCH_MIN_GAP or not site.error or _steers(alignment, site):
        return False
    return impact <= rounding or impact <= thresholds.STANDS_OUT_FACTOR * of_rounding()


def _steers(alignment: Alignment, site: Site) -> bool:
    """Tells whether a site's result has a part in the condition of a branch, in either model."""
    for trace, region in ((alignment.original, site.original), (alignment.converted, site.converted)):
        conditions = (trace.graph.behind(branch.condition, ()) for branch in trace.branches.values())
        if any(region.nodes[-1] in condition.nodes for condition in conditions):
            return True
    return False


def _holds_another_constant(alignment: Alignment, site: Site) -> bool:
    """Tells whether a setting has changed, although the site's type could have held every constant."""
    made = [x.const_value.numpy() for x in site.converted.constants if x.const_value is not None]
    formats = [format_of(data.dtype) for data in made if is_float_tensor(data)]
    given = (x.const_value.numpy() for x in site.original.constants if x.const_value is not None)
    for data in (np.abs(x.astype(np.float64)) for x in given if is_float_tensor(x) and x.size == 1):
        if data.any() and any(not held.smallest_normal <= data.item() <= held.largest for held in formats):
            return False
    return any(change.kind != "weight" for change in settings_changed(alignment, site))
