"""Reads the constants of a site as the numbers that they stand for, whether stored as floats or as codes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.views import grid_of
from onnxcheck.graph.region import Region, attribute_values
from onnxcheck.numerics.dtypes import Array, is_float, unpack_rows
from onnxcheck.numerics.precision import format_of
from onnxcheck.oracle.codebooks import BNB4_LEVELS, bnb4_levels


class _Places(NamedTuple):
    """Where among its inputs an op has codes, their scale and their zero point."""

    codes: int
    scale: int | None  # None: a later Mul applies it
    zero: int


_OPERANDS = (_Places(0, 1, 2), _Places(3, 4, 5))
_CODED_INPUTS = {
    "DequantizeLinear": _OPERANDS[:1],
    "DynamicQuantizeMatMul": (_Places(1, 2, 3),),
    "MatMulIntegerToFloat": (_Places(0, 2, 4), _Places(1, 3, 5)),
    "QAttention": (_Places(0, 3, 6), _Places(1, 4, 7)),
    "QEmbedLayerNormalization": tuple(_Places(at, at + 6, at + 11) for at in range(2, 7)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (_Places(0, None, 2), _Places(1, None, 3))),
    **dict.fromkeys(("QGemm", "QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), _OPERANDS),
}
_BIAS_INPUTS = {"QGemm": 6, "QLinearConv": 8}
_MOST_INPUTS = 18  # of the ops that are read here


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant of floats."""

    value: ir.Value
    stored: Array

    @property
    def real(self) -> Array:
        """The numbers that it stands for, in float64."""
        return self.stored.astype(np.float64)

    def holding(self, real: Array) -> Array:
        """Returns what the constant would be if it could hold these numbers exactly."""
        return real

    def __str__(self) -> str:
        op_types = "".join(f"{reader.op_type}'s " for reader, _ in list(self.value.uses())[:1])
        return f"{op_types}weight {own_name(self.value)!r}" if self.stored.size > 1 else f"{op_types}constant"


