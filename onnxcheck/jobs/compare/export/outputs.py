"""Pairs the outputs of a file with the tensors that its module returns: by --map, by name, by value and by order."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.export.weights import weights_of
from onnxcheck.align.trace import Trace
from onnxcheck.errors import InputError
from onnxcheck.graph.region import Region
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.export.inputs import simplified
from onnxcheck.jobs.compare.original import output_gap


def pair_outputs(original: Trace, converted: Trace, names: Mapping[str, str]) -> dict[str, str]:
    """Returns, by the names of the file's outputs, those of the module's. Either may have more than the other."""
    paired = {now: was for was, now in names.items() if now in converted.outputs and was in original.outputs}
    for was, now in names.items():
        if now in converted.outputs and now not in paired and now not in converted.inputs:
            raise InputError(
                f"--map {was}={now}: the module has no such output; it has {listed(original.outputs)}"
            )
    # The module's `output.0` is a name of our own making, so it says nothing of the file's `output_0`.
    named = {
        simplified(x): x
        for x in original.outputs
        if x.partition(".")[0] != "output" and x not in paired.values()
    }
    paired = {
        x: named.pop(simplified(x)) for x in converted.outputs if x not in paired and simplified(x) in named
    } | paired

    gaps = []
    for at, (now, value) in enumerate(converted.outputs.items()):
        for place, (was, right) in enumerate(original.outputs.items()):
            if now not in paired and original.store.shape_of(right) == converted.store.shape_of(value):
                gaps.append((output_gap(original[right], converted, value), abs(at - place), now, was))
    for gap, _, now, was in sorted(gaps):
        if gap < thresholds.RELATED_MAX_GAP and now not in paired and was not in paired.values():
            paired[now] = was

    for now in (name for name in converted.outputs if name not in paired):
        left = [was for was in original.outputs if was not in paired.values()]
        alike = [was for *_, other, was in gaps if other == now and was in left]
        may_differ = not paired or len(original.outputs) == len(converted.outputs) or converted.breakdown
        options = alike or (left if may_differ else [])
        for was in options:
            if now not in paired and not _is_another_head(original, converted, paired, was, now):
                paired[now] = was
    return {name: paired[name] for name in converted.outputs if name in paired}


def _is_another_head(
    original: Trace, converted: Trace, paired: Mapping[str, str], was: str, now: str
) -> bool:
    """Tells whether the module makes an output with a matrix of its own, and the file has none of that size there."""
    if not paired:
        return False
    before = _only_behind(original, was, list(paired.values()))
    after = _only_behind(converted, now, list(paired))
    sizes = {x.const_value.size for x in after.constants if x.const_value is not None}
    shared = {
        x for name in paired.values() for x in original.graph.behind(original.outputs[name], ()).constants
    }
    matrices = [data.size for x, data in weights_of(before).items() if data.ndim > 1 and x not in shared]
    return bool(matrices) and sizes.isdisjoint(matrices) and max(sizes, default=0) < math.sqrt(min(matrices))


def _only_behind(trace: Trace, output: str, others: list[str]) -> Region:
    shared: set[ir.Value] = set()
    for name in others:
        shared.update(
            x for node in trace.graph.behind(trace.outputs[name], shared).nodes for x in node.outputs
        )
    return trace.graph.behind(trace.outputs[output], shared)
