"""Keeps what the search for a remedy needs of each sample, in case --max-error or a gate turns out to be missed."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxcheck.align.pairing import Pairing
from onnxcheck.align.store import Store
from onnxcheck.backends.base import Value
from onnxcheck.findings import Remedy
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.remedy import Hybrid, Names, find_kept, names_to_keep, vetted
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.scoreboard import Scoreboard, token_figures
from onnxcheck.jobs.steps.decoding import Decoding
from onnxcheck.judge.figures import TokenTally


class _Measured(NamedTuple):
    error: float  # of the worst output
    hybrid: Hybrid
    feeds: Mapping[str, Value]


class _Text(NamedTuple):
    """A prompt with the tokens that were generated, read in one step."""

    hybrid: Hybrid
    logits: str
    steps: int


class Budget:
    """The loss that the user accepts, and the samples that were measured against it."""

    def __init__(self, comparison: Comparison, board: Scoreboard) -> None:
        self._comparison, self._board = comparison, board
        self._max_error, self._gates = comparison.goal.max_error, comparison.settings.gates
        self._samples: list[_Measured] = []  # the worst first
        self._texts: list[_Text] = []
        self._impacts: dict[Names, float] = {}
        self._pairing: Pairing | None = None

    def add_sample(
        self, aligned: AlignedSample, judged: Sequence[JudgedSite], error: float, feeds: Mapping[str, Value]
    ) -> None:
        """Takes a sample whose worst output has this error."""
        self._samples.append(_Measured(error, Hybrid(aligned), feeds))
        self._samples.sort(key=lambda sample: -sample.error)
        self._pairing = self._pairing or Pairing.of(aligned.alignment)
        for each in judged:
            if each.impact is not None and each.site.narrowed:
                names = names_to_keep(each.site)
                self._impacts[names] = max(self._impacts.get(names, 0.0), each.impact)

    def remedy(self) -> tuple[Remedy | None, str]:
        """Returns nodes to keep in float, and what the user must know."""
        if not self._impacts:
            return None, ""
        if self._max_error is not None and self._samples[0].error <= self._max_error and not self._gates:
            return None, "the nodes as written meet --max-error; it is a default session that misses it"
        if self._gates and self._board.steps and not self._read_texts():
            return (
                None,
                "a remedy for the figures of a loop needs a model that can read all its tokens in one step",
            )
        hybrids = [sample.hybrid for sample in self._samples]
        kept = find_kept(hybrids, self._impacts, self._shortfall)
        goal = " and ".join(["--max-error"] * (self._max_error is not None) + self._gates.as_options()[::2])
        found = None if kept is None else self._measured(kept)
        return vetted(found, hybrids[0], self._comparison.models[0].node_names, goal)

    def _read_texts(self) -> bool:
        """Aligns each text as one step. A causal decoder gives it the scores that it gives step by step."""
        assert self._board.steps
        for loop, tally in zip(self._board.steps.plan.loops, self._board.steps.tallies, strict=False):
            assert isinstance(loop, Decoding)
            feeds = loop.all_at_once(np.array(tally.right).T[:, :-1])
            if feeds is None or loop.decoder.logits not in self._comparison.goal.outputs:
                return False
            with Store() as store:
                aligned, _ = self._comparison.align(Sample("the text", feeds.copy, []), store, self._pairing)
                if aligned.meter.right[loop.decoder.logits].shape[1:-1] < (len(tally.right),):
                    return False
                self._texts.append(_Text(Hybrid(aligned), loop.decoder.logits, len(tally.right)))
        return bool(self._texts)

    def _shortfall(self, kept: tuple[Names, ...], limit: float) -> float:
        self._comparison.settings.tell("remedy")
        worst = self._gates.shortfall(self._figures(kept)) if self._gates else 0.0
        for sample in self._samples:
            if self._max_error is None or worst > limit:
                break
            error = sample.hybrid.meter.error(sample.hybrid.outputs(set(kept)))
            worst = max(worst, error / self._max_error if self._max_error else math.inf if error else 0)
        return worst

    def _figures(self, kept: tuple[Names, ...]) -> dict[str, float]:
        if not self._texts:
            figures = self._board.figures.blank()
            for _, hybrid, feeds in self._samples:
                figures.add(hybrid.meter.right, hybrid.outputs(set(kept)), feeds)
            return figures.lowest()
        tallies = [TokenTally() for _ in self._texts]
        for (hybrid, name, steps), tally in zip(self._texts, tallies, strict=True):
            if (got := hybrid.outputs(set(kept)).get(name)) is None:
                return {}
            for position in range(-steps, 0):
                tally.add(hybrid.meter.right[name][:, position], got[:, position])
        return token_figures(tallies)

    def _measured(self, kept: tuple[Names, ...]) -> Remedy:
        hybrids = [sample.hybrid for sample in self._samples]
        return Remedy(
            nodes=list(dict.fromkeys(name for site in kept for name in site)),
            relative_error=max(hybrid.meter.error(hybrid.outputs(set(kept))) for hybrid in hybrids),
            weight_share=hybrids[0].weight_share(kept),
            figures=self._figures(kept) if self._gates else {},
        )
