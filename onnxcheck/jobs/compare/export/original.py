"""Meets what `compare` needs of an original for a PyTorch module."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.export.sites import ExportAligner
from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.align.flat_graph import FlatGraph
from onnxcheck.align.pairing import Pairing
from onnxcheck.align.refine import Referee
from onnxcheck.align.region_runner import RegionRunner
from onnxcheck.align.signature import Signature
from onnxcheck.align.store import Store
from onnxcheck.align.trace import Trace
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.worker import Worker
from onnxcheck.errors import InputError, UserCodeError
from onnxcheck.graph.load import Loaded
from onnxcheck.inputs.samples import Sample
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.export.inputs import Leaves
from onnxcheck.jobs.compare.export.outputs import pair_outputs
from onnxcheck.jobs.compare.goal import Goal
from onnxcheck.jobs.compare.original import Original
from onnxcheck.jobs.results import advice
from onnxcheck.jobs.steps.sides import Stepper
from onnxcheck.judge.judgement import Policy
from onnxcheck.localize.export.history import History
from onnxcheck.search.scout import Side
from onnxcheck.search.space import Feeds

if TYPE_CHECKING:
    from onnxcheck.pytorch.module import Module


@dataclass(eq=False)
class ModuleOriginal(Original):
    """A module, which runs in this process. The first sample that is aligned counts as its example."""

    module: "Module"
    loaded: Loaded
    leaves: Leaves
    names: Mapping[str, str]  # of --map
    goal: Goal
    policy: Policy
    reference: Worker
    is_graph: bool = False
    # What the example has shown.
    outputs: dict[str, str] = field(default_factory=dict)  # the module's, by the names of the file's
    returned: list[str] = field(default_factory=list)  # all of the module's
    history: History | None = None

    def record(self, sample: Sample, store: Store) -> Trace:
        """Runs the module, and gives its inputs the file's names."""
        trace = ModuleTrace(FlatGraph({}), RegionRunner(self.reference), store)
        try:
            self.module.record(self._as_leaves(sample.feeds), trace)
        except UserCodeError as error:
            raise UserCodeError(f"{error}{advice(sample, '')}") from error.__cause__
        if not trace.outputs:
            raise InputError(f"{self.module.label}: the module returns no tensor")
        trace.inputs = {
            name: trace.inputs[leaf] for name, leaf in self.leaves.items() if leaf in trace.inputs
        }
        return trace

    def pair_outputs(self, original: Trace, converted: Trace, signature: Signature) -> dict[str, str]:
        """Pairs them on the example, and gives the module's outputs the file's names."""
        if not self.outputs:
            self.outputs, self.returned = (
                pair_outputs(original, converted, self.names),
                list(original.outputs),
            )
        if self.outputs.keys().isdisjoint(self.goal.outputs):
            raise InputError(
                f"--outputs {self.goal.outputs[0]}: the module returns no such tensor; try --map"
            )
        if lacking := [name for name in self.outputs.values() if name not in original.outputs]:
            raise InputError(
                f"{self.module.label}: on some inputs, the module does not return {listed(lacking)}"
            )
        original.outputs = {name: original.outputs[own] for name, own in self.outputs.items()}
        return {name: name for name in self.outputs}

    def align(
        self,
        original: Trace,
        converted: Trace,
        fixed: dict[ir.Value, Twin],
        referee: Referee,
        pairing: Pairing | None,
    ) -> Alignment:
        """Pairs the tensors by their values, with the example's pairs as guesses."""
        assert isinstance(original, ModuleTrace)
        guesses, unit = self.history.pairs if self.history else {}, self.policy.unit(np.float32)
        alignment = ExportAligner(referee, guesses, unit, self.policy.has_tolerances).align(
            original, converted, fixed
        )
        self.history = self.history or History.of(original, alignment, referee)
        return alignment

    def run_uncut(self, trace: Trace, *, deployed: bool = False) -> Mapping[str, Value]:
        """Returns the recorded outputs, since recording cuts nothing."""
        return {name: trace[value] for name, value in trace.outputs.items()}

    def as_side(self) -> Side:
        """Returns the module as code."""
        return Side(self.loaded, self.reference, code=self._run)

    def stepping(self) -> AbstractContextManager[Stepper]:
        """Returns the module, whose outputs the example must have paired."""
        return nullcontext(self._step)

    def _run(self, feeds: Feeds) -> Feeds | None:
        outputs = self._step(feeds)
        return None if isinstance(outputs, Failure) else outputs

    def _step(self, feeds: Feeds) -> Feeds | Failure:
        try:
            returned = self.module.run(self._as_leaves(feeds))
        except UserCodeError as error:
            return Failure("error", str(error))
        if lacking := [name for name in self.outputs.values() if name not in returned]:
            return Failure("error", f"the module does not return {listed(lacking)}")
        return {name: returned[own] for name, own in self.outputs.items()}

    def _as_leaves(self, feeds: Feeds) -> dict[str, Value]:
        return {leaf: feeds[name] for name, leaf in self.leaves.items() if name in feeds}
