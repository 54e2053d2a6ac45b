"""The arrays in the messages of `wire`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxcheck.numerics import dtypes


def encode(item: dtypes.Array | np.generic, buffers: list[Any]) -> dict[str, Any]:
    """Returns an array's part of the header, and adds its bytes to `buffers`."""
    array = np.asarray(item)
    if array.dtype.kind in "OSUT":
        texts = [x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in array.flat]
        return {"strings": texts, "shape": array.shape}
    buffers.append(dtypes.pack(array))
    return {"tensor": dtypes.to_onnx(array.dtype), "shape": array.shape}


def read_tensor(code: int, shape: list[int], channel: Any) -> dtypes.Array:
    """Reads the elements of an array of this ONNX type. Raises EOFError when the other end is gone."""
    dtype = dtypes.from_onnx(code)
    raw = np.empty(dtypes.packed_size(dtype, math.prod(shape)), np.uint8)
    if channel.readinto(raw.data) < raw.size:
        raise EOFError
    return dtypes.unpack(raw, dtype, tuple(shape))


def strings(texts: list[str], shape: list[int]) -> dtypes.Array:
    return np.array(texts, object).reshape(shape)
