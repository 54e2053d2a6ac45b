"""What a model asks for, and the limits on what it is given."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.map_type import MapType

Value = Array | list[Any] | dict[Any, Any] | None
Shape = tuple[int, ...]

# The most that a TensorProto holds, and so the most that a reproducer can store.
MAX_INPUT_BYTES = 2 << 30
MAX_SAMPLE_BYTES = 4 * MAX_INPUT_BYTES
MAX_RANK = 64  # NumPy's limit


@dataclass(frozen=True)
class Input:
    """One input of a model. For a sequence, `dtype` and `dims` describe the elements, and for a map its values."""

    name: str
    value: ir.Value
    dtype: np.dtype[Any]
    dims: tuple[int | str | None, ...] | None  # None for an unknown rank
    sequence: bool
    optional: bool
    key_dtype: np.dtype[Any] | None = None  # of a map

    @property
    def required(self) -> bool:
        return not self.value.is_initializer()

    @property
    def has_text_keys(self) -> bool:
        return self.key_dtype is not None and self.key_dtype.hasobject

    def require_fit(self, shape: Sequence[int], origin: str) -> None:
        """Refuses a shape that the declaration or the size limit rules out."""
        if self.dims is not None and (
            len(shape) != len(self.dims)
            or any(isinstance(dim, int) and dim != size for dim, size in zip(self.dims, shape, strict=True))
        ):
            raise InputError(
                f"{origin}: input {self.name!r} has shape {show(shape)}, "
                f"but the model takes {show(self.dims)}"
            )
        require_within_limit(shape, self.dtype, f"{origin}: input {self.name!r}")


def read_signature(graph: ir.Graph) -> dict[str, Input]:
    return {value.name: _describe(value.name, value) for value in graph.inputs if value.name}


def look_up(signature: dict[str, Input], name: str, origin: str) -> Input:
    if name not in signature:
        known = listed(name for name, declared in signature.items() if declared.required)
        raise InputError(f"{origin}: the model has no input {name!r}; its inputs are {known}")
    return signature[name]


def require_within_limit(shape: Sequence[int], dtype: np.dtype[Any], subject: str) -> None:
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise InputError(f"{subject} has the impossible shape {show(shape)}")
    # An empty axis must not hide an absurd one.
    if math.prod(size or 1 for size in shape) * max(dtype.itemsize, 1) > MAX_INPUT_BYTES:
        raise InputError(
            f"{subject} of shape {show(shape)} is past the limit of {MAX_INPUT_BYTES >> 30} GiB for one input"
        )


def require_sample_within_limit(size: int, subject: str) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise InputError(
            f"{subject}: {size:,} bytes is past the limit of {MAX_SAMPLE_BYTES >> 30} GiB for one sample"
        )


def show(dims: Iterable[int | str | None]) -> str:
    return f"[{','.join('?' if dim is None else str(dim) for dim in dims)}]"


def type_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "OSUT" else dtype.name


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:12]) + (f" and {len(quoted) - 12} more" if len(quoted) > 12 else "") or "none"


def _describe(name: str, value: ir.Value) -> Input:
    kind: object = value.type
    if optional := isinstance(value.type, ir.OptionalType):
        kind = value.type.elem_type
    sequence = isinstance(kind, ir.SequenceType)
    element = kind.elem_type if isinstance(kind, ir.SequenceType) else kind
    if isinstance(element, MapType):
        if element.elem_type != ir.TensorType(ir.DataType.FLOAT):
            raise InputError(
                f"input {name!r} has type {value.type}; ONNX Runtime's Python API feeds only maps of float32"
            )
        return Input(name, value, np.dtype(np.float32), (), sequence, optional, element.key_type.numpy())
    if not isinstance(element, ir.TensorType) or element.dtype == ir.DataType.UNDEFINED:
        raise InputError(
            f"input {name!r} has type {value.type}; only tensors, maps and their sequences can be fed"
        )
    dims = None if value.shape is None else tuple(map(_dimension, value.shape))
    return Input(name, value, element.dtype.numpy(), dims, sequence, optional)


def _dimension(dim: int | ir.SymbolicDim) -> int | str | None:
    # Some exporters write -1 or "?" for a dimension that has no name.
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in (None, "", "?", "-1", "None") else str(dim.value)
