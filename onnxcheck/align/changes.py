"""Says in words how the two sides of a site differ: in an op, an attribute or a weight."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.serde import deserialize_attribute

from onnxcheck.align.control_flow import own_name
from onnxcheck.align.matching import same_attribute, same_op
from onnxcheck.align.trace import Trace, draws, same_distribution
from onnxcheck.align.walk import CONVERTERS, Site, Walk
from onnxcheck.backends.base import Value
from onnxcheck.graph.region import Region
from onnxcheck.numerics.distance import distance, identical, inner
from onnxcheck.numerics.dtypes import Array, is_float

_MOST_OPS = 6
_MOST_ELEMENTS = 4  # of a constant that is shown by value
_UNITS, _QUANTIZED = 4, 0.25  # relative differences in a weight that its new type may explain


def changes(walk: Walk, site: Site) -> list[str]:
    ours, theirs = (
        _working(walk.original, site.original, site),
        _working(walk.converted, site.converted, site),
    )
    lines = list(settings_changed(walk, site))
    gone, new = (
        Counter(x.op_type for x in one) - Counter(x.op_type for x in other)
        for one, other in ((ours, theirs), (theirs, ours))
    )
    if gone and new and not site.narrowed.is_quantized:
        lines.append(f"{_listed(gone)} became {_listed(new)}")
    elif gone and not new:
        hosts = Counter(node.op_type for node in theirs if _has_new_constants(walk, node, ours))
        lines.append(f"{_listed(gone)} was {f'folded wrongly into {_listed(hosts)}' if hosts else 'dropped'}")
    elif new and not gone:
        lines.append(f"{_listed(new)} was added")
    if not lines and len(ours) == len(theirs) == 1:
        read = [walk.twins[x].original for x in walk.converted.variables(theirs[0]) if x in walk.twins]
        if read and read != (wanted := walk.original.variables(ours[0])):
            lines.append(f"it reads {_names(read)} in place of {_names(wanted)}")
        elif same_op(ours[0], theirs[0]):
            was, now = (side.opsets[ours[0].domain] for side in (site.original, site.converted))
            lines += [f"the opset is {now}, and was {was}"] * (was != now)
    return lines


def settings_changed(walk: Walk, site: Site) -> Iterator[str]:
    """Attributes and constants. Constants count only where the ops are the same: a fusion rewrites them."""
    ours, theirs = (
        _working(walk.original, site.original, site),
        _working(walk.converted, site.converted, site),
    )
    alike = [node.op_type for node in ours] == [node.op_type for node in theirs]
    if alike:
        couples = list(zip(ours, theirs, strict=True))
    else:
        same = {one: [x for x in theirs if x.op_type.endswith(one.op_type)] for one in ours}
        once = Counter(node.op_type for node in ours)
        couples = [(one, found[0]) for one, found in same.items() if len(found) == once[one.op_type] == 1]
    narrowed = site.narrowed
    least = _QUANTIZED if narrowed.is_quantized else _UNITS * narrowed.unit
    for one, other in couples:
        yield from _attributes_changed(walk, one, other, ("to", "value") if narrowed else ())
        yield from _constants_changed(walk, one, other, least) if alike else ()


def draw_changed(walk: Walk, site: Site) -> list[str]:
    """For a site whose last converted node is random, so that only its settings can be compared."""
    ours, theirs = site.original.nodes[-1], site.converted.nodes[-1]
    if not same_distribution(ours, theirs):
        return [f"{ours.op_type} became {theirs.op_type}"]
    if not draws(ours):
        return [f"{ours.op_type} became random"]
    return [
        *_attributes_changed(walk, ours, theirs, ("seed", "dtype", "shape")),
        *_constants_changed(walk, ours, theirs, 0),
    ]


def _attributes_changed(
    walk: Walk, ours: ir.Node, theirs: ir.Node, ignored: tuple[str, ...]
) -> Iterator[str]:
    before, after = _with_defaults(walk.original, ours), _with_defaults(walk.converted, theirs)
    # Another op has attributes of its own, and its defaults may be unknown.
    names = (
        before.keys() | after.keys()
        if same_op(ours, theirs)
        else {*ours.attributes, *before.keys() & after.keys()}
    )
    for name in sorted(names - set(ignored)):
        was, now = before.get(name), after.get(name)
        if was and now and (was.type == ir.AttributeType.GRAPH or same_attribute(was, now)):
            continue
        if (was and now) or name in ours.attributes or name in theirs.attributes:
            yield f"{ours.op_type}'s {name} is {_attribute(now)}, and was {_attribute(was)}"


def _with_defaults(trace: Trace, node: ir.Node) -> dict[str, ir.Attr]:
    """Optimisers write defaults out, which changes nothing."""
    key = node.op_type, trace.opsets[node.domain], node.domain
    declared = onnx.defs.get_schema(*key).attributes if onnx.defs.has(*key) else {}
    defaults = {name: x.default_value for name, x in declared.items() if x.default_value.type}
    return {name: deserialize_attribute(x) for name, x in defaults.items()} | dict(node.attributes)


def _constants_changed(walk: Walk, ours: ir.Node, theirs: ir.Node, least: float) -> Iterator[str]:
    for was, now in zip(ours.inputs, theirs.inputs, strict=False):
        if not (was and now and walk.original.is_fixed(was) and walk.converted.is_fixed(now)):
            continue
        if change := _constant_changed(walk.original[was], walk.converted[now], least):
            named = f" {own_name(was)!r}" if np.size(walk.original[was]) > _MOST_ELEMENTS else ""
            yield f"{ours.op_type}'s {'weight' if named else 'constant'}{named} {change}"


def gain(right: Array, got: Array) -> float | None:
    """The factor between two tensors, if that is nearly all that parts them."""
    right, got = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (right, got))
    if not (power := inner(right, right)):
        return None
    factor = inner(right, got) / power
    return factor if distance(factor * right, got) * abs(factor) < abs(factor - 1) / 4 else None


def _working(trace: Trace, region: Region, site: Site) -> list[ir.Node]:
    """The nodes that do the site's work, without those that only change a type to save precision."""
    skipped = ("Identity", *(CONVERTERS if site.narrowed else ()))
    return [node for node in region.nodes if node not in trace.folded and node.op_type not in skipped]


