"""Writing files whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxcheck.errors import InputError

StrPath = str | os.PathLike[str]


@contextmanager
def staged(target: StrPath) -> Iterator[Path]:
    """Yields a path to write. On success it replaces `target`, and files written beside it move along."""
    target = Path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=".onnxcheck-") as stage:
            yield Path(stage, target.name)
            for written in sorted(Path(stage).iterdir(), key=lambda path: path.name == target.name):
                written.replace(target.parent / written.name)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


def require_writable(targets: Iterable[StrPath | None], *, inputs: Iterable[StrPath]) -> None:
    """Refuses, before any work is done, an output that would replace an input or could not be written."""
    taken = {Path(path).resolve(): "an input" for path in inputs}
    for target in (Path(path) for path in targets if path is not None):
        resolved = target.resolve()
        folder = next(parent for parent in resolved.parents if parent.exists())
        if resolved in taken:
            raise InputError(f"cannot write {target}: it is also {taken[resolved]} of this command")
        if resolved.exists() and not resolved.is_file():
            raise InputError(f"cannot write {target}: it exists and is not a regular file")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"cannot write {target}: {folder} is not a writable folder")
        taken[resolved] = "another output"
