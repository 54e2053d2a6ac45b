"""Serialises models and regions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf import wrappers_pb2
from onnx_ir import serde

from onnxcheck.files import StrPath, staged
from onnxcheck.graph.region import Region, name_of
from onnxcheck.graph.weights import weights
from onnxcheck.numerics.dtypes import pack

#: More weights than this go to a file beside the model: a protobuf ends at 2 GB.
INLINE_BYTES = 1 << 30
_LONGEST_SHAPE = 8


def save(model: ir.Model, path: StrPath) -> None:
    """Writes the model whole or not at all."""
    with staged(path) as stage:
        write(model, stage)


def write(model: ir.Model, path: Path) -> None:
    external = f"{path.name}.data" if weight_bytes(model) > INLINE_BYTES else None
    ir.save(model, path, "protobuf", external_data=external)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in weights(model) if tensor.dtype != ir.DataType.STRING)


def region_skeleton(region: Region, feeds: Mapping[str, Any] | None = None) -> onnx.ModelProto:
    """A model of the region's nodes and run-time inputs. The constants are left undefined.

    Dimensions stay as the model declares them, since fusions depend on that, except where `feeds`
    shows a declaration to be stale.
    """
    proto = onnx.ModelProto(ir_version=_ir_version(region.opsets))
    graph = proto.graph
    graph.name = "region"
    for domain, version in region.opsets.items():
        proto.opset_import.add(domain=domain, version=version)
    for node in region.nodes:
        serde.serialize_node_into(graph.node.add(), node)
    for value in region.inputs:
        shape = value.shape if feeds is None else fitting_shape(value, feeds[name_of(value)])
        declare(graph.input.add(), value, shape)
    for value in region.outputs:
        declare(graph.output.add(), value, None)
    return proto


def region_proto(region: Region, feeds: Mapping[str, Any] | None = None) -> onnx.ModelProto:
    """A model of the region that holds its constants."""
    proto = region_skeleton(region, feeds)
    for value in region.constants:
        assert value.const_value is not None
        tensor = proto.graph.initializer.add()
        serde.serialize_tensor_into(tensor, value.const_value)
        tensor.name = name_of(value)
    return proto


def region_bytes(region: Region, feeds: Mapping[str, Any]) -> bytes:
    """`region_proto`, serialised with one copy of each weight where protobuf makes three.

    A protobuf that follows another is merged into it, so each weight can follow as a model of its own.
    """
    parts: list[Any] = [region_skeleton(region, feeds).SerializeToString()]
    for value in region.constants:
        tensor = value.const_value
        assert tensor is not None
        if tensor.dtype == ir.DataType.STRING:
            return region_proto(region, feeds).SerializeToString()
        head = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        fields = [head.SerializeToString(), *_field(head.RAW_DATA_FIELD_NUMBER, [pack(tensor.numpy())])]
        initializer = _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, fields)
        parts += _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, initializer)
    return b"".join(parts)


def _field(number: int, parts: list[Any]) -> list[Any]:
    """The tag and length that protobuf puts before bytes or a message."""
    length = wrappers_pb2.UInt64Value(value=sum(map(len, parts))).SerializeToString()[1:] or b"\0"
    return [bytes([number << 3 | 2]), length, *parts]


def fitting_shape(value: ir.Value, data: Any) -> ir.Shape | None:
    """At least the rank: OpenVINO needs it, and in the whole model infers it where ONNX cannot.

    A computed shape also gets its length, without which ONNX Runtime takes the sizes of a Resize to be empty.
    """
    is_a_shape = isinstance(data, np.ndarray) and data.dtype == np.int64 and data.size <= _LONGEST_SHAPE
    if is_a_shape and data.ndim == 1 and value.producer() and not (value.shape and value.shape.is_static()):
        return ir.Shape(data.shape)
    if not isinstance(data, np.ndarray) or (value.shape is not None and fits(value, data)):
        return value.shape
    return ir.Shape([None] * data.ndim)


def fits(value: ir.Value, data: Any) -> bool:
    if value.shape is None or not isinstance(data, np.ndarray):
        return True
    return len(value.shape) == data.ndim and all(
        not isinstance(declared, int) or declared == actual
        for declared, actual in zip(value.shape, data.shape, strict=True)
    )


def declare(info: onnx.ValueInfoProto, value: ir.Value, shape: ir.Shape | None) -> None:
    info.name = name_of(value)
    if value.type is not None:
        serde.serialize_type_into(info.type, value.type)
        if shape is not None:
            serde.serialize_shape_into(info.type, shape)


def _ir_version(opsets: Mapping[str, int]) -> int:
    """The oldest that has the opset, so that old runtimes load it. From 4 on, initializers are no inputs."""
    return max(4, onnx.helper.OP_SET_ID_VERSION_MAP.get(("ai.onnx", opsets.get("", 17)), onnx.IR_VERSION))
