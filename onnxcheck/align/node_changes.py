"""Says how two nodes differ in their attributes and constants, which are matched by what they mean."""

from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.sameness import same_attribute
from onnxcheck.align.trace import MissingTensor, Trace
from onnxcheck.backends.base import Value
from onnxcheck.graph.meaning import (
    Difference,
    attributes_of,
    constant_data,
    differences,
    inputs_of,
    op_of,
    rank_of,
    settings_of,
)
from onnxcheck.graph.spellings import Settings, Spelling, respell
from onnxcheck.numerics.distance import distance, identical, inner
from onnxcheck.numerics.dtypes import Array, is_float

_SHOWN_ELEMENTS = 4  # a constant of up to this many is shown by value, and a larger one is a weight
_SETTING_ELEMENTS = 16  # the longest input that is a setting: the pads of eight axes


class Change(NamedTuple):
    """One difference between the original's nodes and the converted ones."""

    kind: Literal["op", "attribute", "constant", "weight", "operand", "opset"]
    description: str


class _Side(NamedTuple):
    """One of the two nodes."""

    node: ir.Node
    settings: Settings
    attributes: dict[str, ir.Attr]
    inputs: dict[str, ir.Value]
    opset: int

    @classmethod
    def of(cls, trace: Trace, node: ir.Node, rank: int | None, *, with_weights: bool) -> "_Side":
        def read(value: ir.Value) -> Value:
            if with_weights:
                return fixed_data(trace, value)
            is_small = value.const_value is not None and value.const_value.size <= _SETTING_ELEMENTS
            return constant_data(value) if is_small else None

        opsets = trace.graph.opsets
        settings = settings_of(node, opsets, read, rank)
        return cls(node, settings, attributes_of(node), inputs_of(node, opsets), opsets[node.domain])

    def shown(self, name: str, other: "_Side") -> str:
        """Words a setting, with the opset if that is what gives it its value."""
        value, stated = self.settings.get(name), self.attributes.get(name)
        is_stated = name in self.inputs or (stated is not None and not _is_reworded(stated, value))
        if value is None or is_stated or self.opset == other.opset:
            return _shown(value)
        return f"{_shown(value)} (by opset {self.opset})"


def node_changes(
    alignment: Alignment,
    original: ir.Node,
    converted: ir.Node,
    explained: float | None,
    ignored: Container[str],
) -> Iterator[Change]:
    """Yields the attributes that differ, and then the constants that differ by more than the gap `explained`.

    With None for that, it leaves out the constants, except those that are attributes on one side.
    """
    rank, with_weights = _rank(alignment.original, original), explained is not None
    before = _Side.of(alignment.original, original, rank, with_weights=with_weights)
    after = _Side.of(alignment.converted, converted, rank, with_weights=with_weights)
    if converted.domain and not original.domain:  # as FusedConv, which spells its attributes as Conv does
        respell(op_of(original), after.settings, Spelling(converted, before.opset, rank))
    of_constants: list[Change] = []
    for difference in sorted(differences(before.settings, after.settings), key=lambda x: x.name):
        name, was, now = difference
        if name in ignored or isinstance(was, ir.Value) or isinstance(now, ir.Value):
            continue
        source = before.inputs.get(name) or after.inputs.get(name)
        if source and name not in before.attributes | after.attributes:
            of_constants += [] if explained is None else _of_input(original, difference, source, explained)
        elif _is_comparable(difference, before, after) and not (source and _is_rounded(was, now, explained)):
            now_shown, was_shown = after.shown(name, before), before.shown(name, after)
            yield Change("attribute", f"{original.op_type}'s {name} is {now_shown}, and was {was_shown}")
    yield from of_constants


def fixed_data(trace: Trace, value: ir.Value) -> Value:
    """Returns the data of a tensor that is the same on every sample, unless the nodes that make it cannot run."""
    with suppress(MissingTensor):
        return trace[value] if trace.graph.is_fixed(value) else None
    return None


def gain(right: Array, got: Array) -> float | None:
    """Returns the factor between two tensors, if that is nearly all that parts them."""
    right, got = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (right, got))
    power = inner(right, right)
    if not power:
        return None
    factor = inner(right, got) / power
    remainder = distance(factor * right, got) * abs(factor)
    return factor if remainder < thresholds.FACTOR_MAX_REMAINDER * abs(factor - 1) else None


