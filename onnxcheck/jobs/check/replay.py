"""Runs the instrumented model again on one backend, to learn what a change in the regions does to the outputs."""

from collections.abc import Callable, Mapping

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.backends.worker import Outputs, Worker
from onnxcheck.graph.plan import Step
from onnxcheck.jobs.check.host import Host, HostError
from onnxcheck.jobs.check.regions import Stop, Trace, as_declared
from onnxcheck.jobs.check.run_on import Result

#: Given a step, its inputs and its results, returns the results to pass on.
Change = Callable[[Step, Mapping[str, Value], list[Value]], list[Value]]


def replay(
    host: Host,
    pair: Pair,
    feeds: Mapping[str, Value],
    trace: Trace,
    worker: Worker,
    change: Change = lambda step, inputs, values: values,
) -> list[Value] | None:
    """None if the run does not get through. Random ops and Python kernels give what they gave before."""
    recorded = {step: iter(results) for step, results in trace.once.items()}

    def visit(step: Step, inputs: dict[str, Value]) -> Result:
        values = None
        if step.role != "checked":
            values = next(recorded.get(step, iter(())), None)
        else:
            for runner in dict.fromkeys([worker, pair.reference, pair.candidate]):
                [outcome] = run_region([runner], step.region, inputs, keep=True)
                if isinstance(outcome, Outputs):
                    values = change(step, inputs, as_declared(step.region, outcome.values))
                    break
        if values is None:
            raise Stop
        return Result(values, values)

    try:
        return host.run(feeds, visit, pair.interrupt)
    except (Stop, HostError):
        return None
