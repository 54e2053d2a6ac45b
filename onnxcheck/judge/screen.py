"""The screen: two results that are identical, or as close as healthy runtimes are, need no oracle."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region, subgraphs
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.evaluate import Value

_CHUNK = 2**16  # elements at a time, so that temporaries stay in the cache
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
            if not (_same_bytes(e, a) or np.array_equal(e, a, equal_nan=is_float(e.dtype))):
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


def identical(expected: Value, actual: Value) -> bool:
    return all(
        e is not None and a is not None and (e.shape, e.dtype) == (a.shape, a.dtype) and _same_bytes(e, a)
        for e, a in pairs(expected, actual)
    )


def zero_flips(expected: Array, actual: Array) -> Array:
    """The flat indices where both are zero, with opposite signs."""
    if not is_float(expected.dtype):
        return np.zeros(0, int)
    places = [np.zeros(0, int)]
    for number, (one, other) in enumerate(_chunks(expected, actual)):
        if (zero := one == 0).any():
            flipped = zero & (other == 0) & (np.signbit(one) != np.signbit(other))
            places.append(np.flatnonzero(flipped) + number * _CHUNK)
    return np.concatenate(places)


def distance(expected: Value, actual: Value) -> float:
    """The relative L2 difference of floats, or the share of other elements that differ.

    It is infinite where shapes, types or the places of NaN and infinities differ. For a sequence or a map it
    is that of the worst tensor.
    """
    return max((_distance(e, a) for e, a in pairs(expected, actual)), default=0.0)


def is_exact(value: Value) -> bool:
    """Whether `distance` counts this value's unequal elements: it has no floats."""
    return not any(x is not None and _is_inexact(x) for x, _ in pairs(value, value))


def _is_inexact(array: Array) -> bool:
    return is_float(array.dtype) or array.dtype.kind == "c"


def pairs(expected: object, actual: object) -> Iterator[tuple[Array | None, Array | None]]:
    """The tensors of two values, side by side. A pair of None stands for structures that differ."""
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for items in zip(expected, actual, strict=True):
            yield from pairs(*items)
    elif isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        # Runtimes give a map's float32 values as Python floats.
        sides = (np.array([side[key] for key in expected]) for side in (expected, actual))
        yield from pairs(*(side.astype(np.float32) if side.dtype == np.float64 else side for side in sides))
    elif isinstance(expected, np.ndarray | np.generic) and isinstance(actual, np.ndarray | np.generic):
        yield np.asarray(expected), np.asarray(actual)
    elif expected is not None or actual is not None:
        yield None, None


def _chunks(e: Array, a: Array) -> Iterator[tuple[Array, Array]]:
    e, a = e.reshape(-1), a.reshape(-1)
    for start in range(0, e.size, _CHUNK):
        yield e[start : start + _CHUNK], a[start : start + _CHUNK]


def _same_bytes(e: Array, a: Array) -> bool:
    if e.dtype.hasobject:
        return np.array_equal(e, a)
    return all(one.tobytes() == other.tobytes() for one, other in _chunks(e, a))


def _working(array: Array) -> np.dtype[Any]:
    """A type that holds the difference of two close elements exactly."""
    return np.promote_types(array.dtype if array.dtype.kind in "fc" else np.float32, np.float32)


def _errors(e: Array, a: Array) -> Iterator[tuple[Array, Array]]:
    """Chunks of `e` and of `a - e`. A NaN or an infinity is no error if both have it, or else an infinite one."""
    working = _working(e)
    for one, other in _chunks(e, a):
        values, results = one.astype(working, copy=False), other.astype(working, copy=False)
        errors = results - values
        if not np.isfinite(errors).all():
            same = (values == results) | (np.isnan(values) & np.isnan(results))
            errors = np.where(np.isfinite(errors), errors, np.where(same, 0, np.inf))
            values = np.where(np.isfinite(values), values, 0)
        yield values, errors


def _typical_magnitude(array: Array) -> float:
    """The rms of a sample, kept from growing with a few huge elements or with an attention mask."""
    sample = array.flat[np.random.default_rng(0).integers(array.size, size=1024)].astype(np.float64)
    sample = np.abs(sample[(sample != 0) & (sample > _MASKED) & (sample < np.inf)])
    return min(l2(sample) / math.sqrt(sample.size), 4 * float(np.median(sample))) if sample.size else 0.0


@np.errstate(all="ignore")
def measure(e: Array, a: Array, unit: float) -> Limits:
    """How two float tensors differ, in the terms of `Limits`."""
    floor = max(_typical_magnitude(e) if e.size else 0, float(np.finfo(_working(e)).smallest_normal))
    worst = squares = bias = 0.0
    for values, errors in _errors(e, a):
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


@np.errstate(all="ignore")
def _distance(e: Array | None, a: Array | None) -> float:
    if e is None or a is None or (e.shape, e.dtype) != (a.shape, a.dtype):
        return math.inf
    if not _is_inexact(e):
        return np.count_nonzero(e != a) / max(e.size, 1)
    error = norm = 0.0
    for values, errors in _errors(e, a):
        error, norm = math.hypot(error, l2(errors)), math.hypot(norm, l2(values))
    return error / norm if norm else error if error == math.inf else float(error > 0)


def inner(one: Array, other: Array) -> float:
    """Not through BLAS, whose threads would spin against the workers."""
    return float(np.einsum("i,i", one.ravel().conj(), other.ravel()).real)


def l2(array: Array) -> float:
    """The L2 norm, even where the squares leave the range of the type."""
    norm = math.sqrt(inner(array, array))
    if 1e-14 < norm < math.inf or not 0 < (top := float(np.abs(array).max(initial=0))) < math.inf:
        return norm
    return top * l2(array / top)
