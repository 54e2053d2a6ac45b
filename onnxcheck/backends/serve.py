"""The worker process: answers requests for one backend until its parent goes away."""

from __future__ import annotations

import copy
import importlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxcheck import heap
from onnxcheck.backends import machine, store, wire
from onnxcheck.backends.base import Backend, Program, Session, Unsupported, Unusable
from onnxcheck.numerics.distance import distance, identical

ENTRY_POINT_GROUP = "onnxcheck.backends"
_TRIM_BYTES = 128 << 20
BUILT_IN = {
    "cpu": ("ort", "OrtBackend"),
    "openvino-runtime": ("openvino_runtime", "OpenVinoBackend"),
    "web": ("web.backend", "WebBackend"),
    "onnx-reference": ("onnx_reference", "OnnxReferenceBackend"),
    "oracle": ("oracle", "OracleBackend"),
}


class Server:
    """Each public method is a request."""

    backend: Backend
    create: Callable[[dict[str, str]], Backend]

    def __init__(self) -> None:
        self.sessions: dict[int, Session] = {}
        self._untrimmed = 0  # bytes of results
        self._preloaded: dict[Program, Session] = {}
        self._to_preload: Path | None = None

    def start(self, name: str, options: dict[str, str], libraries: list[Path]) -> dict[str, Any]:
        kind = _find_backend(name)
        self.create = lambda overrides: kind(name, options | overrides, list(map(str, libraries)))
        self.backend = backend = self.create({})
        return {
            "precision": backend.precision,
            "session_overhead": backend.session_overhead,
            "versions": backend.versions(),
            "has_optimizer": type(backend).optimizer_passes is not Backend.optimizer_passes,
            "takes_threads": backend.takes_threads,
            "tunes_parts": type(backend).load_whole is not Backend.load_whole,
            "is_ort": type(backend).__name__ == BUILT_IN["cpu"][1],
            "shows_graph": type(backend).optimize is not Backend.optimize,
            "compiles": backend.compiles,
            "needs_static_shapes": backend.needs_static_shapes,
            "caveat": backend.caveat,
            "plugin": getattr(getattr(backend, "plugin", None), "__name__", ""),
        }

    def load(
        self, key: int, program: Program, whole: bool, overrides: dict[str, str], evict: list[int]
    ) -> dict[str, Any]:
        session = (
            self._preloaded.get(program) if isinstance(program, Path) and whole and not overrides else None
        )
        self.release(evict)
        if session is None:
            backend = self.create(overrides) if overrides else self.backend
            session = (backend.load_whole if whole else backend.load)(store.program_of(program))
        self.sessions[key] = session
        return {"elsewhere": session.elsewhere, "on_device": session.on_device}

    def run(self, key: int, feeds: dict[str, Any]) -> list[Any]:
        if self._untrimmed > _TRIM_BYTES:
            self._untrimmed = 0
            heap.trim()  # glibc cannot reuse an aligned block's hole for another of that size
        results = list(self.sessions[key].run(feeds))
        self._untrimmed += sum(getattr(result, "nbytes", 0) for result in results)
        return results

    def repeat(
        self, key: int, feeds: dict[str, Any], runs: int, seconds: float, usual: list[Any]
    ) -> list[Any]:
        """Runs a session several times, and returns the results that are farthest from the `usual` ones."""
        deadline, farthest, largest = time.monotonic() + seconds, usual, -1.0
        for _ in range(runs):
            results = self.run(key, feeds)
            if (
                not identical(usual, results)
                and (gap := distance(_numeric(usual), _numeric(results))) > largest
            ):
                farthest, largest = copy.deepcopy(results), gap  # a backend may reuse its buffers
            if time.monotonic() > deadline:
                break
        return farthest

    def release(self, keys: list[int]) -> None:
        self._preloaded.clear()
        for key in keys:
            self.sessions.pop(key, None)

    def optimize(self, program: Program, scratch: Path | None) -> bytes | None:
        """Without a folder of the parent's, it uses one within its relay's."""
        if scratch:
            return self.backend.optimize(program, scratch)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return self.backend.optimize(store.program_of(program), Path(folder))

    def prepare(self, file: Path, scratch: Path, preload: bool) -> bytes | None:
        """As `optimize`. With `preload`, the whole model is loaded too, in case `load` is then asked for it."""
        at_once = getattr(self.backend, "optimize_and_load", None)  # ONNX Runtime's
        with suppress(Exception):  # apart, the steps show which of them fails
            if both := preload and at_once and at_once(file, scratch):
                graph, self._preloaded[file] = both
                return graph
        optimized = self.optimize(file, scratch)
        self._to_preload = file if preload and optimized is not None else None
        return optimized

    def use_spare_time(self) -> None:
        """Does what need not hold up an answer."""
        file, self._to_preload = self._to_preload, None
        if file:
            with suppress(Exception):  # `load` will report it
                self._preloaded[file] = self.backend.load_whole(file)

    def optimizer_passes(self, program: Program) -> list[str]:
        return self.backend.optimizer_passes(store.program_of(program))

    def script(self, file: Path, libraries: list[Path]) -> None:
        """Runs a reproducer's script, with the libraries where they are on this machine."""
        names: dict[str, Any] = {"__name__": "reproduce", "__file__": str(file)}
        sys.argv[:] = [str(file)]
        try:
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), names)
            names["LIBRARIES"] = list(map(str, libraries))
            names["main"]()
        except SystemExit as ending:
            raise RuntimeError(str(ending.code)) from None
        except Exception as error:
            raise RuntimeError(f"{type(error).__name__}: {error}") from None

    machine = staticmethod(machine.describe)
    keep = staticmethod(store.keep)
    assemble = staticmethod(store.assemble)
    sees = staticmethod(store.sees)

    def answer(self, steps: list[Any]) -> dict[str, Any]:
        """Carries out requests up to the first that fails."""
        results: list[Any] = []
        try:
            while steps:
                method, *arguments = steps.pop(0)
                results.append(getattr(self, method)(*arguments))
        except Exception as error:
            return {"results": results, "failure": [self._kind_of(error), str(error) or type(error).__name__]}
        return {"results": results}

    def _kind_of(self, error: Exception) -> str:
        if isinstance(error, Unusable):
            return "unusable"
        if hasattr(self, "backend") and self.backend.is_spoilt_by(error):
            return "spoilt"
        return "unsupported" if isinstance(error, Unsupported) else "error"