@dataclass(frozen=True, eq=False)
class Coded(Constant):
    """A quantised constant. Its scale and zero point broadcast against its codes."""

    scale: Array
    zero: Array
    axis: int | None = None  # along which the scale changes: from one element to the next, or by blocks
    block: int = 0

    @cached_property
    def step(self) -> Array:
        """The scale of each element, in float64."""
        return self._spread(self.scale)

    @cached_property
    def centred(self) -> Array:
        """The codes less their zero points."""
        return np.asarray(self.stored.astype(np.float64) - self._spread(self.zero))

    @property
    def real(self) -> Array:
        """The numbers that it stands for, in float64."""
        return np.asarray(self.centred * self.step)

    @property
    def width(self) -> Array | float:
        """The distance between neighbouring codes: 1, unless they are floats of 8 bits or fewer."""
        if not is_float(self.stored.dtype):
            return 1.0
        held = format_of(self.stored.dtype)
        return np.asarray(2 * held.unit * np.maximum(np.abs(self.centred), held.smallest_normal))

    @np.errstate(all="ignore")
    def holding(self, real: Array) -> Array:
        """Returns the fractional codes of these numbers."""
        return np.asarray(np.where(self.step == 0, 0, real / self.step) + self._spread(self.zero))

    def by_scale(self, array: Array) -> Array:
        """Arranges one number for each code as [channels, blocks, the elements that share a scale].

        A last block that is not full is padded with zeros.
        """
        if self.axis is None:
            return array.reshape(1, 1, -1)
        if not self.block:
            return np.moveaxis(array, self.axis, 0).reshape(array.shape[self.axis], 1, -1)
        rows = np.moveaxis(array, self.axis, -1).reshape(-1, array.shape[self.axis])
        return np.pad(rows, [(0, 0), (0, -rows.shape[1] % self.block)]).reshape(len(rows), -1, self.block)

    def _spread(self, parameter: Array) -> Array:
        wide, shape = parameter.astype(np.float64), self.stored.shape
        if self.axis is None or wide.size == 1:
            return np.broadcast_to(wide.reshape(()), shape)
        if self.block:
            return wide.take(np.arange(shape[self.axis]) // self.block, self.axis)
        return np.broadcast_to(np.expand_dims(wide.ravel(), _other_axes(self.axis, len(shape))), shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Levels(Coded):
    """Codes that name levels of a table. The levels stand in for them."""

    table: Array

    @cached_property
    def width(self) -> Array:
        levels = np.unique(self.table)
        gaps = np.diff(levels, prepend=levels[0], append=levels[-1])
        return np.maximum(gaps[:-1], gaps[1:])[np.searchsorted(levels, self.stored)]


class _Transposed(Coded):
    """Codes that their node holds with the last two axes swapped."""

    def holding(self, real: Array) -> Array:
        return super().holding(real).mT


class Constants(NamedTuple):
    """The constants of a region that stand for real numbers, and so not its scales, shapes and indices."""

    found: list[Constant]
    complete: bool  # false if some codes have a scale that is not known


def constants_of(region: Region) -> Constants:
    """Returns a region's constants. Its nodes must have run, which shows that their shapes fit."""
    coded: dict[ir.Value, Constant] = {}
    parameters: set[ir.Value | None] = set()
    for node in region.nodes:
        coded |= {each.value: each for each in _coded_inputs(node)}
        parameters.update(_parameters(node))
    read = parameters.union(map(_unshaped, coded))
    others = [value for value in region.constants if value not in read]
    floats = [Constant(value, _array(value)) for value in others if is_float(_array(value).dtype)]
    unknown = [x for x in others if _array(x).dtype.itemsize == 1 and _array(x).dtype != np.bool_]
    return Constants([x for x in (*coded.values(), *floats) if x.stored.size], complete=not unknown)


def _coded_inputs(node: ir.Node) -> Iterator[Coded]:
    inputs = _inputs(node)
    if node.op_type in _BLOCKED:
        layout = _BLOCKED[node.op_type]
        for weight in layout.weights:
            codes, scale, zero = (None if at is None else inputs[at] for at in weight)
            if (
                codes
                and _is_stored(_unshaped(codes))
                and _is_stored(scale)
                and (not zero or _is_stored(zero))
            ):
                yield from layout.read(node, codes, _array(scale), _array(zero) if zero else None)
    elif node.op_type == "Gather" and _is_stored(inputs[0]) and (grid := grid_of(node.outputs[0])):
        assert inputs[0]
        yield Coded(inputs[0], _array(inputs[0]), np.array(grid.scale, np.float32), np.array(grid.zero))
    for places in _CODED_INPUTS.get(node.op_type, ()):
        codes, zero = inputs[places.codes], inputs[places.zero]
        scale = _later_scale(node, places.codes) if places.scale is None else inputs[places.scale]
        if codes and _is_stored(codes) and _is_stored(scale) and (zero is None or _is_stored(zero)):
            axis = _axis(node, _array(codes).ndim) if max(_array(scale).size, _array(zero).size) > 1 else None
            block = node.attributes.get_int("block_size", 0) if axis is not None else 0
            yield Coded(codes, _array(codes), _array(scale), _array(zero), axis, block)
    if node.op_type in _BIAS_INPUTS:
        bias, scales = inputs[_BIAS_INPUTS[node.op_type]], (inputs[1], inputs[4])
        if bias and all(map(_is_stored, (bias, *scales))):
            scale = _array(scales[0]) * _array(scales[1]) * node.attributes.get_float("alpha", 1.0)
            yield Coded(bias, _array(bias), scale, _array(None), -1 if scale.size > 1 else None)


def _packed_weight(node: ir.Node, packed: ir.Value, scale: Array, zero: Array | None) -> Iterator[Coded]:
    """Yields the weight of a MatMulNBits, with a row for each column of the result."""
    attributes = attribute_values(node)
    rows, bits = attributes["N"], attributes.get("bits", 4)
    if _inputs(node)[4] or attributes.get("weight_prepacked") or not _codes(packed).size:
        return
    scale = scale.reshape(rows, -1)
    codes = unpack_rows(_codes(packed), rows, bits, attributes["K"])
    yield Coded(packed, codes, scale, _zero_points(zero, scale, bits), 1, attributes["block_size"])


def _packed_table(node: ir.Node, data: ir.Value, scale: Array, zero: Array | None) -> Iterator[Coded]:
    """Yields the table of a GatherBlockQuantized."""
    attributes, codes = attribute_values(node), _codes(data)
    axis, bits = attributes.get("quantize_axis", 1) % codes.ndim, attributes.get("bits", 4)
    if codes.dtype == np.uint8 and zero is None:  # centred here, since ideal codes do not show their type
        codes = (_unpacked(codes, bits) - np.uint8(2 ** (bits - 1))).view(np.int8)
    elif codes.dtype == np.uint8:
        codes, zero = _unpacked(codes, bits), _zero_points(zero, scale, bits)
    block = attributes.get("block_size", 128) or codes.shape[axis]
    scale = np.broadcast_to(scale, (*codes.shape[:axis], scale.shape[axis], *codes.shape[axis + 1 :]))
    yield Coded(data, codes, scale, _array(None) if zero is None else zero, axis, block)


def _bnb4_weight(node: ir.Node, packed: ir.Value, scale: Array, zero: Array | None) -> Iterator[Coded]:
    """Yields the weight of a MatMulBnb4, unless its blocks run on from one row to the next."""
    attributes = attribute_values(node)
    rows, count, block, kind = (attributes[name] for name in ("N", "K", "block_size", "quant_type"))
    if count % block == 0:
        levels = bnb4_levels(_codes(packed), kind, rows * count).reshape(rows, count)
        yield _Levels(
            packed, levels, scale.reshape(rows, -1), _array(None), 1, block, table=BNB4_LEVELS[kind]
        )


def _expert_weights(node: ir.Node, packed: ir.Value, scale: Array, zero: Array | None) -> Iterator[Coded]:
    """Yields one layer of all the experts of a QMoE."""
    attributes, layer = attribute_values(node), (node.inputs.index(packed) + 1) // 3
    bits = attributes.get(f"fc{layer}_expert_weight_bits") or attributes.get("expert_weight_bits", 4)
    if (
        attributes.get("quant_type", "int") == "int"
        and attributes.get("weights_prepacked") != 1
        and 8 % bits == 0
    ):
        codes = _unpacked(_codes(packed), bits)
        scale, zero = np.atleast_3d(scale), np.atleast_3d(_zero_points(zero, scale, bits))
        yield Coded(packed, codes, scale, zero, 2, codes.shape[2] // scale.shape[2])


def _recurrent_weight(node: ir.Node, value: ir.Value, scale: Array, zero: Array | None) -> Iterator[Coded]:
    """Yields a weight of a DynamicQuantizeLSTM, arranged as an LSTM has it."""
    codes = _codes(value).mT
    by_row = (*codes.shape[:2], 1)
    points = np.zeros(scale.shape) if zero is None else zero
    scale, zero = (np.broadcast_to(x.reshape(len(codes), -1, 1), by_row) for x in (scale, points))
    yield _Transposed(value, codes, scale, zero, 2, codes.shape[2])


class _Blocked(NamedTuple):
    """An op that stores weights in a way of its own."""

    read: Callable[[ir.Node, ir.Value, Array, Array | None], Iterator[Coded]]
    weights: tuple[tuple[int, int, int | None], ...]  # the places of codes, scale and zero point


_BLOCKED = {
    "DynamicQuantizeLSTM": _Blocked(_recurrent_weight, ((1, 8, 9), (2, 10, 11))),
    "GatherBlockQuantized": _Blocked(_packed_table, ((0, 2, 3),)),
    "MatMulBnb4": _Blocked(_bnb4_weight, ((1, 2, None),)),
    "MatMulNBits": _Blocked(_packed_weight, ((1, 2, 3),)),
    "QMoE": _Blocked(_expert_weights, ((2, 3, 11), (5, 6, 12), (8, 9, 13))),
}


def _zero_points(zero: Array | None, scale: Array, bits: int) -> Array:
    """Returns a zero point for each scale of packed codes, or one for all."""
    if zero is None:
        return np.array(2 ** (bits - 1))
    if is_float(zero.dtype):
        return zero.reshape(scale.shape)
    return unpack_rows(zero, math.prod(scale.shape[:-1]), bits, scale.shape[-1]).reshape(scale.shape)


def _unpacked(packed: Array, bits: int) -> Array:
    """Returns the codes that bytes hold along their last axis."""
    *rows, count = packed.shape
    return unpack_rows(packed, math.prod(rows), bits, count * 8 // bits).reshape(*rows, -1)


def _unshaped(value: ir.Value) -> ir.Value:
    """Returns what a Reshape of constants reads. An embedding that is tied to a product gets its codes so."""
    node = value.producer()
    is_reshaped = node and node.op_type == "Reshape" and all(map(_is_stored, node.inputs))
    return (node.inputs[0] or value) if node and is_reshaped else value


def _codes(value: ir.Value) -> Array:
    stored, node = _array(_unshaped(value)), value.producer()
    if node is None or _is_stored(value):
        return stored
    return stored.reshape([size or stored.shape[axis] for axis, size in enumerate(_array(node.inputs[1]))])


def _later_scale(node: ir.Node, operand: int) -> ir.Value | None:
    """Returns an operand's scale in dynamic quantisation: Cast(node) * (first scale * second scale)."""
    for cast in _readers(node, "Cast"):
        for product in _readers(cast, "Mul"):
            for scales in (value.producer() for value in product.inputs if value):
                if scales and scales.op_type == "Mul":
                    stored = [value for value in scales.inputs if _is_stored(value)]
                    return stored[-operand] if stored else None
    return None


def _parameters(node: ir.Node) -> list[ir.Value | None]:
    """Returns the scales and zero points that a node reads. All other inputs of a QLinear op are codes."""
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return list(node.inputs[1:])
    if node.op_type in _BLOCKED:
        return [_inputs(node)[at] for places in _BLOCKED[node.op_type].weights for at in places[1:] if at]
    if node.op_type.startswith("QLinear") or node.op_type == "QGemm":
        return [x for x in node.inputs if _is_stored(x) and (_array(x).ndim < 2 or is_float(_array(x).dtype))]
    inputs = _inputs(node)
    return [
        value
        for places in _CODED_INPUTS.get(node.op_type, ())
        for value in (
            _later_scale(node, places.codes) if places.scale is None else inputs[places.scale],
            inputs[places.zero],
        )
    ]


def _axis(node: ir.Node, rank: int) -> int:
    if node.op_type == "DequantizeLinear":
        return node.attributes.get_int("axis", 1) if rank > 1 else 0
    return 0 if "Conv" in node.op_type or attribute_values(node).get("transB") else -1


def _other_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(each for each in range(rank) if each != axis % rank)


def _inputs(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *[None] * _MOST_INPUTS]


def _readers(node: ir.Node, op_type: str) -> list[ir.Node]:
    return [reader for reader in node.outputs[0].consumers() if reader.op_type == op_type]


def _is_stored(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None


def _array(value: ir.Value | None) -> Array:
    """Returns a constant's data. An input that is left out is a zero point of 0."""
    return np.zeros((), np.uint8) if value is None or value.const_value is None else value.const_value.numpy()


def rounding_in(dtype: np.dtype[Any], right: Array) -> Array:
    """Returns how far a converter can take each number as it rounds to a float type."""
    held = format_of(dtype)
    # Converters keep a small number from becoming zero, by raising it to one or two of the smallest steps.
    return np.asarray(thresholds.CONSTANT_MAX_UNITS * held.unit * (np.abs(right) + 2 * held.smallest_normal))
