"""The standard streams of a relay, as its parent sees them: frames each way, and whether it is still there."""

import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from onnxcheck.backends import child, death, frames, launch
from onnxcheck.backends.spec import Spec

#: A relay that sends no pulse for this long is taken to be cut off. A login may take twice as long.
SILENCE_SECONDS = 60.0
_POLL_SECONDS = 0.2  # Windows lets Ctrl-C through only between waits
_GRACE_SECONDS = 10.0
_BACKLOG = 64  # frames


class LineLost(Exception):
    """The relay is gone or cannot be reached, which says nothing about the job that it had."""


class Line:
    """Starts a relay. Threads do the reading and writing, since a pipe has no timeout on Windows."""

    def __init__(self, spec: Spec) -> None:
        self._child = subprocess.Popen(
            launch.command(spec),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=launch.environment(),
            # Ctrl-C reaches only the parent, which then closes the line.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._last_words: deque[str] = deque(maxlen=1)
        self._outgoing: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        self._incoming: queue.SimpleQueue[tuple[bytes, bytes]] = queue.SimpleQueue()
        self._heard = time.monotonic() + SILENCE_SECONDS
        self._ended, self._closing = threading.Event(), threading.Event()
        self.was_open = False  # whether a relay ever answered
        self._outgoing.put(launch.opening(spec, "relay"))
        self._logger = threading.Thread(target=self._keep_log, daemon=True)
        self._logger.start()
        for task in (self._write, self._read):
            threading.Thread(target=task, daemon=True).start()

    @property
    def is_lost(self) -> bool:
        return self._ended.is_set() or time.monotonic() - self._heard > SILENCE_SECONDS

    def put(self, kind: bytes, payload: bytes | memoryview = b"") -> None:
        """Queues a frame. A lost line shows in the `get` that follows."""
        frame = frames.frame(kind, payload)
        while not self.is_lost:
            with suppress(queue.Full):
                return self._outgoing.put(frame, timeout=_POLL_SECONDS)
        return None

    def get(self) -> tuple[bytes, bytes]:
        """Returns the next frame, or a pulse if none comes in a moment. Raises `LineLost`."""
        with suppress(queue.Empty):
            return self._incoming.get(timeout=_POLL_SECONDS)
        if self.is_lost and self._incoming.empty():
            raise LineLost(self._why_lost())
        return frames.PULSE, b""

    def close(self) -> None:
        """Ends the relay's input, upon which it cleans up, and kills it only if it does not."""
        patience = _GRACE_SECONDS if self.was_open and not self.is_lost else _POLL_SECONDS
        self._closing.set()
        with suppress(queue.Full):
            self._outgoing.put_nowait(b"")
        if self._ends_within(patience):
            return
        if sys.platform == "win32":
            self._child.kill()
        else:
            child.kill_group(self._child.pid, signal.SIGTERM)  # a relay that was still starting heeds this
            if not self._ends_within(_POLL_SECONDS * 10):
                child.kill_group(self._child.pid)
        self._child.wait()

    def _ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
        return self._child.returncode is not None

    def _why_lost(self) -> str:
        if not self._ended.is_set():
            return "it does not answer"
        self._logger.join(1)
        self._ends_within(1)
        status = death.status_of(self._child.returncode or 0)
        return "".join(self._last_words) or f"it ended with {status}"

    def _write(self) -> None:
        assert self._child.stdin
        with suppress(OSError), self._child.stdin as stream:
            while not self._closing.is_set():
                try:
                    stream.write(self._outgoing.get(timeout=frames.PULSE_SECONDS))
                except queue.Empty:
                    stream.write(frames.frame(frames.PULSE))
                stream.flush()

    def _read(self) -> None:
        assert self._child.stdout
        with suppress(OSError, EOFError), self._child.stdout as stream:
            self.was_open = any(text.endswith(frames.GREETING) for text in stream)
            while self.was_open:
                self._heard = time.monotonic()
                kind, payload = frames.read(stream)
                if kind != frames.PULSE:
                    self._incoming.put((kind, payload))
        self._ended.set()

    def _keep_log(self) -> None:
        assert self._child.stderr
        with suppress(OSError), self._child.stderr as stream:
            for text in stream:
                self._last_words.extend(death.text_of(text).strip().splitlines())
