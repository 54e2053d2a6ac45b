"""Runs both models on one sample, and aligns them."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.detours import Detours
from onnxcheck.align.pairing import Pairing
from onnxcheck.align.recording import record
from onnxcheck.align.refine import Referee
from onnxcheck.align.sameness import runs_once
from onnxcheck.align.signature import Signature
from onnxcheck.align.store import Store
from onnxcheck.align.trace import Trace
from onnxcheck.align.views import View
from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.goal import Goal, OutputMeter
from onnxcheck.jobs.compare.original import Original, output_view
from onnxcheck.threads import meanwhile


class ConvertedOutput(NamedTuple):
    """The output of the converted model that stands for one of the original's."""

    name: str
    value: ir.Value
    view: View


@dataclass(frozen=True)
class AlignedSample:
    """Two models on one sample: their alignment, their paired outputs, and the measure of those."""

    alignment: Alignment
    meter: OutputMeter
    outputs: dict[str, ConvertedOutput]  # by the original's names
    swapped: list[ir.Value]  # a result of each converted If whose other branch is the right one

    def decoded(self, results: Mapping[str, Value]) -> dict[str, Value]:
        """Translates the converted model's outputs to the original's names and types, where their shapes fit."""
        return {
            name: output.view.decode(results[output.name])
            for name, output in self.outputs.items()
            if not output.view.layout or output.view.layout.converted == results[output.name].shape
        }

    def encoded(self, results: Mapping[str, Value]) -> dict[str, Value]:
        """Translates outputs of the original to the converted model's names and types."""
        return {
            self.outputs[name].name: self.outputs[name].view.encode(data) for name, data in results.items()
        }


@dataclass(frozen=True)
class Aligner:
    """Runs the original and the converted model, and aligns them."""

    original: Original
    converted: Loaded
    signature: Signature
    pair: Pair
    store: Store
    referee: Referee
    pairing: Pairing | None = None  # the pairs to keep to, in place of a search for them

    def align(self, sample: Sample, goal: Goal) -> AlignedSample:
        """Aligns the models on one sample.

        Raises `InputError` if the original fails, and `Rejected` if only the converted model refuses the inputs.
        """
        with self._recording_ahead(sample) as ahead:
            original = self.original.record(sample, self.store)
            recorded = ahead() if ahead else None
        views = self.signature.views({name: original[value] for name, value in original.inputs.items()})
        detours = Detours()
        alignment, outputs = self._align(original, views, detours, recorded)
        for number in itertools.count() if self.original.is_graph else ():
            if (number >= thresholds.MAX_WALKS and not detours.on_trial) or not detours.learn_from(
                alignment, self.referee
            ):
                break
            alignment, outputs = self._align(original, views, detours)
        branches = alignment.converted.branches
        swapped = [branches[name].nodes[-1].outputs[0] for name in branches if name in detours.swapped]
        right = {name: original[original.outputs[name]] for name in goal.outputs if name in outputs}
        return AlignedSample(alignment, OutputMeter(goal, right, sample.feeds), outputs, swapped)

    def _recording_ahead(self, sample: Sample) -> AbstractContextManager[Callable[[], Trace] | None]:
        """Records the converted model beside the original, unless it needs that one's inputs or its draws."""
        model, worker = self.converted.model, self.pair.candidate
        if not self.original.is_graph or any(map(runs_once, model.graph.all_nodes())):
            return nullcontext()
        return meanwhile(
            lambda: record(model, worker, self.signature.encoded(sample.feeds), self.store), worker.interrupt
        )

    def _align(
        self, original: Trace, views: Mapping[str, View], detours: Detours, recorded: Trace | None = None
    ) -> tuple[Alignment, dict[str, ConvertedOutput]]:
        twins = {
            name_of(self.signature.inputs[name]): Twin(original.inputs[name], view)
            for name, view in views.items()
        }
        given = {name: twin.view.encode(original[twin.original]) for name, twin in twins.items()}
        converted = recorded or record(
            self.converted.model, self.pair.candidate, given, self.store, original, detours.turned
        )
        fixed = {converted.inputs[name]: twin for name, twin in twins.items()} | detours.conditions_in(
            converted
        )

        outputs, moved = {}, any(view.layout for view in views.values())
        for name, converted_name in self.original.pair_outputs(original, converted, self.signature).items():
            value = converted.outputs[converted_name]
            view = output_view(original[original.outputs[name]], converted, value, moved=moved)
            outputs[name] = ConvertedOutput(converted_name, value, view)
            fixed[value] = Twin(original.outputs[name], view)
        return self.original.align(original, converted, fixed, self.referee, self.pairing), outputs
