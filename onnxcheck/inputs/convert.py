"""Turns what the user gave into exactly what the model declares, or refuses it by name."""

import re
import warnings
from collections.abc import Mapping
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
    one = _tensor if declared.key_dtype is None else _map
    if not declared.sequence:
        return one(given, declared, origin)
    if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
        return [one(element, declared, origin) for element in given]
    raise InputError(f"{origin}: input {declared.name!r} is a sequence, so it takes a list of arrays")


def _map(given: object, declared: Input, origin: str) -> dict[Any, Any]:
    """Runtimes take a map's keys and values as Python's own numbers and strings."""
    subject = f"{origin}: input {declared.name!r}"
    if not isinstance(given, Mapping) or not given:
        raise InputError(f"{subject} is a map, so it takes a dict with at least one key")
    keys = [_key(key, declared, subject) for key in given]
    if len(set(keys)) < len(keys):
        raise InputError(f"{subject} has a key twice")
    values = [_tensor(value, declared, origin).item() for value in given.values()]
    return dict(zip(keys, values, strict=True))


def _key(key: object, declared: Input, subject: str) -> int | str:
    """Files hold an integer key as its digits."""
    if declared.has_text_keys:
        return _strings(np.array([key], object), f"{subject}: the key {key!r}").item()
    if not re.fullmatch(r"-?[0-9]{1,18}", str(key)):
        raise InputError(f"{subject} has the key {key!r}, but the model takes integers")
    return int(str(key))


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
