"""Gets models and other files to a worker that may not see ours. Each weight is sent once.

One weight is in the whole model, in its region, and in every trial of a shrinking. So a model is cut at the edges
of its weights, and the worker keeps each piece under its digest (`store.py`).
"""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from onnxcheck.backends.base import Program
from onnxcheck.backends.store import Piece, digest_of
from onnxcheck.errors import InputError
from onnxcheck.protobuf import Span, external_data, leaves_its_folder, weight_spans

_SMALLEST = 4 << 10  # bytes; less is sent each time
_LARGEST = 16 << 20  # bytes in a piece, and about as many in a request


class Shipper:
    """Knows what one relay's folder holds. `ask` sends a request and returns its result."""

    def __init__(self, ask: Callable[..., Any], *, is_remote: bool) -> None:
        self._ask, self._is_remote = ask, is_remote
        self._held: set[str] = set()
        self._folders: dict[str, Any] = {}

    def program(self, program: Program) -> Any:
        """Returns what stands for a program in a request."""
        if isinstance(program, bytes):
            model = memoryview(program)
            return self._pieces(model, weight_spans(model)) if self._is_remote else program
        if self._is_seen(program):
            return program.absolute()
        with ExitStack() as stack:
            model = _mapped(program, stack)
            pieces, data = self._pieces(model, weight_spans(model)), external_data(model)
            if not data:
                return pieces
            files = {"model.onnx" if program.name in data else program.name: pieces}
            for location, spans in data.items():
                if leaves_its_folder(location):
                    raise InputError(f"the external data {location!r} is outside the model's folder")
                files[location] = self._pieces(_mapped(program.parent / location, stack), spans)
        return self._assembled(files)

    def files(self, files: Mapping[str, Path]) -> Any:
        """Returns the worker's path of the first of these files. The others lie beside it, under their keys."""
        if self._is_seen(first := next(iter(files.values()))):
            return first.absolute()
        sent = {}
        for name, file in files.items():
            content = memoryview(file.read_bytes())
            sent[name] = self._pieces(content, weight_spans(content) if file.suffix == ".onnx" else ())
        return self._assembled(sent)

    def _is_seen(self, file: Path) -> bool:
        facts = file.stat()
        return not self._is_remote and self._ask("sees", file.absolute(), facts.st_size, int(facts.st_mtime))

    def _assembled(self, files: dict[str, list[Piece]]) -> Any:
        name = digest_of(repr(files).encode())
        if name not in self._folders:
            self._folders[name] = self._ask("assemble", name, files)
        return self._folders[name]

    def _pieces(self, content: memoryview, weights: Iterable[Span]) -> list[Piece]:
        """Sends the large pieces that the worker lacks, and returns the list of all."""
        pieces: list[Piece] = []
        unsent: dict[str, bytes] = {}
        for start, end in _cuts(len(content), weights):
            piece = bytes(content[start:end])
            if len(piece) < _SMALLEST:
                pieces.append(piece)
                continue
            pieces.append(digest := digest_of(piece))
            if digest not in self._held:
                unsent[digest] = piece
            if sum(map(len, unsent.values())) >= _LARGEST:
                self._send(unsent)
        self._send(unsent)
        return pieces

    def _send(self, unsent: dict[str, bytes]) -> None:
        if unsent:
            self._ask("keep", list(unsent.values()))
            self._held.update(unsent)
            unsent.clear()


def _cuts(size: int, weights: Iterable[Span]) -> Iterator[Span]:
    """Covers `size` bytes with spans, which are the same within a weight wherever it lies."""
    large = (span for span in weights if span.end - span.start >= _SMALLEST)
    edges = sorted({0, size, *(edge for span in large for edge in span if 0 < edge < size)})
    for start, end in pairwise(edges):
        yield from (Span(x, min(x + _LARGEST, end)) for x in range(start, end, _LARGEST))


def _mapped(file: Path, stack: ExitStack) -> memoryview:
    if not file.stat().st_size:
        return memoryview(b"")
    with file.open("rb") as stream:
        mapping = stack.enter_context(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    return stack.enter_context(memoryview(mapping))
