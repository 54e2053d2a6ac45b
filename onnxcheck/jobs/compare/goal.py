"""Defines the error that the user cares about: in which outputs, at which positions, and how much is too much."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.signature import listed, show
from onnxcheck.numerics.distance import distance


@dataclass(frozen=True)
class Goal:
    """The options --outputs, --mask and --max-error."""

    outputs: list[str]
    mask: str | None  # an input that is zero at the positions to leave out
    max_error: float | None

    @classmethod
    def of(cls, graph: ir.Graph, outputs: Sequence[str], mask: str | None, max_error: float | None) -> "Goal":
        """Checks the options against the original's graph. No `outputs` means all of them."""
        known = [name_of(value) for value in graph.outputs]
        for name in set(outputs) - set(known):
            raise InputError(
                f"--outputs: the original has no output {name!r}; its outputs are {listed(known)}"
            )
        inputs = [name_of(value) for value in graph.inputs if not value.is_initializer()]
        if mask is not None and mask not in inputs:
            raise InputError(f"--mask: the original has no input {mask!r}; its inputs are {listed(inputs)}")
        return cls(list(outputs or known), mask, max_error)

    def as_options(self, graph: ir.Graph) -> list[str]:
        """Returns the words of a command that has this goal for the original's graph."""
        words = ["--outputs", ",".join(self.outputs)] if len(self.outputs) < len(graph.outputs) else []
        words += [] if self.mask is None else ["--mask", self.mask]
        return words + ([] if self.max_error is None else ["--max-error", str(self.max_error)])


class OutputMeter:
    """Measures outputs against the original's on one sample."""

    def __init__(self, goal: Goal, right: Mapping[str, Value], feeds: Mapping[str, Value]) -> None:
        self.right, self._finds_axis = right, False
        self._kept = None if goal.mask is None else np.asarray(feeds[goal.mask]) != 0
        if self._kept is not None and not any(map(self._is_masked, right.values())):
            shape = show(self._kept.shape)
            raise InputError(f"--mask {goal.mask}: no output's shape begins with the mask's, {shape}")

    def against(self, outputs: Mapping[str, Value]) -> "OutputMeter":
        """Returns a meter for which these outputs, from another run of the original, are the right ones."""
        meter = copy.copy(self)
        meter.right = {name: outputs[name] for name in self.right}
        return meter

    def without_padding(self, mask: Value) -> "OutputMeter":
        """Returns a meter that leaves out the padding of this mask, on whichever axis an output has its tokens."""
        meter = copy.copy(self)
        meter._kept, meter._finds_axis = np.asarray(mask) != 0, True
        return meter

    def errors(self, got: Mapping[str, Value]) -> dict[str, float]:
        """Returns each output's error. It is infinite if the output is missing, or differs in shape or NaN."""
        return {
            name: distance(self._masked(right), self._masked(got[name])) if name in got else math.inf
            for name, right in self.right.items()
        }

    def error(self, got: Mapping[str, Value]) -> float:
        """Returns the error of the worst output."""
        return max(self.errors(got).values())

    def masked_all(self, outputs: Mapping[str, Value]) -> dict[str, Value]:
        """Returns outputs without the positions that --mask leaves out."""
        return {name: self._masked(data) for name, data in outputs.items()}

    def _masked(self, data: Value) -> Value:
        if self._finds_axis and self._kept is not None and isinstance(data, np.ndarray):
            tokens = [axis for axis in range(1, data.ndim) if data.shape[axis] == self._kept.shape[-1]]
            data = np.moveaxis(data, tokens[0], 1) if tokens else data
        return data[self._kept] if self._is_masked(data) else data

    def _is_masked(self, data: Value) -> bool:
        kept = self._kept
        return kept is not None and isinstance(data, np.ndarray) and data.shape[: kept.ndim] == kept.shape
