"""Divides a model into steps."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import onnx_ir as ir

from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.errors import InputError
from onnxcheck.graph.plan import Plan, Role, Step
from onnxcheck.graph.region import (
    Region,
    all_graphs,
    all_nodes,
    is_constant,
    is_random,
    name_of,
    operands,
    subgraphs,
)
from onnxcheck.rewriter.cuts import can_cross, choose_cuts, is_used, nodes_behind


@dataclass(frozen=True)
class NodeSelection:
    """Which regions to check: those with a node that matches a name pattern or an op type."""

    nodes: Sequence[str] = ()
    ops: Sequence[str] = ()

    def resolve(self, model: ir.Model) -> set[ir.Node] | None:
        if not (self.nodes or self.ops):
            return None
        nodes, chosen = all_nodes(model.graph), set()
        for pattern in self.nodes:
            # A name such as "layer[0]" is itself first, and a pattern second.
            named = {node for node in nodes if node.name == pattern}
            if not (named := named or {node for node in nodes if fnmatchcase(name_of(node), pattern)}):
                raise InputError(f"--nodes: no node is named {pattern!r}")
            chosen |= named
        for op_type in self.ops:
            if not (typed := {node for node in nodes if node.op_type.lower() == op_type.lower()}):
                raise InputError(f"--ops: the model has no {op_type!r} node")
            chosen |= typed
        return chosen


def divide(
    model: ir.Model, surviving: Set[str] | None, selection: NodeSelection, cuts: Set[ir.Value] = frozenset()
) -> Plan:
    """`surviving` is as for `choose_cuts`. `cuts` end regions in any case."""
    whole = undivided(model)
    steps = [
        step
        for graph in all_graphs(model)
        if graph not in whole
        for step in _steps(graph, model, surviving, cuts)
    ]
    if (chosen := selection.resolve(model)) is not None:
        for index, step in enumerate(steps):
            if step.role == "checked" and chosen.isdisjoint(step.region.nodes):
                steps[index] = replace(step, role="skipped")
    return Plan(model, steps, selected=chosen is not None)


def undivided(model: ir.Model) -> set[ir.Graph]:
    """ONNX Runtime rebuilds a SequenceMap's body without the declared types, which a RunOn needs."""
    maps = (node for node in all_nodes(model.graph) if node.op_identifier() == ("", "SequenceMap", ""))
    return {x for node in maps for body in subgraphs(node) for x in (body, *body.subgraphs())}


def _steps(graph: ir.Graph, model: ir.Model, surviving: Set[str] | None, given: Set[ir.Value]) -> list[Step]:
    order = {node: index for index, node in enumerate(graph) if not any(map(is_constant, node.outputs))}
    roles: dict[ir.Node, Role] = {node: "python" for node in order if kernel_of(node)}
    roles |= {node: "random" for node in order if is_random(node)}
    hosted = _hosted(graph, roles.keys())
    free = [node for node in order if node not in hosted and node not in roles]

    required = {*given, *graph.outputs, *(value for node in [*hosted, *roles] for value in operands(node))}
    for node in free:
        if not any(map(is_used, node.outputs)):  # dead, but runtimes still run it
            required |= {value for value in node.outputs if value.name and can_cross(value)}
    cuts, within = choose_cuts(free, required, surviving), set(free)

    steps = []
    for node in order:
        if node in roles and node not in hosted:
            outputs = [value for value in node.outputs if value.name and can_cross(value)]
            steps.append(Step(Region.carve([node], outputs, model.opset_imports), roles[node]))
        elif node in within and (outputs := [value for value in node.outputs if value in cuts]):
            nodes = sorted(nodes_behind([node], cuts, within), key=order.__getitem__)
            steps.append(Step(Region.carve(nodes, outputs, model.opset_imports), "checked"))
    return steps


def _hosted(graph: ir.Graph, run_once: Set[ir.Node]) -> set[ir.Node]:
    """Control flow, and every node that it or the graph's signature ties to a value that cannot cross."""
    hosted = {node for node in graph if subgraphs(node)}
    edges = [*graph.inputs, *graph.outputs, *graph.initializers.values()]
    edges += [value for node in graph for value in operands(node) if value.graph is not graph]
    edges += [value for node in [*hosted, *run_once] for value in (*operands(node), *node.outputs)]
    seen = set()
    while edges:
        value = edges.pop()
        if value in seen or can_cross(value) or not is_used(value):
            continue
        seen.add(value)
        for node in (value.producer(), *value.consumers()):
            if node is not None and node.graph is graph and node not in hosted:
                hosted.add(node)
                edges += [*operands(node), *node.outputs]
    return hosted
