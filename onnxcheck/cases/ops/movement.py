"""Ops that make, reshape, cut and join tensors."""

from math import prod

import numpy as np
from onnx import numpy_helper

from onnxcheck.cases.draw import FLAVOURS, Shape
from onnxcheck.cases.generators import generates
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import is_float, to_onnx

VALUES = list(FLAVOURS)[-3:]  # flavours that say nothing to an op that reads only a shape


def resized(shape: Shape, axis: int, size: int) -> list[int]:
    return [size if index == axis % len(shape) else old for index, old in enumerate(shape)]


def parts(d: Sketch, total: int, count: int) -> list[int]:
    return np.diff([0, *sorted(d.several(count - 1, 0, total)), total]).tolist()


@generates("Shape", "Size", without=VALUES)
def shape_of(d: Sketch) -> None:
    # Shape's result has an element for each axis, so a wide one takes a high rank.
    shape = d.several(d.between(7, 11), 1, 2) if d.flavour == "wide" else d.shape()
    d.node(d.values(shape), start=d.maybe(*range(-5, 5)), end=d.maybe(*range(-5, 6)))


@generates("Constant", without=["ties"])
def constant(d: Sketch) -> None:
    kind = {"float32": "float", "int64": "int", "object": "string"}.get(d.dtype.name)
    if kind and d.has(f"value_{kind}") and d.flavour in ("scalar", "wide"):
        many = d.flavour == "wide"
        d.node(**{f"value_{kind}{'s' * many}": d.values(d.sizes(int(many))).tolist()})
    else:
        d.node(value=numpy_helper.from_array(d.values(d.shape())))


@generates("ConstantOfShape", types="T2")
def constant_of_shape(d: Sketch) -> None:
    value = numpy_helper.from_array(d.values([1]))
    d.node(d.shape(), value=d.maybe(value) if d.dtype == np.float32 else value)


@generates("EyeLike", without=VALUES, rounds=2)
def eye_like(d: Sketch) -> None:
    d.node(d.values(d.sizes(2)), k=d.maybe(-2, -1, 0, 1, 3), dtype=d.maybe(to_onnx(d.type_for("T2"))))


