"""Threads for work on large arrays, during which NumPy lets other threads run."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

_MOST = 4  # each has temporaries of its own, and beyond a few they wait for the interpreter


@contextmanager
def thread_pool() -> Iterator[Executor]:
    """Yields a pool. At its end, work that has not begun is dropped, and none is waited for."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST))
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
