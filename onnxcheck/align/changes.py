"""Says how the two sides of a site differ: in an op, an attribute or a weight."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.classical import site_changes
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.narrowing import CONVERTERS, types_in
from onnxcheck.align.node_changes import Change, describe_difference, fixed_data, node_changes
from onnxcheck.align.sameness import draws, same_distribution, same_op
from onnxcheck.graph.meaning import op_of
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import Array

_SHOWN_OPS = 6
_DRAWING_FROM_VALUES = ("Bernoulli", "Dropout", "Multinomial")


def changes(alignment: Alignment, site: Site, *, is_wrong: bool = True) -> list[Change]:
    """Returns what the conversion changed in a site, settings first. An export's nodes have no counterparts."""
    if site.is_exported:
        return []
    before, after = _working_nodes(alignment, site)
    if described := site_changes(alignment.original, before, after):
        return [Change("attribute", description) for description in described]
    found = [
        *settings_changed(alignment, site),
        *_ops_changed(alignment, site, before, after, "folded wrongly" if is_wrong else "folded"),
    ]
    if not found and len(before) == len(after) == 1:
        return list(_surroundings_changed(alignment, site, before[0], after[0]))
    return found


def settings_changed(alignment: Alignment, site: Site, *, with_constants: bool = True) -> Iterator[Change]:
    """Yields the attributes and constants that differ.

    Constants count only where the ops are the same, since a fusion rewrites them.
    """
    if site.is_exported:
        return
    before, after = _working_nodes(alignment, site)
    same_ops = list(map(op_of, before)) == list(map(op_of, after))
    couples = zip(before, after, strict=True) if same_ops else _couples_by_op(before, after)
    explained = _rounding_gap(site) if same_ops and with_constants else None
    ignored = ("to", "value") if site.narrowed else ()
    for original, converted in couples:
        yield from node_changes(alignment, original, converted, explained, ignored)


def dropped(alignment: Alignment, site: Site) -> list[ir.Node]:
    """Returns the original's nodes whose op the site has lost, if that is all that changed there."""
    before, after = _working_nodes(alignment, site)
    ops_before, ops_after = (Counter(map(_float_op, nodes)) for nodes in (before, after))
    if (
        ops_after - ops_before
        or _hosts(alignment, site, before, after)
        or any(settings_changed(alignment, site))
    ):
        return []
    return [node for node in before if _float_op(node) in ops_before - ops_after]


def draw_changed(alignment: Alignment, site: Site) -> list[Change]:
    """Returns what changed in a site that ends in a random node: its settings, or the tensor that it draws from."""
    original, converted = site.original.nodes[-1], site.converted.nodes[-1]
    if not same_distribution(original, converted):
        return [Change("op", f"{original.op_type} became {converted.op_type}")]
    if not draws(original):
        return [Change("op", f"{original.op_type} became random")]
    changed = list(node_changes(alignment, original, converted, 0, ("seed", "dtype", "shape", "input")))
    return changed or list(_source_changed(alignment, original, converted))


def _source_changed(alignment: Alignment, original: ir.Node, converted: ir.Node) -> Iterator[Change]:
    """Compares the values that two random nodes read, since no result of theirs shows a fault in those."""
    if original.op_type not in _DRAWING_FROM_VALUES or not same_op(original, converted):
        return
    was, now, limit = original.inputs[0], converted.inputs[0], thresholds.NO_BOUND_MAX_ERROR
    assert was and now
    if now in alignment.twins:
        read = alignment.original[alignment.twins[now].original]
    elif now in alignment.keys:
        read = alignment.computed(now)
        if any(each.is_quantized for each in types_in([now.producer() or converted])):
            limit = thresholds.RELATED_MAX_GAP
    elif alignment.converted.graph.is_fixed(now):
        read = alignment.converted[now]
    else:
        return
    right = alignment.original[was]
    read = read.astype(right.dtype)
    # A converter may have moved a Transpose or a Reshape across the node.
    if right.size != read.size or np.array_equal(np.sort(right, None), np.sort(read, None)):
        return
    if original.op_type == "Multinomial":
        right, read = _probabilities(right), _probabilities(read)
    if distance(right, read.reshape(right.shape)) > limit:
        yield Change("operand", f"it reads {_names([now])}, which has other values than {_names([was])}")


