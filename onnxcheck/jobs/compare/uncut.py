"""Runs either model of a `compare` as users run it: whole, with no tensor exposed."""

from collections.abc import Mapping
from dataclasses import replace

from onnxcheck.align.control_flow import own_name
from onnxcheck.align.flat_graph import results
from onnxcheck.align.region_runner import learn_type
from onnxcheck.align.sameness import runs_once
from onnxcheck.align.trace import Trace
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outcome, Outputs
from onnxcheck.backends.worker import Worker
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.jobs.uncut_model import UncutModel


class UncutSample(UncutModel):
    """A model on the sample of a trace. Its random ops and Python kernels give what they gave there."""

    def __init__(self, loaded: Loaded, trace: Trace) -> None:
        self.feeds = {name: trace[value] for name, value in trace.inputs.items()}
        once = (node for node in trace.graph.nodes if runs_once(node) and node not in trace.graph.loops)
        self.recorded = {own_name(x): trace[x] for node in once for x in results(node) if x in trace}
        fed = [
            node
            for node in loaded.model.graph.all_nodes()
            if kernel_of(node) or any(value.name in self.recorded for value in node.outputs)
        ]
        for value in (value for node in fed for value in node.outputs):
            learn_type(value, self.recorded.get(name_of(value)))
        super().__init__(loaded, fed)

    def run_once(self, worker: Worker) -> Outcome:
        """Runs the model, and releases its session."""
        return worker.run(replace(self.job(self.feeds, self.recorded), key=None))

    def named(self, outcome: Outputs) -> Mapping[str, Value]:
        """Returns the model's outputs by name."""
        return dict(zip(self.output_names, outcome.values, strict=True))
