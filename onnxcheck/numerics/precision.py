"""What a backend computes in, and how coarsely that rounds."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

# What a backend declares that it computes float32 tensors in. TF32 applies only to the operands of products.
# A conversion, unlike a backend, narrows float64 tensors too, which "all-" stands for.
Precision = Literal["f32", "tf32", "bf16", "f16", "all-f32", "all-bf16", "all-f16"]


class Format(NamedTuple):
    unit: float  # the largest relative error of one rounding to nearest
    smallest_normal: float
    largest: float

    def nearest(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        """The nearest numbers of this format, as if it had no largest one."""
        binade = np.maximum(np.ldexp(0.5, np.frexp(array)[1]), self.smallest_normal)
        spacing = 2 * self.unit * binade
        return np.rint(array / spacing) * spacing


_DECLARED = {
    "f32": Format(2.0**-24, 2.0**-126, 2.0**128 - 2.0**104),
    "tf32": Format(2.0**-11, 2.0**-126, 2.0**128 - 2.0**117),
    "bf16": Format(2.0**-8, 2.0**-126, 2.0**128 - 2.0**120),
    "f16": Format(2.0**-11, 2.0**-14, 65504.0),
}


@cache
def format_of(dtype: np.dtype[Any], precision: Precision = "f32") -> Format:
    """The coarsest of a float type and the format that the backend may hold it in."""
    info: Any = np.finfo(dtype) if dtype.isbuiltin != 2 else import_module("ml_dtypes").finfo(dtype)
    own = Format(float(info.eps) / 2, float(info.smallest_normal), float(info.max))
    if precision == "f32" or (dtype == np.float64 and precision in _DECLARED):
        return own
    held = _DECLARED[precision.removeprefix("all-")]
    return Format(
        max(own.unit, held.unit),
        max(own.smallest_normal, held.smallest_normal),
        min(own.largest, held.largest),
    )


def unit_roundoff(dtype: DTypeLike, precision: Precision = "f32") -> float:
    """The largest relative error of one rounding; 0 for types that do not round."""
    dtype = np.dtype(dtype)
    return format_of(dtype, precision).unit if "float" in dtype.name else 0.0
