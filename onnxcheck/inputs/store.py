"""Writes input values to files from which `formats` reads back exactly the same."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.lib import format as npy
from onnx import numpy_helper

from onnxcheck.files import staged
from onnxcheck.inputs.formats import PROTO_MEMBERS
from onnxcheck.numerics.dtypes import Array, is_narrow

ValueProto = onnx.TensorProto | onnx.SequenceProto | onnx.MapProto | onnx.OptionalProto

# Any other name could be changed by zipfile, or lead out of the folder in which the archive is unpacked.
_PLAIN_NAME = re.compile(r"(?!.*\.\.)\w[\w .:/-]{0,199}")


def write_npz(path: Path, values: Mapping[str, Any]) -> None:
    """Writes one sample as np.savez does. What a .npy member cannot hold becomes one of ONNX's own messages."""
    suffixes = {message: suffix for suffix, message in PROTO_MEMBERS.items()}
    with staged(path) as stage, zipfile.ZipFile(stage, "w") as archive:
        for number, (name, value) in enumerate(values.items()):
            array = _as_plain_array(value)
            if array is not None and _PLAIN_NAME.fullmatch(name):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)
            else:
                proto = value_proto(name, value)
                archive.writestr(f"{number}{suffixes[type(proto)]}", proto.SerializeToString())


def value_proto(name: str, value: Any, *, optional: bool = False) -> ValueProto:
    """Returns a tensor, a sequence, a map or an absent value as ONNX's test data holds it."""
    if value is None:
        return onnx.OptionalProto(name=name)
    if optional and isinstance(value, list):
        kind = onnx.OptionalProto.SEQUENCE
        return onnx.OptionalProto(name=name, elem_type=kind, sequence_value=_sequence("", value))
    if optional:
        return onnx.OptionalProto(
            name=name, elem_type=onnx.OptionalProto.TENSOR, tensor_value=_tensor("", value)
        )
    if isinstance(value, list):
        return _sequence(name, value)
    return _map(name, value) if isinstance(value, dict) else _tensor(name, value)


def _as_plain_array(value: Any) -> Array | None:
    """Returns an array that NumPy stores without pickle and without loss, if there is one for this value."""
    if not isinstance(value, np.ndarray) or is_narrow(value.dtype):
        return None
    if not value.dtype.hasobject:
        return value
    texts = value.astype(str)
    return texts if texts.tolist() == value.tolist() else None  # NumPy drops the NULs at a string's end


def _tensor(name: str, value: Any) -> onnx.TensorProto:
    return numpy_helper.from_array(np.asarray(value, object if isinstance(value, str) else None), name)


def _sequence(name: str, items: list[Any]) -> onnx.SequenceProto:
    if items and isinstance(items[0], dict):
        maps = [_map("", item) for item in items]
        return onnx.SequenceProto(name=name, elem_type=onnx.SequenceProto.MAP, map_values=maps)
    tensors = [_tensor("", item) for item in items]
    return onnx.SequenceProto(name=name, elem_type=onnx.SequenceProto.TENSOR, tensor_values=tensors)


def _map(name: str, items: dict[Any, Any]) -> onnx.MapProto:
    values = _sequence("", list(items.values()))
    if any(isinstance(key, str) for key in items):
        keys = [key.encode() for key in items]
        return onnx.MapProto(name=name, key_type=onnx.TensorProto.STRING, string_keys=keys, values=values)
    return onnx.MapProto(name=name, key_type=onnx.TensorProto.INT64, keys=map(int, items), values=values)
