"""Both models on one sample: their runs, their alignment, and the converted model's outputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck.align.control_flow import own_name
from onnxcheck.align.refine import align
from onnxcheck.align.signature import Signature
from onnxcheck.align.store import Store
from onnxcheck.align.trace import Trace, draws
from onnxcheck.align.views import View, can_hold, layouts
from onnxcheck.align.walk import Twin, Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.program import WholeModel
from onnxcheck.backends.worker import WHOLE_PATIENCE, Failure, Job
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.errors import InputError
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.goal import Goal, Yardstick
from onnxcheck.jobs.results import advice
from onnxcheck.numerics.distance import distance


@dataclass(frozen=True)
class Aligned:
    walk: Walk
    yardstick: Yardstick
    outputs: dict[str, ir.Value]  # the converted model's, by the original's names

    def decoded(self, results: Mapping[str, Value]) -> dict[str, Value]:
        """The converted model's outputs, from its own names and types to the original's."""
        names = {value: name for name, value in self.walk.converted.outputs.items()}
        decoded = {}
        for name, value in self.outputs.items():
            if names[value] in results:
                view, data = self.walk.guidance.fixed[value].view, results[names[value]]
                if not view.layout or view.layout.converted == data.shape:
                    decoded[name] = view.decode(data)
        return decoded

    def stepwise_outputs(self) -> dict[str, Value]:
        trace = self.walk.converted
        return self.decoded({name: trace[value] for name, value in trace.outputs.items() if value in trace})

    def whole_outputs(self, converted: Loaded) -> dict[str, Value] | Failure:
        """Of the converted model run as users run it, where no random op or Python kernel prevents that."""
        trace = self.walk.converted
        if any(draws(node) or kernel_of(node) for node in converted.model.graph.all_nodes()):
            return trace.breakdown.failure if trace.breakdown else self.stepwise_outputs()
        feeds = {name: trace[value] for name, value in trace.inputs.items()}
        with WholeModel(converted) as whole:
            outcome = trace.worker.run(
                Job(
                    whole.program,
                    feeds,
                    whole=True,
                    patience=WHOLE_PATIENCE,
                    outputs=len(converted.model.graph.outputs),
                )
            )
        if isinstance(outcome, Failure):
            return outcome
        return self.decoded(
            dict(zip(map(name_of, converted.model.graph.outputs), outcome.values, strict=True))
        )


def align_sample(
    models: tuple[Loaded, Loaded], signature: Signature, goal: Goal, pair: Pair, sample: Sample, store: Store
) -> Aligned:
    feeds = sample.feeds
    views = signature.views(feeds, sample.label)
    original = Trace(models[0].model, pair.reference, feeds, store)
    if broken := original.breakdown:
        node, message = broken.node, broken.failure.message
        raise InputError(
            f"{models[0].label}: the reference cannot run the {node.op_type} node {own_name(node)!r}: "
            f"{message}{advice(sample, message)}"
        )
    given = {name_of(signature.inputs[name]): view.encode(feeds[name]) for name, view in views.items()}
    converted = Trace(models[1].model, pair.candidate, given, store, lender=original)

    fixed = {
        converted.inputs[name_of(signature.inputs[name])]: Twin(original.inputs[name], view)
        for name, view in views.items()
    }
    outputs = _matched_outputs(original, converted, signature)
    moved = any(view.layout for view in views.values())
    for name, value in outputs.items():
        fixed[value] = _twin(original, original.outputs[name], converted, value, moved=moved)
    right = {name: original[original.outputs[name]] for name in goal.outputs if name in outputs}
    if not right:
        raise InputError(f"--outputs {goal.outputs[0]}: the converted model has no such output; try --map")
    return Aligned(align(original, converted, fixed), Yardstick(goal, right, feeds), outputs)


def _matched_outputs(original: Trace, converted: Trace, signature: Signature) -> dict[str, ir.Value]:
    """Outputs that only their order told apart go to the one with the closest values."""
    outputs = {name: converted.outputs[name_of(value)] for name, value in signature.outputs.items()}
    open_names = [name for name in outputs if name in signature.guessed]

    def gap(name: str, value: ir.Value) -> float:
        twin = _twin(original, original.outputs[name], converted, value, moved=False)
        return (
            distance(original[twin.original], twin.view.decode(converted[value]))
            if value in converted
            else math.inf
        )

    gaps = [
        (gap(name, outputs[other]), name != other, name, other) for name in open_names for other in open_names
    ]
    matched: dict[str, str] = {}
    for *_, name, other in sorted(gaps):
        if name not in matched and other not in matched.values():
            matched[name] = other
    return {name: outputs[matched.get(name, name)] for name in outputs}


def _twin(original: Trace, ours: ir.Value, converted: Trace, theirs: ir.Value, *, moved: bool) -> Twin:
    """An output may have another layout only if an input has too. Otherwise a Transpose is missing."""
    right, got = original[ours], converted[theirs] if theirs in converted else None  # noqa: SIM401
    dtype = theirs.dtype.numpy() if theirs.dtype else None
    if not isinstance(right, np.ndarray) or dtype is None or not can_hold(dtype, right.dtype):
        return Twin(ours, View())
    if not moved or not isinstance(got, np.ndarray):
        return Twin(ours, View(right.dtype, dtype))
    views = [View(right.dtype, dtype, layout=x) for x in layouts(right.shape, got.shape)]
    return Twin(
        ours, min(views, key=lambda x: distance(right, x.decode(got)), default=View(right.dtype, dtype))
    )
