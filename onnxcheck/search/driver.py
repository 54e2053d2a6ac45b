"""Runs a search: it proposes trials, has the scout run them, and hands the few that matter to the job.

From each sample, and from each trial that opens a new branch:

1. Branches are worked back to the inputs (`approach`).
2. Other masks and indices (`patterns`) and other sizes (`sizes`) are tried.
3. The other aims are worked back.
4. Categories (`categories`), the splits of trees (`splits`), and patterns and scales of floats (`patterns`) are tried.
5. Aims that are left are approached again, from the trial that came closest.

Where one side is code, `code` adds to the second and fourth step.

A job judges a trial node by node, which is slow, so it gets only those that meet an aim, are decisive, or on
which the outputs part much further than on the sample.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Protocol

from onnxcheck import thresholds
from onnxcheck.search.aims import Aim
from onnxcheck.search.approach import Approach
from onnxcheck.search.categories import category_trials
from onnxcheck.search.code import CodePatterns, CodeResizer
from onnxcheck.search.overflow import first_overflow
from onnxcheck.search.patterns import Patterns
from onnxcheck.search.scout import Scout
from onnxcheck.search.sizes import Resizer
from onnxcheck.search.space import InputSpace
from onnxcheck.search.splits import Splits
from onnxcheck.search.trial import Trial

_EXPONENTS = (4, 8, 14)  # of the scales that are tried, as powers of two


class Job(Protocol):
    """What a search needs from `check` or `compare`."""

    def aims(self) -> list[Aim]:
        """Returns what no sample has exercised yet. An aim is the same object from call to call."""

    def has_findings(self) -> bool:
        """Tells whether a fault is known. Outputs that differ then say nothing new."""

    def confirm(self, trial: Trial, met: Sequence[Aim], gap: float) -> bool:
        """Judges a trial, on which the outputs are `gap` apart, and returns whether that gave a finding or a note."""

    def saw(self, trial: Trial) -> None:
        """Takes a trial on which the whole models agree."""


class Search:
    """One search. It ends when nothing is left to try, or with the scout's `OutOfTime`."""

    def __init__(self, job: Job, space: InputSpace, scout: Scout, *, tries_scales: bool) -> None:
        self._job, self._space, self._scout = job, space, scout
        op_types = {node.op_type for side in scout.sides for node in side.loaded.model.graph.all_nodes()}
        is_code = any(side.code for side in scout.sides)
        self._patterns = (CodePatterns if is_code else Patterns)(space, op_types, always=tries_scales)
        self._resizer = (CodeResizer if is_code else Resizer)(space, scout)
        self.splits = Splits(self._resizer)
        self._starts: list[Trial] = []
        self._done: set[Aim] = set()  # met by a trial, whatever the job made of it
        self._closest: dict[Aim, tuple[float, Trial]] = {}

    def run(self, samples: Sequence[Trial]) -> None:
        """Searches on from these samples, which the job has judged."""
        self._starts = list(samples)
        for start in self._starts:  # which grows on the way
            self._work_back(start, start, [aim for aim in self._open_aims() if aim.way])
            self._try_each(chain(self._patterns.of_structure(start), self._resizer.trials(start)), start)
            self._work_back(start, start, [aim for aim in self._open_aims() if not aim.way])
            self._try_each(category_trials(self._resizer, start), start)
            self._try_each(chain(self.splits.trials(start), self._patterns.of_floats(start)), start)
            for direction in self._patterns.directions():
                self._try_scales(start, direction)
            for aim, (_, closest) in list(self._closest.items()):
                if closest is not start and aim.is_decisive and aim in self._open_aims():
                    self._work_back(closest, start, [aim])
            self._closest.clear()

    def overflow(self, largest: Mapping[str, float]) -> tuple[Trial, str] | None:
        """Returns the mildest scale of the first sample at which a tensor exceeds its `largest`, and the tensor."""
        return first_overflow(self._scout, self._patterns, self._starts[0], largest)

    def _open_aims(self) -> list[Aim]:
        aims = [aim for aim in self._job.aims() if aim not in self._done]
        return [aim for aim in aims if aim.is_decisive or not self._job.has_findings()]

    def _work_back(self, origin: Trial, start: Trial, aims: Sequence[Aim]) -> None:
        """Approaches each aim from `origin`, the nearest first."""
        distances = self._scout.distances(origin, aims)
        self._done.update(aim for aim in aims if not distances[aim] and not aim.is_decisive)
        self._note_closest(origin, distances)
        approach = Approach(self._space, self._scout, aims)
        for aim in sorted(aims, key=distances.__getitem__):
            if distances[aim] and aim in self._open_aims() and (trial := approach.towards(aim, origin)):
                self._consider(trial, start)

    def _try_each(self, trials: Iterator[Trial], start: Trial) -> None:
        while (not self._job.has_findings() or self._open_aims()) and (trial := next(trials, None)):
            self._consider(trial, start)

    def _try_scales(self, start: Trial, direction: int) -> None:
        """Finds the mildest scale at which the outputs part, and has the job judge that one first."""

        def parts(exponent: int) -> Trial | None:
            """Returns the trial if its outputs part or it is rejected, and None if all is well."""
            trial = self._patterns.scaled(start, direction * exponent)
            return (
                trial
                if trial and (self._scout.gap(trial) is None or self._stands_out(trial, start))
                else None
            )

        fine = 0
        for exponent in _EXPONENTS:
            if self._job.has_findings():
                return
            if not (extreme := parts(exponent)):
                fine = exponent
                continue
            mildest, bad = extreme, exponent
            while bad - fine > 1:
                middle = (fine + bad) // 2
                trial = parts(middle)
                fine, bad, mildest = (fine, middle, trial) if trial else (middle, bad, mildest)
            if self._consider(mildest, start):
                return
            # Ops that magnify rounding part the outputs early, and a fault may begin only later.
            last = self._patterns.scaled(start, direction * _EXPONENTS[-1])
            for trial in filter(None, dict.fromkeys([extreme, last])):
                if self._stands_out(trial, mildest):
                    self._consider(trial, start)
                    break
            return

    def _stands_out(self, trial: Trial, usual: Trial) -> bool:
        """Tells whether the outputs part much further on one trial than on another."""
        gap, known = self._scout.gap(trial), self._scout.gap(usual)
        if gap is None or known is None:
            return False
        return gap > max(thresholds.SEARCH_MIN_GAP, thresholds.SEARCH_GAP_FACTOR * known)

    def _consider(self, trial: Trial, start: Trial) -> bool:
        """Hands a trial to the job if it matters, and returns whether that gave a finding or a note."""
        gap = self._scout.gap(trial)
        if gap is None:
            return False
        distances = self._scout.distances(trial, self._open_aims())
        self._note_closest(trial, distances)
        met = [aim for aim, distance in distances.items() if not distance]
        self._done.update(met)
        if any(aim.way for aim in met) and len(self._starts) < thresholds.SEARCH_MAX_STARTS:
            self._starts.append(trial)
        decisive = [aim for aim in met if aim.is_decisive]
        is_suspect = not self._job.has_findings() and (trial.is_decisive or self._stands_out(trial, start))
        if decisive or is_suspect:
            return self._job.confirm(trial, decisive, gap)
        if gap != math.inf:
            self._job.saw(trial)
        return False

    def _note_closest(self, trial: Trial, distances: dict[Aim, float]) -> None:
        for aim, distance in distances.items():
            if distance < self._closest.get(aim, (math.inf, trial))[0]:
                self._closest[aim] = distance, trial
