"""Walks a graph with concrete input shapes and no data, to find the first node that they would break."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnxcheck.inputs.folding import FOLDS
from onnxcheck.numerics.dtypes import Array, from_onnx

MAX_FOLDED = 1024  # elements: enough for shapes and position ranges, and it leaves weights unread


@dataclass(frozen=True)
class Fact:
    """What is known of a tensor. `content` is set only for small ones."""

    dtype: int = 0
    shape: tuple[int | None, ...] | None = None
    content: bytes | None = None

    @classmethod
    def of(cls, array: Array) -> "Fact":
        small = array.size <= MAX_FOLDED and array.dtype.kind in "biuf"
        return cls(ir.DataType.from_numpy(array.dtype), array.shape, array.tobytes() if small else None)

    @property
    def array(self) -> Array | None:
        if self.content is None:
            return None
        return np.frombuffer(self.content, from_onnx(self.dtype)).reshape(self.sizes or ())

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        known = tuple(size for size in self.shape or () if size is not None)
        return known if known == self.shape else None

    def size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape and -len(self.shape) <= axis < len(self.shape) else None


@dataclass
class Outcome:
    facts: dict[ir.Value, Fact]
    passed: int = 0  # nodes before the broken one
    broken: ir.Node | None = None


@dataclass
class Rehearsal:
    model: ir.Model
    excused: set[ir.Node] = field(default_factory=set)  # broken whatever the sizes, so walked past
    work: int = 0  # nodes inferred so far
    _results: dict[tuple[ir.Node, tuple[Fact, ...]], list[Fact] | None] = field(default_factory=dict)
    _declared: dict[ir.Value, Fact] = field(default_factory=dict)

    def run(self, inputs: Mapping[ir.Value, Fact]) -> Outcome:
        outcome = Outcome(dict(inputs))
        self._walk(self.model.graph, outcome)
        return outcome

    def fact(self, value: ir.Value | None, outcome: Outcome) -> Fact:
        if value is None:
            return Fact()
        if value in outcome.facts:
            return outcome.facts[value]
        if value not in self._declared:
            self._declared[value] = _declared(value)
        return self._declared[value]

    def _walk(self, graph: ir.Graph, outcome: Outcome) -> None:
        for node in graph:
            if node.op_type == "Constant":
                continue
            inputs = tuple(self.fact(value, outcome) for value in node.inputs)
            if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
                self._enter(node, inputs, outcome)
            else:
                if (node, inputs) not in self._results:
                    self._results[node, inputs] = self._apply(node, inputs)
                if (results := self._results[node, inputs]) is not None:
                    outcome.facts.update(zip(node.outputs, results, strict=False))
                elif node not in self.excused:
                    outcome.broken = node
            if outcome.broken is not None:
                return
            outcome.passed += 1

    def _enter(self, node: ir.Node, inputs: tuple[Fact, ...], outcome: Outcome) -> None:
        bodies = {
            name: a.as_graph() for name, a in node.attributes.items() if a.type == ir.AttributeType.GRAPH
        }
        if node.op_type == "If" and inputs and (condition := inputs[0].array) is not None:
            skipped = bodies.pop("else_branch" if condition.any() else "then_branch", ())
            outcome.passed += len(skipped)
        for body in bodies.values():
            if node.op_type == "Loop":  # the first iteration
                outcome.facts.update(zip(body.inputs[2:], inputs[2:], strict=False))
            if outcome.broken is None:
                self._walk(body, outcome)
        if node.op_type == "If":
            for value, *returned in zip(
                node.outputs, *(body.outputs for body in bodies.values()), strict=False
            ):
                if len(facts := {self.fact(result, outcome) for result in returned}) == 1:
                    outcome.facts[value] = facts.pop()

    def _apply(self, node: ir.Node, inputs: tuple[Fact, ...]) -> list[Fact] | None:
        """The facts of the node's outputs: none of them if it cannot tell, None if the node breaks."""
        self.work += 1
        named = {value.name or "": fact for value, fact in zip(node.inputs, inputs, strict=True) if value}
        if not all(fact.dtype for fact in named.values()):
            return []
        try:
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.model.opset_imports.get(node.domain, 1), node.domain),
                ir.serde.serialize_node(node),
                {name: helper.make_tensor_type_proto(fact.dtype, fact.shape) for name, fact in named.items()},
                {name: numpy_helper.from_array(a) for name, f in named.items() if (a := f.array) is not None},
                opset_imports=[helper.make_opsetid(*opset) for opset in self.model.opset_imports.items()],
            )
        except onnx.shape_inference.InferenceError:
            return None
        except (onnx.defs.SchemaError, onnx.checker.ValidationError, ValueError, IndexError, RuntimeError):
            return []
        outputs = [_inferred(types.get(value.name or "", onnx.TypeProto())) for value in node.outputs]
        if node.domain or not outputs:
            return outputs
        return (
            None if _breaks(node, inputs, outputs[0]) else [_folded(node, inputs, outputs[0]), *outputs[1:]]
        )


