"""Runs the tasks of a sweep: in this process, on the local cores, or on a Dask cluster."""

import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import contextmanager
from typing import Any, TypeVar

import loky

from onnxcheck.errors import InputError
from onnxcheck.jobs.conformance import tasks

T = TypeVar("T")
_CONNECT_SECONDS = 15
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # every core has a task of its own


def completed(
    pool: Executor | None, task: Callable[..., T], calls: Sequence[Sequence[Any]]
) -> Iterator[tuple[int, T]]:
    """Yields the position of each call and its result, as they finish."""
    if pool is None:
        yield from enumerate(task(*arguments) for arguments in calls)
        return
    positions = {pool.submit(task, *arguments): position for position, arguments in enumerate(calls)}
    for future in as_completed(positions):
        yield positions[future], future.result()


@contextmanager
def local(processes: int) -> Iterator[Executor | None]:
    """Yields a pool of local processes, or None if this one is enough.

    Unlike multiprocessing, loky does not run the caller's script again in each process.
    """
    if processes <= 1:
        try:
            yield None
        finally:
            tasks.release()
        return
    pool = loky.ProcessPoolExecutor(processes, initializer=_leave_interrupts_to_parent, env=_ONE_THREAD)
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@contextmanager
def cluster(address: str) -> Iterator[Executor]:
    """Yields a Dask cluster as a pool. It gives the tasks of a worker that dies to the others."""
    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise InputError("--scheduler needs Dask: pip install distributed") from None
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--scheduler {address}: cannot connect: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            raise InputError(f"--scheduler {address}: the cluster has no workers") from None
        yield client.get_executor(pure=False)
        client.run(tasks.release, on_error="ignore")
