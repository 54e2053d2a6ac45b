"""oneDNN's memory layouts, parsed from their names.

A name lists the axes from the outermost to the innermost. A capital marks an axis that is cut into blocks,
and the blocks follow: `nChw8c` holds channels in groups of 8, padded with zeros to a whole group.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import Array

# The logical order of the axes: vectors, activations, weights, and oneDNN's generic tags.
_ALPHABETS = ("x", "ncdhw", "goidhw", "abcdefghijkl")
MAX_PADDING = 2**28  # cells; more can only come from a mistyped block size


class Layout(NamedTuple):
    """Pad `dims` to `padded`, reshape to `split` and transpose by `order`, and you have the buffer."""

    dims: tuple[int, ...]
    padded: tuple[int, ...]
    split: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.padded)

    def pack(self, logical: Array) -> Array:
        if self.padded != self.dims:
            logical = np.pad(logical, [(0, p - d) for p, d in zip(self.padded, self.dims, strict=True)])
        return logical.reshape(self.split).transpose(self.order).ravel()

    def unpack(self, buffer: Array) -> Array:
        """A view where the layout has no blocks. Padding is dropped unread."""
        split = buffer.reshape([self.split[k] for k in self.order]).transpose(np.argsort(self.order))
        return split.reshape(self.padded)[tuple(map(slice, self.dims))]


def parse_layout(name: str, dims: Sequence[int], argument: str = "layout") -> Layout:
    """`dims` are in logical order. Errors call the name `argument`."""
    match = re.fullmatch(r"([a-zA-Z]+)((?:[1-9][0-9]{0,8}[a-z]){0,12})", name)
    outer = match[1] if match else ""
    blocks = [(letter, int(size)) for size, letter in re.findall(r"(\d+)(.)", match[2] if match else "")]
    letters = outer.lower()
    alphabet = next((a for a in _ALPHABETS if set(letters) <= set(a)), None)
    blocked = {letter.lower() for letter in outer if letter.isupper()}
    if not match or not alphabet or len(set(letters)) < len(letters) or blocked != {b[0] for b in blocks}:
        raise InputError(f"`{argument}` {name!r} is not a layout, such as nhwc, oihw, nChw8c or OIhw4i16o4i")
    if len(dims) != len(letters) or min(dims) < 0:
        raise InputError(f"`dims` must be {len(letters)} sizes for `{argument}` {name!r}, not {list(dims)}")

    padded, parts = [], []  # a part is (its position in the buffer, its length)
    for letter, length in zip(sorted(letters, key=alphabet.index), dims, strict=True):
        inner = [(len(outer) + k, size) for k, (of, size) in enumerate(blocks) if of == letter]
        block = math.prod(size for _, size in inner)
        count = -(-length // block)
        padded.append(count * block)
        parts += [(letters.index(letter), count), *inner]
    if math.prod(length or 1 for _, length in parts) - math.prod(dims) > MAX_PADDING:
        raise InputError(
            f"`{argument}` {name!r} with `dims` {list(dims)} needs over {MAX_PADDING:,} cells of padding"
        )
    order = sorted(range(len(parts)), key=parts.__getitem__)
    return Layout(tuple(dims), tuple(padded), tuple(length for _, length in parts), tuple(order))
