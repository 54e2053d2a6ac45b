"""Ops that read or write by index, or find indices."""

import numpy as np

from onnxcheck.cases.draw import Shape
from onnxcheck.cases.generators import generates
from onnxcheck.cases.ops.movement import resized
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import Array


def _indices(d: Sketch, shape: Shape, size: int) -> Array:
    return d.uniform(shape, -size * (d.opset >= 11 and d.chance()), max(size - 1, 0), np.int64)


def _reduction(d: Sketch) -> str | None:
    if not d.has("reduction") or d.dtype.kind in "bO":
        return None
    return d.maybe("add", "mul", *["max", "min"] * (d.opset >= 18))


@generates("Gather", rounds=2)
def gather(d: Sketch) -> None:
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    size = shape[axis or 0]
    indices = _indices(d, d.several(d.between(0, 2), 1, 3) if size else [0], size)
    d.node(d.values(shape), indices.astype(d.type_for("Tind")), axis=axis)


@generates("GatherElements", "ScatterElements", "Scatter", rounds=2)
def by_element(d: Sketch) -> None:
    shape = d.shape(1)
    axis, reduction = d.maybe(d.axis(len(shape))), _reduction(d)
    part, size = [d.pick(n, d.between(min(n, 1), n)) for n in shape], shape[axis or 0]
    if d.op_type == "GatherElements" or reduction:
        indices = _indices(d, resized(part, axis or 0, size and d.between(1, 6)), size)
    else:  # no element may be written twice
        order = d.random.random_sample(resized(part, axis or 0, size)).argsort(axis or 0)
        indices = order.take(range(part[axis or 0]), axis or 0) + d.signed(0, size)
    updates = None if d.op_type == "GatherElements" else d.values(indices.shape)
    d.node(d.values(shape), indices.astype(d.type_for("Tind")), updates, axis=axis, reduction=reduction)


@generates("GatherND", rounds=2)
def gather_nd(d: Sketch) -> None:
    shape = d.shape(1)
    batch = d.between(0, len(shape) - 1) if d.has("batch_dims") else 0
    sizes = shape[batch : d.between(batch + 1, len(shape))]
    outer = [*shape[:batch], *(d.several(d.between(0, 2), 1, 3) if all(sizes) else [0])]
    indices = np.stack([_indices(d, outer, size) for size in sizes], -1)
    d.node(d.values(shape), indices, batch_dims=batch or None)


@generates("ScatterND", rounds=2)
def scatter_nd(d: Sketch) -> None:
    shape, reduction = d.shape(1), _reduction(d)
    depth = d.between(1, len(shape))
    places = np.argwhere(np.ones(shape[:depth]))
    chosen = d.several(5, 0, len(places) - 1) if reduction and len(places) else d.shuffled(len(places))[:5]
    indices = places[chosen] - np.array(shape[:depth]) * d.chance(0.3)
    d.node(d.values(shape), indices, d.values([len(indices), *shape[depth:]]), reduction=reduction)


@generates("TensorScatter", without=["empty"])
def tensor_scatter(d: Sketch) -> None:
    shape, mode = d.shape(3), d.maybe("linear", "circular")
    axis = d.maybe(d.signed(d.between(1, len(shape) - 1), len(shape)))
    count = d.between(1, size := shape[axis or -2])
    starts = d.maybe(d.several(shape[0], 0, 2 * size if mode == "circular" else size - count))
    d.node(d.values(shape), d.values(resized(shape, axis or -2, count)), starts, axis=axis, mode=mode)


@generates("OneHot", types="T3", rounds=2, without=["ties"])
def one_hot(d: Sketch) -> None:
    shape, depth = d.shape(1, 3), d.between(1, 5)
    kind, depth_kind = (d.pick(np.dtype("q"), d.type_for(name)) for name in ("T1", "T2"))
    signed = d.opset >= 11 and kind.kind != "u"
    indices = d.uniform(shape, -(depth + 1) * signed, depth, np.int64).astype(kind)
    d.node(indices, np.array(depth).astype(depth_kind), d.values([2]), axis=d.maybe(d.axis(len(shape) + 1)))


@generates("NonZero", without=["scalar"])
def non_zero(d: Sketch) -> None:
    x = d.values(d.shape(1))
    d.node(np.where(d.values(x.shape, bool), x, np.array("" if x.dtype == object else 0).astype(x.dtype)))


@generates("Compress")
def compress(d: Sketch) -> None:
    x = d.values(d.shape(1))
    axis = d.maybe(d.axis(x.ndim))
    size = x.size if axis is None else x.shape[axis]
    d.node(x, d.values([d.pick(size, d.between(0, size))], bool), axis=axis)


@generates("Unique", rounds=2, without=["special"])
def unique(d: Sketch) -> None:
    x = d.values(d.shape(1, 3))
    axis = d.maybe(d.axis(x.ndim)) if x.size else None
    x = x.take(d.several(len(x) + 2, 0, len(x) - 1), 0) if x.size else x
    d.node(x, axis=axis, sorted=d.maybe(0, 0, 1), outputs=d.pick(1, 2, 4, 4))
