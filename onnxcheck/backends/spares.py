"""Keeps the workers of a job that has ended well, so that the next job in this process need not start its own."""

import atexit
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker

_MOST = 4  # both sides of two pairs of backends

_is_reusing = ContextVar("is_reusing", default=False)
_idle: list[tuple[Hashable, Worker]] = []


@contextmanager
def reusing_workers() -> Iterator[None]:
    """Has the jobs in this block take idle workers, and leave theirs idle. An exception ends them all."""
    token = _is_reusing.set(True)
    try:
        yield
    except BaseException:
        end_idle_workers()  # a fault may have damaged a process without ending it
        raise
    finally:
        _is_reusing.reset(token)


@contextmanager
def worker_for(spec: Spec, libraries: Sequence[str], timeout: float) -> Iterator[Worker]:
    """Gives a worker for the length of a job."""
    if not _is_reusing.get():
        with Worker(spec, libraries, timeout) as worker:
            yield worker
        return
    key = _circumstances(spec, libraries)
    idle = _taken(key)
    worker = idle or Worker(spec, libraries, timeout)
    try:
        if idle:
            idle.timeout = timeout
            idle.release()  # any request replaces a process that has died meanwhile
        yield worker
        worker.hold(0)
        worker.release()
    except BaseException:
        worker.close()
        raise
    _idle.append((key, worker))
    while len(_idle) > _MOST:
        _idle.pop(0)[1].close()


@atexit.register
def end_idle_workers() -> None:
    while _idle:
        _idle.pop()[1].close()


def _taken(key: Hashable) -> Worker | None:
    for entry in list(_idle):
        if entry[0] == key:
            try:
                _idle.remove(entry)
            except ValueError:  # another thread was quicker
                continue
            return entry[1]
    return None


def _circumstances(spec: Spec, libraries: Sequence[str]) -> Hashable:
    """Returns all that a new worker would start from."""
    variables = frozenset(item for item in os.environ.items() if item[0] != "PYTEST_CURRENT_TEST")
    built = tuple((library, Path(library).stat().st_mtime_ns) for library in libraries)
    return str(spec), built, variables, tuple(sys.path), Path.cwd()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)  # they are the parent's
