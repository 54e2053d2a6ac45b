"""Finds the categories that the encoders of a classical model know, for each column of an input."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

Keys = tuple[str | float, ...]
Columns = Sequence[int] | None  # along the last axis; None for all of them

_KEY_ATTRIBUTES = {
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats", "keys_tensor", "classes_strings"),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
_PASSING = {"Cast", "Flatten", "Identity", "Imputer", "Reshape", "Squeeze", "Unsqueeze"}
_SPLITTING_TEXT = {"StringNormalizer", "StringSplit", "Tokenizer"}


def categories_of(value: ir.Value, width: int) -> tuple[Keys, ...]:
    """Returns the keys for each of an input's columns, or nothing if no encoder reads any."""
    graph, found = value.graph, dict[int, Keys]()
    encoders = (
        [node for node in graph if node.op_type in _KEY_ATTRIBUTES] if isinstance(graph, ir.Graph) else []
    )
    for node in encoders:
        keys = _keys_of(node, is_text=value.dtype == ir.DataType.STRING)
        reached = (columns for source, columns in _sources(node.inputs[0], None) if source is value)
        for column in (x % width for columns in reached for x in columns or range(width)) if keys else ():
            # An encoder may refuse what it does not know.
            shared = tuple(key for key in found.get(column, ()) if key in keys)
            found[column] = shared or max(keys, found.get(column, ()), key=len)
    return tuple(found.get(column, ()) for column in range(width)) if found else ()


def _keys_of(node: ir.Node, *, is_text: bool) -> Keys:
    for attribute in filter(None, map(node.attributes.get, _KEY_ATTRIBUTES[node.op_type])):
        is_tensor = attribute.type == ir.AttributeType.TENSOR
        keys = attribute.value.numpy().ravel().tolist() if is_tensor else attribute.value
        keys = [key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys]
        if keys and isinstance(keys[0], str) == is_text:
            return tuple(dict.fromkeys(key for key in keys if key == key))  # which leaves out NaN
    return ()


def _sources(value: ir.Value | None, columns: Columns) -> Iterator[tuple[ir.Value, Columns]]:
    """Yields the inputs of the model, with their columns, that these columns of a tensor are copies of."""
    node = value and value.producer()
    if value and not node:
        yield value, columns
    if not node or not node.inputs:
        return
    axis = node.attributes.get_int("axis", 0)
    if node.op_type in _PASSING:
        yield from _sources(node.inputs[0], columns)
    elif node.op_type in _SPLITTING_TEXT:
        yield from _sources(node.inputs[0], None)
    elif (picked := _picked(node)) is not None:
        yield from _sources(node.inputs[0], [picked[x % len(picked)] for x in columns or range(len(picked))])
    elif node.op_type == "Concat" and axis in (1, -1):
        first = 0
        for part in node.inputs:
            width = part.shape[-1] if part and part.shape else None
            if not isinstance(width, int):
                return
            inside = [x - first for x in columns or range(first, first + width) if first <= x < first + width]
            yield from _sources(part, inside) if inside else ()
            first += width


def _picked(node: ir.Node) -> list[int] | None:
    """Returns the columns that a node selects, if it does so by constants."""
    if node.op_type not in ("ArrayFeatureExtractor", "Gather", "Slice"):
        return None
    given = [x.const_value.numpy().ravel().tolist() if x and x.const_value else None for x in node.inputs[1:]]
    if node.op_type != "Slice":
        is_of_columns = node.op_type != "Gather" or node.attributes.get_int("axis") in (1, -1)
        return given[0] or None if is_of_columns else None
    starts, ends, axes = (*given, None, None, None)[:3]
    width = node.inputs[0].shape[-1] if node.inputs[0] and node.inputs[0].shape else None
    if not (starts and ends and axes in ([1], [-1]) and isinstance(width, int)):
        return None
    return np.arange(width)[starts[0] : ends[0]].tolist() or None
