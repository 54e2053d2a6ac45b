"""Ops that report, change or make a shape, and leave the order of the elements alone."""

from math import prod
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import from_onnx, packed_size
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import axis_of, broadcast_shape, exact, ints, moved, require, rounded
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel


def listed(given: Interval | None, attribute: list[int] | None = None) -> list[int] | None:
    """Integers that are an attribute in old opsets and an input in new ones."""
    return attribute if given is None else ints(given)


def axes_of(axes: list[int], rank: int) -> tuple[int, ...]:
    found = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(found)) == len(found), f"axes {axes} repeat")
    return found


def reshaped(x: Interval, *shape: int) -> Interval:
    return moved(lambda v: v.reshape(shape), x)


@kernel("Identity")
def identity(x: Any) -> Any:
    return x


@kernel("Dropout", since=7)
def dropout(
    x: Interval,
    rate: Interval | None = None,
    training: Interval | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    opset: int,
    outputs: int,
) -> tuple[Interval, Interval]:
    if training is not None and exact(training).any() and (rate is None or exact(rate).any()):
        raise NoOracle("Dropout is random in training")
    if outputs > 1 and opset < 12:
        raise NoOracle("Dropout's mask is not defined for inference before opset 12")
    return x, Interval.of(np.broadcast_to(True, x.shape))


@kernel("Constant")
def constant(
    *,
    value: Interval | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_string: str | None = None,
    value_strings: list[str] | None = None,
) -> Interval | None:
    for given, dtype in zip(
        (value_float, value_floats, value_int, value_ints, value_string, value_strings), "ffqqOO", strict=True
    ):
        if given is not None:
            return Interval.of(np.array(given, dtype), verbatim=True)
    return value


@kernel("BitCast")
def bit_cast(x: Interval, *, to: int) -> Interval:
    array, dtype = exact(x).astype(x.dtype), from_onnx(to)
    require(packed_size(dtype, 8) == packed_size(x.dtype, 8), "the types differ in width")
    if (x.is_float and np.isnan(x.value).any()) or (
        dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1
    ):
        raise NoOracle("the oracle keeps neither the bits of a NaN nor those of a boolean")
    return Interval.of(array.view(dtype), verbatim=True)


@kernel("Shape")
def shape_of(x: Interval, *, start: int = 0, end: int | None = None) -> Interval:
    return Interval.of(x.shape[start:end], np.int64)


@kernel("Size")
def size_of(x: Interval) -> Interval:
    return Interval.of(x.size, np.int64)


@kernel("Reshape", since=5)
def reshape(x: Interval, shape: Interval, *, allowzero: int = 0) -> Interval:
    sizes = ints(shape)
    message = f"cannot reshape {list(x.shape)} to {sizes}"
    if not allowzero:
        require(0 not in sizes[x.ndim :], message)
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    known = prod(size for size in sizes if size != -1)
    require(min(sizes, default=0) >= -1 and sizes.count(-1) <= 1, message)
    require(known and x.size % known == 0 if -1 in sizes else known == x.size, message)
    return reshaped(x, *sizes)


@kernel("Flatten")
def flatten(x: Interval, *, axis: int = 1) -> Interval:
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    return reshaped(x, prod(x.shape[:axis]), prod(x.shape[axis:]))


@kernel("Squeeze")
def squeeze(x: Interval, given: Interval | None = None, *, axes: list[int] | None = None) -> Interval:
    axes = listed(given, axes)
    if axes == [] and 1 in x.shape:
        raise Unspecified("the spec does not say whether an empty list squeezes every axis or none")
    chosen = None if axes is None else axes_of(axes, x.ndim)
    require(all(x.shape[axis] == 1 for axis in chosen or ()), "a squeezed axis must have size 1")
    return moved(lambda v: v.squeeze(chosen), x)


@kernel("Unsqueeze")
def unsqueeze(x: Interval, given: Interval | None = None, *, axes: list[int] | None = None) -> Interval:
    axes = listed(given, axes) or []
    chosen = axes_of(axes, x.ndim + len(axes))
    return moved(lambda v: np.expand_dims(v, chosen), x)


@kernel("Expand")
def expand(x: Interval, shape: Interval) -> Interval:
    target = broadcast_shape(x.shape, tuple(ints(shape)))
    return moved(lambda v: np.broadcast_to(v, target), x)


@kernel("ConstantOfShape")
def constant_of_shape(shape: Interval, *, value: Interval | None = None) -> Interval:
    return expand(Interval.of(np.float32(0)) if value is None else reshaped(value), shape)


@kernel("EyeLike")
def eye_like(x: Interval, *, dtype: int | None = None, k: int = 0) -> Interval:
    require(x.ndim == 2, "EyeLike needs a matrix")
    return Interval.of(np.eye(x.shape[0], x.shape[1], k), from_onnx(dtype) if dtype else x.dtype)


@kernel("Range")
def range_(start: Interval, limit: Interval, delta: Interval, *, stash_type: int = 1) -> Interval:
    first, last, step = (exact(each).item() for each in (start, limit, delta))
    require(step != 0, "the step of a range cannot be 0")
    if not start.is_float:
        return Interval.of(np.fromiter(range(first, last, step), start.dtype))
    count = max(np.ceil((last - first) / step), 0)
    own = np.result_type(start.dtype, np.float32).type
    if count != max(np.ceil((own(last) - own(first)) / own(step)), 0):
        raise NoOracle("the length of this range depends on rounding")
    steps = np.arange(count)
    result = Interval.of(first + steps * step, start.dtype)
    if first % 1 == step % 1 == 0 and (result.magnitude <= 1 / current().format(start.dtype).unit).all():
        return result
    # Runtimes add the step again and again, in float32 at least, and every addition rounds.
    drift = steps * np.finfo(own).eps / 2 * np.maximum(abs(first), result.magnitude)
    return rounded(result.widened(drift))
