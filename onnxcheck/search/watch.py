"""Runs just enough of a model to see some of its tensors, wherever in its control flow they are."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.program import Scratch
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.graph.region import name_of, subgraphs
from onnxcheck.numerics.dtypes import Array

_TAG = "/watched by onnxcheck"


class Watch(Scratch):
    """A copy of a model whose outputs are the watched tensors.

    One in a branch comes out of its If, and is empty if the other branch was taken. One in a Loop is gathered
    over the iterations, flattened. Those in the bodies of other ops cannot be watched. With `as_peaks`, only
    the largest magnitude of each comes out.
    """

    def __init__(
        self, model: ir.Model, names: Iterable[str], worker: Worker, *, as_peaks: bool = False
    ) -> None:
        super().__init__()
        self.asked, self._worker = frozenset(names), worker
        self._as_peaks = as_peaks
        self._model = model.clone()
        graph = self._model.graph
        self._owners = {body: node for node in graph.all_nodes() for body in subgraphs(node)}
        values = [x for each in self._model.graphs() for x in (*each.inputs, *each.initializers.values())]
        values += [x for node in graph.all_nodes() for x in node.outputs]
        taps = {name_of(x): self._led_out(x) for x in values if x.name in self.asked}
        self._names = [name for name, tap in taps.items() if tap]
        graph.outputs.clear()
        graph.outputs.extend(filter(None, taps.values()))
        RemoveUnusedNodesPass()(self._model)

    def run(self, feeds: Mapping[str, Value], patience: float) -> dict[str, Array]:
        """Returns the watched tensors that have elements, and none if the model rejects these inputs."""
        if not self._names:
            return {}
        taken = {x.name: feeds[x.name] for x in self._model.graph.inputs if x.name and x.name in feeds}
        outcome = self._worker.run(Job(lambda: self.of_model(self._model), taken, self, patience=patience))
        if not isinstance(outcome, Outputs):
            return {}
        results = zip(self._names, outcome.values, strict=True)
        return {name: data for name, data in results if isinstance(data, np.ndarray) and data.size}

    def _led_out(self, value: ir.Value) -> ir.Value | None:
        """Returns a tensor of the main graph that holds this one's data."""
        if not isinstance(value.type, ir.TensorType | None) or not isinstance(value.graph, ir.Graph):
            return None
        graph, stem = value.graph, name_of(value)
        tap = _appended(graph, "Identity", [value], f"{stem}{_TAG}")
        if self._as_peaks:
            tap = _appended(graph, "Abs", [tap], f"{tap.name}/size")
            tap = _appended(graph, "ReduceMax", [tap], f"{tap.name}/peak", keepdims=0)
        if value.type is None and graph in self._owners:  # the way out needs a type
            tap = _appended(graph, "Cast", [tap], f"{tap.name}/typed", to=ir.DataType.DOUBLE)
            tap.type = ir.TensorType(ir.DataType.DOUBLE)
        while owner := self._owners.get(graph):
            if owner.op_type == "If":
                tap = _out_of_branch(owner, graph, tap)
            elif owner.op_type == "Loop":
                tap = _out_of_loop(owner, graph, tap)
            else:
                return None
            replaced, owner = owner, tap.producer()
            assert owner is not None and isinstance(owner.graph, ir.Graph)
            self._owners |= dict.fromkeys(subgraphs(replaced), owner)
            graph = owner.graph
        return tap


def _out_of_branch(node: ir.Node, branch: ir.Graph, tap: ir.Value) -> ir.Value:
    for each in subgraphs(node):
        each.outputs.append(tap if each is branch else _constant(each, _nothing(tap), f"{tap.name}/else"))
    return _with_output(node, len(node.outputs), tap)


def _out_of_loop(node: ir.Node, body: ir.Graph, tap: ir.Value) -> ir.Value:
    assert isinstance(node.graph, ir.Graph)
    carried = len(body.inputs) - 2
    so_far = ir.Value(name=f"{tap.name}/so far", type=tap.type)
    body.inputs.append(so_far)
    flat = _appended(
        body, "Reshape", [tap, _constant(body, np.array([-1]), f"{tap.name}/shape")], f"{tap.name}/flat"
    )
    body.outputs.insert(1 + carried, _appended(body, "Concat", [so_far, flat], f"{tap.name}/all", axis=0))
    node.resize_inputs(3 + carried)
    node.replace_input_with(2 + carried, _constant(node.graph, _nothing(tap), f"{tap.name}/start"))
    return _with_output(node, carried, tap)


def _with_output(node: ir.Node, position: int, tap: ir.Value) -> ir.Value:
    """Replaces a node by one with a further output, and returns that."""
    assert isinstance(node.graph, ir.Graph)
    added = ir.Value(name=f"{tap.name}/out", type=tap.type)
    kept = [ir.Value(name=x.name, type=x.type, shape=x.shape) for x in node.outputs]
    outputs = [*kept[:position], added, *kept[position:]]
    wider = ir.node(node.op_type, node.inputs, dict(node.attributes), outputs=outputs, name=node.name)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [wider], node.outputs, kept)
    return added


def _appended(
    graph: ir.Graph, op_type: str, inputs: list[ir.Value], name: str, **attributes: int
) -> ir.Value:
    result = ir.Value(name=name, type=inputs[0].type)
    graph.append(ir.node(op_type, inputs, attributes, outputs=[result], name=name))
    return result


def _constant(graph: ir.Graph, data: Array, name: str) -> ir.Value:
    tensor = ir.tensor(data)
    result = ir.Value(name=name, type=ir.TensorType(tensor.dtype))
    node = ir.node("Constant", [], {"value": tensor}, outputs=[result], name=name)
    if len(graph):
        graph.insert_before(graph[0], node)
    else:
        graph.append(node)
    return result


def _nothing(like: ir.Value) -> Array:
    assert like.dtype is not None
    return np.zeros(0, like.dtype.numpy())