def _find_backend(name: str) -> Callable[..., Backend]:
    if name not in BUILT_IN:
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINT_GROUP):
            if entry.name.lower() == name:
                return entry.load()
    # Any other name is an execution provider's.
    module, attribute = BUILT_IN.get(name, BUILT_IN["cpu"])
    return getattr(importlib.import_module(f"onnxcheck.backends.{module}"), attribute)


def _numeric(values: list[Any]) -> list[Any]:
    """Replaces arrays of a type that NumPy lacks here by their codes, which are near where the numbers are."""
    return [
        x[x.dtype.names[0]] if getattr(x, "dtype", None) is not None and x.dtype.names else x for x in values
    ]


def _die_with_parent(lifeline: int) -> None:
    """Has Linux kill us when the parent's end of a socket closes, even while a runtime hangs in C."""
    assert sys.platform == "linux"
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main() -> None:
    """Serves on the standard streams. A worker without a relay has its lifeline as an argument."""
    for lifeline in sys.argv[1:]:
        _die_with_parent(int(lifeline))
    requests: Any = os.fdopen(os.dup(0), "rb", wire.BUFFER_BYTES)
    answers = os.fdopen(os.dup(1), "wb", wire.BUFFER_BYTES)
    # What a runtime prints goes to the log, and what it reads is empty.
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    server = Server()
    with suppress(EOFError, ConnectionError):
        while True:
            wire.send(answers, server.answer(wire.receive(requests)))
            server.use_spare_time()
    os._exit(0)  # runtimes crash or linger in their destructors
