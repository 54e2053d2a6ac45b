"""Lets onnx-ir read and write map types, which it refuses.

Its three functions for types are wrapped, and not avoided, because `rewrite` returns an `ir.Model` that users
save with onnx-ir themselves. Each wrapper acts only where the function would raise.
"""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir import serde

from onnxcheck.numerics.map_type import MapType

_read_type = serde.deserialize_type_proto_for_type
_read_shape = serde.deserialize_type_proto_for_shape
_write_type = serde.serialize_type_into


def allow_map_types() -> None:
    serde.deserialize_type_proto_for_type = _type_of
    serde.deserialize_type_proto_for_shape = _shape_of
    serde.serialize_type_into = _write


def _type_of(proto: onnx.TypeProto) -> Any:
    if not proto.HasField("map_type"):
        return _read_type(proto)
    keys, values = ir.DataType(proto.map_type.key_type), proto.map_type.value_type
    element = _type_of(values)
    if element is None:
        raise ValueError("a map's values have no type")
    return MapType(keys, element, _shape_of(values), proto.denotation or None)


def _shape_of(proto: onnx.TypeProto) -> ir.Shape | None:
    return None if proto.HasField("map_type") else _read_shape(proto)


def _write(type_proto: onnx.TypeProto, from_: Any) -> None:
    if not isinstance(from_, MapType):
        _write_type(type_proto, from_)
        return
    if from_.denotation:
        type_proto.denotation = from_.denotation
    type_proto.map_type.key_type = from_.key_type
    _write(type_proto.map_type.value_type, from_.elem_type)
    if from_.shape is not None:
        serde.serialize_shape_into(type_proto.map_type.value_type, from_.shape)
