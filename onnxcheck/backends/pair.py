"""The reference and the candidate, given the same region and the same inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outcome
from onnxcheck.backends.program import Scratch
from onnxcheck.backends.worker import Job, Repeats, Worker
from onnxcheck.graph.region import Region, name_of
from onnxcheck.graph.save import fitting_shape


@dataclass(frozen=True)
class Observation:
    """What the reference (`expected`) and the candidate (`actual`) made of one region."""

    region: Region
    inputs: Mapping[str, Value]
    expected: Outcome
    actual: Outcome

    @property
    def failed(self) -> bool:
        return isinstance(self.expected, Failure) or isinstance(self.actual, Failure)


@dataclass(frozen=True)
class Pair:
    """The two backends of a job."""

    reference: Worker
    candidate: Worker

    def observe(self, region: Region, inputs: Mapping[str, Value], *, keep: bool = False) -> Observation:
        return Observation(
            region, inputs, *run_region([self.reference, self.candidate], region, inputs, keep=keep)
        )

    def reset(self) -> None:
        self.reference.restart()
        self.candidate.restart()

    def interrupt(self) -> None:
        self.reference.interrupt()
        self.candidate.interrupt()


@dataclass(frozen=True)
class Solo:
    """A candidate with no reference, which leaves the right values to the oracle."""

    candidate: Worker
    reference: None = None

    def observe(self, region: Region, inputs: Mapping[str, Value]) -> Observation:
        [actual] = run_region([self.candidate], region, inputs)
        return Observation(region, inputs, Failure("unsupported", "there is no reference"), actual)


def run_region(
    workers: list[Worker],
    region: Region,
    inputs: Mapping[str, Value],
    *,
    keep: bool = False,
    repeats: Repeats | None = None,
) -> list[Outcome]:
    """Runs on all the workers at the same time. With `keep`, they may hold on to the session.

    With `repeats` the region is loaded as a whole model is, and so runs on all threads.
    """
    feeds = {name_of(value): inputs[name_of(value)] for value in region.inputs}
    key = (region, *(str(fitting_shape(x, feeds[name_of(x)])) for x in region.inputs)) if keep else None
    with Scratch() as scratch:
        job = Job(
            cache(lambda: scratch.of_region(region, feeds)),
            feeds,
            key,
            whole=bool(repeats),
            outputs=len(region.outputs),
            repeats=repeats,
        )
        started = [worker.start(job) for worker in workers]
        return [outcome() for outcome in started]
