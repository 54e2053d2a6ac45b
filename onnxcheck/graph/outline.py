"""A model as a protobuf without its weights: the cheap form in which to infer types and to swap nodes."""

from collections.abc import Callable, Iterator

import onnx
import onnx_ir as ir
from onnx_ir import serde

from onnxcheck.graph.region import name_of, subgraphs
from onnxcheck.graph.save import declare

#: Writes what stands for a node into a graph and returns True, or returns False to keep the node.
Swap = Callable[[ir.Node, onnx.GraphProto], bool]

_SMALL = 256  # elements: shapes, axes and scales stay, since inference reads them


def outline(model: ir.Model, swap: Swap = lambda node, graph: False) -> onnx.ModelProto:
    """Large initializers keep their name, type and shape, and are marked as external."""
    proto = onnx.ModelProto(ir_version=model.ir_version)
    for domain, version in model.opset_imports.items():
        proto.opset_import.add(domain=domain, version=version)
    for key, text in model.metadata_props.items():
        proto.metadata_props.add(key=key, value=text)
    _write_graph(proto.graph, model.graph, swap)
    return proto


def with_weights(proto: onnx.ModelProto, source: ir.Model) -> ir.Model:
    """The model of an outline, sharing the weights of `source`."""
    model = ir.from_proto(proto)
    tensors = {name: x.const_value for graph in source.graphs() for name, x in graph.initializers.items()}
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            value.const_value = tensors.get(name, value.const_value)
    return model


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)


def _write_graph(proto: onnx.GraphProto, graph: ir.Graph, swap: Swap) -> None:
    proto.name = graph.name or "graph"
    for infos, values in ((proto.input, graph.inputs), (proto.output, graph.outputs)):
        for value in values:
            declare(infos.add(), value, value.shape)
    for name, value in graph.initializers.items():
        assert value.const_value is not None
        tensor, source = proto.initializer.add(), value.const_value
        if source.size <= _SMALL:
            serde.serialize_tensor_into(tensor, source)
        else:
            tensor.data_type, tensor.data_location = source.dtype, onnx.TensorProto.EXTERNAL
            tensor.dims.extend(source.shape.numpy())
        tensor.name = name
    for node in graph:
        if not swap(node, proto):
            _write_node(proto.node.add(), node, swap)
            for value in node.outputs:
                if value.name and value.type is not None and not value.is_graph_output():
                    declare(proto.value_info.add(), value, value.shape)


def _write_node(proto: onnx.NodeProto, node: ir.Node, swap: Swap) -> None:
    if not subgraphs(node):
        serde.serialize_node_into(proto, node)
        return
    proto.name, proto.op_type, proto.domain = name_of(node), node.op_type, node.domain
    proto.input.extend("" if value is None else name_of(value) for value in node.inputs)
    proto.output.extend(map(name_of, node.outputs))
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            _write_graph(
                proto.attribute.add(name=attr.name, type=onnx.AttributeProto.GRAPH).g, attr.value, swap
            )
        else:
            serde.serialize_attribute_into(proto.attribute.add(), attr)
