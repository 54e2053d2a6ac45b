"""Each pattern as it is, and with one thing changed, so that an optimiser must not treat it the same way.

The changes know nothing of any pattern or optimiser. One is kept if the model is still valid.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxcheck.cases.case import Case, CaseData
from onnxcheck.cases.patterns import PATTERNS
from onnxcheck.cases.sketch import Sketch
from onnxcheck.graph.region import Region
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values

_OPSETS = (17, 21)  # on either side of axes becoming inputs, and of the newer quantisation
_TRIES = 40
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Where")
_SIBLINGS = [
    *(("Add", "Sub"), ("Mul", "Div"), ("Min", "Max"), ("Erf", "Tanh", "Sigmoid")),
    *(("ReduceMean", "ReduceMax"), ("Softmax", "LogSoftmax")),
]
_STEERING = ("Reshape", "Unsqueeze", "Slice", "Tile", "Expand", "Gather", "Pad", "Reduce")
_FREE_ATTRIBUTES = ("keepdims", "transB", "count_include_pad", "ceil_mode")

#: Changes a node of the sketch, and tells whether that node had anything of the kind to change.
Change = Callable[[Sketch, onnx.NodeProto], bool]


def _operand(d: Sketch, node: onnx.NodeProto, fits: Callable[[Array], Any]) -> tuple[int, Array] | None:
    """The position and value of one of the node's constants."""
    found = [(at, d.tensors[x]) for at, x in enumerate(node.input) if x in d.tensors and x not in d.fed]
    found = [(at, value) for at, value in found if fits(value)]
    return d.pick(*found) if found else None


def _constant(d: Sketch, node: onnx.NodeProto) -> bool:
    if node.op_type.startswith(_STEERING) and node.op_type != "Pad":
        return False
    if not (found := _operand(d, node, lambda x: is_float(x.dtype) or (x.dtype == d.dtype and not x.ndim))):
        return False
    at, old = found
    if is_float(old.dtype):
        nudge = min(np.finfo(old.dtype).eps * 2**12, 2**-4)
        options = [old * 2, old + 1, old * (1 + nudge) if old.any() else old + nudge]
        options += [-old] * ("Linear" not in node.op_type and "Normalization" not in node.op_type)
    else:
        options = [old + 1, old + 2]
    node.input[at] = d.constant(np.asarray(d.pick(*options), old.dtype))
    return node.op_type != "Resize"


def _axis(d: Sketch, node: onnx.NodeProto) -> bool:
    for attribute in node.attribute:
        if attribute.name == "perm":
            attribute.ints[:] = d.shuffled(len(attribute.ints))
        elif attribute.name == "axes":
            attribute.ints[:] = d.pick([0], [1], [-2], [1, 2])
        elif attribute.name == "axis":
            attribute.i = d.pick(*{0, 1, -1, -2} - {attribute.i})
        else:
            continue
        return True
    if node.op_type.startswith("Reduce") and len(node.input) > 1:
        node.input[1] = d.constant(d.pick([0], [1], [-2], [1, 2]))
        return True
    return False


def _attribute(d: Sketch, node: onnx.NodeProto) -> bool:
    for attribute in node.attribute:
        if attribute.name in _FREE_ATTRIBUTES:
            attribute.i = 1 - attribute.i
        elif attribute.name == "mode":
            attribute.s = d.pick(b"edge", b"reflect")
        elif attribute.type == attribute.FLOAT:
            attribute.f *= 8
        else:
            continue
        return True
    return False


def _order(d: Sketch, node: onnx.NodeProto) -> bool:
    if node.op_type not in (*_BROADCASTING, "MatMul", "Concat") or node.input[-1] == node.input[-2]:
        return False
    node.input[-2:] = node.input[-2:][::-1]
    return node.op_type != "Div" or is_float(d.dtype)  # it might divide by 0


def _broadcast(d: Sketch, node: onnx.NodeProto) -> bool:
    if node.op_type not in _BROADCASTING or not (found := _operand(d, node, lambda x: True)):
        return False
    (at, old), size = found, d.tensors[d.fed[0]].shape[-1]
    ramp = old + np.arange(size).astype(old.dtype) if old.size == 1 else old.ravel()
    node.input[at] = d.constant(
        d.pick(old[..., None], old.reshape([1] * (5 - old.ndim) + [*old.shape]), ramp)
    )
    return True


def _op(d: Sketch, node: onnx.NodeProto) -> bool:
    others = [x for group in _SIBLINGS if node.op_type in group for x in group if x != node.op_type]
    if not others or (others == ["Div"] and not is_float(d.dtype)):  # it might divide by 0
        return False
    node.op_type = d.pick(*others)
    return True


def _source(d: Sketch, node: onnx.NodeProto) -> bool:
    """An operand comes from elsewhere: a constant at run time, or another tensor where a result was read."""
    at = d.between(0, len(node.input) - 1)
    if (name := node.input[at]) in d.tensors:
        node.input[at] = d.input(d.tensors[name])
        return name not in d.fed
    node.input[at] = d.input(d.values(d.tensors[d.fed[0]].shape, within=(1, 3)))
    return bool(name) and (at == 0 or node.op_type in _BROADCASTING)


def _output(d: Sketch, node: onnx.NodeProto) -> bool:
    """A result inside the pattern is needed outside it."""
    inner = any(node.output[0] in other.input for other in d.graph.node)
    return inner and bool(d.op("Identity", node.output[0]))


_CHANGES: dict[str, Change] = {
    change.__name__[1:]: change
    for change in (_constant, _axis, _attribute, _order, _broadcast, _op, _source, _output)
}


def pattern_cases(depth: int = 1) -> Iterator[Case]:
    """Another type is the near miss that every pattern has by its id."""
    for name, pattern in PATTERNS.items():
        for opset, dtype, change in product(_OPSETS, pattern.types, ["exact", *_CHANGES]):
            main = dtype == pattern.types[0]
            if main or opset == _OPSETS[0]:
                for number in range(pattern.rounds * depth * (2 if main else 1)):
                    key = f"pattern:{name}-{opset}/{dtype}/{change}.{number}"
                    yield Case(
                        key, f"pattern:{name}", dtype, opset, partial(_build, key, name, opset, dtype, change)
                    )


def _build(key: str, name: str, opset: int, dtype: str, change: str) -> CaseData:
    """A pattern that has nothing of the kind to change gets another change."""
    for attempt in range(_TRIES):
        d = Sketch(f"{key}#{attempt}", name, opset, np.dtype(dtype), "plain")
        PATTERNS[name].draw(d)
        kind = change if attempt < _TRIES // 8 else d.pick(*_CHANGES)
        if kind == "exact" or _changed(d, _CHANGES[kind]):
            with suppress(onnx.shape_inference.InferenceError, InvalidInputs):
                stimulus = d.finish()
                with suppress(NoOracle):  # shape inference alone lets some invalid models through
                    right_values(Region.whole(ir.from_proto(stimulus.model)), stimulus.feeds)
                return stimulus
    raise AssertionError(f"{key} has no valid near miss")


def _changed(d: Sketch, change: Change) -> bool:
    for index in d.shuffled(len(d.graph.node)):
        node = onnx.NodeProto()
        node.CopyFrom(d.graph.node[index])
        if change(d, node):
            d.graph.node[index].CopyFrom(node)
            return True
    return False
