"""Captures what ONNX Runtime logs, which is all that it tells of its passes, and of a provider that fails."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress

from onnxcheck.backends.death import text_of


def log_of(action: Callable[[], object]) -> str:
    """Returns what is written to the standard error during an action, which may fail."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with suppress(Exception):  # the fault under study may be that it does not load
                action()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        log.seek(0)
        return text_of(log.read())


def first_error(log: str) -> str:
    """Returns the text of a log's first error, or else of its first warning."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", log)
    found = re.search(r"\[E:onnxruntime[^\]]*\] (.*)", plain) or re.search(
        r"\[W:onnxruntime[^\]]*\] (.*)", plain
    )
    return found[1].strip() if found else ""
