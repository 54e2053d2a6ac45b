"""Finds the tensors of the original that a converted tensor may stand for, and measures how close each is."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.flat_graph import results
from onnxcheck.align.trace import Trace
from onnxcheck.align.views import Grid, Layout, Shape, View, can_hold, layouts
from onnxcheck.backends.base import Value
from onnxcheck.numerics.differences import sample_of
from onnxcheck.numerics.distance import l2
from onnxcheck.numerics.dtypes import Array, is_float


class Option(NamedTuple):
    """One way in which a converted tensor could hold one of the original's."""

    original: ir.Value
    view: View
    gap: float  # the relative L2 difference of a sample of the elements

    def weighted_gap(self) -> float:
        """Returns the gap, with a penalty for another layout, which is the less likely explanation."""
        return self.gap * (thresholds.STANDS_OUT_FACTOR if self.view.layout else 1)


class Matcher:
    """Compares tensors with those of the original, of which it keeps a small sample each."""

    def __init__(self, original: Trace) -> None:
        self._original = original
        self._samples: dict[ir.Value, tuple[Shape, np.dtype[Any], Array] | None] = {}

    def downstream(self, sources: Iterable[ir.Value]) -> list[ir.Value]:
        """Returns the tensors that soon follow these, the nearest first."""
        pending, seen, found = deque(sources), set[ir.Node](), []
        while pending and len(seen) < thresholds.TWIN_SEARCH_NODES:
            for node in self._original.graph.readers.get(pending.popleft(), ()):
                if node not in seen:
                    seen.add(node)
                    found += results(node)
                    pending += results(node)
        return found

    def options(self, data: Value, grid: Grid | None, among: Iterable[ir.Value]) -> Iterator[Option]:
        """Yields each way in which `data` can hold one of the tensors `among`."""
        if not _is_numeric(data):
            return
        samples: dict[Layout | None, Array] = {}
        for value in among:
            known = self._sample(value)
            if known is None or not can_hold(data.dtype, known[1], grid):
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
        """Tells whether a tensor's values identify it. Sizes, masks and zeros equal one another by chance."""
        known = self._sample(value)
        return known is not None and is_float(known[1]) and len(np.unique(known[2])) > 2

    def _sample(self, value: ir.Value) -> tuple[Shape, np.dtype[Any], Array] | None:
        if value not in self._samples:
            data = self._original[value]
            self._samples[value] = (data.shape, data.dtype, _sampled(data)) if _is_numeric(data) else None
        return self._samples[value]


def _is_numeric(data: Value) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind not in "OSUTc"


def _sampled(data: Array) -> Array:
    return sample_of(data, thresholds.GAP_SAMPLE_ELEMENTS)


@np.errstate(all="ignore")
def _gap(right: Array, got: Array) -> float:
    """Measures the finite elements only, so that a tensor is still recognised when a few overflow."""
    finite = np.isfinite(right) & np.isfinite(got)
    if not finite.any():
        return 0.0 if np.array_equal(right, got, equal_nan=True) else math.inf
    error, norm = l2((got - right)[finite]), l2(right[finite])
    return error / norm if norm else float(error > 0)
