"""Holds what the regions of one sample leave behind for the later stages of `check`."""

from dataclasses import dataclass, field

from onnxcheck.align.store import Store
from onnxcheck.backends.base import Value
from onnxcheck.findings import Symptom
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample


@dataclass
class SampleRun:
    """One sample's way through the regions."""

    number: int  # from 0
    sample: Sample
    store: Store | None = None  # for the outputs, if those of all samples together are too large for memory
    # The results of random ops and Python kernels, for each time that they ran.
    once: dict[Step, list[list[Value]]] = field(default_factory=dict)
    differences: dict[Step, tuple[float, ...]] = field(default_factory=dict)  # accepted, for each output
    zero_signs: dict[Step, Symptom] = field(default_factory=dict)  # see `Judgement.zero_sign`

    _outputs: list[Value] | None = None  # or their keys in the store

    @property
    def outputs(self) -> list[Value] | None:
        """The reference's outputs. They are None unless the run got to the end."""
        store = self.store
        return [store[key] for key in self._outputs] if store and self._outputs else self._outputs

    @outputs.setter
    def outputs(self, values: list[Value]) -> None:
        self._outputs = [self.store.add(value) for value in values] if self.store else values

    def recorded(self) -> dict[str, Value]:
        """Returns the first results of the random ops and Python kernels, by their tensors' names."""
        return {
            name_of(value): data
            for step, results in self.once.items()
            for value, data in zip(step.region.outputs, results[0], strict=True)
        }
