"""ONNX Runtime's multi-head attention and position ops. The standard ones have function bodies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import exact, freed, hull, ints, moved, require, rounded, unspecified
from onnxcheck.oracle.ops import transcendental
from onnxcheck.oracle.ops.activations import parameter, softmax
from onnxcheck.oracle.ops.contrib import microsoft, summed
from onnxcheck.oracle.ops.elementwise import add, div, mul, retyped, sub
from onnxcheck.oracle.ops.movement import concat, part, pieces, transpose
from onnxcheck.oracle.ops.products import matmul
from onnxcheck.oracle.ops.quantization import matmul_integer_to_float
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle, Unspecified

UNUSED_CACHE = "what a cache holds beyond its tokens"
_ROTARY_BASE = 10000.0  # of an Attention that turns its heads itself


def split_heads(x: Interval, heads: int) -> Interval:
    """From [batch, time, heads * size] to [batch, heads, time, size]."""
    require(x.ndim == 3 and x.shape[2] % heads == 0, "the features do not divide into heads")
    return transpose(reshaped(x, *x.shape[:2], heads, x.shape[2] // heads), perm=[0, 2, 1, 3])


def join_heads(x: Interval) -> Interval:
    batch, heads, time, size = x.shape
    return reshaped(transpose(x, perm=[0, 2, 1, 3]), batch, time, heads * size)


def rotated(x: Interval, cos: Interval, sin: Interval, interleaved: int) -> Interval:
    """Turns the leading pairs of each head. `cos` and `sin` have an angle for each, and broadcast over heads."""
    half = cos.shape[-1]
    require(2 * half <= x.shape[3], "there are more angles than a head has pairs")
    order = np.arange(2 * half).reshape(half, 2).T.ravel() if interleaved else np.arange(2 * half)
    real, imaginary = pieces(part(x, np.s_[..., order]), [half, half], 3)
    turned = concat(
        sub(mul(real, cos), mul(imaginary, sin)), add(mul(real, sin), mul(imaginary, cos)), axis=3
    )
    return concat(part(turned, np.s_[..., np.argsort(order)]), part(x, np.s_[..., 2 * half :]), axis=3)


def angles_at(table: Interval, positions: Array) -> Interval:
    """The rows of a table of sines or cosines for [batch, time] positions, with an axis for the heads."""
    require(((positions >= 0) & (positions < table.shape[0])).all(), "a position is beyond the rotary tables")
    return part(table, positions[:, None])


class Attended(NamedTuple):
    result: Interval  # [batch, heads, queries, size]
    scores: Interval  # [batch, heads, queries, keys], as Softmax gets them
    weights: Interval  # as it leaves them


def attended(
    query: Interval,
    key: Interval,
    value: Interval,
    visible: Array,
    biases: Sequence[Interval | None] = (),
    *,
    scale: float = 0.0,
    softcap: float = 0.0,
    sinks: Interval | None = None,
) -> Attended:
    """Attention on [batch, heads, time, size], where neighbouring query heads may share keys and values.

    A head's sink is the score of one more key, whose value is zero.
    """
    current().fused = True
    scores = _by_group(query, transpose(key, perm=[0, 1, 3, 2]))
    scores = mul(scores, parameter(scale or 1 / math.sqrt(query.shape[3]), query))
    if softcap > 0:
        cap = parameter(softcap, query)
        scores = mul(transcendental.tanh(div(scores, cap)), cap)
    scores = moved(lambda v: np.where(visible, v, -np.inf), summed(scores, *biases))
    if sinks is None:
        weights = _weights(scores)
    else:
        column = moved(lambda v: np.broadcast_to(v.reshape(-1, 1, 1), (*scores.shape[:3], 1)), sinks)
        weights = part(_weights(concat(scores, column, axis=3)), np.s_[..., :-1])
    return Attended(_by_group(weights, value), scores, weights)


def _weights(scores: Interval) -> Interval:
    """Softmax, also of scores whose bounds are wide, as after a product with int8 inputs.

    Dividing bounded powers by their bounded sum would then overflow, and leave every result free. But a weight
    is least where its own score is lowest and all others are highest, and the reverse.
    """
    if not (scores.radius > 1).any():
        return softmax(scores)
    nominal = softmax(Interval.of(scores.value, scores.dtype))

    def weight(own: Array, others: Array) -> Array:
        edge = np.full((*others.shape[:-1], 1), -np.inf)
        before = np.logaddexp.accumulate(np.concatenate([edge, others[..., :-1]], -1), -1)
        after = np.logaddexp.accumulate(np.concatenate([edge, others[..., :0:-1]], -1), -1)[..., ::-1]
        return 1 / (1 + np.exp(np.logaddexp(before, after) - own))

    lo, hi = weight(scores.lo, scores.hi), weight(scores.hi, scores.lo)
    result = Interval.between(nominal.value, lo, hi, scores.dtype).widened(nominal.radius)
    return freed(result, scores.free.any(-1, keepdims=True))


def _by_group(a: Interval, b: Interval) -> Interval:
    """The product of each head of `a` with the head of `b` that its group shares."""
    (batch, heads, rows, terms), groups = a.shape, b.shape[1]
    require(heads % groups == 0, "the query heads do not divide into groups")
    product = matmul(reshaped(a, batch, groups, heads // groups * rows, terms), b)
    return reshaped(product, batch, heads, rows, b.shape[3])


def _unmasked(mask: Interval | None, batch: int, queries: int, keys: int) -> Array:
    """Which keys each query may see, in a shape that broadcasts to [batch, heads, queries, keys]."""
    given = np.full(batch, keys) if mask is None else exact(mask)
    if given.shape in ((batch,), (2 * batch,)):  # the ends, and then the starts
        ends, starts = np.pad(given, (0, 2 * batch - given.size)).reshape(2, batch, 1, 1, 1)
        return (starts <= np.arange(keys)) & (np.arange(keys) < ends)
    if given.ndim == 4:  # a square for the longest sequence
        return given[:, :, keys - queries : keys, :keys] > 0
    if given.ndim not in (2, 3) or given.shape[-1] != keys:
        raise NoOracle("the oracle does not know this form of mask")
    return given.reshape(len(given), 1, -1, keys) > 0


def _unpacked(
    query: Interval, key: Interval | None, value: Interval | None, bias: Interval | None, heads: int
) -> list[Interval]:
    """Query, key and value with their biases, by head, from any of MultiHeadAttention's layouts."""

    def members(packed: Interval) -> list[Interval]:
        batch, time, _, count, size = packed.shape
        return [reshaped(part(packed, np.s_[:, :, :, i]), batch, time, heads * size) for i in range(count)]

    if key is None:
        require(query.ndim == 5, "a query without a key must be packed")
        xs = members(query)
    elif value is None:
        require(key.ndim == 5, "a key without a value must be packed")
        xs = [query, *members(key)]
    else:
        xs = [query, key, value]
    if bias is not None:
        biases = pieces(bias, [x.shape[2] if x.ndim == 3 else heads * x.shape[3] for x in xs], 0)
        if any(x.ndim == 4 and each.value.any() for x, each in zip(xs, biases, strict=True)):
            raise Unspecified("the schema does not say whether cached keys and values get their bias")
        xs = [add(x, each) if x.ndim == 3 else x for x, each in zip(xs, biases, strict=True)]
    return [x if x.ndim == 4 else split_heads(x, heads) for x in xs]


