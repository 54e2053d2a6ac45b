"""Makes the graph that stands in for a module where a job needs one: to read, make and vary inputs, and for names.

It is a copy of the file that never runs, with the inputs of the module's example.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxcheck.align.signature import is_fixed
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.jobs.compare.remedy import float_name
from onnxcheck.numerics.dtypes import Array


def stand_in(file: Loaded, label: str, example: Mapping[str, Array]) -> Loaded:
    """Returns the copy. `example` goes by the file's names, and has others for what only the module takes."""
    model = file.model.clone()
    declared = {name_of(value): value for value in model.graph.inputs}
    free: dict[tuple[int, int], int | ir.SymbolicDim] = {}  # by position and size
    for name, value in declared.items():
        if name in example and value.shape is not None:
            value.shape = _fitted(value.shape, example[name].shape)
            free = {
                (at, example[name].shape[at]): x for at, x in enumerate(value.shape) if not is_fixed(x)
            } | free
    for name, data in example.items():
        if name not in declared:
            shape = ir.Shape([free.get(place, place[1]) for place in enumerate(data.shape)])
            kind = ir.TensorType(ir.DataType.from_numpy(data.dtype))
            model.graph.inputs.append(ir.Value(name=name, type=kind, shape=shape))
    names = file.node_names | set(map(float_name, file.node_names))
    return Loaded(model, label, calls=file.calls, node_names=names)


def in_declared_types(graph: ir.Graph, example: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the example in the types of the file's inputs. The module gets it back in its own."""
    types = {name_of(value): value.dtype.numpy() for value in graph.inputs if value.dtype}
    with np.errstate(over="ignore"):
        return {name: data.astype(types.get(name, data.dtype)) for name, data in example.items()}


def _fitted(declared: ir.Shape, sizes: tuple[int, ...]) -> ir.Shape:
    """Returns the declared shape if it allows these sizes. If not, the file is left to refuse them."""
    is_allowed = len(declared) == len(sizes) and all(
        dim == size or not is_fixed(dim) for dim, size in zip(declared, sizes, strict=True)
    )
    return declared if is_allowed else ir.Shape(sizes)
