"""Runs the converted model again node by node, each on the results of those before it.

That is how its sites were judged, so no fusion and no other fault of a larger graph has a part in it.
"""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from onnxcheck.align.flat_graph import results
from onnxcheck.align.sameness import runs_once
from onnxcheck.align.trace import Trace
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.judge.closeness import rounds
from onnxcheck.judge.spread import Noise
from onnxcheck.judge.whole_model import ReplaySide


@dataclass(frozen=True)
class Replayer:
    """Replays the converted model's trace on the candidate, whichever side is asked for."""

    trace: Trace

    def __call__(self, side: ReplaySide, noise: Noise | None) -> dict[str, Value] | None:
        """Returns the model's outputs by name, or None if the run does not get through."""
        trace, graph = self.trace, self.trace.graph
        if noise is None and self._is_recorded:
            return {name: trace[value] for name, value in trace.outputs.items()}
        nodes = [node for node in graph.nodes if node not in graph.loops]
        uses = Counter(
            [*trace.outputs.values(), *(value for node in nodes for value in graph.variables(node))]
        )
        values = {value: trace[value] for value in trace.inputs.values()}
        for node in nodes:
            made = self._run(node, values, noise)
            if made is None:
                return None
            values.update(zip(results(node), made, strict=True))
            for value in graph.variables(node):
                uses[value] -= 1
                if not uses[value]:
                    del values[value]
        return {name: values[value] for name, value in trace.outputs.items()}

    @property
    def _is_recorded(self) -> bool:
        """Whether the trace, which ran in segments, already has what a replay would give."""
        trace = self.trace
        return trace.ran_node_by_node and all(value in trace for value in trace.outputs.values())

    def _run(self, node: ir.Node, values: dict[ir.Value, Value], noise: Noise | None) -> list[Value] | None:
        trace, outputs = self.trace, results(node)
        if runs_once(node):
            return [trace[value] for value in outputs] if all(value in trace for value in outputs) else None
        region = trace.graph.carve([node], outputs)
        made = trace.runner.run(region, values.__getitem__, keep=True)
        if isinstance(made, Failure):
            return None
        if noise is None:
            return made
        return [
            noise.add(data, rounded=rounds(region, value)) for value, data in zip(outputs, made, strict=True)
        ]
