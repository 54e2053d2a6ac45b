"""Says why a converted model whose every site is right is far off as a whole, or has new NaN."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.changes import settings_changed
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.numerics.distance import is_exact
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.report.words import count

_ORDERING = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK")


class Reason(NamedTuple):
    """A cause in words, and the nodes that it is about."""

    text: str
    nodes: list[str]


def reason_for(alignment: Alignment, judged: Sequence[JudgedSite], output: ir.Value, error: float) -> Reason:
    """Returns what makes most of the `error` in one output of the converted model."""
    behind = set(alignment.converted.graph.behind(output, ()).nodes)
    sites = [each for each in judged if each.value.producer() in behind]
    if wrong := [each for each in sites if each.judgement.symptom and not each.judgement.provisional]:
        return Reason("this site is wrong", max(wrong, key=lambda each: each.impact or 0).site.node_names)
    if drawn := [each.site for each in sites if each.judgement.status == "random" and each.site.error]:
        return Reason("the two sides draw other random numbers", drawn[0].node_names)
    if _size(alignment, output) * thresholds.STANDS_OUT_FACTOR < error:
        text = "the backend rounds each uncut model at other places; node by node they are much closer"
        return Reason(text, [])
    steepest, summed = _magnifying_site(alignment, sites, error), _added_up(sites)
    # An impact includes what later nodes make of an error, so impacts may explain it alone.
    explained = thresholds.STANDS_OUT_FACTOR * math.hypot(*(each.impact or 0 for each in sites)) >= error
    if steepest and (op_type := steepest.named.nodes[-1].op_type) in _ORDERING:
        text = f"{op_type} puts nearly equal values in another order, and so selects others"
        return Reason(text, steepest.node_names)
    if steepest and not (summed and explained):
        return Reason(f"{op_type} magnifies the small differences in its inputs", steepest.node_names)
    return summed or Reason("differences in rounding grow from site to site", [])


def origin_of_special_values(alignment: Alignment, judged: Sequence[JudgedSite]) -> Reason:
    """Returns the first site whose error alone makes a NaN or an infinity, or else the one that has the first."""
    for site in (each.site for each in judged if each.impact == math.inf):
        changed = "; ".join(change.description for change in settings_changed(alignment, site))
        rounded = f"its result is rounded to {site.narrowed.name or 'another value'}"
        return Reason(f"{changed or rounded}, which a later node turns into NaN or infinity", site.node_names)
    broken = (site for x, site in alignment.sites.items() if alignment.drift(x) == math.inf > site.error)
    return Reason("the errors of earlier sites add up to this", next((x.node_names for x in broken), []))


def _magnifying_site(alignment: Alignment, sites: Sequence[JudgedSite], error: float) -> Site | None:
    """Returns the site in which the models part most suddenly, if there is one that stands out."""
    sizes = {each.value: _size(alignment, each.value) for each in sites}

    def arriving(site: Site) -> float:
        before = (sizes.get(value, 0.0) for value in site.converted.inputs)
        return max([*before, site.error, site.unit, unit_roundoff(np.float32)])

    def growth(each: JudgedSite) -> float:
        return sizes[each.value] / arriving(each.site)

    large = [each for each in sites if sizes[each.value] * thresholds.MAGNIFYING_FACTOR >= min(error, 1)]
    steepest = max(large, key=growth, default=None)
    return steepest.site if steepest and growth(steepest) >= thresholds.MAGNIFYING_FACTOR else None


def _added_up(sites: Sequence[JudgedSite]) -> Reason | None:
    narrowed = [each for each in sites if each.site.narrowed and each.impact]
    if not narrowed:
        return None
    worst = max(narrowed, key=lambda each: each.impact or 0)
    types = " or ".join(sorted({each.site.narrowed.name for each in narrowed}))
    text = f"the errors of {count(len(narrowed), 'site')} in {types} add up, most of all here"
    return Reason(text if narrowed[1:] else f"one site in {types} loses that much", worst.site.node_names)


def _size(alignment: Alignment, value: ir.Value) -> float:
    """Returns a tensor's drift, at most 1. A share of unequal elements counts as the L2 error that it causes."""
    drift = min(alignment.drift(value), 1.0)
    return math.sqrt(drift) if is_exact(alignment.original[alignment.twins[value].original]) else drift