def _appended(past: Interval, new: Interval, length: Interval | None) -> tuple[Interval, Interval]:
    """All tokens, and the cache that holds them. With a `length`, `past` is a buffer with room to spare."""
    if length is None:
        return (tokens := concat(past, new, axis=2)), tokens
    [start] = ints(length)
    end = start + new.shape[2]
    require(start >= 0 and end <= past.shape[2], "the cache has no room for the new tokens")
    tokens = concat(part(past, np.s_[:, :, :start]), new, axis=2)
    return tokens, concat(
        tokens, unspecified(part(past, np.s_[:, :, end:]), end < past.shape[2], UNUSED_CACHE), axis=2
    )


def _along_beams(tokens: Interval, sources: Interval, new: int) -> Interval:
    """Reads each cached token from the beam that `sources`, [batch, beams, capacity], names."""
    (rows, heads, count, _), beams = tokens.shape, sources.shape[1]
    own = np.arange(rows)[:, None]
    named = own - own % beams + exact(sources).reshape(rows, -1)[:, :count]
    chosen = np.where(np.arange(count) < count - new, named, own)
    return part(tokens, (chosen[:, None], np.arange(heads)[:, None], np.arange(count)))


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
    past_length: Interval | None = None,
    beams: Interval | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Interval, ...]:
    query, key, value = _unpacked(query, key, value, bias, num_heads)
    (batch, _, queries, _), new, present = query.shape, key.shape[2], (key, value)
    if unidirectional and queries != new:
        raise NoOracle("the schema does not say how causal cross attention is aligned")
    if past_key and past_value:
        (key, keys_held), (value, values_held) = (
            _appended(past_key, key, past_length),
            _appended(past_value, value, past_length),
        )
        present = keys_held, values_held
        if beams:
            key, value = _along_beams(key, beams, new), _along_beams(value, beams, new)

    keys = key.shape[2]
    unmasked = _unmasked(mask, batch, queries, keys)
    visible = np.tri(queries, keys, keys - queries, bool) | (not unidirectional)
    penalty = mask and Interval.of(np.where(unmasked, 0, mask_filter_value), query.dtype)
    y, scores, _ = attended(query, key, value, visible, [score_bias, penalty], scale=scale)
    y = unspecified(y, ~(unmasked & visible).any(-1, keepdims=True), "a query that sees no key")
    return join_heads(y), *present, freed(scores, ~(unmasked & visible))


