"""Sets up the `compare` of an export: it pairs the inputs, and gathers the samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir
from msgspec import structs

from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import Pair
from onnxcheck.errors import InputError
from onnxcheck.findings import Report
from onnxcheck.graph.defects import InvalidModel
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import Loaded, ModelSource, label_of, load
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import InputSource, Sample, gather_samples
from onnxcheck.jobs.baseline.option import Settle
from onnxcheck.jobs.compare.broken import of_invalid, report_with_only
from onnxcheck.jobs.compare.export.inputs import InputPairer, Leaves
from onnxcheck.jobs.compare.export.original import ModuleOriginal
from onnxcheck.jobs.compare.export.runner import ExportRunner
from onnxcheck.jobs.compare.export.stand_in import in_declared_types, stand_in
from onnxcheck.jobs.compare.goal import Goal
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.plan import Planner
from onnxcheck.jobs.uncut_model import UncutModel
from onnxcheck.judge.judgement import Policy
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import Array
from onnxcheck.search.code import ExampleSpace

if TYPE_CHECKING:
    from onnxcheck.pytorch.module import Module


@dataclass(frozen=True)
class ExportJob:
    """The arguments of `compare`, for a module."""

    module: "Module"
    inputs: InputSource
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    seed: int
    names: Mapping[str, str]
    outputs: Sequence[str]
    mask: str | None
    max_error: float | None
    pair: Pair
    settings: Settings

    def run(self, converted: ModelSource, started: float, settle: Settle) -> Report:
        """Returns the report, as `settle` leaves it."""
        try:
            file = load(converted)
            if file.mended:
                raise file.mended
        except InvalidModel as invalid:
            return settle(self._on_invalid(label_of(converted), invalid, started), None)
        infer(file.model)
        self._require_known_names(file.model.graph)
        leaves, guessed = self._paired_inputs(file)
        example = self._example(file, leaves)
        original = self._original(file, leaves, example)
        model = original.loaded.model
        is_example_used = example and not (self.inputs or self.dims or self.shapes or self.settings.prompt)
        start = example if is_example_used else self.inputs
        steps = Planner(model, start, self.dims, self.shapes, self.seed, self.settings, [converted]).plan()
        runner = ExportRunner(original, file, guessed, self.pair, self.settings, steps)
        if steps:
            samples = steps.starts()
            runner.rehearse(samples[0])
            steps.require_outputs(original.outputs)
        elif is_example_used:
            samples = [self._as_sample(model, example)]
        else:
            samples = gather_samples(model, self.inputs, dims=self.dims, shapes=self.shapes, seed=self.seed)
            if example:
                runner.rehearse(self._as_sample(model, example))
        space = ExampleSpace(
            model, self.dims, {**self.shapes, **(steps.pinned() if steps else {})}, self.seed, example
        )
        return settle(runner.run(samples, space, started), original.loaded)

    def _as_sample(self, model: ir.Model, example: Mapping[str, Array]) -> Sample:
        [sample] = gather_samples(model, example, seed=self.seed)
        return replace(sample, label="the example", is_example=True)

    def _require_known_names(self, graph: ir.Graph) -> None:
        known = set(map(name_of, (*graph.inputs, *graph.outputs)))
        for was, now in self.names.items():
            if now not in known:
                raise InputError(f"--map {was}={now}: the file has no such input or output")

    def _paired_inputs(self, file: Loaded) -> tuple[Leaves, list[str]]:
        """Returns the pairs, with each tensor that only the module takes under its own name."""
        with UncutModel(file) as model:
            leaves, guessed = InputPairer(self.module, file.model.graph, self.names).pair(
                partial(self._misfit, file, model)
            )
        taken = {*leaves, *leaves.values()}
        return leaves | {name: name for name in self.module.example.tensors if name not in taken}, guessed

    def _misfit(self, file: Loaded, model: UncutModel, leaves: Leaves) -> float:
        """Returns how far the file's best output is from one of the module's, with the example paired this way."""
        example = self._example(file, leaves)
        try:
            [sample] = gather_samples(file.model, example, seed=self.seed)
        except InputError:
            return math.inf
        outcome = self.pair.candidate.run(model.job(sample.feeds, {}))
        if not isinstance(outcome, Outputs):
            return math.inf
        returned = self.module.run(
            {leaf: np.asarray(sample.feeds[name]) for name, leaf in leaves.items()}
        ).values()
        gaps = [
            min((distance(x, np.asarray(y).astype(x.dtype)) for x in returned), default=math.inf)
            for y in outcome.values
        ]
        return sum(min(gap, 1) for gap in gaps) / len(gaps)

    def _example(self, file: Loaded, leaves: Leaves) -> dict[str, Array]:
        held = self.module.example.tensors | self.module.example.numbers
        return in_declared_types(file.model.graph, {name: held[x] for name, x in leaves.items() if x in held})

    def _original(self, file: Loaded, leaves: Leaves, example: Mapping[str, Array]) -> ModuleOriginal:
        module, loaded = self.module, stand_in(file, self.module.label, example)
        if not example and any(leaf.startswith("args.") for leaf in leaves.values()):
            module = module.with_arguments(len(leaves))
        goal = Goal.of(loaded.model.graph, self.outputs, self.mask, self.max_error)
        policy = Policy.of(self.pair, self.settings.atol, self.settings.rtol)
        return ModuleOriginal(module, loaded, leaves, self.names, goal, policy, self.pair.reference)

    def _on_invalid(self, label: str, invalid: InvalidModel, started: float) -> Report:
        empty = Loaded(ir.Model(ir.Graph([], [], nodes=[]), ir_version=0), self.module.label)
        finding = structs.replace(of_invalid(invalid, []), module="")
        return report_with_only([finding], empty, label, self.pair, list[Sample](), started)
