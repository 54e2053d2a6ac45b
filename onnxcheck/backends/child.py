"""Starts a worker for a relay, in such a way that it can be ended together with all that it has started."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from onnxcheck.backends.bootstrap import COMMAND

_SET_PARENT_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG


class Forked:
    """A copy of the relay. Unlike a new process, it stays within the emulator or wrapper that `python=` names."""

    needs_opening = False

    def __init__(self, streams: tuple[int, int, int]) -> None:
        assert sys.platform != "win32"
        self._pid = os.fork()
        if not self._pid:
            _become_worker(streams)
        with suppress(OSError):  # both sides do it, so that a kill cannot come too soon
            os.setpgid(self._pid, self._pid)

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def kill(self) -> None:
        kill_group(self._pid)


class Spawned:
    """A new Python, for Windows, and for macOS, whose frameworks do not survive a fork."""

    needs_opening = True

    def __init__(self, streams: tuple[int, int, int]) -> None:
        stdin, stdout, stderr = streams
        self._child = subprocess.Popen(
            [sys.executable, "-c", COMMAND], stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )
        if sys.platform == "win32":  # whatever a member of a job starts is in the job too
            kernel = ctypes.windll.kernel32
            self._job = kernel.CreateJobObjectW(None, None)
            kernel.AssignProcessToJobObject(self._job, int(self._child._handle))

    def wait(self) -> int:
        return self._child.wait()

    def kill(self) -> None:
        if sys.platform == "win32":
            ctypes.windll.kernel32.TerminateJobObject(self._job, 1)
            self._child.kill()
        else:
            kill_group(self._child.pid)


def start(streams: tuple[int, int, int]) -> Forked | Spawned:
    """Starts a worker with these descriptors as its standard streams."""
    return Forked(streams) if sys.platform == "linux" else Spawned(streams)


def kill_group(leader: int, how: int = 0) -> None:
    """Sends a group of processes a signal, by default SIGKILL."""
    assert sys.platform != "win32"
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies
        os.killpg(leader, how or signal.SIGKILL)


def _become_worker(streams: tuple[int, int, int]) -> NoReturn:
    assert sys.platform != "win32"
    try:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # for a relay that is killed
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for standard, descriptor in enumerate(streams):
            os.dup2(descriptor, standard)
        os.closerange(3, 256)
        from onnxcheck.backends import serve

        serve.main()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)
