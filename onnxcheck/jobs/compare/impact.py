"""Measures a site's impact: what its error does to the outputs when the rest of the model is the original."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.recording import SEGMENT_BYTES
from onnxcheck.align.region_runner import RegionRunner
from onnxcheck.align.sameness import draws, runs_once
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.region import Region
from onnxcheck.graph.traced import is_traced
from onnxcheck.graph.weights import weight_of
from onnxcheck.jobs.compare.goal import OutputMeter
from onnxcheck.judge.spread import Noise
from onnxcheck.numerics.dtypes import is_float_tensor

_BYTES = 128 << 20  # of the results that start together; a few times as much is live
_NODES = 80  # of a segment; each site has a session of its own for the rest of the one that it is in

State = dict[ir.Value, Value]  # the tensors that differ from the original's, and are still needed
Graft = Callable[[Site], Value]  # gives the tensor that takes the place of a site's result in the original


class ImpactMeter:
    """Runs the rest of the original after each site, with that site's result changed.

    Many sites go through each segment of the original before the next, so its weights load once for all.
    """

    def __init__(
        self, alignment: Alignment, meter: OutputMeter, pair: Pair, tell: Callable[[int, int], None]
    ) -> None:
        self._alignment, self._meter, self._pair, self._tell = alignment, meter, pair, tell
        self._trace, self._graph = alignment.original, alignment.original.graph
        self._outputs = {name: self._trace.outputs[name] for name in meter.right}
        segments = (
            [node for node in segment if node not in self._graph.loops and not draws(node)]
            for segment in self._trace.segments
        )
        self._segments = list(filter(None, segments))
        if self._trace.ran_node_by_node:
            self._segments = list(self._joined(self._segments))
        self._last_read = {
            value: index
            for index, nodes in enumerate(self._segments)
            for node in nodes
            for value in self._graph.variables(node)
        }
        self._last_read |= dict.fromkeys(self._outputs.values(), len(self._segments))

    def of_errors(self, sites: Sequence[Site]) -> dict[Site, float]:
        """Returns the impact of each site's own error. It is infinite if a later node then fails."""
        return self._measure(sites, self._with_own_error)

    def of_zero_signs(self, sites: Sequence[Site]) -> dict[Site, float]:
        """Returns the impact of the signs that each converted site gives its zeros."""
        return self._measure(sites, self._with_zero_signs)

    def of_rounding(self, sites: Sequence[Site]) -> dict[Site, float]:
        """Returns the impact of a few roundings of each site's result, after which every node rounds anew."""
        return self._measure(sites, self._with_rounding)

    def _joined(self, segments: Sequence[list[ir.Node]]) -> Iterator[list[ir.Node]]:
        """Yields longer segments, since few tensors need to come back here."""
        joined, weights = list[ir.Node](), 0
        for nodes in segments:
            weight = weight_of(self._graph.carve(nodes, []))
            is_apart = any(map(runs_once, (*joined[-1:], *nodes)))
            if joined and (is_apart or len(joined) >= _NODES or weights + weight > SEGMENT_BYTES):
                yield joined
                joined, weights = [], 0
            joined, weights = joined + nodes, weights + weight
        yield from filter(None, [joined])

    def _measure(self, sites: Sequence[Site], graft: Graft) -> dict[Site, float]:
        reference, candidate = self._pair.reference, self._pair.candidate
        workers = [reference, candidate] if reference.spec == candidate.spec else [reference]
        sites = sorted(sites, key=lambda site: self._graph.order[site.original.nodes[-1]])
        shares = [sites[index :: len(workers)] for index in range(len(workers))]
        with ThreadPoolExecutor(len(workers)) as pool:
            try:
                return dict(ChainMap(*pool.map(partial(self._measure_share, graft), shares, workers)))
            except BaseException:
                self._pair.interrupt()
                raise

    def _measure_share(self, graft: Graft, sites: Sequence[Site], worker: Worker) -> dict[Site, float]:
        impacts, states, size = dict.fromkeys(sites, math.inf), dict[Site, State](), 0
        for site in sites:
            result = graft(site)
            states[site] = {site.original.outputs[0]: result}
            size += getattr(result, "nbytes", 0)
            if size > _BYTES or site is sites[-1]:
                impacts |= self._carry(states, RegionRunner(worker))
                states, size = {}, 0
        return impacts

    def _carry(self, states: dict[Site, State], runner: RegionRunner) -> dict[Site, float]:
        """Takes states through every segment to the outputs. It leaves out those that make a node fail."""
        for index, nodes in enumerate(self._segments):
            self._tell(index, len(self._segments))
            whole, made = self._region(nodes, index), {value for node in nodes for value in node.outputs}
            for site, state in list(states.items()):
                region = (
                    whole if made.isdisjoint(state) else self._region(self._following(nodes, state), index)
                )
                if region.outputs and not state.keys().isdisjoint(region.inputs):
                    given = {x: state[x] if x in state else self._trace[x] for x in region.inputs}
                    values = runner.run(region, given.__getitem__, keep=region is whole)
                    if isinstance(values, Failure):
                        del states[site]
                        continue
                    state.update(zip(region.outputs, values, strict=True))
                states[site] = {x: data for x, data in state.items() if self._last_read.get(x, -1) > index}
            if not is_traced(whole):
                runner.worker.release()
        return {site: self._meter.error(self._outputs_of(state)) for site, state in states.items()}

    def _outputs_of(self, state: State) -> dict[str, Value]:
        return {name: state.get(value, self._meter.right[name]) for name, value in self._outputs.items()}

    def _region(self, nodes: list[ir.Node], index: int) -> Region:
        needed = [x for node in nodes for x in node.outputs if self._last_read.get(x, -1) > index]
        return self._graph.carve(nodes, needed)

    def _following(self, nodes: list[ir.Node], state: State) -> list[ir.Node]:
        changed, following = set(state), []
        for node in nodes:
            if not changed.isdisjoint(self._graph.variables(node)):
                changed.update(node.outputs)
                following.append(node)
        return following

    @np.errstate(all="ignore")
    def _with_own_error(self, site: Site) -> Value:
        """Returns the original's tensor with the site's own error, and not that of inputs which came quantised."""
        right, (expected, actual) = self._trace[site.original.outputs[0]], self._alignment.results(site)
        if not self._alignment.was_rerun(site) or not is_float_tensor(right) or actual.shape != right.shape:
            return actual
        return np.where(np.isfinite(expected), right + (actual - expected), right)

    def _with_rounding(self, site: Site) -> Value:
        noise = Noise("f32", seed=0, amplitude=thresholds.WITNESS_MIN_UNITS)
        return noise.add(self._trace[site.original.outputs[0]], rounded=False)

    def _with_zero_signs(self, site: Site) -> Value:
        expected, actual = self._alignment.results(site)
        if not isinstance(expected, np.ndarray):
            return actual
        return np.where((expected == 0) & (actual == 0), actual, expected)
