"""Knows which value of a trace each live tensor holds, although tensors share memory and are written in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch.utils.weak import WeakIdKeyDictionary

from onnxcheck.numerics.dtypes import Array
from onnxcheck.pytorch.callers import Caller
from onnxcheck.pytorch.tensors import is_plain


class Window(NamedTuple):
    """The elements of a block of memory that a tensor shows."""

    dtype: torch.dtype
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    is_conjugate: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Window":
        if not is_plain(tensor):
            return cls(tensor.dtype)
        return cls(
            tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.is_conj()
        )

    def places(self) -> Array:
        """Returns the place in the block of each element."""
        steps = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return np.asarray(self.offset + sum(index * stride for index, stride in steps))


class Write(NamedTuple):
    window: Window
    value: ir.Value
    caller: Caller


class Held(NamedTuple):
    """What a tensor held when it was last looked at, and what has been written to its memory since."""

    value: ir.Value
    writes: list[Write]


@dataclass
class _Block:
    values: dict[Window, tuple[ir.Value, int]] = field(default_factory=dict)  # with the writes before it
    writes: list[Write] = field(default_factory=list)


class Memory:
    """The blocks of memory that a run has touched. It keeps none of them alive."""

    def __init__(self) -> None:
        self._blocks: Any = WeakIdKeyDictionary()

    def held_by(self, tensor: torch.Tensor) -> Held | None:
        """Returns what is known of a tensor, or None if no op that was seen has made it."""
        block = self._block(tensor)
        known = block.values.get(Window.of(tensor))
        return known and Held(known[0], block.writes[known[1] :])

    def assign(self, tensor: torch.Tensor, value: ir.Value) -> None:
        """Records that a tensor now holds a value."""
        block = self._block(tensor)
        block.values[Window.of(tensor)] = value, len(block.writes)

    def write(self, tensor: torch.Tensor, value: ir.Value, caller: Caller) -> None:
        """Records that a value was written to a tensor, and so to all others that share its elements."""
        self._block(tensor).writes.append(Write(Window.of(tensor), value, caller))
        self.assign(tensor, value)

    def _block(self, tensor: torch.Tensor) -> _Block:
        return self._blocks.setdefault(block_of(tensor), _Block())


def block_of(tensor: torch.Tensor) -> object:
    """Returns an object that is the same for all tensors that share memory."""
    return tensor.untyped_storage() if is_plain(tensor) else tensor


def overwriting(window: Window, writes: Sequence[Window]) -> Callable[..., Array]:
    """Returns the function that gives a tensor after these writes, from what it was and what they wrote."""

    def overwritten(before: Array, *written: Array) -> Array:
        places = [each.places() for each in (window, *writes)]
        block = np.zeros(1 + max(int(x.max(initial=0)) for x in places), before.dtype)
        for where, data in zip(places, (before, *written), strict=True):
            block[where] = data
        return np.asarray(block[places[0]])

    return overwritten
