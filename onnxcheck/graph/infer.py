"""Types and shapes for a model's tensors, as far as they can be told without running it."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import onnx
import onnx_ir as ir
from onnx_ir import serde

from onnxcheck.graph.outline import graphs_in, outline
from onnxcheck.graph.region import all_graphs


def infer(model: ir.Model) -> None:
    """A node that inference rejects leaves only its own outputs, and what follows from them, unknown."""
    with suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError
    ):
        adopt_types(model, onnx.shape_inference.infer_shapes(outline(model)))


def adopt_types(model: ir.Model, source: onnx.ModelProto) -> None:
    """Takes over what `source` says of tensors with the same names. The model's own signature stays."""
    known = {
        info.name: info.type
        for graph in graphs_in(source.graph)
        for info in (*graph.input, *graph.value_info, *graph.output)
        if info.type.WhichOneof("value") in ("tensor_type", "sequence_type", "optional_type", "map_type")
    }
    signature = {*model.graph.inputs, *model.graph.outputs}
    read = cache(_read)  # most tensors are of a few types and shapes
    for value in _values(model):
        if (declared := known.get(value.name or "")) is None:
            continue
        kind, shape = read(declared.SerializeToString())
        if value.type is None:
            value.type = ir.TensorType(kind.dtype) if isinstance(kind, ir.TensorType) else copy.deepcopy(kind)
        if shape is not None and (value.shape is None or value not in signature):
            value.shape = shape


def _read(declared: bytes) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    """Returns a type, and a shape that is frozen and so can be shared."""
    proto = onnx.TypeProto.FromString(declared)
    return serde.deserialize_type_proto_for_type(proto), serde.deserialize_type_proto_for_shape(proto)


def untyped(model: ir.Model) -> list[ir.Value]:
    return [
        value for value in _values(model) if value.type is None and (value.uses() or value.is_graph_output())
    ]


def _values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in all_graphs(model):
        yield from graph.inputs
        for node in graph:
            yield from node.outputs
