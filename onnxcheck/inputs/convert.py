"""Turns what the user gave into exactly what the model declares, or refuses it by name."""

import warnings
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxcheck.errors import InputError
from onnxcheck.inputs.signature import Input, Value, type_name
from onnxcheck.numerics.dtypes import Array, is_float, is_integer, is_narrow


def convert(given: object, declared: Input, origin: str) -> Value:
    if given is None:
        if not declared.optional:
            raise InputError(f"{origin}: input {declared.name!r} is None, but it is not optional")
        return None
    if not declared.sequence:
        return _tensor(given, declared, origin)
    if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
        return [_tensor(element, declared, origin) for element in given]
    raise InputError(f"{origin}: input {declared.name!r} is a sequence, so it takes a list of arrays")


def _tensor(given: object, declared: Input, origin: str) -> Array:
    subject = f"{origin}: input {declared.name!r}"
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{subject} is not an array: {error}") from error
    declared.require_fit(array.shape, origin)
    if declared.dtype.kind == "O":
        return _strings(array, subject)
    return np.require(_numbers(array, declared.dtype, subject), requirements=["C", "A"])


def _strings(array: Array, subject: str) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise InputError(f"{subject} has type {array.dtype}, but the model takes strings")
    try:
        texts = [(item if isinstance(item, bytes) else item.encode()).decode() for item in items]
    except UnicodeError as error:
        raise InputError(f"{subject} holds a string that is not UTF-8") from error
    return np.array(texts, object).reshape(array.shape)


def _numbers(array: Array, dtype: np.dtype[Any], subject: str) -> Array:
    # np.save keeps only the width of an ml_dtypes type. Just one of them has two bytes.
    if array.dtype == "V2":
        array = array.view(ml_dtypes.bfloat16)
    elif array.dtype == "V1" and is_narrow(dtype) and dtype.itemsize == 1:
        array = array.view(dtype)
    if array.dtype == dtype:
        return array
    mismatch = f"{subject} has type {type_name(array.dtype)}, but the model takes {dtype}"
    if array.dtype.kind not in "biufc" and not is_narrow(array.dtype):
        raise InputError(mismatch)
    wide = _widened(array)
    with warnings.catch_warnings(action="ignore"):  # whatever a cast loses is found below
        converted = wide.astype(dtype)
        result = _widened(converted)
        if (array.dtype.name == "float64" and is_float(dtype)) or array.dtype.kind == dtype.kind == "c":
            changed = _overflowed(wide, result, dtype)
        else:
            # Comparing in both types catches both a wrapped sign and a rounded 64-bit integer.
            changed = (result != wide) | (result.astype(wide.dtype) != wide)
            changed &= ~(np.isnan(wide) & np.isnan(result))
    if changed.any():
        raise InputError(f"{mismatch}, which cannot hold its value {wide[changed][0]}")
    return converted


def _overflowed(wide: Array, rounded: Array, dtype: np.dtype[Any]) -> Array:
    changed = (np.isfinite(wide) != np.isfinite(rounded)) | (np.isnan(wide) != np.isnan(rounded))
    if dtype.name == "float4_e2m1fn":  # it has no infinity and no NaN, so it saturates
        changed |= np.abs(wide) > ir.DataType.FLOAT4E2M1.max
    return changed


def _widened(array: Array) -> Array:
    """NumPy cannot cast or compare every pair of narrow types."""
    if not is_narrow(array.dtype):
        return array
    return array.astype(np.int8 if is_integer(array.dtype) else np.float32)
