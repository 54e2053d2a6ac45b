"""Lays a map, or a sequence of maps with the same keys, out as one tensor, so that it is judged as one.

A map is a dict of Python numbers or strings, as runtimes give and take it.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from onnxcheck.numerics.dtypes import Array

Cells = TypeVar("Cells")


@dataclass(frozen=True)
class Table(Generic[Cells]):
    """The last axis of `cells` goes by the sorted keys. A sequence has an axis before that, with a row for each map."""

    keys: tuple[Any, ...]
    cells: Cells


def table_of(value: object) -> Table[Array] | None:
    """Returns None for any other value. Floats are float32, the only kind that an op puts in a map."""
    rows: list[Any] = value if isinstance(value, list) else [value]
    if not rows or not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        return None
    keys = tuple(sorted(rows[0]))
    cells = np.array([[row[key] for key in keys] for row in rows])
    cells = cells.astype({"f": np.float32, "U": object}.get(cells.dtype.kind, cells.dtype))
    return Table(keys, cells if isinstance(value, list) else cells[0])


def maps_of(keys: tuple[Any, ...], cells: Array) -> dict[Any, Any] | list[dict[Any, Any]]:
    """The inverse of `table_of`."""
    maps = [dict(zip(keys, row, strict=True)) for row in np.atleast_2d(cells).tolist()]
    return maps if cells.ndim == 2 else maps[0]


def as_tensor(value: Any) -> Any:
    """Returns the cells of a value that is a table, and any other value as it is."""
    table = table_of(value)
    return value if table is None else table.cells
