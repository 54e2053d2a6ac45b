"""Finds what keeps a model from being a graph at all, and the node at which it does."""

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

import onnx

from onnxcheck.errors import InputError


@dataclass(frozen=True)
class Defect:
    """What is wrong with a model, in words, and the node or the tensor that it is about, if any."""

    description: str
    node: onnx.NodeProto | None = None
    tensor: str = ""


class InvalidModel(InputError):
    """The file is an ONNX model, or was meant to be one, and breaks ONNX's rules. `graph` is what it holds."""

    def __init__(
        self, message: str, defect: Defect | None = None, graph: onnx.GraphProto | None = None
    ) -> None:
        super().__init__(message)
        self.defect, self.graph = defect or Defect(message), graph or onnx.GraphProto()

    @classmethod
    def about(cls, tensor: str | None, description: str) -> "InvalidModel":
        """Returns the error for a defect of one tensor."""
        return cls(description, Defect(description, tensor=tensor or ""))


def structural_defect(model: onnx.ModelProto) -> Defect | None:
    """Returns the first thing that keeps a model's nodes from forming a graph."""
    graph = model.graph
    if not graph.node and not (graph.output and _given(graph).issuperset(x.name for x in graph.output)):
        return Defect("its graph has no nodes")
    domains = {opset.domain for opset in model.opset_import} | {"com.microsoft"}
    domains |= {"", "ai.onnx"} if domains & {"", "ai.onnx"} else set()
    return next(_defects(graph, set(), domains), None)


def shared_node_name(graph: onnx.GraphProto) -> Defect | None:
    """Returns the first node that has the name of an earlier one in its graph, which ONNX Runtime refuses."""
    seen = set()
    for node in graph.node:
        if node.name and node.name in seen:
            return Defect(f"two nodes have the name {node.name!r}", node)
        seen.add(node.name)
    return next(filter(None, (shared_node_name(body) for node in graph.node for body in _bodies(node))), None)


def _describe(node: onnx.NodeProto) -> str:
    """Returns "the Add node 'name'", or for a node without a name, what it makes."""
    if node.name or not node.output:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that makes {node.output[0]!r}"


def _given(graph: onnx.GraphProto) -> set[str]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {item.name for item in (*graph.input, *graph.initializer, *sparse)}


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _defects(graph: onnx.GraphProto, outer: Set[str], domains: Set[str]) -> Iterator[Defect]:
    own = _given(graph)
    for name, times in Counter(value.name for value in graph.input).items():
        if times > 1:
            yield Defect(f"two inputs have the name {name!r}", tensor=name)
    for node in graph.node:
        for name in filter(None, node.output):
            if name in own:
                yield Defect(f"{_describe(node)} makes the tensor {name!r}, which exists already", node)
            own.add(name)
    known = own | outer
    for node in graph.node:
        for name in (name for name in node.input if name and name not in known):
            yield Defect(f"nothing produces the tensor {name!r}, which {_describe(node)} reads", node, name)
        if node.domain not in domains:
            yield Defect(f"{_describe(node)} is in the domain {node.domain!r}, which is not imported", node)
        for attribute in (x for x in node.attribute if not x.type):
            yield Defect(f"{_describe(node)} has an attribute with no type, {attribute.name!r}", node)
        if (node.domain, node.op_type) == ("", "Constant") and not _has_one_value(node):
            yield Defect(f"{_describe(node)} must have one value and one output", node)
        for body in _bodies(node):
            yield from _defects(body, known, domains)
    for name in (value.name for value in graph.output if value.name not in known):
        yield Defect(f"nothing produces the tensor {name!r}, which is an output", tensor=name)
    yield from _cycles(graph)


def _has_one_value(constant: onnx.NodeProto) -> bool:
    formal = onnx.defs.get_schema("Constant").attributes
    fitting = [x for x in constant.attribute if x.name in formal and x.type == int(formal[x.name].type)]  # type: ignore[call-overload]
    return len(fitting) == len(constant.attribute) == len(constant.output) == 1


def _cycles(graph: onnx.GraphProto) -> Iterator[Defect]:
    """Yields the first node of a cycle, which is the one that reads ahead."""

    def reads(node: onnx.NodeProto) -> list[str]:
        return [
            *node.input,
            *(name for body in _bodies(node) for inner in body.node for name in reads(inner)),
        ]

    makers = {name: number for number, node in enumerate(graph.node) for name in node.output if name}
    sources = {
        number: [makers[x] for x in reads(node) if x in makers] for number, node in enumerate(graph.node)
    }
    try:
        TopologicalSorter(sources).prepare()
    except CycleError as error:
        cycle = error.args[1]
        node = graph.node[min(cycle)]
        name = next(name for name in reads(node) if makers.get(name) in cycle)
        yield Defect(
            f"it has a cycle: {_describe(node)} reads {name!r}, which comes from its own result", node
        )
