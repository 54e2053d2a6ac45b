"""Cuts the evaluation of a large region into slices, since a bound takes many times a tensor's memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region, name_of, operands
from onnxcheck.numerics.dtypes import Array
from onnxcheck.oracle.evaluate import Value

SLICE_ELEMENTS = 2**19

Axis = int | None  # counted from the end, as broadcasting does; None where a tensor is needed whole

_ELEMENTWISE = {
    "Abs", "Add", "And", "BiasGelu", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp",
    "FastGelu", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity",
    "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Not", "Or",
    "PRelu", "Pow", "QuickGelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus",
    "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where",
}  # fmt: skip
_BY_SAMPLE = {
    "AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "GroupNormalization",
    "InstanceNormalization", "MaxPool",
}  # fmt: skip
_BY_ROW = {"LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax"}


class Slice(NamedTuple):
    inputs: Mapping[str, Value]
    axis: int = 0
    start: int = 0
    stop: int | None = None  # None for the whole

    def of(self, output: Value) -> Value:
        if self.stop is None:
            return output
        assert isinstance(output, np.ndarray)
        return _cut(output, self.axis, self.start, self.stop)


def slices(
    region: Region, inputs: Mapping[str, Value], results: Sequence[Sequence[Value]], at_once: int = 1
) -> Iterator[Slice]:
    """Parts of the inputs that give parts of the `results` of each side; or else the whole.

    They are so small that `at_once` of them can be evaluated together.
    """
    shapes = {x.shape if isinstance(x, np.ndarray) else () for side in results for x in side}
    tensors = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}
    largest = max((x.size for x in [*tensors.values(), *results[0]] if isinstance(x, np.ndarray)), default=0)
    if len(shapes) == 1 and largest > 2 * SLICE_ELEMENTS:
        shape = shapes.pop()
        tensors |= {name_of(each): each.const_value.numpy() for each in region.constants if each.const_value}
        for axis in sorted(range(-len(shape), 0), key=lambda axis: -shape[axis]):
            length = shape[axis]
            if length > 1 and (axes := _input_axes(region, tensors, axis, length)):
                step = max(1, length * SLICE_ELEMENTS // (largest * at_once))
                for start in range(0, length, step):
                    parts = {name: _cut(tensors[name], at, start, start + step) for name, at in axes.items()}
                    yield Slice({**inputs, **parts}, axis, start, start + step)
                return
    yield Slice(inputs)


def _cut(array: Array, axis: int, start: int, stop: int) -> Array:
    return array.swapaxes(axis, 0)[start:stop].swapaxes(axis, 0)


def _input_axes(region: Region, tensors: Mapping[str, Array], axis: int, length: int) -> dict[str, int]:
    """Follows an axis of the outputs back to the inputs. Empty if some node mixes elements along it."""
    needed: dict[ir.Value, set[Axis]] = defaultdict(set, {value: {axis} for value in region.outputs})
    for node in reversed(region.nodes):
        for wanted in {each for value in node.outputs for each in needed[value]}:
            sources = [] if wanted is None else _operand_axes(node, wanted, region.opsets, tensors)
            if sources is None:
                return {}
            by_position = zip(node.inputs, [*sources, *[None] * len(node.inputs)], strict=False)
            for value, source in by_position if sources else ((value, None) for value in operands(node)):
                if value is not None:
                    needed[value].add(source)
    axes: dict[str, int] = {}
    for value in (*region.inputs, *region.constants):
        shape = tensors[name_of(value)].shape if value.name in tensors else ()
        cuts = {at if at and -at <= len(shape) and shape[at] != 1 else None for at in needed[value]}
        if len(cuts) > 1 or any(at and shape[at] != length for at in cuts):
            return {}
        axes |= {name_of(value): at for at in cuts if at}
    return axes


def _rank(value: ir.Value | None, tensors: Mapping[str, Array]) -> int:
    """From the data where inference has lost it, as after a Reshape. 0 if it is not known."""
    if value is not None and value.name in tensors:
        return tensors[name_of(value)].ndim
    return len(value.shape) if value is not None and value.shape is not None else 0


def _operand_axes(
    node: ir.Node, axis: int, opsets: Mapping[str, int], tensors: Mapping[str, Array]
) -> list[Axis] | None:
    """For the leading inputs, the axis that becomes this one of the output. None if there is no such axis."""
    op, attributes = node.op_type, node.attributes
    ranks = [_rank(value, tensors) for value in node.inputs]
    if op in _ELEMENTWISE:
        return [axis] * len(ranks)
    if op == "Transpose" and (order := attributes.get_ints("perm")):
        return [order[axis] - len(order)] if -axis <= len(order) else None
    if not ranks or not ranks[0] or sum(bool(value.name) for value in node.outputs) > 1:
        return None
    if op == "MatMul" and min(ranks) >= 2:
        return {-1: [None, -1], -2: [-2, None]}.get(axis, [axis, axis])
    if op in _BY_SAMPLE:
        return [axis] if axis == -ranks[0] else None
    if op in _BY_ROW:
        default = 1 if "Softmax" in op and opsets[""] < 13 else -1
        first: int = attributes["axis"].value if "axis" in attributes else default
        return [axis] * len(ranks) if axis + ranks[0] < first % ranks[0] else None
    if op.startswith("Reduce") and attributes.get_int("keepdims") != 0:
        given = node.inputs[-1].const_value if len(ranks) > 1 and node.inputs[-1] else None
        reduced = given.numpy().tolist() if given else attributes.get_ints("axes", [])
        return [axis] if reduced and all((axis - each) % ranks[0] for each in reduced) else None
    return None
