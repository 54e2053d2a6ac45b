"""Writes several regions as one model, so that a single session runs them all."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir import serde

from onnxcheck.graph.region import Region, name_of
from onnxcheck.graph.save import declare, empty_model, fitting_shape, with_constants

_WIDENED = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Batch:
    """Regions without subgraphs, side by side. They share no tensor, so an optimiser treats each as if alone.

    The batch has the inputs and the outputs of each region in turn. A name is kept where it first occurs.
    """

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = regions
        self._tensors, self._nodes = _Names(), _Names()
        # The results come first, so that they are the ones to keep their names.
        self._names = [
            {x: self._tensors.new(name) for node in region.nodes for x in node.outputs if (name := x.name)}
            for region in regions
        ]
        for region, names in zip(regions, self._names, strict=True):
            for value in (*region.inputs, *region.constants):
                names[value] = self._tensors.new(name_of(value))

    @cached_property
    def node_names(self) -> list[list[str]]:
        """What the nodes of each region are called in the batch."""
        return [[self._nodes.new(name_of(node)) for node in region.nodes] for region in self.regions]

    def feeds(self, inputs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Returns the batch's inputs, given those of each region."""
        return {
            names[value]: given[name_of(value)]
            for region, names, given in zip(self.regions, self._names, inputs, strict=True)
            for value in region.inputs
        }

    def split(self, values: Sequence[Any]) -> list[list[Any]]:
        """Returns the outputs of each region, given the batch's."""
        rest = iter(values)
        return [[next(rest) for _ in region.outputs] for region in self.regions]

    def serialized(self, feeds: Mapping[str, Any], folder: Path | None = None) -> bytes:
        """Returns the model. Weights that are stored in `folder` are only referred to."""
        writer, constants = _Writer(self.regions[0].opsets), []
        for region, names, node_names in zip(self.regions, self._names, self.node_names, strict=True):
            for node, name in zip(region.nodes, node_names, strict=True):
                writer.add_node(node, name, names)
            for value in region.inputs:
                writer.add_input(value, names[value], feeds[names[value]])
            for value in region.outputs:
                writer.add_output(value, names[value])
            constants += [(names[value], value) for value in region.constants]
        return with_constants(writer.model, constants, folder)


class Chain:
    """Regions in a row, each on the results of those before it. It has the outputs of each in turn."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self.regions = regions
        made = {value for region in regions for value in region.outputs}
        self.inputs = list(dict.fromkeys(x for region in regions for x in region.inputs if x not in made))

    def serialized(self, feeds: Mapping[str, Any], folder: Path | None = None) -> bytes:
        """Returns the model. Weights that are stored in `folder` are only referred to."""
        writer = _Writer(self.regions[0].opsets)
        for node in dict.fromkeys(node for region in self.regions for node in region.nodes):
            writer.add_node(node, name_of(node), {})
        for value in self.inputs:
            writer.add_input(value, name_of(value), feeds[name_of(value)])
        for value in (value for region in self.regions for value in region.outputs):
            writer.add_output(value, name_of(value))
        constants = {name_of(x): x for region in self.regions for x in region.constants}
        return with_constants(writer.model, constants.items(), folder)


def may_be_merged(node: ir.Node) -> bool:
    """Tells whether ONNX Runtime may reach past a node's input even with its optimiser off and all tensors shown.

    It computes 16-bit floats in float32 without rounding between two nodes, and it joins a Cast to the one before.
    """
    for value in filter(None, node.inputs):
        maker = value.producer()
        if maker and (value.dtype in _WIDENED or maker.op_type == node.op_type == "Cast"):
            return True
    return False


class _Names:
    """Gives out each name once."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{name}#{len(self._taken)}"
        self._taken.add(name)
        return name


class _Writer:
    """Writes a graph. Most of its tensors are of a few types, and each of those is serialised once."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self.model = empty_model(opsets)
        self._graph = self.model.graph
        self._types: dict[Any, onnx.TypeProto] = {}

    def add_node(self, node: ir.Node, name: str, renamed: Mapping[ir.Value, str]) -> None:
        inputs = ["" if x is None else renamed.get(x) or name_of(x) for x in node.inputs]
        outputs = [renamed.get(x) or name_of(x) for x in node.outputs]
        while outputs and not outputs[-1]:  # runtimes count even an unnamed one
            outputs.pop()
        proto = self._graph.node.add(
            op_type=node.op_type, domain=node.domain, name=name, input=inputs, output=outputs
        )
        for attribute in node.attributes.data.values():
            serde.serialize_attribute_into(proto.attribute.add(), attribute)

    def add_input(self, value: ir.Value, name: str, data: Any) -> None:
        self._graph.input.add(name=name, type=self._type(value, fitting_shape(value, data)))

    def add_output(self, value: ir.Value, name: str) -> None:
        self._graph.output.add(name=name, type=self._type(value, None))

    def _type(self, value: ir.Value, shape: ir.Shape | None) -> onnx.TypeProto | None:
        kind = value.type
        key = kind.dtype if isinstance(kind, ir.TensorType) else kind, None if shape is None else shape.dims
        if key not in self._types and kind is not None:
            declare(info := onnx.ValueInfoProto(), value, shape)
            self._types[key] = info.type
        return self._types.get(key)
