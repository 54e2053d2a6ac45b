"""Runs a reproducer's script where a backend runs: in its environment, and on its machine."""

from contextlib import closing
from pathlib import Path

from onnxcheck.backends.connection import Connection, Disconnected
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.worker import Worker


def run_script(backend: Worker, script: Path, timeout: float) -> Failure | None:
    """Runs the `main` of a script in a new process, with the files of its folder. Returns how it failed."""
    try:
        return _run_once(backend, script.absolute(), timeout)
    except Disconnected:
        return _run_once(backend, script.absolute(), timeout)


def _run_once(backend: Worker, script: Path, timeout: float) -> Failure | None:
    files = [script, *(file for file in sorted(script.parent.rglob("*")) if file.is_file())]
    with closing(Connection(backend.spec, backend.libraries, lambda: None, backend=False)) as connection:
        connection.started()
        there = connection.files({file.relative_to(script.parent).as_posix(): file for file in files})
        return connection.ask(["script", there, connection.libraries()], timeout)