@np.errstate(all="ignore")
def _probabilities(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _working_nodes(alignment: Alignment, site: Site) -> tuple[list[ir.Node], list[ir.Node]]:
    """Returns the nodes that do a site's work in each model, without those that only narrow a type."""
    skipped = ("Identity", *(CONVERTERS if site.narrowed else ()))
    before, after = (
        [node for node in region.nodes if node not in trace.graph.folded and node.op_type not in skipped]
        for trace, region in ((alignment.original, site.original), (alignment.converted, site.converted))
    )
    return [node for node in before if not _is_left_to_the_range(alignment, site, node)], after


def _is_left_to_the_range(alignment: Alignment, site: Site, node: ir.Node) -> bool:
    """Tells whether a node is a site's last Relu or Clip, and the range of the codes does its work."""
    grid, source = site.view.grid, node.inputs[0] if node.inputs else None
    if not (grid and source and node is site.original.nodes[-1] and node.op_type in ("Relu", "Clip")):
        return False
    if any(each.op_type == node.op_type for each in site.converted.nodes):
        return False
    before, after = (grid.codes(alignment.original[value]) for value in (source, node.outputs[0]))
    return np.array_equal(before, after)


def _float_op(node: ir.Node) -> str:
    """Returns a node's op, or for one that works on codes, the op that it stands for."""
    return "Gemm" if node.op_type == "QGemm" else op_of(node).removeprefix("QLinear")


def _couples_by_op(before: list[ir.Node], after: list[ir.Node]) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Pairs the nodes whose op occurs once on each side. QLinearConv and FusedConv count as Conv."""
    counts = Counter(map(op_of, before))
    for original in before:
        alike = [node for node in after if op_of(node).endswith(op_of(original))]
        if len(alike) == counts[op_of(original)] == 1:
            yield original, alike[0]


def _ops_changed(
    alignment: Alignment, site: Site, before: list[ir.Node], after: list[ir.Node], folded: str
) -> Iterator[Change]:
    ops_before, ops_after = (Counter(map(_float_op, nodes)) for nodes in (before, after))
    gone, new = ops_before - ops_after, ops_after - ops_before
    if gone and new and not site.narrowed.is_quantized:
        yield Change("op", f"{_listed(gone)} became {_listed(new)}")
    elif gone and not new:
        hosts = _hosts(alignment, site, before, after)
        fate = f"{folded} into {_listed(hosts)}" if hosts else "dropped"
        yield Change("op", f"{_listed(gone)} was {fate}")
    elif new and not gone:
        yield Change("op", f"{_listed(new)} was added")


def _surroundings_changed(
    alignment: Alignment, site: Site, original: ir.Node, converted: ir.Node
) -> Iterator[Change]:
    """Yields what differs around two nodes with the same settings: what they read, or their opset."""
    paired = [x for x in alignment.converted.graph.variables(converted) if x in alignment.twins]
    read = [alignment.twins[value].original for value in paired]
    wanted = alignment.original.graph.variables(original)
    if read and read != wanted:
        yield Change("operand", f"it reads {_names(read)} in place of {_names(wanted)}")
    elif same_op(original, converted):
        was, now = (region.opsets[original.domain] for region in (site.original, site.converted))
        if was != now:
            yield Change("opset", f"the opset is {now}, and was {was}")


def _rounding_gap(site: Site) -> float:
    """Returns the gap up to which a constant has only changed its type."""
    if site.narrowed.is_quantized:
        return thresholds.QUANTIZED_WEIGHT_MAX_GAP
    return thresholds.NARROW_FLOAT_SITE_UNITS * site.narrowed.unit


def _hosts(alignment: Alignment, site: Site, before: list[ir.Node], after: list[ir.Node]) -> Counter[str]:
    """Returns the ops into whose constants something may have been folded."""
    gone = Counter(map(_float_op, before)) - Counter(map(_float_op, after))
    if (
        site.narrowed.is_quantized and gone and gone.keys() <= {"Clip", "Relu"}
    ):  # no constant can stand for these
        return Counter()
    return Counter(x.op_type for x in after if _has_new_constants(alignment, x, before, _rounding_gap(site)))


def _has_new_constants(
    alignment: Alignment, node: ir.Node, originals: list[ir.Node], explained: float
) -> bool:
    """Tells whether a node has a constant that no original node of its op had, beyond a change of type."""
    original, converted = alignment.original, alignment.converted
    before = [x for one in originals if one.op_type == node.op_type for x in one.inputs]
    known = [original[x] for x in before if x and original.graph.is_fixed(x)]
    own = (data for x in node.inputs if x and (data := fixed_data(converted, x)) is not None)
    return any(all(describe_difference(was, now, explained) for was in known) for now in own)


def _listed(ops: Counter[str]) -> str:
    names = [op if count == 1 else f"{count} x {op}" for op, count in ops.items()]
    return ", ".join(names[:_SHOWN_OPS]) + (", ..." if names[_SHOWN_OPS:] else "")


def _names(values: list[ir.Value]) -> str:
    return ", ".join(repr(own_name(value)) for value in values)
