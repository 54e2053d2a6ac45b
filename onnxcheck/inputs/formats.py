"""Readers for the files that hold input values. None of them unpickles or opens a second file."""

import base64
import io
import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import onnx
from numpy.lib import format as npy
from onnx import numpy_helper

from onnxcheck.errors import InputError
from onnxcheck.inputs.signature import (
    Input,
    Shape,
    Value,
    require_sample_within_limit,
    require_within_limit,
    show,
)
from onnxcheck.numerics import dtypes
from onnxcheck.numerics.dtypes import Array

#: The members of an .npz file that hold one of ONNX's messages, by the end of their names. The message has the
#: input's name.
PROTO_MEMBERS: dict[str, Any] = {
    ".tensor.pb": onnx.TensorProto,
    ".sequence.pb": onnx.SequenceProto,
    ".map.pb": onnx.MapProto,
    ".optional.pb": onnx.OptionalProto,
}


def read_npy(path: Path) -> Array:
    with _reading(path, "a .npy file") as file:
        return _array(file, path.stat().st_size, str(path))


def read_npz(path: Path) -> dict[str, Any]:
    arrays = {}
    with _reading(path, "a .npz file") as file, zipfile.ZipFile(file) as archive:
        require_sample_within_limit(sum(member.file_size for member in archive.infolist()), str(path))
        for member in archive.infolist():
            if message := PROTO_MEMBERS.get("".join(PurePosixPath(member.filename).suffixes)):
                proto = message.FromString(archive.read(member))
                arrays[proto.name] = _value(proto, path)
                continue
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                arrays[name] = _array(stream, member.file_size, f"{path}: {name!r}")
    return arrays


def read_raw(path: Path, declared: Input, shape: Shape | None) -> Array:
    """Bytes as ONNX stores them. The file's size can stand in for one unknown dimension."""
    if declared.dtype.kind == "O" or declared.sequence:
        raise InputError(f"{path}: raw bytes cannot hold {declared.name!r}, which is not a numeric tensor")
    with _reading(path, "raw data") as file:
        size = path.stat().st_size
        if shape is None:
            shape = _shape_of_bytes(size, declared, path)
        declared.require_fit(shape, str(path))
        if size != (needed := dtypes.packed_size(declared.dtype, math.prod(shape))):
            raise InputError(
                f"{path}: has {size:,} bytes, but input {declared.name!r} as {declared.dtype}{show(shape)} "
                f"takes {needed:,}"
            )
        raw = np.fromfile(file, np.uint8)
        return (
            raw.reshape(shape) != 0 if declared.dtype == bool else dtypes.unpack(raw, declared.dtype, shape)
        )


def read_proto(path: Path, declared: Input) -> Value:
    """The bytes do not say which message they hold, so the declared type decides."""
    with _reading(path, f"an ONNX value for input {declared.name!r}") as file:
        data = file.read()
        if declared.optional:
            optional = onnx.OptionalProto.FromString(data)
            field = "sequence_value" if declared.sequence else "tensor_value"
            optional.DiscardUnknownFields()
            if not data or optional.ByteSize() != len(data):
                raise ValueError("it is not an OptionalProto")
            if not optional.HasField(field):
                return None
            data = getattr(optional, field).SerializeToString()
        if declared.key_dtype is not None and declared.sequence:
            return _value(onnx.SequenceProto.FromString(data), path)
        if declared.key_dtype is not None:
            return _value(onnx.MapProto.FromString(data), path)
        if declared.sequence:
            sequence = onnx.SequenceProto.FromString(data)
            if sequence.elem_type != onnx.SequenceProto.TENSOR:
                raise ValueError("it is not a sequence of tensors")
            return [_tensor(tensor, path) for tensor in sequence.tensor_values]
        return _tensor(onnx.TensorProto.FromString(data), path)


def read_proto_name(path: Path) -> str:
    with _reading(path, "an ONNX value") as file:
        return onnx.TensorProto.FromString(file.read()).name


