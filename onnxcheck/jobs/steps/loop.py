"""Defines a loop of steps, and the one whose state the user names with --feedback."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.inputs.samples import Sample
from onnxcheck.search.space import Feeds


class Loop(ABC):
    """One run of steps from one start."""

    #: How many steps it has.
    count: int
    #: A line for each input that the user did not give.
    generated: list[str]
    #: The outputs from which it makes the next step.
    needs: list[str]

    @abstractmethod
    def first(self) -> dict[str, Value]:
        """Returns the inputs of step 0."""

    @abstractmethod
    def following(self, step: int, feeds: Feeds, outputs: Feeds) -> dict[str, Value]:
        """Returns the inputs of a step, from the reference's inputs and outputs in the step before."""

    @abstractmethod
    def state(self, feeds: Feeds, outputs: Feeds) -> dict[str, Value]:
        """Returns those inputs of the next step that a side takes from its own last one."""


@dataclass
class FeedbackLoop(Loop):
    """A stream. Each step reads the next sample, or the last one again. State that was not given starts at zero."""

    samples: Sequence[Sample]
    feedback: Mapping[str, str]  # from outputs to inputs
    count: int

    def __post_init__(self) -> None:
        self.needs = list(self.feedback)
        self._zeroed = [name for name in self.feedback.values() if name not in self.samples[0].given]
        others = (x for x in self.samples[0].generated if x.partition(" ")[0] not in self._zeroed)
        self.generated = [*others, *(f"{name}: zeros, and then the step before" for name in self._zeroed)]

    def first(self) -> dict[str, Value]:
        """Returns the first sample, with its state."""
        feeds = self.samples[0].feeds
        return feeds | {name: np.zeros_like(feeds[name]) for name in self._zeroed if name in feeds}

    def following(self, step: int, feeds: Feeds, outputs: Feeds) -> dict[str, Value]:
        """Returns the next sample, with the state."""
        return self.samples[min(step, len(self.samples) - 1)].feeds | self.state(feeds, outputs)

    def state(self, feeds: Feeds, outputs: Feeds) -> dict[str, Value]:
        """Returns the outputs that are fed back."""
        return {name: outputs[output] for output, name in self.feedback.items() if output in outputs}
