"""Exponentials, logarithms and trigonometry, which every backend approximates in its own way."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import freed, hull, monotone, rounded
from onnxcheck.oracle.ops.elementwise import absolute, approximate, div, number
from onnxcheck.oracle.registry import Unspecified, kernel

# Good practice, in units of rounding: relative, and for polynomial fits absolute, since their error does not
# shrink with the result. Twice the worst measured on ONNX Runtime's CPU provider and on OpenVINO.
_RELATIVE, FIT_UNITS = 16.0, 16.0
ERF_UNITS = 40.0
_UNIT = 2.0**-24


def special(name: str) -> Callable[..., Any]:
    import scipy.special

    return getattr(scipy.special, name)


def fitted(result: Interval, published: float | Array, absolute: float = FIT_UNITS) -> Interval:
    """Adds a fit's error. `published` is the absolute error in float32 that WGSL or TOSA allows."""
    if not result.is_float:
        raise Unspecified("the spec does not say how this function rounds to an integer")
    if current().lenient and result.dtype != np.float64:
        # WGSL's limits for float16 are at most 16 of its own units, which `absolute` covers.
        result = result.widened(published)
    return approximate(result, _RELATIVE, absolute)


def _size(x: Interval) -> Array:
    return np.nan_to_num(x.magnitude, posinf=0)


@kernel("Exp")
def exp(x: Interval) -> Interval:
    # WGSL and TOSA allow 3 + 2|x| ulp, the cost of rounding x * log2(e).
    result = approximate(monotone(np.exp, x), 6 + 4 * np.minimum(_size(x), 750))
    return _overflowing_early(near_underflow(result))


def near_underflow(x: Interval) -> Interval:
    """Vector code clamps an exponent, so it returns a number near the smallest normal one where zero is right."""
    floor = 4 * float(np.finfo(np.float64 if x.dtype == np.float64 else np.float32).smallest_normal)
    return hull(hull(x, number(floor, x), x.hi < floor), number(0, x), x.lo < floor)


def _overflowing_early(x: Interval) -> Interval:
    """WGSL inherits the hyperbolic functions from exp(x) / 2, and a clamped argument has the same effect."""
    if not current().lenient:
        return x
    infinity = Interval.of(np.copysign(np.inf, x.value), x.dtype)
    return hull(x, infinity, x.magnitude > current().format(x.dtype).largest / 2)


@kernel("Expm1")
def expm1(x: Interval) -> Interval:
    return approximate(monotone(np.expm1, x), _RELATIVE + 4 * np.clip(x.hi, 0, 750))


@kernel("Log")
def log(x: Interval) -> Interval:
    return approximate(monotone(np.log, x), 10, 8)  # TOSA: 5 ulp. WGSL: 2^-21 near 1


@kernel("Log1p")
def log1p(x: Interval) -> Interval:
    return approximate(monotone(np.log1p, x), _RELATIVE)


@kernel("Erf")
def erf(x: Interval) -> Interval:
    return fitted(monotone(special("erf"), x), 0, ERF_UNITS)


def sigmoid(x: Interval) -> Interval:
    """As part of a fusion. WebGPU takes 1 - 1 / (1 + exp(x)) there, whose error is absolute in any type."""
    return fitted(monotone(special("expit"), x), 0)


@kernel("Sigmoid")
def lone_sigmoid(x: Interval) -> Interval:
    """In a narrow type TOSA's limit is relative, 2 + 2|x| ulp. Only float32's polynomial errs absolutely."""
    arithmetic = current()
    if arithmetic.fused or not arithmetic.lenient or not x.is_float or x.dtype == np.float64:
        return sigmoid(x)
    absolute = FIT_UNITS * _UNIT / arithmetic.format(x.dtype).unit
    return approximate(monotone(special("expit"), x), _RELATIVE + 4 * np.minimum(_size(x), 750), absolute)


@kernel("Tanh")
def tanh(x: Interval) -> Interval:
    return fitted(monotone(np.tanh, x), 1e-5)


def _wave(function: Callable[..., Any], x: Interval) -> Interval:
    """The slope is at most 1. Reducing the argument costs a rounding of it; WGSL has no limit beyond pi."""
    result = Interval.around(function(x.value), np.minimum(x.radius, 2), x.dtype)
    result = rounded(freed(result, np.isinf(x.radius)), 0, scale=2 * _size(x))
    return fitted(result, 2.0**-11)


@kernel("Sin")
def sin(x: Interval) -> Interval:
    return _wave(np.sin, x)


@kernel("Cos")
def cos(x: Interval) -> Interval:
    return _wave(np.cos, x)


@kernel("Tan")
def tan(x: Interval) -> Interval:
    return div(sin(x), cos(x))


@kernel("Asin")
def asin(x: Interval) -> Interval:
    return fitted(monotone(np.arcsin, x), 2.0**-11)  # WGSL: inherited from atan2's 4096 ulp


@kernel("Acos")
def acos(x: Interval) -> Interval:
    return fitted(monotone(np.arccos, x), 2.0**-10)


@kernel("Atan")
def atan(x: Interval) -> Interval:
    return fitted(monotone(np.arctan, x), 2.0**-11)


@kernel("Sinh")
def sinh(x: Interval) -> Interval:
    return _overflowing_early(approximate(monotone(np.sinh, x), _RELATIVE + 4 * _size(x), FIT_UNITS))


@kernel("Cosh")
def cosh(x: Interval) -> Interval:
    return _overflowing_early(approximate(monotone(np.cosh, absolute(x)), _RELATIVE + 4 * _size(x)))


@kernel("Asinh")
def asinh(x: Interval) -> Interval:
    # WGSL inherits from log(x + sqrt(x * x + 1)), which cancels for negative x.
    return fitted(monotone(np.arcsinh, x), 16 * _UNIT * np.minimum(x.lo, 0) ** 2)


@kernel("Acosh")
def acosh(x: Interval) -> Interval:
    # WGSL inherits from log(x + sqrt(x * x - 1)), which cancels near 1.
    return fitted(monotone(np.arccosh, x), 4 * _UNIT / np.sqrt(np.maximum(x.lo - 1, _UNIT)))


@kernel("Atanh")
def atanh(x: Interval) -> Interval:
    return fitted(monotone(np.arctanh, x), 0)
