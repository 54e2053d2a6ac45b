"""Exceptions. A crash, a timeout or an unsupported op is a result, and travels in a record instead."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxcheck.findings import Report


class InputError(ValueError):
    """Bad usage or input. The message names the file or option, and the cause."""


class UserCodeError(InputError):
    """The user's own Python code has raised `__cause__`, whose traceback starts in that code."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the report of what was found until then."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report