def _declared(value: ir.Value) -> Fact:
    if (tensor := value.const_value) is not None:
        if tensor.size <= MAX_FOLDED and tensor.dtype != ir.DataType.STRING:
            return Fact.of(tensor.numpy())
        return Fact(tensor.dtype, tuple(tensor.shape.numpy()))
    if not isinstance(value.type, ir.TensorType):
        return Fact()
    if value.shape is None:
        return Fact(value.type.dtype)
    return Fact(value.type.dtype, tuple(d if isinstance(d, int) and d >= 0 else None for d in value.shape))


def _inferred(proto: onnx.TypeProto) -> Fact:
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return Fact(tensor.elem_type)
    return Fact(
        tensor.elem_type, tuple(d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim)
    )


def _folded(node: ir.Node, inputs: tuple[Fact, ...], output: Fact) -> Fact:
    if output.sizes is None or math.prod(output.sizes) > MAX_FOLDED or not output.dtype:
        return output
    attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
    result: object = None
    # An attribute that a fold does not know, or arithmetic that fails, leaves the content unknown.
    with suppress(TypeError, ValueError, IndexError, ArithmeticError), np.errstate(all="ignore"):
        if node.op_type == "Shape" and (shape := inputs[0].sizes) is not None:
            result = shape[attributes.get("start") : attributes.get("end")]
        elif node.op_type == "Size" and (shape := inputs[0].sizes) is not None:
            result = math.prod(shape)
        elif node.op_type in FOLDS and all(fact.content is not None or not fact.dtype for fact in inputs):
            result = FOLDS[node.op_type](*(fact.array for fact in inputs), **attributes)
        if result is not None:
            return Fact.of(np.asarray(result).astype(from_onnx(output.dtype)).reshape(output.sizes))
    return output


def _breaks(node: ir.Node, inputs: tuple[Fact, ...], output: Fact) -> bool:
    """The conditions that runtimes enforce and ONNX's shape inference does not."""
    x, second, *_ = (*inputs, Fact(), Fact())
    get = node.attributes.get_int
    if any(size is not None and size < 0 for size in output.shape or ()):
        return True
    match node.op_type:
        case "Conv" | "ConvInteger" | "QLinearConv":
            weight = inputs[3] if node.op_type == "QLinearConv" else second
            channels = (weight.size(1) or 0) * (get("group") or 1)
            return _differ(x.size(1), channels or None) or _window_overhangs(node, x, weight.shape)
        case "MaxPool" | "AveragePool" | "LpPool":
            return 0 in (output.shape or ())[2:] or (
                not get("ceil_mode") and _window_overhangs(node, x, None)
            )
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            return _differ(x.size(1), second.size(0))
        case "LayerNormalization" | "RMSNormalization" | "PRelu":
            pairs = zip((x.shape or ())[::-1], (second.shape or ())[::-1], strict=False)
            return any(scale != 1 and _differ(size, scale) for size, scale in pairs)
        case "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" if x.shape and second.shape:
            return any(map(_differ, x.shape[:1] + x.shape[2:], second.shape))
        case "STFT":
            return output.size(1) == 0
        case "Gemm":
            return _differ(x.size(0 if get("transA") else 1), second.size(1 if get("transB") else 0))
        case "RNN" | "GRU" | "LSTM":
            batches = [fact.size(0 if at == 0 else 1) for at, fact in enumerate(inputs[4:7])]
            return _differ(x.size(2), second.size(2)) or (not get("layout") and _differ(x.size(1), *batches))
        case "Attention":
            heads = x.size(3), second.size(3)
            return _differ(*(fact.size(0) for fact in inputs[:3])) or _differ(*heads)
        case "Reshape" if x.sizes is not None and output.sizes is not None:
            return math.prod(x.sizes) != math.prod(output.sizes)
        case "SpaceToDepth":
            return any((x.size(axis) or 0) % (get("blocksize") or 1) for axis in (2, 3))
        case "DepthToSpace":
            return bool((x.size(1) or 0) % (get("blocksize") or 1) ** 2)
        case "Gather" if (indices := second.array) is not None and (size := x.size(get("axis") or 0)):
            return bool(((indices >= size) | (indices < -size)).any())
        case "Pad" if node.attributes.get_string("mode") == "reflect" and x.sizes and len(inputs) < 4:
            pads = () if second.array is None else second.array.ravel()
            return any(pad >= size > 0 for pad, size in zip(pads, x.sizes * 2, strict=False))
    return False


def _differ(*sizes: int | None) -> bool:
    return len(set(sizes) - {None}) > 1


def _window_overhangs(node: ir.Node, x: Fact, weight: tuple[int | None, ...] | None) -> bool:
    kernel = node.attributes.get_ints("kernel_shape") or (weight or ())[2:]
    if "SAME" in (node.attributes.get_string("auto_pad") or ""):
        return False
    pads = node.attributes.get_ints("pads") or [0] * 2 * len(kernel)
    dilations = node.attributes.get_ints("dilations") or [1] * len(kernel)
    axes = zip((x.shape or ())[2:], kernel, dilations, pads, pads[len(kernel) :], strict=False)
    return any(size and k and size + before + after <= (k - 1) * d for size, k, d, before, after in axes)
