"""The values that each op needs at each of its inputs, and what an input's name adds to that."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxcheck.inputs.categories import Keys, categories_of
from onnxcheck.inputs.rehearsal import Fact
from onnxcheck.inputs.signature import Input, Shape
from onnxcheck.inputs.uses import Use, find_uses
from onnxcheck.numerics.dtypes import is_float

Facts = Callable[[ir.Value | None], Fact]


@dataclass(frozen=True)
class Need:
    """Values from `low` to `high`, both included, or just the `exact` ones, repeated."""

    why: str
    low: float = -math.inf
    high: float = math.inf
    exact: Sequence[float] | None = None
    pattern: Literal["random", "mask", "padding", "lengths", "ascending", "distinct", "categories"] = "random"
    categories: tuple[Keys, ...] = ()  # for each column; one that has none is drawn as usual

    @property
    def is_a_mask(self) -> bool:
        return self.pattern in ("mask", "padding")


_POSITIVE = Need("positive", 0.25)
_MASK = Need("a mask, with padding at the end", 0, 1, pattern="mask")
_UNIT = Need("between 0 and 1", 0.05, 0.95)
_SMALL = Need("small counts", 2, 3)
_ZERO = Need("zeros", exact=[0])
_ONE = Need("ones", exact=[1])
_TRUE = Need("true", exact=[1])
_AXES = Need("the first axes", 0, pattern="ascending")
_SCALE = Need("positive scales", 0.01, 0.1)

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_FIXED = {
    (op, int(index)): need
    for need, places in [
        (_POSITIVE, "Log:0 Sqrt:0 Reciprocal:0 ReduceLogSum:0 BatchNormalization:4 Div:1 Mod:1"),
        (Need("within (-1, 1)", -0.95, 0.95), "Acos:0 Asin:0 Atanh:0"),
        (Need("above 1", 1.05), "Acosh:0"),
        (_UNIT, "Bernoulli:0 Dropout:1 NonMaxSuppression:3 NonMaxSuppression:4"),
        (Need("a lower limit", high=-0.25), "Clip:1"),
        (Need("an upper limit", 0.25), "Clip:2"),
        (Need("small shifts", 0, 3), "BitShift:1"),
        (Need("small pads", 0, 1), "Pad:1"),
        (Need("a trip count", exact=[3]), "Loop:0"),
        (_TRUE, "If:0 Loop:1"),
        (_SMALL, "ConstantOfShape:0 Tile:1 NonMaxSuppression:2 CenterCropPad:1 STFT:1"),
        (Need("a size", 8, 16), "Range:1 OneHot:1 DFT:1 HannWindow:0 HammingWindow:0 BlackmanWindow:0"),
        (_ZERO, "Range:0 Slice:1 CumSum:1 CumProd:1 SequenceAt:1 SequenceErase:1 SequenceInsert:2"),
        (_ONE, "Range:2 Slice:4 DFT:2"),
        (Need("slice ends", 2, 8), "Slice:2"),
        (_AXES, "Slice:3 Unsqueeze:1 Pad:3 " + " ".join(f"Reduce{op}:1" for op in _REDUCTIONS.split())),
        (_SCALE, "QuantizeLinear:1 DequantizeLinear:1 QLinearConv:1 QLinearConv:4 QLinearConv:6"),
        (_SCALE, "QLinearMatMul:1 QLinearMatMul:4 QLinearMatMul:6"),
    ]
    for op, index in (place.split(":") for place in places.split())
}


def find_need(declared: Input, shape: Shape, fact: Facts, longest: int) -> Need | None:
    """What every use of the input allows. `longest` is the likely sequence length of the other inputs."""
    count = math.prod(shape)
    if count and (categories := categories_of(declared.value, shape[-1] if shape[1:] else 1)):
        return Need("the categories that its encoders know", pattern="categories", categories=categories)
    needs = [
        need
        for use in find_uses(declared.value, fact)
        if (need := _traced_back(_need_of(use, fact, count, is_float(declared.dtype)), use))
    ]
    if any(1 < need.high < math.inf for need in needs):  # token ids that also yield a mask stay token ids
        needs = [need for need in needs if need is not _MASK]
    needs.sort(key=lambda need: need.exact is not None)  # an exact value has to fit every range
    named = _need_of_name(declared, longest)
    if named and named.pattern == "padding":
        return named
    # A name can narrow what the graph allows, but not contradict it.
    return _combined([*needs, *([named] if named else [])])


def _combined(needs: Iterable[Need]) -> Need | None:
    result = None
    for need in needs:
        if result is None:
            result = need
        elif result.exact is None:
            low, high = max(result.low, need.low), min(result.high, need.high)
            if need.exact is not None:
                result = need if all(low <= value <= high for value in need.exact) else result
            elif low <= high:  # else the nearer use wins
                narrower = need.high < result.high or need.pattern != "random"
                result = replace(
                    need if narrower and result.pattern == "random" else result, low=low, high=high
                )
    return result


def _traced_back(need: Need | None, use: Use) -> Need | None:
    """From what the op needs to what the model's input must then be."""
    if need is None or need is _MASK:
        return need
    if use.mixed:
        return _POSITIVE if need is _POSITIVE and use.scale > 0 else None
    if (use.scale, use.offset) == (1, 0):
        return need
    if need is _POSITIVE and use.scale > 0 and use.offset >= 0:
        return need
    if need.exact is not None:
        return replace(need, exact=[(value - use.offset) / use.scale for value in need.exact])
    low, high = sorted((end - use.offset) / use.scale for end in (need.low, need.high))
    if need.low == 0 and low < 0 <= high:  # an index with an offset starts at 0 too
        low = 0
    return replace(need, why=f"{need.why}, once rescaled", low=low, high=high)


