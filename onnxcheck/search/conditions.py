"""States what tensors must hold for a sample to exercise something, and measures how far a sample is from that.

A distance of 0 means that the condition is met, and an infinite one that its tensors were not computed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxcheck.numerics.dtypes import Array

#: The smallest float64 above zero, with which a closed interval leaves out its end.
ABOVE_ZERO = math.ulp(0.0)

#: Gives a tensor's data by its name, or None if this sample did not compute it.
Read = Callable[[str], Array | None]


@dataclass(frozen=True, eq=False)
class Within:
    """Some element of `tensor - minus` lies from `low` to `high`. `minus` is a constant, or a tensor's name."""

    tensor: str
    low: float = -math.inf
    high: float = math.inf
    minus: Array | str | None = None

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that it reads."""
        return [self.tensor, self.minus] if isinstance(self.minus, str) else [self.tensor]

    @np.errstate(all="ignore")
    def margins(self, read: Read) -> Array | None:
        """Returns `tensor - minus`."""
        data = read(self.tensor)
        other = read(self.minus) if isinstance(self.minus, str) else self.minus
        if data is None or (other is None and self.minus is not None):
            return None
        try:
            return np.asarray(data.astype(np.float64) - (0 if other is None else other.astype(np.float64)))
        except ValueError:  # a loop's iterations come flattened, and no longer broadcast
            return None

    @np.errstate(all="ignore")
    def distance(self, read: Read) -> float:
        """Returns the distance of the closest element."""
        margins = self.margins(read)
        if margins is None:
            return math.inf
        outside = np.fmax(self.low - margins, margins - self.high)
        return max(float(np.fmin.reduce(outside, axis=None, initial=math.inf)), 0.0)


@dataclass(frozen=True, eq=False)
class Faint:
    """No element of a tensor is larger than `size`, and not all are zero."""

    tensor: str
    size: float

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that it reads."""
        return [self.tensor]

    def distance(self, read: Read) -> float:
        """Returns by how much the largest element is too large."""
        data = read(self.tensor)
        peak = 0.0 if data is None else float(np.abs(data.astype(np.float64)).max(initial=0))
        return max(peak - self.size, 0.0) if peak > 0 else math.inf


@dataclass(frozen=True, eq=False)
class Altered:
    """A node's result differs from its input."""

    tensor: str
    result: str

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that it reads."""
        return [self.tensor, self.result]

    def distance(self, read: Read) -> float:
        """Returns 0 or 1, since nothing says how close the node is to having an effect."""
        before, after = read(self.tensor), read(self.result)
        return math.inf if before is None or after is None else float(np.array_equal(before, after))


@dataclass(frozen=True, eq=False)
class Joint:
    """Each of several conditions holds, or without `every`, one of them does."""

    parts: tuple["Condition", ...]
    every: bool

    @property
    def tensors(self) -> list[str]:
        """The names of the tensors that it reads."""
        return [name for part in self.parts for name in part.tensors]

    def distance(self, read: Read) -> float:
        """Returns the sum of the parts' distances, or the least of them."""
        distances = [part.distance(read) for part in self.parts]
        return sum(distances) if self.every else min(distances)


Condition = Within | Faint | Altered | Joint


def intervals_in(condition: Condition) -> list[Within]:
    """Returns the parts of a condition that one element can meet."""
    if isinstance(condition, Joint):
        return [each for part in condition.parts for each in intervals_in(part)]
    return [condition] if isinstance(condition, Within) else []
