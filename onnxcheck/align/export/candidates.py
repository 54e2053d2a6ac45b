"""Finds the tensors of an ONNX file that may hold a given result, by a sample of their elements."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.align.flat_graph import results
from onnxcheck.align.trace import Trace
from onnxcheck.align.twins import is_only_requantized, lacks_its_scale
from onnxcheck.align.views import Layout, Shape, View, can_hold, grid_of, layouts
from onnxcheck.backends.base import Value
from onnxcheck.numerics.differences import sample_of, typical_size
from onnxcheck.numerics.dtypes import Array

_SAMPLE = 256


class Candidate(NamedTuple):
    """A tensor of the file, the form in which it would hold the result, and roughly how far off it then is."""

    value: ir.Value
    view: View
    gap: float = math.inf


class _Table(NamedTuple):
    """All the ways to hold a result of one shape and type, with a row of sampled elements for each."""

    candidates: list[Candidate]
    rows: Array
    places: Array  # of their nodes in the file


class Candidates:
    """The tensors of one trace of the file."""

    def __init__(self, converted: Trace) -> None:
        self._trace = converted
        self._by_size: dict[int, list[ir.Value]] = defaultdict(list)
        self._tables: dict[tuple[Shape, object], _Table] = {}
        for node in converted.graph.nodes:
            for value in () if node in converted.graph.loops else results(node):
                shape, is_output = converted.store.shape_of(value), value in converted.outputs.values()
                stays_inside = lacks_its_scale(value) or is_only_requantized(converted, value)
                if shape is not None and (is_output or not stays_inside):
                    self._by_size[math.prod(shape)].append(value)

    @np.errstate(all="ignore")
    def holding(self, data: Value, after: int = -1) -> list[Candidate]:
        """Returns the candidates for a result that come after a place in the file, in the order of its nodes."""
        if not isinstance(data, np.ndarray) or data.dtype.kind in "OSUTc" or not data.size:
            return []
        table = self._table(data)
        first = int(np.searchsorted(table.places, after, "right"))
        candidates, rows = table.candidates[first:], table.rows[first:]
        right = sample_of(data, _SAMPLE)
        sizes = np.nan_to_num(np.abs(right), posinf=0) + typical_size(data) + np.finfo(np.float64).tiny
        is_equal = (rows == right) | (np.isnan(rows) & np.isnan(right))
        # No element counts for more than its own size, so a tensor is still recognised when a few overflow.
        errors = np.where(is_equal, 0, np.fmin(np.abs(rows - right) / sizes, 1))
        gaps = np.sqrt(np.square(errors).mean(1)).tolist()
        return [Candidate(x.value, x.view, gap) for x, gap in zip(candidates, gaps, strict=True)]

    def data(self, candidate: Candidate) -> Value:
        """Returns what a candidate holds, in the result's type and layout."""
        return candidate.view.decode(self._trace[candidate.value])

    def _table(self, data: Array) -> _Table:
        key = data.shape, data.dtype
        if key not in self._tables:
            candidates, rows = [], []
            for value in self._by_size[data.size]:
                held, grid = self._trace[value], grid_of(value)
                if held.dtype.kind in "OSUTc" or not can_hold(held.dtype, data.dtype, grid):
                    continue
                for layout in _layouts(data.shape, held.shape):
                    view = View(data.dtype, held.dtype, grid, layout)
                    row = sample_of(
                        held.reshape(layout.split).transpose(layout.axes) if layout else held, _SAMPLE
                    )
                    candidates.append(Candidate(value, view))
                    rows.append(grid.values(row) if grid and view.holds_codes else row)
            order = self._trace.graph.order
            places = np.array([order[node] for x in candidates if (node := x.value.producer())])
            self._tables[key] = _Table(
                candidates, np.reshape(rows, (len(rows), min(data.size, _SAMPLE))), places
            )
        return self._tables[key]


def _layouts(original: Shape, converted: Shape) -> list[Layout | None]:
    """Returns the layouts of any conversion, and a Reshape that keeps the rank."""
    found = list(layouts(original, converted))
    if original != converted and len(original) == len(converted):
        found.append(Layout(converted, converted, tuple(range(len(converted))), original))
    return found
