"""Tells glibc when to keep freed memory and when to give it back. On other systems, nothing here does anything."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # options of mallopt


def keep_freed_memory() -> None:
    """Has the memory of large arrays reused. By default it is given back, and each page faults again."""
    _call("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _TRIM_THRESHOLD, 64 << 20)
    _call("mallopt", _ARENA_MAX, 1)  # or each thread keeps its own


def trim() -> None:
    """Gives back the holes that many freed arrays have left between lasting objects."""
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
