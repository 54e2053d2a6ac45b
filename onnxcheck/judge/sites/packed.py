"""Recognises a weight that was only packed into codes, without evaluating anything.

That is nearly every site of a language model in 4 bits, or of a dynamic quantisation. `function` would give the
same answer, in ten to thirty times the time and with several float64 copies of the weight.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.constants import Coded, constants_of
from onnxcheck.graph.traced import call_of
from onnxcheck.numerics.distance import inner
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.precision import unit_roundoff

# For a packed op and the op that it stands for: where the latter has its weight, and whether that is transposed.
_STANDS_FOR = {
    ("MatMulNBits", "MatMul"): (1, True),
    ("MatMulNBits", "linear"): (1, False),
    ("MatMulInteger", "MatMul"): (1, False),
    ("GatherBlockQuantized", "Gather"): (0, False),
    ("GatherBlockQuantized", "embedding"): (0, False),
    ("Gather", "Gather"): (0, False),
}
_DYNAMIC_PRODUCT = ("DynamicQuantizeLinear", "MatMulInteger", "Cast", "Mul")  # and then a second Mul
_CHUNK = 1 << 16  # elements, so that the temporaries stay in the processor's cache
_HALF_STEP = 0.5


def is_only_packed(alignment: Alignment, site: Site) -> bool:
    """Tells whether a site is one product or look-up on either side, and each code is the nearest to its number."""
    traces = (alignment.original, site.original), (alignment.converted, site.converted)
    before, after = ([x for x in region.nodes if x not in trace.graph.folded] for trace, region in traces)
    if len(before) != 1 or not (now := _reader_of_codes(after)):
        return False
    [was] = before
    if not (form := _STANDS_FOR.get((now.op_type, was.op_type))):
        return False
    at, is_transposed = form
    twins = [alignment.twins[value] for value in site.converted.inputs]
    if len(was.inputs) != 2 or [x.original for x in twins] != [was.inputs[1 - at]] or not _is_plain(was, now):
        return False
    if site.view.layout or site.view.holds_codes or twins[0].view.layout or twins[0].view.grid:
        return False
    weight, constants = was.inputs[at], constants_of(site.converted).found
    if len(constants) != 1:
        return False
    assert weight is not None
    right, [coded] = alignment.original[weight], constants
    return type(coded) is Coded and _are_nearest(coded, right.T if is_transposed else right)


def _reader_of_codes(nodes: Sequence[ir.Node]) -> ir.Node | None:
    """Returns the node that reads the weight, if the others do nothing but apply its scales."""
    op_types = [node.op_type for node in nodes]
    if op_types in (["MatMulNBits"], ["GatherBlockQuantized"]):
        return nodes[0]
    if op_types == ["Gather", "DequantizeLinear"]:
        gather, dequantizer = nodes
        return gather if list(gather.outputs[0].uses()) == [(dequantizer, 0)] else None
    if op_types[-1:] != ["Mul"] or sorted(op_types[:-1]) != sorted(_DYNAMIC_PRODUCT):
        return None
    quantizer, product, cast, scales = (nodes[op_types.index(each)] for each in _DYNAMIC_PRODUCT)
    codes, scale, zero = quantizer.outputs
    is_wired = (
        list(product.inputs[::2]) == [codes, zero]
        and list(cast.inputs) == list(product.outputs)
        and scale in scales.inputs
        and set(nodes[-1].inputs) == {*cast.outputs, *scales.outputs}
    )
    return product if is_wired else None


def _is_plain(was: ir.Node, now: ir.Node) -> bool:
    """Tells whether both look up rows, if they look up anything."""
    axis = 0 if call_of(was) else was.attributes.get_int("axis")
    return not (axis or now.attributes.get_int("gather_axis") or now.attributes.get_int("axis"))


def _are_nearest(coded: Coded, right: Array) -> bool:
    """Allows for what the ends of the codes clip, as `weights.fault_of_codes` does."""
    codes = coded.stored
    if codes.ndim != 2 or codes.shape != right.shape or not (parameters := _by_row_and_block(coded)):
        return False
    (scales, zeros), rows = parameters, max(_CHUNK // codes.shape[1], 1)
    lowest, highest, large = codes.min(), codes.max(), np.abs(right[:rows]).max()
    blur = thresholds.CONSTANT_MAX_UNITS * max(unit_roundoff(coded.scale.dtype), unit_roundoff(np.float32))
    limit, lost, power = _HALF_STEP + 2 * blur * (float(highest) - float(lowest) + 1), 0.0, 0.0
    for part in (slice(start, start + rows) for start in range(0, len(codes), rows)):
        scale, zero = (each[part].astype(np.float32) for each in (scales, zeros))
        held = codes[part].reshape(*scale.shape[:2], -1)
        numbers = right[part].astype(np.float32, order="C", copy=False).reshape(held.shape)
        is_huge = np.abs(scale) > large  # such a step is near enough to any number, even with all codes zero
        if is_huge.any() and (is_huge & (numbers != 0)).any():
            return False
        excess = held.astype(np.float32)
        excess -= zero
        excess *= scale
        excess -= numbers
        power += inner(numbers, numbers)
        is_near = np.abs(excess) <= limit * np.abs(scale)
        if is_near.all():
            continue
        ends, errors, steps = (np.broadcast_to(x, held.shape)[~is_near] for x in (held, excess, scale))
        if not (np.where(errors * steps > 0, ends == lowest, ends == highest) & np.isfinite(errors)).all():
            return False
        lost += inner(errors, errors)
    may_clip = codes.size >= thresholds.PATTERN_MIN_ELEMENTS
    return math.sqrt(lost) <= may_clip * thresholds.CLIPPING_MAX_ERROR * math.sqrt(power)


def _by_row_and_block(coded: Coded) -> list[Array] | None:
    """Returns the scales and the zero points, to broadcast against the codes as [rows, blocks, elements]."""
    (rows, columns), parameters = coded.stored.shape, (coded.scale, coded.zero)
    if coded.block and coded.axis == 1 and not columns % coded.block:
        shape = rows, columns // coded.block, 1
        return [np.broadcast_to(np.atleast_2d(x)[..., None], shape) for x in parameters]
    if not coded.block and coded.axis in (None, -1) and all(x.ndim <= 1 for x in parameters):
        return [np.broadcast_to(x, (rows, 1, x.size)) for x in parameters]
    return None
