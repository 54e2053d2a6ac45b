"""Says how the two sides of a site differ: in an op, an attribute or a weight."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.serde import deserialize_attribute

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.classical import site_changes
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.narrowing import CONVERTERS
from onnxcheck.align.sameness import draws, same_attribute, same_distribution, same_op
from onnxcheck.align.trace import Trace
from onnxcheck.backends.base import Value
from onnxcheck.numerics.distance import distance, identical, inner
from onnxcheck.numerics.dtypes import Array, is_float

_SHOWN_OPS = 6
_SHOWN_ELEMENTS = 4  # a constant of up to this many is shown by value, and a larger one is a weight


class Change(NamedTuple):
    """One difference between the original's nodes and the converted ones."""

    kind: Literal["op", "attribute", "constant", "weight", "operand", "opset"]
    description: str


def changes(alignment: Alignment, site: Site) -> list[Change]:
    """Returns what the conversion changed in a site, settings first."""
    before, after = _working_nodes(alignment, site)
    if described := site_changes(alignment.original, before, after):
        return [Change("attribute", description) for description in described]
    found = [
        *_casts_misdeclared(site),
        *settings_changed(alignment, site),
        *_ops_changed(alignment, site, before, after),
    ]
    if not found and len(before) == len(after) == 1:
        return list(_surroundings_changed(alignment, site, before[0], after[0]))
    return found


def settings_changed(alignment: Alignment, site: Site) -> Iterator[Change]:
    """Yields the attributes and constants that differ.

    Constants count only where the ops are the same, since a fusion rewrites them.
    """
    before, after = _working_nodes(alignment, site)
    same_ops = [node.op_type for node in before] == [node.op_type for node in after]
    couples = zip(before, after, strict=True) if same_ops else _couples_by_op(before, after)
    for original, converted in couples:
        yield from _attributes_changed(
            alignment, original, converted, ("to", "value") if site.narrowed else ()
        )
        if same_ops:
            yield from _constants_changed(alignment, original, converted, _rounding_gap(site))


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
    """Returns what changed in a site that ends in a random node, of which only the settings can be compared."""
    original, converted = site.original.nodes[-1], site.converted.nodes[-1]
    if not same_distribution(original, converted):
        return [Change("op", f"{original.op_type} became {converted.op_type}")]
    if not draws(original):
        return [Change("op", f"{original.op_type} became random")]
    return [
        *_attributes_changed(alignment, original, converted, ("seed", "dtype", "shape")),
        *_constants_changed(alignment, original, converted, 0),
    ]


def gain(right: Array, got: Array) -> float | None:
    """Returns the factor between two tensors, if that is nearly all that parts them."""
    right, got = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (right, got))
    power = inner(right, right)
    if not power:
        return None
    factor = inner(right, got) / power
    remainder = distance(factor * right, got) * abs(factor)
    return factor if remainder < thresholds.FACTOR_MAX_REMAINDER * abs(factor - 1) else None


def _casts_misdeclared(site: Site) -> Iterator[Change]:
    """Yields each Cast whose result the converted model declares in another type than the Cast's own."""
    for node in site.converted.nodes if site.failure else ():
        target, result = node.attributes.get_int("to"), node.outputs[0]
        if node.op_type == "Cast" and target and result.dtype not in (None, target):
            declared = f"the model declares {own_name(result)!r} as {result.dtype}"
            yield Change("attribute", f"{declared}, but its Cast still converts to {ir.DataType(target)}")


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
    return "Gemm" if node.op_type == "QGemm" else node.op_type.removeprefix("QLinear")


