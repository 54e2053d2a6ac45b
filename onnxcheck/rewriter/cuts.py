"""Where to cut one graph into regions.

A region is the nodes that compute one cut from the cuts before it. Regions cannot form a cycle. They
may overlap, as when one DequantizeLinear feeds two fusions, and then the shared node is in both.
"""

from collections.abc import Iterable, Iterator, Set

import onnx_ir as ir

from onnxcheck.graph.region import foldable, is_constant

#: The most nodes that one fusion is taken to replace. An unfused attention block has about 30.
FUSION_LIMIT = 40
#: The most nodes in a region where the optimiser is opaque: a MatMul, its bias and a layer norm fit.
OPAQUE_LIMIT = 16

_CANNOT_CROSS = {
    "UNDEFINED",
    "COMPLEX64",
    "COMPLEX128",
    "FLOAT8E8M0",
    "INT2",
    "UINT2",
    "FLOAT6E2M3",
    "FLOAT6E3M2",
}
_CONVOLUTIONS = {"Conv", "ConvTranspose", "QLinearConv", "ConvInteger", "FusedConv"}
# A fusion starts at one of these...
_ANCHORS = _CONVOLUTIONS | {
    *(
        "MatMul",
        "Gemm",
        "Einsum",
        "MatMulInteger",
        "QLinearMatMul",
        "MatMulNBits",
        "FusedMatMul",
        "Attention",
    ),
    *(
        "MaxPool",
        "AveragePool",
        "GlobalAveragePool",
        "GlobalMaxPool",
        "Resize",
        "Softmax",
        "LSTM",
        "GRU",
        "RNN",
    ),
}
# ...or at one of these just before it.
_LEAD_INS = {"DequantizeLinear", "DynamicQuantizeLinear", "Pad", "Transpose"}


def choose_cuts(nodes: list[ir.Node], required: Set[ir.Value], surviving: Set[str] | None) -> set[ir.Value]:
    """`surviving` names the tensors that the candidate's optimiser keeps; None if it does not say."""
    outputs = [value for node in nodes for value in node.outputs if can_cross(value) and is_used(value)]
    cuts = {*required, *(value for value in outputs if value.name in (surviving or ()))}
    # What is folded or fused into a consumer travels with it, so that it is still a constant there.
    constant = foldable(nodes)
    variable = set(nodes) - constant
    roots = {node for node in nodes if node in variable and not cuts.isdisjoint(node.outputs)}
    opaque = variable
    if surviving is not None:
        opaque = set(
            nodes_behind([root for root in roots if _is_opaque(root, cuts, variable)], cuts, variable)
        )
    bounds = _bound([node for node in nodes if node in opaque], roots)
    return cuts | {value for value in outputs if value.producer() in bounds or value.producer() in roots}


def edges_of_shape_arithmetic(graph: ir.Graph) -> set[ir.Value]:
    """Returns the shapes that a graph reads, and what it computes from those alone and hands to other nodes."""
    edges: set[ir.Value] = set()
    derived: set[ir.Value] = set()
    constant = foldable(graph)
    for node in graph:
        read = {
            x for x in node.inputs if x is not None and not is_constant(x) and x.producer() not in constant
        }
        if node.op_type in ("Shape", "Size"):
            edges.update(node.outputs)
            derived.update(node.outputs)
        elif read and read <= derived:
            derived.update(node.outputs)
        else:
            edges |= read & derived
    return set(filter(can_cross, edges))


def nodes_behind(roots: Iterable[ir.Node], cuts: Set[ir.Value], within: Set[ir.Node]) -> Iterator[ir.Node]:
    pending = list(roots)
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for value in node.inputs:
            if value is None or value in cuts or is_constant(value):
                continue
            if (producer := value.producer()) is not None and producer in within and producer not in seen:
                seen.add(producer)
                pending.append(producer)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _is_opaque(root: ir.Node, cuts: Set[ir.Value], within: Set[ir.Node]) -> bool:
    """Names also vanish without a fusion, as when the CPU provider changes the layout of a stack of Convs."""
    convolutions = 0
    for count, node in enumerate(nodes_behind([root], cuts, within)):
        convolutions += node.op_type in _CONVOLUTIONS
        if count >= FUSION_LIMIT or convolutions > 1:
            return True
    return False


def _bound(nodes: list[ir.Node], roots: Set[ir.Node]) -> set[ir.Node]:
    """More nodes to cut after, so that regions are small and likely fusions stay whole."""
    owners: dict[ir.Node, set[ir.Node]] = {}
    sizes: dict[ir.Node, int] = {}
    starts: set[ir.Node] = set()
    added = set()
    for node in reversed(nodes):
        consumers = node.successors()
        mine = {owner for consumer in consumers for owner in owners.get(consumer, [consumer])}
        feeds_start = not starts.isdisjoint(consumers)
        leads_in = feeds_start and node.op_type in _LEAD_INS
        if leads_in or node.op_type in _ANCHORS:
            starts.add(node)
        shared = len(mine) > 1 and node.op_type != "DequantizeLinear"
        full = any(sizes.get(owner, 1) >= OPAQUE_LIMIT for owner in mine)
        cuttable = all(can_cross(value) for value in node.outputs if is_used(value))
        if node in roots or (cuttable and (shared or full or (feeds_start and not leads_in))):
            mine = {node}
            added.add(node)
        owners[node] = mine
        for owner in mine:
            sizes[owner] = sizes.get(owner, 0) + 1
    return added


def can_cross(value: ir.Value) -> bool:
    """Whether ONNX Runtime can hand the value to a custom op, or take it from one."""
    return isinstance(value.type, ir.TensorType) and value.type.dtype.name not in _CANNOT_CROSS