def _need_of(use: Use, fact: Facts, count: int, floating: bool) -> Need | None:
    node = use.node
    if (node.op_type, use.index) in _FIXED:
        return _FIXED[node.op_type, use.index]
    # (1 - mask) * -10000 and its relatives map 1 to 0 and 0 to a large negative number.
    if use.offset <= -1000 and use.scale == -use.offset and not use.mixed:
        return _MASK
    x, other = fact(node.inputs[0]), fact(node.inputs[use.index - 1])
    axis = node.attributes.get_int("axis")
    match node.op_type, use.index:
        case "Gather" | "GatherElements" | "GatherBlockQuantized", 1:
            return _indices(x.size(axis or 0))
        case "Scatter" | "ScatterElements", 1:  # the order of repeated updates is undefined
            return replace(_indices(x.size(axis or 0)), pattern="distinct")
        case "GatherND" | "ScatterND", 1:
            first = node.attributes.get_int("batch_dims") or 0
            sizes = [x.size(first + at) or 1 for at in range(fact(node.inputs[1]).size(-1) or 1)]
            return replace(
                _indices(min(sizes)), pattern="distinct" if node.op_type == "ScatterND" else "random"
            )
        case "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 1:
            return _indices(x.size(1))
        case "EmbedLayerNormalization", 0 | 1 if len(node.inputs) > use.index + 2:
            return _indices(fact(node.inputs[use.index + 2]).size(0))
        case "RotaryEmbedding", 3 if not node.domain:
            return _indices(fact(node.inputs[1]).size(0))
        case "ArrayFeatureExtractor", 1:
            return _indices(x.size(-1))
        case "MaxUnpool", 1:
            return replace(_indices(math.prod(x.sizes or ())), pattern="distinct")
        case "TensorScatter", 2:
            axis = -2 if axis is None else axis
            return _indices(max((x.size(axis) or 0) - (other.size(axis) or 0), 0) + 1)
        case "RoiAlign", 2:
            return _indices(x.size(0))
        case "OneHot", 0 if len(node.inputs) > 1 and (depth := fact(node.inputs[1]).array) is not None:
            return _indices(int(depth.max(initial=1)))
        case "RNN" | "GRU" | "LSTM", 4:
            return _lengths(x.size(node.attributes.get_int("layout") or 0))
        case "ReverseSequence", 1:
            return _lengths(x.size(node.attributes.get_int("time_axis") or 0))
        case "Attention", 6 if not node.domain:
            return _lengths(fact(node.inputs[1]).size(-2))
        case "TopK", 1:
            return Need("a count", exact=[min(3, x.size(-1 if axis is None else axis) or 1)])
        case "Pow", 0:
            whole = other.array is not None and bool(
                (other.array % 1 == 0).all() and (other.array >= 0).all()
            )
            return None if whole else _POSITIVE
        case "Pow", 1 if not floating:
            return Need("small exponents", 0, 3)
        case "Equal", _ if count == 1 and other.array is not None and other.array.size:
            return Need("the constant that it is compared with", exact=[other.array.flat[0].item()])
        case "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual", _ if not floating:
            steps = other.array
            if steps is not None and steps.size > 1 and np.array_equal(steps.ravel(), np.arange(steps.size)):
                return _lengths(steps.size)
        case "Cast", 0 if (
            node.attributes.get_int("to") == ir.DataType.BOOL and not floating and not use.mixed
        ):
            return _MASK if count > 1 else _TRUE
        case _ if use.whole and x.sizes is not None and use.index:
            return _shape_operand(use, x.sizes, count)
    return None


