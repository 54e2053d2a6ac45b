"""Activations and the Softmax family."""

import math
from collections.abc import Callable

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import (
    axis_of,
    hull,
    monotone,
    moved,
    require,
    rounded,
    stepped,
    total,
    unspecified,
)
from onnxcheck.oracle.ops.elementwise import (
    add,
    approximate,
    div,
    is_short,
    maximum,
    minimum,
    mul,
    number,
    sub,
)
from onnxcheck.oracle.ops.logic import where
from onnxcheck.oracle.ops.reductions import argmax, floats, reduced_axes
from onnxcheck.oracle.ops.transcendental import erf, exp, fitted, log, near_underflow, sigmoid, tanh
from onnxcheck.oracle.registry import kernel


def parameter(value: float, like: Interval) -> Interval:
    """A float attribute or a constant of a formula, which a backend may round to the tensor's type."""
    held = number(value, like)
    return held if not like.is_float or is_short(held) or _fits(value, like) else rounded(held)


def _fits(value: float, like: Interval) -> bool:
    native = current().format(like.dtype).unit <= 2 * unit_roundoff(like.dtype)
    return native and value == float(np.array(value).astype(like.dtype))


def _above(x: Interval, threshold: float) -> Interval:
    return stepped(np.greater, x, parameter(threshold, x), dtype=bool)


def _hinged(x: Interval, positive: Interval, negative: Interval) -> Interval:
    """Joins two branches that meet at zero. There is no jump for a bound to straddle."""
    chosen = moved(lambda above, below: np.where(x.value < 0, below, above), positive, negative)
    crosses = (x.lo < 0) & (x.hi >= 0)
    return _not_nan(x, hull(hull(chosen, positive, crosses), negative, crosses))


def _not_nan(x: Interval, result: Interval) -> Interval:
    """Activations that are written with a comparison or a maximum may drop NaN."""
    return unspecified(result, x.is_float and np.isnan(x.value), "NaN in a maximum or a minimum")


@kernel("Relu")
def relu(x: Interval) -> Interval:
    return maximum(x, number(0, x))


@kernel("PRelu", since=7)
def prelu(x: Interval, slope: Interval) -> Interval:
    return _hinged(x, x, mul(x, slope))


@kernel("LeakyRelu")
def leaky_relu(x: Interval, *, alpha: float = float(np.float32(0.01))) -> Interval:
    return prelu(x, parameter(alpha, x))


@kernel("ThresholdedRelu")
def thresholded_relu(x: Interval, *, alpha: float = 1.0) -> Interval:
    return _not_nan(x, where(_above(x, alpha), x, number(0, x)))


@kernel("Elu")
def elu(x: Interval, *, alpha: float = 1.0) -> Interval:
    return _hinged(x, x, mul(parameter(alpha, x), sub(exp(x), number(1, x))))


@kernel("Celu")
def celu(x: Interval, *, alpha: float = 1.0) -> Interval:
    """onnx's function body turns a scalar into a vector."""
    current().fused = True
    return _hinged(x, x, mul(parameter(alpha, x), sub(exp(div(x, parameter(alpha, x))), number(1, x))))


@kernel("Selu", since=6)
def selu(
    x: Interval, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875
) -> Interval:
    return mul(parameter(gamma, x), elu(x, alpha=alpha))


@kernel("HardSigmoid")
def hard_sigmoid(x: Interval, *, alpha: float = float(np.float32(0.2)), beta: float = 0.5) -> Interval:
    current().fused = True
    line = add(mul(parameter(alpha, x), x), parameter(beta, x))
    return maximum(minimum(line, number(1, x)), number(0, x))


def gated(x: Interval, gate: Interval) -> Interval:
    """x times a gate that closes. At minus infinity the formula gives NaN, and its limit is zero."""
    return unspecified(mul(x, gate), np.isneginf(x.value), "an activation of minus infinity")


@kernel("HardSwish")
def hard_swish(x: Interval) -> Interval:
    return gated(x, hard_sigmoid(x, alpha=1 / 6))


@kernel("Swish")
def swish(x: Interval, *, alpha: float = 1.0) -> Interval:
    return gated(x, sigmoid(mul(parameter(alpha, x), x)))


