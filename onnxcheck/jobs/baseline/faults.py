"""Puts a finding into the terms of a baseline: one fault for each of its places and each symptom there."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from onnxcheck.findings import Finding, Kind, Occurrence, Report, Side, worst_occurrences
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.jobs.baseline.entries import Entry, Place, backend_of
from onnxcheck.jobs.baseline.positions import Positions, digest
from onnxcheck.jobs.gates import loss_of
from onnxcheck.report import words


@dataclass(frozen=True, eq=False)
class Fault:
    """One place of a finding. `entry` has its symptom, and neither a reason nor places."""

    entry: Entry
    place: Place


class FaultLister:
    """Lists the faults in the findings of one report, whose nodes are those of `loaded`."""

    def __init__(self, report: Report, loaded: Loaded | None) -> None:
        self._report = report
        self._nodes = {node.name: node for node in report.nodes}
        self._outputs = list(map(name_of, loaded.model.graph.outputs)) if loaded else []
        self.positions = Positions(loaded.model.graph) if loaded else None

    def of(self, finding: Finding) -> list[Fault]:
        """Returns a finding's faults, of which there is at least one."""
        if finding.gate:
            option = finding.gate.split()[0]
            loss = None if finding.figure is None else loss_of(option, finding.figure)
            return [self._missed(option, "the outputs", "", loss)]
        if finding.max_error is not None:
            return list(self._outputs_beyond(finding, finding.max_error))
        return [fault for place in finding.places or [finding.nodes] for fault in self._at(place, finding)]

    def _outputs_beyond(self, finding: Finding, limit: float) -> Iterator[Fault]:
        """Yields a fault for each output that misses --max-error, since the finding has only the worst."""
        errors = {
            x.output: None if x.relative_error is None else max(x.relative_error, x.deployed_error or 0)
            for x in self._report.end_to_end
        }
        for name, error in (errors | {finding.output: finding.relative_error}).items():
            if error is None or error > limit:
                position = f"output-{self._outputs.index(name)}"
                yield self._missed("--max-error", f"the output {name}", position, error)

    def _missed(self, option: str, where: str, position: str, error: float | None) -> Fault:
        """Returns the fault for a limit. The nodes that cost the most change with the weights, and are left out."""
        place = Place(where=words.printable(where), nodes=position, error=error, stage="whole model")
        return Fault(self._entry("value", "candidate", option), place)

    def _at(self, names: list[str], finding: Finding) -> Iterator[Fault]:
        seen = [each for each in finding.occurrences if each.nodes == names]
        occurrences = seen or [Occurrence.of(finding, names, names)]
        search = self._report.search
        if search and finding.sample >= self._report.samples - search.judged:
            occurrences = worst_occurrences(replace(x, searched=True) for x in occurrences)
        for each in occurrences:
            region = self._positions(each.region)
            # The nodes' own errors cover integers too, for which a symptom has none.
            own = (self._nodes[name].local_error for name in each.region if name in self._nodes)
            error = each.relative_error
            if error is None and each.kind == "value":
                error = max(filter(None, own), default=None)
            is_whole = not seen or region == self._positions(list(self._nodes))
            place = Place(
                where=self._described(names),
                nodes=" ".join(sorted(self._positions(names))),
                region=digest(sorted(region)),
                error=error,
                stage="search" if each.searched else "whole model" if is_whole else "part",
            )
            yield Fault(self._entry(each.kind, each.wrong_side), place)

    def _positions(self, names: list[str]) -> frozenset[str]:
        return self.positions.of(names) if self.positions else frozenset()

    def _described(self, names: list[str]) -> str:
        ops = [self._nodes[name].op_type for name in names if name in self._nodes]
        return words.printable(f"{words.span(ops)} ({words.span(names)})") if ops else "the model"

    def _entry(self, kind: Kind, side: Side, limit: str = "") -> Entry:
        candidate, reference = backends_in(self._report)
        return Entry(
            reason="",
            kind=kind,
            wrong_side=side,
            limit=limit,
            candidate=candidate,
            reference=reference,
            places=[],
        )


def backends_in(report: Report) -> tuple[str, str]:
    """Returns the candidate and the reference as a baseline has them."""
    return backend_of(words.printable(report.candidate)), backend_of(words.printable(report.reference))
