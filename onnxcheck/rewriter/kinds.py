"""What the rewriter must know about a node or a value."""

import onnx_ir as ir

from onnxcheck.custom_ops.registry import Op, lookup
from onnxcheck.graph.region import is_constant

_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"),
    *("BiasDropout", "BitmaskDropout", "BitmaskBiasDropout", "Sampling"),  # com.microsoft
}
_CANNOT_CROSS = {
    "UNDEFINED",
    "COMPLEX64",
    "COMPLEX128",
    "FLOAT8E8M0",
    "INT2",
    "UINT2",
    "FLOAT6E2M3",
    "FLOAT6E3M2",
}


def is_random(node: ir.Node) -> bool:
    if node.domain not in ("", "com.microsoft"):
        return False
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]) is not None:
        return not is_constant(training) or bool(training.const_value.numpy().any())  # type: ignore[union-attr]
    return node.op_type in _RANDOM


def kernel_of(node: ir.Node) -> Op | None:
    return lookup(node.domain, node.op_type) if node.domain else None


def can_cross(value: ir.Value) -> bool:
    """Whether ONNX Runtime can hand the value to a custom op, or take it from one."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.name not in _CANNOT_CROSS
