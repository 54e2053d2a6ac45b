"""Defines what `compare` needs of an original, and meets that for an ONNX model. `export` does so for PyTorch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.deployed import as_deployed
from onnxcheck.align.pairing import Pairing
from onnxcheck.align.recording import record
from onnxcheck.align.refine import Referee, align
from onnxcheck.align.signature import Signature
from onnxcheck.align.store import Store
from onnxcheck.align.trace import Trace
from onnxcheck.align.views import View, can_hold, grid_of, layouts
from onnxcheck.align.walk import Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.worker import Worker
from onnxcheck.errors import InputError
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.uncut import UncutSample
from onnxcheck.jobs.results import advice
from onnxcheck.jobs.steps.sides import Stepper, stepping
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import is_float, is_float_tensor
from onnxcheck.search.scout import Side


class Original(ABC):
    """The model that a converted one should equal."""

    #: The graph by whose inputs, outputs and nodes the options and the report go.
    loaded: Loaded
    #: Whether that graph is what runs. If not, its branches, constants and limits say nothing of the original.
    is_graph: bool

    @abstractmethod
    def record(self, sample: Sample, store: Store) -> Trace:
        """Runs a sample. Raises `InputError` if that fails, since there is then nothing to compare with."""

    @abstractmethod
    def pair_outputs(self, original: Trace, converted: Trace, signature: Signature) -> dict[str, str]:
        """Returns, by their names in `original.outputs`, the converted outputs that stand for them."""

    @abstractmethod
    def align(
        self,
        original: Trace,
        converted: Trace,
        fixed: dict[ir.Value, Twin],
        referee: Referee,
        pairing: Pairing | None,
    ) -> Alignment:
        """Pairs the tensors of two traces, given the `fixed` pairs, and those of a `pairing` if there is one."""

    @abstractmethod
    def run_uncut(self, trace: Trace, *, deployed: bool = False) -> Mapping[str, Value] | Failure:
        """Returns the outputs as users get them on a trace's sample. `deployed` is with the optimiser on."""

    @abstractmethod
    def as_side(self) -> Side:
        """Returns what a search runs."""

    @abstractmethod
    def stepping(self) -> AbstractContextManager[Stepper]:
        """Returns what runs the steps of a loop."""


class OnnxOriginal(Original):
    """An ONNX model, which runs on the reference backend."""

    is_graph = True

    def __init__(self, loaded: Loaded, reference: Worker) -> None:
        self.loaded, self._reference = loaded, reference

    def record(self, sample: Sample, store: Store) -> Trace:
        """Runs the model in segments."""
        trace = record(self.loaded.model, self._reference, sample.feeds, store)
        if trace.breakdown:
            node, message = trace.breakdown.node, trace.breakdown.failure.message
            raise InputError(
                f"{self.loaded.label}: the reference cannot run the {node.op_type} node {own_name(node)!r}: "
                f"{message}{advice(sample, message)}"
            )
        return trace

    def pair_outputs(self, original: Trace, converted: Trace, signature: Signature) -> dict[str, str]:
        """Follows the signature. Outputs that only their order told apart go to the one with the closest values."""
        names = {name: name_of(value) for name, value in signature.outputs.items()}
        guessed = [name for name in names if name in signature.guessed]

        def gap(name: str, other: str) -> float:
            return output_gap(original[original.outputs[name]], converted, converted.outputs[names[other]])

        closest_first = sorted(
            (gap(name, other), name != other, name, other) for name in guessed for other in guessed
        )
        matched: dict[str, str] = {}
        for *_, name, other in closest_first:
            if name not in matched and other not in matched.values():
                matched[name] = other
        return {name: names[matched.get(name, name)] for name in names}

    def align(
        self,
        original: Trace,
        converted: Trace,
        fixed: dict[ir.Value, Twin],
        referee: Referee,
        pairing: Pairing | None,
    ) -> Alignment:
        """Walks once with the pairing, or else searches for pairs."""
        if pairing:
            return Walk.through(original, converted, pairing.guidance(original, converted, fixed)).alignment
        return align(original, converted, fixed, referee)

    def run_uncut(self, trace: Trace, *, deployed: bool = False) -> Mapping[str, Value] | Failure:
        """Runs the model again, since what a trace holds can depend on where it was cut."""
        optimiser = as_deployed(self._reference) if deployed else nullcontext()
        with UncutSample(self.loaded, trace) as model, optimiser:
            outcome = model.run_once(self._reference)
        return outcome if isinstance(outcome, Failure) else model.named(outcome)

    def as_side(self) -> Side:
        """Returns the model on the reference."""
        return Side(self.loaded, self._reference)

    def stepping(self) -> AbstractContextManager[Stepper]:
        """Returns the model on the reference, in one session."""
        return stepping(self.loaded, self._reference)


def output_gap(right: Value, converted: Trace, value: ir.Value) -> float:
    """Returns how far a converted output is from one of the original's."""
    if value not in converted:
        return math.inf
    return distance(right, output_view(right, converted, value, moved=False).decode(converted[value]))


def output_view(right: Value, converted: Trace, value: ir.Value, *, moved: bool) -> View:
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
