"""Lays the sites of one alignment over other inputs, in a few sessions that last.

A step of a decoder has the sites of the step before. Finding them again, and running each node alone, would take
a hundred times as long as the step.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.control_flow import scalar
from onnxcheck.align.flat_graph import results
from onnxcheck.align.sameness import runs_once
from onnxcheck.align.store import Store
from onnxcheck.backends.base import Value
from onnxcheck.backends.batches import weight_of
from onnxcheck.backends.outcome import Failure
from onnxcheck.graph.batch import Batch
from onnxcheck.graph.region import Region, subgraphs
from onnxcheck.numerics.distance import distance

_BATCH_BYTES = 64 << 20  # of weights, which are copied once more while a session loads


class Stencil:
    """The pairs and the sites of an alignment, without its tensors."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment, graph = alignment, alignment.original.graph
        segments = alignment.original.segments
        self._segments = [
            graph.carve(nodes, [x for node in nodes for x in results(node)]) for nodes in segments
        ]
        # With every tensor inside, since the judges look at those.
        running = [site for site in alignment.sites.values() if not site.copied]
        self._batches = [Batch([self._exposed(site) for site in group]) for group in _by_weight(running)]

    def weights(self) -> tuple[int, int]:
        """Returns the bytes that the sessions of each side hold. A weight counts once for each that reads it."""
        converted = (region for batch in self._batches for region in batch.regions)
        return sum(map(weight_of, self._segments)), sum(map(weight_of, converted))

    @staticmethod
    def fits(alignment: Alignment) -> bool:
        """Tells whether an alignment can hold for other sizes, and all its nodes can run in a batch."""
        traces, sites = (alignment.original, alignment.converted), alignment.sites.values()
        if any(subgraphs(node) or runs_once(node) for trace in traces for node in trace.graph.nodes):
            return False
        return not any(site.failure or site.is_exported or site.view.layout for site in sites)

    def over(self, feeds: Mapping[str, Value], store: Store) -> Alignment | None:
        """Returns the alignment for the original's inputs. It is None if a model fails or takes another branch."""
        known = self._alignment
        original, converted = (replace(trace, store=store) for trace in (known.original, known.converted))
        alignment = Alignment(original, converted, known.twins)
        for name, value in original.inputs.items():
            store[value] = feeds[name]
        for segment in self._segments:
            values = original.runner.run(segment, original.__getitem__, keep=True)
            if isinstance(values, Failure):
                return None
            for value, data in zip(segment.outputs, values, strict=True):
                store[value] = data
        if not all(self._run(alignment, batch) for batch in self._batches):
            return None
        if not self._keeps_its_branches(alignment):
            return None
        alignment.sites = {value: self._measured(alignment, site) for value, site in known.sites.items()}
        return alignment

    def _exposed(self, site: Site) -> Region:
        nodes = (node for node in site.converted.nodes if node not in self._alignment.converted.graph.folded)
        return replace(site.converted, outputs=tuple(x for node in nodes for x in results(node) if x.type))

    def _run(self, alignment: Alignment, batch: Batch) -> bool:
        outcome = alignment.converted.runner.run_batch(batch, alignment.given)
        if isinstance(outcome, Failure):
            return False
        for region, values in zip(batch.regions, outcome, strict=True):
            for value, data in zip(region.outputs, values, strict=True):
                alignment.remember(value, data)
        return True

    def _keeps_its_branches(self, alignment: Alignment) -> bool:
        """A converted condition that is in no site cannot be seen, so it counts as changed."""
        for branch in alignment.original.branches.values():
            if bool(scalar(alignment.original[branch.condition])) != branch.then:
                return False
        for branch in alignment.converted.branches.values():
            is_known = branch.condition in alignment.twins or branch.condition in alignment.keys
            if not is_known or bool(scalar(alignment.given(branch.condition))) != branch.then:
                return False
        return True

    def _measured(self, alignment: Alignment, site: Site) -> Site:
        if site.copied:
            return site
        if alignment.altered_inputs(site):
            again = alignment.original.runner.run(
                site.original, alignment.inputs(site).__getitem__, keep=True
            )
            if isinstance(again, Failure):
                return replace(site, error=math.inf)
            alignment.original.store[site.original] = again[0]
        return replace(site, error=distance(*alignment.results(site)))


def _by_weight(sites: Sequence[Site]) -> Iterator[list[Site]]:
    group, size = list[Site](), 0
    for site in sites:
        weight = weight_of(site.converted)
        if group and size + weight > _BATCH_BYTES:
            yield group
            group, size = [], 0
        group.append(site)
        size += weight
    yield from filter(None, [group])
