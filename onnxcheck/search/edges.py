"""Finds the edges of a node: the values of its input at which it turns into another function.

Between its edges an op is smooth, so results that agree on random values there agree on all. Across an edge
they say nothing.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.numerics.dtypes import Array
from onnxcheck.search.conditions import ABOVE_ZERO, Condition, Faint, Within
from onnxcheck.search.ranges import Range, constant_of, operand

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MIRRORED = dict(zip(COMPARISONS, ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), strict=True))
_BENT_AT_ZERO = ("Abs", "Ceil", "Celu", "Elu", "Floor", "LeakyRelu", "PRelu", "Selu")
_NO_LIMIT = float(np.finfo(np.float32).max)  # what exporters write for a Clip without a bound


@dataclass(frozen=True, eq=False)
class Edge:
    """Where a node changes its behaviour.

    At a "bend" its result is continuous, and at a "jump" it is not. An "epsilon" is a term that matters only
    to elements that are as small, and a "floor" one that matters only if all of the tensor is.
    """

    node: ir.Node
    tensor: ir.Value
    at: Array
    kind: Literal["bend", "jump", "epsilon", "floor"]
    rule: Hashable = None  # what the node does there; equal for two spellings, as Relu and Max with zero are

    def sides(self, name: str, possible: Range) -> dict[str, Condition]:
        """Returns the conditions that exercise it, by their descriptions, but for those that cannot be met.

        `name` is that of the tensor, and `possible` its range.
        """
        at, size = self.at, float(np.abs(self.at.astype(np.float64)).max())
        shown = f"{float(at.item()):g}" if at.size == 1 else "its limits"
        if self.kind == "floor":
            return {f"has values that are all within {size:.2g} of zero": Faint(name, size)}
        if self.kind == "epsilon":
            is_possible = possible[0] <= size and possible[1] >= -size
            return {f"has a value within {shown} of zero": Within(name, -size, size)} if is_possible else {}

        room_below, room_above = float(at.max()) - possible[0], possible[1] - float(at.min())
        margin = max(thresholds.EDGE_MARGIN * size, ABOVE_ZERO)
        if self.tensor.dtype and not self.tensor.dtype.is_floating_point():
            margin = ABOVE_ZERO
        found: dict[str, Condition] = {}
        if room_below > 0:
            found[f"has a value below {shown}"] = Within(name, high=-min(margin, room_below / 2), minus=at)
        if room_above > 0:
            found[f"has a value above {shown}"] = Within(name, low=min(margin, room_above / 2), minus=at)
        if self.kind == "jump" and min(room_below, room_above) >= 0:
            found[f"has the value {shown}"] = Within(name, 0, 0, minus=at)
        return found


def edges_of(node: ir.Node) -> list[Edge]:
    """Returns the edges that constants give a node."""
    return [
        edge
        for edge in _edges(node)
        if edge.at.size and edge.at.dtype.kind not in "bc" and np.abs(edge.at.astype(float)).max() < _NO_LIMIT
    ]


def _edges(node: ir.Node) -> Iterator[Edge]:
    x = node.inputs[0] if node.inputs else None
    if x is None:
        return
    get = node.attributes.get_float
    rule: Hashable = node.op_type, *(get(name) for name in ("alpha", "beta", "gamma", "bias"))
    yield from (Edge(node, x, np.asarray(bend), "bend", rule) for bend in _bends(node))
    yield from (Edge(node, x, np.asarray(jump), "jump", rule) for jump in _jumps(node))
    if node.op_type == "Mod":
        yield Edge(node, x, np.asarray(0), "bend", ("Mod", node.attributes.get_int("fmod", 0)))
    if node.op_type == "Relu":
        yield Edge(node, x, np.asarray(0.0), "bend", "Max")
    for index, name, rule in ((1, "min", "Max"), (2, "max", "Min")) if node.op_type == "Clip" else ():
        if (limit := operand(node, index, name)) is not None:
            yield Edge(node, x, limit, "bend", rule)
    if node.op_type.endswith(("Normalization", "Norm")) and node.op_type not in (
        "BatchNormalization",
        "LpNormalization",
    ):
        yield Edge(node, x, np.asarray(math.sqrt(abs(get("epsilon", 1e-5)))), "floor")
    if len(node.inputs) == 2 and node.op_type in ("Add", "Max", "Min", *COMPARISONS):
        for tensor, other in (node.inputs, node.inputs[::-1]):
            limit = constant_of(other) if tensor and constant_of(tensor) is None else None
            if limit is None or tensor is None:
                continue
            if node.op_type in COMPARISONS:
                yield Edge(
                    node, tensor, limit, "jump", node.op_type if tensor is x else _MIRRORED[node.op_type]
                )
            elif node.op_type != "Add":
                yield Edge(node, tensor, limit, "bend", node.op_type)
            elif limit.size == 1 and 0 < abs(limit.item()) <= thresholds.EPSILON_MAX:
                yield Edge(node, tensor, limit, "epsilon")


def _bends(node: ir.Node) -> list[Array | float]:
    get = node.attributes.get_float
    match node.op_type:
        case op_type if op_type in _BENT_AT_ZERO:
            return [0.0]
        case "HardSwish":
            return [-3.0, 3.0]
        case "HardSigmoid" if alpha := get("alpha", 0.2):
            return [(end - get("beta", 0.5)) / alpha for end in (0, 1)]
        case "Pad" if any(reader.op_type == "MaxPool" for reader in node.outputs[0].consumers()):
            filling = operand(node, 2, "value")
            return [0.0 if filling is None else filling]
        case "Cast" if narrows_integers(node):
            target = ir.DataType(node.attributes["to"].as_int())
            return [np.asarray(int(end)) for end in (target.min, target.max)]
    return []


def _jumps(node: ir.Node) -> list[float]:
    get = node.attributes.get_float
    match node.op_type:
        case "Sign":
            return [0.0]
        case "Round":
            return [-0.5, 0.5]
        case "ThresholdedRelu":
            return [get("alpha", 1.0)]
        case "Binarizer":
            return [get("threshold", 0.0)]
        case "Shrink":
            return [-get("lambd", 0.5), get("lambd", 0.5)]
    return []


def narrows_integers(node: ir.Node) -> bool:
    """Tells whether a Cast puts integers into a type that ids and counts commonly exceed."""
    if node.op_type != "Cast" or not node.inputs[0]:
        return False
    source, target = node.inputs[0].dtype, node.outputs[0].dtype
    if not (source and target and source.is_integer() and target.is_integer()):
        return False
    return target.bitwidth < min(source.bitwidth, 32)
