"""Says how a process died."""

from __future__ import annotations

import os
import signal
from typing import IO

# Windows ends a process with the code of the exception that it did not handle.
_EXCEPTIONS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC0000095: "an integer overflow",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_TAIL = 2000  # bytes


def status_of(code: int) -> str:
    """Returns the name of the signal or exception behind a return code, or else "exit code N"."""
    if -code in set(signal.Signals):
        return signal.Signals(-code).name
    return _EXCEPTIONS.get(code, f"exit code {code}")


def last_words(log: IO[bytes], since: int = 0) -> list[str]:
    """Returns the last line of a log, if it has one after the offset `since`."""
    log.seek(max(since, log.seek(0, os.SEEK_END) - _TAIL))
    return text_of(log.read()).strip().splitlines()[-1:]


def text_of(log: bytes) -> str:
    """Decodes a log. On Windows, ONNX Runtime writes its lines in UTF-16 among the others."""
    return log.replace(b"\0", b"").decode(errors="replace")
