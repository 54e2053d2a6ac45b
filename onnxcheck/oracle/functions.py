"""Ops that the ONNX standard defines by a body of other ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxcheck.numerics.dtypes import to_onnx
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.registry import NoOracle


def has_function_body(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    schema = _schema(node, opsets)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def function_body(node: ir.Node, inputs: Sequence[Any], opsets: Mapping[str, int]) -> ir.Graph:
    """The body for this node's attributes and input types, as a graph with its own opsets."""
    if not has_function_body(node, opsets):
        raise NoOracle(
            f"the oracle has no {node.op_type}{' with these attributes' if node.attributes else ''}"
        )
    schema, opset = _schema(node, opsets), opsets[node.domain]
    call = ir.serde.serialize_node(node)
    if schema.has_function:
        body = schema.get_function_with_opset_version(_closest(schema.function_opset_versions, opset))
    else:
        body = schema.get_context_dependent_function_with_opset_version(
            _closest(schema.context_dependent_function_opset_versions, opset),
            call.SerializeToString(),
            [_type_of(x).SerializeToString() for x in inputs],
        )
    function = onnx.FunctionProto.FromString(body)
    defaults = {
        name: each.default_value for name, each in schema.attributes.items() if each.default_value.type
    }
    _bind(function.node, defaults | {each.name: each for each in call.attribute})
    # The body does not compute optional outputs that are omitted.
    omitted = set(function.output) - {name for inner in function.node for name in inner.output}
    function.node.extend(onnx.helper.make_node("Optional", [], [name]) for name in omitted)
    return ir.serde.deserialize_function(function).graph


def _schema(node: ir.Node, opsets: Mapping[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    except onnx.defs.SchemaError:
        return None


def _closest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(x: Any) -> onnx.TypeProto:
    if isinstance(x, Interval):
        return onnx.helper.make_tensor_type_proto(to_onnx(x.dtype), x.shape)
    return onnx.helper.make_sequence_type_proto(_type_of(x[0])) if x else onnx.TypeProto()


def _bind(nodes: Sequence[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    """Replaces references to the function's attributes by their values."""
    for node in nodes:
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
            else:
                _bind(attribute.g.node, given)