def _has_new_constants(walk: Walk, node: ir.Node, originals: list[ir.Node]) -> bool:
    """Whether the node has a constant that no original node of its op had, beyond a change of type."""
    before = [x for one in originals if one.op_type == node.op_type for x in one.inputs]
    known = [walk.original[x] for x in before if x and walk.original.is_fixed(x)]
    return any(
        all(_constant_changed(was, walk.converted[x], 0) for was in known)
        for x in node.inputs
        if x and walk.converted.is_fixed(x)
    )


@np.errstate(all="ignore")
def _constant_changed(was: Value, now: Value, least: float) -> str:
    if not (isinstance(was, np.ndarray) and isinstance(now, np.ndarray)):
        return ""
    now = now.astype(was.dtype) if is_float(was.dtype) and is_float(now.dtype) else now
    if identical(was, now) or (least and distance(was, now) <= least):
        return ""
    if max(was.size, now.size) <= _MOST_ELEMENTS:
        return f"is {', '.join(map(str, now.flat))}, and was {', '.join(map(str, was.flat))}"
    if was.shape != now.shape:
        return f"has the shape {list(now.shape)}, and had {list(was.shape)}"
    if len(places := np.argwhere(was != now)[:2]) == 1:
        index = tuple(places[0].tolist())
        return f"is {now[index]} at {list(index)}, and was {was[index]}"
    if is_float(was.dtype) and (factor := gain(was, now)) is not None:
        return f"is {factor:.6g} times what it was"
    if was.ndim == 2 and np.array_equal(was.T, now):
        return "is transposed"
    extent = f"differs in {np.count_nonzero(was != now):,} of {was.size:,} elements"
    return f"{extent}, by {distance(was, now):.2g} in relative L2" if is_float(was.dtype) else extent


def _attribute(attribute: ir.Attr | None) -> str:
    if attribute is None:
        return "not set"
    value = (
        attribute.as_tensor().numpy().tolist()
        if attribute.type == ir.AttributeType.TENSOR
        else attribute.value
    )
    return (
        f"{value:g}"
        if isinstance(value, float)
        else str(list(value) if isinstance(value, tuple) else value)[:60]
    )


def _listed(ops: Counter[str]) -> str:
    names = [op if count == 1 else f"{count} x {op}" for op, count in ops.items()]
    return ", ".join(names[:_MOST_OPS]) + (", ..." if names[_MOST_OPS:] else "")


def _names(values: list[ir.Value]) -> str:
    return ", ".join(repr(own_name(value)) for value in values)
