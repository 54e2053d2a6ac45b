"""Runs the regions of a sample again on one backend, each on the results of those before it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import as_declared, name_of
from onnxcheck.jobs.check.host import Host, HostError
from onnxcheck.jobs.check.regions import Stop
from onnxcheck.jobs.check.sample_run import SampleRun
from onnxcheck.judge.closeness import rounds
from onnxcheck.judge.spread import Noise
from onnxcheck.judge.whole_model import ReplaySide

#: Given a step, its inputs and its results, returns the results to pass on.
Change = Callable[[Step, Mapping[str, Value], list[Value]], list[Value]]


@dataclass(frozen=True)
class Replayer:
    """Replays one sample. Random ops and Python kernels give what they gave the first time."""

    host: Host
    pair: Pair
    run: SampleRun

    def __call__(self, side: ReplaySide, noise: Noise | None) -> dict[str, Value] | None:
        """Replays on one side, with noise on every region's results or without."""

        def add_noise(step: Step, _: Mapping[str, Value], values: list[Value]) -> list[Value]:
            if noise is None:
                return values
            accepted = self.run.differences.get(step) or [0.0] * len(values)
            outputs = zip(step.region.outputs, values, accepted, strict=True)
            return [noise.add(data, gap, rounded=rounds(step.region, value)) for value, data, gap in outputs]

        return self.changed(self.pair.reference if side == "reference" else self.pair.candidate, add_noise)

    def changed(self, worker: Worker, change: Change) -> dict[str, Value] | None:
        """Returns the model's outputs by name, or None if the run does not get through.

        A region that `worker` cannot run goes to the other side.
        """
        recorded = {step: iter(results) for step, results in self.run.once.items()}

        def visit(step: Step, inputs: dict[str, Value]) -> list[Value]:
            if step.role != "checked":
                for values in recorded.get(step, ()):
                    return values
                raise Stop
            for runner in dict.fromkeys([worker, self.pair.reference, self.pair.candidate]):
                [outcome] = run_region([runner], step.region, inputs, keep=True)
                if isinstance(outcome, Outputs):
                    return change(step, inputs, as_declared(step.region, outcome.values))
            raise Stop

        try:
            outputs = self.host.run(self.run.sample.feeds, visit, self.pair.interrupt)
        except (Stop, HostError):
            return None
        return dict(zip(map(name_of, self.host.plan.model.graph.outputs), outputs, strict=True))
