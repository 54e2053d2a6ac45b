"""Gives a status to the nodes that are in no region: control flow, and those tied to sequences or maps.

They run in the host's session, so only the whole-model run puts them on the candidate. `map_nodes` has the
exceptions.
"""

from collections.abc import Set

from onnxcheck.graph.plan import Plan
from onnxcheck.graph.region import is_constant, name_of, subgraphs
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.judgement import Judgement
from onnxcheck.rewriter.divide import undivided


def record_hosted_nodes(plan: Plan, ledger: Ledger, fallback: Set[str] | None) -> None:
    """Records those that were reached. `fallback` is that of the whole-model run, or None if none passed."""
    entered = {
        node.graph for step in plan.steps for node in step.region.nodes if ledger.has_run(name_of(node))
    }
    opaque = undivided(plan.model)
    for node in plan.hosted():
        names = [name_of(node)]
        if node.graph in opaque:
            ledger.mark(names, "skipped", "it is checked only through its SequenceMap's result")
        bodies = [body for graph in subgraphs(node) for body in (graph, *graph.subgraphs())]
        reached = node.graph is plan.model.graph or node.graph in entered or not entered.isdisjoint(bodies)
        if any(map(is_constant, node.outputs)) or not reached:
            continue
        if fallback is None:
            ledger.mark(names, "skipped", "only the whole-model run could check it")
        else:
            ledger.record(names, Judgement("fallback" if node.name in fallback else "pass"))
