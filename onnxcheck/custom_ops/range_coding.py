"""TensorFlow's RangeEncode and RangeDecode, byte for byte.

A row of `cdf` gives symbol s the interval [row[s], row[s + 1]) out of 2**precision. The coder's state is an
interval of 32-bit numbers, which each symbol narrows; when it gets down to 16 bits, a 16-bit word goes out.
"""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from onnxcheck.custom_ops.registry import onnx_op
from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import Array

MAX_SYMBOLS = 2**28  # any bytes decode to any length, so only a limit catches an absurd `shape`
COMPILE_FROM = 500_000  # symbols; on fewer, Python finishes before numba has loaded
_CHUNK = 1 << 16
_WORD, _FULL = 1 << 16, 1 << 32


@onnx_op("RangeEncode", outputs=[np.uint8])
def range_encode(
    data: Array, cdf: Array, *, precision: int, ending: Literal["classic", "short"] = "classic"
) -> Array:
    if data.dtype != np.int16:
        raise InputError(f"`data` must be int16, not {data.dtype}")
    if ending not in ("classic", "short"):
        raise InputError(f"`ending` must be classic or short, not {ending!r}")
    _check_cdf(cdf, data.shape, precision)
    symbols, table, width = _plain(data), _plain(cdf), cdf.shape[-1]
    words = np.empty(data.size + 1, np.uint16)  # a symbol writes at most one
    encode, low, size, count = _runner(_encode, data.size), 0, _FULL, 0
    for start, rows in _rows(cdf, data.shape):
        chunk = symbols[start : start + rows.size]
        done, low, size, count = encode(chunk, rows, table, width, precision, words, low, size, count)
        if done < rows.size:
            symbol = int(chunk[done])
            why = "has probability 0 in `cdf`" if 0 <= symbol < width - 1 else f"is outside 0..{width - 2}"
            raise InputError(f"`data`: the symbol {symbol} at {_position(start + done, data.shape)} {why}")
    return _finish(words, low, size, count, ending == "short")


def _encode(
    symbols: Any,
    rows: Any,
    table: Any,
    width: int,
    precision: int,
    words: Any,
    low: int,
    size: int,
    count: int,
) -> tuple[int, int, int, int]:
    """Returns how many symbols were valid, and the new state."""
    for index in range(len(symbols)):
        symbol = symbols[index]
        if not 0 <= symbol < width - 1:
            return index, low, size, count
        at = rows[index] * width + symbol
        begin, end = size * table[at] >> precision, size * table[at + 1] >> precision
        if begin == end:
            return index, low, size, count
        low, size = low + begin, end - begin
        if low >= _FULL:  # carry into the words already written
            low, last = low - _FULL, count - 1
            while words[last] == _WORD - 1:
                words[last] = 0
                last -= 1
            words[last] += 1
        if size <= _WORD:
            words[count] = low >> 16
            low, size, count = (low & _WORD - 1) << 16, size << 16, count + 1
    return len(symbols), low, size, count


def _finish(words: Array, low: int, size: int, count: int, short: bool) -> Array:
    """Ends on a number in the interval that takes few bytes, since the decoder reads zeros past the end."""
    if low + size > _FULL:  # take the pending carry, which turns trailing 0xFFFF words into zeros
        count -= 1
        while words[count] == _WORD - 1:
            count -= 1
        last = int(words[count]) + 1
    elif short and (byte := -(-low >> 24)) << 24 < low + size:
        last = byte << 8
    else:
        last = -(-low >> 16)
    words[count] = last
    return words[: count + 1].astype(">u2").view(np.uint8)[: 2 * count + (last > 0) + (last & 0xFF > 0)]


@onnx_op("RangeDecode", outputs=[np.int16])
def range_decode(encoded: Array, shape: Array, cdf: Array, *, precision: int) -> Array:
    if encoded.dtype != np.uint8 or encoded.ndim != 1:
        raise InputError(f"`encoded` must be a uint8 vector, not {encoded.dtype}{list(encoded.shape)}")
    if shape.dtype not in (np.int32, np.int64) or shape.ndim != 1:
        raise InputError(f"`shape` must be an int32 or int64 vector, not {shape.dtype}{list(shape.shape)}")
    dims = shape.tolist()
    if min(dims, default=0) < 0 or math.prod(n or 1 for n in dims) > MAX_SYMBOLS:
        raise InputError(f"`shape` {dims} is negative, or holds over {MAX_SYMBOLS:,} symbols")
    symbols = decode_prefix(encoded, dims, cdf, precision)
    if symbols.size < math.prod(dims):
        raise InputError(f"`encoded` is corrupt: no symbol of `cdf` fits at {_position(symbols.size, dims)}")
    return symbols.reshape(dims)


