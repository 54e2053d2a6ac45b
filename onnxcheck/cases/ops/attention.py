"""ONNX Runtime's attention ops, in the phases of a decoder: a prompt, a further chunk, and a single token."""

from typing import Any

import numpy as np

from onnxcheck.cases.draw import Shape
from onnxcheck.cases.generators import generates
from onnxcheck.cases.ops.quantization import scales, zeros
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import Array

FLOATS = ("float32", "float16")
ORDINARY = ("empty", "extreme", "special")  # the flavours to leave out for an op that sums and exponentiates


def _tokens(d: Sketch, shape: Shape) -> Array:
    return d.values(shape, within=(-1.5, 1.5))


def _length(d: Sketch) -> int:
    """Of a sequence. Kernels change their tiling at a few dozen tokens."""
    return d.sizes(1)[0] if d.flavour in ("wide", "scalar") else d.between(2, 6)


def _tables(d: Sketch, positions: int, pairs: int) -> list[Array]:
    angles = np.arange(positions)[:, None] / 100 ** (np.arange(pairs) / pairs)
    return [np.cos(angles).astype(d.dtype), np.sin(angles).astype(d.dtype)]


def _rarely(d: Sketch, *options: Any) -> Any:
    """For one of many features, so that most cases have only a few, and a provider without one takes the rest."""
    return d.pick(*options) if d.chance(0.15) else None


def _score_bias(d: Sketch, batch: int, heads: int, queries: int, keys: int) -> Array:
    return d.uniform([d.pick(1, batch), d.pick(1, heads), queries, keys])


