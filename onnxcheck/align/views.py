"""Translates a tensor between the two models, which may hold it in other types, as codes, or in other layouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.graph.region import is_constant
from onnxcheck.numerics.dtypes import Array, is_float, is_integer
from onnxcheck.numerics.precision import format_of

Shape = tuple[int, ...]
_CHANNEL_BLOCKS = (8, 16)  # of ONNX Runtime's NCHWc layout, with AVX2 and AVX-512
_KEEPING_CODES = {
    *("DepthToSpace", "Flatten", "Gather", "Identity", "MaxPool", "NhwcMaxPool", "Pad", "Reshape", "Resize"),
    *("Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


class Grid(NamedTuple):
    """The values that a tensor with one scale and one zero point can take."""

    scale: float
    zero: int
    dtype: np.dtype[Any]

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest code."""
        info = ml_dtypes.iinfo(self.dtype)  # type: ignore[no-untyped-call]
        return int(info.min), int(info.max)

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        low, high = sorted(self.values(np.array(self.limits)).tolist())
        return low, high

    def codes(self, data: Array) -> Array:
        """Quantises values."""
        unclipped = np.rint(data.astype(np.float32) / np.float32(self.scale)) + self.zero
        return np.asarray(np.nan_to_num(unclipped).clip(*self.limits)).astype(self.dtype)

    def values(self, codes: Array) -> Array:
        """Dequantises codes."""
        return np.asarray((codes.astype(np.float32) - self.zero) * np.float32(self.scale))


def grid_after(node: ir.Node, position: int) -> Grid | None:
    """Returns the grid of a node's input, from the scale and zero point that every op lists after it."""
    scale, zero = (
        x.const_value.numpy() if x and x.const_value is not None and x.const_value.size == 1 else None
        for x in [*node.inputs, None, None][position + 1 : position + 3]
    )
    if scale is None or not is_float(scale.dtype) or not 0 < abs(scale.item()) < math.inf:
        return None
    if zero is None and len(node.inputs) == 2 and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
        zero = np.zeros(1, codes.dtype.numpy()) if codes and codes.dtype else None
    if zero is None or not is_integer(zero.dtype) or zero.dtype.itemsize > 2:
        return None
    return Grid(float(scale.item()), int(zero.item()), zero.dtype)


def grid_of(value: ir.Value) -> Grid | None:
    """Returns the grid that the readers of integer codes give them, or that a float was dequantised from."""
    if (node := value.producer()) and node.op_type == "DequantizeLinear":
        return grid_after(node, 0)
    if is_constant(value) or not value.dtype or not value.dtype.is_integer() or value.dtype.itemsize > 2:
        return None
    grids = [grid for reader, position in value.uses() if (grid := grid_after(reader, position))]
    for reader, position in value.uses():
        if not position and reader.op_type in _KEEPING_CODES and (grid := grid_of(reader.outputs[0])):
            grids.append(grid)
    return max(grids, key=grids.count, default=None)


class Layout(NamedTuple):
    """The original is `converted.reshape(split).transpose(axes).reshape(original)`."""

    converted: Shape
    split: Shape
    axes: Shape
    original: Shape


def layouts(original: Shape, converted: Shape) -> Iterator[Layout | None]:
    """Yields the layouts that turn one shape into the other. None, which comes first, leaves the tensor as it is."""
    if original == converted:
        yield None
    if math.prod(original) != math.prod(converted):
        return
    rank = len(converted)
    if rank != len(original):
        yield Layout(converted, converted, tuple(range(rank)), original)
    elif rank > 2:
        for axes in dict.fromkeys([(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)]):
            if tuple(converted[axis] for axis in axes) == original:
                yield Layout(converted, converted, axes, original)
    if rank == 4 and original == converted:
        batch, channels, *image = converted
        for block in (block for block in _CHANNEL_BLOCKS if channels % block == 0):
            yield Layout(converted, (batch, channels // block, *image, block), (0, 1, 4, 2, 3), original)


@dataclass(frozen=True)
class View:
    """The form in which the converted model holds a tensor. That of a sequence holds for each of its tensors."""

    original: np.dtype[Any] | None = None
    converted: np.dtype[Any] | None = None
    grid: Grid | None = None
    layout: Layout | None = None

    @property
    def is_plain(self) -> bool:
        """Whether both models hold the tensor alike."""
        return self.original == self.converted and not self.layout and not self.grid

    @property
    def holds_codes(self) -> bool:
        """Whether the converted tensor is the codes themselves, and not floats that lie on their grid."""
        return self.grid is not None and self.converted == self.grid.dtype != self.original

    @np.errstate(all="ignore")
    def decode(self, data: Value) -> Value:
        """Returns the converted model's tensor in the original's type and layout."""
        if self.is_plain:
            return data
        if isinstance(data, list):
            return list(map(self.decode, data))
        if layout := self.layout:
            data = data.reshape(layout.split).transpose(layout.axes).reshape(layout.original)
        return (self.grid.values(data) if self.grid and self.holds_codes else data).astype(self.original)

    @np.errstate(all="ignore")
    def encode(self, data: Value) -> Value:
        """Returns the original's tensor as the converted model holds it."""
        if self.is_plain:
            return data
        if isinstance(data, list):
            return list(map(self.encode, data))
        if layout := self.layout:
            moved = data.reshape([layout.split[axis] for axis in layout.axes])
            data = moved.transpose(np.argsort(layout.axes)).reshape(layout.converted)
        if self.grid and self.holds_codes:
            return self.grid.codes(data)
        if self.grid and is_float(data.dtype):
            data = np.asarray(data.clip(*self.grid.range))
        return data.astype(self.converted)

    def alters(self, data: Value) -> bool:
        """Tells whether `encode` does more to these values than to round them to a narrower float."""
        if self.is_plain or not isinstance(data, np.ndarray) or not data.size:
            return False
        if not is_float(data.dtype):  # a narrower integer wraps around
            return is_integer(data.dtype) and not np.array_equal(self.decode(self.encode(data)), data)
        if self.grid:
            return self.holds_codes or data.min() < self.grid.range[0] or data.max() > self.grid.range[1]
        return bool(float(np.abs(data).max()) > format_of(self.converted).largest)


def may_be_float(value: ir.Value) -> bool:
    """Tells whether a tensor has floats, or a type that is not known."""
    return value.dtype is None or value.dtype.is_floating_point()


def can_hold(converted: np.dtype[Any], original: np.dtype[Any], grid: Grid | None = None) -> bool:
    """Tells whether a tensor of the type `converted` can stand for one of the type `original`."""
    if is_float(original):
        return is_float(converted) or grid is not None
    return converted == original or all(is_integer(x) or x == np.bool_ for x in (converted, original))