def _couples_by_op(before: list[ir.Node], after: list[ir.Node]) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Pairs the nodes whose op occurs once on each side. QLinearConv and FusedConv count as Conv."""
    counts = Counter(node.op_type for node in before)
    for original in before:
        alike = [node for node in after if node.op_type.endswith(original.op_type)]
        if len(alike) == counts[original.op_type] == 1:
            yield original, alike[0]


def _ops_changed(
    alignment: Alignment, site: Site, before: list[ir.Node], after: list[ir.Node]
) -> Iterator[Change]:
    ops_before, ops_after = (Counter(map(_float_op, nodes)) for nodes in (before, after))
    gone, new = ops_before - ops_after, ops_after - ops_before
    if gone and new and not site.narrowed.is_quantized:
        yield Change("op", f"{_listed(gone)} became {_listed(new)}")
    elif gone and not new:
        hosts = _hosts(alignment, site, before, after)
        fate = f"folded wrongly into {_listed(hosts)}" if hosts else "dropped"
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


def _attributes_changed(
    alignment: Alignment, original: ir.Node, converted: ir.Node, ignored: tuple[str, ...]
) -> Iterator[Change]:
    before, after = (
        _with_defaults(alignment.original, original),
        _with_defaults(alignment.converted, converted),
    )
    if same_op(original, converted):
        names = before.keys() | after.keys()
    else:  # another op has attributes of its own, and its defaults may be unknown
        names = {*original.attributes, *before.keys() & after.keys()}
    for name in sorted(names - set(ignored)):
        was, now = before.get(name), after.get(name)
        if was and now and (was.type == ir.AttributeType.GRAPH or same_attribute(was, now)):
            continue
        if (was and now) or name in original.attributes or name in converted.attributes:
            yield Change("attribute", f"{original.op_type}'s {name} is {_shown(now)}, and was {_shown(was)}")


def _with_defaults(trace: Trace, node: ir.Node) -> dict[str, ir.Attr]:
    """Returns a node's attributes with their defaults, since optimisers write those out to no effect."""
    key = node.op_type, trace.graph.opsets[node.domain], node.domain
    declared = onnx.defs.get_schema(*key).attributes if onnx.defs.has(*key) else {}
    defaults = {name: x.default_value for name, x in declared.items() if x.default_value.type}
    return {name: deserialize_attribute(x) for name, x in defaults.items()} | dict(node.attributes)


def _constants_changed(
    alignment: Alignment, original: ir.Node, converted: ir.Node, explained: float
) -> Iterator[Change]:
    """Yields the constants that differ by more than the gap `explained`."""
    for was, now in zip(original.inputs, converted.inputs, strict=False):
        if not (
            was and now and alignment.original.graph.is_fixed(was) and alignment.converted.graph.is_fixed(now)
        ):
            continue
        data = alignment.original[was]
        difference = describe_difference(data, alignment.converted[now], explained)
        if difference and np.size(data) > _SHOWN_ELEMENTS:
            yield Change("weight", f"{original.op_type}'s weight {own_name(was)!r} {difference}")
        elif difference:
            yield Change("constant", f"{original.op_type}'s constant {difference}")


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
    own = (converted[x] for x in node.inputs if x and converted.graph.is_fixed(x))
    return any(all(describe_difference(was, now, explained) for was in known) for now in own)


@np.errstate(all="ignore")
def describe_difference(was: Value, now: Value, explained: float = 0.0) -> str:
    """Describes how a constant changed, or returns "" if it did not."""
    if not (isinstance(was, np.ndarray) and isinstance(now, np.ndarray)):
        return ""
    now = now.astype(was.dtype) if is_float(was.dtype) and is_float(now.dtype) else now
    if identical(was, now) or (explained and distance(was, now) <= explained):
        return ""
    if max(was.size, now.size) <= _SHOWN_ELEMENTS:
        return f"is {', '.join(map(str, now.flat))}, and was {', '.join(map(str, was.flat))}"
    if was.shape != now.shape:
        return f"has the shape {list(now.shape)}, and had {list(was.shape)}"
    places = np.argwhere(was != now)
    if len(places) == 1:
        index = tuple(places[0].tolist())
        return f"is {now[index]!s} at {list(index)}, and was {was[index]!s}"
    factor = gain(was, now) if is_float(was.dtype) else None
    if factor is not None:
        return f"is {factor:.6g} times what it was"
    if was.ndim == 2 and np.array_equal(was.T, now):
        return "is transposed"
    extent = f"differs in {len(places):,} of {was.size:,} elements"
    return f"{extent}, by {distance(was, now):.2g} in relative L2" if is_float(was.dtype) else extent


def _shown(attribute: ir.Attr | None) -> str:
    if attribute is None:
        return "not set"
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        value = attribute.as_tensor().numpy().tolist()
    if isinstance(value, float):
        return f"{value:g}"
    return str(list(value) if isinstance(value, tuple) else value)[:60]


def _listed(ops: Counter[str]) -> str:
    names = [op if count == 1 else f"{count} x {op}" for op, count in ops.items()]
    return ", ".join(names[:_SHOWN_OPS]) + (", ..." if names[_SHOWN_OPS:] else "")


def _names(values: list[ir.Value]) -> str:
    return ", ".join(repr(own_name(value)) for value in values)
