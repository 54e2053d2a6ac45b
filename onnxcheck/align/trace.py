"""Holds what one model did on one sample: the nodes that ran, and every tensor that they made."""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxcheck.align.flat_graph import FlatGraph
from onnxcheck.align.region_runner import RegionRunner
from onnxcheck.align.store import Store
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.graph.batch import may_be_merged
from onnxcheck.graph.traced import call_of


@dataclass(frozen=True)
class Breakdown:
    """The first node of a model that could not run, and why."""

    node: ir.Node
    failure: Failure


@dataclass(frozen=True)
class Branch:
    """The way that an If took."""

    condition: ir.Value
    then: bool
    nodes: list[ir.Node]  # those of the branch, and last an Identity for each result


class MissingTensor(Exception):
    """A tensor has no value, since a node before it could not run."""


@dataclass(eq=False)
class Trace:
    """One model's run on one sample. `trace[value]` is a tensor's data. `recording.record` makes it."""

    graph: FlatGraph
    runner: RegionRunner  # runs parts of the graph again
    store: Store
    inputs: dict[str, ir.Value] = field(default_factory=dict)
    outputs: dict[str, ir.Value] = field(default_factory=dict)
    segments: list[list[ir.Node]] = field(default_factory=list)  # the nodes that ran together in one session
    borrowed: dict[ir.Value, ir.Value] = field(default_factory=dict)  # random results from the other model
    branches: dict[str, Branch] = field(default_factory=dict)  # by the name of the If
    carried: dict[ir.Node, list[ir.Value]] = field(default_factory=dict)  # by a loop's first iterations
    breakdown: Breakdown | None = None

    @property
    def has_detour(self) -> bool:
        """Whether an If was sent against its own condition, so that the model run whole goes another way."""
        return any(x.condition in self and bool(self[x.condition]) != x.then for x in self.branches.values())

    @property
    def ran_node_by_node(self) -> bool:
        """Whether its tensors are known not to depend on where its segments end."""
        is_apart = not any(may_be_merged(node) or call_of(node) for node in self.graph.nodes)
        return self.runner.worker.runs_node_by_node and is_apart

    def __contains__(self, value: ir.Value) -> bool:
        return value in self.store

    def __getitem__(self, value: ir.Value) -> Value:
        if value in self.store:
            return self.store[value]
        if value.const_value is not None:
            return value.const_value.numpy()
        if not self.graph.is_fixed(value):
            raise MissingTensor
        values = self.runner.run(self.graph.behind(value, ()), self.__getitem__)
        if isinstance(values, Failure):
            raise MissingTensor
        return values[0]
