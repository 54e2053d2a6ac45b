"""The life of one worker process, as its parent sees it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxcheck.backends import wire

TELEMETRY_OFF = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
# A worker makes and frees large blocks all the time. With glibc's defaults, page faults take half of its time.
_MALLOC = {
    "GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={32 << 20}"
    f":glibc.malloc.trim_threshold={64 << 20}"
}

# Loads this package by its path, so that another environment gains none of our site-packages.
_BOOTSTRAP = """
import importlib.util, sys
descriptor, package, *path = sys.argv[1:]
sys.path[:] = path or [entry for entry in sys.path if entry]
spec = importlib.util.spec_from_file_location("onnxcheck", package)
spec.loader.exec_module(sys.modules.setdefault("onnxcheck", importlib.util.module_from_spec(spec)))
from onnxcheck.backends.serve import main
main(int(descriptor))
"""


class Process:
    def __init__(self, python: str = "") -> None:
        self._socket, theirs = socket.socketpair()
        self._channel = self._socket.makefile("rwb")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)
        self._logged = 0  # bytes, before the last request
        package = Path(__file__).parents[1] / "__init__.py"
        arguments = [str(theirs.fileno()), str(package), *([] if python else sys.path)]
        with theirs:
            for end in (self._socket, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            self._child = subprocess.Popen(
                [python or sys.executable, "-c", _BOOTSTRAP, *arguments],
                stdin=subprocess.PIPE,  # never written: its closing tells the worker that we are gone
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**_MALLOC, **os.environ, **TELEMETRY_OFF},
                start_new_session=True,  # Ctrl-C reaches only the parent, which then ends the group
            )

    def send(self, message: Any) -> None:
        """A dead worker shows in the `receive` that follows."""
        self._logged = os.fstat(self._log.fileno()).st_size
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
        code = self._child.returncode or 0
        self._log.seek(max(self._logged, self._log.seek(0, os.SEEK_END) - 2000))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        cause = signal.Signals(-code).name if -code in set(signal.Signals) else f"exit code {code}"
        return cause, last_words

    def kill(self) -> None:
        """Safe from any thread: one that waits in `receive` wakes up."""
        if self._child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._child.wait()
        handles: list[Any] = [self._channel, self._socket, self._log, self._child.stdin]
        for handle in handles:
            with suppress(OSError):  # what is still buffered has nowhere to go
                handle.close()
