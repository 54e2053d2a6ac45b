"""Defines a trial: inputs that the search proposes, and how far they are from ordinary ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.inputs.samples import Sample
from onnxcheck.numerics.dtypes import Array, is_float_tensor


class Strain(IntEnum):
    """What a trial asks of the model's number types."""

    NONE = 0  # only sizes, masks or integers differ from the sample that it started from
    DEGENERATE = 1  # zeros, ties and the like, at the usual scale
    EXAGGERATED = 2  # values were scaled or moved, so a type may well run out of range


@dataclass(frozen=True, eq=False)
class Trial:
    """One set of inputs for the whole model."""

    feeds: dict[str, Value]
    steps: tuple[str, ...] = ()  # how it was made from a sample, in words
    strain: Strain = Strain.NONE
    scale: float = 1.0  # of its largest value over the sample's
    is_decisive: bool = False  # it is judged node by node, even if the outputs agree
    mask: str | None = None  # an input in which it has made up padding, where results mean nothing

    @property
    def description(self) -> str:
        """The steps, as one phrase."""
        return ", and ".join(self.steps)

    @property
    def excess(self) -> float:
        """By what factor its scale is larger or smaller than the sample's."""
        return max(self.scale, 1 / self.scale)

    def changed(
        self,
        inputs: Mapping[str, Value],
        step: str,
        strain: Strain = Strain.NONE,
        *,
        is_decisive: bool = False,
    ) -> "Trial":
        """Returns a trial with some inputs replaced."""
        scale = self.scale
        if strain is Strain.EXAGGERATED:
            floats = [name for name, data in inputs.items() if is_float_tensor(data)]
            peaks = [(peak(inputs[name]), peak(self.feeds[name])) for name in floats]
            ratios = [now / was for now, was in peaks if now and was]
            scale *= max(ratios, key=lambda ratio: abs(math.log(ratio)), default=1.0)
        steps = (*self.steps, step)
        return Trial(
            self.feeds | dict(inputs), steps, max(strain, self.strain), scale, is_decisive, self.mask
        )

    def as_sample(self) -> Sample:
        """Returns the trial in the form that the jobs run."""
        return Sample(f"the search, with {self.description}", self.feeds.copy, [self.description])


def peak(data: Array) -> float:
    """Returns the largest finite magnitude in a tensor."""
    sizes = np.abs(data.astype(np.float64))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def typical(data: Array) -> float:
    """Returns the power of two that is nearest to the size of a tensor's values, or 1 if all are zero."""
    values = data.astype(np.float64)
    values = values[np.isfinite(values)]
    size = math.sqrt(float(np.square(values).mean())) if values.size else 0.0
    return 2.0 ** round(math.log2(size)) if 0 < size < math.inf else 1.0
