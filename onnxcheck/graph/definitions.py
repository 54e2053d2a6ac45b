"""Holds nodes and opsets to ONNX's definitions, to say in plain words why a runtime refuses them.

Runtimes add ops and types of their own, so a breach only explains a refusal, and is no reason for one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir import serde

from onnxcheck.graph.meaning import schema_of
from onnxcheck.graph.region import name_of, subgraphs

_STANDARD_DOMAINS = ("", "ai.onnx.ml")


def unknown_opset(opsets: Mapping[str, int]) -> str:
    """Says so if ONNX has no such version of its standard domain, and otherwise returns ""."""
    version, latest = opsets.get("", 1), onnx.defs.onnx_opset_version()
    return "" if 0 < version <= latest else f"the opset is {version}, and ONNX has 1 to {latest}"


def absence(node: ir.Node, opsets: Mapping[str, int]) -> str:
    """Says so if ONNX does not have a node's op at these opsets, and otherwise returns ""."""
    if node.domain not in _STANDARD_DOMAINS or schema_of(node, opsets):
        return ""
    if onnx.defs.has(node.op_type, node.domain):
        return f"opset {opsets[node.domain]} does not have {node.op_type} yet"
    return f"ONNX has no op {node.op_type!r}"


def breach_of_form(node: ir.Node, opsets: Mapping[str, int]) -> str:
    """Says how a node's attributes, or the number of its inputs or outputs, break its definition, or returns ""."""
    schema = schema_of(node, opsets)
    if schema and schema.deprecated:
        return f"opset {opsets[node.domain]} no longer has {node.op_type}"
    breach = next(_breaches(node, schema), "") if schema else ""
    return breach and f"at opset {opsets[node.domain]}, {node.op_type} {breach}"


def breach_of_types(node: ir.Node, opsets: Mapping[str, int]) -> str:
    """Says how the types of a node's inputs break its definition, or returns ""."""
    schema = schema_of(node, opsets)
    breach = next(_breaches_of_types(node, schema), "") if schema and schema.inputs else ""
    return breach and f"at opset {opsets[node.domain]}, {node.op_type} {breach}"


def mistyped_result(node: ir.Node, opsets: Mapping[str, int]) -> tuple[ir.Value, ir.DataType] | None:
    """Returns a result that is declared in another type than the node gives it, and that type."""
    schema, given = schema_of(node, opsets), [value for value in node.inputs if value is not None]
    if schema is None or subgraphs(node) or any(value.type is None for value in given):
        return None
    types = {name_of(value): onnx.TypeProto() for value in given}
    for value in given:
        assert value.type is not None
        serde.serialize_type_into(types[name_of(value)], value.type)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, serde.serialize_node(node), types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return None
    for value in node.outputs:
        real = inferred[value.name].tensor_type.elem_type if value.name in inferred else 0
        if real and value.dtype not in (None, real):
            return value, ir.DataType(real)
    return None


def _breaches(node: ir.Node, schema: OpSchema) -> Iterator[str]:
    for name, attribute in node.attributes.items():
        if name not in schema.attributes:
            is_input = name in (formal.name.lower() for formal in schema.inputs)
            yield (
                f"takes {name} as an input, and not as an attribute"
                if is_input
                else f"has no attribute {name!r}"
            )
        elif attribute.type != (wanted := _kind_of(schema.attributes[name])):
            yield f"takes its attribute {name!r} as {wanted.name}, and not as {attribute.type.name}"
    for name, formal in schema.attributes.items():
        if formal.required and name not in node.attributes:
            yield f"needs the attribute {name!r}"
    for noun, number, least, most in (
        ("input", len(node.inputs), schema.min_input, schema.max_input),
        ("output", len(node.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= number <= most:
            limit, side = (least, "least") if number < least else (most, "most")
            yield f"has at {side} {limit} {noun}{'s' * (limit != 1)}, and this one has {number}"
    for parameter, value in zip(schema.inputs, node.inputs, strict=False):
        if value is None and parameter.option == parameter.option.Single:
            yield f"needs its input {parameter.name}"


def _breaches_of_types(node: ir.Node, schema: OpSchema) -> Iterator[str]:
    bound: dict[str, ir.Value] = {}
    for position, value in enumerate(node.inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if value is None or not isinstance(value.type, ir.TensorType):
            continue
        name = _type_name(value)
        if f"tensor({name})" not in formal.types:
            yield f"takes no {name} as its input {formal.name}"
        first = bound.setdefault(formal.type_str, value) if formal.is_homogeneous else value
        if first.type != value.type:
            yield f"needs one type for its inputs, and gets {_type_name(first)} and {name}"


def _type_name(value: ir.Value) -> str:
    return str(value.type).lower()


def _kind_of(formal: Any) -> ir.AttributeType:
    return ir.AttributeType(int(formal.type))