@generates("com.microsoft.GroupQueryAttention", rounds=40, types=FLOATS, without=ORDINARY)
def group_query_attention(d: Sketch) -> None:
    phase, groups, size = d.pick("prompt", "chunk", "token"), d.between(1, 2), d.pick(16, 32, 64)
    batch, heads = 1 if phase == "chunk" else d.between(1, 2), groups * d.between(1, 3)
    length, past = 1 if phase == "token" else _length(d), 0 if phase == "prompt" else _length(d)
    total = past + length
    totals = np.full(batch, total, np.int32)
    totals[1:] -= d.between(0, past or length - 1)  # a shorter sequence, which is padded on the right
    capacity = d.pick(past, past, total + 3)
    caches = [_tokens(d, [batch, groups, capacity, size]) for _ in "kv"]
    projections = [_tokens(d, [batch, length, count * size]) for count in (heads, groups, groups)]
    rotary, window = d.chance(), _rarely(d, 1, 2, max(total // 2, 1), total)
    position_ids = np.tile(np.arange(past, total) + 2, (batch, 1))
    packed: list[Any] = [np.concatenate(projections, 2), None, None]
    d.node(
        *(projections if d.chance() else packed),
        *(caches if capacity or d.chance() else [None, None]),
        totals - 1,
        np.array(total, np.int32),
        *(_tables(d, total + 4, d.pick(size // 2, size // 2, 8)) if rotary else [None, None]),
        _rarely(d, position_ids) if rotary else None,
        _rarely(d, _score_bias(d, batch, heads, length, total)),
        _rarely(d, d.uniform([heads])),
        num_heads=heads,
        kv_num_heads=groups,
        do_rotary=1 if rotary else None,
        rotary_interleaved=d.flag() if rotary else None,
        local_window_size=window,
        scale=d.maybe(0.1, 0.3),
        smooth_softmax=_rarely(d, 1),
        softcap=_rarely(d, 0.5, 2.0),
        outputs=3,
    )


@generates("com.microsoft.PagedAttention", rounds=5, types=["float16"], without=[*ORDINARY, "ties"])
def paged_attention(d: Sketch) -> None:
    (batch, groups, repeats), size, page = d.several(3, 1, 2), d.pick(32, 64), 16
    counts = np.array([d.pick(1, _length(d)) for _ in range(batch)], np.int32)
    pasts = np.array([d.pick(0, d.between(1, 2 * page)) for _ in range(batch)], np.int32)
    longest, rotary = int((counts + pasts).max()), d.chance()
    pages = batch * -(-longest // page)
    d.node(
        *(_tokens(d, [counts.sum(), count * size]) for count in (groups * repeats, groups, groups)),
        *(_tokens(d, [pages, page, groups, size]) for _ in "kv"),
        np.cumsum([0, *counts], dtype=np.int32),
        pasts,
        np.array(d.shuffled(pages), np.int32).reshape(batch, -1),
        *(_tables(d, longest, size // 2) if rotary else []),
        num_heads=groups * repeats,
        kv_num_heads=groups,
        do_rotary=1 if rotary else None,
        rotary_interleaved=d.flag() if rotary else None,
        local_window_size=_rarely(d, 2),
        scale=d.maybe(0.1, 0.3),
        outputs=3,
    )


def _padding_mask(d: Sketch, batch: int, queries: int, keys: int) -> Array:
    """Lengths, or a mask of keys or of pairs. The first key is always seen."""
    if d.chance(0.3):
        return d.uniform([batch], 1, keys, np.int32)
    mask = d.uniform(d.pick([batch, keys], [batch, queries, keys]), 0, 1, np.int32)
    mask[..., 0] = 1
    return mask


@generates("com.microsoft.MultiHeadAttention", rounds=16, types=FLOATS, without=ORDINARY)
def multi_head_attention(d: Sketch) -> None:
    layout = d.pick("self", "self", "cached", "cached", "cross", "by head", "packed", "packed key")
    (batch, heads), size, queries = d.several(2, 1, 3), d.pick(4, 8, 32), d.pick(1, _length(d), _length(d))
    keys = queries if layout in ("self", "cached", "packed") else _length(d)
    past, width = _length(d) * (layout == "cached"), heads * size
    shapes = {
        "by head": [[batch, queries, width], *[[batch, heads, keys, size]] * 2],
        "packed": [[batch, queries, heads, 3, size]],
        "packed key": [[batch, queries, width], [batch, keys, heads, 2, size]],
    }.get(layout, [[batch, queries, width], *[[batch, keys, width]] * 2])
    d.node(
        *[*(_tokens(d, shape) for shape in shapes), None, None][:3],
        d.maybe(d.uniform([3 * width])) if layout in ("self", "cached", "cross") else None,
        d.pick(None, None, _padding_mask(d, batch, queries, past + keys)),
        d.pick(None, None, _score_bias(d, batch, heads, queries, past + keys)),
        *(_tokens(d, [batch, heads, past, size]) for _ in "kv" if past),
        num_heads=heads,
        scale=d.maybe(0.1, 0.3),
        unidirectional=d.flag() if layout in ("self", "cached") else None,
        outputs=3 if past else 1,
    )


@generates("com.microsoft.Attention", rounds=10, types=FLOATS, without=ORDINARY)
def attention(d: Sketch) -> None:
    (batch, heads), size, length = d.several(2, 1, 3), d.pick(4, 8, 32), _length(d)
    past, features = d.pick(0, 0, _length(d)), d.pick(8, 20)
    widths = [heads * size, heads * size, heads * (size if past else d.pick(size, size, 12))]
    d.node(
        _tokens(d, [batch, length, features]),
        d.uniform([features, sum(widths)], -0.5, 0.5),
        d.uniform([sum(widths)]),
        d.pick(None, _padding_mask(d, batch, length, past + length)),
        _tokens(d, [2, batch, heads, past, size]) if past else None,
        None if past else d.pick(None, None, _score_bias(d, batch, heads, length, length)),
        num_heads=heads,
        qkv_hidden_sizes=widths if widths[0] != widths[2] else None,
        scale=d.maybe(0.1, 0.3),
        unidirectional=d.flag(),
        outputs=2 if past else 1,
    )


@generates("com.microsoft.QAttention", rounds=5, types=["float32"], without=ORDINARY)
def quantized_attention(d: Sketch) -> None:
    """Weights have 7 bits, so that no processor's 16-bit sums saturate."""
    (batch, heads), size, length = d.several(2, 1, 3), d.pick(4, 8), _length(d)
    past, width = d.pick(0, 0, _length(d)), heads * size
    columns = d.pick([], [3 * width])
    d.node(
        d.uniform([batch, length, width], 0, 255, np.uint8),
        d.uniform([width, 3 * width], -63, 63, np.int8),
        d.uniform([3 * width]),
        scales(d, size=0.01),
        scales(d, columns, 0.005),
        d.maybe(_padding_mask(d, batch, length, past + length)),
        zeros(d, dtype=np.uint8),
        d.maybe(np.zeros(columns, np.int8)),
        _tokens(d, [2, batch, heads, past, size]) if past else None,
        num_heads=heads,
        unidirectional=d.flag(),
        outputs=2 if past else 1,
    )


@generates("com.microsoft.RotaryEmbedding", rounds=6, types=FLOATS, without=["empty"])
def rotary_embedding(d: Sketch) -> None:
    (batch, length, pairs), heads = d.sizes(3), d.between(1, 3)
    turned = d.maybe(d.between(1, pairs))
    d.node(
        d.values(d.pick([batch, length, heads * 2 * pairs], [batch, heads, length, 2 * pairs])),
        d.pick([d.between(0, 3)], d.uniform([batch, length], 0, length + 2, np.int64)),
        *_tables(d, length + 3, turned or pairs),
        interleaved=d.flag(),
        num_heads=turned and heads,
        rotary_embedding_dim=turned and 2 * turned,
    )


@generates("com.microsoft.LinearAttention", rounds=10, types=FLOATS, without=ORDINARY)
def linear_attention(d: Sketch) -> None:
    rule = d.pick("linear", "gated", "delta", "gated_delta")
    (batch, states), length, size, width = d.several(2, 1, 2), _length(d), d.pick(4, 16), d.pick(4, 8)
    heads = d.pick(states, 2 * states, 1)
    keys = d.uniform([batch, length, states, size], dtype=np.float64)
    keys /= np.linalg.norm(keys, axis=3, keepdims=True)  # or else the delta rule diverges
    d.node(
        _tokens(d, [batch, length, heads * size]),
        keys.reshape(batch, length, -1).astype(d.dtype),
        _tokens(d, [batch, length, states * width]),
        d.maybe(d.uniform([batch, states, size, width])),
        d.uniform([batch, length, states * d.pick(1, size)], -1, 0) if "gated" in rule else None,
        d.uniform([batch, length, d.pick(1, states)], 0, 1) if "delta" in rule else None,
        q_num_heads=heads,
        kv_num_heads=states,
        scale=d.maybe(0.3, 1.0),
        update_rule=rule,
        outputs=2,
    )
