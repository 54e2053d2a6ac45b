"""ONNX Runtime's attention ops. The standard Attention and RotaryEmbedding have function bodies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import exact, moved, require, unspecified
from onnxcheck.oracle.ops.activations import parameter, softmax
from onnxcheck.oracle.ops.contrib import microsoft, summed
from onnxcheck.oracle.ops.elementwise import add, mul, sub
from onnxcheck.oracle.ops.indexing import gather
from onnxcheck.oracle.ops.movement import concat, part, pieces, transpose
from onnxcheck.oracle.ops.products import matmul
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle


def _split_heads(x: Interval, heads: int) -> Interval:
    """From [batch, time, heads * size] to [batch, heads, time, size]."""
    require(x.ndim == 3 and x.shape[2] % heads == 0, "the features do not divide into heads")
    return transpose(reshaped(x, *x.shape[:2], heads, x.shape[2] // heads), perm=[0, 2, 1, 3])


def _join_heads(x: Interval) -> Interval:
    batch, heads, time, size = x.shape
    return reshaped(transpose(x, perm=[0, 2, 1, 3]), batch, time, heads * size)


def _unmasked(mask: Interval | None, batch: int, keys: int) -> Array:
    """Which keys each query may see, in a shape that broadcasts to [batch, heads, queries, keys]."""
    given = np.full(batch, keys) if mask is None else exact(mask)
    if given.shape in ((batch,), (2 * batch,)):  # the ends, and then the starts
        ends, starts = np.pad(given, (0, 2 * batch - given.size)).reshape(2, batch, 1, 1, 1)
        return (starts <= np.arange(keys)) & (np.arange(keys) < ends)
    if given.ndim not in (2, 3) or given.shape[-1] != keys:
        raise NoOracle("the oracle does not know this form of mask")
    return given.reshape(len(given), 1, -1, keys) > 0


@microsoft("MultiHeadAttention")
def multi_head_attention(
    query: Interval,
    key: Interval | None = None,
    value: Interval | None = None,
    bias: Interval | None = None,
    mask: Interval | None = None,
    score_bias: Interval | None = None,
    past_key: Interval | None = None,
    past_value: Interval | None = None,
    *shared_buffer: Interval | None,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Interval, Interval, Interval]:
    if key is None or value is None or shared_buffer or (key.ndim == 4 and bias):
        raise NoOracle("the oracle has no attention on packed inputs or shared buffers")
    if bias is not None:
        biases = pieces(bias, [query.shape[2], key.shape[2], value.shape[2]], 0)
        query, key, value = map(add, (query, key, value), biases)
    query, key, value = (x if x.ndim == 4 else _split_heads(x, num_heads) for x in (query, key, value))
    if unidirectional and query.shape[2] != key.shape[2]:
        raise NoOracle("the schema does not say how causal cross attention is aligned")
    if past_key and past_value:
        key, value = concat(past_key, key, axis=2), concat(past_value, value, axis=2)

    (batch, _, queries, size), keys = query.shape, key.shape[2]
    unmasked = _unmasked(mask, batch, keys)
    visible = np.tri(queries, keys, keys - queries, bool) | (not unidirectional)
    penalty = Interval.of(np.where(visible, np.where(unmasked, 0, mask_filter_value), -np.inf), query.dtype)
    scores = matmul(query, transpose(key, perm=[0, 1, 3, 2]))
    scores = summed(mul(scores, parameter(scale or 1 / math.sqrt(size), query)), score_bias, penalty)
    blind = ~(unmasked & visible).any(-1, keepdims=True)
    return (
        _join_heads(unspecified(matmul(softmax(scores), value), blind, "a query that sees no key")),
        key,
        value,
    )


@microsoft("Attention", like=multi_head_attention)
def attention(
    x: Interval,
    weights: Interval,
    bias: Interval | None = None,
    mask: Interval | None = None,
    past: Interval | None = None,
    score_bias: Interval | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    outputs: int,
    **options: Any,
) -> tuple[Interval, ...]:
    query, key, value = pieces(matmul(x, weights), [*qkv_hidden_sizes] or [weights.shape[1] // 3] * 3, 2)
    cached = (part(past, 0), part(past, 1)) if past else ()
    y, key, value = multi_head_attention(query, key, value, bias, mask, score_bias, *cached, **options)
    return (y, moved(lambda *vs: np.stack(vs), key, value)) if outputs > 1 else (y,)


@microsoft("RotaryEmbedding")
def rotary_embedding(
    x: Interval,
    positions: Interval,
    cos: Interval,
    sin: Interval,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Interval:
    if is_packed_batching or scale != 1:
        raise NoOracle("the oracle has no packed or scaled RotaryEmbedding")
    half = rotary_embedding_dim // 2 or cos.shape[1]
    heads = x if x.ndim == 4 else _split_heads(x, num_heads or x.shape[2] // (2 * half))
    at = exact(positions)  # of every token, or of the first
    at = at[:, None] if positions.ndim == 2 else at.item() + np.arange(heads.shape[2])
    cos, sin = (part(gather(table, Interval.of(at)), np.s_[..., :half]) for table in (cos, sin))
    order = np.arange(2 * half).reshape(half, 2).T.ravel() if interleaved else np.arange(2 * half)
    real, imaginary = pieces(part(heads, np.s_[..., order]), [half, half], 3)
    turned = concat(
        sub(mul(real, cos), mul(imaginary, sin)), add(mul(real, sin), mul(imaginary, cos)), axis=3
    )
    result = concat(part(turned, np.s_[..., np.argsort(order)]), part(heads, np.s_[..., 2 * half :]), axis=3)
    return result if x.ndim == 4 else _join_heads(result)
