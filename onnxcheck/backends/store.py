"""The files that a worker has been sent. They lie in its relay's folder, and so outlast a crash."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

#: Part of a file: the bytes themselves, or the digest of bytes that the worker holds.
Piece = bytes | str


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def keep(pieces: list[bytes]) -> None:
    for piece in pieces:
        _write(_folder() / digest_of(piece), [piece])


def assemble(name: str, files: dict[str, list[Piece]]) -> Path:
    """Puts files together in a folder of this name, and returns the path of the first."""
    for file, pieces in files.items():
        _write(_folder() / name / file, pieces)
    return _folder() / name / next(iter(files))


def sees(file: Path, size: int, modified: int) -> bool:
    """Tells whether a file of the parent's is there under the same path."""
    return file.is_file() and (file.stat().st_size, int(file.stat().st_mtime)) == (size, modified)


def program_of(sent: Any) -> Any:
    """Returns a program as a backend takes it. One that was sent in pieces is joined."""
    return b"".join(map(_bytes_of, sent)) if isinstance(sent, list) else sent


def _bytes_of(piece: Piece) -> bytes:
    return piece if isinstance(piece, bytes) else (_folder() / piece).read_bytes()


def _write(file: Path, pieces: list[Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with (stage := _folder() / f"{os.getpid()}.part").open("wb") as stream:
        stream.writelines(map(_bytes_of, pieces))
    stage.replace(file)


def _folder() -> Path:
    return Path(tempfile.gettempdir(), "sent")
