"""Serialises models and regions."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import serde

from onnxcheck.files import StrPath, staged
from onnxcheck.graph.region import Region, name_of
from onnxcheck.graph.weights import StoredTensor, bytes_of, weights
from onnxcheck.numerics.dtypes import pack
from onnxcheck.protobuf import as_varint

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
    return bytes_of(weights(model))


def empty_model(opsets: Mapping[str, int]) -> onnx.ModelProto:
    """A model for regions to be written into."""
    proto = onnx.ModelProto(ir_version=_ir_version(opsets))
    proto.graph.name = "region"
    for domain, version in opsets.items():
        proto.opset_import.add(domain=domain, version=version)
    return proto


def region_skeleton(region: Region, feeds: Mapping[str, Any] | None = None) -> onnx.ModelProto:
    """A model of the region's nodes and run-time inputs. The constants are left undefined.

    Dimensions stay as the model declares them, since fusions depend on that, except where `feeds`
    shows a declaration to be stale.
    """
    proto = empty_model(region.opsets)
    graph = proto.graph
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
    """`region_proto`, serialised."""
    return with_constants(region_skeleton(region, feeds), ((name_of(x), x) for x in region.constants))


def with_constants(
    skeleton: onnx.ModelProto, constants: Iterable[tuple[str, ir.Value]], folder: Path | None = None
) -> bytes:
    """Serialises a model with these constants under these names, with one copy of each where protobuf makes three.

    A protobuf that follows another is merged into it, so each weight can follow as a model of its own. Those that
    are stored in `folder` are only referred to, as external data.
    """
    parts: list[Any] = [skeleton.SerializeToString()]
    for name, value in constants:
        assert value.const_value is not None
        fields = _tensor_fields(name, value.const_value, folder)
        initializer = _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, fields)
        parts += _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, initializer)
    return b"".join(parts)


def _tensor_fields(name: str, tensor: ir.TensorProtocol, folder: Path | None) -> list[Any]:
    if tensor.dtype == ir.DataType.STRING:
        whole = serde.serialize_tensor(tensor)
        whole.name = name
        return [whole.SerializeToString()]
    head = onnx.TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    if not (isinstance(tensor, StoredTensor) and tensor.can_be_linked_from(folder)):
        return [head.SerializeToString(), *_field(head.RAW_DATA_FIELD_NUMBER, [pack(tensor.numpy())])]
    head.data_location = onnx.TensorProto.EXTERNAL
    for key, entry in {
        "location": tensor.file.name,
        "offset": tensor.offset,
        "length": tensor.nbytes,
    }.items():
        head.external_data.add(key=key, value=str(entry))
    return [head.SerializeToString()]


def _field(number: int, parts: list[Any]) -> list[Any]:
    """The tag and length that protobuf puts before bytes or a message."""
    return [bytes([number << 3 | 2]), as_varint(sum(map(len, parts))), *parts]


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
    dims = value.shape.dims
    return dims == data.shape or (
        len(dims) == data.ndim
        and all(
            not isinstance(declared, int) or declared == actual
            for declared, actual in zip(dims, data.shape, strict=True)
        )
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
