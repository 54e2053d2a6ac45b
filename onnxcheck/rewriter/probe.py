"""What runtimes can tell about a model before it is cut: the types of its tensors, and which survive."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxcheck import defaults
from onnxcheck.backends.program import WholeModel
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.errors import InputError
from onnxcheck.graph.infer import adopt_types, infer, untyped
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.outline import graphs_in
from onnxcheck.graph.region import all_nodes, attribute_values


def settle_types(loaded: Loaded, libraries: Sequence[str] = ()) -> None:
    """ONNX types its own ops, Python kernels state their outputs, and ONNX Runtime knows the rest."""
    model, asked = loaded.model, None
    infer(model)
    while missing := len(untyped(model)):
        if _type_kernels(model):
            infer(model)
        elif missing == asked:
            return
        else:
            asked = missing
            with Worker(Spec.parse(defaults.REFERENCE), libraries) as worker:
                if typed := _optimized(loaded, worker, ask_types=True):
                    adopt_types(model, typed)
    _type_kernels(model)  # outputs that nothing reads


def surviving_names(loaded: Loaded, candidate: Worker) -> set[str] | None:
    """The tensors that the candidate still computes after optimising; None if it cannot say."""
    if (optimized := _optimized(loaded, candidate)) is None:
        return None
    return {name for graph in graphs_in(optimized.graph) for node in graph.node for name in node.output}


def _optimized(loaded: Loaded, worker: Worker, *, ask_types: bool = False) -> onnx.ModelProto | None:
    if not worker.shows_graph:
        return None
    kernels = [node for node in all_nodes(loaded.model.graph) if kernel_of(node)]
    with WholeModel(loaded, fed=kernels, our_names=True, ask_types=ask_types) as whole:
        answer = worker.optimize(whole.program())
    return onnx.load_model_from_string(answer) if isinstance(answer, bytes) else None


def _type_kernels(model: ir.Model) -> bool:
    progress = False
    for node in all_nodes(model.graph):
        if (kernel := kernel_of(node)) is None or all(value.type is not None for value in node.outputs):
            continue
        given = [
            None if value is None or value.dtype is None else value.dtype.numpy() for value in node.inputs
        ]
        try:
            types = kernel.output_types(given, attribute_values(node), len(node.outputs))
        except InputError as error:
            raise InputError(f"node {node.name!r}: {error}") from error
        for value, dtype in zip(node.outputs, types, strict=True):
            if value.type is None and dtype is not None:
                value.type, progress = ir.TensorType(ir.DataType.from_numpy(dtype)), True
    return progress
