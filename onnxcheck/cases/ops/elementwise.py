"""Ops that map elements to elements."""

import numpy as np

from onnxcheck.cases.generators import generates
from onnxcheck.cases.sketch import Sketch, allowed_types
from onnxcheck.numerics.dtypes import is_float, is_integer, packed_size, to_onnx

_DOMAINS = {
    "Acos": (-1, 1),
    "Asin": (-1, 1),
    "Atanh": (-0.99, 0.99),
    "Acosh": (1, 9),
    "Log": (0.01, 9),
    "Log1p": (-0.99, 9),
    "Sqrt": (0, 9),
}


@generates(
    *(
        "Abs",
        "Neg",
        "Sign",
        "Ceil",
        "Floor",
        "Round",
        "Reciprocal",
        "Exp",
        "Expm1",
        "Erf",
        "Not",
        "BitwiseNot",
    ),
    *("Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "IsNaN", "Identity", *_DOMAINS),
    *("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish"),
)
def unary(d: Sketch) -> None:
    d.node(d.values(d.shape(), within=_DOMAINS.get(d.op_type)))


@generates("Celu", "Elu", "Selu", "LeakyRelu", "ThresholdedRelu", "HardSigmoid", "Swish", "Shrink", "Gelu")
def activation(d: Sketch) -> None:
    names = ("alpha", "beta", "gamma", "lambd", "bias")
    options = (1.0, 2.0) if is_integer(d.dtype) else (0.1, 0.5, 1.5, 2.0)
    numbers = {name: d.maybe(*options) for name in names}
    d.node(d.values(d.shape()), approximate=d.maybe("none", "tanh", "tanh"), **numbers)


@generates("SwiGLU", "GeGLU")
def gated(d: Sketch) -> None:
    shape = d.shape(1)
    d.node(d.values(shape), d.values(shape), alpha=d.maybe(0.5, 1.702), approximate=d.maybe("none", "tanh"))


@generates("IsInf", rounds=3)
def is_inf(d: Sketch) -> None:
    d.node(d.values(d.shape()), detect_negative=d.maybe(0, 1), detect_positive=d.maybe(0, 1))


@generates(
    *("Add", "Sub", "Mul", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "StringConcat"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
    rounds=2,
)
def binary(d: Sketch) -> None:
    d.node(*map(d.values, d.broadcasting(2)))


@generates("Div", "Mod", rounds=2)
def division(d: Sketch) -> None:
    a, b = map(d.values, d.broadcasting(2))
    if is_integer(d.dtype):  # the spec defines no quotient by 0, nor one that overflows
        b = np.where((b == 0) | ((b == -1) & (a == np.iinfo(d.dtype).min).any()), np.array(3, d.dtype), b)
    d.node(a, b, fmod=1 if is_float(d.dtype) and d.opset < 28 else d.flag())


@generates("Pow", rounds=2)
def power(d: Sketch) -> None:
    (base, exponent), kind = d.broadcasting(2), d.type_for("T1") if d.opset >= 12 else d.dtype
    if is_integer(d.dtype):
        top = 9 if d.flavour == "extreme" else 3
        d.node(d.uniform(base, -top, top), d.uniform(exponent, 0, top, kind))
    elif d.chance():  # whole exponents, which have paths of their own
        d.node(
            d.values(base), d.uniform(exponent, -3, 4, np.int64).clip(-3 * (kind.kind != "u")).astype(kind)
        )
    else:
        d.node(d.values(base, within=(0.1, 4)), d.values(exponent, kind, within=(-3, 3)))


@generates("BitShift", rounds=2)
def bit_shift(d: Sketch) -> None:
    x, y = d.broadcasting(2)
    d.node(d.values(x), d.uniform(y, 0, 8 * d.dtype.itemsize - 1), direction=d.pick("LEFT", "RIGHT"))


@generates("Sum", "Mean", "Max", "Min", rounds=2)
def variadic(d: Sketch) -> None:
    count = d.between(1, 4)
    d.node(*map(d.values, d.broadcasting(count) if d.opset >= 8 else [d.shape()] * count))


@generates("PRelu", rounds=2)
def prelu(d: Sketch) -> None:
    shape = d.shape()
    d.node(d.values(shape), d.uniform(d.broadcastable(shape), -3, 3))


@generates("Where", rounds=3)
def where(d: Sketch) -> None:
    condition, x, y = d.broadcasting(3)
    d.node(d.values(condition, bool), d.values(x), d.values(y))


@generates("Clip", rounds=2)
def clip(d: Sketch) -> None:
    ends = np.sort(d.values([2]) if d.flavour == "extreme" else d.uniform([2], -3, 3))
    ends = ends[::-1] if d.opset >= 13 and d.chance(0.15) else ends  # then everything becomes `max`
    low, high = (d.maybe(end if d.opset >= 11 else float(end)) for end in ends)
    d.node(d.values(d.shape()), min=low, max=high)


@generates("Cast", "CastLike", rounds=2)
def cast(d: Sketch) -> None:
    target = d.pick(*(x for x in allowed_types(d.op_type, d.opset, "T2") if x.kind != "O"))
    if d.dtype.kind == "O":
        numbers = ["0", "1", "7", "100", *["-2.5", "1e-3", "1E2", "NaN", "+INF", "-inf"] * is_float(target)]
        x, target = d.among(d.shape(), numbers), np.dtype("f") if target.kind == "b" else target
    else:
        x = d.values(d.shape())
    like = d.values([1], target) if d.op_type == "CastLike" else None
    d.node(x, like, to=to_onnx(target), saturate=d.maybe(0, 1) if "float8" in target.name else None)


@generates("BitCast", without=["special"])
def bit_cast(d: Sketch) -> None:
    allowed = allowed_types(d.op_type, d.opset, "T2")
    alike = [x for x in allowed if packed_size(x, 8) == packed_size(d.dtype, 8) and x.kind != "b"]
    d.node(d.values(d.shape()), to=to_onnx(d.pick(*alike)))


@generates("Dropout")
def dropout(d: Sketch) -> None:
    """Only where it is not random: for inference, or with a ratio of 0."""
    training = d.maybe(np.False_, np.True_)
    ratio = np.float32(0) if training else d.maybe(np.float32(0.5))
    outputs = d.between(1, 2) if d.opset >= 12 else 1
    d.node(d.values(d.shape()), ratio=ratio, training_mode=training, outputs=outputs)
