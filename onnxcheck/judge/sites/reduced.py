"""Judges what a narrower type costs a site. A cost is a fault only if the type was put to the wrong use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.changes import settings_changed
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.sites import quantization
from onnxcheck.judge.sites.bounds import by_originals_bounds, by_own_bounds
from onnxcheck.judge.sites.failures import failed, off_by
from onnxcheck.judge.sites.quantization import Fit
from onnxcheck.numerics.dtypes import is_float_tensor
from onnxcheck.numerics.precision import Precision, format_of

_PRECISIONS: dict[str, Precision] = {"float32": "all-f32", "float16": "all-f16", "bfloat16": "all-bf16"}


def in_narrow_float(alignment: Alignment, site: Site, policy: Policy, *, is_same: bool) -> Judgement:
    """Holds a site to the bounds of its narrow type. `is_same` says that its function is the original's."""
    few_roundings = thresholds.NARROW_FLOAT_SITE_UNITS * site.narrowed.unit
    if site.error <= few_roundings or site.narrowed.name not in _PRECISIONS:
        return Judgement()
    if site.error > thresholds.GROSS_ERROR and (cause := _range_left(alignment, site)):
        return Judgement.failed(off_by(site, "which no rounding explains"), cause, provisional=True)
    if is_same:
        judgement = by_own_bounds(alignment, site, policy)
        return judgement if judgement.symptom else Judgement()
    narrow = replace(policy, candidate=_PRECISIONS[site.narrowed.name])
    judgement = (by_own_bounds if site.is_exported else by_originals_bounds)(alignment, site, narrow)
    # Those bounds allow for sums in the narrow type, so a changed attribute or weight is held to less.
    if not judgement.symptom and (site.is_exported or any(settings_changed(alignment, site))):
        explained = quantization.amplified(alignment, site, few_roundings)
        if site.error > explained:
            return failed(
                alignment, site, off_by(site, f"where {site.narrowed.name} explains {explained:.2g}")
            )
    return replace(judgement, notes=())  # they would say that a narrow type is less accurate


def quantized(
    alignment: Alignment, site: Site, policy: Policy, fits: Sequence[Fit], *, is_same: bool
) -> Judgement:
    """Holds a site to what its quantisation steps explain, and its ranges to the values that they get."""
    too_much_clipping = max(thresholds.CLIPPING_MAX_ERROR, thresholds.CLIPPING_MIN_SHARE * site.error)
    for fit in fits:
        if fit.clipping_error > too_much_clipping:
            return Judgement.failed(off_by(site, f"with {fit.clipped:.1%} of the values clipped"), str(fit))
    if is_same and np.size(alignment.results(site)[0]) < thresholds.PATTERN_MIN_ELEMENTS:
        # So few results say nothing of the spread of their codes, and one near zero has any relative error.
        judgement = by_own_bounds(alignment, site, policy)
        return judgement if judgement.symptom else Judgement()
    explained = quantization.unexplained_beyond(alignment, site, fits)
    wasteful = next((fit for fit in fits if fit.used and not fit.uses_its_codes), None)
    if wasteful and site.error > thresholds.CLIPPING_MAX_ERROR and explained is None:
        # One faint sample leaves most codes unused, so other samples may yet clear the site.
        symptom = off_by(site, f"with {wasteful.used:.1%} of the codes in use")
        return Judgement.failed(symptom, str(wasteful), provisional=True)
    if explained is None:
        return Judgement()
    judgement = failed(alignment, site, off_by(site, f"where the quantisation steps explain {explained:.2g}"))
    return replace(judgement, cause=judgement.cause or quantization.diagnosis(*alignment.results(site)))


def by_its_factor(alignment: Alignment, site: Site) -> Judgement:
    """Looks for a wrong factor in the results of packed weights that the oracle cannot read."""
    factor = quantization.wrong_factor(*alignment.results(site))
    if factor is None:
        return Judgement()
    cause = f"the result is {factor:.3g} times the original's, as from a wrong scale"
    return Judgement.failed(off_by(site, "and it follows the values"), cause, whatever_the_type=True)


def _range_left(alignment: Alignment, site: Site) -> str:
    """Says so if a tensor of the site overflows its type, or lies wholly where that type has few bits left."""
    for value in (x for node in site.converted.nodes for x in node.outputs if x in alignment.keys):
        data = alignment.computed(value)
        if not is_float_tensor(data) or data.dtype.name != site.narrowed.name:
            continue
        largest = float(np.abs(data).max(initial=0))
        if largest == np.inf:
            return f"a value inside overflows {site.narrowed.name}"
        if largest < format_of(data.dtype).smallest_normal:
            return f"its values underflow {site.narrowed.name}"
    return ""
