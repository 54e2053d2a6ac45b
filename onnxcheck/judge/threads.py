"""Finds out what the number of threads does to a whole model. Its parts run on one, and it runs on all."""

from dataclasses import replace

from onnxcheck import thresholds
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.numerics.distance import distance, identical


def on_one_thread(worker: Worker, job: Job, outcome: Outputs) -> Outputs | None:
    """Returns the model's results when it is loaded as its parts are, if that alone changes them."""
    alone = worker.run(replace(job, key=None, whole=False))
    if isinstance(alone, Failure) or identical(alone.values, outcome.values):
        return None
    again = worker.run(replace(job, key=None))
    return alone if isinstance(again, Outputs) and identical(again.values, outcome.values) else None


def threads_move_as_much(worker: Worker, job: Job, effect: float) -> bool:
    """Tells whether threads move this backend's results by about `effect` too.

    An op that quantises each thread's share of a batch on its own does that on a sound backend.
    """
    outcome = worker.run(replace(job, key=None))
    if isinstance(outcome, Failure):
        return False
    alone = on_one_thread(worker, job, outcome)
    return (
        alone is not None
        and distance(alone.values, outcome.values) > effect / thresholds.THREADS_ALIKE_FACTOR
    )