@kernel("Gelu")
def gelu(x: Interval, *, approximate: str = "none") -> Interval:
    require(approximate in ("none", "tanh"), f"{approximate} is not an approximation of Gelu")
    if approximate == "tanh":
        cubic = monotone(lambda v: math.sqrt(2 / math.pi) * (v + 0.044715 * v**3), x)
        # The spec's function body has both constants in float32, whatever the tensor's type.
        odd = tanh(rounded(cubic, 2**28 if x.dtype == np.float64 else 6))
    else:
        odd = erf(mul(x, parameter(math.sqrt(0.5), x)))
    return gated(x, mul(add(odd, number(1, x)), number(0.5, x)))


@kernel("Softplus")
def softplus(x: Interval) -> Interval:
    result = monotone(lambda v: np.logaddexp(v, 0), x)
    if current().lenient:  # as x + log(1 + exp(-x)), which OpenVINO uses, it cancels for negative x
        result = fitted(result, 2.0**-22 * np.maximum(-x.lo, 0))
    # For negative x it is about exp(x), and good practice keeps it as accurate, however small it gets.
    return near_underflow(approximate(result, 16 + 4 * np.clip(-x.lo, 0, 750)))


@kernel("Softsign")
def softsign(x: Interval) -> Interval:
    return rounded(monotone(lambda v: v / (1 + np.abs(v)), x), 7)  # an addition and a division


@kernel("Mish")
def mish(x: Interval) -> Interval:
    return gated(x, tanh(softplus(x)))


def shifted_exponentials(x: Interval, axes: tuple[int, ...]) -> tuple[Interval, Interval, Interval, Interval]:
    """The maximum m, x - m, exp(x - m) and its sum. Any m gives the same Softmax, so it carries no bound."""
    top = Interval.of(x.value.max(axes, keepdims=True, initial=-np.inf), x.dtype)
    shifted = rounded(monotone(np.subtract, x, top))
    powers = exp(shifted)
    terms = math.prod(x.shape[axis] for axis in axes)
    return top, shifted, powers, total(lambda v: v.sum(axes, keepdims=True), powers, terms)


def _rows_with(top: Interval, result: Interval) -> Interval:
    return unspecified(result, ~np.isfinite(top.value), "Softmax of a row whose maximum is NaN or infinite")


@kernel("Softmax", since=13)
def softmax(x: Interval, *, axis: int = -1) -> Interval:
    top, _, powers, norm = shifted_exponentials(x, (axis_of(axis, x.ndim),))
    return _rows_with(top, div(powers, norm))


@kernel("LogSoftmax", since=13)
def log_softmax(x: Interval, *, axis: int = -1) -> Interval:
    top, shifted, _, norm = shifted_exponentials(x, (axis_of(axis, x.ndim),))
    result = rounded(sub(shifted, log(norm)), scale=2 * top.magnitude)  # as x - (m + log(sum))
    return _rows_with(top, result)


@kernel("ReduceLogSumExp")
def reduce_log_sum_exp(
    x: Interval,
    given: Interval | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Interval:
    chosen = reduced_axes(x, given, axes, noop_with_empty_axes)
    top, _, _, norm = shifted_exponentials(floats(x), chosen)
    result = moved(lambda m, y: np.where(np.isinf(m), m, y), top, add(top, log(norm)))
    result = unspecified(result, np.isnan(top.value), "NaN in a maximum or a minimum")
    return result if keepdims else moved(lambda v: v.squeeze(chosen), result)


@kernel("Hardmax", since=13)
def hardmax(x: Interval, *, axis: int = -1) -> Interval:
    axis = axis_of(axis, x.ndim)
    if not x.size:
        return x
    winner = argmax(x, axis=axis)
    place = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    possible = (winner.lo <= place) & (place <= winner.hi)
    return Interval.between(place == winner.value, possible & (winner.lo == winner.hi), possible, x.dtype)


def _register_flattening(op_type: str, function: Callable[..., Interval]) -> None:
    """Before opset 13, these ops treat all the axes from `axis` on as one."""

    @kernel(op_type)
    def flattening(x: Interval, *, axis: int = 1) -> Interval:
        axis = axis_of(axis, x.ndim)
        rows = moved(lambda v: v.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), x)
        return moved(lambda v: v.reshape(x.shape), function(rows))


_register_flattening("Softmax", softmax)
_register_flattening("LogSoftmax", log_softmax)
_register_flattening("Hardmax", hardmax)
