"""The shape arithmetic that exporters write, on small arrays. Shape inference alone loses track of it."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxcheck.numerics.dtypes import Array


def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        index[at if axes is None else axes[at]] = slice(start, end, None if steps is None else steps[at])
    return x[tuple(index)]


def _same(x: Array, *_: object, **__: object) -> Array:
    return x


# The caller gives each result its inferred type and shape, so casts and reshapes have nothing left to do.
FOLDS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _same),
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value=None: np.full(shape, 0 if value is None else value.numpy().item()),
    "Div": np.divide,  # the cast to an integer type truncates, as ONNX does
    "Equal": np.equal,
    "Expand": lambda x, shape: x * np.ones(shape, x.dtype),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": np.greater,
    "Less": np.less,
    "Max": lambda *parts: reduce(np.maximum, parts),
    "Min": lambda *parts: reduce(np.minimum, parts),
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": np.arange,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Where": np.where,
}
