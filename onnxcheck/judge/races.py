"""Looks for races: runs a region again and again with all of a backend's threads, and judges the odd results.

They are held to the same bounds as any other result, so sums in another order pass.
"""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import Observation, run_region
from onnxcheck.backends.worker import Repeats, Worker
from onnxcheck.graph.region import Region, attribute_values
from onnxcheck.graph.shared_writes import SharedWrites, shared_writes
from onnxcheck.judge.judgement import Judgement
from onnxcheck.numerics.distance import identical

_GROWTH = 8  # of each batch of runs, so that a frequent race ends the search early


class Effort(NamedTuple):
    """The most runs, and the most seconds, that go into one search for a race."""

    runs: int
    seconds: float


ONCE = Effort(1, thresholds.RACE_SECONDS)
BRIEF = Effort(thresholds.OVERLAP_RUNS, thresholds.OVERLAP_SECONDS)
THOROUGH = Effort(thresholds.RACE_RUNS, thresholds.RACE_SECONDS)

Judge = Callable[[Observation], Judgement]


def repeat_on_threads(
    worker: Worker, seen: Observation, judge: Judge, effort: Effort, side: str = "actual"
) -> tuple[Observation, Judgement] | None:
    """Returns the first run with all threads that fails, if there is one.

    `seen` is a run that has passed, and `side` the field of it that is the worker's.
    """
    usual = getattr(seen, side)
    deadline, left, batch = time.monotonic() + effort.seconds, effort.runs, _GROWTH
    while isinstance(usual, Outputs) and left > 0 and (seconds := deadline - time.monotonic()) > 0:
        repeats = Repeats(min(batch, left), seconds, usual.values)
        [odd] = run_region([worker], seen.region, seen.inputs, repeats=repeats)
        if not (isinstance(odd, Outputs) and identical(odd.values, usual.values)):
            again = replace(seen, **{side: odd})  # type: ignore[arg-type]
            if (judgement := judge(again)).symptom:
                return again, judgement
        left, batch = left - batch, batch * _GROWTH
    return None


class RaceSearch:
    """Chooses which regions of one job are repeated, and keeps that within a budget.

    Like nodes share a kernel. So once one has passed, another is repeated only if far more of its writes meet.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._seconds = float(thresholds.RACE_JOB_SECONDS)
        self._passed: dict[Hashable, int] = {}  # the most shared writes that each kind of node has had
        self._failed: set[tuple[str, ...]] = set()  # the regions that have raced, by their nodes
        #: Whether threads may decide a result: a race was found, or the spec leaves the last write open.
        self.order_matters = False

    def judge(
        self, region: Region, inputs: Mapping[str, Value], observe: Callable[[], Observation], judge: Judge
    ) -> Judgement | None:
        """Returns the failure of a region that is right on one thread, and is worth repeating with several."""
        writes = self._untried_writes(region, inputs)
        if not writes or tuple(region.node_names) in self._failed:
            return None
        if self._seconds <= 0 or not self._worker.uses_threads:
            return None
        started = time.monotonic()
        effort = THOROUGH if any(each.kind == "indexed" for each in writes.values()) else BRIEF
        found = repeat_on_threads(self._worker, observe(), judge, effort)
        self._seconds -= time.monotonic() - started
        symptom = found and found[1].symptom
        if not (found and symptom) or symptom.wrong_side == "reference":
            self._passed |= {kind: each.number for kind, each in writes.items()}
            return None
        self._failed.add(tuple(region.node_names))
        self.order_matters = True
        return found[1]

    def _untried_writes(self, region: Region, inputs: Mapping[str, Value]) -> dict[Hashable, SharedWrites]:
        untried: dict[Hashable, SharedWrites] = {}
        for node in region.nodes:
            writes = shared_writes(node, inputs)
            if writes and writes.kind == "open":  # any winner is right, so a repeat has nothing to find
                self.order_matters = True
            elif writes:
                kind = node.op_type, node.outputs[0].dtype, str(attribute_values(node))
                if writes.number > thresholds.RACE_RETRY_FACTOR * self._passed.get(kind, 0):
                    untried[kind] = writes
        return untried
