"""What a command prints and writes once its job is done."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from onnxcheck.cli import INTERRUPTED
from onnxcheck.cli.progress import showing_progress
from onnxcheck.errors import InputError, Interrupted
from onnxcheck.files import claiming, staged

if TYPE_CHECKING:
    from onnxcheck.findings import Report

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


@dataclass(frozen=True)
class Reporter:
    files: Mapping[str, Path | None]  # by the name of their renderer's module
    verbose: bool = False

    def conclude(self, job: Callable[..., "Report"], *other_outputs: Path | None) -> NoReturn:
        """Runs the job, reports, and exits with its code."""
        try:
            with claiming([*self.files.values(), *other_outputs]), showing_progress() as progress:
                report = job(progress=progress)
            code = EXIT_CODES[report.verdict]
        except Interrupted as interrupt:
            report, code = interrupt.report, INTERRUPTED
        from onnxcheck.report import terminal

        try:
            show(terminal.render(report, verbose=self.verbose))
        finally:  # the files matter even if nobody reads the pipe
            for renderer, path in self.files.items():
                if path is not None:
                    with staged(path) as stage:
                        stage.write_bytes(import_module(f"onnxcheck.report.{renderer}").render(report))
        sys.exit(code)


def show(text: Any) -> None:
    from rich.console import Console

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        Console(soft_wrap=True, highlight=False).print(text)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's exit fails to flush it
        raise InputError(f"cannot write to the standard output: {error.strerror}") from error
