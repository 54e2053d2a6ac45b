"""Sequences, which are lists, and optionals, which are their element or None."""

from typing import Any

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import axis_of, ints, require
from onnxcheck.oracle.ops.movement import concat, pieces
from onnxcheck.oracle.ops.shapes import squeeze, unsqueeze
from onnxcheck.oracle.registry import kernel


def _position(sequence: list[Interval], given: Interval | None, last: int) -> int:
    position = last if given is None else ints(given)[0]
    require(-len(sequence) <= position <= last and last >= 0, f"position {position} is out of range")
    return position + len(sequence) if position < 0 else position


@kernel("SequenceConstruct", "SequenceEmpty")
def sequence_construct(*xs: Interval, dtype: int = 1) -> list[Interval]:
    return list(xs)


@kernel("SequenceLength")
def sequence_length(sequence: list[Interval]) -> Interval:
    return Interval.of(len(sequence), np.int64)


@kernel("SequenceAt")
def sequence_at(sequence: list[Interval], position: Interval) -> Interval:
    return sequence[_position(sequence, position, len(sequence) - 1)]


@kernel("SequenceInsert")
def sequence_insert(
    sequence: list[Interval], x: Interval, position: Interval | None = None
) -> list[Interval]:
    index = _position(sequence, position, len(sequence))
    return [*sequence[:index], x, *sequence[index:]]


@kernel("SequenceErase")
def sequence_erase(sequence: list[Interval], position: Interval | None = None) -> list[Interval]:
    index = _position(sequence, position, len(sequence) - 1)
    return sequence[:index] + sequence[index + 1 :]


@kernel("ConcatFromSequence")
def concat_from_sequence(sequence: list[Interval], *, axis: int, new_axis: int = 0) -> Interval:
    require(sequence, "there is nothing to concatenate")
    return concat(*(unsqueeze(x, axes=[axis]) if new_axis else x for x in sequence), axis=axis)


@kernel("SplitToSequence")
def split_to_sequence(
    x: Interval, split: Interval | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Interval]:
    axis, sizes = axis_of(axis, x.ndim), [1] if split is None else ints(split)
    if split is None or split.ndim == 0:
        require(sizes[0] > 0, "the size of a piece must be positive")
        sizes = [min(sizes[0], x.shape[axis] - start) for start in range(0, x.shape[axis], sizes[0])]
    return [each if keepdims or split else squeeze(each, axes=[axis]) for each in pieces(x, sizes, axis)]


@kernel("Optional")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@kernel("OptionalHasElement")
def optional_has_element(x: Any = None) -> Interval:
    return Interval.of(x is not None)


@kernel("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    require(x is not None, "the optional is empty")
    return x
