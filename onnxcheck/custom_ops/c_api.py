"""The part of ONNX Runtime's C API that a kernel needs, with tensors as NumPy arrays."""

import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import pairwise
from typing import Any

import numpy as np

from onnxcheck.numerics import dtypes
from onnxcheck.numerics.dtypes import Array

_VERSION = 17

# Name: (slot in the append-only OrtApi table of onnxruntime_c_api.h, argument count). Every argument is a
# pointer or a size_t, and so the size of a pointer.
_SLOTS = {
    "GetErrorMessage": (2, 1),
    "CreateCustomOpDomain": (26, 2),
    "CustomOpDomain_Add": (27, 2),
    "AddCustomOpDomain": (28, 2),
    "GetTensorMutableData": (51, 2),
    "GetStringTensorDataLength": (53, 2),
    "GetStringTensorContent": (54, 5),
    "CastTypeInfoToTensorInfo": (55, 2),
    "GetTensorElementType": (60, 2),
    "GetDimensionsCount": (61, 2),
    "GetDimensions": (62, 3),
    "GetTensorTypeAndShape": (65, 2),
    "AllocatorFree": (76, 2),
    "GetAllocatorWithDefaultOptions": (78, 1),
    "KernelInfoGetAttribute_float": (85, 3),
    "KernelInfoGetAttribute_int64": (86, 3),
    "KernelInfoGetAttribute_string": (87, 4),
    "KernelContext_GetInputCount": (88, 2),
    "KernelContext_GetInput": (90, 3),
    "KernelContext_GetOutput": (91, 5),
    "ReleaseStatus": (93, 1),
    "ReleaseValue": (96, 1),
    "ReleaseTypeInfo": (98, 1),
    "ReleaseTensorTypeAndShapeInfo": (99, 1),
    "KernelInfoGetAttributeArray_float": (162, 4),
    "KernelInfoGetAttributeArray_int64": (163, 4),
    "KernelInfo_GetInputCount": (230, 2),
    "KernelInfo_GetOutputCount": (231, 2),
    "KernelInfo_GetInputName": (232, 4),
    "KernelInfo_GetOutputName": (233, 4),
    "KernelInfo_GetOutputTypeInfo": (235, 3),
    "KernelInfoGetAttribute_tensor": (236, 4),
    "KernelInfo_GetNodeName": (244, 3),
    "GetResizedStringTensorElementBuffer": (252, 4),
    "KernelInfoGetAttributeArray_string": (417, 5),
}
_SINCE = {"KernelInfoGetAttributeArray_string": 25}  # the others are in _VERSION
_dtype = functools.cache(dtypes.from_onnx)
_view = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_ssize_t, c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ, _WRITE = 0x100, 0x200  # PyBUF_READ and PyBUF_WRITE


class ApiError(RuntimeError):
    pass


