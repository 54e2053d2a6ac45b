"""Takes a sample through the steps of a plan, and keeps each tensor for as long as a later step reads it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.graph.plan import Plan, Step
from onnxcheck.graph.region import name_of
from onnxcheck.graph.save import fits

#: Runs a step, and returns its results. The inputs are valid only during the call.
Visit = Callable[[Step, dict[str, Value]], list[Value]]
#: Is shown the tensors that a host holds, before the first step. The mapping stays up to date.
Preview = Callable[[Mapping[str, Value]], None]


class HostError(Exception):
    """The host has rejected the model's inputs, or a node that it runs itself, such as a Loop, its own."""


class Host(ABC):
    """Decides which step comes next."""

    plan: Plan

    @abstractmethod
    def run(
        self,
        feeds: Mapping[str, Value],
        visit: Visit,
        interrupt: Callable[[], None],
        preview: Preview | None = None,
    ) -> list[Value]:
        """Runs one sample, and returns the model's outputs.

        What `visit` raises ends the run and is raised here. On Ctrl-C, `interrupt` must unblock `visit`.
        `preview` is called only if the steps will come in the plan's order, once each.
        """


class PlainHost(Host):
    """The host of a plan in which every node belongs to a step. `other` takes the inputs that it has doubts about."""

    def __init__(self, plan: Plan, other: Callable[[], Host]) -> None:
        self.plan, self._other = plan, other

    def run(
        self,
        feeds: Mapping[str, Value],
        visit: Visit,
        interrupt: Callable[[], None],
        preview: Preview | None = None,
    ) -> list[Value]:
        """Runs the steps in their order."""
        graph = self.plan.model.graph
        defaults = (x for x in (*graph.inputs, *graph.outputs) if x.name not in feeds)
        tensors = {
            **{name_of(x): x.const_value.numpy() for x in defaults if x.const_value is not None},
            **feeds,
        }
        if not self._accepts(tensors):
            return self._other().run(feeds, visit, interrupt)
        if preview:
            preview(tensors)
        try:
            for step in self.plan.steps:
                self._take(step, tensors, visit)
        except KeyboardInterrupt:
            interrupt()
            raise
        return [tensors[name_of(value)] for value in graph.outputs]

    def _take(self, step: Step, tensors: dict[str, Value], visit: Visit) -> None:
        region, last_readers = step.region, self.plan.last_readers
        inputs = {name_of(value): tensors[name_of(value)] for value in region.inputs}
        if step.role == "python":  # read-only, as a session hands them to a kernel
            inputs = {name: np.broadcast_to(data, data.shape) for name, data in inputs.items()}
        results = visit(step, inputs)
        for value, data in zip(region.outputs, results, strict=True):
            if value in last_readers or value.is_graph_output():
                tensors[name_of(value)] = data
        for value in region.inputs:
            if last_readers[value] is region and not value.is_graph_output():
                del tensors[name_of(value)]

    def _accepts(self, tensors: Mapping[str, Value]) -> bool:
        graph = self.plan.model.graph
        for value in graph.inputs:
            data = tensors.get(name_of(value))
            if not (isinstance(data, np.ndarray) and value.dtype and data.dtype == value.dtype.numpy()):
                return False
            if not fits(value, data):
                return False
        # onnx-ir gives a constant's strings as bytes, and a runtime as text.
        constants = (x.const_value for x in (*graph.inputs, *graph.outputs) if x.const_value is not None)
        return all(tensor.dtype != ir.DataType.STRING for tensor in constants)
