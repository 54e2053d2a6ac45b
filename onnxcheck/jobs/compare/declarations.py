"""Finds the false shapes that a converted model declares, and that its runtime happened to let pass."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxcheck.align.alignment import Alignment
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.trace import Trace
from onnxcheck.findings import Finding, Note
from onnxcheck.graph.declarations import Declaration, falsehood, inferred
from onnxcheck.graph.load import Loaded
from onnxcheck.jobs.compare.broken import nodes_in_original

_TOLERATED = (
    "this runtime let it pass, but `onnx.checker` with `full_check` does not, and optimisers trust it"
)


def judge_declarations(
    models: tuple[Loaded, Loaded], alignment: Alignment, sample: int
) -> Finding | Note | None:
    """Returns what there is to say of the first false shape, unless the original declares one too.

    It is a finding if the model is invalid for it whatever its inputs, and a note if only this sample shows it.
    """
    original, converted = models
    false = list(_false_shapes(converted, alignment.converted))
    if not false or any(_false_shapes(original, alignment.original)):
        return None
    truths = inferred(converted.model)
    invalid = [
        (x, words) for x, words in false if converted.declared[own_name(x)].contradicts(truths[own_name(x)])
    ]
    value, words = (invalid or false)[0]
    maker = value.producer()
    nodes = nodes_in_original(models, alignment, own_name(maker)) if maker else []
    if not invalid:
        return Note(
            kind="declaration",
            message=f"the converted model declares a false shape for {own_name(value)!r}",
            nodes=nodes,
        )
    return Finding(
        kind="shape",
        wrong_side="candidate",
        message="the converted model is invalid: it declares a shape that its nodes cannot give",
        nodes=nodes,
        cause=words,
        remarks=[_TOLERATED],
        sample=sample,
    )


def _false_shapes(loaded: Loaded, trace: Trace) -> Iterator[tuple[ir.Value, str]]:
    """Yields each tensor whose rank or fixed sizes are not as declared, with words for that."""
    for value in (value for node in trace.graph.nodes for value in node.outputs):
        declared, shape = loaded.declared.get(own_name(value)), trace.store.shape_of(value)
        if declared is None or shape is None:
            continue
        truth = Declaration(declared.type, ir.Shape(shape))
        if declared.contradicts(truth):
            yield value, falsehood(own_name(value), declared, truth, {})
