"""Draws the values of a generated input."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcheck.inputs.maps import generate_map
from onnxcheck.inputs.needs import Need
from onnxcheck.inputs.signature import Input, Shape, Value, show, type_name
from onnxcheck.numerics.dtypes import Array, is_integer

_SEQUENCE_LENGTH = 3
_WORDS = np.array(["the", "Quick", "brown fox", "jumps", "over", "42", "naïve", "dog"], object)


def generate(declared: Input, shape: Shape, need: Need | None, rng: np.random.Generator) -> Value:
    need = need or _default(declared.dtype)

    def tensor() -> Array:
        return np.asarray(_draw(declared.dtype, shape, need, rng)).astype(
            declared.dtype, order="C", copy=False
        )

    def one() -> Any:
        return tensor() if declared.key_dtype is None else generate_map(declared, tensor, rng)

    return [one() for _ in range(_SEQUENCE_LENGTH)] if declared.sequence else one()


def describe(declared: Input, shape: Shape, need: Need | None) -> str:
    need = need or _default(declared.dtype)
    why = need.why
    if need.exact is not None and len(need.exact) <= 8:
        why += f" ({', '.join(f'{value:g}' for value in need.exact)})"
    count = f"{_SEQUENCE_LENGTH} x " if declared.sequence else ""
    if declared.key_dtype is not None:
        return f"{declared.name} {count}map of {type_name(declared.dtype)}: most keys that the model reads, {why}"
    return f"{declared.name} {count}{type_name(declared.dtype)}{show(shape)}: {why}"


def _default(dtype: np.dtype[Any]) -> Need:
    if dtype.kind == "O":
        return Need("words")
    if dtype.kind == "b":
        return Need("true or false", 0, 1)
    if dtype.name == "float8_e8m0fnu":
        return Need("powers of two", 0.25, 4)
    if not is_integer(dtype):
        return Need("standard normal")
    # Bytes are pixels or quantised values. Wider integers may be ids for an op that no rule knows.
    low, high = _limits(dtype) if dtype.itemsize == 1 else (0, 9)
    return Need(f"from {low} to {high}", low, high)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    kind = ir.DataType.from_numpy(dtype) if is_integer(dtype) else ir.DataType.INT32
    return int(kind.min), min(int(kind.max), 2**62)


def _draw(dtype: np.dtype[Any], shape: Shape, need: Need, rng: np.random.Generator) -> Array:
    if need.categories:
        table = np.array(_draw(dtype, shape, _default(dtype), rng)).reshape(-1, len(need.categories))
        for column, keys in enumerate(need.categories):
            if keys:  # distinct as far as they go
                table[:, column] = np.resize(rng.permutation(np.array(keys, table.dtype)), len(table))
        return table.reshape(shape)
    if dtype.kind == "O":
        return _WORDS[rng.integers(len(_WORDS), size=shape)]
    if not math.prod(shape):
        return np.zeros(shape)
    if need.exact is not None:
        return np.resize(np.array(need.exact), shape)
    if need.is_a_mask:
        return _mask(shape, rng) == (need.pattern == "mask")
    if is_integer(dtype) or dtype.kind == "b" or need.pattern != "random":
        return _integers(dtype, shape, need, rng)
    if math.isfinite(need.low) and math.isfinite(need.high):
        return rng.uniform(need.low, need.high, shape)
    normal = rng.standard_normal(shape, np.float64 if dtype.itemsize >= 8 else np.float32)
    if math.isfinite(need.low):
        return need.low + np.abs(normal)
    if math.isfinite(need.high):
        return need.high - np.abs(normal)
    return normal + 1j * rng.standard_normal(shape) if dtype.kind == "c" else normal


def _mask(shape: Shape, rng: np.random.Generator) -> Array:
    """The first row is full, and the others lose up to half, so that no row is masked whole."""
    if not shape:
        return np.ones(())
    kept = rng.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (*shape[:-1], 1))
    kept.flat[0] = shape[-1]
    return np.arange(shape[-1]) < kept


def _integers(dtype: np.dtype[Any], shape: Shape, need: Need, rng: np.random.Generator) -> Array:
    least, most = _limits(dtype)
    span = max(shape, default=1) if need.pattern == "ascending" else 8
    low = need.low if math.isfinite(need.low) else min(need.high, span) - span
    high = need.high if math.isfinite(need.high) else low + span
    low = math.ceil(min(max(low, least), most))
    high = math.floor(min(max(high, low), most))
    if need.pattern in ("ascending", "distinct") and shape:
        ramp: Any = np.arange(shape[-1])
        if need.pattern == "distinct":  # neighbours differ along every axis
            ramp = sum(np.indices(shape, sparse=True)) + rng.integers(high - low + 1)
        return np.broadcast_to(low + ramp % (high - low + 1), shape).copy()
    values = rng.integers(low, high, shape, endpoint=True)
    if need.pattern == "lengths":
        values.flat[0] = high
    return values
