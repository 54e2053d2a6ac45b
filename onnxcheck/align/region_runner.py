"""Runs regions of one model on one backend, with any Python kernels or traced ops run in this process."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.backends.batches import can_be_linked, start_batch, start_chain
from onnxcheck.backends.once import run_python_kernel
from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.pair import run_region
from onnxcheck.backends.placement import fell_back
from onnxcheck.backends.worker import Worker
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.graph import traced
from onnxcheck.graph.batch import Batch, Chain
from onnxcheck.graph.region import Region, name_of
from onnxcheck.numerics.dtypes import to_onnx


class RegionRunner:
    """Runs regions on a worker, and remembers which nodes it handed to another device."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.fallback: set[str] = set()  # the nodes whose latest run was not on the backend's own device

    def run(
        self, region: Region, read: Callable[[ir.Value], Value], *, keep: bool = False
    ) -> list[Value] | Failure:
        """Returns the region's outputs. `read` gives each input, and `keep` holds on to the session."""
        if traced.is_traced(region):
            return _replayed(region, read)
        inputs = {name_of(value): read(value) for value in region.inputs}
        for value in region.inputs:  # one may come from a node that could not run
            learn_type(value, inputs[name_of(value)])
        if not any(map(kernel_of, region.nodes)):
            outcome = self._run_on_worker(region, inputs, keep)
        elif len(region.nodes) == 1:
            outcome = run_python_kernel(region, inputs)
        else:
            return self._run_each_node(region, inputs, keep)
        return outcome if isinstance(outcome, Failure) else self._placed(region, outcome)

    def run_batch(self, batch: Batch, read: Callable[[ir.Value], Value]) -> list[list[Value]] | Failure:
        """Returns the outputs of each region, none of which has a Python kernel. The session is kept."""
        inputs = [{name_of(value): read(value) for value in region.inputs} for region in batch.regions]
        shares = start_batch(self.worker, batch, inputs, keep=True)()
        if isinstance(shares, Failure):
            return shares
        results = []
        for region, share in zip(batch.regions, shares, strict=True):
            values = self._placed(region, share) if share else self.run(region, read, keep=True)
            if isinstance(values, Failure):
                return values
            results.append(values)
        return results

    def _run_on_worker(self, region: Region, inputs: dict[str, Value], keep: bool) -> Outcome:
        """Has the worker read stored weights itself if it can. An error counts only if it needs no such link."""
        if self.worker.takes_links and can_be_linked(region):
            outcome = start_chain(self.worker, Chain([region]), inputs, keep=keep)()
            if isinstance(outcome, Outputs) or outcome.kind == "timeout":
                return outcome
        [outcome] = run_region([self.worker], region, inputs, keep=keep)
        return outcome

    def _placed(self, region: Region, outcome: Outputs) -> list[Value]:
        self.fallback.difference_update(region.node_names)
        self.fallback.update(fell_back(region, outcome))
        return outcome.values

    def _run_each_node(self, region: Region, inputs: dict[str, Value], keep: bool) -> list[Value] | Failure:
        known = {value: inputs[name_of(value)] for value in region.inputs}
        for single in region.single_nodes:
            values = self.run(single, known.__getitem__, keep=keep)
            if isinstance(values, Failure):
                return values
            for value, data in zip(single.outputs, values, strict=True):
                learn_type(value, data)
                known[value] = data
        return [known[value] for value in region.outputs]


def _replayed(region: Region, read: Callable[[ir.Value], Value]) -> list[Value] | Failure:
    try:
        return traced.replay(region, {value: read(value) for value in region.inputs})
    except traced.ReplayError as error:
        return Failure("error", str(error))


def learn_type(value: ir.Value, data: Value) -> None:
    """Gives an untyped value the type of its data.

    Inference knows nothing of a runtime's own ops, and a region must declare the types of its inputs.
    """
    if isinstance(data, np.ndarray) and value.type is None:
        value.type = ir.TensorType(ir.DataType(to_onnx(data.dtype)))
