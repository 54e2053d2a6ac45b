"""Tells without the oracle whether two results are as close as those of healthy runtimes.

This is a rule of thumb. It decides only where there are no bounds: for an op that the oracle lacks, and for a
site that is not aligned. It measures each element against its own size plus a typical one, as suits a sum, and
so does not see what happens to elements far below that.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.graph.region import Region, subgraphs
from onnxcheck.graph.traced import call_of
from onnxcheck.judge.judgement import Policy
from onnxcheck.numerics.differences import Differences, measure
from onnxcheck.numerics.distance import pairs, same_bytes
from onnxcheck.numerics.dtypes import is_float
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.evaluate import Value

# A vendor's op is known to us by its name alone, such as FusedConv or MatMulNBits.
_PRODUCT_WORDS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_NEVER_ROUNDING = {
    "Abs", "Cast", "CastLike", "Ceil", "CenterCropPad", "Clip", "Compress", "Concat", "ConcatFromSequence",
    "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "EyeLike", "Flatten", "Floor",
    "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Identity", "Max", "MaxPool", "MaxUnpool", "Min",
    "Neg", "OneHot", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ReverseSequence", "Round",
    "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert", "Shape", "Sign", "Size", "Slice",
    "SpaceToDepth", "Split", "SplitToSequence", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unique",
    "Unsqueeze", "Where",
}  # fmt: skip


def differ_by_rounding(
    region: Region, output: ir.Value, expected: Value, actual: Value, policy: Policy
) -> bool:
    """Tells whether two sides' results for one output differ by no more than rounding usually does."""
    for one, other in pairs(expected, actual):
        if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not is_float(one.dtype) or one.dtype.itemsize == 1 or not rounds(region, output):
            is_close = same_bytes(one, other) or np.array_equal(one, other, equal_nan=is_float(one.dtype))
        else:
            unit = policy.unit(one.dtype) if one.dtype == np.float32 else unit_roundoff(one.dtype)
            is_close = _is_within(
                measure(one, other, unit), _limits(unit, multiplies(region, output)), one.size
            )
        if not is_close:
            return False
    return True


def multiplies(region: Region, output: ir.Value) -> bool:
    """Tells whether a dot product has a part in an output."""
    return any(word in op_type for op_type in _op_types_behind(region, output) for word in _PRODUCT_WORDS)


def rounds(region: Region, output: ir.Value) -> bool:
    """Tells whether arithmetic has a part in an output, which else is only copied together."""
    if all(calls := list(map(call_of, region.nodes))):
        return any(call and not call.moves for call in calls)
    return not _NEVER_ROUNDING.issuperset(_op_types_behind(region, output))


def only_copies(node: ir.Node) -> bool:
    """Tells whether each element of a node's result is one of its inputs', or a constant, but for its sign."""
    return node.op_type in _NEVER_ROUNDING and node.op_type not in ("Cast", "CastLike")


def _limits(unit: float, multiplies: bool) -> Differences:
    if unit > unit_roundoff(np.float32):
        return Differences(*thresholds.CLOSE_IN_NARROW_TYPES)
    return Differences(*(thresholds.CLOSE_AFTER_PRODUCTS if multiplies else thresholds.CLOSE_OTHERWISE))


def _is_within(found: Differences, limits: Differences, count: int) -> bool:
    chance = thresholds.BIAS_CHANCE * found.rms / math.sqrt(max(count, 1))
    alone = max(2, thresholds.LONE_ERROR_SHARE * limits.worst)  # an ulp is up to 2 units
    among_noise = alone + thresholds.WORST_OVER_RMS * found.rms
    return (
        found.worst <= min(limits.worst, among_noise)
        and found.rms <= limits.rms
        and found.bias <= limits.bias + chance
    )


def _op_types_behind(region: Region, output: ir.Value) -> Iterator[str]:
    """Yields the op types that an output comes from, but for those that only give a shape or a condition."""
    wanted = {output}
    for node in reversed(region.nodes):
        if wanted.isdisjoint(node.outputs):
            continue
        yield node.op_type
        yield from (inner_node.op_type for graph in subgraphs(node) for inner_node in graph)
        for value in filter(None, node.inputs):
            if not (only_copies(node) and value.dtype and not value.dtype.is_floating_point()):
                wanted.add(value)
