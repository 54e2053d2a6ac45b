"""Copies a failing region and its inputs out of the model, so that they can be cut down."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import serde

from onnxcheck.backends.base import Value
from onnxcheck.graph.outline import graphs_in
from onnxcheck.graph.region import Region, foldable, is_constant, name_of, operands
from onnxcheck.graph.save import declare, fits, region_proto

Declaration = tuple[ir.TypeProtocol | None, ir.Shape | None]


@dataclass(frozen=True, eq=False)
class Submodel:
    """Some nodes with all that they need to run. Every change returns a new one."""

    nodes: tuple[onnx.NodeProto, ...]
    outputs: tuple[str, ...]
    # These three may hold more than the nodes read.
    constants: Mapping[str, ir.TensorProtocol]
    feeds: Mapping[str, Value]
    declared: Mapping[str, Declaration]
    opsets: Mapping[str, int]

    @classmethod
    def of(cls, region: Region, inputs: Mapping[str, Value]) -> "Submodel":
        """Copies a region."""
        wanted = set(region.outputs)
        nodes = [
            node for node in region.nodes if all(x in wanted or not is_constant(x) for x in node.outputs)
        ]
        values = [value for node in nodes for value in (*operands(node), *node.outputs)]
        made = {value for node in nodes for value in node.outputs}
        return cls(
            nodes=tuple(serde.serialize_node(node) for node in nodes),
            outputs=tuple(dict.fromkeys(name_of(value) for value in region.outputs if value in made)),
            constants={
                name_of(x): x.const_value for x in values if x.const_value is not None and is_constant(x)
            },
            feeds=inputs,
            declared={name_of(value): (value.type, value.shape) for value in values},
            opsets=region.opsets,
        )

    @property
    def names(self) -> list[str]:
        """The names of the nodes."""
        return [node.name for node in self.nodes]

    @cached_property
    def needs(self) -> list[str]:
        """The constants and feeds that the nodes read."""
        made = {name for node in self.nodes for name in node.output}
        known = self.constants.keys() | self.feeds.keys()
        return list(
            dict.fromkeys(x for node in self.nodes for x in _reads(node) if x in known and x not in made)
        )

    @property
    def inputs(self) -> dict[str, Value]:
        """The feeds that the nodes read."""
        return {name: self.feeds[name] for name in self.needs if name not in self.constants}

    @cached_property
    def region(self) -> Region:
        """The nodes in the form that backends and judges take."""
        proto = onnx.GraphProto(node=self.nodes)
        for name in self.needs:
            value = self._value(name)
            declare(proto.input.add(), value, value.shape)
        for name in self.outputs:
            declare(proto.output.add(), self._value(name), None)
        graph = serde.deserialize_graph(proto)
        for value in [value for value in graph.inputs if value.name in self.constants]:
            graph.inputs.remove(value)
            value.const_value = self.constants[name_of(value)]
        return Region.carve(list(graph), graph.outputs, self.opsets)

    def proto(self) -> onnx.ModelProto:
        """Returns the nodes as a model of their own."""
        return region_proto(self.region, self.inputs)

    def _value(self, name: str) -> ir.Value:
        kind, shape = self.declared.get(name, (None, None))
        value, data = ir.Value(name=name, type=kind, shape=shape), self.feeds.get(name)
        if isinstance(data, np.ndarray):
            value.type = kind or ir.TensorType(ir.DataType.from_numpy(data.dtype))
            if not fits(value, data):
                value.shape = ir.Shape(data.shape)
        return value

    def producing(self, names: Set[str]) -> "Submodel":
        """Returns the part that computes these tensors."""
        wanted, kept = set(names), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                kept.append(node)
                wanted.update(_reads(node))
        return replace(self, nodes=tuple(reversed(kept)), outputs=tuple(sorted(names)))

    def severed(self, dropped: Set[str]) -> set[str]:
        """Returns the tensors that the other nodes read from the dropped ones."""
        made = {name for node in self.nodes if node.name in dropped for name in node.output if name}
        return made & {name for node in self.nodes if node.name not in dropped for name in _reads(node)}

    def cut(self, dropped: Set[str], values: Mapping[str, Value]) -> "Submodel":
        """Drops nodes, given the values of the `severed` tensors. Those that were foldable stay constant."""
        fixed = {value.name for node in foldable(self.region.nodes) for value in node.outputs}
        constants = {
            name: ir.tensor(x) for name, x in values.items() if name in fixed and isinstance(x, np.ndarray)
        }
        kept = [node for node in self.nodes if node.name not in dropped]
        fed = replace(self, constants={**self.constants, **constants}, feeds={**self.feeds, **values})
        return fed._with(kept)

    def bypass(self, dropped: Set[str]) -> "Submodel":
        """Drops those of the named nodes that can hand an input straight on to their readers."""
        alias: dict[str, str] = {}
        kept = []
        read = {name for node in self.nodes for name in _reads(node)}
        for node in self.nodes:
            used = [name for name in node.output if name in read]
            source = self._stand_in(node, used[0]) if node.name in dropped and len(used) == 1 else None
            if source:
                alias[used[0]] = alias.get(source, source)
            else:
                kept.append(renamed(node, alias))
        return self._with(kept)

    def _stand_in(self, node: onnx.NodeProto, output: str) -> str | None:
        """Returns the input that is most like the output: one of its type, and of its shape if there is one."""
        kind, shape = self.declared.get(output, (None, None))
        given = self.feeds.keys() | self.constants.keys()
        alike = [x for x in node.input if x and x not in self.constants and self.declared[x][0] == kind]
        return min(alike, key=lambda x: (self.declared[x][1] != shape, x in given), default=None)

    def _with(self, nodes: list[onnx.NodeProto]) -> "Submodel":
        """Returns a submodel of these nodes. A tensor that loses its last reader becomes an output."""
        before = {name for node in self.nodes for name in _reads(node)}
        read = {name for node in nodes for name in _reads(node)}
        made = [name for node in nodes for name in node.output if name]
        outputs = tuple(x for x in made if x in self.outputs or (x in before and x not in read))
        return replace(self, nodes=tuple(nodes), outputs=outputs)


def renamed(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """Returns a copy of a node in which tensors have new names."""
    holder = onnx.GraphProto(node=[node])
    for graph in graphs_in(holder):
        for inner in graph.node:
            for side in (inner.input, inner.output):
                side[:] = [names.get(name, name) for name in side]
    return holder.node[0]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
