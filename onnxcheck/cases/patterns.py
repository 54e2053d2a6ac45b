"""Groups of nodes that optimisers match and replace, in the forms that exporters write them.

Axes often share one size here, so that a near miss with another axis or operand order is still a valid model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxcheck.cases.ops.quantization import codes, scales, zeros
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import is_integer, to_onnx

_FLOATS = ("float32", "float16", "float64")
_NUMBERS = (*_FLOATS, "int32", "int64")
_BYTES = ("uint8", "int8")


@dataclass(frozen=True)
class Pattern:
    draw: Callable[[Sketch], Any]
    types: Sequence[str]
    rounds: int


PATTERNS: dict[str, Pattern] = {}


def pattern(types: Sequence[str] = _FLOATS, rounds: int = 1) -> Callable[[Callable[[Sketch], Any]], Any]:
    """`rounds` grows with the number of forms that the function picks from."""

    def register(draw: Callable[[Sketch], Any]) -> Any:
        PATTERNS[draw.__name__] = Pattern(draw, types, rounds)
        return draw

    return register


def _cube(d: Sketch, rank: int = 3) -> tuple[str, int]:
    size = d.pick(3, 4, 8) if rank < 4 else d.pick(3, 4)
    return d.input(d.values([size] * rank)), size


def _activation(d: Sketch, x: str) -> str:
    op_type = d.pick("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Clip")
    return d.op(op_type, x, min=-0.5, max=1.5, alpha=0.25)


@pattern(rounds=3)
def layer_norm(d: Sketch) -> None:
    x, size = _cube(d)
    if d.chance(0.7):  # otherwise it is an RMS norm
        x = d.op("Sub", x, d.op("ReduceMean", x, axes=[-1], keepdims=1))
    square = d.op("Pow", x, 2.0) if d.chance(0.8) else d.op("Mul", x, x)
    root = d.op("Sqrt", d.op("Add", d.op("ReduceMean", square, axes=[-1], keepdims=1), d.pick(1e-5, 1e-2)))
    y = d.op("Mul", d.op("Div", x, root), d.uniform([size], 0.5, 2))
    if d.chance(0.7):
        d.op("Add", y, d.uniform([size]))


@pattern(rounds=2)
def skip_layer_norm(d: Sketch) -> None:
    x, size = _cube(d)
    if d.chance():
        x = d.op("Add", d.op("MatMul", x, d.uniform([size, size])), d.uniform([size]))
    x = d.op("Add", x, d.input(d.values([size] * 3)))
    d.op("LayerNormalization", x, *d.uniform([2, size], 0.5, 2), axis=-1, epsilon=0.01)


@pattern()
def embed_layer_norm(d: Sketch) -> None:
    size = d.pick(4, 8)
    words, segments = (d.input(d.uniform([2, size], 0, top, np.int64)) for top in (size - 1, 1))
    found = [
        d.op("Gather", d.uniform([size, size]), at, axis=0) for at in (words, [[*range(size)]], segments)
    ]
    d.op("LayerNormalization", d.op("Add", d.op("Add", *found[:2]), found[2]), *d.uniform([2, size]), axis=-1)


@pattern(rounds=3)
def gelu(d: Sketch) -> None:
    x, size = _cube(d)
    x = d.op("Add", x, d.uniform([size])) if d.chance() else x
    if d.chance():
        odd = d.op("Erf", d.op("Div", x, math.sqrt(2)))
    else:
        cubic = d.op("Add", x, d.op("Mul", d.op("Pow", x, 3.0), 0.044715))
        odd = d.op("Tanh", d.op("Mul", cubic, math.sqrt(2 / math.pi)))
    gate = d.op("Add", odd, 1.0)
    d.op("Mul", *((d.op("Mul", x, 0.5), gate) if d.chance() else (d.op("Mul", x, gate), 0.5)))


@pattern(rounds=2)
def gated_activation(d: Sketch) -> None:
    x, _ = _cube(d)
    match d.pick("swish", "quick gelu", "hard swish", "mish"):
        case "hard swish":
            gate = d.op("Div", d.op("Clip", d.op("Add", x, 3.0), 0.0, 6.0), 6.0)
        case "mish":
            gate = d.op("Tanh", d.op("Softplus", x))
        case form:
            gate = d.op("Sigmoid", x if form == "swish" else d.op("Mul", x, 1.702))
    d.op("Mul", x, gate)


@pattern()
def softmax(d: Sketch) -> None:
    x, size = _cube(d)
    if d.chance():
        y = d.op("Softmax", d.op("Add", x, d.input(d.values([size, 1, size]))), axis=-1)
        d.op(d.pick("Log", "Identity"), y)
    else:
        powers = d.op("Exp", d.op("Sub", x, d.op("ReduceMax", x, axes=[-1], keepdims=1)))
        d.op("Div", powers, d.op("ReduceSum", powers, axes=[-1], keepdims=1))


@pattern(types=_FLOATS[:2])
def attention(d: Sketch) -> None:
    heads, hidden = 2, 4
    x = d.op(
        "LayerNormalization", d.input(d.values([2, 2, hidden])), *d.uniform([2, hidden], 0.5, 1), axis=-1
    )

    def projected(source: str) -> str:
        return d.op("Add", d.op("MatMul", source, d.uniform([hidden, hidden])), d.uniform([hidden]))

    q, k, v = (
        d.op("Transpose", d.op("Reshape", projected(x), [0, 0, heads, hidden // heads]), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    mask = d.op("Unsqueeze", d.op("Unsqueeze", d.input([[1, 1], [1, 0]]), [1]), [2])
    bias = d.op("Mul", d.op("Sub", 1.0, d.op("Cast", mask, to=to_onnx(d.dtype))), -10000.0)
    scores = d.op("Add", d.op("Div", d.op("MatMul", q, k), math.sqrt(hidden // heads)), bias)
    context = d.op("Transpose", d.op("MatMul", d.op("Softmax", scores, axis=3), v), perm=[0, 2, 1, 3])
    d.op("Add", projected(d.op("Reshape", context, [0, 0, hidden])), x)


@pattern(types=_FLOATS[:2], rounds=6)
def conv_chain(d: Sketch) -> None:
    size = d.pick(4, 8, 16)
    x = start = d.input(d.values([1, size, size, size]))
    pads, group = [1] * 4, d.pick(1, 1, size)
    if d.chance(0.3):
        x, pads = d.op("Pad", x, [0, 0, 1, 1] * 2, 0.0, mode="constant"), [0] * 4
    x = d.op(
        "Conv",
        x,
        d.uniform([size, size // group, 3, 3], -0.3, 0.3),
        d.maybe(d.uniform([size])),
        pads=pads,
        group=group,
    )
    match d.pick("normalise", "normalise", "Add", "Mul", "residual", "nothing"):
        case "normalise":
            x = d.op("BatchNormalization", x, *d.uniform([3, size]), d.uniform([size], 0.01, 1), epsilon=0.01)
        case "Add" | "Mul" as op_type:
            x = d.op(op_type, x, d.uniform([size, 1, 1]))
        case "residual":
            x = d.op("Add", x, start)
    x = _activation(d, x)
    if d.chance(0.3):
        d.op(d.pick("MaxPool", "AveragePool"), x, kernel_shape=[2, 2], strides=[2, 2])


@pattern(rounds=2)
def pad_pool(d: Sketch) -> None:
    x = d.op("Pad", _cube(d, 4)[0], [0, 0, *d.several(2, 0, 1), 0, 0, 1, 1], 0.0, mode="constant")
    d.op(
        d.pick("MaxPool", "AveragePool"), x, kernel_shape=[2, 2], count_include_pad=d.pick(0, 1), ceil_mode=0
    )


@pattern(types=_NUMBERS, rounds=4)
def matmul_chain(d: Sketch) -> None:
    rank = d.pick(2, 2, 3)
    x, size = _cube(d, rank)
    w = d.pick(d.input, d.constant)(d.values([size, size]))
    x = d.op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]) if d.chance(0.3) else x
    w = d.op("Transpose", w, perm=[1, 0]) if d.chance(0.3) else w
    y = d.op("MatMul", d.op(d.pick("Mul", "Div"), x, 2.0) if d.chance(0.3) else x, w)
    y = d.op(d.pick("Mul", "Div"), y, 4.0) if d.chance(0.3) else d.op("Add", y, d.values([size]))
    if not is_integer(d.dtype) and rank == 2 and d.chance(0.3):
        d.op("BatchNormalization", y, *d.uniform([4, size], 0.1, 1), epsilon=0.01)
    elif not is_integer(d.dtype) and d.chance():
        _activation(d, y)


def _requantized(d: Sketch, x: str, scale: Any, zero: Any) -> str:
    return d.op("DequantizeLinear", d.op("QuantizeLinear", x, scale, zero), scale, zero)


@pattern(types=_BYTES, rounds=12)
def qdq(d: Sketch) -> None:
    op_type = d.pick(
        *(
            "Conv",
            "MatMul",
            "Gemm",
            "Add",
            "Mul",
            "Concat",
            "Sigmoid",
            "LeakyRelu",
            "Relu",
            "Softmax",
            "Clip",
        ),
        *("MaxPool", "AveragePool", "GlobalAveragePool", "Reshape", "Transpose", "Slice", "Resize", "Where"),
    )
    shape, scale, zero = [4] * (2 if op_type == "Gemm" else 4), scales(d, size=0.02), zeros(d)
    x = d.op("DequantizeLinear", d.input(codes(d, shape)), scale, zero)
    operands: dict[str, list[Any]] = {
        "Clip": [x, np.float32(-0.5), np.float32(1)],
        "Reshape": [x, [16, -1]],
        "Slice": [x, [1], [3]],
        "Resize": [x, None, np.array([1, 1, 2, 2], np.float32)],
    }
    inputs = operands.get(op_type, [x])
    if op_type in ("Conv", "MatMul", "Gemm"):
        channels, axis = d.pick([], [4]), 0 if op_type == "Conv" else 1
        w, w_scale = (
            codes(d, [4, 4, 2, 2] if op_type == "Conv" else [4, 4], "int8"),
            scales(d, channels, 0.002),
        )
        inputs.append(d.op("DequantizeLinear", w // 2, w_scale, np.zeros(channels, "int8"), axis=axis))
        if op_type != "MatMul":
            inputs.append(d.op("DequantizeLinear", d.uniform([4], -9000, 9000, "i"), w_scale * scale, axis=0))
    elif op_type in ("Add", "Mul", "Concat", "Where"):
        inputs.append(d.op("DequantizeLinear", d.input(codes(d, shape)), scales(d, size=0.02), zeros(d)))
        inputs = [d.input(d.values(shape, bool)), *inputs] if op_type == "Where" else inputs
    y = d.op(op_type, *inputs, axis=1, kernel_shape=[2, 2], transB=0)
    d.op("QuantizeLinear", y, *((scale, zero) if d.chance() else (scales(d, size=0.02), zeros(d))))


@pattern(types=_BYTES, rounds=3)
def quantize_chain(d: Sketch) -> None:
    x, scale, zero = d.input(d.values([4, 4], np.float32)), scales(d), zeros(d)
    x = d.op(d.pick("Relu", "Clip"), x, min=np.float32(-1), max=np.float32(2)) if d.chance() else x
    x = _requantized(d, x, scale, zero)
    x = d.op("Transpose", x, perm=[1, 0]) if d.chance(0.3) else x
    _requantized(d, x, *((scale, zero) if d.chance() else (scales(d), zeros(d))))


@pattern(types=_FLOATS[:1])
def dynamic_quantization(d: Sketch) -> None:
    x, size = _cube(d)
    x, kind = d.op("DynamicQuantizeLinear", x, outputs=3), d.pick(*_BYTES)
    sums = d.op("MatMulInteger", x, codes(d, [size, size], kind) // 2, f"{x}_2", zeros(d, dtype=kind))
    y = d.op("Mul", d.op("Cast", sums, to=to_onnx(d.dtype)), d.op("Mul", f"{x}_1", scales(d)))
    d.op("Add", y, d.uniform([size]))


@pattern(types=("float32", "int64"), rounds=10)
def transpose_chain(d: Sketch) -> None:
    rank = d.between(3, 4)
    (x, size), perm, axis = _cube(d, rank), d.shuffled(rank), d.axis(rank)
    x = d.op("Transpose", x, perm=perm)
    middles: dict[str, list[Any]] = {
        "Identity": [x],
        "Sub": [x, d.values(d.broadcastable([size] * rank))],
        "Concat": [x, x],
        "Pad": [x, d.several(2 * rank, 0, 1)],
        "Slice": [x, [1], [size], [axis]],
        "Tile": [x, d.several(rank, 1, 2)],
        "Gather": [x, [2, 0]],
    }
    middles |= {op_type: [x] for op_type in ("ReduceSum", "ReduceMax", "ArgMax", "Transpose")}
    middles |= {} if is_integer(d.dtype) else {"Softmax": [x]}
    op_type = d.pick(*middles)
    reduced: dict[str, Any] = {"axes": [axis], "keepdims": 1} if op_type.startswith("Reduce") else {}
    x = d.op(op_type, *middles[op_type], axis=axis, **reduced)
    d.op("Transpose", x, perm=np.argsort(perm).tolist())


@pattern(types=(*_NUMBERS, "uint8"), rounds=2)
def cast_chain(d: Sketch) -> None:
    x = d.input(d.values([4, 8], within=(0, 120)))
    for name in (d.pick(*_NUMBERS, "int8", "bool") for _ in range(d.between(1, 2))):
        x = d.op("Cast", x, to=to_onnx(name))
    d.op("Cast", x, to=to_onnx(d.dtype))


@pattern(types=_NUMBERS, rounds=4)
def identity(d: Sketch) -> None:
    """With a node on either side, since optimisers keep what reads an input or makes an output."""
    x = d.op(d.pick("Neg", "Identity"), _cube(d, 2)[0])
    y, op_type = d.input(d.uniform([], 1, 4)), d.pick("Add", "Sub", "Mul", "Div", "Pow", "inverse", "twice")
    if op_type == "inverse":
        x = d.op("Mul", d.op("Div", 1.0, y), x)
    elif op_type == "twice":
        op_type = d.pick("Add", "Sub", "Mul", "Div")
        x = d.op(op_type, d.op(op_type, x, 3.0), 2.0)
    else:
        x = d.op(op_type, x, float(op_type not in ("Add", "Sub")))
    d.op("Sub", x, y)


@pattern(types=_NUMBERS, rounds=2)
def selection(d: Sketch) -> None:
    x, size = _cube(d, 2)
    match d.pick("clips", "limits", "negated"):
        case "clips":
            d.op(
                "Clip", d.op("Relu", x) if d.chance() else d.op("Clip", x, -2.0, 1.0), d.pick(-1.0, 1.0), 2.0
            )
        case "limits":
            d.op("Min", d.op("Max", x, -1.0), 2.0)
        case _:
            d.op("Where", d.op("Not", d.op("Less", x, 1.0)), x, d.values([size]))


@pattern(types=("float32", "int64"), rounds=3)
def reshape_chain(d: Sketch) -> None:
    x, size = _cube(d)
    match d.pick("twice", "computed", "gathers", "slices", "filled"):
        case "twice":
            x = d.op("Reshape", d.op("Reshape", d.op("Unsqueeze", x, [1]), [size * size, -1]), [0, -1, 1])
        case "computed":
            first = d.op("Unsqueeze", d.op("Gather", d.op("Shape", x), 0, axis=0), [0])
            x = d.op("Reshape", x, d.op("Concat", first, [-1], axis=0))
        case "gathers":
            x = d.op("Concat", *(d.op("Gather", x, at, axis=1) for at in d.shuffled(size)), axis=0)
        case "slices":
            x = d.op("Concat", d.op("Slice", x, [1], [size], [1]), d.op("Slice", x, [0], [1], [1]), axis=1)
        case _:
            fill = numpy_helper.from_array(np.ones(1, d.dtype))
            x = d.op(
                "Mul", d.op("Expand", x, [size, 1]), d.op("ConstantOfShape", d.op("Shape", x), value=fill)
            )
    d.op("Neg", x)
