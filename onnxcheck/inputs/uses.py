"""Follows an input through the ops that only move or rescale its values, to the ops that depend on them."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxcheck.inputs.rehearsal import Fact

_KEEP_ORDER = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Dropout"}
_MOVE = {"Compress", "Expand", "Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split", "Tile"}
_MOVE |= {"Transpose", "ReduceMax", "ReduceMin", "OptionalGetElement", "SequenceAt", "ConcatFromSequence"}
_KEEP_SIGN = {"Add", "Div", "Mul", "Sum", "Mean", "Min", "ReduceSum", "ReduceMean", "CumSum", "Sqrt"}


@dataclass(frozen=True)
class Use:
    """Input `index` of `node` receives `scale * x + offset`, for values `x` of the model's input."""

    node: ir.Node
    index: int
    scale: float = 1
    offset: float = 0
    whole: bool = True  # all the elements, in their order
    mixed: bool = False  # combined with other tensors, so that only the sign carries over


def find_uses(start: ir.Value, fact: Callable[[ir.Value | None], Fact]) -> Iterator[Use]:
    """Nearest first, those in subgraphs too."""
    queue = deque(Use(node, index) for node, index in start.uses())
    seen = {start}
    while queue:
        yield (use := queue.popleft())
        for value, onward in _onward(use, fact):
            if value not in seen:
                seen.add(value)
                queue.extend(replace(onward, node=node, index=index) for node, index in value.uses())


def _onward(use: Use, fact: Callable[[ir.Value | None], Fact]) -> list[tuple[ir.Value, Use]]:
    node, op = use.node, use.node.op_type
    part = replace(use, whole=False)
    if op in ("Loop", "Scan") and (body := node.attributes.get_graph("body")):
        bound = body.inputs[use.index : use.index + 1] if op == "Scan" or use.index else []
        return [(value, part if op == "Scan" else use) for value in bound]
    if op in _KEEP_ORDER and use.index == 0:
        onward = use
    elif (op in _MOVE and use.index == 0) or op == "Concat" or (op == "Where" and use.index):
        onward = part
    elif op in ("Add", "Sub", "Mul", "Div") and (affine := _affine(use, fact)):
        onward = affine
    elif op in _KEEP_SIGN and len(set(node.inputs)) == len(node.inputs):  # x * x is positive anyway
        onward = replace(part, mixed=True)
    else:
        return []
    return [(value, onward) for value in node.outputs]


def _affine(use: Use, fact: Callable[[ir.Value | None], Fact]) -> Use | None:
    other = fact(use.node.inputs[use.index - 1]).array
    if other is None or other.size != 1 or not abs(k := float(other.item())) < float("inf"):
        return None
    match use.node.op_type, use.index:
        case "Add", _:
            return replace(use, offset=use.offset + k)
        case "Sub", 0:
            return replace(use, offset=use.offset - k)
        case "Sub", 1:
            return replace(use, scale=-use.scale, offset=k - use.offset)
        case "Mul", _ if use.scale * k:
            return replace(use, scale=use.scale * k, offset=use.offset * k)
        case "Div", 0 if k and use.scale / k:
            return replace(use, scale=use.scale / k, offset=use.offset / k)
    return None