class Api:
    """One loaded ONNX Runtime. Handles are addresses."""

    def __init__(self, base: int) -> None:
        prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(c_void_p), ctypes.c_uint32)
        self._get_api = prototype(c_void_p.from_address(base).value or 0)
        self._function = functools.cache(self._load)

    def _load(self, name: str) -> Any:
        version = _SINCE.get(name, _VERSION)
        if not (table := self._get_api(version)):
            raise RuntimeError(f"{name} needs ONNX Runtime 1.{version} or later")
        slot, count = _SLOTS[name]
        # PYFUNCTYPE keeps the GIL, which costs more to release than these calls take.
        return ctypes.PYFUNCTYPE(c_void_p, *[c_void_p] * count)(table[slot])

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            message = ctypes.string_at(self._function("GetErrorMessage")(status))
            self._function("ReleaseStatus")(status)
            raise ApiError(message.decode(errors="replace"))

    def _get(self, name: str, *arguments: Any, result: Any = c_size_t) -> Any:
        """Calls a function whose last argument receives its result."""
        out = result()
        self._call(name, *arguments, byref(out))
        return out.value

    def _get_list(self, name: str, *arguments: Any, item: Any) -> Any:
        """Calls a function that first tells the size of its result, and then fills it in."""
        size = c_size_t(self._get(name, *arguments, None))
        out = (item * size.value)()
        self._call(name, *arguments, out, byref(size))
        return out[:]

    def _get_text(self, name: str, *arguments: Any) -> str:
        return self._get_list(name, *arguments, item=ctypes.c_char)[:-1].decode(errors="surrogateescape")

    def create_domain(self, name: str, ops: list[int]) -> int:
        domain = self._get("CreateCustomOpDomain", name.encode())
        for op in ops:
            self._call("CustomOpDomain_Add", domain, op)
        return domain

    def add_domain(self, options: int, domain: int) -> None:
        self._call("AddCustomOpDomain", options, domain)

    def node_name(self, info: int) -> str:
        return self._get_text("KernelInfo_GetNodeName", info)

    def input_names(self, info: int) -> list[str]:
        count = self._get("KernelInfo_GetInputCount", info)
        return [self._get_text("KernelInfo_GetInputName", info, index) for index in range(count)]

    def output_names(self, info: int) -> list[str]:
        count = self._get("KernelInfo_GetOutputCount", info)
        return [self._get_text("KernelInfo_GetOutputName", info, index) for index in range(count)]

    def output_type(self, info: int, index: int) -> np.dtype[Any]:
        declared = self._get("KernelInfo_GetOutputTypeInfo", info, index)
        tensor = self._get("CastTypeInfoToTensorInfo", declared)
        code = self._get("GetTensorElementType", tensor, result=c_int) if tensor else 0
        self._function("ReleaseTypeInfo")(declared)
        return _dtype(code)

    def attribute(self, info: int, name: str) -> Any:
        """None if the node lacks it. The API cannot tell an attribute's type, so each is tried in turn."""
        key = name.encode()
        readers: list[Callable[[], Any]] = [
            lambda: self._get("KernelInfoGetAttribute_int64", info, key, result=c_int64),
            lambda: self._get_text("KernelInfoGetAttribute_string", info, key),
            lambda: self._get("KernelInfoGetAttribute_float", info, key, result=c_float),
            lambda: self._get_list("KernelInfoGetAttributeArray_int64", info, key, item=c_int64) or None,
            lambda: self._get_list("KernelInfoGetAttributeArray_float", info, key, item=c_float) or None,
            lambda: self._tensor_attribute(info, key),
            lambda: self._strings_attribute(info, key),
        ]
        for read in readers:
            try:
                if (value := read()) is not None:
                    return value
            except ApiError as error:
                if str(error).startswith("No attribute with name"):
                    return None
        raise ValueError(f"the attribute `{name}` is not a number, a string or a list of them")

    def _tensor_attribute(self, info: int, key: bytes) -> Array:
        value = self._get(
            "KernelInfoGetAttribute_tensor", info, key, self._get("GetAllocatorWithDefaultOptions")
        )
        array = self._read(value).copy()
        self._function("ReleaseValue")(value)
        return array

    def _strings_attribute(self, info: int, key: bytes) -> list[str]:
        allocator, items = self._get("GetAllocatorWithDefaultOptions"), ctypes.POINTER(c_void_p)()
        count = self._get("KernelInfoGetAttributeArray_string", info, key, allocator, byref(items))
        texts = [ctypes.string_at(item).decode(errors="surrogateescape") for item in items[:count]]
        for memory in [*items[:count], items]:
            self._call("AllocatorFree", allocator, memory)
        return texts

    def inputs(self, context: int) -> list[Array | None]:
        """Read-only views, which are valid until the kernel returns."""
        count = self._get("KernelContext_GetInputCount", context)
        values = [self._get("KernelContext_GetInput", context, index) for index in range(count)]
        return [self._read(value) if value else None for value in values]

    def _read(self, value: int) -> Array:
        info = self._get("GetTensorTypeAndShape", value)
        dtype = _dtype(self._get("GetTensorElementType", info, result=c_int))
        dims = (c_int64 * self._get("GetDimensionsCount", info))()
        self._call("GetDimensions", info, dims, len(dims))
        self._function("ReleaseTensorTypeAndShapeInfo")(info)
        shape = tuple(dims[:])
        count = math.prod(shape)
        if not count:
            return np.empty(shape, dtype)
        if dtype.hasobject:
            return self._read_strings(value, count).reshape(shape)
        memory = _view(self._get("GetTensorMutableData", value), dtypes.packed_size(dtype, count), _READ)
        return dtypes.unpack(np.frombuffer(memory, np.uint8), dtype, shape)

    def _read_strings(self, value: int, count: int) -> Array:
        size = self._get("GetStringTensorDataLength", value)
        content, starts = ctypes.create_string_buffer(size), (c_size_t * count)()
        self._call("GetStringTensorContent", value, content, size, starts, count)
        raw = content.raw
        return np.array(
            [raw[a:b].decode(errors="surrogateescape") for a, b in pairwise([*starts, size])], object
        )

    def write_output(self, context: int, index: int, array: Array) -> None:
        """The array must have the output's declared type."""
        dims = (c_int64 * array.ndim)(*array.shape)
        value = self._get("KernelContext_GetOutput", context, index, dims, array.ndim)
        if array.dtype.hasobject:
            for position, text in enumerate(array.flat):
                raw = text if isinstance(text, bytes) else str.encode(text, errors="surrogateescape")
                ctypes.memmove(
                    self._get("GetResizedStringTensorElementBuffer", value, position, len(raw)), raw, len(raw)
                )
        elif array.size:
            packed = dtypes.pack(array)
            _view(self._get("GetTensorMutableData", value), packed.size, _WRITE)[:] = packed.data
