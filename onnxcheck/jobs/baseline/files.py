"""Reads and writes the file of a baseline, as far as that is the same for every job."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxcheck.errors import InputError
from onnxcheck.files import StrPath, protect, staged
from onnxcheck.findings import Note


def refusal(path: StrPath, problem: str) -> InputError:
    """Returns the error for a file that cannot serve as the baseline."""
    return InputError(f"--baseline {path}: {problem}")


def too_new(path: StrPath) -> InputError:
    """Returns the error for a format that this release does not know."""
    return refusal(path, "its format is from a newer release of onnxcheck")


def require_whole_run(write_baseline: StrPath | None, run: str, *, fail_fast: bool) -> None:
    """Refuses to write a baseline of a job that would stop at its first finding."""
    if fail_fast and write_baseline is not None:
        raise InputError(f"--write-baseline needs the whole {run}, which --fail-fast would cut short")


def read_text(path: StrPath) -> str:
    """Returns a baseline's text, without a byte order mark and with plain line ends."""
    protect([path])
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise refusal(path, getattr(error, "strerror", "it is not text")) from error


def write_text(path: StrPath, text: str) -> None:
    """Writes a baseline whole or not at all."""
    with staged(path) as stage:
        stage.write_text(text, "utf-8")


def stale_notes(fixed: Sequence[str], unknown: Sequence[str], unit: str) -> Iterator[Note]:
    """Yields a note for the entries that no longer fail, and one for those that name no case or node."""
    for entries, problem in ((fixed, "no longer fail"), (unknown, f"name no {unit}")):
        if entries:
            yield Note(kind="stale", message=f"entries of the baseline {problem}", nodes=list(entries))
