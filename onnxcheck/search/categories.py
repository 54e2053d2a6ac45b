"""Proposes trials with every category that a model's encoders know, and with one that they do not."""

from collections.abc import Iterator

from onnxcheck import thresholds
from onnxcheck.inputs.categories import Keys
from onnxcheck.numerics.dtypes import Array
from onnxcheck.search.sizes import Resizer
from onnxcheck.search.trial import Trial

_UNKNOWN = "an unknown category"


def category_trials(resizer: Resizer, start: Trial) -> Iterator[Trial]:
    """Yields one trial with a row for each category, or where the rows are fixed, as many as that takes."""
    needs = resizer.space.needs(start.feeds).items()
    categories = {name: need.categories for name, need in needs if need and need.categories}
    categories = {name: columns for name, columns in categories.items() if start.feeds[name].size}
    if not categories:
        return
    most = max(len(keys) for columns in categories.values() for keys in columns)
    batch = resizer.with_rows(start, categories, most)
    rows = min(batch.feeds[name].size // len(columns) for name, columns in categories.items())
    for first in range(0, most, rows)[: thresholds.TREE_TRIALS_OF_FIXED_SIZE]:
        inputs = {name: _filled(batch.feeds[name], columns, first) for name, columns in categories.items()}
        yield batch.changed(inputs, "each known category", is_decisive=not first)
    for name, columns in categories.items():
        unknown = [(_unknown(keys),) if keys else () for keys in columns]
        yield start.changed({name: _filled(start.feeds[name], tuple(unknown), 0)}, f"{_UNKNOWN} in {name}")


def _filled(data: Array, columns: tuple[Keys, ...], first: int) -> Array:
    table = data.reshape(-1, len(columns)).copy()
    for column, keys in enumerate(columns):
        for row in range(len(table)) if keys else ():
            table[row, column] = keys[(first + row) % len(keys)]
    return table.reshape(data.shape)


def _unknown(keys: Keys) -> str | float:
    if isinstance(keys[0], str):
        return _UNKNOWN
    return next(number for number in range(len(keys) + 1) if number not in keys)
