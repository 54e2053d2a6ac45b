"""Holds a model's nodes in one row, with control flow laid out, and cuts regions from that row."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping

import onnx_ir as ir

from onnxcheck.graph.region import Region, is_constant, operands


class FlatGraph:
    """The nodes that ran on one sample, in the order in which they ran.

    A node that depends on constants alone is *folded*: it is not in the row, and travels with each node that
    reads it.
    """

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.opsets = opsets
        self.nodes: list[ir.Node] = []
        self.folded: set[ir.Node] = set()
        self.order: dict[ir.Node, int] = {}  # of the folded nodes too
        self.readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self.loops: dict[ir.Node, ir.Node] = {}  # for the nodes of a body, the outermost loop

    def append(self, node: ir.Node, loop: ir.Node | None) -> None:
        """Puts a node at the end of the row. `loop` is the Loop or Scan whose body it is in."""
        self.order[node] = len(self.order)
        self.nodes.append(node)
        if loop:
            self.loops[node] = loop
        for value in dict.fromkeys(self.variables(node)):
            self.readers[value].append(node)

    def fold(self, node: ir.Node) -> None:
        """Takes a node that depends on constants alone."""
        self.order[node] = len(self.order)
        self.folded.add(node)

    def is_fixed(self, value: ir.Value) -> bool:
        """Tells whether a value is the same on every sample: a constant, or made by a folded node."""
        return is_constant(value) or value.producer() in self.folded

    def variables(self, node: ir.Node) -> list[ir.Value]:
        """Returns what a node reads that is not fixed."""
        return [value for value in operands(node) if not self.is_fixed(value)]

    def carve(self, nodes: Iterable[ir.Node], outputs: Iterable[ir.Value]) -> Region:
        """Returns a region of these nodes, with the folded ones that they read."""
        return self._grown(nodes, outputs, lambda value: value.producer() in self.folded)

    def behind(self, output: ir.Value, cuts: Container[ir.Value]) -> Region:
        """Returns the region that computes a tensor from the nearest of the `cuts` before it."""
        producer = output.producer()
        roots = [producer] if producer and producer in self.order else []
        return self._grown(roots, [output], lambda x: x not in cuts and x.producer() in self.order)

    def _grown(
        self, nodes: Iterable[ir.Node], outputs: Iterable[ir.Value], follows: Callable[[ir.Value], bool]
    ) -> Region:
        pending = list(nodes)
        inside = set(pending)
        while pending:
            for value in operands(pending.pop()):
                producer = value.producer()
                if producer and producer not in inside and follows(value):
                    inside.add(producer)
                    pending.append(producer)
        return Region.carve(sorted(inside, key=self.order.__getitem__), outputs, self.opsets)


def results(node: ir.Node) -> list[ir.Value]:
    """Returns a node's outputs, without the optional ones that it leaves out."""
    return [value for value in node.outputs if value.name]
