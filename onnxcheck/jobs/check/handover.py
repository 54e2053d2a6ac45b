"""Defines what passes between a RunOn node and the code that runs its region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from onnxcheck.numerics.dtypes import Array

RunOnSide = Literal["reference", "candidate", "skipped", "random", "python"]


@dataclass(frozen=True)
class Call:
    """A RunOn node's attributes."""

    index: int
    side: RunOnSide
    region: str
    constants: int
    reference: str
    candidate: str
    atol: float | None
    rtol: float | None


@dataclass(frozen=True)
class Reply:
    """What a region's RunOn nodes pass on."""

    values: Sequence[Array]
    message: str | None = None  # of the region's finding, for ParallelCheck to log or fail with


Handler = Callable[[Call, Sequence[Array]], Reply]
