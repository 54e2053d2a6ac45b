"""Runs both models on one sample, and aligns them."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.detours import Detours
from onnxcheck.align.pairing import Pairing
from onnxcheck.align.recording import record
from onnxcheck.align.refine import Referee, align
from onnxcheck.align.signature import Signature
from onnxcheck.align.store import Store
from onnxcheck.align.trace import Trace
from onnxcheck.align.views import View, can_hold, grid_of, layouts
from onnxcheck.align.walk import Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Worker
from onnxcheck.errors import InputError
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.goal import Goal, OutputMeter
from onnxcheck.jobs.results import advice
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import is_float, is_float_tensor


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

    models: tuple[Loaded, Loaded]
    signature: Signature
    pair: Pair
    store: Store
    referee: Referee
    pairing: Pairing | None = None  # the pairs to keep to, in place of a search for them

    def align(self, sample: Sample, goal: Goal) -> AlignedSample:
        """Aligns the models on one sample.

        Raises `InputError` if the original fails, and `Rejected` if only the converted model refuses the inputs.
        """
        original = record_original(self.models[0], self.pair.reference, sample, self.store)
        views = self.signature.views(sample.feeds)
        detours = Detours()
        alignment, outputs = self._align(original, views, detours)
        for number in itertools.count():
            if (number >= thresholds.MAX_WALKS and not detours.on_trial) or not detours.learn_from(
                alignment, self.referee
            ):
                break
            alignment, outputs = self._align(original, views, detours)
        branches = alignment.converted.branches
        swapped = [branches[name].nodes[-1].outputs[0] for name in branches if name in detours.swapped]
        right = {name: original[original.outputs[name]] for name in goal.outputs if name in outputs}
        return AlignedSample(alignment, OutputMeter(goal, right, sample.feeds), outputs, swapped)

    def _align(
        self, original: Trace, views: Mapping[str, View], detours: Detours
    ) -> tuple[Alignment, dict[str, ConvertedOutput]]:
        twins = {
            name_of(self.signature.inputs[name]): Twin(original.inputs[name], view)
            for name, view in views.items()
        }
        given = {name: twin.view.encode(original[twin.original]) for name, twin in twins.items()}
        converted = record(
            self.models[1].model, self.pair.candidate, given, self.store, original, detours.turned
        )
        fixed = {converted.inputs[name]: twin for name, twin in twins.items()} | detours.conditions_in(
            converted
        )

        outputs, moved = {}, any(view.layout for view in views.values())
        for name, converted_name in _matched_outputs(original, converted, self.signature).items():
            value = converted.outputs[converted_name]
            view = _output_view(original[original.outputs[name]], converted, value, moved=moved)
            outputs[name] = ConvertedOutput(converted_name, value, view)
            fixed[value] = Twin(original.outputs[name], view)
        if self.pairing:
            guidance = self.pairing.guidance(original, converted, fixed)
            return Walk.through(original, converted, guidance).alignment, outputs
        return align(original, converted, fixed, self.referee), outputs


def record_original(loaded: Loaded, reference: Worker, sample: Sample, store: Store) -> Trace:
    """Runs the original on a sample. Raises `InputError` if it fails, since there is then nothing to compare with."""
    original = record(loaded.model, reference, sample.feeds, store)
    if original.breakdown:
        node, message = original.breakdown.node, original.breakdown.failure.message
        raise InputError(
            f"{loaded.label}: the reference cannot run the {node.op_type} node {own_name(node)!r}: "
            f"{message}{advice(sample, message)}"
        )
    return original


def _matched_outputs(original: Trace, converted: Trace, signature: Signature) -> dict[str, str]:
    """Pairs the outputs' names. Those that only their order told apart go to the one with the closest values."""
    names = {name: name_of(value) for name, value in signature.outputs.items()}
    guessed = [name for name in names if name in signature.guessed]

    def gap(name: str, other: str) -> float:
        right, value = original[original.outputs[name]], converted.outputs[names[other]]
        if value not in converted:
            return math.inf
        return distance(right, _output_view(right, converted, value, moved=False).decode(converted[value]))

    closest_first = sorted(
        (gap(name, other), name != other, name, other) for name in guessed for other in guessed
    )
    matched: dict[str, str] = {}
    for *_, name, other in closest_first:
        if name not in matched and other not in matched.values():
            matched[name] = other
    return {name: names[matched.get(name, name)] for name in names}


def _output_view(right: Value, converted: Trace, value: ir.Value, *, moved: bool) -> View:
    """Returns the form in which an output holds `right`.

    It may have another layout only if an input has too, which `moved` says. Otherwise a Transpose is missing.
    """
    dtype = value.dtype.numpy() if value.dtype else None
    if (
        isinstance(right, list)
        and right
        and is_float_tensor(right[0])
        and dtype is not None
        and is_float(dtype)
    ):
        return View(right[0].dtype, dtype)
    if not isinstance(right, np.ndarray) or dtype is None or not can_hold(dtype, right.dtype):
        return View()
    grid = grid_of(value) if is_float(dtype) else None
    plain = View(right.dtype, dtype, grid)
    if not moved or value not in converted:
        return plain
    got = converted[value]
    views = [View(right.dtype, dtype, grid, layout) for layout in layouts(right.shape, np.shape(got))]
    return min(views, key=lambda view: distance(right, view.decode(got)), default=plain)
