"""Keeps the inputs of every step of a loop in about the memory of one."""

from typing import NamedTuple

import numpy as np

from onnxcheck.align.store import Store
from onnxcheck.backends.base import Value
from onnxcheck.numerics.distance import identical
from onnxcheck.search.space import Feeds


class _Start(NamedTuple):
    """Stands for a tensor that is the start of the same input in a later step, as a cache that grows is."""

    shape: tuple[int, ...]


class Tape:
    """The steps so far. What a later step does not contain goes to the store, and so to disk."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._earlier: list[dict[str, object]] = []  # a `_Start`, or a key in the store
        self._latest: dict[str, Value] | None = None

    def append(self, feeds: Feeds) -> None:
        """Adds a step, which has the same inputs as the others."""
        if self._latest is not None:
            self._earlier.append(
                {name: self._entry(data, feeds[name]) for name, data in self._latest.items()}
            )
        self._latest = dict(feeds)

    def read(self, step: int) -> dict[str, Value]:
        """Returns the inputs of a step."""
        assert self._latest is not None
        if step == len(self._earlier):
            return dict(self._latest)
        feeds = {}
        for name, entry in self._earlier[step].items():
            keys = (x[name] for x in self._earlier[step:] if not isinstance(x[name], _Start))
            whole = self._latest[name] if (key := next(keys, None)) is None else self._store[key]
            feeds[name] = _start_of(whole, entry.shape) if isinstance(entry, _Start) else whole
        return feeds

    def _entry(self, data: Value, later: Value) -> object:
        are_alike = isinstance(data, np.ndarray) and isinstance(later, np.ndarray) and data.ndim == later.ndim
        if are_alike and identical(data, _start_of(later, data.shape)):
            return _Start(data.shape)
        return self._store.add(data)


def _start_of(data: Value, shape: tuple[int, ...]) -> Value:
    return np.asarray(data[tuple(map(slice, shape))], order="C")
