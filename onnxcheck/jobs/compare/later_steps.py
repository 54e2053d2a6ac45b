"""Passes the steps of a loop whose sites behave as on a step that was aligned and judged in full."""

from collections.abc import Container, Sequence

import numpy as np

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.stencil import Stencil
from onnxcheck.align.store import Store
from onnxcheck.align.views import may_be_float
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.sites import quantization
from onnxcheck.judge.sites.site import SiteJudge, is_reduced


class LaterSteps:
    """The sites of the last step that was judged in full.

    Each site runs on every step. It is judged again unless it is narrowed, has passed, reads floats of the sizes
    that it read a step before, and has an error that does not stand out from those that it had.
    """

    def __init__(self, alignment: Alignment, judged: Sequence[JudgedSite], comparison: Comparison) -> None:
        self._stencil, self._policy = Stencil(alignment), comparison.policy
        self._workers = comparison.pair.reference, comparison.pair.candidate
        for worker, weights in zip(self._workers, self._stencil.weights(), strict=True):
            worker.release()
            worker.hold(weights)
        self._accepted = {
            x.value: x.site.error
            for x in judged
            if x.judgement.status == "pass" and x.site.unit and not x.judgement.vacuous
        }
        self._doubted = {x.value for x in judged if x.judgement.status != "pass"}
        self._sizes: dict[object, list[tuple[int, ...]]] = {}

    def close(self) -> None:
        """Frees the sessions."""
        for worker in self._workers:
            worker.release()
            worker.hold(0)

    def passes(self, sample: Sample, ledger: Ledger, blamed: Container[str]) -> bool:
        """Records a step in which nothing new is wrong. If anything is, it records nothing and returns false."""
        with Store() as store:
            alignment = self._stencil.over(sample.feeds, store)
            if alignment is None:
                return False
            judge, passed = SiteJudge(self._policy), []
            for value, site in alignment.sites.items():
                if site.copied or value in self._doubted or any(name in blamed for name in site.node_names):
                    continue
                judgement = (
                    Judgement()
                    if self._is_as_before(alignment, site)
                    else self._judge(alignment, site, judge)
                )
                if judgement.status != "pass" and not judgement.provisional:
                    return False
                passed.append((site, Judgement() if judgement.provisional else judgement))
        for site, judgement in passed:
            ledger.record(site.node_names, judgement)
        return True

    def _is_as_before(self, alignment: Alignment, site: Site) -> bool:
        [value], sizes = (
            site.converted.outputs,
            [np.shape(alignment.original[x]) for x in site.original.inputs],
        )
        before, self._sizes[value] = self._sizes.get(value, sizes), sizes
        limit = thresholds.STANDS_OUT_FACTOR * max(self._accepted.get(value, 0), site.unit)
        is_steered = (
            len(set(map(may_be_float, site.original.inputs))) > 1
        )  # as by a length, in a buffer of one size
        return value in self._accepted and sizes == before and not is_steered and site.error <= limit

    def _judge(self, alignment: Alignment, site: Site, judge: SiteJudge) -> Judgement:
        fits = quantization.fits(alignment, site) if is_reduced(site, self._policy) else []
        judgement, [value] = judge.judge(alignment, site, fits), site.converted.outputs
        if value in self._accepted and judgement.status == "pass":
            self._accepted[value] = max(self._accepted[value], site.error)
        return judgement
