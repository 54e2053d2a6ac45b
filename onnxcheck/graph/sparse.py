"""Makes sparse initializers and Constants dense, which is what ops read and what onnx-ir can hold."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from onnxcheck.errors import InputError
from onnxcheck.graph.outline import graphs_in
from onnxcheck.numerics.dtypes import Array

_MOST_BYTES = 2**31 - 1  # of a protobuf, for all of a model's sparse tensors together


def densified(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy without sparse tensors, or the model itself if it has none."""
    sparse = [x for graph in _graphs(proto) for x in graph.sparse_initializer]
    sparse += [attribute.sparse_tensor for attribute in _sparse_values(proto)]
    if not sparse:
        return proto
    if sum(map(_dense_bytes, sparse)) > _MOST_BYTES:
        raise InputError("its sparse tensors take 2 GB or more when dense; store them as external data")
    dense = onnx.ModelProto()
    dense.CopyFrom(proto)
    for attribute in list(_sparse_values(dense)):
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    for graph in list(_graphs(dense)):
        names = {x.values.name for x in graph.sparse_initializer}
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for info in (*graph.input, *graph.value_info, *graph.output):
            if info.name in names and info.type.HasField("sparse_tensor_type"):
                declared = info.type.sparse_tensor_type.SerializeToString()  # both kinds have the same fields
                info.type.tensor_type.ParseFromString(declared)
    return dense


def _graphs(proto: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield from graphs_in(proto.graph)
    for node in (node for function in proto.functions for node in function.node):
        yield from (graph for x in node.attribute if x.HasField("g") for graph in graphs_in(x.g))


def _sparse_values(proto: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for nodes in (*(graph.node for graph in _graphs(proto)), *(each.node for each in proto.functions)):
        constants = (node for node in nodes if node.op_type == "Constant")
        yield from (x for node in constants for x in node.attribute if x.HasField("sparse_tensor"))


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    element = onnx.helper.tensor_dtype_to_np_dtype(sparse.values.data_type)
    return math.prod(map(abs, sparse.dims)) * element.itemsize


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    subject, shape = f"the sparse tensor {sparse.values.name!r}", tuple(sparse.dims)
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise InputError(f"{subject} keeps its data in another file; store it in the model, or dense")
    values = numpy_helper.to_array(sparse.values).reshape(-1)
    array: Array = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    if values.size:
        indices = numpy_helper.to_array(sparse.indices)
        grid = shape if indices.ndim == 2 else (array.size,)  # coordinates, or places in the flat tensor
        try:
            places = np.ravel_multi_index(tuple(indices.reshape(values.size, len(grid)).T), grid)
        except (ValueError, TypeError):
            raise InputError(f"the indices of {subject} do not fit its values and its shape") from None
        array.flat[places] = values
    return numpy_helper.from_array(array, sparse.values.name)
