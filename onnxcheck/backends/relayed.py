"""The life of a worker behind a relay, as its parent sees it. `process.Process` has the same methods."""

import io
import json
from collections.abc import Iterator
from typing import Any

from onnxcheck.backends import frames, wire
from onnxcheck.backends.line import Line
from onnxcheck.backends.spec import Spec


class RelayedProcess:
    """A worker in another environment, on another machine, or on a system that cannot end it with its parent."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.line = Line(spec)
        self._streams = _WorkerStreams(self.line, replaced=0)

    def send(self, message: Any) -> None:
        """A dead worker shows in the `receive` that follows."""
        for part in _in_frames(wire.serialize(message)):
            self.line.put(frames.DATA, part)

    def receive(self, timeout: float) -> Any:
        """Raises TimeoutError, EOFError if the worker died, or `LineLost`."""
        self._streams.timeout = timeout
        return wire.receive(self._streams)

    def cause_of_death(self) -> tuple[str, list[str]]:
        """Returns the signal's name or the exit code, and the last line that it printed, if any."""
        return self._streams.death or ("SIGKILL", [])

    def kill(self) -> None:
        """Safe from any thread: one that waits in `receive` wakes up. The worker ends at `renew` or `stop`."""
        self._streams.death = "SIGKILL", []

    def renew(self) -> None:
        """Replaces the worker, and the line too if that is lost."""
        if self.line.is_lost:
            self.line.close()
            self.line = Line(self._spec)
            self._streams = _WorkerStreams(self.line, replaced=0)
        else:
            self.line.put(frames.START)
            self._streams = _WorkerStreams(self.line, self._streams.replaced + 1)

    def stop(self) -> None:
        self.line.close()


class _WorkerStreams:
    """Reads what one worker writes. The frames of the `replaced` ones before it are still on the line."""

    def __init__(self, line: Line, replaced: int) -> None:
        self._line, self.replaced = line, replaced
        self._pending, self._received = io.BytesIO(), 0
        self.timeout = 0.0
        self.death: tuple[str, list[str]] | None = None

    def read(self, size: int, /) -> bytes:
        self.readinto(memoryview(data := bytearray(size)))
        return bytes(data)

    def readinto(self, buffer: memoryview, /) -> int:
        filled = self._pending.readinto(buffer)
        while filled < len(buffer):
            self._pending = io.BytesIO(self._next_data())
            filled += self._pending.readinto(buffer[filled:])
        return filled

    def _next_data(self) -> bytes:
        has_deadline = False
        while not self.death:
            kind, payload = self._line.get()
            if self.replaced:
                self.replaced -= kind == frames.START
            elif kind == frames.DATA:
                self._received += len(payload)
                return payload
            elif kind == frames.ENDED:
                self.death = tuple(json.loads(payload))
            elif kind == frames.LATE:
                raise TimeoutError
            elif not has_deadline:  # it follows the request down the line, so the transfer is not counted
                self._line.put(frames.DEADLINE, json.dumps([self.timeout, self._received]).encode())
                has_deadline = True
        raise EOFError


def _in_frames(buffers: list[Any]) -> Iterator[memoryview]:
    for buffer in buffers:
        for start in range(0, len(buffer), frames.LARGEST):
            yield memoryview(buffer)[start : start + frames.LARGEST]
