"""Messages between the parent and a worker: a JSON header, then the raw bytes of its arrays.

Nothing is pickled, and nothing but a stream of bytes is needed, so the same messages cross a socket, a pipe, ssh,
and HTTP to a browser.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from onnxcheck.backends.base import Linked
from onnxcheck.numerics import dtypes


class Source(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readinto(self, buffer: memoryview, /) -> int: ...


def serialize(message: Any) -> list[Any]:
    """Returns the buffers of bytes that make up a message. Those of arrays are no copies."""
    buffers: list[Any] = []
    header = json.dumps(_encode(message, buffers)).encode()
    return [len(header).to_bytes(8, "little") + header, *buffers]


def send(channel: Any, message: Any) -> None:
    channel.writelines(serialize(message))
    channel.flush()


def receive(channel: Source) -> Any:
    """Raises EOFError when the other end is gone."""
    size = int.from_bytes(_read(channel, 8), "little")
    return _decode(json.loads(_read(channel, size)), channel)


def _encode(item: Any, buffers: list[Any]) -> Any:
    if isinstance(item, np.ndarray | np.generic):
        array = np.asarray(item)
        if array.dtype.kind in "OSUT":
            texts = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in array.flat]
            return {"strings": texts, "shape": array.shape}
        buffers.append(dtypes.pack(array))
        return {"tensor": dtypes.to_onnx(array.dtype), "shape": array.shape}
    if isinstance(item, bytes):
        buffers.append(item)
        return {"bytes": len(item), **({"folder": str(item.folder)} if isinstance(item, Linked) else {})}
    if isinstance(item, Path):
        return {"path": item.as_posix()}  # which Windows reads too
    if isinstance(item, dict):
        return {"dict": [[key, _encode(value, buffers)] for key, value in item.items()]}
    return [_encode(part, buffers) for part in item] if isinstance(item, list | tuple) else item


def _decode(item: Any, channel: Source) -> Any:
    match item:
        case list():
            return [_decode(part, channel) for part in item]
        case {"dict": pairs}:
            return {key: _decode(value, channel) for key, value in pairs}
        case {"tensor": code, "shape": shape}:
            dtype = dtypes.from_onnx(code)
            raw = np.empty(dtypes.packed_size(dtype, math.prod(shape)), np.uint8)
            if channel.readinto(raw.data) < raw.size:
                raise EOFError
            return dtypes.unpack(raw, dtype, tuple(shape))
        case {"strings": texts, "shape": shape}:
            return np.array(texts, object).reshape(shape)
        case {"bytes": size, "folder": folder}:
            return Linked.of(_read(channel, size), Path(folder))
        case {"bytes": size}:
            return _read(channel, size)
        case {"path": path}:
            return Path(path)
    return item


def _read(channel: Source, size: int) -> bytes:
    if len(data := channel.read(size)) < size:
        raise EOFError
    return data