def read_polygraphy(path: Path) -> list[dict[str, Array]]:
    """The iterations that `polygraphy run --save-inputs` wrote."""
    with _reading(path, "Polygraphy's saved inputs") as file:
        document = json.load(file)
        iterations = document if isinstance(document, list) else [document]
        if not all(isinstance(iteration, dict) for iteration in iterations):
            raise ValueError("it is not a list of objects that map input names to arrays")
        return [
            {name: _polygraphy_array(entry, f"{path}: {name!r}") for name, entry in iteration.items()}
            for iteration in iterations
        ]


@contextmanager
def _reading(path: Path, expected: str) -> Iterator[IO[bytes]]:
    try:
        if not path.is_file():
            raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        require_sample_within_limit(path.stat().st_size, str(path))
        with path.open("rb") as file:
            if file.peek().startswith(b"version https://git-lfs"):
                raise InputError(f"{path}: is a Git LFS pointer; run `git lfs pull` to get the data")
            yield file
    except InputError:
        raise
    # On damaged bytes, zipfile, zlib, NumPy's header parser and protobuf raise a dozen unrelated types.
    except Exception as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{path}: cannot be read as {expected}: {cause}") from error


def _array(file: IO[bytes], size: int, subject: str) -> Array:
    """Checks the header first, because NumPy allocates whatever it claims."""
    version = npy.read_magic(file)
    shape, _, dtype = (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(f"{subject} holds Python objects, and pickle is never loaded; save a plain array")
    require_within_limit(shape, dtype, subject)
    if (held := size - file.tell()) != (needed := math.prod(shape) * dtype.itemsize):
        raise InputError(f"{subject} has {held:,} bytes of data where its header promises {needed:,}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _tensor(tensor: onnx.TensorProto, path: Path) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("it keeps its data in another file")
    require_within_limit(tensor.dims, dtypes.from_onnx(tensor.data_type), f"{path}: the tensor")
    if tensor.data_type == onnx.TensorProto.STRING:  # `to_array` drops the NULs at a string's end
        return np.array([text.decode() for text in tensor.string_data], object).reshape(tuple(tensor.dims))
    return numpy_helper.to_array(tensor)


def _value(proto: Any, path: Path) -> Any:
    if isinstance(proto, onnx.OptionalProto):
        fields = [field for field in ("tensor_value", "sequence_value") if proto.HasField(field)]
        return _value(getattr(proto, fields[0]), path) if fields else None
    if isinstance(proto, onnx.SequenceProto):
        return [_value(item, path) for item in (*proto.tensor_values, *proto.map_values)]
    if isinstance(proto, onnx.MapProto):
        keys = [*proto.keys, *(key.decode() for key in proto.string_keys)]
        return {key: item.item() for key, item in zip(keys, _value(proto.values, path), strict=True)}
    return _tensor(proto, path)


def _polygraphy_array(entry: object, subject: str) -> Array:
    match entry:
        case {"array": str(text)}:
            data = base64.b64decode(text, validate=True)
            return _array(io.BytesIO(data), len(data), subject)
        case {"values": inner}:
            return _polygraphy_array(inner, subject)
        case {"tensor": _}:
            raise InputError(f"{subject} is a PyTorch tensor, and pickle is never loaded; save NumPy arrays")
    raise InputError(f"{subject} is not an array as `polygraphy run --save-inputs` writes it")


def _shape_of_bytes(size: int, declared: Input, path: Path) -> Shape:
    fixed = [dim for dim in declared.dims or () if isinstance(dim, int)]
    if declared.dims is None or len(declared.dims) - len(fixed) > 1:
        raise InputError(f"{path}: raw data has no shape; give --shape {declared.name}=AxBx...")
    free = 8 * size // max(dtypes.packed_size(declared.dtype, 8 * math.prod(fixed)), 1)
    return tuple(dim if isinstance(dim, int) else max(free, 1) for dim in declared.dims)
