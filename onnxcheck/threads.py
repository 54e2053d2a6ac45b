"""Threads, for work on large arrays and for waiting on a worker. During both, Python lets other threads run."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

#: Beyond a few, they wait for the interpreter.
THREADS = min(os.cpu_count() or 1, 4)

T = TypeVar("T")


@contextmanager
def thread_pool() -> Iterator[Executor]:
    """Yields a pool. At its end, work that has not begun is dropped, and none is waited for."""
    pool = ThreadPoolExecutor(THREADS)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def meanwhile(work: Callable[[], T], interrupt: Callable[[], None]) -> Iterator[Callable[[], T]]:
    """Starts work on another thread, and yields what waits for its result. On Ctrl-C, `interrupt` must end it."""
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(work).result
        except KeyboardInterrupt:
            interrupt()
            raise
