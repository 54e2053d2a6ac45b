"""Finds the original's nodes that stand where a converted model is broken, by names and by place alone.

Such a model cannot run, so there are no values to align it by.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable

import onnx
import onnx_ir as ir

from onnxcheck.graph.defects import Defect
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.outline import graphs_in
from onnxcheck.graph.region import name_of


class Counterparts:
    """Leads from a converted graph to the original's nodes."""

    def __init__(self, original: Loaded, converted: onnx.GraphProto) -> None:
        nodes = list(original.model.graph.all_nodes())
        self._named = {name_of(node): node for node in nodes if node.name in original.node_names}
        self._values = {
            name_of(x): x for node in nodes for x in (*node.inputs, *node.outputs) if x and x.name
        }
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self._makers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in (node for graph in graphs_in(converted) for node in graph.node):
            for index, names in ((self._readers, node.input), (self._makers, node.output)):
                for name in filter(None, names):
                    index[name].append(node)

    def of_defect(self, defect: Defect) -> list[ir.Node]:
        """Returns the node that made the defect's tensor in the original, and the one that has the defect."""
        node = defect.node or next(iter(self._readers[defect.tensor]), None)
        found = [self._maker_of(defect.tensor), node and self.of_node(node)]
        return list(dict.fromkeys(filter(None, found)))

    def of_node(self, node: onnx.NodeProto) -> ir.Node | None:
        """Returns a node's namesake, or what makes the same tensor, or else what reads its nearest known source.

        Failing that, it is the counterpart of the nearest later node that has one.
        """
        return (
            self._same(node)
            or _nearest(
                node,
                self._reader_of_its_source,
                lambda x: (y for name in x.input for y in self._makers[name]),
            )
            or _nearest(node, self._same, lambda x: (y for name in x.output for y in self._readers[name]))
        )

    def _same(self, node: onnx.NodeProto) -> ir.Node | None:
        """A name of the node counts first only with the op, since a duplicate name is that of another node."""
        namesake, makers = self._named.get(node.name), list(filter(None, map(self._maker_of, node.output)))
        options = [*filter(None, [namesake]), *makers]
        return max(options, key=lambda x: (x.op_type == node.op_type, x in makers), default=None)

    def _maker_of(self, tensor: str) -> ir.Node | None:
        return self._values[tensor].producer() if tensor in self._values else None

    def _reader_of_its_source(self, node: onnx.NodeProto) -> ir.Node | None:
        sources = [self._values[name] for name in node.input if name in self._values]
        sources.sort(key=lambda value: len(value.uses()))  # a constant that many nodes share says little
        readers = [reader for value in sources for reader, _ in value.uses()]
        return max(readers, key=lambda reader: reader.op_type == node.op_type, default=None)


def _nearest(
    start: onnx.NodeProto,
    look_up: Callable[[onnx.NodeProto], ir.Node | None],
    neighbours: Callable[[onnx.NodeProto], Iterable[onnx.NodeProto]],
) -> ir.Node | None:
    pending, seen = deque([start]), set[tuple[str, ...]]()
    while pending:
        node = pending.popleft()
        if found := look_up(node):
            return found
        if tuple(node.output) not in seen:
            seen.add(tuple(node.output))
            pending.extend(neighbours(node))
    return None
