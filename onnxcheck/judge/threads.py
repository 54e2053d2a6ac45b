"""Finds out what the number of threads does to a whole model. Its parts run on one, and it runs on all."""

from dataclasses import replace

from onnxcheck import thresholds
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.numerics.distance import distance, identical

ONE_THREAD = {"threads": "1"}


def on_one_thread(worker: Worker, job: Job, outcome: Outputs, *, steady: bool = True) -> Outputs | None:
    """Returns the model's results on one thread, if that alone changes them.

    With `steady`, a second run on all threads must repeat the first, so that chance is not taken for threads.
    """
    with worker.configured(ONE_THREAD if worker.takes_threads else {}):
        alone = worker.run(replace(job, key=None, whole=False))
    if isinstance(alone, Failure) or identical(alone.values, outcome.values):
        return None
    if not steady:
        return alone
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
