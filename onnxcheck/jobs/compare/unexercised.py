"""Keeps the differences between two models that no sample has exercised, over all samples."""

from collections.abc import Container, Sequence, Set
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Site, own_names
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.differences import Difference, DifferenceFinder
from onnxcheck.align.trace import Trace
from onnxcheck.findings import Note
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.verdict import Gap
from onnxcheck.numerics.dtypes import Array
from onnxcheck.report.words import count
from onnxcheck.search.aims import Aim, Way


class Unexercised:
    """The differences that are left. It also tells `coverage` which ways and sizes the samples had."""

    def __init__(self, finder: DifferenceFinder | None, coverage: Coverage) -> None:
        self._finder, self._coverage = finder, coverage  # no finder can read a PyTorch module
        self._open: dict[tuple[object, ...], Difference] = {}
        self._aims: dict[tuple[object, ...], Aim] = {}
        self._seen: set[tuple[int, str]] = set()  # the nodes of either model that have been in a site
        self._weights: set[tuple[str, ...]] = set()  # the places that a judge has noted for a changed weight
        self._blamed: set[str] = set()
        self.has_differences = False  # whether any site is no plain copy, exercised or not

    def add_sample(
        self, alignment: Alignment, judged: Sequence[JudgedSite], met: Container[Aim] = ()
    ) -> None:
        """Takes the differences in a sample's sites, and strikes out those that it has exercised.

        `met` are aims that it is known to meet, as in iterations of a loop that no trace holds.
        """
        traces = alignment.original, alignment.converted
        self._coverage.add_sizes({name: traces[0][value] for name, value in traces[0].inputs.items()})
        for side, trace in enumerate(traces):
            self._coverage.add_ways(_ways_of(trace, side))
        reads = [partial(_read, trace, _by_own_names(trace)) for trace in traces]

        def is_met(difference: Difference) -> bool:
            return bool(difference.condition and not difference.condition.distance(reads[difference.side]))

        self._open = {
            key: x for key, x in self._open.items() if not (self._aims.get(key) in met or is_met(x))
        }
        passed = (each.site for each in judged if each.judgement.status == "pass")
        fresh = [site for site in passed if not self._seen.issuperset(_names_in(site))]
        for site, found in self._finder.in_sites(alignment, fresh) if self._finder else ():
            if self._finder and not is_met(found):
                self._open[found.key] = replace(found, change=self._finder.described(alignment, site, found))
        for each in judged:
            self._seen.update(_names_in(each.site))
            if any(note.kind == "unexercised" for note in each.judgement.notes):
                self._weights.add(tuple(each.site.node_names))
            self.has_differences |= not each.site.copied
            if each.judgement.symptom and not each.judgement.provisional:
                self._blamed.update(each.site.node_names)

    def aims(self) -> list[Aim]:
        """Returns an aim for each difference that a sample could exercise."""
        return [
            self._aims.setdefault(key, Aim(x.side, x.condition, x.nodes))
            for key, x in self._open.items()
            if x.condition and self._blamed.isdisjoint(x.nodes)
        ]

    def record_in(self, ledger: Ledger, settled: Set[str]) -> None:
        """Writes a note for each place that is left, unless one of its nodes is `settled` by a finding or a note."""
        places: dict[tuple[str, ...], Difference] = {}
        for each in self._open.values():
            if settled.isdisjoint(each.nodes) and not (each.needs_sizes and self._coverage.has_varied_sizes):
                places.setdefault(each.nodes, each)
        for each in places.values():
            message = f"{each.change}, and there was no sample {each.lacking}"
            ledger.note(Note(kind="unexercised", message=message), each.nodes)
        if left := {*places, *filter(settled.isdisjoint, self._weights)}:
            ledger.leave_out(Gap(f"{count(len(left), 'difference')} that no sample exercised"))


def _names_in(site: Site) -> list[tuple[int, str]]:
    return [(side, name) for side, x in enumerate((site.original, site.converted)) for name in own_names(x)]


def _ways_of(trace: Trace, side: int) -> list[Way]:
    """Returns the ways that were aligned, and those that the model took by itself where it was sent down others."""
    ways = [Way(side, own_name(loop), "body") for loop in trace.carried]
    for name, branch in trace.branches.items():
        for then in {branch.then, bool(trace[branch.condition].item())}:
            ways.append(Way(side, own_name(ir.Value(name=name)), "then_branch" if then else "else_branch"))
    return ways


def _by_own_names(trace: Trace) -> dict[str, list[ir.Value]]:
    values: dict[str, list[ir.Value]] = {}
    for value in (*trace.inputs.values(), *(x for node in trace.graph.nodes for x in node.outputs)):
        values.setdefault(own_name(value), []).append(value)
    return values


def _read(trace: Trace, values: dict[str, list[ir.Value]], name: str) -> Array | None:
    """Returns a tensor by the name that it has in the model. One in a loop's body comes for all iterations."""
    found = [data for x in values.get(name, ()) if x in trace and isinstance(data := trace[x], np.ndarray)]
    return np.concatenate([x.ravel() for x in found]) if found[1:] else next(iter(found), None)
