"""What the number of threads does to a whole model: regions run on one, and the untouched model on all."""

from dataclasses import replace

from onnxcheck.backends.worker import Failure, Job, Outputs, Worker
from onnxcheck.numerics.distance import distance, identical

_ALIKE = 10  # two effects that are within this factor have one cause


def on_one_thread(worker: Worker, job: Job, outcome: Outputs) -> Outputs | None:
    """The model's results when it is loaded as regions are, if that alone changes them."""
    alone = worker.run(replace(job, key=None, whole=False))
    if isinstance(alone, Failure) or identical(alone.values, outcome.values):
        return None
    again = worker.run(replace(job, key=None))
    return alone if isinstance(again, Outputs) and identical(again.values, outcome.values) else None


def moves_as_much(worker: Worker, job: Job, effect: float) -> bool:
    """An op that quantises each thread's share of a batch on its own does that on a sound backend too."""
    outcome = worker.run(replace(job, key=None))
    if isinstance(outcome, Failure) or not (alone := on_one_thread(worker, job, outcome)):
        return False
    return distance(alone.values, outcome.values) > effect / _ALIKE
