"""A model's outputs as an .npz file."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxcheck.files import staged
from onnxcheck.numerics.maps import table_of


def save_outputs(path: Path, samples: Sequence[Mapping[str, Any]]) -> None:
    """As np.savez does, which cannot take an output named `file`."""
    with staged(path) as stage, zipfile.ZipFile(stage, "w") as archive:
        for number, outputs in enumerate(samples):
            for name, array in _flattened(f"{number}/" if len(samples) > 1 else "", outputs):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _flattened(prefix: str, values: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, list) and (table := table_of(value)):
            yield from _flattened(f"{prefix}{key}/", dict(zip(table.keys, table.cells.T, strict=True)))
        elif isinstance(value, list | dict):
            yield from _flattened(
                f"{prefix}{key}/", dict(enumerate(value)) if isinstance(value, list) else value
            )
        elif value is not None:
            array = np.asarray(value)
            yield f"{prefix}{key}", array.astype(str) if array.dtype == object else array
