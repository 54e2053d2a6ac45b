"""Gives each node a position: a digest that says where it is in the graph, whatever the names and the order.

A position follows from the node's op and attributes, and from the ops on every way from the inputs to it. So
layer 2 and layer 5 differ, though they hold the same ops. Nodes with the same past, as the projections of an
attention have, are told apart by their ways to the outputs. Weights and Identity nodes play no part.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxcheck.graph.region import name_of, operands

_CONSTANT = "constant"
_BULKY = (ir.AttributeType.GRAPH, ir.AttributeType.TENSOR, ir.AttributeType.SPARSE_TENSOR)


def digest(*parts: object) -> str:
    """Returns a short text that stands for these."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=6).hexdigest()


class Positions:
    """The positions of a sorted graph's nodes, those in subgraphs too. Nodes go by their names."""

    def __init__(self, graph: ir.Graph) -> None:
        self._sources: dict[ir.Value, str] = {}  # the past of each tensor that depends on an input
        self._past: dict[ir.Node, str] = {}
        self._readers: dict[ir.Value, list[str]] = defaultdict(list)  # the future of each use of a tensor
        self._future: dict[ir.Node, str] = {}
        self._walk_down(graph, "")
        self._walk_up(graph, "")
        alike = Counter(self._past.values())
        self._by_name, self._idle = {}, set()
        for node, past in self._past.items():
            has_own_past = alike[past] == 1 and not self._sources.keys().isdisjoint(node.outputs)
            future = "" if has_own_past else self._future[node]
            self._by_name[name_of(node)] = digest(past, future, _settings(node))
            if node.op_type in ("Identity", "Constant") and not node.domain:
                self._idle.add(name_of(node))
        self.names = {position: name for name, position in self._by_name.items()}

    def of(self, names: Iterable[str]) -> frozenset[str]:
        """Returns the positions of some nodes. Identity and Constant nodes count only if there are no others."""
        known = self._by_name.keys() & names
        return frozenset(self._by_name[name] for name in known - self._idle or known)

    def _walk_down(self, graph: ir.Graph, scope: str) -> None:
        inputs = (value for value in graph.inputs if not value.is_initializer())
        for number, value in enumerate(inputs):
            self._sources[value] = digest(scope, number, "" if scope else str(value.dtype))
        for node in graph:
            read = [value and self._sources.get(value, _CONSTANT) for value in node.inputs]
            while read and read[-1] is None:
                read.pop()
            captured = {self._sources.get(value, _CONSTANT) for value in operands(node)} - {_CONSTANT, *read}
            self._past[node] = past = digest(scope, node.domain, node.op_type, read, sorted(captured))
            bodies = list(_bodies(node))
            if bodies or any(value in self._sources for value in operands(node)):
                for number, value in enumerate(node.outputs):
                    self._sources[value] = str(read[0]) if _is_identity(node) else digest(past, number)
            for name, body in bodies:
                self._walk_down(body, digest(past, name))

    def _walk_up(self, graph: ir.Graph, scope: str) -> None:
        for number, value in enumerate(graph.outputs):
            self._readers[value].append(digest(scope, number))
        for node in reversed(graph):
            uses = [(at, use) for at, value in enumerate(node.outputs) for use in self._readers[value]]
            self._future[node] = future = digest(node.op_type, sorted(uses))
            for number, operand in enumerate(node.inputs):
                if operand is not None:
                    passed_on = [use for _, use in uses] if _is_identity(node) else [digest(future, number)]
                    self._readers[operand] += passed_on
            for name, body in _bodies(node):
                self._walk_up(body, digest(future, name))


def _is_identity(node: ir.Node) -> bool:
    return node.op_type == "Identity" and not node.domain


def _bodies(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    return ((name, x.as_graph()) for name, x in node.attributes.items() if x.type == ir.AttributeType.GRAPH)


def _settings(node: ir.Node) -> list[tuple[str, str]]:
    """Returns a node's attributes, but for those that hold weights, as all of a classical model's may."""
    if node.domain == "ai.onnx.ml":
        return []
    kept = ((name, x.value) for name, x in node.attributes.items() if x.type not in _BULKY)
    return sorted((name, str(list(x) if isinstance(x, tuple) else x)) for name, x in kept)
