"""Lays the sites of one alignment over other inputs, in a few sessions that last.

A further sample, or a step of a decoder, has the sites of the one before. Finding them again, and running each
node alone, would take many times as long as the model.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.control_flow import scalar
from onnxcheck.align.flat_graph import results
from onnxcheck.align.sameness import runs_once
from onnxcheck.align.store import Store
from onnxcheck.align.trace import Trace
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.graph.batch import Batch, may_be_merged
from onnxcheck.graph.region import Region, subgraphs
from onnxcheck.graph.weights import weight_of
from onnxcheck.threads import meanwhile

_BATCH_BYTES = 64 << 20  # of weights, which are copied once more while a session loads


class Stencil:
    """The pairs and the sites of an alignment, without its tensors.

    With `runs_converted`, the converted model also runs on its own results, as it does for its first trace.
    """

    def __init__(self, alignment: Alignment, *, runs_converted: bool = False) -> None:
        self._alignment = alignment
        self._original = _segments_of(alignment.original)
        self._converted = _segments_of(alignment.converted) if runs_converted else []
        running = [site for site in alignment.sites.values() if not site.copied]
        together = [site for site in running if not _may_skip_a_rounding(site)]
        self._batches = [Batch(list(map(self._exposed, group))) for group in _by_weight(together)]
        graph = alignment.converted.graph
        apart = (node for site in filter(_may_skip_a_rounding, running) for node in site.converted.nodes)
        self._batches += [
            Batch([graph.carve([node], results(node))])
            for node in dict.fromkeys(apart)
            if node not in graph.folded
        ]

    def weights(self) -> tuple[int, int]:
        """Returns the bytes that the sessions of each side hold. A weight counts once for each that reads it."""
        converted = [*self._converted, *(region for batch in self._batches for region in batch.regions)]
        return sum(map(weight_of, self._original)), sum(map(weight_of, converted))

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
        if not (self._record_both(alignment) if self._converted else _record(original, self._original)):
            return None
        if not all(self._run(alignment, batch) for batch in self._batches):
            return None
        if not self._keeps_its_branches(alignment):
            return None
        for value, site in known.sites.items():
            alignment.sites[value] = (
                site if site.copied else replace(site, error=alignment.error_of(site, keep=True))
            )
        return alignment

    def _record_both(self, alignment: Alignment) -> bool:
        original, converted = alignment.original, alignment.converted
        for value in converted.inputs.values():
            converted.store[value] = alignment.given(value)
        with meanwhile(
            partial(_record, converted, self._converted), converted.runner.worker.interrupt
        ) as has_run:
            if not all([_record(original, self._original), has_run()]):
                return False
        # A site's reader may come in the same batch. Until then, `given` takes a clamped mask from the trace.
        alignment.keys = {value: value for value, site in self._alignment.sites.items() if not site.copied}
        return True

    def _exposed(self, site: Site) -> Region:
        """Returns a site's converted nodes with every tensor inside, since the judges look at those."""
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


def _segments_of(trace: Trace) -> list[Region]:
    return [
        trace.graph.carve(nodes, [x for node in nodes for x in results(node)]) for nodes in trace.segments
    ]


def _record(trace: Trace, segments: Sequence[Region]) -> bool:
    """Fills a trace that has its inputs, and tells whether every node ran."""
    for segment in segments:
        values = trace.runner.run(segment, trace.__getitem__, keep=True)
        if isinstance(values, Failure):
            return False
        for value, data in zip(segment.outputs, values, strict=True):
            trace.store[value] = data
    return True


def _may_skip_a_rounding(site: Site) -> bool:
    """Tells whether a site's nodes may give other results in one session than each in its own."""
    made = {value for node in site.converted.nodes for value in node.outputs}
    return any(may_be_merged(node) and not made.isdisjoint(node.inputs) for node in site.converted.nodes)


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