def _shape_operand(use: Use, shape: Shape, count: int) -> Need | None:
    """For an input that tells an op how to reshape a tensor of `shape`."""
    padded = ((1,) * count + shape)[len(shape) :]
    match use.node.op_type, use.index:
        case "Reshape", 1:
            kept = (*shape, *(1,) * count)[: max(count - 1, 0)]
            return Need("a shape that fits", exact=[*kept, math.prod(shape[len(kept) :])])
        case "Expand", 1:
            return Need("a shape that broadcasts", exact=[2 if size == 1 else size for size in padded])
        case "Squeeze", 1:
            return Need("axes of size 1", exact=[at for at, size in enumerate(shape) if size == 1] or [0])
        case "Split" | "SplitToSequence", 1 if count:
            size = Fact(shape=shape).size(use.node.attributes.get_int("axis") or 0) or 0
            return Need("parts that add up", exact=[(size + at) // count for at in range(count)])
        case "AffineGrid", 1:
            return Need("an image size", exact=[*shape[:1], 3, 8, 12, 4][:count])
        case "Resize", 1 if len(use.node.inputs) > 2:
            return Need("the whole region", exact=[0] * (count // 2) + [1] * (count // 2))
        case "Resize" | "Upsample", 1 | 2:
            return Need("scales that double", exact=[1] * (count - 2) + [2] * min(count, 2))
        case "Resize", 3:
            return Need("sizes that double", exact=[*padded[:-2], *(2 * size for size in padded[-2:])])
    return None


def _indices(size: int | None) -> Need:
    return Need(f"indices below {size or 1}", 0, (size or 1) - 1)


def _lengths(size: int | None) -> Need:
    return Need(f"lengths up to {size or 1}", ((size or 1) + 1) // 2, size or 1, pattern="lengths")


def _need_of_name(declared: Input, longest: int) -> Need | None:
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", declared.name).lower()))
    integer = declared.dtype.kind in "iu" and declared.dtype.itemsize > 1
    if words & {"mask", "masks"}:
        # PyTorch's key_padding_mask is true where a token is hidden, and a wholly hidden row gives NaN.
        return Need("true for padding", 0, 1, pattern="padding") if {"key", "padding"} <= words else _MASK
    if "sr" in words or ("rate" in words and words & {"sample", "sampling"}):
        return Need("a sample rate", exact=[16000]) if declared.dims in ((), (1,)) else None
    if integer and words & {"len", "lens", "length", "lengths", "seqlens"}:
        return _lengths(longest)
    if integer and words & {"position", "positions", "pos"}:
        return Need("positions", 0, pattern="ascending")
    if integer and words & {"type", "segment"} and "ids" in words:
        return _indices(2)
    if is_float(declared.dtype) and words & {
        "scale",
        "scales",
        "speed",
        "temperature",
        "std",
        "var",
        "sigma",
    }:
        return Need("positive", 0.5, 1.5)
    return None
