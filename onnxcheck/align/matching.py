"""Which of the original's tensors one of the converted model's may stand for, by position and by value."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.align.trace import Trace
from onnxcheck.align.views import Grid, Layout, Shape, View, can_hold, layouts
from onnxcheck.backends.base import Value
from onnxcheck.graph.region import is_constant, operands
from onnxcheck.numerics.distance import identical, l2
from onnxcheck.numerics.dtypes import Array, is_float

_SAMPLE = 512  # elements by which two tensors are told apart
_REACH = 192  # nodes: twice an unfused attention block with its shape arithmetic


class Option(NamedTuple):
    original: ir.Value
    view: View
    gap: float  # the relative L2 difference of a sample of the elements


class Likeness:
    def __init__(self, original: Trace) -> None:
        self._original = original
        self._samples: dict[ir.Value, tuple[Shape, np.dtype[Any], Array] | None] = {}

    def downstream(self, sources: Iterable[ir.Value]) -> list[ir.Value]:
        """The tensors that soon follow these, the nearest first."""
        pending, seen, found = deque(sources), set[ir.Node](), []
        while pending and len(seen) < _REACH:
            for node in self._original.readers.get(pending.popleft(), ()):
                if node not in seen:
                    seen.add(node)
                    found += self._original.results(node)
                    pending += self._original.results(node)
        return found

    def options(self, data: Value, grid: Grid | None, among: Iterable[ir.Value]) -> Iterator[Option]:
        """Each way in which `data` can hold one of these tensors."""
        if not _is_numeric(data):
            return
        samples: dict[Layout | None, Array] = {}
        for value in among:
            if (known := self._sample(value)) is None or not can_hold(data.dtype, known[1], grid):
                continue
            shape, dtype, right = known
            for layout in layouts(shape, data.shape):
                if layout not in samples:
                    samples[layout] = _sampled(
                        data.reshape(layout.split).transpose(layout.axes) if layout else data
                    )
                got = samples[layout]
                view = View(dtype, data.dtype, grid, layout)
                yield Option(value, view, _gap(right, grid.values(got) if grid and view.holds_codes else got))

    def is_telling(self, value: ir.Value) -> bool:
        """Sizes, masks and zeros equal one another by chance."""
        known = self._sample(value)
        return known is not None and is_float(known[1]) and len(np.unique(known[2])) > 2

    def _sample(self, value: ir.Value) -> tuple[Shape, np.dtype[Any], Array] | None:
        if value not in self._samples:
            data = self._original[value]
            self._samples[value] = (data.shape, data.dtype, _sampled(data)) if _is_numeric(data) else None
        return self._samples[value]


def same_op(ours: ir.Node, theirs: ir.Node) -> bool:
    return ours.op_identifier() == theirs.op_identifier()


def same_settings(ours: ir.Node, theirs: ir.Node) -> bool:
    """Whether two nodes have the same op, attributes and constants. Subgraphs are not looked into."""
    return (
        same_op(ours, theirs)
        and (len(ours.inputs), len(ours.outputs)) == (len(theirs.inputs), len(theirs.outputs))
        and ours.attributes.keys() == theirs.attributes.keys()
        and all(same_attribute(x, theirs.attributes[name]) for name, x in ours.attributes.items())
        and all(map(_same_constant, ours.inputs, theirs.inputs))
    )


def same_attribute(ours: ir.Attr, theirs: ir.Attr) -> bool:
    if ours.type == theirs.type == ir.AttributeType.TENSOR:
        return identical(ours.as_tensor().numpy(), theirs.as_tensor().numpy())
    return bool(ours.type == theirs.type and ours.value == theirs.value)


def same_folding(ours: ir.Value, theirs: ir.Value) -> bool:
    """Whether two values that depend on constants alone are made alike, given that `same_settings` held."""
    if is_constant(ours) or is_constant(theirs):
        return is_constant(ours) and is_constant(theirs)
    one, other = ours.producer(), theirs.producer()
    assert one and other
    return (
        ours.index() == theirs.index()
        and same_settings(one, other)
        and all(map(same_folding, operands(one), operands(other)))
    )


def _same_constant(ours: ir.Value | None, theirs: ir.Value | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if ours.const_value is None or theirs.const_value is None:
        return ours.const_value is theirs.const_value
    one, other = ours.const_value, theirs.const_value
    return (one.dtype, one.shape) == (other.dtype, other.shape) and identical(one.numpy(), other.numpy())


def _is_numeric(data: Value) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind not in "OSUTc"


@lru_cache(256)
def _places(size: int) -> Array:
    return np.arange(size) if size <= _SAMPLE else np.random.default_rng(0).integers(size, size=_SAMPLE)


def _sampled(data: Array) -> Array:
    return np.asarray(data.flat[_places(data.size)]).astype(np.float64)


@np.errstate(all="ignore")
def _gap(right: Array, got: Array) -> float:
    """Elements that are not finite are left out, so that a tensor is still recognised when a few overflow."""
    finite = np.isfinite(right) & np.isfinite(got)
    if not finite.any():
        return 0.0 if np.array_equal(right, got, equal_nan=True) else math.inf
    error, norm = l2((got - right)[finite]), l2(right[finite])
    return error / norm if norm else float(error > 0)