@np.errstate(all="ignore")
def describe_difference(was: Value, now: Value, explained: float = 0.0) -> str:
    """Describes how a constant changed, or returns "" if it did not."""
    if not (isinstance(was, np.ndarray) and isinstance(now, np.ndarray)):
        return ""
    now = now.astype(was.dtype) if is_float(was.dtype) and is_float(now.dtype) else now
    if identical(was, now) or (explained and distance(was, now) <= explained):
        return ""
    if max(was.size, now.size) <= _SHOWN_ELEMENTS:
        return f"is {', '.join(map(str, now.flat))}, and was {', '.join(map(str, was.flat))}"
    if was.shape != now.shape:
        return f"has the shape {list(now.shape)}, and had {list(was.shape)}"
    places = np.argwhere(was != now)
    if len(places) == 1:
        index = tuple(places[0].tolist())
        return f"is {now[index]!s} at {list(index)}, and was {was[index]!s}"
    factor = gain(was, now) if is_float(was.dtype) else None
    if factor is not None:
        return f"is {factor:.6g} times what it was"
    if was.ndim == 2 and np.array_equal(was.T, now):
        return "is transposed"
    extent = f"differs in {len(places):,} of {was.size:,} elements"
    return f"{extent}, by {distance(was, now):.2g} in relative L2" if is_float(was.dtype) else extent


def _rank(trace: Trace, node: ir.Node) -> int | None:
    """Returns the rank of a node's first input, which inference may not know."""
    first, declared = node.inputs[0] if node.inputs else None, rank_of(node)
    data = trace[first] if declared is None and first is not None and first in trace else None
    return data.ndim if isinstance(data, np.ndarray) else declared


def _is_comparable(difference: Difference, before: _Side, after: _Side) -> bool:
    """Tells whether both nodes have such a setting. Another op has its own, and its defaults may be unknown."""
    if (before.node.domain, op_of(before.node)) == (after.node.domain, op_of(after.node)):
        return True
    was, now = (side.attributes.get(difference.name) for side in (before, after))
    if difference.was is None or (was and now and same_attribute(was, now)):
        return False
    return was is not None or difference.now is not None


def _is_reworded(attribute: ir.Attr, value: Any) -> bool:
    """Tells whether a number means more than it says, as the axis of an old Softmax does."""
    return isinstance(value, str) and attribute.type == ir.AttributeType.INT


def _is_rounded(was: Any, now: Any, explained: float | None) -> bool:
    """Tells whether a number that moved between an attribute and an input has only changed its type."""
    one, other = np.ravel(was), np.ravel(now)
    are_floats = is_float(one.dtype) and is_float(other.dtype)
    return are_floats and not describe_difference(one, other, explained or 0.0)


def _of_input(node: ir.Node, difference: Difference, source: ir.Value, explained: float) -> list[Change]:
    """Returns the change of a constant input, which one side may leave out."""
    name, was, now = difference
    data = now if was is None else was
    is_setting = (
        name.islower() and " " not in name and source not in node.inputs[:1]
    )  # Clip's max, not Add's B
    is_list = is_setting and source.dtype == ir.DataType.INT64 and np.size(data) <= _SETTING_ELEMENTS
    is_weight = isinstance(data, np.ndarray) and data.size > _SHOWN_ELEMENTS and not is_list
    if is_weight and (was is None or now is None):
        how = "" if not data.any() else "was added" if was is None else "was dropped"
    elif isinstance(was, np.ndarray) and isinstance(now, np.ndarray):
        how = describe_difference(was, now, explained)
    else:
        how = f"is {_shown(now)}, and was {_shown(was)}"
    if not how:
        return []
    if is_weight:
        return [Change("weight", f"{node.op_type}'s weight {own_name(source)!r} {how}")]
    return [Change("constant", f"{node.op_type}'s constant {f'{name} ' if is_setting else ''}{how}")]


def _shown(value: Any) -> str:
    if value is None:
        return "not set"
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return f"{value:g}" if isinstance(value, float) else str(value)[:60]
