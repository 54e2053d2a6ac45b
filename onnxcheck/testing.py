"""Assertions for pytest and unittest. A failure shows the report as the command line prints it.

An assertion that holds leaves its workers for the next one.
"""

from typing import Any

from onnxcheck.backends.spares import reusing_workers
from onnxcheck.findings import Report
from onnxcheck.jobs.check.api import check
from onnxcheck.jobs.compare.api import compare
from onnxcheck.report import terminal

__all__ = ["assert_passes", "assert_runs_correctly", "assert_same_model"]


def assert_passes(report: Report) -> Report:
    """An inconclusive report fails too: nothing was shown to be right."""
    __tracebackhide__ = True
    if report.verdict != "pass":
        *details, summary = terminal.render(report).plain.splitlines()
        raise AssertionError("\n".join([summary, *details]))  # pytest's short summary shows the first line
    return report


def assert_runs_correctly(model: Any, inputs: Any = None, **options: Any) -> Report:
    """Takes the arguments of `onnxcheck.check`."""
    __tracebackhide__ = True
    with reusing_workers():
        return assert_passes(check(model, inputs, **options))


def assert_same_model(original: Any, converted: Any, inputs: Any = None, **options: Any) -> Report:
    """Takes the arguments of `onnxcheck.compare`."""
    __tracebackhide__ = True
    with reusing_workers():
        return assert_passes(compare(original, converted, inputs, **options))
