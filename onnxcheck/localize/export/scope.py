"""Tells whose work a site does, and which of the file's nodes do it."""

import re
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.views import may_be_float
from onnxcheck.graph.region import Region, operands
from onnxcheck.graph.traced import common_parent, traced_call

_SCOPES = "pkg.torch.onnx.name_scopes"  # the dynamo exporter's list of the submodules that a node is in


@dataclass(frozen=True)
class Blame:
    """The submodule at fault, and the reason."""

    module: str
    cause: str
    theme: tuple[Hashable, ...]  # what the same fault in another layer of the same class would share
    nodes: Sequence[ir.Node] = ()  # of the file, if fewer than the site's own
    spans: Sequence[str] = ()  # the children of `module` in any of which the fault may lie


def own_ops(alignment: Alignment, region: Region) -> list[ir.Node]:
    """Returns the ops of a region's main path that do more than to move elements, or else its last."""
    path = main_path(alignment, region)
    return [node for node in path if not traced_call(node).moves] or path[-1:]


def main_path(alignment: Alignment, region: Region) -> list[ir.Node]:
    """Returns the traced ops that follow from a region's latest input. Others prepare masks or weights."""
    order = alignment.original.graph.order

    def lateness(value: ir.Value) -> tuple[bool, int]:
        maker = value.producer()
        return may_be_float(value), order[maker] if maker else -1

    latest = sorted(region.inputs, key=lateness)[-1:]
    return _following(region.nodes, latest) or list(region.nodes)


def module_of(ops: Iterable[ir.Node]) -> str:
    """Returns the innermost submodule that ran all of these ops."""
    return common_parent(traced_call(node).module for node in ops)


def own_nodes(site: Site) -> list[ir.Node]:
    """Returns the file's nodes that work on a site's floats, and not on sizes or on masks that others share."""
    working = [
        node for node in site.converted.nodes if node.op_type not in ("Shape", "Size") and own_name(node)
    ]
    floats = [value for value in site.converted.inputs if may_be_float(value)]
    return _following(working, floats) or _following(working, site.converted.inputs) or working[-1:]


def named_by_exporter(node: ir.Node, submodules: Container[str]) -> str | None:
    """Returns the submodule that a node's metadata or name gives. It is a last resort, since tools drop both."""
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get(_SCOPES, ""))
    path = ""
    for part in own_name(node).split("/")[1:-1]:  # TorchScript's exporter repeats the name of a list
        repeated = path.rpartition(".")[0] if part.partition(".")[0] == path.rpartition(".")[2] else path
        path = f"{repeated}.{part}".lstrip(".")
        scopes.append(path)
    return next((scope for scope in reversed(scopes) if scope and scope in submodules), None)


def _following(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> list[ir.Node]:
    reached, found = set(sources), []
    for node in nodes:
        if not reached.isdisjoint(operands(node)):
            reached.update(node.outputs)
            found.append(node)
    return found
