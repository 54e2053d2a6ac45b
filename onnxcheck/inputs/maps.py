"""Inputs that are maps: which keys a generated one gets, and how a .npz file holds one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcheck.inputs.signature import Input
from onnxcheck.numerics.dtypes import Array

_LEFT_OUT = 0.25  # the share of the keys that a generated map lacks, where a model fills in zeros for them
_UNKNOWN_KEYS = 3  # where no node says which it reads


def generate_map(declared: Input, draw: Callable[[], Array], rng: np.random.Generator) -> dict[Any, Any]:
    """Returns a map in which `draw` gives each value."""
    readers = declared.value.consumers()
    keys = list(dict.fromkeys(key for node in readers for key in _keys_read_by(node)))
    keys = keys or [f"key{x}" if declared.has_text_keys else x for x in range(_UNKNOWN_KEYS)]
    if not any(map(_packs_densely, readers)):
        keys = [key for key in keys if rng.random() > _LEFT_OUT] or keys
    return {key: draw().item() for key in keys}


def with_maps(arrays: Mapping[str, Any], signature: Mapping[str, Input]) -> dict[str, Any]:
    """Gathers the arrays named INPUT/KEY into maps. For a sequence, each has one element for each map."""
    values = dict(arrays)
    for name, declared in signature.items():
        members = [x for x in values if x.startswith(f"{name}/") and x not in signature]
        if declared.key_dtype is None or name in values or not members:
            continue
        columns = {x.removeprefix(f"{name}/"): values.pop(x) for x in members}
        values[name] = columns
        if declared.sequence and len({np.size(x) for x in columns.values()}) == 1:
            rows = zip(*map(np.ravel, columns.values()), strict=True)
            values[name] = [dict(zip(columns, row, strict=True)) for row in rows]
    return values


def _keys_read_by(node: ir.Node) -> list[Any]:
    attributes = node.attributes
    if node.op_type != "CastMap":
        return [
            *attributes.get_ints("int64_vocabulary", ()),
            *attributes.get_strings("string_vocabulary", ()),
        ]
    if not _packs_densely(node):
        return list(range(attributes.get_int("max_map", 1)))
    width = node.outputs[0].shape[-1] if node.outputs[0].shape else None
    return list(range(width)) if isinstance(width, int) else []


def _packs_densely(node: ir.Node) -> bool:
    """Tells whether the size of a node's result is that of its map."""
    return node.op_type == "CastMap" and node.attributes.get_string("map_form", "DENSE") == "DENSE"
