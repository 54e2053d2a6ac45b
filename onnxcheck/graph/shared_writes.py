"""Tells which nodes write to one place of their result several times, so that threads can get in each other's way."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import attribute_values, name_of
from onnxcheck.numerics.dtypes import Array

_SCATTERS = ("Scatter", "ScatterElements", "ScatterND", "MaxUnpool")
_TRANSPOSED = ("ConvTranspose", "ConvTransposeWithDynamicPads")
_ADDING_UP = ("Col2Im", "MoE", "QMoE")  # blocks into an image, and experts' results into a token's


class SharedWrites(NamedTuple):
    """How a node's writes meet, and about how many of them do.

    | kind | the writes |
    |---|---|
    | indexed | are combined, in places that the data chooses, so a kernel cannot deal those out to its threads |
    | overlapping | are added up, in places that the shapes fix |
    | open | replace each other, and the spec does not say which comes last |
    """

    kind: Literal["indexed", "overlapping", "open"]
    number: int


def may_share_writes(node: ir.Node) -> bool:
    """Tells whether a node's op can have shared writes on any inputs."""
    return node.op_type in (*_SCATTERS, *_TRANSPOSED, *_ADDING_UP) and node.domain in ("", "com.microsoft")


def shared_writes(node: ir.Node, values: Mapping[str, Any]) -> SharedWrites | None:
    """Returns a node's shared writes, if it has any. An input that `values` lack is taken to cause them."""
    if not may_share_writes(node):
        return None
    data, second = (_data(value, values) for value in [*node.inputs, None][:2])
    attributes = attribute_values(node)
    if node.op_type in _SCATTERS:
        try:
            count = 1 if data is None or second is None else _repeated_writes(node, data, second)
        except (ValueError, IndexError):  # the indices do not fit the data, so no result is right or wrong
            return None
        kind: Literal["open", "indexed"] = (
            "open" if attributes.get("reduction", "none") == "none" else "indexed"
        )
        return SharedWrites(kind, count) if count else None
    if node.op_type in _TRANSPOSED and second is not None and not _overlaps(second.shape[2:], attributes):
        return None
    return SharedWrites("overlapping", 1 if data is None else data.size)


def _data(value: ir.Value | None, values: Mapping[str, Any]) -> Array | None:
    if value is None:
        return None
    if name_of(value) in values:
        return values[name_of(value)]
    return None if value.const_value is None else value.const_value.numpy()


def _repeated_writes(node: ir.Node, data: Array, indices: Array) -> int:
    """Returns the number of elements that are written to a place which an earlier one has had."""
    if node.op_type == "MaxUnpool" or not (indices.size and data.size):
        return indices.size - np.unique(indices).size
    if node.op_type == "ScatterND":
        key = list(np.moveaxis(indices, -1, 0))
    else:
        key = list(np.indices(indices.shape, sparse=True))
        key[attribute_values(node).get("axis", 0)] = indices
    places = np.ravel_multi_index(key, data.shape[: len(key)], mode="wrap")
    return (np.size(places) - np.unique(places).size) * math.prod(data.shape[len(key) :])


def _overlaps(kernel: tuple[int, ...], attributes: Mapping[str, Any]) -> bool:
    strides, dilations = (attributes.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    axes = zip(kernel, strides, dilations, strict=False)
    return any((size - 1) * dilation >= stride for size, stride, dilation in axes)
