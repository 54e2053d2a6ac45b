"""Keeps what the search for a remedy needs of each sample, in case --max-error turns out to be exceeded."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from onnxcheck.findings import Remedy
from onnxcheck.jobs.compare.remedy import Hybrid, Names, find_remedy, names_to_keep, vetted
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.settings import Settings


class _Measured(NamedTuple):
    error: float  # of the worst output
    hybrid: Hybrid


class Budget:
    """The error that the user accepts, and the samples that were measured against it."""

    def __init__(self, max_error: float) -> None:
        self._max_error = max_error
        self._samples: list[_Measured] = []  # the worst first
        self._impacts: dict[Names, float] = {}

    def add_sample(self, aligned: AlignedSample, judged: Sequence[JudgedSite], error: float) -> None:
        """Takes a sample whose worst output has this error."""
        self._samples.append(_Measured(error, Hybrid(aligned)))
        self._samples.sort(key=lambda sample: -sample.error)
        for each in judged:
            if each.impact is not None and each.site.narrowed:
                names = names_to_keep(each.site)
                self._impacts[names] = max(self._impacts.get(names, 0.0), each.impact)

    def remedy(self, node_names: Set[str], settings: Settings) -> tuple[Remedy | None, str]:
        """Returns nodes to keep in float, and what the user must know. `node_names` are the original's own."""
        if not self._impacts:
            return None, ""
        if self._samples[0].error <= self._max_error:
            return None, "the nodes as written meet --max-error; it is a default session that misses it"
        hybrids = [sample.hybrid for sample in self._samples]
        found = find_remedy(hybrids, self._impacts, self._max_error, lambda: settings.tell("remedy"))
        return vetted(found, hybrids[0], node_names)
