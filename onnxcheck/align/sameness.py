"""Tells from their definitions alone whether a node of the original and a converted node are the same."""

import numpy as np
import onnx_ir as ir

from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.graph.region import is_constant, is_random, operands, subgraphs
from onnxcheck.numerics.distance import identical


def draws(node: ir.Node) -> bool:
    """Tells whether a node's results are random, by itself or through its subgraphs."""
    return is_random(node) or any(draws(inner) for graph in subgraphs(node) for inner in graph)


def runs_once(node: ir.Node) -> bool:
    """Tells whether a node is random or a Python kernel, whose first results stand in every later run."""
    return draws(node) or bool(kernel_of(node))


def same_op(original: ir.Node, converted: ir.Node) -> bool:
    """Tells whether two nodes have the same op."""
    return original.op_identifier() == converted.op_identifier()


def same_distribution(original: ir.Node, converted: ir.Node) -> bool:
    """Tells whether two random ops are of one kind. Folding a shape turns RandomNormalLike into RandomNormal."""
    return original.op_type.removesuffix("Like") == converted.op_type.removesuffix("Like")


def same_settings(original: ir.Node, converted: ir.Node) -> bool:
    """Tells whether two nodes have the same op, attributes and constants. Subgraphs are not looked into."""
    return (
        same_op(original, converted)
        and (len(original.inputs), len(original.outputs)) == (len(converted.inputs), len(converted.outputs))
        and original.attributes.keys() == converted.attributes.keys()
        and all(same_attribute(x, converted.attributes[name]) for name, x in original.attributes.items())
        and all(map(_same_constant, original.inputs, converted.inputs))
    )


def same_attribute(original: ir.Attr, converted: ir.Attr) -> bool:
    """Tells whether two attributes have the same type and value."""
    if original.type == converted.type == ir.AttributeType.TENSOR:
        return identical(original.as_tensor().numpy(), converted.as_tensor().numpy())
    if original.type == converted.type and original.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
        return np.array_equal(original.value, converted.value, equal_nan=True)
    return bool(original.type == converted.type and original.value == converted.value)


def same_folding(original: ir.Value, converted: ir.Value) -> bool:
    """Tells whether two fixed values are made alike, given that `same_settings` held for their readers."""
    if is_constant(original) or is_constant(converted):
        return is_constant(original) and is_constant(converted)
    one, other = original.producer(), converted.producer()
    assert one and other
    return (
        original.index() == converted.index()
        and same_settings(one, other)
        and all(map(same_folding, operands(one), operands(other)))
    )


def _same_constant(original: ir.Value | None, converted: ir.Value | None) -> bool:
    if original is None or converted is None:
        return original is converted
    if original.const_value is None or converted.const_value is None:
        return original.const_value is converted.const_value
    one, other = original.const_value, converted.const_value
    return (one.dtype, one.shape) == (other.dtype, other.shape) and identical(one.numpy(), other.numpy())
