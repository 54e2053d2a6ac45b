"""Messages between the parent and a worker: a JSON header, then the raw bytes of its arrays.

Nothing is pickled, and nothing but a stream of bytes is needed, so the same messages cross a socket, a pipe, ssh,
and HTTP to a browser.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from onnxcheck.backends.base import Linked

BUFFER_BYTES = 64 << 10  # of a stream, so that many small arrays take few system calls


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
    if hasattr(item, "dtype"):
        return _arrays().encode(item, buffers)
    if isinstance(item, bytes):
        buffers.append(item)
        return {"bytes": len(item), **({"folder": str(item.folder)} if isinstance(item, Linked) else {})}
    if isinstance(item, Path):
        return {"path": item.as_posix()}  # which Windows reads too
    if isinstance(item, dict):
        return {"dict": [[key, _encode(value, buffers)] for key, value in item.items()]}
    return [_encode(part, buffers) for part in item] if isinstance(item, list | tuple) else item


def _decode(item: Any, channel: Source) -> Any:
    if isinstance(item, dict) and "tensor" in item:  # by far the most frequent
        return _arrays().read_tensor(item["tensor"], item["shape"], channel)
    match item:
        case list():
            return [_decode(part, channel) for part in item]
        case {"dict": pairs}:
            return {key: _decode(value, channel) for key, value in pairs}
        case {"strings": texts, "shape": shape}:
            return _arrays().strings(texts, shape)
        case {"bytes": size, "folder": folder}:
            return Linked.of(_read(channel, size), Path(folder))
        case {"bytes": size}:
            return _read(channel, size)
        case {"path": path}:
            return Path(path)
    return item


@cache
def _arrays() -> ModuleType:
    """Imports NumPy at the first array, so that a parent can start its workers before that."""
    from onnxcheck.backends import wire_arrays

    return wire_arrays


def _read(channel: Source, size: int) -> bytes:
    if len(data := channel.read(size)) < size:
        raise EOFError
    return data
