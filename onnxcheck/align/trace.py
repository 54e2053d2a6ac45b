"""One model's run on one sample: the nodes that ran, in a row, and every tensor that they made."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck.align.control_flow import branch_taken, first_iterations, passing
from onnxcheck.align.store import Store
from onnxcheck.backends.base import Value
from onnxcheck.backends.once import run_once
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.backends.placement import fell_back
from onnxcheck.backends.worker import Failure, Worker
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, is_constant, is_random, name_of, operands, subgraphs
from onnxcheck.numerics.dtypes import to_onnx

# A segment runs as one session, which holds its weights and returns all its tensors at once.
_SEGMENT_NODES = 32
_SEGMENT_BYTES = 64 << 20


@dataclass(frozen=True)
class Breakdown:
    node: ir.Node
    failure: Failure


class _Broken(Exception):
    """A tensor is missing, since a node before it could not run."""


class Trace:
    """Nodes that depend on constants alone are not in the row. They travel with each node that reads them.

    Random nodes take the results of those in `lender`, where there are any that fit.
    """

    def __init__(
        self,
        model: ir.Model,
        worker: Worker,
        feeds: Mapping[str, Value],
        store: Store,
        lender: "Trace | None" = None,
    ) -> None:
        self.worker, self.store, self.opsets = worker, store, model.opset_imports
        self.nodes: list[ir.Node] = []
        self.segments: list[list[ir.Node]] = [[]]
        self.folded: set[ir.Node] = set()
        self.order: dict[ir.Node, int] = {}
        self.readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        self.loops: dict[ir.Node, ir.Node] = {}  # for the nodes of a body, the outermost loop
        self.borrowed: dict[ir.Value, ir.Value] = {}
        self.breakdown: Breakdown | None = None
        self.fallback: set[str] = set()  # the nodes whose latest run was not on the backend's own device
        self._lender, self._graph, self._weight = lender, model.graph.clone(), 0

        self.inputs = {name_of(value): value for value in self._graph.inputs if value.name in feeds}
        self._graph.inputs.clear()  # so that a default which is not overridden is a constant
        for name, value in self.inputs.items():
            value.const_value = None
            self._keep(value, feeds[name])
        self._lay_out(list(self._graph), None)
        self.outputs = {name_of(value): value for value in self._graph.outputs}
        for name, value in self.outputs.items():
            if value.producer() not in self.order:  # an input or a constant, and every output needs a site
                self._add(node := passing(value, name), None)
                self.outputs[name] = node.outputs[0]
        self._flush()

    def __contains__(self, value: ir.Value) -> bool:
        return value in self.store

    def __getitem__(self, value: ir.Value) -> Value:
        return self.store[value] if value in self.store else self._fixed_value(value)

    def is_fixed(self, value: ir.Value) -> bool:
        return is_constant(value) or value.producer() in self.folded

    def variables(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in operands(node) if not self.is_fixed(value)]

    def results(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.outputs if value.name]

    def carve(self, nodes: Iterable[ir.Node], outputs: Iterable[ir.Value]) -> Region:
        """A region of these nodes, with the folded ones that they read."""
        return self._grown(nodes, outputs, lambda value: value.producer() in self.folded)

    def cone(self, output: ir.Value, cuts: Container[ir.Value]) -> Region:
        """The nodes behind a tensor, back to the cuts."""
        producer = output.producer()
        roots = [producer] if producer in self.order and producer else []
        return self._grown(roots, [output], lambda x: x not in cuts and x.producer() in self.order)

    def run(
        self,
        region: Region,
        read: Callable[[ir.Value], Value],
        *,
        keep: bool = False,
        worker: Worker | None = None,
    ) -> list[Value] | Failure:
        worker, inputs = worker or self.worker, {name_of(value): read(value) for value in region.inputs}
        if not any(map(kernel_of, region.nodes)):
            [outcome] = run_region([worker], region, inputs, keep=keep)
        elif len(region.nodes) == 1:
            outcome = run_once(Step(region, "python"), inputs, Pair(worker, worker))
        else:
            known = {value: inputs[name_of(value)] for value in region.inputs}
            for part in region.single_nodes:
                if isinstance(values := self.run(part, known.__getitem__, keep=keep, worker=worker), Failure):
                    return values
                known.update(zip(part.outputs, map(_typed, part.outputs, values), strict=True))
            return [known[value] for value in region.outputs]
        if isinstance(outcome, Failure):
            return outcome
        self.fallback.difference_update(region.node_names)
        self.fallback.update(fell_back(region, outcome))
        return outcome.values

    def _grown(
        self, nodes: Iterable[ir.Node], outputs: Iterable[ir.Value], follows: Callable[[ir.Value], bool]
    ) -> Region:
        inside = set(pending := list(nodes))
        while pending:
            for value in operands(pending.pop()):
                if (producer := value.producer()) and producer not in inside and follows(value):
                    inside.add(producer)
                    pending.append(producer)
        return Region.carve(sorted(inside, key=self.order.__getitem__), outputs, self.opsets)

    def _lay_out(self, nodes: Sequence[ir.Node], loop: ir.Node | None) -> None:
        for node in nodes:
            if any(map(is_constant, node.outputs)):
                continue
            try:
                if node.op_identifier() == ("", "If", ""):
                    for part in branch_taken(node, self._read):
                        self._lay_out(part, loop)
                    continue
                if node.op_identifier() in (("", "Loop", ""), ("", "Scan", "")) and self.opsets[""] > 8:
                    for part in first_iterations(node, self._read):
                        self._lay_out(part, loop or node)
            except _Broken:
                pass  # then it stays one node
            self._add(node, loop)

    def _add(self, node: ir.Node, loop: ir.Node | None) -> None:
        self.order[node] = len(self.order)
        alone = draws(node) or bool(kernel_of(node)) or bool(subgraphs(node))
        last = node.graph is None or any(value in self._graph.outputs for value in node.outputs)
        if not (alone or last or self.variables(node)):
            self.folded.add(node)
            return
        self.nodes.append(node)
        if loop:
            self.loops[node] = loop
        for value in dict.fromkeys(self.variables(node)):
            self.readers[value].append(node)
        weight = sum(_bytes(value) for value in self.carve([node], []).constants)
        if alone or len(self.segments[-1]) >= _SEGMENT_NODES or self._weight + weight > _SEGMENT_BYTES:
            self._flush()
        self.segments[-1].append(node)
        self._weight += weight
        if alone:
            self._flush()
        if draws(node) and self._lender:
            self._borrow(node, self._lender)

    def _flush(self) -> None:
        if not (nodes := self.segments[-1]):
            return
        self.segments.append([])
        self._weight = 0
        if self.breakdown or not (failure := self._record(nodes)):
            return
        for node in nodes:
            if own := failure if len(nodes) == 1 else self._record([node]):
                self.breakdown = Breakdown(node, own)
                return

    def _record(self, nodes: list[ir.Node]) -> Failure | None:
        region = self.carve(nodes, [value for node in nodes for value in self.results(node)])
        if isinstance(values := self.run(region, self.__getitem__), Failure):
            return values
        for value, data in zip(region.outputs, values, strict=True):
            self._keep(value, data)
        return None

    def _keep(self, value: ir.Value, data: Value) -> None:
        self.store[value] = _typed(value, data)

    def _read(self, value: ir.Value) -> Value:
        self._flush()
        if self.breakdown:
            raise _Broken
        return self[value]

    def _fixed_value(self, value: ir.Value) -> Value:
        if value.const_value is not None:
            return value.const_value.numpy()
        if not self.is_fixed(value) or isinstance(values := self.run(self.cone(value, ()), str), Failure):
            raise _Broken
        return values[0]

    def _borrow(self, node: ir.Node, lender: "Trace") -> None:
        """From the node with the same name, or else from the first of the same op that is still free."""
        taken = {value.producer() for value in self.borrowed.values()}
        free = [other for other in lender.nodes if same_distribution(other, node) and other not in taken]
        if not (free := list(filter(draws, free))):
            return

        def fits(own: ir.Value, theirs: ir.Value) -> bool:
            return own in self and np.shape(self[own]) == np.shape(lender[theirs])

        source = max(
            free, key=lambda other: (fits(node.outputs[0], other.outputs[0]), other.name == node.name)
        )
        for own, theirs in zip(self.results(node), lender.results(source), strict=False):
            self.borrowed[own] = theirs
            if fits(own, theirs):
                self.store[own] = lender[theirs].astype(self[own].dtype)


def draws(node: ir.Node) -> bool:
    """Whether the node's results are random."""
    return is_random(node) or any(draws(inner) for graph in subgraphs(node) for inner in graph)


def same_distribution(ours: ir.Node, theirs: ir.Node) -> bool:
    """By op alone. Folding a shape turns RandomNormalLike into RandomNormal."""
    return ours.op_type.removesuffix("Like") == theirs.op_type.removesuffix("Like")


def _typed(value: ir.Value, data: Value) -> Value:
    """Inference knows nothing of a runtime's own ops, and a region must declare the types of its inputs."""
    if isinstance(data, np.ndarray) and value.type is None:
        value.type = ir.TensorType(ir.DataType(to_onnx(data.dtype)))
    return data


def _bytes(value: ir.Value) -> int:
    tensor = value.const_value
    return 0 if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.nbytes
