"""benchdnn's reorder check, with the reorder built from standard ops so that any backend can run it."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from onnxcheck.cases.case import Answer, Case, CaseData
from onnxcheck.cases.sketch import Sketch
from onnxcheck.custom_ops import reorder_check
from onnxcheck.custom_ops.layouts import parse_layout
from onnxcheck.custom_ops.reorder import convert
from onnxcheck.custom_ops.reorder_check import Problem
from onnxcheck.numerics.dtypes import Array, to_onnx

_OPSET = 21
_TYPES = [np.dtype(name) for name in ("float32", "int32", "int8", "uint8")]  # that most backends have
_LAYOUTS = [
    ((2, 19, 5, 3), "nchw", "nhwc"),
    ((2, 19, 5, 3), "nhwc", "nChw16c"),
    ((19, 5, 2, 3), "OIhw8i8o", "OIhw4i16o4i"),
]
_CONVERSIONS = {
    "plain": {},
    "halved": {"scale": 0.5},
    "floored": {"scale": 0.25, "rounding": "down"},
    "by-channel": {"scale": 2.0, "scale_mask": 2},
}


def reorder_cases() -> Iterator[Case]:
    for (dims, start, end), source, target, name in product(_LAYOUTS, _TYPES, _TYPES, _CONVERSIONS):
        problem = Problem(dims, start, source, end, target, **_CONVERSIONS[name])  # type: ignore[arg-type]
        key = f"pattern:reorder-{_OPSET}/{source}/{start}-{end}-{target}-{name}"
        yield Case(key, "pattern:reorder", source.name, _OPSET, partial(reorder_stimulus, problem))


def reorder_stimulus(problem: Problem) -> CaseData:
    """Its answer is exact, where the oracle would let a product fall on either side of a tie."""
    scales = reorder_check.make_scales(problem)
    x = reorder_check.stimulus(problem, scales)
    right = convert(x, scales, problem.dst_type, problem.rounding)
    right = parse_layout(problem.dst_layout, problem.dims, "dst_layout").pack(right)
    d = Sketch("", "reorder", _OPSET, problem.src_type, "plain")
    _reorder(d, problem, x, scales)
    built, vacuous = d.finish(), reorder_check.judge(problem, x, scales, right).reason
    return CaseData(built.model, built.feeds, Answer([right], binding=True), vacuous)


def _reorder(d: Sketch, problem: Problem, data: Array, scales: Array) -> None:
    source = parse_layout(problem.src_layout, problem.dims, "src_layout")
    destination = parse_layout(problem.dst_layout, problem.dims, "dst_layout")
    op, origin, dtype = d.op, [0] * len(problem.dims), problem.dst_type

    x = op("Reshape", d.input(source.pack(data)), [source.split[k] for k in source.order])
    x = op("Reshape", op("Transpose", x, perm=np.argsort(source.order).tolist()), list(source.padded))
    if source.padded != source.dims:
        x = op("Slice", x, origin, list(source.dims))

    if not (problem.src_type == dtype == np.int32 and (scales == 1).all()):
        x = value = op("Mul", op("Cast", x, to=to_onnx(scales.dtype)), scales)
        if dtype.kind in "iu":  # Cast leaves a value out of range undefined
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            x = op("Round" if problem.rounding == "nearest" else "Floor", x)
            x = op("Clip", x, np.float32(low), np.float32(min(high, 2**31 - 128)))
        x = op("Cast", x, to=to_onnx(dtype))
        if dtype == np.int32:  # float32 has nothing between 2**31 - 128 and 2**31
            x = op("Where", op("Less", value, np.float32(2**31)), x, np.int32(high))

    if destination.padded != destination.dims:
        x = op("Pad", x, [*origin, *np.subtract(destination.padded, destination.dims)])
    x = op("Transpose", op("Reshape", x, list(destination.split)), perm=destination.order)
    op("Reshape", x, [destination.size])
