"""Lists what a search aims at in one model: the branches of its control flow, and both sides of its edges."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import all_nodes, name_of
from onnxcheck.search.conditions import ABOVE_ZERO, Condition, Joint, Within
from onnxcheck.search.edges import COMPARISONS, edges_of
from onnxcheck.search.flow import value_sources
from onnxcheck.search.ranges import Ranges, constant_of

_PASSING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Way(NamedTuple):
    """One branch of an If, or the body of a Loop. `side` is 0 in the first model, and 1 in a converted one."""

    side: int
    node: str
    attribute: str


@dataclass(frozen=True, eq=False)
class Aim:
    """A condition on the tensors of one model that no sample has met yet."""

    side: int
    condition: Condition
    nodes: tuple[str, ...] = ()  # those of the first model that it is about
    way: Way | None = None  # the branch that it opens, if any
    # Whether a trial that meets it is judged node by node. Otherwise that takes outputs that differ.
    is_decisive: bool = True


def ways_in(model: ir.Model, side: int) -> Iterator[tuple[Way, ir.Node]]:
    """Yields each way with its node, outer ones first. A branch that constants rule out is none."""
    for node in all_nodes(model.graph):
        if node.op_identifier() == ("", "Loop", "") and "body" in node.attributes:
            yield Way(side, name_of(node), "body"), node
        elif node.op_identifier() == ("", "If", "") and node.inputs and node.inputs[0]:
            fixed = constant_of(node.inputs[0])
            for attribute, then in (("then_branch", True), ("else_branch", False)):
                if attribute in node.attributes and (fixed is None or bool(fixed.all()) == then):
                    yield Way(side, name_of(node), attribute), node


def aim_at_way(way: Way, node: ir.Node) -> Aim | None:
    """Returns the aim that opens a way, or None if nothing steers it."""
    if node.op_type == "If":
        parts = [_truth(node.inputs[0], way.attribute == "then_branch")]
    else:
        trips, going = (*node.inputs, None, None)[:2]
        parts = [Within(name_of(trips), low=1)] if trips and constant_of(trips) is None else []
        parts += [_truth(going, True)] if going and constant_of(going) is None else []
    return Aim(way.side, Joint(tuple(parts), every=True), way=way) if parts else None


def aims_at_edges(model: ir.Model) -> list[Aim]:
    """Returns both sides of each bound and threshold. Zero is left to the patterns, which have both signs."""
    edges = [edge for node in all_nodes(model.graph) for edge in edges_of(node)]
    edges = [x for x in edges if x.kind == "jump" or (x.kind == "bend" and x.at.any())]
    sources, ranges = value_sources(model) if edges else {}, Ranges()
    return [
        Aim(0, condition, (name_of(edge.node),), is_decisive=False)
        for edge in edges
        if sources.get(edge.tensor)
        for condition in edge.sides(name_of(edge.tensor), ranges[edge.tensor]).values()
    ]


def _truth(value: ir.Value | None, wanted: bool) -> Condition:
    """Returns the condition that a boolean is `wanted`, stated on the numbers that decide it."""
    assert value is not None
    node = value.producer()
    op_type = node.op_type if node and not node.domain else ""
    if node and (op_type in _PASSING or (op_type == "Cast" and _is_boolean(node.inputs[0]))):
        return _truth(node.inputs[0], wanted)
    if node and op_type == "Not":
        return _truth(node.inputs[0], not wanted)
    if node and op_type in ("And", "Or"):
        return Joint(tuple(_truth(x, wanted) for x in node.inputs), every=(op_type == "And") == wanted)
    if node and op_type in COMPARISONS and all(x and x.dtype != ir.DataType.STRING for x in node.inputs):
        return _comparison(node, wanted)
    return Within(name_of(value), int(wanted), int(wanted))


def _comparison(node: ir.Node, wanted: bool) -> Condition:
    left, right = (value for value in node.inputs if value)
    is_greater = node.op_type.startswith("Greater")
    if constant_of(left) is not None:
        left, right, is_greater = right, left, not is_greater
    limit = constant_of(right)
    name, minus = name_of(left), name_of(right) if limit is None else np.asarray(limit)
    if node.op_type == "Equal" and wanted:
        return Within(name, 0, 0, minus)
    if node.op_type == "Equal":
        either = Within(name, high=-ABOVE_ZERO, minus=minus), Within(name, low=ABOVE_ZERO, minus=minus)
        return Joint(either, every=False)
    margin = 0.0 if node.op_type.endswith("Equal") == wanted else ABOVE_ZERO
    return (
        Within(name, low=margin, minus=minus)
        if is_greater == wanted
        else Within(name, high=-margin, minus=minus)
    )


def _is_boolean(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.BOOL
