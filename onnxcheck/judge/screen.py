"""The screen: two results that are identical, or as close as healthy runtimes are, need no oracle."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region, subgraphs
from onnxcheck.numerics.distance import error_chunks, inner, l2, pairs, same_bytes, working_type
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.evaluate import Value

_MASKED = -5e3  # masks add -1e4 or less


class Limits(NamedTuple):
    """On the difference of two elements over `|element| + typical magnitude`, in units of rounding."""

    worst: float
    rms: float
    bias: float  # the mean, signed away from zero: what a wrong factor shows and noise does not


# A difference beyond these goes to the oracle, so they trade time and never decide a finding. A fault of 1e-5
# is 168 units of float32. They are set just above the differences of healthy runtimes.
_PRODUCTS = Limits(300, 10, 0.5)
_OTHER = Limits(32, 3, 1)
_NARROW = Limits(4, 0.6, 0.15)
# One element may stand out by a tenth of `worst`, and by this many times the rms. After a Relu it nears that.
_OUTLIER = 32

_MULTIPLYING = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_NEVER_ROUNDING = {
    "Abs", "Cast", "CastLike", "Ceil", "CenterCropPad", "Clip", "Compress", "Concat", "ConcatFromSequence",
    "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "EyeLike", "Flatten", "Floor",
    "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Identity", "Max", "MaxPool", "MaxUnpool", "Min",
    "Neg", "OneHot", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ReverseSequence", "Round",
    "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert", "Shape", "Sign", "Size", "Slice",
    "SpaceToDepth", "Split", "SplitToSequence", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unique",
    "Unsqueeze", "Where",
}  # fmt: skip


def screen(region: Region, output: ir.Value, expected: Value, actual: Value, unit: float) -> bool:
    """Whether an output passes without the oracle. `unit` is the coarser side's unit of rounding for float32.

    The sign of zero is left to `zero_flips`.
    """
    op_types = set(_sources(region, output))
    multiplies = any(word in op_type for op_type in op_types for word in _MULTIPLYING)
    for e, a in pairs(expected, actual):
        if e is None or a is None or (e.shape, e.dtype) != (a.shape, a.dtype):
            return False
        if not is_float(e.dtype) or e.dtype.itemsize == 1 or op_types <= _NEVER_ROUNDING:
            if not (same_bytes(e, a) or np.array_equal(e, a, equal_nan=is_float(e.dtype))):
                return False
            continue
        own = unit if e.dtype == np.float32 else unit_roundoff(e.dtype)
        limits = _NARROW if own > 2.0**-24 else _PRODUCTS if multiplies else _OTHER
        if not _is_close(e, a, own, limits):
            return False
    return True


def rounds(region: Region, output: ir.Value) -> bool:
    """Whether arithmetic has a part in this output."""
    return not _NEVER_ROUNDING.issuperset(_sources(region, output))


def _sources(region: Region, output: ir.Value) -> Iterator[str]:
    """The op types that an output comes from. Those that only give a shape or a condition are left out."""
    wanted = {output}
    for node in reversed(region.nodes):
        if wanted.intersection(node.outputs):
            yield node.op_type
            yield from (inner.op_type for graph in subgraphs(node) for inner in graph)
            copies = node.op_type in _NEVER_ROUNDING and not node.op_type.startswith("Cast")
            wanted.update(
                value
                for value in node.inputs
                if value and not (copies and value.dtype and not value.dtype.is_floating_point())
            )


def _typical_magnitude(array: Array) -> float:
    """The rms of a sample, kept from growing with a few huge elements or with an attention mask."""
    sample = array.flat[np.random.default_rng(0).integers(array.size, size=1024)].astype(np.float64)
    sample = np.abs(sample[(sample != 0) & (sample > _MASKED) & (sample < np.inf)])
    return min(l2(sample) / math.sqrt(sample.size), 4 * float(np.median(sample))) if sample.size else 0.0


@np.errstate(all="ignore")
def measure(e: Array, a: Array, unit: float) -> Limits:
    """How two float tensors differ, in the terms of `Limits`."""
    floor = max(_typical_magnitude(e) if e.size else 0, float(np.finfo(working_type(e)).smallest_normal))
    worst = squares = bias = 0.0
    for values, errors in error_chunks(e, a):
        scale = np.abs(values)
        scale += floor
        errors /= scale
        worst = max(worst, float(errors.max(initial=0)), -float(errors.min(initial=0)))
        squares += inner(errors, errors)
        bias += inner(errors, np.divide(values, scale, out=scale))
    count = max(e.size, 1)
    return Limits(worst / unit, math.sqrt(squares / count) / unit, abs(bias) / count / unit)


def _is_close(e: Array, a: Array, unit: float, limits: Limits) -> bool:
    worst, rms, bias = measure(e, a, unit)
    chance = 2 * rms / math.sqrt(max(e.size, 1))  # the bias that noise has in a small tensor
    outlier = max(2, limits.worst / 10) + _OUTLIER * rms
    return worst <= min(limits.worst, outlier) and rms <= limits.rms and bias <= limits.bias + chance
