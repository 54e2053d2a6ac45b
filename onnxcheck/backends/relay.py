"""The relay: stands between the standard streams and a worker, and outlives it.

A worker may crash, or hang in C, so it can neither say how it died nor clean up. The relay does both. It keeps
one folder for all its workers, times them by its own clock so that a slow line is no hang, and ends them and
removes the folder when its parent goes away. It imports only the standard library.
"""

from __future__ import annotations

import json
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from onnxcheck.backends import child, death, frames

#: A parent that sends no pulse for this long is gone, though the line never said so.
_SILENCE_SECONDS = 120.0
_TICK_SECONDS = 0.05
_sending = threading.Lock()


class Supervised:
    """One worker, and the threads that carry its bytes."""

    def __init__(self, opening: bytes, log: Path) -> None:
        self._log, self._logged = log, 0
        self._written, self._deadline = 0, (float("inf"), 0)
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        (their_input, self._input), (self._output, their_output) = os.pipe(), os.pipe()
        with log.open("wb") as errors:
            self._child = child.start((their_input, their_output, errors.fileno()))
        os.close(their_input)
        os.close(their_output)
        if self._child.needs_opening:
            self.feed(opening)
        self._feeder, self._drainer = _in_background(self._feed), _in_background(self._drain)
        self._waiter = _in_background(self._wait)

    def feed(self, data: bytes) -> None:
        self._logged = self._log.stat().st_size
        self._inbox.put(data)

    def expect(self, seconds: float, written: int) -> None:
        self._deadline = time.monotonic() + seconds, written

    def report_if_late(self) -> None:
        when, written = self._deadline
        if written == self._written and time.monotonic() > when:
            self._deadline = float("inf"), 0
            _send(frames.LATE)

    def kill(self) -> None:
        if self._waiter.is_alive():  # or its number may be another's by now
            self._child.kill()

    def join(self, seconds: float | None = None) -> None:
        """Waits until the last frame about this worker has been sent."""
        self._waiter.join(seconds)

    def _feed(self) -> None:
        with suppress(OSError):
            while data := self._inbox.get():
                _write(self._input, data)
        os.close(self._input)

    def _drain(self) -> None:
        with suppress(OSError):
            while data := os.read(self._output, frames.LARGEST):
                self._written += len(data)
                _send(frames.DATA, data)
        os.close(self._output)

    def _wait(self) -> None:
        status = death.status_of(self._child.wait())
        self._child.kill()  # what it has started
        self._inbox.put(b"")
        self._drainer.join()
        self._feeder.join()
        with suppress(OSError), self._log.open("rb") as log:
            _send(frames.ENDED, json.dumps([status, death.last_words(log, self._logged)]).encode())


def main(opening: bytes) -> None:
    """Serves until the parent is gone. `opening` makes a new Python a worker."""
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    folder = tempfile.tempdir = tempfile.mkdtemp(prefix="onnxcheck-")
    os.environ.update(TMPDIR=folder, TEMP=folder, TMP=folder)
    try:
        with suppress(OSError, KeyboardInterrupt):
            _write(1, frames.GREETING)
            _relay(opening, Path(folder, "log"))
    finally:
        _remove(folder)
    os._exit(0)  # a thread may still be reading


def _relay(opening: bytes, log: Path) -> None:
    events: queue.SimpleQueue[tuple[bytes, bytes] | None] = queue.SimpleQueue()
    worker, heard = Supervised(opening, log), time.monotonic()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                events.put(frames.read(sys.stdin.buffer))
        events.put(None)

    def pulse() -> None:
        with suppress(OSError):
            while True:
                time.sleep(frames.PULSE_SECONDS)
                _send(frames.PULSE)

    _in_background(listen)
    _in_background(pulse)
    try:
        while time.monotonic() - heard < _SILENCE_SECONDS:
            try:
                event = events.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                worker.report_if_late()
                continue
            if event is None:
                return
            (kind, payload), heard = event, time.monotonic()
            if kind == frames.DATA:
                worker.feed(payload)
            elif kind == frames.DEADLINE:
                worker.expect(*json.loads(payload))
            elif kind == frames.START:
                worker.kill()
                worker.join(_SILENCE_SECONDS)
                _send(frames.START)
                worker = Supervised(opening, log)
    finally:
        worker.kill()
        worker.join(2)


def _remove(folder: str) -> None:
    """Tries for a while, since Windows keeps a file until the last process that had it open has gone."""
    for _ in range(40):
        shutil.rmtree(folder, ignore_errors=True)
        if not Path(folder).exists():
            return
        time.sleep(_TICK_SECONDS)


def _send(kind: bytes, payload: bytes = b"") -> None:
    with _sending:
        _write(1, frames.frame(kind, payload))


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _in_background(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread
