"""Recognises a weight that was only packed into blocks of codes, without evaluating anything.

That is nearly every site of a quantised language model. `function` would give the same answer, in thirty times
the time and with several float64 copies of the weight.
"""

import math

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
    ("GatherBlockQuantized", "Gather"): (0, False),
    ("GatherBlockQuantized", "embedding"): (0, False),
}
_CHUNK = 1 << 16  # elements, so that the temporaries stay in the processor's cache
_HALF_STEP = 0.5


def is_only_packed(alignment: Alignment, site: Site) -> bool:
    """Tells whether a site is one product or look-up on either side, and each code is the nearest to its number."""
    traces = (alignment.original, site.original), (alignment.converted, site.converted)
    before, after = ([x for x in region.nodes if x not in trace.graph.folded] for trace, region in traces)
    if (
        len(before) != 1
        or len(after) != 1
        or not (form := _STANDS_FOR.get((after[0].op_type, before[0].op_type)))
    ):
        return False
    (at, is_transposed), (was, now) = form, (before[0], after[0])
    twins = [alignment.twins[value] for value in site.converted.inputs]
    if len(was.inputs) != 2 or [x.original for x in twins] != [was.inputs[1 - at]] or not _is_plain(was, now):
        return False
    weight, constants = was.inputs[at], constants_of(site.converted).found
    if len(constants) != 1 or any(view.layout or view.grid for view in (site.view, twins[0].view)):
        return False
    assert weight is not None
    right, [coded] = alignment.original[weight], constants
    return type(coded) is Coded and _are_nearest(coded, right.T if is_transposed else right)


def _is_plain(was: ir.Node, now: ir.Node) -> bool:
    """Tells whether both look up rows, if they look up anything."""
    axis = 0 if call_of(was) else was.attributes.get_int("axis")
    return not (axis or now.attributes.get_int("gather_axis"))


def _are_nearest(coded: Coded, right: Array) -> bool:
    """Allows for what the ends of the codes clip, as `weights.fault_of_codes` does."""
    codes, block = coded.stored, coded.block
    if (
        codes.ndim != 2
        or codes.shape != right.shape
        or coded.axis != 1
        or not block
        or codes.shape[1] % block
    ):
        return False
    shape = len(codes), codes.shape[1] // block, 1
    scales, zeros = (np.broadcast_to(np.atleast_2d(x)[..., None], shape) for x in (coded.scale, coded.zero))
    lowest, highest, rows = codes.min(), codes.max(), max(_CHUNK // codes.shape[1], 1)
    blur = thresholds.CONSTANT_MAX_UNITS * max(unit_roundoff(coded.scale.dtype), unit_roundoff(np.float32))
    limit, lost, power = _HALF_STEP + 2 * blur * (float(highest) - float(lowest) + 1), 0.0, 0.0
    for part in (slice(start, start + rows) for start in range(0, len(codes), rows)):
        held, scale = codes[part].reshape(-1, shape[1], block), scales[part].astype(np.float32)
        numbers, centred = (
            right[part].astype(np.float32, order="C").reshape(held.shape),
            held.astype(np.float32),
        )
        centred -= zeros[part].astype(np.float32)
        if (numbers.any(-1) & ~centred.any(-1)).any():  # all zero, as with a step that is far too large
            return False
        excess = centred * scale - numbers
        beyond = np.flatnonzero(~(np.abs(excess) <= limit * np.abs(scale)))
        ends, errors = held.flat[beyond], excess.flat[beyond]
        upward = errors * scale.flat[beyond // block] > 0
        if not (np.where(upward, ends == lowest, ends == highest) & np.isfinite(errors)).all():
            return False
        lost, power = lost + inner(errors, errors), power + inner(numbers, numbers)
    may_clip = codes.size >= thresholds.PATTERN_MIN_ELEMENTS
    return math.sqrt(lost) <= may_clip * thresholds.CLIPPING_MAX_ERROR * math.sqrt(power)