def decode_prefix(encoded: Array, dims: Sequence[int], cdf: Array, precision: int) -> Array:
    """The symbols in row-major order, up to the first place where none fits."""
    _check_cdf(cdf, dims, precision)
    symbols = np.empty(math.prod(dims), np.int16)
    words = np.pad(encoded, (0, 4 + encoded.size % 2)).view(">u2").astype(np.uint16)  # ends in a zero word
    table, width = _plain(cdf), cdf.shape[-1]
    # A table from each of the 2**precision values to its symbol, where it is no larger than the data.
    lookup = np.empty(0, np.uint16)
    if (cdf.size // width) << precision <= symbols.size:
        counts = np.diff(cdf.reshape(-1, width), append=1 << precision)
        lookup = np.repeat(np.tile(np.arange(width, dtype=np.uint16), len(counts)), counts.ravel())
    decode = _runner(_decode, symbols.size)
    state = [int(words[0]) << 16 | int(words[1]), _FULL, 2]
    for start, rows in _rows(cdf, dims):
        chunk = symbols[start : start + rows.size]
        done, *state = decode(chunk, rows, table, width, precision, lookup, words, *state)
        if done < rows.size:
            return symbols[: start + done]
    return symbols


def _decode(
    symbols: Any, rows: Any, table: Any, width: int, precision: int, lookup: Any, words: Any,
    offset: int, size: int, count: int,
) -> tuple[int, int, int, int]:  # fmt: skip
    """Returns how many symbols were found, and the new state. `offset` is from the interval's bottom."""
    for index in range(len(symbols)):
        row = rows[index] * width
        value = ((offset + 1 << precision) - 1) // size
        if len(lookup):
            symbol = lookup[(rows[index] << precision) + value] + 0
        else:  # the last entry that is at most `value`
            symbol, span = 0, width
            while span > 1:
                half = span >> 1
                symbol += half * (table[row + symbol + half] <= value)
                span -= half
        if symbol == width - 1:
            return index, offset, size, count
        symbols[index] = symbol
        begin, end = size * table[row + symbol] >> precision, size * table[row + symbol + 1] >> precision
        offset, size = offset - begin, end - begin
        if size <= _WORD:
            offset, size, count = offset << 16 | words[min(count, len(words) - 1)], size << 16, count + 1
    return len(symbols), offset, size, count


def cdf_from_probabilities(probabilities: Array, precision: int) -> Array:
    """An int32 CDF along the last axis that ends at 2**precision, and in which every symbol can be coded."""
    _check_precision(precision)
    weights = np.asarray(probabilities, np.float64)
    count = weights.shape[-1] if weights.ndim else 0
    if not 1 <= count <= 1 << precision:
        raise InputError(
            f"`probabilities` has {count} symbols, but `precision` {precision} codes 1 to {1 << precision}"
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any(axis=-1).all()):
        raise InputError("`probabilities` must be finite and not negative, and no row may be all zero")
    sums = np.cumsum(weights / weights.max(axis=-1, keepdims=True), axis=-1)
    ends = np.rint(sums / sums[..., -1:] * ((1 << precision) - count)) + np.arange(1, count + 1)
    return np.insert(ends, 0, 0, axis=-1).astype(np.int32)


def _check_precision(precision: int) -> None:
    if not 1 <= precision <= 16:
        raise InputError(f"`precision` must be from 1 to 16, not {precision}")


def _check_cdf(cdf: Array, dims: Sequence[int], precision: int) -> None:
    _check_precision(precision)
    fits = cdf.ndim == len(dims) + 1 and all(n in (1, own) for n, own in zip(cdf.shape, dims, strict=False))
    if cdf.dtype != np.int32 or not fits or not 2 <= cdf.shape[-1] <= 2**15 + 1:
        raise InputError(
            f"`cdf` must be int32, with the data's sizes {list(dims)} or 1 in their place, "
            f"then 2 to 32,769 entries; it is {cdf.dtype}{list(cdf.shape)}"
        )
    for wrong, why in (
        (cdf[..., 0] != 0, "does not start at 0"),
        ((cdf[..., 1:] < cdf[..., :-1]).any(axis=-1), "decreases"),
        (cdf[..., -1] > 1 << precision, f"ends above 2**precision = {1 << precision}"),
    ):
        if wrong.any():
            raise InputError(f"`cdf`: the row at {_position(int(np.argmax(wrong)), wrong.shape)} {why}")


def _position(flat: int, dims: Sequence[int]) -> list[int]:
    return [int(k) for k in np.unravel_index(flat, dims)]


def _rows(cdf: Array, dims: Sequence[int]) -> Iterator[tuple[int, Array]]:
    """Each element's row of `cdf`, in chunks with their starts, so that nothing is broadcast in full."""
    rows = np.broadcast_to(np.arange(math.prod(cdf.shape[:-1])).reshape(cdf.shape[:-1]), dims)
    start = 0
    chunk: Any
    for chunk in np.nditer(rows, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=_CHUNK):
        yield start, np.array(chunk)
        start += chunk.size


def _plain(array: Array) -> Array:
    """A flat copy in the one form that the loops take: aligned, writable, and with no stated byte order."""
    return array.astype(array.dtype.type, order="C").ravel()


def _runner(loop: Callable[..., Any], symbols: int) -> Callable[..., Any]:
    if symbols >= COMPILE_FROM and importlib.util.find_spec("numba"):
        return _compiled(loop)
    # A memoryview yields Python integers, which are faster than NumPy's and cannot overflow.
    return lambda *arguments: loop(*(x.data if isinstance(x, np.ndarray) else x for x in arguments))


@functools.cache
def _compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    import numba

    return numba.njit(loop, cache=True, nogil=True)
