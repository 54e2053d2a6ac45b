"""Normalisations."""

import math

import numpy as np

from onnxcheck.numerics.dtypes import Array, from_onnx
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import axis_of, moved, require, rounded, total
from onnxcheck.oracle.ops.activations import parameter
from onnxcheck.oracle.ops.elementwise import add, div, mul, number, power, reciprocal, retyped, sqrt, sub
from onnxcheck.oracle.ops.logic import equal, where
from onnxcheck.oracle.ops.reductions import Axes, reduce_l1, reduce_l2, reduce_mean
from onnxcheck.oracle.registry import NoOracle, kernel

_EPSILON = float(np.float32(1e-5))


def stashed(x: Interval, stash_type: int = 1) -> Interval:
    """The input in the type that statistics are taken in: float32 by default, even for float64."""
    current().fused = True
    stash = from_onnx(stash_type)
    if x.dtype.itemsize > stash.itemsize:
        return rounded(retyped(x, stash))
    return x if current().lenient else retyped(x, stash)


def moments(x: Interval, axes: Axes) -> tuple[Interval, Interval, Interval]:
    """The mean, the deviations from it and the variance."""
    mean = reduce_mean(x, axes)
    deviation = sub(x, mean)
    variance = reduce_mean(mul(deviation, deviation), axes)
    if current().lenient:  # E[x^2] - E[x]^2 takes one pass, and cancels
        variance = rounded(variance, scale=32 * mean.magnitude**2)
    return mean, deviation, variance


def inverse_root(variance: Interval, epsilon: float) -> Interval:
    return reciprocal(sqrt(add(variance, parameter(epsilon, variance))))


def _affine(x: Interval, normal: Interval, scale: Interval, bias: Interval | None) -> Interval:
    """`normal * scale + bias` in the type of `x`."""
    result = mul(rounded(retyped(normal, x.dtype)), retyped(scale, x.dtype))
    return result if bias is None else add(result, retyped(bias, x.dtype))


def _by_channel(x: Interval, values: Interval) -> Interval:
    require(values.shape == (x.shape[1] if x.ndim > 1 else 1,), "a parameter does not match the channels")
    return moved(lambda v: v.reshape(-1, *[1] * (x.ndim - 2)), values)


def _trailing(x: Interval, axis: int) -> Axes:
    return tuple(range(axis_of(axis, x.ndim), x.ndim))


@kernel("LayerNormalization")
def layer_normalization(
    x: Interval,
    scale: Interval,
    bias: Interval | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Interval, Interval, Interval]:
    mean, deviation, variance = moments(stashed(x, stash_type), _trailing(x, axis))
    inverse, stash = inverse_root(variance, epsilon), from_onnx(stash_type)
    return _affine(x, mul(deviation, inverse), scale, bias), retyped(mean, stash), retyped(inverse, stash)


@kernel("RMSNormalization")
def rms_normalization(
    x: Interval, scale: Interval, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Interval:
    wide = stashed(x, stash_type)
    normal = mul(wide, inverse_root(reduce_mean(mul(wide, wide), _trailing(x, axis)), epsilon))
    return _affine(scale, rounded(retyped(normal, x.dtype)), scale, None)


def _standardized(x: Interval, axes: Axes, epsilon: float) -> Interval:
    _, deviation, variance = moments(x, axes)
    return mul(deviation, inverse_root(variance, epsilon))


def _widened(x: Interval) -> Interval:
    return stashed(x, 11 if x.dtype == np.float64 else 1)


@kernel("InstanceNormalization")
def instance_normalization(
    x: Interval, scale: Interval, bias: Interval, *, epsilon: float = _EPSILON
) -> Interval:
    normal = _standardized(_widened(x), tuple(range(2, x.ndim)), epsilon)
    return _affine(x, normal, _by_channel(x, scale), _by_channel(x, bias))


@kernel("GroupNormalization")
def group_normalization(
    x: Interval,
    scale: Interval,
    bias: Interval,
    *,
    epsilon: float = _EPSILON,
    num_groups: int,
    stash_type: int = 1,
    opset: int,
) -> Interval:
    require(x.ndim > 1 and x.shape[1] % num_groups == 0, "the channels do not divide into groups")
    if opset < 21:  # one parameter for each group
        scale, bias = (moved(lambda v: v.repeat(x.shape[1] // num_groups), each) for each in (scale, bias))
    size = math.prod(x.shape[1:]) // num_groups
    groups = moved(lambda v: v.reshape(x.shape[0], num_groups, size), stashed(x, stash_type))
    normal = moved(lambda v: v.reshape(x.shape), _standardized(groups, (2,), epsilon))
    return _affine(x, normal, _by_channel(x, scale), _by_channel(x, bias))


@kernel("BatchNormalization", since=7)
def batch_normalization(
    x: Interval,
    scale: Interval,
    bias: Interval,
    mean: Interval,
    variance: Interval,
    *,
    epsilon: float = _EPSILON,
    momentum: float = float(np.float32(0.9)),
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Interval, ...]:
    if not spatial:
        raise NoOracle("the oracle normalises by channel only")
    current().fused = True
    scale, bias, mean, variance = (_by_channel(x, each) for each in (scale, bias, mean, variance))
    if not training_mode:
        factor = mul(retyped(scale, x.dtype), inverse_root(retyped(variance, x.dtype), epsilon))
        result = add(mul(sub(x, retyped(mean, x.dtype)), factor), retyped(bias, x.dtype))
        # Folding the mean into the bias is one more rounding at the result's size than an Add has.
        return (rounded(result) if current().admits_an_ulp else result,)

    def running(old: Interval, new: Interval) -> Interval:
        kept = parameter(momentum, old)
        blend = add(mul(old, kept), mul(retyped(new, old.dtype), sub(number(1, old), kept)))
        return moved(np.ravel, blend)

    batch_mean, deviation, batch_variance = moments(_widened(x), (0, *range(2, x.ndim)))
    y = _affine(x, mul(deviation, inverse_root(batch_variance, epsilon)), scale, bias)
    return y, running(mean, batch_mean), running(variance, batch_variance)


@kernel("LpNormalization")
def lp_normalization(x: Interval, *, axis: int = -1, p: int = 2) -> Interval:
    require(p in (1, 2), "p is 1 or 2")
    norm = (reduce_l1 if p == 1 else reduce_l2)(x, (axis_of(axis, x.ndim),))
    return where(equal(norm, number(0, x)), number(0, x), div(x, norm))


@kernel("LRN")
def lrn(
    x: Interval, *, alpha: float = float(np.float32(1e-4)), beta: float = 0.75, bias: float = 1.0, size: int
) -> Interval:
    def neighbours(array: Array) -> Array:
        padded = np.pad(array, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
        return np.lib.stride_tricks.sliding_window_view(padded, size, axis=1).sum(-1)

    energy = mul(total(neighbours, mul(x, x), size), parameter(alpha / size, x))
    return div(x, power(add(energy, parameter(bias, x)), parameter(beta, x)))
