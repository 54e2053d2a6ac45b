"""ONNX element types as NumPy types.

Workers import this in environments that hold only a runtime and NumPy, so it does not use onnx, and
imports ml_dtypes only when a narrow type turns up. Without that, such a type is a record of one field, which
has the type's name and holds its bits. That is enough to hand it to a runtime and back.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Narrow types are held unpacked, one element to a byte. Strings are object arrays of `str`.
Array = NDArray[Any]

# Indexed by TensorProto.DataType.
_NAMES = (
    *("undefined", "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
)
_CODES = {name: code for code, name in enumerate(_NAMES)}
_PACKED_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}


@cache
def from_onnx(code: int) -> np.dtype[Any]:
    if not 0 < code < len(_NAMES):
        raise ValueError(f"{code} is not a known ONNX element type")
    if code < _CODES["bfloat16"]:
        return np.dtype(_NAMES[code])
    try:
        import ml_dtypes
    except ModuleNotFoundError:
        return np.dtype([(_NAMES[code], np.uint16 if _NAMES[code] == "bfloat16" else np.uint8)])
    return np.dtype(getattr(ml_dtypes, _NAMES[code]))


def to_onnx(dtype: DTypeLike) -> int:
    return _code(np.dtype(dtype))


@cache  # NumPy takes 20 us to name a type
def _code(dtype: np.dtype[Any]) -> int:
    name = "object" if dtype.kind in "SUT" else _name(dtype)
    if name not in _CODES:
        raise ValueError(f"ONNX has no element type for {dtype}")
    return _CODES[name]


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether the type comes from ml_dtypes, or stands for one that does."""
    return dtype.isbuiltin == 2 or _is_stand_in(dtype)


def _is_stand_in(dtype: np.dtype[Any]) -> bool:
    return (
        dtype.names is not None
        and len(dtype.names) == 1
        and _CODES.get(dtype.names[0], 0) >= _CODES["bfloat16"]
    )


def _name(dtype: np.dtype[Any]) -> str:
    return dtype.names[0] if dtype.names and _is_stand_in(dtype) else dtype.name


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or (is_narrow(dtype) and "float" in dtype.name)


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" or (is_narrow(dtype) and "int" in dtype.name)


def packed_size(dtype: np.dtype[Any], count: int) -> int:
    """The bytes that ONNX stores for `count` elements."""
    return -(-count * _bits(dtype) // 8)


def pack(array: Array) -> NDArray[np.uint8]:
    """The bytes that ONNX stores for a numeric array, without a copy where the layout allows."""
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    raw = np.ascontiguousarray(array, native).reshape(-1).view(np.uint8)
    bits = _bits(array.dtype)
    if bits >= 8:
        return raw
    return np.packbits(np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little"), bitorder="little")


def unpack(raw: NDArray[np.uint8], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The inverse of `pack`: a view of `raw`, except for types narrower than a byte."""
    bits = _bits(dtype)
    if bits < 8:
        fields = np.unpackbits(raw, count=bits * int(np.prod(shape)), bitorder="little").reshape(-1, bits)
        raw = np.packbits(fields, axis=1, bitorder="little").reshape(-1)
    return raw.view(dtype).reshape(shape)


def unpack_rows(raw: NDArray[np.uint8], rows: int, bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` numbers of each row of bytes, lowest bits first, as MatMulNBits holds them."""
    fields = raw.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return fields.reshape(rows, -1)[:, :count]


@cache
def _bits(dtype: np.dtype[Any]) -> int:
    return _PACKED_BITS.get(_name(dtype), 8 * dtype.itemsize) if is_narrow(dtype) else 8 * dtype.itemsize


def is_float_tensor(value: object) -> bool:
    """Whether a value is an array of floats, and not a sequence, a map or an array of another type."""
    return isinstance(value, np.ndarray) and is_float(value.dtype)
