"""Chooses the tensors of a module's trace at which a site may end."""

import onnx_ir as ir

from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.align.views import may_be_float
from onnxcheck.graph.traced import traced_call


def needed_nodes(trace: ModuleTrace) -> list[ir.Node]:
    """Returns the nodes that the outputs come from, in order."""
    wanted, nodes = set(trace.outputs.values()), []
    for node in reversed(trace.graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(filter(None, node.inputs))
    return nodes[::-1]


def possible_cuts(trace: ModuleTrace, nodes: list[ir.Node]) -> set[ir.Value]:
    """Returns the nodes' results, but for those in the middle of a submodule's elementwise formula.

    In `log(x + 1e-8)` the sum looks right without its epsilon, and only the logarithm shows that it is not. Nor
    are positions cuts, which are made from sizes alone: those of an encoder and a decoder may well be equal.
    """
    needed, ends = (
        set(nodes),
        {*trace.outputs.values(), *(x for each in trace.results.values() for x in each)},
    )
    goes_on: set[ir.Value] = set()  # read only by elementwise ops of the same submodule
    for node in reversed(nodes):
        module = traced_call(node).module
        for value in node.outputs:
            readers = [(x, traced_call(x)) for x in trace.graph.readers.get(value, ()) if x in needed]
            if value not in ends and all(
                call.module == module
                and (call.is_pointwise or (call.moves and goes_on.issuperset(x.outputs)))
                for x, call in readers
            ):
                goes_on.add(value)
    inside: set[ir.Value] = set()
    for node in nodes:
        call = traced_call(node)
        if call.is_pointwise or (call.moves and not inside.isdisjoint(node.inputs)):
            inside.update(goes_on.intersection(node.outputs))
    varying = from_inputs(trace, nodes)
    return {
        x
        for node in nodes
        for x in node.outputs
        if x in varying or may_be_float(x) or x in trace.outputs.values()
    } - inside


def from_inputs(trace: ModuleTrace, nodes: list[ir.Node]) -> set[ir.Value]:
    """Returns the tensors that depend on the inputs' values, and not on their sizes alone."""
    found = set(trace.inputs.values())
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
