"""Judges one site of `compare`: whether the converted nodes compute what the original's do.

Where a narrow type has a part, there are two questions, and `function` answers the first:

1. Is it the same function? That takes no tolerance of the narrow type.
2. Are the results that it really gave what its types explain?

| the site | its results are judged by |
|---|---|
| at equal precision, or with --atol or --rtol | `bounds`: as those of a region |
| the same, where the original is a PyTorch module | `exported`: by PyTorch's own error |
| in a narrower float | `reduced`: by the bounds of that type |
| in integers or 8-bit floats | `reduced`: by its steps and ranges, which `quantization` measures |

In the last two, `weigh` then drops a fault that does not reach the model's outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.changes import draw_changed, settings_changed
from onnxcheck.align.export.weights import has_other_weights
from onnxcheck.align.narrowing import EIGHT_BIT_UNIT
from onnxcheck.align.refine import Answer
from onnxcheck.align.sameness import draws
from onnxcheck.align.views import may_be_float
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.findings import Note
from onnxcheck.graph.region import Region
from onnxcheck.graph.traced import traced_call
from onnxcheck.judge import symptoms
from onnxcheck.judge.closeness import differ_by_rounding
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.sites import bounds, failures, reduced
from onnxcheck.judge.sites.exported import judge_exported
from onnxcheck.judge.sites.function import Sameness, judge_function
from onnxcheck.judge.sites.quantization import Fit
from onnxcheck.judge.values import vacuity


def is_reduced(site: Site, policy: Policy) -> bool:
    """Tells whether a site is judged as one at reduced precision."""
    return bool(site.narrowed) and not site.failure and not policy.has_tolerances


class SiteJudge:
    """Judges the sites of one sample. It remembers its answers, since aligning asks for some of them first."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._functions: dict[Region, Sameness] = {}  # by the converted nodes
        self._judgements: dict[Site, Judgement] = {}

    def for_another_sample(self) -> "SiteJudge":
        """Returns a judge of the same sites, which knows the answers that no input can change."""
        judge = SiteJudge(self.policy)
        judge._functions = {region: x for region, x in self._functions.items() if x.on_any_inputs}
        return judge

    def same_function(self, alignment: Alignment, site: Site) -> Answer:
        """Says whether a site's sides are the same function. Without a narrow type, its results show that."""
        if self._has_two_questions(alignment, site):
            return self._function(alignment, site).answer
        judgement = self.judge(alignment, site, [])
        return "different" if judgement.symptom else "open" if judgement.doubt else "same"

    def judge(self, alignment: Alignment, site: Site, fits: Sequence[Fit]) -> Judgement:
        """Judges a site by its own error. `fits` says how its values lie on their quantised ranges."""
        if site not in self._judgements:
            sameness = (
                self._function(alignment, site)
                if self._has_two_questions(alignment, site)
                else Sameness("open")
            )
            self._judgements[site] = _judge(alignment, site, self.policy, fits, sameness)
        return self._judgements[site]

    def _has_two_questions(self, alignment: Alignment, site: Site) -> bool:
        """Tells whether the function is judged apart: where a narrow type blurs it, or an attribute changed."""
        gave_results = not (site.failure or site.copied) and site.error < math.inf
        if not gave_results or self.policy.has_tolerances:
            return False
        if site.is_exported:
            is_random = any(map(draws, site.converted.nodes)) or any(
                traced_call(x).draws for x in site.original.nodes
            )
            return not is_random and (bool(site.unit) or has_other_weights(site.original, site.converted))
        return bool(site.unit) or any(x.kind == "attribute" for x in settings_changed(alignment, site))

    def _function(self, alignment: Alignment, site: Site) -> Sameness:
        if site.converted not in self._functions:
            self._functions[site.converted] = judge_function(alignment, site)
        return self._functions[site.converted]


def weigh(
    judgement: Judgement, site: Site, policy: Policy, impact: float | None, of_zero_signs: float | None
) -> Judgement:
    """Takes into account what the site's error, and the signs of its zeros, do to the model's outputs.

    An impact of None was not measured. That is not zero, and excuses nothing.
    """
    if judgement.zero_sign and of_zero_signs is not None and of_zero_signs > thresholds.NO_BOUND_MAX_ERROR:
        return failures.failed_with(judgement.zero_sign, [])
    if impact is None or judgement.whatever_the_type or not (judgement.symptom and is_reduced(site, policy)):
        return judgement
    passed = Judgement(fallback=judgement.fallback)
    if judgement.provisional and impact <= thresholds.FEW_CODES_MIN_IMPACT:
        return passed
    if impact <= min(site.narrowed.unit, thresholds.HARMLESS_MAX_IMPACT):
        message = f"{judgement.cause or judgement.symptom.message}, but that does not reach the outputs"
        return passed.noting(Note(kind="harmless", message=message))
    return judgement