@generates("Range", without=["special"], rounds=2)
def range_(d: Sketch) -> None:
    start, step = d.between(-5, 5), d.pick(1, 2, -1, -3, *[0.25, -0.5] * is_float(d.dtype))
    if d.flavour == "extreme" and not is_float(d.dtype):
        start += np.iinfo(d.dtype).max // 3
    limit = start + step * d.sizes(1)[0] - d.pick(0, step // 2)
    d.node(*(np.array(each).astype(d.dtype) for each in (start, limit, step)))


@generates("Reshape")
def reshape(d: Sketch) -> None:
    shape = d.shape()
    new, cut = [shape[axis] for axis in d.shuffled(len(shape))], d.between(0, len(shape))
    new = d.pick(new, [*new[:cut], prod(new[cut:])], [*new[:cut], 1, *new[cut:]])
    literal = 0 in shape and d.has("allowzero")
    if 0 in shape and not literal:
        new = [*shape, 1]
    elif not literal:
        new = [0 if size in shape[axis : axis + 1] and d.chance() else size for axis, size in enumerate(new)]
        new = resized(new, d.axis(len(new)), -1) if new and d.chance() else new
    d.node(d.values(shape), new, allowzero=1 if literal else d.maybe(0))


@generates("Flatten")
def flatten(d: Sketch) -> None:
    shape = d.shape(1)
    d.node(d.values(shape), axis=d.maybe(d.axis(len(shape)), d.between(0, len(shape))))


@generates("Squeeze", "Unsqueeze")
def squeeze(d: Sketch) -> None:
    shape = d.shape(0, 3)
    rank = len(shape) + d.between(1, 2)
    axes = d.shuffled(rank)[: rank - len(shape)]
    x, signed = d.values(shape), [d.signed(axis, rank) for axis in axes]
    if d.op_type == "Squeeze":
        d.node(np.expand_dims(x, axes), axes=d.maybe(signed))
    else:
        d.node(x, axes=signed)


@generates("Expand")
def expand(d: Sketch) -> None:
    x, shape = d.broadcasting(2)
    d.node(d.values(x), shape)


@generates("Tile")
def tile(d: Sketch) -> None:
    shape = d.shape(1)
    d.node(d.values(shape), d.several(len(shape), d.flavour != "empty", 3))


@generates("Transpose")
def transpose(d: Sketch) -> None:
    shape = d.shape(0, 5)
    d.node(d.values(shape), perm=d.maybe(d.shuffled(len(shape))) or None)


@generates("Concat", rounds=2)
def concat(d: Sketch) -> None:
    shape = d.shape(1)
    axis = d.axis(len(shape))
    sizes = [shape[axis], *d.several(d.pick(0, 1, 2, 9), 0, 3)]
    d.node(*(d.values(resized(shape, axis, size)) for size in sizes), axis=axis)


@generates("Split", rounds=2)
def split(d: Sketch) -> None:
    shape, count = d.shape(1), d.between(1, 4)
    axis = d.maybe(d.axis(len(shape)))
    size = shape[axis or 0]
    if d.chance():
        d.node(d.values(shape), axis=axis, split=parts(d, size, count), outputs=count)
    else:
        short = d.has("num_outputs") and size > 1 and count > 1 and d.chance()  # the last part is smaller
        x = d.values(resized(shape, axis or 0, size * count - short))
        d.node(x, axis=axis, num_outputs=count, outputs=count)


@generates("Slice", rounds=6)
def slice_(d: Sketch) -> None:
    shape, kind = d.shape(1), d.type_for("Tind") if d.opset >= 10 else np.dtype(np.int64)
    axes, far = d.maybe(d.axes(len(shape))), np.iinfo(kind)
    starts, ends, steps = list[int](), list[int](), list[int]()
    for size in np.take(shape, axes or range(len(shape))).tolist():
        step = d.pick(1, 1, 2, 3, -1, -2) if d.has("steps") else 1
        low = d.pick(0, 0, d.between(0, size // 2), -size, -size - 2, far.min)
        high = d.pick(size, -1, d.between(size // 2, size), size + 2, far.max)
        start, end = (low, high) if (step > 0) != d.chance(0.1) else (high, low)
        starts, ends, steps = [*starts, start], [*ends, end], [*steps, step]
    given = {"starts": starts, "ends": ends, "axes": axes, "steps": steps if set(steps) != {1} else None}
    typed = {name: np.array(x, kind) if x and d.opset >= 10 else x for name, x in given.items()}
    d.node(d.values(shape), **typed)


@generates("Pad", rounds=3)
def pad(d: Sketch) -> None:
    shape = d.shape(1)
    mode = None if 0 in shape else d.maybe("constant", "reflect", "edge", *["wrap"] * (d.opset >= 19))
    axes = d.maybe(d.axes(len(shape))) if d.has("axes") else None
    sizes, crops = np.take(shape, axes or range(len(shape))).tolist(), d.chance(0.25)
    pads = [d.between(-(crops and n > 2), min(n - 1, 3) if mode == "reflect" else 3) for n in sizes * 2]
    fill = {"constant_value": d.maybe(d.values([])), "value": d.maybe(1.5)}
    d.node(d.values(shape), pads=pads, mode=mode, axes=axes, **fill)


@generates("CenterCropPad", without=["empty"])
def center_crop_pad(d: Sketch) -> None:
    shape = d.shape(1)
    axes = d.maybe(d.axes(len(shape)))
    d.node(d.values(shape), d.uniform([len(axes or shape)], 1, 7, d.type_for("Tind")), axes=axes)


@generates("Trilu", rounds=2)
def trilu(d: Sketch) -> None:
    d.node(d.values(d.shape(2)), d.maybe(-9, -1, 0, 1, 2, 9), upper=d.maybe(0, 0, 1))


@generates("DepthToSpace", "SpaceToDepth")
def blocks(d: Sketch) -> None:
    (n, c, h, w), b = d.sizes(4, may_be_empty=1), d.between(1, 3)
    shape = [n, c * b * b, h, w] if d.op_type == "DepthToSpace" else [n, c, h * b, w * b]
    d.node(d.values(shape), blocksize=b, mode=d.maybe("DCR", "CRD", "CRD"))


@generates("ReverseSequence", without=["empty"])
def reverse_sequence(d: Sketch) -> None:
    shape, time = d.shape(2), d.between(0, 1)
    d.node(d.values(shape), d.several(shape[1 - time], 1, shape[time]), time_axis=time, batch_axis=1 - time)
