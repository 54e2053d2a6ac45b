"""What each site's error does to the outputs, when the rest of the model is the original."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir

from onnxcheck.align.trace import Trace, draws
from onnxcheck.align.walk import Span, Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Failure, Worker
from onnxcheck.graph.region import Region
from onnxcheck.jobs.conversion.goal import Yardstick
from onnxcheck.numerics.dtypes import is_float

_BYTES = 128 << 20  # of the results that start together; a few times as much is live

State = dict[ir.Value, Value]  # the tensors that differ from the original's, and are still needed


class Impacts:
    """Many sites go through each segment of the original before the next, so its weights load once for all."""

    def __init__(
        self, walk: Walk, yardstick: Yardstick, pair: Pair, tell: Callable[[int, int], None]
    ) -> None:
        self._walk, self._trace, self._yardstick, self._tell = walk, walk.original, yardstick, tell
        self._pair, trace = pair, walk.original
        self._outputs = {name: trace.outputs[name] for name in yardstick.right}
        self._segments = [
            nodes
            for segment in trace.segments
            if (nodes := [node for node in segment if node not in trace.loops and not draws(node)])
        ]
        self._last_read = {
            value: index
            for index, nodes in enumerate(self._segments)
            for node in nodes
            for value in trace.variables(node)
        } | dict.fromkeys(self._outputs.values(), len(self._segments))

    def measure(self, spans: Sequence[Span]) -> dict[Span, float]:
        reference, candidate = self._pair.reference, self._pair.candidate
        workers = [reference, candidate] if reference.spec == candidate.spec else [reference]
        spans = sorted(spans, key=lambda span: self._trace.order[span.original.nodes[-1]])
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                shares = [spans[index :: len(workers)] for index in range(len(workers))]
                return dict(ChainMap(*pool.map(self._measure_share, shares, workers)))
            except BaseException:
                self._pair.interrupt()
                raise

    def _measure_share(self, spans: Sequence[Span], worker: Worker) -> dict[Span, float]:
        impacts, states, size = dict.fromkeys(spans, math.inf), dict[Span, State](), 0
        for span in spans:
            result = _grafted(self._walk, span)
            states[span], size = {span.original.outputs[0]: result}, size + getattr(result, "nbytes", 0)
            if size > _BYTES or span is spans[-1]:
                impacts |= self._carry(states, worker)
                states, size = {}, 0
        return impacts

    def _carry(self, states: dict[Span, State], worker: Worker) -> dict[Span, float]:
        """Leaves out the sites whose error makes a later node fail."""
        trace = self._trace
        for index, nodes in enumerate(self._segments):
            self._tell(index, len(self._segments))
            whole, made = self._region(nodes, index), {x for node in nodes for x in node.outputs}
            for span, state in list(states.items()):
                region = (
                    whole if made.isdisjoint(state) else self._region(_following(trace, nodes, state), index)
                )
                if region.outputs and not state.keys().isdisjoint(region.inputs):
                    given = {x: state[x] if x in state else trace[x] for x in region.inputs}
                    values = trace.run(region, given.__getitem__, keep=region is whole, worker=worker)
                    if isinstance(values, Failure):
                        del states[span]
                        continue
                    state.update(zip(region.outputs, values, strict=True))
                states[span] = {x: data for x, data in state.items() if self._last_read.get(x, -1) > index}
        right = self._yardstick.right
        return {
            span: self._yardstick.error(
                {name: state.get(x, right[name]) for name, x in self._outputs.items()}
            )
            for span, state in states.items()
        }

    def _region(self, nodes: list[ir.Node], index: int) -> Region:
        needed = [x for node in nodes for x in node.outputs if self._last_read.get(x, -1) > index]
        return self._trace.carve(nodes, needed)


def _following(trace: Trace, nodes: list[ir.Node], state: State) -> list[ir.Node]:
    changed, following = set(state), []
    for node in nodes:
        if not changed.isdisjoint(trace.variables(node)):
            changed.update(node.outputs)
            following.append(node)
    return following


@np.errstate(all="ignore")
def _grafted(walk: Walk, span: Span) -> Value:
    """The original's tensor with the site's own error, and not that of inputs which arrived quantised."""
    right, (expected, actual) = walk.original[span.original.outputs[0]], walk.results(span)
    if not walk.had_altered_inputs(span) or not is_float(right.dtype) or actual.shape != right.shape:
        return actual
    error = actual - expected
    return np.where(np.isfinite(expected), right + error, right)
