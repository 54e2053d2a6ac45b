"""Recognises a node that was only given narrower floats, without evaluating anything.

That is nearly every site of a conversion to float16. `function` would give the same answer from two runs of the
oracle, and would have to work it out again on every sample.
"""

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.constants import rounding_in
from onnxcheck.align.sameness import same_attribute, same_op
from onnxcheck.graph.region import is_constant, subgraphs
from onnxcheck.numerics.distance import distance, identical
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.precision import format_of
from onnxcheck.oracle.evaluate import supports

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def is_only_recast(alignment: Alignment, site: Site) -> bool:
    """Tells whether a site is the original's one node between Casts of floats, with its constants rounded."""
    working = [node for node in site.converted.nodes if not _only_casts(node)]
    if len(site.original.nodes) != 1 or len(working) != 1 or site.view.layout or site.view.grid:
        return False
    [was], [now] = site.original.nodes, working
    result = _before_casts(site.converted.outputs[0], site)
    if result.producer() is not now or result.index() != site.original.outputs[0].index():
        return False
    return _is_same_node(was, now, site) and all(
        _stands_for(one, other and _before_casts(other, site), alignment)
        for one, other in zip(was.inputs, now.inputs, strict=True)
    )


def _only_casts(node: ir.Node) -> bool:
    is_cast = node.op_identifier()[:2] == ("", "Cast")
    return is_cast and all(x and x.dtype in _FLOATS for x in (*node.inputs, *node.outputs))


def _before_casts(value: ir.Value, site: Site) -> ir.Value:
    node = value.producer()
    source = node.inputs[0] if node and node in site.converted.nodes and _only_casts(node) else None
    return _before_casts(source, site) if source else value


def _is_same_node(was: ir.Node, now: ir.Node, site: Site) -> bool:
    """An op that the oracle lacks is left out, since the bounds of its narrow type are not known either."""
    return (
        same_op(was, now)
        and site.original.opsets.get(was.domain) == site.converted.opsets.get(now.domain)
        and (len(was.inputs), len(was.outputs)) == (len(now.inputs), len(now.outputs))
        and was.attributes.keys() == now.attributes.keys()
        and not subgraphs(was)
        and all(same_attribute(x, now.attributes[name]) for name, x in was.attributes.items())
        and supports(was, site.original.opsets)
    )


def _stands_for(was: ir.Value | None, now: ir.Value | None, alignment: Alignment) -> bool:
    if was is None or now is None:
        return was is now
    if was.dtype != now.dtype and not (was.dtype in _FLOATS and now.dtype in _FLOATS):
        return False
    if is_constant(was) and is_constant(now):
        return _is_rounding(alignment.original[was], alignment.converted[now])
    twin = alignment.twins.get(now)
    return bool(twin and twin.original is was and not (twin.view.layout or twin.view.grid))


def _is_rounding(right: Array, held: Array) -> bool:
    """A number that was clamped, or a tensor that underflowed, is for `constants` to judge."""
    if right.shape != held.shape or right.itemsize <= held.itemsize:
        return identical(right, held)
    got = held.astype(right.dtype)
    is_near = np.abs(got - right) <= rounding_in(held.dtype, right)
    few_roundings = thresholds.NARROW_FLOAT_SITE_UNITS * format_of(held.dtype).unit
    return bool(is_near.all()) and distance(right, got) <= few_roundings
