"""Runs the converted model uncut on a worker that would be idle, while its sites are being found."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from onnxcheck.align.sameness import runs_once
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outcome, Outputs
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.jobs.uncut_model import UncutModel
from onnxcheck.numerics.distance import identical
from onnxcheck.threads import meanwhile


@dataclass(frozen=True)
class RunAhead:
    """A run that has been started, and its inputs."""

    feeds: Mapping[str, Value]
    outcome: Callable[[], Outcome]

    def outputs_for(self, feeds: Mapping[str, Value]) -> Outputs | None:
        """Waits for the run. Returns its outputs, unless it has failed or had other inputs than these."""
        outcome = self.outcome()
        is_same = self.feeds.keys() == feeds.keys() and all(
            identical(x, feeds[name]) for name, x in self.feeds.items()
        )
        return outcome if is_same and isinstance(outcome, Outputs) else None


@contextmanager
def running_ahead(
    loaded: Loaded, feeds: Mapping[str, Value], idle: Worker | None
) -> Iterator[RunAhead | None]:
    """Starts the run, unless there is no worker for it or the model needs recorded results."""
    if idle is None or any(map(runs_once, loaded.model.graph)):
        yield None
        return
    own = {name: feeds[name] for name in map(name_of, loaded.model.graph.inputs) if name in feeds}
    with UncutModel(loaded) as model:
        job = replace(model.job(own, {}), key=None)
        with meanwhile(partial(idle.run, job), idle.interrupt) as outcome:
            yield RunAhead(own, outcome)
