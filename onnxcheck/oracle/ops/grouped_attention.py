"""Grouped, sparse and paged attention, where each sequence has its own number of cached tokens."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import exact, freed, ints, moved, require, unspecified
from onnxcheck.oracle.ops.attention import (
    UNUSED_CACHE,
    angles_at,
    attended,
    join_heads,
    rotated,
    split_heads,
)
from onnxcheck.oracle.ops.contrib import microsoft
from onnxcheck.oracle.ops.movement import concat, part, pieces, transpose
from onnxcheck.oracle.ops.normalization import rms_normalization
from onnxcheck.oracle.registry import NoOracle

_EPSILON = float(np.float32(1e-6))
_PADDING = "the result for a token that is padding"


@dataclass(frozen=True)
class _Step:
    """Where the tokens of one step lie in their sequences. Arrays have a row for each entry of the batch."""

    totals: Array  # tokens after the step
    counts: Array  # of the step's tokens, those that are not padding
    length: int  # of the step, with its padding

    @classmethod
    def of(cls, totals: Array, counts: Interval | None, length: int) -> "_Step":
        totals = totals.astype(np.int64).reshape(-1, 1)
        most = np.minimum(totals, length)
        valid = most if counts is None else exact(counts).reshape(-1, 1)
        require((totals >= 1).all(), "a sequence has no token")
        require(((valid >= 0) & (valid <= most)).all(), "a step has more tokens than its sequence")
        return cls(totals, valid, length)

    @property
    def positions(self) -> Array:
        """Of each query. Padding stands at the last token."""
        return np.minimum(self.totals - self.counts + np.arange(self.length), self.totals - 1)

    @property
    def padding(self) -> Array:
        """Broadcasts against [batch, heads, queries, anything]."""
        return (np.arange(self.length) >= self.counts)[:, None, :, None]


@dataclass(frozen=True)
class _Cache:
    """The keys or the values before a step, and those that it adds."""

    past: Interval | None
    new: Interval
    step: _Step
    window: int = 0  # if the buffer drops what has left a window of this size

    @property
    def capacity(self) -> int:
        return self.past.shape[2] if self.past else 0

    def dropped(self, count: Array) -> Array:
        """How many of `count` tokens are no longer held. A full buffer drops all that it can spare at once."""
        if not self.window:
            return np.zeros_like(count)
        require(self.window <= self.capacity, "the cache is smaller than its window")
        spare = self.capacity - self.window + 1
        return -(-np.maximum(count - self.capacity, 0) // spare) * spare

    def tokens(self, positions: Array) -> Interval:
        """The tokens at these positions. Where there is none it is zero, whatever the buffer holds there."""
        batch, heads, added, size = self.new.shape
        before = self.step.totals - np.minimum(self.step.counts, added)
        first = self.dropped(before)
        require((before - first <= self.capacity).all(), "the cache is shorter than the lengths say")
        rows = np.where(positions < before, positions - first, self.capacity + positions - before)
        rows = np.where((first <= positions) & (positions < self.step.totals), rows, -1)
        zero = Interval.of(np.zeros((batch, heads, 1, size)), self.new.dtype, verbatim=True)
        held = concat(*filter(None, (self.past, self.new, zero)), axis=2)
        return part(held, (np.arange(batch)[:, None, None], np.arange(heads)[:, None], rows[:, None]))

    def present(self, total: int) -> Interval:
        """The buffer after the step. It grows only if it has no room."""
        size = self.capacity if self.window else max(self.capacity, total)
        positions = self.dropped(self.step.totals) + np.arange(size)
        unused = (positions >= self.step.totals)[:, None, :, None]
        return unspecified(self.tokens(positions), unused, UNUSED_CACHE)


def _heads(
    query: Interval, key: Interval | None, value: Interval | None, heads: int, groups: int
) -> list[Interval]:
    """Query, key and value by head. Without a key, all three are packed into the query."""
    if key is None or value is None:
        return pieces(split_heads(query, heads + 2 * groups), [heads, groups, groups], 1)
    if key.shape[1] not in (0, query.shape[1]):  # with none, a layer reads the cache of another
        raise NoOracle("the oracle has no grouped cross attention")
    return [split_heads(query, heads), split_heads(key, groups), split_heads(value, groups)]


def _turned(x: Interval, cos: Any, sin: Any, positions: Array, interleaved: int) -> Interval:
    require(cos and sin, "rotary embedding needs its tables")
    return rotated(x, angles_at(cos, positions), angles_at(sin, positions), interleaved) if x.size else x


@microsoft("GroupQueryAttention")
def group_query_attention(
    query: Interval,
    key: Interval | None,
    value: Interval | None,
    past_key: Interval | None,
    past_value: Interval | None,
    last_positions: Interval,
    longest: Interval,
    cos: Interval | None = None,
    sin: Interval | None = None,
    position_ids: Interval | None = None,
    score_bias: Interval | None = None,
    sinks: Interval | None = None,
    key_scale: Interval | None = None,
    value_scale: Interval | None = None,
    query_gain: Interval | None = None,
    key_gain: Interval | None = None,
    counts: Interval | None = None,
    *,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = _EPSILON,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Interval, ...]:
    """A window counts the query's own token."""
    if (k_quant_type, v_quant_type) != ("NONE", "NONE"):
        raise NoOracle("the oracle has no quantised cache")
    if local_window_size == 0:
        raise NoOracle("providers do not agree on what a window of 0 is")
    query, key, value = _heads(query, key, value, num_heads, kv_num_heads)
    step, [total] = _Step.of(exact(last_positions) + 1, counts, query.shape[2]), ints(longest)
    require(len(step.totals) == query.shape[0], "each sequence needs one length")
    require((step.totals <= total).all(), "a sequence is longer than total_sequence_length")

    if query_gain and key_gain:
        query = rms_normalization(query, query_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = rms_normalization(key, key_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        at = step.positions if position_ids is None else exact(position_ids)
        if position_ids and not counts and total == step.length:  # a first prompt reads only the first id
            at = at.flat[0] + np.arange(step.length)[None]
        query, key = (_turned(x, cos, sin, at, rotary_interleaved) for x in (query, key))

    window = local_window_size if sliding_window_cache else 0
    keys, values = _Cache(past_key, key, step, window), _Cache(past_value, value, step, window)
    seen, own = np.arange(total if qk_output else step.totals.max()), step.positions[:, None, :, None]
    visible = seen <= own if causal else seen < step.totals[:, None, None]
    if local_window_size > 0:
        visible = visible & (seen > own - local_window_size)
    if sinks is None and smooth_softmax == 1:
        sinks = Interval.of(np.zeros(num_heads), query.dtype)
    biases = [score_bias and part(score_bias, np.s_[..., : seen.size])]
    y, scores, weights = attended(
        query,
        keys.tokens(seen),
        values.tokens(seen),
        visible,
        biases,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
    )
    results = join_heads(unspecified(y, step.padding, _PADDING)), keys.present(total), values.present(total)
    if not qk_output:
        return results
    if qk_output == 1:
        weights = unspecified(moved(np.nan_to_num, scores), ~visible, "the score of a key that is not seen")
    return *results, freed(weights, step.padding | (seen >= step.totals[:, None, None]))


@microsoft("SparseAttention")
def sparse_attention(
    query: Interval,
    key: Interval | None,
    value: Interval | None,
    past_key: Interval,
    past_value: Interval,
    row_starts: Interval,
    columns: Interval,
    longest: Interval,
    totals: Interval,
    cos: Interval | None = None,
    sin: Interval | None = None,
    *,
    do_rotary: int = 0,
    kv_num_heads: int,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sparse_block_size: int,
) -> tuple[Interval, ...]:
    query, key, value = _heads(query, key, value, num_heads, kv_num_heads)
    step, [total] = _Step.of(exact(totals), None, query.shape[2]), ints(longest)
    if do_rotary:
        query, key = (_turned(x, cos, sin, step.positions, rotary_interleaved) for x in (query, key))
    keys, values = _Cache(past_key, key, step), _Cache(past_value, value, step)
    seen, own = np.arange(step.totals.max()), step.positions[:, None, :, None]
    layouts = _block_masks(exact(row_starts), exact(columns))
    layout = np.arange(num_heads)[:, None, None] % len(layouts)
    visible = (seen <= own) & layouts[layout, own // sparse_block_size, seen // sparse_block_size]
    y = attended(query, keys.tokens(seen), values.tokens(seen), visible, scale=scale).result
    return join_heads(unspecified(y, step.padding, _PADDING)), keys.present(total), values.present(total)


def _block_masks(row_starts: Array, columns: Array) -> Array:
    """Square masks from their compressed rows."""
    size = row_starts.shape[1] - 1
    masks = np.zeros((len(row_starts), size, size), bool)
    for mask, starts, kept in zip(masks, row_starts, columns, strict=True):
        mask[np.arange(size).repeat(np.diff(starts)), kept[: starts[-1]]] = True
    return masks


@microsoft("PagedAttention")
def paged_attention(
    query: Interval,
    key: Interval | None,
    value: Interval | None,
    key_pages: Interval,
    value_pages: Interval,
    starts: Interval,
    past_lengths: Interval,
    page_table: Interval,
    cos: Interval | None = None,
    sin: Interval | None = None,
    slots: Interval | None = None,
    sinks: Interval | None = None,
    query_gain: Interval | None = None,
    key_gain: Interval | None = None,
    *scales_and_hints: Interval | None,
    do_rotary: int = 0,
    is_causal: int = 1,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_norm_epsilon: float = _EPSILON,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
) -> tuple[Interval, ...]:
    """The tokens of all sequences lie in one row, and their caches in pages of one pool."""
    key, value = (x and part(x, None) for x in (key, value))
    query, key, value = _heads(part(query, None), key, value, num_heads, kv_num_heads)
    table, page, counts = exact(page_table), key_pages.shape[1], np.diff(exact(starts))
    totals, sequence = exact(past_lengths) + counts, np.arange(counts.size).repeat(counts)
    positions = np.arange(sequence.size) + (totals - exact(starts)[1:])[sequence]
    if (table[np.arange(table.shape[1]) * page < totals[:, None]] < 0).any():
        raise NoOracle("the oracle has no unmapped pages")
    if query_gain and key_gain:
        query = rms_normalization(query, query_gain, epsilon=qk_norm_epsilon)
        key = rms_normalization(key, key_gain, epsilon=qk_norm_epsilon)
    if do_rotary:
        query, key = (_turned(x, cos, sin, positions[None], rotary_interleaved) for x in (query, key))
    written = table[sequence, positions // page] * page + positions % page if slots is None else exact(slots)
    pools = _written(key_pages, key, written), _written(value_pages, value, written)

    results = []
    for pages, total, (first, end) in zip(table, totals, pairwise(ints(starts)), strict=True):
        seen, own = np.arange(total), positions[first:end, None]
        visible = (seen <= own) | (not is_causal)
        if local_window_size > 0:
            visible &= seen > own - local_window_size
        held = (part(pool, (pages[None, seen // page], seen % page)) for pool in pools)
        keys, values = (transpose(x, perm=[0, 2, 1, 3]) for x in held)
        queries = part(query, np.s_[:, :, first:end])
        results.append(
            attended(queries, keys, values, visible, scale=scale, softcap=softcap, sinks=sinks).result
        )
    return part(join_heads(concat(*results, axis=2)), 0), *pools


def _written(pool: Interval, new: Interval, slots: Array) -> Interval:
    """The pool with each new token in its slot. A negative slot drops its token."""

    def write(pages: Array, tokens: Array) -> Array:
        rows = pages.reshape(-1, *pages.shape[2:]).copy()
        rows[slots[slots >= 0]] = tokens[0].swapaxes(0, 1)[slots >= 0]
        return rows.reshape(pages.shape)

    return moved(write, pool, new)
