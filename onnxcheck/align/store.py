"""Keeps tensors that are needed again later: in memory up to a budget, and beyond it in a temporary file."""

import tempfile
from collections.abc import Hashable
from contextlib import AbstractContextManager
from threading import Lock
from typing import IO, Any, NamedTuple

import numpy as np

from onnxcheck import heap
from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError

MEMORY = 512 << 20
_WORTH_A_TRIM = 32 << 20
_SMALL = 1 << 12  # bytes: shapes and scalars always stay in memory


class _Spilled(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Store(AbstractContextManager["Store"]):
    """A dict of tensors that moves to disk once it holds `memory` bytes."""

    def __init__(self, memory: int = MEMORY) -> None:
        self._memory, self._room, self._lock = memory, memory, Lock()
        self._items: dict[Hashable, Value | _Spilled] = {}
        self._file: IO[bytes] | None = None

    def __exit__(self, *_: object) -> None:
        self._items.clear()
        if self._memory - self._room > _WORTH_A_TRIM:
            heap.trim()
        if self._file:
            self._file.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def __setitem__(self, key: Hashable, data: Value) -> None:
        with self._lock:
            self._put(key, data)

    def _put(self, key: Hashable, data: Value) -> None:
        size = data.nbytes if isinstance(data, np.ndarray) and not data.dtype.hasobject else 0
        if size <= max(self._room, _SMALL):
            self._items[key], self._room = data, self._room - size
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="onnxcheck-")  # noqa: SIM115
            self._items[key] = _Spilled(self._file.seek(0, 2), data.shape, data.dtype)
            self._file.write(np.ravel(data).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise InputError(f"cannot write tensors to a temporary file (set TMPDIR): {error}") from error

    def add(self, data: Value) -> object:
        """Keeps a tensor under a new key, and returns that."""
        self[key := object()] = data
        return key

    def shape_of(self, key: Hashable) -> tuple[int, ...] | None:
        """Returns a tensor's shape without reading its data, and None for anything else."""
        item = self._items.get(key)
        return item.shape if isinstance(item, np.ndarray | _Spilled) else None

    def __getitem__(self, key: Hashable) -> Value:
        if not isinstance(item := self._items[key], _Spilled):
            return item
        data = np.empty(item.shape, item.dtype)
        file: Any = self._file
        with self._lock:
            file.seek(item.offset)
            file.readinto(data.reshape(-1).view(np.uint8))
        return data
