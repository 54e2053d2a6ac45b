"""Turns a file into a ModelProto, or says exactly why it is not one."""

import mmap
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from google.protobuf.message import DecodeError

from onnxcheck.errors import InputError
from onnxcheck.graph.defects import InvalidModel
from onnxcheck.graph.weights import LARGE_BYTES
from onnxcheck.protobuf import Span, without_weights

_PROTOBUF_LIMIT = 2**31
_LARGE_FILE = 4 << 20  # bytes
_TEXT = re.compile(rb"(\s|#.*\n)*<\s*ir_version")


def read_model(path: Path) -> tuple[onnx.ModelProto, bool]:
    """Also says whether the file is binary, so that a runtime can open it itself."""
    try:
        if path.is_dir():
            raise InputError("it is a folder")
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            raise InputError("it is past ONNX's limit of 2 GB; larger models keep weights as external data")
        data = np.fromfile(path, np.uint8).data  # NumPy asks for huge pages, which fill several times as fast
    except OSError as error:
        raise InputError(error.strerror or str(error)) from error
    if not data:
        raise InvalidModel("the file is empty")
    if bytes(data[:23]) == b"version https://git-lfs":
        raise InputError("it is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    if path.suffix.lower() in (".onnxtxt", ".onnxtext", ".txt") or _TEXT.match(data):
        return _parse_text(bytes(data)), False
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        cause = "it is truncated or corrupt" if data[0] == 8 else "it is not an ONNX model"  # 8: ir_version
        raise InputError(cause) from error
    return proto, True


def read_without_weights(path: Path) -> tuple[onnx.ModelProto, dict[str, Span]] | None:
    """Reads a large binary file but for the data of its large initializers, and says where in it those lie.

    It is None for any other file, and for a damaged one.
    """
    try:
        if path.suffix != ".onnx" or not _LARGE_FILE <= path.stat().st_size < _PROTOBUF_LIMIT:
            return None
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            rest, spans = without_weights(memoryview(mapped), LARGE_BYTES)
        proto = onnx.ModelProto.FromString(rest)
    except (OSError, DecodeError):
        return None
    names = [tensor.name for tensor in proto.graph.initializer]
    if not spans or len(set(names)) < len(names):
        return None
    return proto, {names[position]: span for position, span in spans.items()}


def _parse_text(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.parser.parse_model(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError("ONNX text must be UTF-8") from error
    except (onnx.parser.ParseError, ValueError, IndexError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise InputError(f"it is not valid ONNX text: {' '.join(detail.split())[:300]}") from error
