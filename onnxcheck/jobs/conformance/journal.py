"""Keeps the results so far on disk, so that an interrupted sweep goes on where it stopped.

The first line says what the sweep tests. Each of the others is a `Batch`, appended as it finishes.
"""

import os
from pathlib import Path

import msgspec

from onnxcheck.errors import InputError
from onnxcheck.files import StrPath, staged
from onnxcheck.jobs.conformance.records import Batch, Target

FORMAT_VERSION = 1


class _Header(msgspec.Struct, frozen=True):
    journal_version: int
    target: Target
    versions: dict[str, str]  # of what makes and judges the cases


class Journal:
    """The file of --resume."""

    def __init__(self, path: StrPath, target: Target, versions: dict[str, str]) -> None:
        self.path, self._header = Path(path), _Header(FORMAT_VERSION, target, versions)

    def recover(self) -> list[Batch]:
        """Returns the batches in the file, and leaves out a last line that a kill cut short."""
        try:
            data = self.path.read_bytes() if self.path.exists() else b""
            first, *rest = data.splitlines(keepends=True) or [msgspec.json.encode(self._header) + b"\n"]
            header = msgspec.json.decode(first, type=_Header)
            whole = [line for line in rest if line.endswith(b"\n")]
            batches = [msgspec.json.decode(line, type=Batch) for line in whole]
        except OSError as error:
            raise InputError(f"--resume {self.path}: {error.strerror}") from error
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InputError(f"--resume {self.path}: it is damaged, or not the journal of a sweep") from None
        if header != self._header:
            raise InputError(
                f"--resume {self.path}: it was begun with another backend, timeout or release "
                f"({header.target.backend}); delete it to start again"
            )
        with staged(self.path) as stage:
            stage.write_bytes(b"".join([first, *whole]))
        return batches

    def append(self, batch: Batch) -> None:
        """Adds a batch, and waits until it is on the disk."""
        try:
            with self.path.open("ab") as file:
                file.write(msgspec.json.encode(batch, enc_hook=float) + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from error
