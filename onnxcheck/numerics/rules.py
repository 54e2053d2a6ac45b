"""The comparison rules of TOSA 1.0.2, as its verify library (tosa-tools 2026.11) applies them.

A rule holds an output to a float64 reference that was not rounded to the output's type. Some also take a
float64 `bound` tensor. For example: `Ulp(0.5).passes(reference, actual)`, or `.verify(...)` for one verdict.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
from msgspec import Meta, Struct

from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import Array, is_float

Amount = Annotated[float, Meta(ge=0)]


class Format(NamedTuple):
    fraction_bits: int
    smallest_normal: float
    largest: float
    has_infinity: bool
    flushes: bool  # whether a subnormal result may become zero


@functools.cache
def format_of(dtype: np.dtype[Any]) -> Format:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    has_infinity = bool(np.isinf(np.array(np.inf).astype(dtype).astype(np.float64)))
    return Format(int(info.nmant), float(info.smallest_normal), float(info.max), has_infinity, info.bits > 8)


def ulp(reference: Array, dtype: np.dtype[Any]) -> Array:
    """The spacing of `dtype` at each value; 0 where it is zero or not finite."""
    form = format_of(dtype)
    binade = np.maximum(np.ldexp(0.5, np.frexp(reference)[1]), form.smallest_normal)
    return np.where(np.isfinite(reference) & (reference != 0), binade * 2.0**-form.fraction_bits, 0)


@np.errstate(all="ignore")
def scaled_error(
    magnitude: Array | float,
    factor: Array | float,
    dtype: np.dtype[Any],
    floor: float | Array = 0,
    divisor: float = 1,
) -> Array:
    """TOSA's calcAbsErrorBound: `factor` units of relative precision, and at least `floor` absolute ones."""
    form = format_of(dtype)
    size = np.maximum(np.abs(magnitude), form.smallest_normal)
    error = 2.0 ** (-form.fraction_bits / divisor) * np.maximum(size * factor, floor)
    return np.where((magnitude == 0) & ~np.isfinite(factor), 0, error)


@np.errstate(all="ignore")
def within(
    reference: Array, actual: Array, toward_zero: Array | float, away: Array | float | None = None
) -> Array:
    """The interval test, by element. Infinity passes once the interval reaches past the largest value."""
    form = format_of(actual.dtype)
    away = toward_zero if away is None else away
    x = np.where(reference < 0, -1, 1) * actual.astype(np.float64)
    top, bottom = np.abs(reference) + away, np.abs(reference) - toward_zero
    top = np.where(top > form.largest, np.inf, top)
    bottom = np.where(np.abs(bottom) > form.largest, np.copysign(np.inf, bottom), bottom)
    passes = ((bottom <= x) & (x <= top)) | np.isinf(away) | np.isinf(toward_zero)
    if form.flushes:
        passes |= (x == 0) & (bottom < form.smallest_normal)
    if not form.has_infinity:
        passes |= np.isnan(x) & (top == np.inf)
    return np.where(np.isnan(reference), np.isnan(x), passes)


class Rule(Struct, frozen=True, tag_field="mode", forbid_unknown_fields=True):
    def passes(self, reference: Array, actual: Array, bound: Array | float = 0) -> Array:
        """Whether each element passes. Integers and booleans must equal a reference of their own type."""
        if reference.shape != actual.shape:
            raise ValueError(f"cannot compare the shapes {reference.shape} and {actual.shape}")
        if not is_float(actual.dtype):
            return np.asarray(reference == actual)
        with np.errstate(all="ignore"):
            return self._passes(reference.astype(np.float64), actual, np.asarray(bound, np.float64))

    def verify(self, reference: Array, actual: Array, bound: Array | float = 0) -> bool:
        """The verdict on a whole tensor. An empty one proves nothing, and fails."""
        comparable = reference.shape == actual.shape and actual.size > 0
        return comparable and bool(self.passes(reference, actual, bound).all())

    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        raise NotImplementedError


class Exact(Rule, frozen=True, tag="exact"):
    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        if format_of(actual.dtype).flushes:
            return within(reference, actual, 0)
        x = actual.astype(np.float64)
        return (x == reference) | (np.isnan(x) & np.isnan(reference))


class Ulp(Rule, frozen=True, tag="ulp"):
    ulp: Amount
    ulp_lower: Amount | None = None  # toward zero, where that differs

    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        unit = ulp(reference, actual.dtype)
        lower = self.ulp if self.ulp_lower is None else self.ulp_lower
        return within(reference, actual, lower * unit, self.ulp * unit)


class AbsError(Rule, frozen=True, tag="abs_error"):
    base_bound: Amount = 0
    lower_bound: Amount = 0
    normal_divisor: Annotated[float, Meta(gt=0)] = 1
    bound_as_magnitude: bool = False
    max_compare: Amount = 0

    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        magnitude = bound if self.bound_as_magnitude else reference
        factor = self.base_bound if self.bound_as_magnitude else bound + self.base_bound
        error = scaled_error(magnitude, factor, actual.dtype, self.lower_bound, self.normal_divisor)
        return within(reference, actual, np.fmax(error, self.max_compare))


class Relative(Rule, frozen=True, tag="max_relative"):
    max: Amount  # the largest magnitude among the inputs
    scale: Amount
    ulp_bound: Amount = 0

    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        error = np.maximum(self.max * self.scale, scaled_error(self.max, self.ulp_bound, actual.dtype))
        return within(reference, actual, error)


class ReduceProduct(Rule, frozen=True, tag="reduce_product"):
    n: Annotated[int, Meta(ge=1)]  # factors

    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        form = format_of(actual.dtype)
        growth = np.expm1(self.n * np.log1p(2.0 ** (-form.fraction_bits - 1)))
        return within(reference, actual, np.maximum(np.abs(reference), form.smallest_normal) * growth)


