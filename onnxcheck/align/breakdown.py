"""Narrows a site that cannot run to the node at which it breaks, and says why it does.

Nothing after that node has a value to be paired by, so such a site can reach to the end of the model.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Site, own_names
from onnxcheck.align.changes import changes
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.flat_graph import results
from onnxcheck.align.invalidity import invalid_form, invalidity
from onnxcheck.align.node_changes import fixed_data, node_changes
from onnxcheck.graph.meaning import op_of
from onnxcheck.graph.region import operands

_FUSED_NODES = 3  # up to this many are named together, as the nodes of one fusion


class Break(NamedTuple):
    """The original's nodes that stand where a converted node cannot run, and what is wrong there."""

    nodes: list[str]
    causes: list[str]


def is_broken(site: Site) -> bool:
    """Tells whether a site fails through a fault of its nodes, and not for lack of a kernel or by a crash."""
    return site.failure is not None and (site.failure.kind == "error" or _has_an_invalid_form(site))


def broken_sites(alignment: Alignment) -> list[Site]:
    """Returns the sites that cannot run, except those that may only have been given a wrong type or shape."""
    tainted, found = set[ir.Value](), []
    for value, site in alignment.sites.items():
        follows = not tainted.isdisjoint(site.converted.inputs)
        if follows or is_broken(site):
            tainted.add(value)
        if is_broken(site) and (not follows or _has_an_invalid_form(site)):
            found.append(site)
    return found


def break_of(alignment: Alignment, site: Site) -> Break:
    """Returns where and why a site breaks."""
    assert site.failure
    failing, opsets = _failing_node(alignment, site), site.converted.opsets
    suspects = alignment.converted.graph.carve([failing], []).nodes
    breaches = ((node, invalidity(node, opsets, site.failure)) for node in suspects)
    node, breach = next((each for each in breaches if each[1]), (failing, ""))
    if site.is_exported:
        return Break([own_name(node)], [breach] if breach else [])
    same = _counterpart(alignment, site, node)
    names = [own_name(same)] if same else site.node_names
    if breach:
        was, now = site.original.opsets.get(node.domain), opsets.get(node.domain)
        return Break(names, [breach if was in (now, None) else f"{breach}; the opset was {was}"])
    if same and op_of(same) == op_of(node) and (own := list(node_changes(alignment, same, node, 0, ()))):
        return Break(names, [change.description for change in own])
    if same is None or same is site.original.nodes[-1] or len(site.original.nodes) <= _FUSED_NODES:
        return Break(site.node_names, [change.description for change in changes(alignment, site)])
    before = alignment.original.graph.behind(same.outputs[0], site.original.inputs)
    return Break(
        own_names(before), [f"the converted model's {node.op_type} node {own_name(node)!r} cannot run"]
    )


def _has_an_invalid_form(site: Site) -> bool:
    failure, region = site.failure, site.converted
    return failure is not None and any(invalid_form(node, region.opsets, failure) for node in region.nodes)


def _failing_node(alignment: Alignment, site: Site) -> ir.Node:
    """Returns the first converted node of a site that gave no result."""
    trace = alignment.converted
    ran = (node for node in site.converted.nodes if node not in trace.graph.folded)
    blank = (node for node in ran if not any(value in alignment.keys for value in results(node)))
    *folded, last = trace.graph.carve([next(blank, site.converted.nodes[-1])], []).nodes
    return next((node for node in folded if any(fixed_data(trace, x) is None for x in results(node))), last)


def _counterpart(alignment: Alignment, site: Site, node: ir.Node) -> ir.Node | None:
    """Returns the site's original node that has the name of a converted one, or else its op, or else its inputs."""
    options = [each for each in site.original.nodes if own_name(each)]
    made = set(map(own_name, results(node)))
    read = {alignment.twins[x].original for x in site.converted.inputs}

    def likeness(each: ir.Node) -> tuple[bool, ...]:
        is_named = own_name(each) == own_name(node) or not made.isdisjoint(map(own_name, results(each)))
        return is_named, op_of(each) == op_of(node), not read.isdisjoint(operands(each))

    return max((each for each in options if any(likeness(each))), key=likeness, default=None)
