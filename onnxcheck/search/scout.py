"""Runs trials cheaply: whole models to see whether their outputs part, and watches to see what was reached."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.program import WholeModel
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.graph.save import weight_bytes
from onnxcheck.numerics.distance import distance, pairs
from onnxcheck.numerics.dtypes import Array, is_float_tensor
from onnxcheck.search.aims import Aim
from onnxcheck.search.space import Feeds
from onnxcheck.search.trial import Trial
from onnxcheck.search.watch import Watch

# One run may take this many times as long as the first did, with loading, and at least these seconds. A trial
# that makes a loop endless must not use up the budget.
_PATIENCE = 10
_LEAST_WAIT = 3.0
_KEPT_BYTES = 2 << 30  # of both sides' weights. Beyond that, only one is loaded at a time


class OutOfTime(Exception):
    """The search has used up its budget."""


@dataclass(frozen=True)
class Side:
    """A model on its backend, and how its inputs and outputs go with those of the first side."""

    loaded: Loaded
    worker: Worker
    encode: Callable[[Feeds], Feeds | None] = dict  # None if it is declared not to take such inputs
    decode: Callable[[Feeds], Feeds] = dict
    names: Mapping[str, str] = field(default_factory=dict)  # the first side's, of inputs that have others
    # Of a model that is code, for which `loaded` only stands in. It returns None for inputs that it fails on.
    code: Callable[[Feeds], Feeds | None] | None = None


class Scout(ExitStack):
    """Runs the trials of one search on two sides, of which the first is right. It raises `OutOfTime`."""

    def __init__(
        self, sides: Sequence[Side], first: Trial, deadline: float, on_run: Callable[[], None]
    ) -> None:
        super().__init__()
        self.sides, self._deadline, self._on_run = sides, deadline, on_run
        self.tried = self.discarded = 0
        self.takes_non_finite = False  # whether the first side's outputs may have NaN or infinities
        self._wholes = [self.enter_context(WholeModel(side.loaded)) for side in sides]
        self._sizes = [weight_bytes(side.loaded.model) for side in sides]
        self._first = first
        self._usual_seconds = 0.0
        self._watches: dict[tuple[int, bool], Watch] = {}
        self._gaps = WeakKeyDictionary[Trial, float | None]()
        self._seen = WeakKeyDictionary[Trial, None]()

    def gap(self, trial: Trial) -> float | None:
        """Returns how far apart the outputs are, or None if the first side rejects the trial."""
        if trial not in self._gaps:
            if trial is not self._first:
                self.gap(self._first)
            started = time.monotonic()
            self._gaps[trial] = self._measure(trial)
            self._usual_seconds = self._usual_seconds or time.monotonic() - started
            self.discarded += self._gaps[trial] is None
        return self._gaps[trial]

    def distances(self, trial: Trial, aims: Sequence[Aim]) -> dict[Aim, float]:
        """Returns how far a trial is from each aim."""
        found: dict[Aim, float] = {}
        for side in {aim.side for aim in aims}:
            own = [aim for aim in aims if aim.side == side]
            tensors = self.tensors(trial, side, [name for aim in own for name in aim.condition.tensors])
            found |= {aim: aim.condition.distance(tensors.get) for aim in own}
        return found

    def tensors(
        self, trial: Trial, side: int, names: Sequence[str], *, as_peaks: bool = False
    ) -> dict[str, Array]:
        """Returns at least those of these tensors that a model computes on a trial, or their peaks."""
        watch = self._watches.get((side, as_peaks))
        if watch is None or not watch.asked.issuperset(names):
            asked = {*names, *(watch.asked if watch else ())}
            watch = Watch(self.sides[side].loaded.model, asked, self.sides[side].worker, as_peaks=as_peaks)
            self._watches[side, as_peaks] = self.enter_context(watch)
        feeds = self.sides[side].encode(trial.feeds)
        return {} if feeds is None else watch.run(feeds, self._start_run(trial, side))

    def _measure(self, trial: Trial) -> float | None:
        feeds = self.sides[1].encode(trial.feeds)
        right = None if feeds is None else self._outputs(trial, 0, trial.feeds)
        if feeds is None or right is None:
            return None
        if not _is_finite(right) and _is_finite(trial.feeds):
            self.takes_non_finite |= not trial.steps
            if not self.takes_non_finite:
                return None
        got = self._outputs(trial, 1, feeds)
        if got is None:
            return math.inf
        return max((distance(right[name], data) for name, data in got.items()), default=math.inf)

    def _outputs(self, trial: Trial, number: int, feeds: Feeds) -> Feeds | None:
        side, whole = self.sides[number], self._wholes[number]
        if side.code:
            self._start_run(trial, number)
            return side.code(feeds)
        names = [name_of(value) for value in side.loaded.model.graph.outputs]
        patience, size = self._start_run(trial, number), self._sizes[number]
        key = whole if sum(self._sizes) <= _KEPT_BYTES else None
        outcome = side.worker.run(
            Job(whole.program, feeds, key, whole=True, patience=patience, outputs=len(names), size=size)
        )
        if not isinstance(outcome, Outputs):
            return None
        return side.decode(dict(zip(names, outcome.values, strict=True)))

    def _start_run(self, trial: Trial, side: int) -> float:
        """Counts a trial, and returns how many timeouts its run may take."""
        if trial.steps:  # the first sample shows what is usual
            self.gap(self._first)
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise OutOfTime
        self.tried += bool(trial.steps) and trial not in self._seen
        self._seen[trial] = None
        self._on_run()
        wait = min(left, _PATIENCE * self._usual_seconds) if self._usual_seconds else left
        return min(max(wait, _LEAST_WAIT) / self.sides[side].worker.timeout, 1)


def _is_finite(values: Mapping[str, Value]) -> bool:
    tensors = (x for value in values.values() for x, _ in pairs(value, value))
    return all(np.isfinite(x).all() for x in tensors if x is not None and is_float_tensor(x))
