"""Judges a further sample with the sites of an earlier one, in sessions that last.

Every judge sees every site, as on any sample. What is saved is the search for pairs, the loading of each node, and
the ranking. If anything is amiss, the sample is aligned afresh.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxcheck import thresholds
from onnxcheck.align.signature import Rejected
from onnxcheck.align.stencil import Stencil
from onnxcheck.align.store import Store
from onnxcheck.backends.sessions import CAPACITY
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.goal import OutputMeter
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.sites import JudgedSite, judge_sites
from onnxcheck.judge.sites.site import SiteJudge
from onnxcheck.search.space import Feeds

_MOST_HELD = 4 * CAPACITY  # bytes of weights in one worker's sessions; beyond that, each sample loads them
_EXCUSES = ("deployed", "harmless")  # the notes of a site that has passed only for its small impact


class FurtherSamples:
    """The sites of the last sample that was aligned."""

    def __init__(
        self, aligned: AlignedSample, judged: Sequence[JudgedSite], judge: SiteJudge, comparison: Comparison
    ) -> None:
        self._aligned, self._judge, self._comparison = aligned, judge, comparison
        self._stencil = Stencil(aligned.alignment, runs_converted=True)
        self._vacuous = {each.value for each in judged if each.judgement.vacuous}
        self._errors = {each.value: each.site.error for each in judged}  # when their impacts were measured
        self._workers = comparison.pair.reference, comparison.pair.candidate
        for worker, weights in zip(self._workers, self._stencil.weights(), strict=True):
            worker.hold(weights + CAPACITY if weights <= _MOST_HELD else 0)  # with room for the whole model

    @staticmethod
    def can_follow(aligned: AlignedSample, judged: Sequence[JudgedSite]) -> bool:
        """Tells whether a sample is sound, and has sites that do not depend on its values."""
        alignment = aligned.alignment
        has_branches = bool(alignment.original.branches or alignment.converted.branches)
        return Stencil.fits(alignment) and not has_branches and all(map(_is_sound, judged))

    def close(self) -> None:
        """Frees the sessions."""
        for worker in self._workers:
            worker.release()
            worker.hold(0)

    def judged(self, sample: Sample, store: Store) -> tuple[AlignedSample, list[JudgedSite]] | None:
        """Returns the sample with its sites, none of which has an impact. None if it must be aligned afresh."""
        comparison, feeds = self._comparison, sample.feeds
        alignment = self._stencil.over(feeds, store) if self._is_taken_alike(feeds) else None
        if alignment is None or any(site.error == math.inf for site in alignment.sites.values()):
            return None
        original, converted = alignment.original, alignment.converted
        right = {name: original[original.outputs[name]] for name in self._aligned.meter.right}
        aligned = replace(
            self._aligned, alignment=alignment, meter=OutputMeter(comparison.goal, right, feeds)
        )
        got = aligned.decoded({name: converted[value] for name, value in converted.outputs.items()})
        if aligned.meter.error(got) == math.inf:  # it takes impacts to find the cause
            return None
        self._judge = self._judge.for_another_sample()
        judged = judge_sites(aligned, comparison.pair, self._judge, comparison.settings, ranks=False)
        # Zeros are equal to too much, so pairs that were made among them need not be the closest.
        has_woken = any(x.value in self._vacuous and not x.judgement.vacuous for x in judged)
        return (aligned, judged) if all(map(_is_sound, judged)) and not has_woken else None

    def take_grown(self, judged: Sequence[JudgedSite]) -> list[JudgedSite]:
        """Returns the sites whose error stands out from that with which they were ranked, and remembers it."""
        grown = [x for x in judged if x.site.error > thresholds.STANDS_OUT_FACTOR * self._errors[x.value]]
        self._errors |= {each.value: each.site.error for each in grown}
        return grown

    def _is_taken_alike(self, feeds: Feeds) -> bool:
        alignment, signature = self._aligned.alignment, self._comparison.signature
        if feeds.keys() != alignment.original.inputs.keys():
            return False
        try:
            views = signature.views(feeds)
        except Rejected:
            return False
        twins = (alignment.twins[value] for value in alignment.converted.inputs.values())
        return views == {twin.original.name: twin.view for twin in twins}


def _is_sound(judged: JudgedSite) -> bool:
    judgement = judged.judgement
    return judgement.status == "pass" and not any(note.kind in _EXCUSES for note in judgement.notes)