def _judge(
    alignment: Alignment, site: Site, policy: Policy, fits: Sequence[Fit], sameness: Sameness
) -> Judgement:
    is_same = sameness.answer == "same" and bool(site.unit)  # float64 is held to more than that says
    if sameness.answer == "different" and not bounds.is_unaligned(site):
        judgement = failures.another_function(alignment, site, sameness)
    elif is_reduced(site, policy):
        judgement = _at_reduced_precision(alignment, site, policy, fits, is_same=is_same)
        has_few_bits = site.narrowed.unit > EIGHT_BIT_UNIT and not fits
        if judgement.status == "pass" and sameness.obstacle and has_few_bits:
            judgement = reduced.by_its_factor(alignment, site)
    else:
        judgement = _at_equal_precision(alignment, site, policy, is_same=is_same)
    if judgement.status == "pass":
        if all(map(kernel_of, site.converted.nodes)):  # no backend had a part in it
            return Judgement("python")
        judgement = judgement.noting(*_notes_on(sameness, site))
        if is_reduced(site, policy):
            judgement = replace(judgement, vacuous=vacuity(site.converted, alignment.results(site)[:1]))
    return replace(judgement, fallback=frozenset(site.node_names)) if alignment.fell_back(site) else judgement


def _at_equal_precision(alignment: Alignment, site: Site, policy: Policy, *, is_same: bool) -> Judgement:
    if draws(site.converted.nodes[-1]) and not site.is_exported:
        changed = [change.description for change in draw_changed(alignment, site)]
        symptom = failures.symptom("value", "it draws from another distribution")
        return failures.failed_with(symptom, changed) if changed else Judgement("random")
    if site.failure and site.failure.kind == "unsupported":
        return Judgement("unsupported", site.failure.message)
    if site.failure:
        return failures.failed(alignment, site, symptoms.of_failure(site.failure, "candidate"))
    if site.copied:
        return Judgement("random") if draws(site.converted.nodes[-1]) else Judgement()
    if site.is_exported:
        return judge_exported(alignment, site, policy, is_same=is_same)
    if bounds.is_unaligned(site) and not policy.has_tolerances:
        is_close = differ_by_rounding(
            site.original, site.original.outputs[0], *alignment.results(site), policy
        )
        return Judgement() if is_close else bounds.without_bounds(site, thresholds.NO_BOUND_MAX_ERROR)

    judgement = bounds.by_originals_bounds(alignment, site, policy)
    if is_same and (judgement.doubt or (judgement.symptom and judgement.symptom.wrong_side == "candidate")):
        own = bounds.by_own_bounds(alignment, site, policy)
        return own if own.symptom else Judgement().noting(bounds.ROUNDS_MORE)
    if judgement.symptom and judgement.symptom.kind == "value" and not policy.has_tolerances:
        return bounds.second_opinion(alignment, site, policy, judgement)
    if (
        judgement.status == "pass"
        and not is_same
        and len(site.original.nodes) == len(site.converted.nodes) == 1
    ):
        weights = (x.description for x in settings_changed(alignment, site) if x.kind == "weight")
        return judgement.noting(*map(_unexercised, weights))
    return judgement


def _at_reduced_precision(
    alignment: Alignment, site: Site, policy: Policy, fits: Sequence[Fit], *, is_same: bool
) -> Judgement:
    if site.error == math.inf:
        return failures.with_other_special_values(alignment, site)
    if bounds.is_unaligned(site) and not is_same:
        return bounds.without_bounds(site, thresholds.REDUCED_NO_BOUND_MAX_ERROR)
    if site.narrowed.is_quantized:
        if is_same and not may_be_float(site.original.outputs[0]):  # a share of unequal elements has no steps
            return Judgement()
        return reduced.quantized(alignment, site, policy, fits, is_same=is_same)
    return reduced.in_narrow_float(alignment, site, policy, is_same=is_same)


def _notes_on(sameness: Sameness, site: Site) -> list[Note]:
    if not site.unit:
        return [_unexercised(fault) for fault in sameness.faults if site.is_exported]
    if sameness.obstacle:
        held_to = f"the rounding of {site.narrowed.name or 'its type'}"
        return [
            Note(kind="coarse", message=f"a fault smaller than {held_to} could pass: {sameness.obstacle}")
        ]
    return [_unexercised(fault) for fault in sameness.faults]


def _unexercised(change: str) -> Note:
    return Note(kind="unexercised", message=f"{change}, to no effect on these inputs")
