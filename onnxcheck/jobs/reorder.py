"""benchdnn's reorder check on any backend, with the reorder built from standard ops."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcheck import defaults
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Failure, Job, Worker
from onnxcheck.custom_ops import reorder_check
from onnxcheck.custom_ops.layouts import parse_layout
from onnxcheck.custom_ops.reorder import scales_shape
from onnxcheck.custom_ops.reorder_check import Outcome, Problem
from onnxcheck.numerics.dtypes import Array, to_onnx


def check_reorders(problems: Iterable[Problem], backend: str = defaults.CANDIDATE) -> dict[Problem, Outcome]:
    with Worker(Spec.parse(backend)) as worker:
        return {problem: _check(problem, worker) for problem in problems}


def stock_problems(src_layout: str = "nchw", dst_layout: str = "nhwc") -> list[Problem]:
    """benchdnn's own sweep, over the types that most backends have."""
    types = [np.dtype(name) for name in ("float32", "int32", "int8", "uint8")]
    return [
        Problem((2, 64, 13, 13), src_layout, source, dst_layout, destination, 2.0**power)
        for source, destination, power in product(types, types, range(-3, 4))
    ]


class _NotRun(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def _check(problem: Problem, worker: Worker) -> Outcome:
    def run(x: Array, scales: Array) -> Array:
        result = worker.run(Job(standard_reorder(problem, scales).SerializeToString, {"x": x}))
        if isinstance(result, Failure):
            raise _NotRun(
                Outcome("UNIMPLEMENTED" if result.kind == "unsupported" else "FAILED", result.message)
            )
        elsewhere.extend(result.elsewhere)
        return result.values[0]

    elsewhere: list[str] = []
    try:
        outcome = reorder_check.check(problem, run)
    except _NotRun as error:
        return error.outcome
    if elsewhere and outcome.state != "FAILED":
        return Outcome("UNIMPLEMENTED", f"ran on another provider: {', '.join(elsewhere)}")
    return outcome


def standard_reorder(problem: Problem, scales: Array) -> onnx.ModelProto:
    """A model that takes the source buffer `x` to the destination buffer."""
    source = parse_layout(problem.src_layout, problem.dims, "src_layout")
    destination = parse_layout(problem.dst_layout, problem.dims, "dst_layout")
    graph, origin = onnx.GraphProto(name="reorder"), [0] * len(problem.dims)

    def op(op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are names, or values that become constants."""
        name = f"{op_type}_{len(graph.node)}"
        names = [x if isinstance(x, str) else f"{name}_{index}" for index, x in enumerate(inputs)]
        constants = [(x, label) for x, label in zip(inputs, names, strict=True) if not isinstance(x, str)]
        graph.initializer.extend(numpy_helper.from_array(np.asarray(x), label) for x, label in constants)
        graph.node.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    x = op("Reshape", "x", [source.split[k] for k in source.order])
    x = op("Reshape", op("Transpose", x, perm=np.argsort(source.order).tolist()), source.padded)
    if source.padded != source.dims:
        x = op("Slice", x, origin, source.dims)

    dtype = problem.dst_type
    if not (problem.src_type == dtype == np.int32 and (scales == 1).all()):
        scales = scales.reshape(scales_shape(problem.dims, problem.scale_mask))
        x = value = op("Mul", op("Cast", x, to=onnx.TensorProto.FLOAT), scales)
        if dtype.kind in "iu":  # Cast leaves a value out of range undefined
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            x = op("Round" if problem.rounding == "nearest" else "Floor", x)
            x = op("Clip", x, np.float32(low), np.float32(min(high, 2**31 - 128)))
        x = op("Cast", x, to=to_onnx(dtype))
        if dtype == np.int32:  # float32 has nothing between 2**31 - 128 and 2**31
            x = op("Where", op("Less", value, np.float32(2**31)), x, np.int32(high))

    if destination.padded != destination.dims:
        x = op("Pad", x, [*origin, *np.subtract(destination.padded, destination.dims)])
    x = op("Transpose", op("Reshape", x, destination.split), perm=destination.order)
    x = op("Reshape", x, [destination.size])
    graph.input.append(helper.make_tensor_value_info("x", to_onnx(problem.src_type), [source.size]))
    graph.output.append(helper.make_tensor_value_info(x, to_onnx(dtype), [destination.size]))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
