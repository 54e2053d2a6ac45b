"""Runs an ONNX Runtime session on NumPy values, including the types that `run` cannot carry."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxcheck.backends.base import Unsupported, Value
from onnxcheck.numerics import dtypes

_NARROW = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")


def run(session: ort.InferenceSession, feeds: Mapping[str, Value]) -> list[Value]:
    if not any(_NARROW.fullmatch(output.type) for output in session.get_outputs()):
        return session.run(None, {name: _to_ort(x) if _is_narrow(x) else x for name, x in feeds.items()})
    if not all(isinstance(x, np.ndarray) and x.dtype != object for x in feeds.values()):
        raise Unsupported("ONNX Runtime's Python API cannot feed strings or sequences and fetch narrow types")
    results = session.run_with_ort_values(None, {name: _to_ort(x) for name, x in feeds.items()})
    return [_from_ort(result) for result in results]


def without_marker_bit(value: Value) -> Value:
    """Clears the lowest bit of float32 results where that is all that keeps them from being float16.

    QNN sets it as it widens each result, so that even a copy of 1 comes back as 1.0000001.
    """
    if not isinstance(value, np.ndarray) or value.dtype != np.float32:
        return value
    even = (value.view(np.uint32) & ~np.uint32(1)).view(np.float32)
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(value) & (even != 0) & (even.astype(np.float16) == even), even, value)


def _is_narrow(value: Value) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_narrow(value.dtype)


def _to_ort(array: dtypes.Array) -> Any:
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, dtypes.to_onnx(array.dtype))
    if array.size:
        raw = dtypes.pack(array)
        ctypes.memmove(value.data_ptr(), raw.ctypes.data, raw.nbytes)
    return value


def _from_ort(value: Any) -> dtypes.Array:
    if not _NARROW.fullmatch(value.data_type()):
        return np.array(value.numpy())
    dtype, shape = dtypes.from_onnx(value.element_type()), tuple(value.shape())
    size = dtypes.packed_size(dtype, int(np.prod(shape)))
    raw = ctypes.string_at(value.data_ptr(), size) if size else b""
    return dtypes.unpack(np.frombuffer(raw, np.uint8), dtype, shape)
