"""Runs a model on one sample, a segment of nodes at a time, and keeps every tensor in a `Trace`."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxcheck.align.control_flow import (
    CONTROL_FLOW,
    branch_nodes,
    first_iterations,
    is_well_formed,
    passing,
    scalar,
)
from onnxcheck.align.flat_graph import FlatGraph, results
from onnxcheck.align.narrowing import narrow_float, types_in
from onnxcheck.align.region_runner import RegionRunner, learn_type
from onnxcheck.align.sameness import draws, runs_once, same_distribution
from onnxcheck.align.store import Store
from onnxcheck.align.trace import Branch, Breakdown, MissingTensor, Trace
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.region import is_constant, name_of, subgraphs
from onnxcheck.graph.weights import weight_of

# A segment runs as one session, which holds its weights and returns all its tensors at once.
_SEGMENT_NODES = 32
SEGMENT_BYTES = 64 << 20
_FIRST_MODERN_SCAN = 9  # the opset from which Scan has no batch axis


def record(
    model: ir.Model,
    worker: Worker,
    feeds: Mapping[str, Value],
    store: Store,
    lender: Trace | None = None,
    detours: Container[str] = (),
) -> Trace:
    """Runs a copy of the model and returns its trace, which has a `breakdown` if a node could not run.

    Random nodes take the results of those in `lender`, where there are any that fit. The Ifs named in `detours`
    take the branch that their condition does not.
    """
    trace = Trace(FlatGraph(model.opset_imports), RegionRunner(worker), store)
    _Recorder(trace, model.graph.clone(), lender, detours).run(feeds)
    return trace


class _Recorder:
    """Fills a trace. Nodes wait in a segment until it is full, or until control flow needs a result."""

    def __init__(self, trace: Trace, source: ir.Graph, lender: Trace | None, detours: Container[str]) -> None:
        self._trace, self._graph, self._source, self._lender = trace, trace.graph, source, lender
        self._detours = detours
        self._waiting: list[ir.Node] = []
        self._waiting_bytes = 0

    def run(self, feeds: Mapping[str, Value]) -> None:
        """Runs the whole graph."""
        trace, source = self._trace, self._source
        trace.inputs = {name_of(value): value for value in source.inputs if value.name in feeds}
        source.inputs.clear()  # so that a default which is not overridden is a constant
        for name, value in trace.inputs.items():
            value.const_value = None
            self._keep(value, feeds[name])
        self._lay_out(list(source), None)
        trace.outputs = {name_of(value): value for value in source.outputs}
        for name, value in trace.outputs.items():
            if value.producer() not in self._graph.order:  # an input or a constant; every output needs a site
                node = passing(value, name)
                self._add(node, None)
                trace.outputs[name] = node.outputs[0]
        self._run_waiting()

    def _lay_out(self, nodes: Sequence[ir.Node], loop: ir.Node | None) -> None:
        """Adds nodes to the row: an If as the branch that it takes, and a loop after its first iterations."""
        for node in nodes:
            if any(map(is_constant, node.outputs)):
                continue
            try:
                steers = node.op_identifier() in CONTROL_FLOW and is_well_formed(node, self._graph.opsets)
                if steers and node.op_type == "If":
                    self._lay_out_branch(node, loop)
                    continue
                if steers and self._graph.opsets[""] >= _FIRST_MODERN_SCAN:
                    for part, outputs in first_iterations(node, self._read):
                        self._lay_out(part, loop or node)
                        self._trace.carried.setdefault(node, []).extend(outputs)
            except MissingTensor:
                pass  # then it stays one node
            self._add(node, loop)

    def _lay_out_branch(self, node: ir.Node, loop: ir.Node | None) -> None:
        condition = node.inputs[0]
        assert condition is not None
        then = bool(scalar(self._read(condition))) != (node.name in self._detours)
        first = len(self._graph.nodes)
        for part in branch_nodes(node, then=then):
            self._lay_out(part, loop)
        self._trace.branches[name_of(node)] = Branch(condition, then, self._graph.nodes[first:])

    def _add(self, node: ir.Node, loop: ir.Node | None) -> None:
        runs_alone = runs_once(node) or bool(subgraphs(node))
        is_last = node.graph is None or any(value in self._source.outputs for value in node.outputs)
        if not (runs_alone or is_last or self._graph.variables(node)):
            self._graph.fold(node)
            return
        self._graph.append(node, loop)
        # Within a session, a runtime may hand a narrow result on in float32. Then what follows would depend on
        # where the segments happen to end.
        runs_alone |= bool(narrow_float(types_in([node])))
        weight = weight_of(self._graph.carve([node], []))
        is_full = len(self._waiting) >= _SEGMENT_NODES or self._waiting_bytes + weight > SEGMENT_BYTES
        if runs_alone or is_full:
            self._run_waiting()
        self._waiting.append(node)
        self._waiting_bytes += weight
        if runs_alone:
            self._run_waiting()
        if draws(node) and self._lender:
            self._borrow(node, self._lender)

    def _run_waiting(self) -> None:
        """Runs the waiting nodes in one session. If that fails, it runs them one by one to find the culprit."""
        nodes, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not nodes:
            return
        self._trace.segments.append(nodes)
        if self._trace.breakdown:
            return
        if len(nodes) > 1 and not self._run(nodes):
            return
        for node in nodes:
            if failure := self._run([node]):
                self._trace.breakdown = Breakdown(node, failure)
                return

    def _run(self, nodes: list[ir.Node]) -> Failure | None:
        region = self._graph.carve(nodes, [value for node in nodes for value in results(node)])
        values = self._trace.runner.run(region, self._trace.__getitem__)
        if isinstance(values, Failure):
            return values
        for value, data in zip(region.outputs, values, strict=True):
            self._keep(value, data)
        return None

    def _keep(self, value: ir.Value, data: Value) -> None:
        learn_type(value, data)
        self._trace.store[value] = data

    def _read(self, value: ir.Value) -> Value:
        self._run_waiting()
        if self._trace.breakdown:
            raise MissingTensor
        return self._trace[value]

    def _borrow(self, node: ir.Node, lender: Trace) -> None:
        """Replaces a random node's results: by those of its namesake, or of the first free node of its op."""
        trace = self._trace
        taken = {value.producer() for value in trace.borrowed.values()}
        free = [x for x in lender.graph.nodes if same_distribution(x, node) and x not in taken and draws(x)]
        if not free:
            return

        def fits(own: ir.Value, lent: ir.Value) -> bool:
            if own not in trace:
                return False
            data, other = trace[own], lender[lent]
            return (
                isinstance(data, np.ndarray) and isinstance(other, np.ndarray) and data.shape == other.shape
            )

        source = max(free, key=lambda x: (fits(node.outputs[0], x.outputs[0]), x.name == node.name))
        for own, lent in zip(results(node), results(source), strict=False):
            trace.borrowed[own] = lent
            if fits(own, lent):
                trace.store[own] = lender[lent].astype(trace[own].dtype)
