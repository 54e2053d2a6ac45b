"""The worker process: answers requests for one backend until its parent goes away."""

from __future__ import annotations

import copy
import ctypes
import fcntl
import importlib
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onnxcheck.backends import wire
from onnxcheck.backends.base import Backend, Program, Session, Unsupported
from onnxcheck.numerics.distance import distance, identical

ENTRY_POINT_GROUP = "onnxcheck.backends"
_TRIM_BYTES = 128 << 20
BUILT_IN = {
    "cpu": ("ort", "OrtBackend"),
    "openvino-runtime": ("openvino_runtime", "OpenVinoBackend"),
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

    def start(self, name: str, options: dict[str, str], libraries: list[str]) -> dict[str, Any]:
        kind = _find_backend(name)
        self.create = lambda overrides: kind(name, options | overrides, libraries)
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
        }

    def load(
        self, key: int, program: Program, whole: bool, overrides: dict[str, str], evict: list[int]
    ) -> dict[str, Any]:
        self.release(evict)
        backend = self.create(overrides) if overrides else self.backend
        session = self.sessions[key] = (backend.load_whole if whole else backend.load)(program)
        return {"elsewhere": session.elsewhere, "on_device": session.on_device}

    def run(self, key: int, feeds: dict[str, Any]) -> list[Any]:
        if self._untrimmed > _TRIM_BYTES:
            self._untrimmed = 0
            _trim_heap()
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
            if not identical(usual, results) and (gap := distance(usual, results)) > largest:
                farthest, largest = copy.deepcopy(results), gap  # a backend may reuse its buffers
            if time.monotonic() > deadline:
                break
        return farthest

    def release(self, keys: list[int]) -> None:
        for key in keys:
            self.sessions.pop(key, None)

    def optimize(self, program: Program, scratch: Any) -> bytes | None:
        return self.backend.optimize(program, scratch)

    def optimizer_passes(self, program: Program) -> list[str]:
        return self.backend.optimizer_passes(program)

    def answer(self, steps: list[Any]) -> dict[str, Any]:
        """Carries out requests up to the first that fails."""
        results: list[Any] = []
        try:
            while steps:
                method, *arguments = steps.pop(0)
                results.append(getattr(self, method)(*arguments))
        except Exception as error:
            kind = "unsupported" if isinstance(error, Unsupported) else "error"
            return {"results": results, "failure": [kind, str(error) or type(error).__name__]}
        return {"results": results}


def _find_backend(name: str) -> Callable[..., Backend]:
    if name not in BUILT_IN:
        from importlib.metadata import entry_points

        for entry in entry_points(group=ENTRY_POINT_GROUP):
            if entry.name.lower() == name:
                return entry.load()
    # Any other name is an execution provider's.
    module, attribute = BUILT_IN.get(name, BUILT_IN["cpu"])
    return getattr(importlib.import_module(f"onnxcheck.backends.{module}"), attribute)


def _trim_heap() -> None:
    """glibc cannot reuse an aligned block's hole for another of that size, and each session pins one."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _die_with_parent(lifeline: int) -> None:
    """Has the kernel kill us when the parent's end of the pipe closes, even while a runtime hangs in C."""
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(descriptor: int) -> None:
    _die_with_parent(0)
    channel, server = socket.socket(fileno=descriptor).makefile("rwb"), Server()
    with suppress(EOFError, ConnectionError):
        while True:
            wire.send(channel, server.answer(wire.receive(channel)))
    os._exit(0)  # runtimes crash or linger in their destructors
