"""Seeded choices of sizes, axes and values. A case's flavour says which kind of corner it leans into."""

import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

from onnxcheck.numerics.dtypes import Array, is_float, is_integer
from onnxcheck.numerics.interval import span

T = TypeVar("T")
Shape = Sequence[int]

FLAVOURS = {
    "plain": "small tensors of ordinary values",
    "wide": "an axis just below, at or above a vector width",
    "scalar": "the lowest rank, and axes of size 1",
    "empty": "an axis of size 0",
    "ties": "repeated values, zeros and halves",
    "extreme": "integers beyond 2^24 and 2^53 and at their limits, and floats of every size",
    "special": "NaN, infinities and both zeros",
}
_WIDTHS = [width + step for width in (8, 16, 32, 64, 128) for step in (-1, 0, 1)]
_WORDS = ["", "a", "A", "b", "ab", "a b", " Ab  c ", "a,b,,c", "42", "monday"]


class Draw:
    def __init__(self, seed: str, dtype: np.dtype[Any], flavour: str) -> None:
        # Unlike Generator's, the streams of RandomState are the same in every release of NumPy.
        self.random = np.random.RandomState(zlib.crc32(seed.encode()))
        self.dtype, self.flavour = dtype, flavour

    def chance(self, probability: float = 0.5) -> bool:
        return self.random.random_sample() < probability

    def between(self, low: int, high: int) -> int:
        """Both ends included."""
        return low + int(self.random.random_sample() * (high - low + 1))

    def pick(self, *options: T) -> T:
        return options[self.between(0, len(options) - 1)]

    def maybe(self, *options: T) -> T | None:
        """For an attribute or an optional input, so that its default is tested too."""
        return self.pick(*options) if self.chance(0.6) else None

    def flag(self) -> int | None:
        return self.pick(None, 0, 1, 1)

    def several(self, count: int, low: int, high: int) -> list[int]:
        return [self.between(low, high) for _ in range(count)]

    def shuffled(self, count: int) -> list[int]:
        return self.random.permutation(count).tolist()

    def sizes(self, count: int, *, may_be_empty: int | None = None) -> list[int]:
        """The flavour shows in one of them. Only the first `may_be_empty` can be 0; by default, any."""
        if self.flavour == "scalar" or not count:
            return [1] * count
        sizes = [self.pick(1, 2, 2, 3, 3, 4, 5) for _ in range(count)]
        if self.flavour == "empty":
            if may_be_empty != 0:
                sizes[self.between(0, (may_be_empty or count) - 1)] = 0
        elif self.flavour != "plain":  # corner values must reach both the vector loop and its tail
            widths = _WIDTHS if self.flavour == "wide" else _WIDTHS[:9]
            sizes[self.pick(count - 1, self.between(0, count - 1))] = self.pick(*widths)
        return sizes

    def shape(self, lowest: int = 0, highest: int = 4) -> list[int]:
        rank = lowest if self.flavour == "scalar" else self.between(max(lowest, 1), highest)
        return self.sizes(rank)

    def broadcastable(self, shape: Shape) -> list[int]:
        """A shape that broadcasts to this one."""
        if self.chance(0.35):
            return list(shape)
        return [self.pick(size, size, 1) for size in shape[self.between(0, len(shape)) :]]

    def broadcasting(self, count: int) -> list[list[int]]:
        """Shapes that broadcast together."""
        shape = self.shape()
        shapes = [self.broadcastable(shape) for _ in range(count)]
        if self.flavour != "plain":
            shapes[self.between(0, count - 1)] = shape
        return shapes

    def uniform(self, shape: Shape, low: float = -1, high: float = 1, dtype: Any = None) -> Array:
        """The same in every flavour, for operands that must stay in a range."""
        dtype = np.dtype(dtype or self.dtype)
        if is_float(dtype):
            return np.asarray(self.random.uniform(low, high, shape)).astype(dtype)
        lowest, highest = span(dtype)
        low, high = max(int(low), lowest), min(int(high), highest)
        return np.asarray(self.random.randint(low, high + 1, shape, np.int64)).astype(dtype)

    def among(self, shape: Shape, options: Sequence[Any], dtype: Any = None) -> Array:
        chosen = self.random.randint(len(options), size=shape)
        return np.asarray(np.array(options, dtype or self.dtype)[chosen], dtype or self.dtype)

    def values(self, shape: Shape, dtype: Any = None, within: tuple[float, float] | None = None) -> Array:
        """Data in the case's flavour. Only special values leave the range `within`."""
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind in "Ob":
            return self.among(shape, _WORDS if dtype.kind == "O" else [False, True], dtype)
        low, high = within or ((-9, 9) if is_integer(dtype) else (-3, 3))
        values = self.uniform(shape, low, high, dtype)
        if self.flavour == "ties":
            step = 1 if is_integer(dtype) else 0.5
            grid = np.arange(-5, 6) * step
            grid = grid[(grid >= max(low, span(dtype)[0])) & (grid <= min(high, span(dtype)[1]))]
            return self.among(shape, grid.tolist(), dtype) if grid.size else values
        if self.flavour == "special" and is_float(dtype):
            corners = self.among(shape, [0.0, -0.0, -0.0, np.inf, -np.inf, np.nan], np.float32).astype(dtype)
            share = self.pick(0.05, 0.4)  # a few leave most of a reduction's results finite
        elif self.flavour == "extreme" and within is None:
            corners, share = self._extremes(shape, dtype), self.pick(0.2, 0.7)
        else:
            return values
        return np.where(self.random.random_sample(shape) < share, corners, values)

    def _extremes(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        if is_float(dtype):
            info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
            # Beyond the root of the largest number a square overflows, in formulas that the spec allows.
            reach = min(self.pick(7, 60), info.maxexp // 2 - 1)
            sizes = 2.0 ** self.random.uniform(-reach, reach, shape)
            return np.asarray(sizes * self.among(shape, [-1, 1], int)).astype(dtype)
        low, high = span(dtype)
        edges = [sign * (2**bits + 1) for bits in (7, 8, 15, 16, 24, 31, 32, 53) for sign in (1, -1)]
        edges += [low, low + 1, high, high - 1, high // 3, low // 3]
        return self.among(shape, [edge for edge in edges if low <= edge <= high], dtype)
