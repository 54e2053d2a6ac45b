"""Converts between torch's tensors and NumPy's arrays, and finds the tensors in what a module takes or returns."""

from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import ml_dtypes
import numpy as np
import torch

from onnxcheck.numerics.dtypes import Array

# NumPy has no such types of its own, so their bits cross as integers.
_NARROW = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name))
    for name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
}
_BITS = {1: torch.uint8, 2: torch.int16}
_DEEPEST = 6  # levels of containers and objects in which tensors are looked for


def is_plain(tensor: torch.Tensor) -> bool:
    """Tells whether a tensor is an array of numbers, and not sparse, nested, quantised or without data."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def to_array(tensor: torch.Tensor, *, copy: bool = False) -> Any:
    """Returns a tensor's data, which shares its memory where it can. One that is not plain stays a tensor."""
    if not is_plain(tensor):
        return tensor.detach().clone() if copy else tensor
    tensor = tensor.detach().to("cpu", copy=copy, memory_format=torch.contiguous_format).contiguous()
    tensor = tensor.resolve_conj().resolve_neg()
    narrow = _NARROW.get(tensor.dtype)
    # Unlike `numpy()`, this leaves a tensor of the user's resizable.
    array = np.from_dlpack(tensor.view(_BITS[narrow.itemsize]) if narrow else tensor)
    return array.view(narrow) if narrow else array


def to_tensor(data: Any) -> torch.Tensor:
    """Returns a tensor on the CPU that may share the array's memory, and so must not be written to."""
    if isinstance(data, torch.Tensor):
        return data
    array: Array = np.require(data, requirements=["C", "W"])
    narrow = next((dtype for dtype, held in _NARROW.items() if held == array.dtype), None)
    return (
        torch.from_numpy(array.view(f"i{array.itemsize}")).view(narrow) if narrow else torch.from_numpy(array)
    )


def tensors_in(item: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    """Yields the tensors in sequences, dicts, dataclasses and other objects, each with the keys that lead to it."""
    if isinstance(item, torch.Tensor):
        yield path, item
    elif len(path) < _DEEPEST:
        for key, part in _parts(item):
            yield from tensors_in(part, (*path, str(key)))


def _parts(item: Any) -> list[tuple[object, object]]:
    if isinstance(item, Mapping):
        return list(item.items())
    if isinstance(item, list | tuple):
        return list(zip(getattr(item, "_fields", range(len(item))), item, strict=True))
    if isinstance(item, torch.nn.Module | type | FunctionType | ModuleType):
        return []
    slots = [(name, getattr(item, name, None)) for name in getattr(item, "__slots__", ())]
    return [*slots, *getattr(item, "__dict__", {}).items()]
