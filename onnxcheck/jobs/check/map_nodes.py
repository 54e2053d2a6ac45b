"""Finds the nodes that turn a tensor into maps, or a map into a tensor.

A map cannot cross a RunOn, so they run in the host's session. Each reads one value, though, and so can be checked
by itself as soon as that is known.
"""

from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region
from onnxcheck.oracle.forest import ML


def is_map_node(node: ir.Node) -> bool:
    """Tells whether a node makes or reads maps."""
    return node.domain == ML and node.op_type in ("ZipMap", "DictVectorizer", "CastMap")


class MapSteps:
    """Makes a step for each such node, once."""

    def __init__(self) -> None:
        self._steps: dict[ir.Node, Step] = {}

    def reading(self, value: ir.Value, opsets: Mapping[str, int]) -> Iterator[Step]:
        """Yields the steps whose input is this value."""
        for node in filter(is_map_node, value.consumers()):
            if node not in self._steps:
                self._steps[node] = Step(Region.carve([node], node.outputs, opsets), "checked")
            yield self._steps[node]
