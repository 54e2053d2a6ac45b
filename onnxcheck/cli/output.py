"""What a command prints and writes once its job is done."""

import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from onnxcheck.cli import INTERRUPTED
from onnxcheck.cli.progress import showing_progress
from onnxcheck.errors import Interrupted
from onnxcheck.files import claiming, staged
from onnxcheck.findings import Report
from onnxcheck.jobs.settings import Progress

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


@dataclass(frozen=True)
class Reporter:
    files: Mapping[str, Path | None]  # by the name of their renderer's module
    verbose: bool = False

    def conclude(self, job: Callable[[Progress], Report], *other_outputs: Path | None) -> NoReturn:
        """Runs the job, reports, and exits with its code."""
        try:
            with claiming([*self.files.values(), *other_outputs]), showing_progress() as progress:
                report = job(progress)
            code = EXIT_CODES[report.verdict]
        except Interrupted as interrupt:
            report, code = interrupt.report, INTERRUPTED
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            sys.exit(INTERRUPTED)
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
    Console(soft_wrap=True, highlight=False).print(text)


def save_outputs(path: Path, samples: Sequence[Mapping[str, Any]]) -> None:
    """As np.savez does, which cannot take an output named `file`."""
    with staged(path) as stage, zipfile.ZipFile(stage, "w") as archive:
        for number, outputs in enumerate(samples):
            for name, array in _flattened(f"{number}/" if len(samples) > 1 else "", outputs):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _flattened(prefix: str, values: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, list | dict):
            yield from _flattened(
                f"{prefix}{key}/", dict(enumerate(value)) if isinstance(value, list) else value
            )
        elif value is not None:
            array = np.asarray(value)
            yield f"{prefix}{key}", array.astype(str) if array.dtype == object else array