class FpSpecial(Rule, frozen=True, tag="fp_special"):
    """Compares class and sign, never magnitude. `strict` is the rule of March 2024."""

    strict: bool = False

    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        x = actual.astype(np.float64)
        same_class = (np.isinf(x) == np.isinf(reference)) & (np.signbit(x) == np.signbit(reference))
        passes = np.where(np.isnan(x) | np.isnan(reference), np.isnan(x) & np.isnan(reference), same_class)
        if self.strict:
            return passes
        return passes | ((x == 0) & (reference == 0)) | (np.isnan(x) & np.isnan(bound))


class DotProduct(Rule, frozen=True, tag="dot_product"):
    """For sums of products. `bound` is the same operator evaluated on magnitudes."""

    ksb: Annotated[int, Meta(ge=1)]  # the terms in each sum, and 1 for a bias
    s: int = -1  # the number of TOSA's test data set; only 3, 4 and 5 have a limit on the mean error
    abs_bound: Amount | None = None
    variance_error_bound: Amount | None = None

    def verify(self, reference: Array, actual: Array, bound: Array | float = 0) -> bool:
        """Adds limits on the variance and mean of the errors, which assume at least 1,000 outputs."""
        if not super().verify(reference, actual, bound):
            return False
        if not is_float(actual.dtype):
            return True
        errors = self._errors(reference.astype(np.float64), actual, np.asarray(bound, np.float64))
        variance = 1.6 * self.ksb if self.variance_error_bound is None else self.variance_error_bound
        biased = self.s in (3, 4, 5) and abs(errors.sum()) > math.sqrt(10 * variance * errors.size)
        return bool(np.square(errors).sum() <= variance * errors.size and not biased)

    @property
    def _limit(self) -> float:
        return 2 * self.ksb if self.abs_bound is None else self.abs_bound

    def _passes(self, reference: Array, actual: Array, bound: Array) -> Array:
        return np.abs(self._errors(reference, actual, bound)) <= self._limit

    @np.errstate(all="ignore")
    def _errors(self, reference: Array, actual: Array, bound: Array) -> Array:
        """In units of the bound's rounding error; NaN where an element fails outright."""
        form, x = format_of(actual.dtype), actual.astype(np.float64)
        unit = 2.0 ** (-form.fraction_bits - 1)
        may_overflow = ~np.isfinite((bound * (1 + self._limit * unit)).astype(actual.dtype))
        return np.select(
            [np.isnan(reference), may_overflow, bound == 0],
            [np.where(np.isnan(x), 0, np.nan), 0, np.where((x == 0) & (reference == 0), 0, np.nan)],
            (x - reference) / np.maximum(bound * unit, form.smallest_normal),
        )


MODES = Exact | Ulp | AbsError | Relative | ReduceProduct | FpSpecial | DotProduct


def from_parameters(mode: str, parameters: dict[str, Any]) -> Rule:
    """The rule with TOSA's name for the mode and its parameters, which may be given as text."""
    try:
        return msgspec.convert({**parameters, "mode": mode}, MODES, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"bad `mode` {mode!r}: {error}".replace("`$.", "`")) from None


def parse(text: str) -> tuple[Rule, float]:
    """Reads `MODE[:key=value,...]`. The key `bound` gives a bound tensor with one value throughout."""
    mode, _, listed = text.partition(":")
    parameters = {
        key.strip(): value.strip() for key, _, value in (p.partition("=") for p in listed.split(",") if p)
    }
    try:
        bound = float(parameters.pop("bound", 0))
    except ValueError as error:
        raise InputError(f"bad `mode` {mode!r}: `bound`: {error}") from None
    return from_parameters(mode, parameters), bound


def _exp_factor(x: Array, dtype: np.dtype[Any]) -> Array:
    return (3 if dtype == np.float32 else 1) + 2 * np.abs(x)


def _pow_error(r: Array, t: np.dtype[Any], x: Array, y: Array) -> Array:
    z = y * np.log(x)
    spread = scaled_error(z, 5.5, t, 0.55 * np.abs(y))
    return r * np.expm1(spread) + scaled_error(r, _exp_factor(z + spread, t), t)


# By ONNX op type: (reference, output type, *inputs) -> the allowed error.
_LIMITS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Ceil", "Floor"), lambda r, t, *_: 0.5 * ulp(r, t)),
    "Reciprocal": lambda r, t, x: ulp(r, t),
    "Erf": lambda r, t, x: 5 * ulp(r, t),
    "Exp": lambda r, t, x: scaled_error(r, _exp_factor(x, t), t),
    "Log": lambda r, t, x: scaled_error(r, 5, t, 0.5),
    "Sigmoid": lambda r, t, x: scaled_error(r, 2 * (1 + np.abs(x)), t),
    "Tanh": lambda r, t, x: scaled_error(r, 4 * _exp_factor(x, t), t, 0.5),
    "Sin": lambda r, t, x: np.maximum(scaled_error(x, 2, t, 0, 2), math.pi * format_of(t).smallest_normal),
    "Cos": lambda r, t, x: scaled_error(1 + np.abs(x), 1, t, 0, 2),
    "Pow": _pow_error,
}


@np.errstate(all="ignore")
def published_error(
    op_type: str, inputs: Sequence[Array], reference: Array, dtype: np.dtype[Any]
) -> Array | None:
    """The error that TOSA allows one elementwise op, for `within`; None where it publishes no limit."""
    if op_type not in _LIMITS:
        return None
    error = _LIMITS[op_type](reference, dtype, *(x.astype(np.float64) for x in inputs))
    return np.where(np.isfinite(error), error, 0)  # TOSA grants none at infinities or outside the domain