def _self_attention(
    projected: Interval,
    mask: Interval | None = None,
    past: Interval | None = None,
    score_bias: Interval | None = None,
    past_length: Interval | None = None,
    *,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> tuple[Interval, ...]:
    """What follows the projection in Attention and QAttention."""
    sizes = [*qkv_hidden_sizes] or [projected.shape[2] // 3] * 3
    query, key, value = (split_heads(x, num_heads) for x in pieces(projected, sizes, 2))
    require(past_length or not past_present_share_buffer, "a shared buffer needs the length of its past")
    past_length = past_length if past_present_share_buffer else None
    if do_rotary:
        first = ints(past_length)[0] if past_length else past.shape[3] if past else 0
        cos, sin = _fixed_angles(first, query, rotary_embedding_dim or query.shape[3])
        query, key = rotated(query, cos, sin, 0), rotated(key, cos, sin, 0)
    past_key, past_value = (part(past, 0), part(past, 1)) if past else (None, None)
    y, key, value, _ = multi_head_attention(
        *(query, key, value, None, mask, score_bias, past_key, past_value, past_length),
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (y, moved(lambda *vs: np.stack(vs), key, value)) if outputs > 1 else (y,)


def _fixed_angles(first: int, like: Interval, width: int) -> tuple[Interval, Interval]:
    """The cosines and sines of GPT-NeoX, which a backend computes in float32 from a power and a quotient."""
    positions = first + np.arange(like.shape[2])[:, None]
    angles = rounded(
        Interval.of(positions / _ROTARY_BASE ** (np.arange(0, width, 2) / width), np.float32), 16
    )
    cos, sin = (rounded(retyped(f(angles), like.dtype)) for f in (transcendental.cos, transcendental.sin))
    return cos, sin


@microsoft("Attention", like=_self_attention)
def attention(
    x: Interval, weights: Interval, bias: Interval | None = None, *others: Any, **options: Any
) -> tuple[Interval, ...]:
    return _self_attention(summed(matmul(x, weights), bias), *others, **options)


@microsoft("QAttention", like=_self_attention)
def quantized_attention(
    x: Interval,
    weights: Interval,
    bias: Interval,
    x_scale: Interval,
    weight_scale: Interval,
    mask: Interval | None = None,
    x_zero: Interval | None = None,
    weight_zero: Interval | None = None,
    past: Interval | None = None,
    **options: Any,
) -> tuple[Interval, ...]:
    current().fused = True
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask, past, **options)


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
    """A packed batch is one long sequence with a position for each token, and needs nothing of its own."""
    if scale != 1:
        raise Unspecified("the schema does not say what RotaryEmbedding scales")
    half = rotary_embedding_dim // 2 or cos.shape[1]
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * half))
    at = exact(positions)  # of every token, or of the first
    at = at if positions.ndim == 2 else at.item() + np.arange(heads.shape[2])[None]
    cos, sin = (part(angles_at(table, at), np.s_[..., :half]) for table in (cos, sin))
    result = rotated(heads, cos, sin, interleaved)
    return result if x.ndim == 4 else join_heads(result)


@microsoft("RelativePositionBias")
def relative_position_bias(
    table: Interval, queries: Interval, keys: Interval, *, is_bidirectional: int = 0, max_distance: int
) -> Interval:
    """T5's buckets: one for each short distance, and then logarithmic. The table is stored by column."""
    count, heads = table.shape
    ahead = np.arange(ints(keys)[0]) - np.arange(ints(queries)[0])[:, None]
    each_way = count // 2 if is_bidirectional else count
    distance, short = np.abs(ahead) if is_bidirectional else np.maximum(-ahead, 0), each_way // 2
    steps = np.log(np.maximum(distance, short) / short) / np.log(max_distance / short) * (each_way - short)

    def bias(nudge: float) -> Interval:
        far = np.minimum(short + (steps * (1 + nudge)).astype(int), each_way - 1)
        bucket = np.where(distance < short, distance, far) + each_way * is_bidirectional * (ahead > 0)
        return part(reshaped(table, 1, heads, count), np.s_[:, :, bucket])

    # At the edge of a bucket, the rounding of two logarithms in float32 decides.
    result = hull(bias(2.0**-20), bias(-(2.0**-20)))
    current().straddled |= not result.is_exact
    return result
