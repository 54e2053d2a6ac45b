"""Judges a quantised site as it will be deployed: a default session must give what its nodes say."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.deployed import deploy
from onnxcheck.findings import Note
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.sites import quantization, saturation
from onnxcheck.judge.sites.failures import symptom
from onnxcheck.numerics.distance import distance, finite_or_none

_CURE = (
    "Quantise with reduce_range=True or with uint8 weights (U8U8), or deploy with the session option "
    "session.x64quantprecision=1"
)
_SATURATES = f"its kernel saturates: this CPU adds pairs of uint8 x int8 products in 16 bits. {_CURE}"
_SATURATES_ELSEWHERE = Note(
    kind="saturation",
    message=f"uint8 x int8 kernels will saturate on x86 CPUs without VNNI, as with AVX2 alone. {_CURE}",
)
_FUSED_WRONGLY = (
    "the converted nodes are right, and the optimiser changes their result; try `onnxcheck check` on the "
    "converted model"
)


class Deployed(NamedTuple):
    """A site with the result of a default session, and its judgement."""

    site: Site
    judgement: Judgement
    rounding_share: float = 1.0  # of its error, that the nodes as written have too


def judge_deployed(alignment: Alignment, site: Site, as_written: Judgement) -> Deployed:
    """Puts a site's deployed result in the alignment, so that impacts and the ranking go by that.

    `as_written` is the site's judgement so far. A failure stands, unless saturation is its cause.
    """
    loss = saturation.expected_loss(alignment.converted, site.converted)
    may_saturate = loss * thresholds.SATURATION_ESTIMATE_FACTOR > site.error
    ask_oracle = may_saturate and saturation.has_integer_kernel(site.converted)
    deployment = deploy(alignment, site, ask_oracle=ask_oracle)
    if deployment is None:
        return Deployed(site, as_written)
    expected, _ = alignment.results(site)
    rounding = distance(expected, deployment.written)
    gap = distance(deployment.written, deployment.deployed)
    saturates = may_saturate and rounding < gap < loss * thresholds.SATURATION_ESTIMATE_FACTOR**2
    if as_written.status != "pass" and not (saturates and ask_oracle and as_written.symptom):
        return Deployed(site, as_written)

    site = alignment.with_result(site, deployment.deployed)
    if saturates:
        return _departed(site, rounding, _SATURATES, as_written)
    if gap > thresholds.DEPLOYED_SITE_MARGIN * rounding and _is_beyond_its_steps(alignment, site):
        return _departed(site, rounding, _FUSED_WRONGLY, as_written)
    is_cured = alignment.converted.runner.worker.spec.get("session.x64quantprecision") == "1"
    return Deployed(
        site, as_written.noting(_SATURATES_ELSEWHERE) if may_saturate and not is_cured else as_written
    )


def slight_departures(sites: Sequence[Deployed], impacts: Mapping[Site, float]) -> dict[Site, Judgement]:
    """Returns passes with a note for the sites that depart, if the model's own rounding drowns all of that."""
    departing = [each for each in sites if each.judgement.of_the_backend]
    if any(each.site not in impacts for each in departing):
        return {}
    total = math.hypot(*(impacts.get(each.site, 0) for each in sites))
    rounding = math.hypot(*(impacts.get(each.site, 0) * each.rounding_share for each in sites))
    if not total <= thresholds.DEPLOYED_MAX_GROWTH * rounding < math.inf:
        return {}
    passes = {}
    for site, failure, _ in departing:
        message = f"it adds little to the error of the outputs on these inputs, but {failure.cause}"
        passes[site] = Judgement(fallback=failure.fallback).noting(Note(kind="deployed", message=message))
    return passes


def _is_beyond_its_steps(alignment: Alignment, site: Site) -> bool:
    return quantization.unexplained_beyond(alignment, site, quantization.fits(alignment, site)) is not None


def _departed(site: Site, rounding: float, cause: str, as_written: Judgement) -> Deployed:
    message = (
        f"in a default session its own relative error is {site.error:.2g}, and as written {rounding:.2g}"
    )
    seen = structs.replace(symptom("value", message), relative_error=finite_or_none(site.error))
    failure = Judgement.failed(seen, cause, fallback=as_written.fallback, of_the_backend=True)
    return Deployed(site, failure, rounding / site.error if site.error > rounding else 1.0)
