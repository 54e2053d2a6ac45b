"""Runs a whole model on one step after another, in one session."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.load import Loaded
from onnxcheck.jobs.uncut_model import UncutModel
from onnxcheck.search.space import Feeds

#: Gives the outputs of one step. Both go by the names and the types of the reference's model.
Stepper = Callable[[Feeds], Feeds | Failure]


@contextmanager
def stepping(loaded: Loaded, worker: Worker) -> Iterator[Stepper]:
    """Yields the model's stepper, and releases its session afterwards."""

    def step(feeds: Feeds) -> Feeds | Failure:
        outcome = worker.run(model.job(feeds, {}))
        return (
            outcome
            if isinstance(outcome, Failure)
            else dict(zip(model.output_names, outcome.values, strict=True))
        )

    with UncutModel(loaded) as model:
        yield step
    worker.release()
