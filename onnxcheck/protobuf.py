"""Finds the weights in a serialised ONNX model without onnx, which a worker may not have."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

# For each message of onnx.proto on the way to a tensor: its fields that lead on, and the messages in them.
_LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_DATA_FIELDS = (4, 5, 7, 9, 10, 11)  # of a tensor: raw_data, and the packed lists of numbers
_NAME, _EXTERNAL_DATA = 8, 13
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # of a model, of a graph, of a tensor
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


class Span(NamedTuple):
    start: int
    end: int


def weight_spans(model: memoryview) -> Iterator[Span]:
    """Yields where the elements of each tensor lie, in order."""
    for tensor in _tensors(model, Span(0, len(model)), "model"):
        yield from (span for number, span in _fields(model, tensor) if number in _DATA_FIELDS)


def external_data(model: memoryview) -> dict[str, list[Span]]:
    """Returns each file that holds weights of the model, and where in it lie those that state their length."""
    files: dict[str, list[Span]] = {}
    for tensor in _tensors(model, Span(0, len(model)), "model"):
        pairs = (dict(_fields(model, x)) for number, x in _fields(model, tensor) if number == _EXTERNAL_DATA)
        entries = {_text(model, pair[1]): _text(model, pair[2]) for pair in pairs if pair.keys() >= {1, 2}}
        if "location" in entries:
            start = int(entries.get("offset", 0))
            files.setdefault(entries["location"], []).append(
                Span(start, start + int(entries.get("length", 0)))
            )
    return files


def initializer_names(model: memoryview) -> set[str]:
    """Returns the names of the main graph's initializers."""
    graphs = (span for number, span in _fields(model, Span(0, len(model))) if number == _GRAPH)
    tensors = (span for graph in graphs for number, span in _fields(model, graph) if number == _INITIALIZER)
    return {
        _text(model, span) for tensor in tensors for number, span in _fields(model, tensor) if number == _NAME
    }


@contextmanager
def mapped(file: Path) -> Iterator[memoryview]:
    """Yields the bytes of a file that is not empty, without reading them."""
    with (
        file.open("rb") as opened,
        mmap(opened.fileno(), 0, access=ACCESS_READ) as data,
        memoryview(data) as view,
    ):
        yield view


def without_weights(model: memoryview, least: int) -> tuple[bytes, dict[int, Span]]:
    """Empties each `raw_data` of at least this many bytes, among the initializers of the main graph.

    Returns the rest of the model, and where the data lie, by the initializers' positions.
    """
    whole, spans = Span(0, len(model)), {}
    graphs = [span for number, span in _fields(model, whole) if number == _GRAPH]
    if len(graphs) != 1:
        return bytes(model), {}
    emptied = {}
    initializers = (span for number, span in _fields(model, graphs[0]) if number == _INITIALIZER)
    for position, tensor in enumerate(initializers):
        data = [span for number, span in _fields(model, tensor) if number == _RAW_DATA]
        if len(data) == 1 and data[0].end - data[0].start >= least:
            spans[position] = data[0]
            emptied[tensor] = _replaced(model, tensor, {data[0]: b""})
    return _replaced(model, whole, {graphs[0]: _replaced(model, graphs[0], emptied)}), spans


def _replaced(data: memoryview, message: Span, contents: dict[Span, bytes]) -> bytes:
    """Returns a message in which some fields have other contents."""
    parts: list[bytes | memoryview] = []
    position = message.start
    for field, content in contents.items():
        length = field.start - 1
        while data[length - 1] & 0x80:  # back to the tag, whose last byte has no such mark
            length -= 1
        parts += [data[position:length], as_varint(len(content)), content]
        position = field.end
    return b"".join([*parts, data[position : message.end]])


def as_varint(number: int) -> bytes:
    """Returns a length as protobuf writes it: seven bits to a byte, with a mark on all but the last."""
    *first, last = (number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7))
    return bytes([*(group | 0x80 for group in first), last])


def leaves_its_folder(location: str) -> bool:
    """Tells whether the location of external data leads out of the model's folder, on any system."""
    path = PureWindowsPath(location)  # which takes both kinds of slash, and drives
    return bool(path.anchor) or ".." in path.parts


def _tensors(data: memoryview, message: Span, kind: str) -> Iterator[Span]:
    if kind == "tensor":
        yield message
        return
    for number, span in _fields(data, message):
        if number in _LEADS_TO[kind]:
            yield from _tensors(data, span, _LEADS_TO[kind][number])


def _fields(data: memoryview, message: Span) -> Iterator[tuple[int, Span]]:
    """Yields the fields that have a length. It stops at damage, which is for the runtime to report."""
    position = message.start
    while position < message.end:
        tag, position = _varint(data, position)
        if tag & 7 == _VARINT:
            _, position = _varint(data, position)
        elif tag & 7 == _WITH_LENGTH:
            length, start = _varint(data, position)
            if (position := start + length) <= message.end:
                yield tag >> 3, Span(start, position)
        else:
            position += _FIXED_BYTES.get(tag & 7, len(data))


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return 0, len(data) + 1


def _text(data: memoryview, span: Span) -> str:
    return bytes(data[span.start : span.end]).decode(errors="replace")
