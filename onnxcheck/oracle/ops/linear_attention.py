"""ONNX Runtime's ops for layers that carry a state of fixed size: linear attention, and what feeds it."""

import math

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import moved, require, rounded
from onnxcheck.oracle.ops.activations import softplus, swish
from onnxcheck.oracle.ops.attention import join_heads, split_heads
from onnxcheck.oracle.ops.contrib import microsoft, summed
from onnxcheck.oracle.ops.convolution import conv
from onnxcheck.oracle.ops.elementwise import mul, retyped
from onnxcheck.oracle.ops.movement import concat, part, transpose
from onnxcheck.oracle.ops.normalization import rms_normalization, stashed
from onnxcheck.oracle.ops.products import matmul
from onnxcheck.oracle.ops.recurrent import Trials
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.ops.transcendental import exp, sigmoid
from onnxcheck.oracle.registry import NoOracle


@microsoft("LinearAttention")
def linear_attention(
    query: Interval,
    key: Interval,
    value: Interval,
    past: Interval | None = None,
    decay: Interval | None = None,
    rate: Interval | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Interval, Interval]:
    """A recurrence, so its bound is the spread of trials, as an LSTM's is."""
    if state_window:
        raise NoOracle("the oracle keeps only the last state")
    is_gated, is_delta = "gated" in update_rule, "delta" in update_rule
    require((decay or not is_gated) and (rate or not is_delta), f"an input of {update_rule} is missing")
    trials, size = Trials(query.dtype), query.shape[2] // q_num_heads

    def by_step(x: Interval, heads: int) -> Array:
        """[time, trials, batch, states, 1, size], where neighbouring states may share a head."""
        array = trials.of(split_heads(x, heads)).repeat(max(kv_num_heads // heads, 1), 2)
        return np.moveaxis(array, 3, 0)[..., None, :]

    queries, keys = by_step(query, q_num_heads), by_step(key, key.shape[2] // size)
    values = by_step(value, kv_num_heads)
    kept = by_step(exp(decay), kv_num_heads) if decay and is_gated else None
    rates = by_step(rate, rate.shape[2]) if rate and is_delta else None
    steps, _, batch, heads, _, _ = queries.shape
    state = trials.of(past) if past else np.zeros((1, batch, kv_num_heads, size, values.shape[-1]))
    state, nothing, ys = trials.jittered(state, 0.0), np.zeros(1), []
    for time in range(steps):
        if kept is not None:
            state = state * kept[time].mT
        update = values[time]
        if rates is not None:
            update = rates[time] * (update - trials.linear(keys[time], state.mT, nothing))
        added = keys[time].mT * update
        state = trials.jittered(state + added, 2 * trials.unit * (np.abs(state[:1]) + np.abs(added[:1])))
        readers = queries[time].reshape(-1, batch, kv_num_heads, heads // kv_num_heads, size)
        ys.append(trials.linear(readers, state.mT, nothing).reshape(len(state), batch, heads, -1))
    y = np.stack(ys, 3) * (scale or 1 / math.sqrt(size)) * current().gain
    return join_heads(trials.bounded(y, query.dtype)), trials.bounded(state, (past or query).dtype)


@microsoft("LinearAttentionGate")
def linear_attention_gate(
    a: Interval, bias: Interval, scale: Interval, b: Interval | None = None
) -> tuple[Interval, ...]:
    decay = rounded(retyped(mul(softplus(summed(stashed(a), bias)), scale), a.dtype))
    return (decay,) if b is None else (decay, sigmoid(b))


@microsoft("CausalConvWithState")
def causal_conv_with_state(
    x: Interval,
    weights: Interval,
    bias: Interval | None = None,
    past: Interval | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Interval, Interval]:
    if ndim != 1 or state_window:
        raise NoOracle("the oracle has causal convolutions only in one dimension, with one state")
    require(activation in ("none", "silu", "swish"), f"{activation} is not an activation of this op")
    channels, shape = weights.shape[0], x.shape

    def first(each: Interval) -> Interval:
        return transpose(reshaped(each, *each.shape[:2], channels), perm=[0, 2, 1]) if channels_last else each

    def back(each: Interval) -> Interval:
        return (
            moved(lambda v: v.mT.reshape(shape[0], v.shape[2], *shape[2:]), each) if channels_last else each
        )

    x, reach = first(x), (weights.shape[2] - 1) * dilation
    past = first(past) if past else Interval.of(np.zeros((shape[0], channels, reach)), x.dtype, verbatim=True)
    joined = concat(past, x, axis=2)
    y = summed(conv(joined, weights, bias, dilations=[dilation], group=channels))
    return back(y if activation == "none" else swish(y)), back(part(joined, np.s_[..., x.shape[2] :]))


@microsoft("GatedAdd")
def gated_add(x: Interval, y: Interval, gate: Interval, projection: Interval | None = None) -> Interval:
    if projection is not None:
        gate = sigmoid(matmul(gate, projection))
    return summed(x, mul(y, gate))


@microsoft("GatedRMSNorm")
def gated_rms_norm(
    x: Interval,
    scale: Interval,
    gate: Interval,
    *,
    activation: str = "silu",
    epsilon: float = float(np.float32(1e-5)),
) -> Interval:
    require(activation in ("silu", "swish", "sigmoid"), f"{activation} is not an activation of this op")
    require(x.shape[-1] % scale.size == 0, "the features do not divide into groups")
    normal = rms_normalization(reshaped(stashed(x), -1, scale.size), stashed(scale), epsilon=epsilon)
    opened = (sigmoid if activation == "sigmoid" else swish)(stashed(gate))
    return rounded(retyped(mul(reshaped(normal, *x.shape), opened), x.dtype))
