"""A region: the unit that runs on both backends and gets one verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"),
    *("BiasDropout", "BitmaskDropout", "BitmaskBiasDropout", "Sampling"),  # com.microsoft
}


@dataclass(frozen=True, eq=False)
class Region:
    """A view of some nodes of a model. It copies nothing, and must not be edited through.

    Nodes and values have names that are present and unique. Local functions are already inlined.
    """

    nodes: tuple[ir.Node, ...]  # in topological order
    inputs: tuple[ir.Value, ...]  # given at run time
    constants: tuple[ir.Value, ...]  # initializers and outputs of Constant nodes; each has a `const_value`
    outputs: tuple[ir.Value, ...]
    opsets: Mapping[str, int]

    @classmethod
    def carve(
        cls, nodes: Sequence[ir.Node], outputs: Iterable[ir.Value], opsets: Mapping[str, int]
    ) -> "Region":
        inside = set(nodes)
        needed = dict.fromkeys(
            value for node in nodes for value in operands(node) if value.producer() not in inside
        )
        return cls(
            nodes=tuple(nodes),
            inputs=tuple(value for value in needed if not is_constant(value)),
            constants=tuple(value for value in needed if is_constant(value)),
            outputs=tuple(outputs),
            opsets=opsets,
        )

    @classmethod
    def whole(cls, model: ir.Model) -> "Region":
        """All of a model's main graph."""
        return cls.carve(list(model.graph), model.graph.outputs, model.opset_imports)

    @cached_property
    def single_nodes(self) -> list["Region"]:
        needed = {*self.outputs, *(value for node in self.nodes for value in operands(node))}
        return [
            Region.carve([node], filter(needed.__contains__, node.outputs), self.opsets)
            for node in self.nodes
        ]

    @property
    def node_names(self) -> list[str]:
        return [name_of(node) for node in self.nodes]


def as_declared(region: Region, values: Sequence[Any]) -> list[Any]:
    """Casts results to their declared types. A wrong type is a finding, but later regions need the right one."""
    return [
        data.astype(dtype.numpy(), copy=False)
        if isinstance(data, np.ndarray) and (dtype := value.dtype)
        else data
        for value, data in zip(region.outputs, values, strict=True)
    ]


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def is_constant(value: ir.Value) -> bool:
    """An initializer that is also a graph input is only a default, so runtimes do not fold it."""
    return value.const_value is not None and not value.is_graph_input()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.data
    return (
        [x.as_graph() for x in attributes.values() if x.type == ir.AttributeType.GRAPH] if attributes else []
    )


def all_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes of a graph, each followed by those within it. `Graph.all_nodes` takes five times as long."""
    nodes = []
    for node in graph:
        nodes.append(node)
        if node.attributes.data:
            nodes += [inner for body in subgraphs(node) for inner in all_nodes(body)]
    return nodes


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph and all within it, as `Model.graphs` gives them."""
    return [
        model.graph,
        *(body for node in all_nodes(model.graph) if node.attributes.data for body in subgraphs(node)),
    ]


def operands(node: ir.Node) -> list[ir.Value]:
    """What a node reads: its inputs, and the outer values that its subgraphs capture."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        read = [value for inner in graph for value in operands(inner)]
        values += [value for value in read if value.graph is not graph]
    return values


def foldable(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Those of these sorted nodes that depend on constants alone."""
    found: set[ir.Node] = set()
    for node in nodes:
        if all(is_constant(value) or value.producer() in found for value in operands(node)):
            found.add(node)
    return found


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: attr.value for name, attr in node.attributes.items()}


def is_random(node: ir.Node) -> bool:
    if node.domain not in ("", "com.microsoft"):
        return False
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]) is not None:
        return not is_constant(training) or bool(training.const_value.numpy().any())  # type: ignore[union-attr]
    return node.op_type in _RANDOM
