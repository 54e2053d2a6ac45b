"""oneDNN's reorder: changes a tensor's layout and type, and multiplies it by scales."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np

from onnxcheck.custom_ops.layouts import parse_layout
from onnxcheck.custom_ops.registry import MaybeType, onnx_op
from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import Array, to_onnx

Rounding = Literal["nearest", "down"]

TYPES = {to_onnx(t): np.dtype(t) for t in (np.float32, ml_dtypes.bfloat16, np.int32, np.int8, np.uint8)}
_TYPE_NAMES = "float32 (1), bfloat16 (16), int32 (6), int8 (3) or uint8 (2)"
_CHUNK = 1 << 17  # elements converted at a time, so that the several passes over them hit the cache


def _output_types(types: Sequence[MaybeType], attributes: Mapping[str, Any]) -> list[MaybeType]:
    return [types[0] if attributes["to"] is None else _destination_type(attributes["to"])]


@onnx_op("Reorder", outputs=_output_types)
def reorder(
    x: Array,
    scales: Array | None = None,
    *,
    dims: Sequence[int],
    src_layout: str,
    dst_layout: str,
    to: int | None = None,
    scale_mask: int = 0,
    rounding: Rounding = "nearest",
) -> Array:
    """Both buffers are flat. Bit d of `scale_mask` is set if the scales vary along logical axis d."""
    source, destination = (
        parse_layout(src_layout, dims, "src_layout"),
        parse_layout(dst_layout, dims, "dst_layout"),
    )
    if x.dtype not in TYPES.values():
        raise InputError(f"`x` must be {_TYPE_NAMES}, not {x.dtype}")
    if x.shape != (source.size,):
        raise InputError(
            f"`x` must be a flat buffer of {source.size:,} elements for `dims` {list(dims)} in {src_layout}, "
            f"but has shape {list(x.shape)}"
        )
    shape = scales_shape(dims, scale_mask)
    if scales is None:
        scales = np.ones(shape, np.float32)
    elif scales.dtype != np.float32 or scales.size != np.prod(shape):
        raise InputError(
            f"`scales` must be {np.prod(shape)} float32 values for `scale_mask` {scale_mask}, "
            f"not {scales.dtype}{list(scales.shape)}"
        )
    dtype = x.dtype if to is None else _destination_type(to)
    return destination.pack(convert(source.unpack(x), scales.reshape(shape), dtype, rounding))


def scales_shape(dims: Sequence[int], scale_mask: int) -> list[int]:
    if not 0 <= scale_mask < 1 << len(dims):
        raise InputError(f"`scale_mask` {scale_mask} names an axis that `dims` {list(dims)} lacks")
    return [length if scale_mask >> axis & 1 else 1 for axis, length in enumerate(dims)]


@np.errstate(over="ignore", invalid="ignore")
def convert(x: Array, scales: Array, dtype: np.dtype[Any], rounding: Rounding) -> Array:
    """Multiplies in float32, then rounds and saturates. NaN becomes the integer 0."""
    if rounding not in ("nearest", "down"):
        raise InputError(f"`rounding` must be nearest or down, not {rounding!r}")
    if x.dtype == dtype == np.int32 and (scales == 1).all():
        return x.copy()  # oneDNN keeps all 32 bits here
    result = np.empty_like(x, dtype)
    chunks: Any = np.nditer(
        [x, scales, result],
        ["external_loop", "buffered", "zerosize_ok"],
        [["readonly"], ["readonly"], ["writeonly"]],
        buffersize=_CHUNK,
    )
    with chunks:
        for values, factors, out in chunks:
            product = values.astype(np.float32, copy=False) * factors
            if dtype.kind in "iu":
                (np.rint if rounding == "nearest" else np.floor)(product, out=product)
                if np.isnan(product.min()):
                    product[np.isnan(product)] = 0
                limits = np.iinfo(dtype)
                exact = product.astype(np.float64) if limits.bits > 24 else product  # float32 lacks 2**31 - 1
                product = exact.clip(limits.min, limits.max, out=exact)
            out[...] = product
    return result


def _destination_type(to: int) -> np.dtype[Any]:
    if to not in TYPES:
        raise InputError(f"`to` must be {_TYPE_NAMES}, not {to}")
    return TYPES[to]
