"""What each site's error does to the outputs, when the rest of the model is the original."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir

from onnxcheck.align.trace import Trace, draws
from onnxcheck.align.walk import Site, Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Failure, Worker
from onnxcheck.graph.region import Region
from onnxcheck.jobs.compare.goal import Yardstick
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

    def measure(self, sites: Sequence[Site]) -> dict[Site, float]:
        reference, candidate = self._pair.reference, self._pair.candidate
        workers = [reference, candidate] if reference.spec == candidate.spec else [reference]
        sites = sorted(sites, key=lambda site: self._trace.order[site.original.nodes[-1]])
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                shares = [sites[index :: len(workers)] for index in range(len(workers))]
                return dict(ChainMap(*pool.map(self._measure_share, shares, workers)))
            except BaseException:
                self._pair.interrupt()
                raise

    def _measure_share(self, sites: Sequence[Site], worker: Worker) -> dict[Site, float]:
        impacts, states, size = dict.fromkeys(sites, math.inf), dict[Site, State](), 0
        for site in sites:
            result = _grafted(self._walk, site)
            states[site], size = {site.original.outputs[0]: result}, size + getattr(result, "nbytes", 0)
            if size > _BYTES or site is sites[-1]:
                impacts |= self._carry(states, worker)
                states, size = {}, 0
        return impacts

    def _carry(self, states: dict[Site, State], worker: Worker) -> dict[Site, float]:
        """Leaves out the sites whose error makes a later node fail."""
        trace = self._trace
        for index, nodes in enumerate(self._segments):
            self._tell(index, len(self._segments))
            whole, made = self._region(nodes, index), {x for node in nodes for x in node.outputs}
            for site, state in list(states.items()):
                region = (
                    whole if made.isdisjoint(state) else self._region(_following(trace, nodes, state), index)
                )
                if region.outputs and not state.keys().isdisjoint(region.inputs):
                    given = {x: state[x] if x in state else trace[x] for x in region.inputs}
                    values = trace.run(region, given.__getitem__, keep=region is whole, worker=worker)
                    if isinstance(values, Failure):
                        del states[site]
                        continue
                    state.update(zip(region.outputs, values, strict=True))
                states[site] = {x: data for x, data in state.items() if self._last_read.get(x, -1) > index}
        right = self._yardstick.right
        return {
            site: self._yardstick.error(
                {name: state.get(x, right[name]) for name, x in self._outputs.items()}
            )
            for site, state in states.items()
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
def _grafted(walk: Walk, site: Site) -> Value:
    """The original's tensor with the site's own error, and not that of inputs which arrived quantised."""
    right, (expected, actual) = walk.original[site.original.outputs[0]], walk.results(site)
    if not walk.had_altered_inputs(site) or not is_float(right.dtype) or actual.shape != right.shape:
        return actual
    error = actual - expected
    return np.where(np.isfinite(expected), right + error, right)
