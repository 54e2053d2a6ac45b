"""Has every site of one sample judged, and measures the impacts that the judgements and the ranking need."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.breakdown import broken_sites
from onnxcheck.align.trace import Trace
from onnxcheck.backends.pair import Pair
from onnxcheck.jobs.compare.impact import ImpactMeter
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.closeness import rounds
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.sites import quantization
from onnxcheck.judge.sites.deployed import Deployed, judge_deployed, slight_departures
from onnxcheck.judge.sites.failures import swapped_branches
from onnxcheck.judge.sites.quantization import Fit
from onnxcheck.judge.sites.site import SiteJudge, is_reduced, weigh
from onnxcheck.numerics.distance import distance

#: Returns a site's judgement as it is, or a pass in its place.
Excuse = Callable[[Site, Judgement], Judgement]


@dataclass(frozen=True)
class JudgedSite:
    """A site, and all that one sample has shown of it."""

    value: ir.Value  # the converted tensor in which it ends
    site: Site
    judgement: Judgement
    fits: list[Fit]
    impact: float | None  # None if it was not measured
    is_unranked: bool = False  # it adds error, but too little to be among those whose impact is measured


def judge_sites(
    aligned: AlignedSample,
    pair: Pair,
    judge: SiteJudge,
    settings: Settings,
    excuse: Excuse | None = None,
    *,
    ranks: bool = True,
) -> list[JudgedSite]:
    """Returns the sites in the converted model's order. With --fail-fast, they end at the first that fails.

    A searched sample comes with an `excuse`, and is judged as written only. Without `ranks`, only the sites that
    fail get an impact.
    """
    alignment, policy = aligned.alignment, judge.policy
    fits, judgements = dict[Site, list[Fit]](), dict[Site, Judgement]()
    for site in alignment.sites.values():
        fits[site] = quantization.fits(alignment, site) if is_reduced(site, policy) else []
        judgements[site] = judge.judge(alignment, site, fits[site])
        if excuse:
            judgements[site] = excuse(site, judgements[site])
        if settings.fail_fast and judgements[site].symptom and not is_reduced(site, policy):
            break

    judgements |= {
        site: swapped_branches() for site in judgements if site.converted.outputs[0] in aligned.swapped
    }
    judgements |= _after_another_function(alignment, judgements, policy)
    deployed = {
        site: Deployed(site, x) if excuse else _as_deployed(alignment, site, x, policy)
        for site, x in judgements.items()
    }
    judgements = {each.site: each.judgement for each in deployed.values()}
    fits = {each.site: fits[site] for site, each in deployed.items()}

    # Every site that is wrong gets its impact, however many others there are.
    stand_ins = _stand_ins(alignment, list(judgements))
    wrong = {x for site, judgement in judgements.items() if judgement.symptom for x in stand_ins[site]}
    measurable = [site for site in judgements if stand_ins[site] == [site]]
    ranked, unranked = _to_rank(alignment, [site for site in measurable if ranks and site not in wrong])
    if broken_sites(alignment):  # a model that cannot run has no outputs to measure them at
        wrong, ranked, unranked = set(), [], set()
    meter = ImpactMeter(alignment, aligned.meter, pair, partial(settings.tell, "impacts"))
    impacts = meter.of_errors([*(site for site in measurable if site in wrong), *ranked])
    of_zero_signs = meter.of_zero_signs([site for site in measurable if judgements[site].zero_sign])
    judgements |= slight_departures(list(deployed.values()), impacts)

    judged = []
    for value, site in list(alignment.sites.items())[: len(judgements)]:
        impact = max((impacts[x] for x in stand_ins[site] if x in impacts), default=None)
        judgement = weigh(judgements[site], site, policy, impact, of_zero_signs.get(site))
        judged.append(JudgedSite(value, site, judgement, fits[site], impacts.get(site), site in unranked))
        if settings.fail_fast and judgement.symptom and not judgement.provisional:
            break
    return judged


def with_ranks(
    aligned: AlignedSample, judged: Sequence[JudgedSite], pair: Pair, settings: Settings
) -> list[JudgedSite]:
    """Adds their impacts to sites that were judged without `ranks`, and are in no loop."""
    ranked, unranked = _to_rank(aligned.alignment, [each.site for each in judged if each.impact is None])
    meter = ImpactMeter(aligned.alignment, aligned.meter, pair, partial(settings.tell, "impacts"))
    impacts = meter.of_errors(ranked)
    return [replace(x, impact=impacts.get(x.site, x.impact), is_unranked=x.site in unranked) for x in judged]


def _to_rank(alignment: Alignment, sites: Sequence[Site]) -> tuple[list[Site], set[Site]]:
    """Returns the sites that add the most error, and those that add too little to be among them."""
    lossy = sorted((site for site in sites if _adds_error(alignment, site)), key=lambda site: -site.error)
    return lossy[: thresholds.MAX_RANKED_SITES], set(lossy[thresholds.MAX_RANKED_SITES :])


def _as_deployed(alignment: Alignment, site: Site, judgement: Judgement, policy: Policy) -> Deployed:
    """Returns a quantised site as a default session computes it, and any other as it is."""
    is_quantized = is_reduced(site, policy) and site.narrowed.is_quantized and site.error < math.inf
    if is_quantized and not judgement.whatever_the_type:
        return judge_deployed(alignment, site, judgement)
    return Deployed(site, judgement)


def _after_another_function(
    alignment: Alignment, judgements: Mapping[Site, Judgement], policy: Policy
) -> dict[Site, Judgement]:
    """Sets aside the failures of quantised ranges that come after a wrong site.

    A quantiser calibrates on what the wrong site gives, so its ranges need not suit the original's values.
    """
    trace, tainted, excused = alignment.converted, set[ir.Value](), {}
    for site, judgement in judgements.items():
        made = (value for node in site.converted.nodes for value in node.outputs)
        follows = not tainted.isdisjoint([*site.converted.inputs, *made])
        if follows or judgement.whatever_the_type or (judgement.symptom and not is_reduced(site, policy)):
            tainted.update(site.converted.outputs, _steered_by(trace, site.converted.outputs[0]))
        is_about_a_range = (
            site.narrowed.is_quantized and site.error < math.inf and not judgement.whatever_the_type
        )
        if follows and judgement.symptom and is_about_a_range:
            excused[site] = Judgement("unjudged", "its range was calibrated after a site that is wrong")
    return excused


def _steered_by(trace: Trace, value: ir.Value) -> list[ir.Value]:
    """Returns what depends on a tensor without reading it: the results of its loop, and the branch that it picks."""
    nodes = [node for branch in trace.branches.values() if branch.condition is value for node in branch.nodes]
    if (producer := value.producer()) and producer in trace.graph.loops:
        nodes.append(trace.graph.loops[producer])
    return [result for node in nodes for result in node.outputs]


def _stand_ins(alignment: Alignment, sites: list[Site]) -> dict[Site, list[Site]]:
    """Returns for each site those whose impact counts for it: itself, or in a loop's body, the loop's results.

    The list is empty if there is no result to carry to the outputs.
    """
    loops = alignment.original.graph.loops
    ending_in: dict[ir.Node, list[Site]] = defaultdict(list)
    for site in sites:
        ending_in[site.original.nodes[-1]].append(site)
    found = {}
    for site in sites:
        loop = loops.get(site.original.nodes[-1])
        carriers = ending_in[loop] if loop else [site]
        found[site] = [] if any(each.failure for each in carriers) else carriers
    return found


def _adds_error(alignment: Alignment, site: Site) -> bool:
    """Tells whether a site loses precision of its own. One that only moves already rounded values does not."""
    if not site.narrowed or not site.error:
        return False
    if not site.converted.inputs or site.error == math.inf or rounds(site.original, site.original.outputs[0]):
        return True
    if alignment.twins[site.converted.inputs[0]].view.is_plain:
        return True
    expected, actual = alignment.results(site)
    return distance(site.view.decode(site.view.encode(expected)), actual) > 0
