"""Gives a model the static shapes that a compiling provider needs, from the inputs that it is about to run on.

In a model with static inputs, the runtime folds what is computed from shapes, so that a Reshape or a Slice gets
constants. A cut makes those operands inputs again, and the provider would decline the node. So a part also gets
them as constants.
"""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxcheck.backends.base import Program, Value
from onnxcheck.backends.program import Scratch
from onnxcheck.backends.sessions import Fixed
from onnxcheck.errors import InputError
from onnxcheck.graph.load import load
from onnxcheck.graph.region import name_of

_LONGEST = 64  # elements of a shape, or of a list of axes or pads
# For each op, the first input that says how to do it and not to what. All later ones do too.
_FIRST_SETTING = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "Squeeze", "Unsqueeze", "Pad"), 1),
    **dict.fromkeys(
        ("Resize", "Upsample", "TopK", "OneHot", "CumSum", "Trilu", "Col2Im", "CenterCropPad"), 1
    ),
    **dict.fromkeys(
        ("ReduceMax", "ReduceMin", "ReduceMean", "ReduceProd", "ReduceSum", "ReduceSumSquare"), 1
    ),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp"), 1),
}
_READ_ONLY_SHAPES = ("Shape", "Size")


def static_program(
    program: Program, feeds: Mapping[str, Value], files: ExitStack, *, is_part: bool
) -> tuple[Program, Fixed]:
    """Returns the program with static shapes. One that is a file may be copied to one that lasts as `files` does."""
    if isinstance(program, Path):
        try:
            model = load(program).model
        except InputError:  # what the runtime says of such a file is the result
            return program, Fixed()
        open_inputs = [x for x in model.graph.inputs if _is_open(x) and _is_tensor(feeds.get(name_of(x)))]
        for value in open_inputs:
            value.shape = ir.Shape(feeds[name_of(value)].shape)
        return files.enter_context(Scratch()).of_model(model) if open_inputs else program, Fixed()
    proto = onnx.load_model_from_string(program)
    fixed = make_static(proto, feeds, is_part=is_part)
    return proto.SerializeToString(), fixed


def make_static(model: onnx.ModelProto, feeds: Mapping[str, Value], *, is_part: bool) -> Fixed:
    """Edits a model. Declarations that the feeds contradict stay, for the runtime to object to."""
    graph = model.graph
    for info in graph.input:
        if info.type.HasField("tensor_type") and _is_tensor(feeds.get(info.name)):
            _declare(info.type.tensor_type, feeds[info.name].shape)
    constant = _settings_among_inputs(graph, feeds) if is_part else set()
    for info in [info for info in graph.input if info.name in constant]:
        graph.input.remove(info)
        graph.initializer.append(onnx.numpy_helper.from_array(feeds[info.name], info.name))
    return Fixed(frozenset(constant), _folded(graph))


def signature(feeds: Mapping[str, Value], *, is_part: bool) -> Hashable:
    """Returns all that `make_static` may take from these feeds."""
    return tuple(
        (name, data.shape, data.tobytes() if is_part and _may_be_a_setting(data) else None)
        for name, data in feeds.items()
        if _is_tensor(data)
    )


def with_open_sizes(model: ir.Model) -> list[str]:
    """Returns the names of the inputs whose shapes are not static."""
    return [name_of(value) for value in model.graph.inputs if _is_open(value)]


def _declare(tensor: onnx.TypeProto.Tensor, shape: tuple[int, ...]) -> None:
    if not tensor.HasField("shape"):
        tensor.shape.SetInParent()
        tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
    if len(tensor.shape.dim) == len(shape):
        for dim, size in zip(tensor.shape.dim, shape, strict=True):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.dim_value = size


def _settings_among_inputs(graph: onnx.GraphProto, feeds: Mapping[str, Value]) -> set[str]:
    """Returns the inputs from which settings are computed, unless that would leave nothing to run."""
    settings: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type not in _READ_ONLY_SHAPES and not settings.isdisjoint(node.output):
            settings.update(node.input)
        elif not node.domain and node.op_type in _FIRST_SETTING:
            settings.update(node.input[_FIRST_SETTING[node.op_type] :])
    defaults = {tensor.name for tensor in graph.initializer}
    inputs = {info.name for info in graph.input if info.type.HasField("tensor_type")} - defaults
    chosen = {name for name in inputs & settings if _may_be_a_setting(feeds.get(name))}
    return chosen if len(chosen) < len(graph.input) else set()


def _folded(graph: onnx.GraphProto) -> tuple[str, ...]:
    """Returns the nodes that a runtime can compute before it runs, once every shape is known."""
    known, nodes = {"", *(tensor.name for tensor in graph.initializer)}, []
    known -= {info.name for info in graph.input}
    for node in graph.node:
        if node.op_type in _READ_ONLY_SHAPES or known.issuperset(node.input):
            known.update(node.output)
            nodes.append(node.name)
    return tuple(nodes)


def _may_be_a_setting(data: Value) -> bool:
    return _is_tensor(data) and data.ndim <= 1 and data.size <= _LONGEST and data.dtype.kind in "iuf"


def _is_open(value: ir.Value) -> bool:
    shape = value.shape
    return isinstance(value.type, ir.TensorType) and not (
        shape is not None and all(isinstance(size, int) and size >= 0 for size in shape)
    )


def _is_tensor(data: Value) -> bool:
    return isinstance(data, np.ndarray)
