"""The life of a worker that runs on our own interpreter under Linux, as its parent sees it.

This is the fast path: one socket is both of the worker's standard streams, and nothing stands between. It needs
no relay, since Linux itself ends such a worker with its parent.
"""

import os
import socket
import subprocess
import tempfile
from contextlib import suppress
from typing import Any

from onnxcheck.backends import child, death, launch, wire
from onnxcheck.backends.spec import Spec


class Process:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._start()

    def send(self, message: Any) -> None:
        """A dead worker shows in the `receive` that follows."""
        self._logged = os.fstat(self._log.fileno()).st_size
        self._socket.settimeout(None)
        with suppress(OSError):
            wire.send(self._channel, message)

    def receive(self, timeout: float) -> Any:
        """Raises TimeoutError, or another OSError or EOFError if the worker died."""
        self._socket.settimeout(timeout)
        return wire.receive(self._channel)

    def cause_of_death(self) -> tuple[str, list[str]]:
        """Returns the signal's name or the exit code, and the last line that it printed, if any."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        return death.status_of(self._child.returncode or 0), death.last_words(self._log, self._logged)

    def kill(self) -> None:
        """Safe from any thread: one that waits in `receive` wakes up."""
        if self._child.returncode is None:
            child.kill_group(self._child.pid)

    def renew(self) -> None:
        """Replaces the worker."""
        self.stop()
        self._start()

    def stop(self) -> None:
        self.kill()
        self._child.wait()
        handles: list[Any] = [self._channel, self._socket, self._log, self._lifeline]
        for handle in handles:
            with suppress(OSError):  # what is still buffered has nowhere to go
                handle.close()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._lifeline, their_lifeline = (
            socket.socketpair()
        )  # never written: its closing says that we are gone
        self._channel: Any = self._socket.makefile("rwb", wire.BUFFER_BYTES)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self._logged = 0  # bytes, before the last request
        with theirs, their_lifeline:
            for end in (self._socket, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            self._child = subprocess.Popen(
                [*launch.command(self._spec), str(their_lifeline.fileno())],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._log,
                pass_fds=[their_lifeline.fileno()],
                env=launch.environment(),
                start_new_session=True,  # Ctrl-C reaches only the parent, which then ends the group
            )
        self._channel.write(launch.opening(self._spec, "serve"))
