"""Finds the sizes at which a free axis meets an integer constant of the graph, as in a Slice to 77 tokens.

The graph is rehearsed at two sizes. A number that differs between them follows the axis, and a line through
the two says where it reaches a number that did not differ.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import onnx_ir as ir

from onnxcheck.inputs.rehearsal import Fact, Rehearsal
from onnxcheck.search.edges import COMPARISONS, narrows_integers
from onnxcheck.search.ranges import operand
from onnxcheck.search.space import Feeds, steering_facts

Facts = Callable[[ir.Value | None], Fact]
Meeting = list[float | None]  # numbers that a node holds against each other; None is one that is not known

_ELEMENTWISE = ("Add", "Clip", "Div", "Max", "Min", "Mod", "Sub", *COMPARISONS)
_NO_LIMIT = 1 << 30  # exporters write the largest integer for "to the end"
_SHAPE_ELEMENTS = 8


class Limits:
    """The integer constants of one model that sizes can meet."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._rehearsal = model, Rehearsal(model)
        self._nodes = [node for node in model.graph.all_nodes() if _may_limit(node)]

    def sizes(self, one: tuple[int, Feeds], other: tuple[int, Feeds]) -> set[int]:
        """Returns sizes of an axis at and on both sides of each limit, given samples with two sizes of it."""
        if not self._nodes:
            return set()
        (first, before), (second, after) = ((size, self._facts(feeds)) for size, feeds in (one, other))
        found = set()
        for node in self._nodes:
            for was, now in zip(_meetings(node, before), _meetings(node, after), strict=False):
                pairs = list(zip(was, now, strict=False))
                limits = [x for x, y in pairs if x is not None and x == y and 1 < x < _NO_LIMIT]
                for limit, (x, y) in product(limits, pairs):
                    if x is None or y is None:  # it may be the size itself
                        found |= _around(limit, 1)
                    elif x != y:
                        step = (second - first) / (y - x)
                        found |= _around(first + (limit - x) * step, abs(step))
        return {size for size in found if size > 0}

    def _facts(self, feeds: Feeds) -> Facts:
        outcome = self._rehearsal.run(steering_facts(self._model, feeds))
        return lambda value: self._rehearsal.fact(value, outcome)


def has_limit(node: ir.Node) -> bool:
    """Tells whether a node is a Slice that constants stop short of any length."""
    settings = (operand(node, 1, "starts"), operand(node, 2, "ends")) if node.op_type == "Slice" else ()
    return any(x is not None and ((x != 0) & (np.abs(x) < _NO_LIMIT)).any() for x in settings)


def _around(size: float, step: float) -> set[int]:
    return {round(size) + way * math.ceil(step) for way in (-1, 0, 1)}


def _may_limit(node: ir.Node) -> bool:
    if node.op_type in _ELEMENTWISE or narrows_integers(node):
        return all(_comes_from_sizes(value) for value in node.inputs if value)
    return node.op_type in ("Gather", "Slice", "TopK", "Trilu") or bool(_windows(node))


def _comes_from_sizes(value: ir.Value, depth: int = 12) -> bool:
    """Tells whether a tensor is made from shapes and constants alone, within `depth` nodes."""
    node = value.producer()
    if node is None or not depth:
        return value.const_value is not None
    return node.op_type in ("Shape", "Size") or all(_comes_from_sizes(x, depth - 1) for x in node.inputs if x)


def _meetings(node: ir.Node, fact: Facts) -> Iterator[Meeting]:
    x = fact(node.inputs[0])

    def setting(index: int, attribute: str = "") -> list[int | None]:
        if attribute in node.attributes:
            return list(np.ravel(node.attributes[attribute].value))
        data = fact(node.inputs[index]).array if index < len(node.inputs) else None
        return [] if data is None else data.ravel().tolist()

    match node.op_type:
        case "Slice":
            starts, ends = setting(1, "starts"), setting(2, "ends")
            axes = setting(3, "axes") or range(max(len(starts), len(ends)))
            for at, axis in enumerate(axes):
                yield [x.size(axis or 0), *(abs(each[at] or 0) for each in (starts, ends) if at < len(each))]
        case "Gather" if indices := setting(1):
            yield [x.size(node.attributes.get_int("axis", 0)), max(abs(x or 0) for x in indices) + 1]
        case "TopK":
            yield [x.size(node.attributes.get_int("axis", -1)), *setting(1, "k")]
        case "Cast":
            yield from _elementwise([x.array, np.asarray(ir.DataType(node.attributes["to"].as_int()).max)])
        case "Trilu":
            yield [x.size(-1), *(abs(k or 0) + 1 for k in setting(1))]
        case op_type if op_type in _ELEMENTWISE:
            yield from _elementwise([fact(value).array for value in node.inputs if value])
        case _:
            yield [None, *_windows(node)]


@np.errstate(invalid="ignore")
def _elementwise(arrays: list[np.ndarray | None]) -> Iterator[Meeting]:
    """Yields the largest elements, as of positions, and then those of shapes one by one. Fractions are no sizes."""
    arrays = [x if x is None or x.dtype.kind != "f" or not (x % 1).any() else np.zeros(1) for x in arrays]
    sizes = [None if x is None or not x.size else np.abs(x.astype(np.float64)).ravel() for x in arrays]
    longest = max((x.size for x in sizes if x is not None), default=0)
    yield [None if x is None else float(x.max()) for x in sizes]
    for at in range(longest) if 1 < longest <= _SHAPE_ELEMENTS else ():
        yield [None if x is None else float(x[at % x.size]) for x in sizes]


def _windows(node: ir.Node) -> list[int]:
    """Returns the lengths of a fused attention's local windows."""
    attributes = node.attributes.values()
    return [x.as_int() for x in attributes if "window" in x.name and x.type == ir.AttributeType.INT]
