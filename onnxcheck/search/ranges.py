"""Proves from the graph alone between which numbers a tensor lies, whatever the model's inputs are."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import onnx_ir as ir

from onnxcheck.numerics.dtypes import Array

Range = tuple[float, float]
ANYTHING: Range = (-math.inf, math.inf)
_UNIT: Range = (0.0, 1.0)
_NOT_NEGATIVE: Range = (0.0, math.inf)
_MAX_DEPTH = 64  # nodes; what lies further back counts as unknown

_FIXED: dict[str, Range] = {
    **dict.fromkeys(("HardSigmoid", "Hardmax", "Sigmoid", "Softmax"), _UNIT),
    **dict.fromkeys(("Cos", "Erf", "Sign", "Sin", "Softsign", "Tanh"), (-1.0, 1.0)),
    **dict.fromkeys(("ArgMax", "ArgMin", "Cosh", "Exp", "Shape", "Size", "Softplus", "Sqrt"), _NOT_NEGATIVE),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _NOT_NEGATIVE),
    "LogSoftmax": (-math.inf, 0.0),
}
# Each element of the result is one of the first input's, or a mean of some.
_SELECTING = {
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "GlobalAveragePool"),
    *("GlobalMaxPool", "Identity", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Unsqueeze"),
}
_MONOTONE: dict[str, Callable[[float, float], float]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b if a and b else 0.0,
    "Min": min,
    "Max": max,
}


def constant_of(value: ir.Value | None) -> Array | None:
    """Returns the numbers of a constant, or of a cast or a copy of one."""
    if value is None or value.is_graph_input():
        return None
    if value.const_value is not None:
        return None if value.const_value.dtype == ir.DataType.STRING else value.const_value.numpy()
    node = value.producer()
    if node is None or node.op_type not in ("Cast", "CastLike", "Identity") or value.dtype is None:
        return None
    data = constant_of(node.inputs[0])
    with np.errstate(all="ignore"):
        return None if data is None else data.astype(value.dtype.numpy())


def operand(node: ir.Node, index: int, attribute: str) -> Array | None:
    """Returns a setting that is a constant input in later opsets, and an attribute in earlier ones."""
    if attribute in node.attributes:
        return np.asarray(node.attributes[attribute].value)
    return constant_of(node.inputs[index]) if index < len(node.inputs) else None


class Ranges:
    """The ranges of one model's tensors. `ranges[value]` is the least and the greatest possible element."""

    def __init__(self) -> None:
        self._known: dict[ir.Value, Range] = {}
        self._depth = 0

    def __getitem__(self, value: ir.Value | None) -> Range:
        if value is None or self._depth > _MAX_DEPTH:
            return ANYTHING
        if value not in self._known:
            self._depth += 1
            low, high = self._of(value)
            self._depth -= 1
            least, greatest = _of_type(value.dtype)
            # Integers wrap around, and a NaN compares as false.
            self._known[value] = (low, high) if least <= low <= high <= greatest else (least, greatest)
        return self._known[value]

    def _of(self, value: ir.Value) -> Range:
        data, node = constant_of(value), value.producer()
        if data is not None and data.size and data.dtype.kind != "c":
            return float(data.min()), float(data.max())
        if node is None or node.domain or not node.inputs:
            return ANYTHING
        if node.op_type in _FIXED:
            return _FIXED[node.op_type]
        if node.op_type in _SELECTING and (not value.index() or node.op_type == "Split"):
            return self[node.inputs[0]]
        if node.op_type == "Mul" and node.inputs[0] is node.inputs[1]:
            return _NOT_NEGATIVE
        if node.op_type in _MONOTONE and len(node.inputs) == 2:
            corners = [_MONOTONE[node.op_type](*x) for x in product(*(self[x] for x in node.inputs))]
            corners = [x for x in corners if not math.isnan(x)] or list(ANYTHING)
            return min(corners), max(corners)
        return self._of_other(node)

    def _of_other(self, node: ir.Node) -> Range:
        match node.op_type:
            case "Relu":
                low, high = self[node.inputs[0]]
                return max(low, 0), max(high, 0)
            case "Neg":
                low, high = self[node.inputs[0]]
                return -high, -low
            case "Abs":
                low, high = self[node.inputs[0]]
                return max(low, -high, 0), max(-low, high)
            case "AveragePool":  # padding may count as zeros
                low, high = self[node.inputs[0]]
                return min(low, 0), max(high, 0)
            case "ReduceSum" | "CumSum":
                low, high = self[node.inputs[0]]
                return -math.inf if low < 0 else 0, math.inf if high > 0 else 0
            case "Div" | "Reciprocal" if all(self[x][0] >= 0 for x in node.inputs):
                return _NOT_NEGATIVE
            case "Div" if (by := constant_of(node.inputs[1])) is not None and by.size == 1 and by.item() > 0:
                low, high = self[node.inputs[0]]
                return (low / by.item(), high / by.item()) if by.dtype.kind == "f" else ANYTHING
            case "Pow" if (power := constant_of(node.inputs[1])) is not None and not (power % 2).any():
                return _NOT_NEGATIVE
            case "Concat" | "Where":
                parts = [self[x] for x in node.inputs[node.op_type == "Where" :]]
                return min(low for low, _ in parts), max(high for _, high in parts)
            case "Cast" if (dtype := node.outputs[0].dtype) and dtype.is_floating_point():
                return self[node.inputs[0]]
            case "Clip":
                return self._clipped(node)
        return ANYTHING

    def _clipped(self, node: ir.Node) -> Range:
        ends = self[node.inputs[0]]
        for index, name, pick in ((1, "min", max), (2, "max", min)):
            if (limit := operand(node, index, name)) is not None:
                ends = pick(ends[0], float(limit.item())), pick(ends[1], float(limit.item()))
            elif index < len(node.inputs) and node.inputs[index]:
                return ANYTHING
        return ends


def _of_type(dtype: ir.DataType | None) -> Range:
    if dtype == ir.DataType.BOOL:
        return _UNIT
    return (float(dtype.min), float(dtype.max)) if dtype and dtype.is_integer() else ANYTHING
