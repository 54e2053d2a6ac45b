"""Remembers which sessions a backend's process holds, and chooses those to drop."""

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CAPACITY = 256 << 20  # bytes of sessions, for each worker


class Fixed(NamedTuple):
    """What became constant when a model was given static shapes."""

    inputs: frozenset[str] = frozenset()
    nodes: tuple[str, ...] = ()


@dataclass
class Slot:
    """One session in the process."""

    number: int  # what the process calls it
    size: int  # in bytes
    placement: dict[str, Any] | None = None  # where its nodes run; None until it has loaded
    fixed: Fixed = field(default_factory=Fixed)
    sizes: set[str] = field(default_factory=set)  # of the inputs that it has run on

    def is_new_to(self, feeds: Mapping[str, Any]) -> bool:
        """Tells whether these are the first inputs of their shapes, for which a runtime may compile anew."""
        known = len(self.sizes)
        self.sizes.add(str([getattr(value, "shape", None) for value in feeds.values()]))
        return len(self.sizes) > known


class SessionCache:
    """The sessions of one process by their keys, the least recently used first."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._slots: dict[Hashable, Slot] = {}
        self._held = 0
        self.capacity = CAPACITY

    def new_slot(self, size: int) -> Slot:
        return Slot(next(self._numbers), size)

    def put(self, key: Hashable, slot: Slot) -> None:
        """Holds a session as the most recently used."""
        self._slots[key] = slot
        self._held += slot.size

    def take(self, key: Hashable) -> Slot | None:
        """Forgets a session and returns it, if there is one."""
        slot = self._slots.pop(key, None)
        if slot:
            self._held -= slot.size
        return slot

    def make_room(self, size: int) -> list[int]:
        """Forgets sessions until `size` more bytes fit, and returns their numbers for the process to release."""
        evicted = []
        while self._slots and self._held + size > self.capacity:
            oldest = self._slots.pop(next(iter(self._slots)))
            self._held -= oldest.size
            evicted.append(oldest.number)
        return evicted

    def clear(self) -> None:
        self._slots.clear()
        self._held = 0
