"""Writing files whole or not at all."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType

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
                if os.name == "nt" and written.is_dir():  # there a folder cannot replace an empty one
                    with suppress(FileNotFoundError):
                        (target.parent / written.name).rmdir()
                written.replace(target.parent / written.name)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


@contextmanager
def reserved(folders: Iterable[Path]) -> Iterator[Path]:
    """Makes the first of these that no other process has, and removes it again if it stays empty."""
    for folder in folders:
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.is_dir():
                raise InputError(f"cannot write {folder}: {error.strerror}") from error
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. An OSError inside the block is taken to be about it."""
    try:
        with TemporaryDirectory(prefix="onnxcheck-", ignore_cleanup_errors=os.name == "nt") as folder:
            yield Path(folder)
    except OSError as error:
        raise InputError(f"cannot write temporary files (set TMPDIR): {error.strerror or error}") from error


# The outputs of the running command, by their resolved paths. Each thread has its own.
_claimed: ContextVar[Mapping[Path, StrPath]] = ContextVar("claimed", default=MappingProxyType({}))


@contextmanager
def claiming(targets: Iterable[StrPath | None]) -> Iterator[None]:
    """Declares a command's outputs, and refuses before any work is done one that could not be written."""
    claimed = dict(_claimed.get())
    token = _claimed.set(claimed)
    try:
        for target in filter(None, targets):
            resolved = Path(target).resolve()
            folder = next((parent for parent in resolved.parents if parent.exists()), resolved)
            if resolved in claimed:
                raise InputError(f"cannot write {target}: it is also another output of this command")
            if resolved.exists() and not resolved.is_file():
                raise InputError(f"cannot write {target}: it exists and is not a regular file")
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(f"cannot write {target}: {folder} is not a writable folder")
            claimed[resolved] = target
        yield
    finally:
        _claimed.reset(token)


def protect(inputs: Iterable[StrPath]) -> None:
    """Refuses to go on if a claimed output would replace one of these files."""
    for path in inputs:
        if Path(path).exists() and (target := _claimed.get().get(Path(path).resolve())):
            raise InputError(f"cannot write {target}: it is also an input of this command")
