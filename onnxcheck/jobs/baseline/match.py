"""Matches the faults of a report with the entries of a baseline, and writes the baseline that follows.

Each place of an entry accepts one fault at most, so a fault at a further place is always new. What the
search shows at a place is a fault of its own, since its inputs are not typical: a large error there must neither
go unseen, nor raise the limit for the job's own samples.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from onnxcheck import thresholds
from onnxcheck.findings import Note, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.jobs.baseline.entries import Entry, Place
from onnxcheck.jobs.baseline.faults import Fault, FaultLister, backends_in
from onnxcheck.jobs.baseline.files import stale_notes


@dataclass(eq=False)
class Known:
    """One place of an entry, and the fault that this run has shown there."""

    entry: Entry
    place: Place
    fault: Fault | None = None

    @property
    def is_worse(self) -> bool:
        """Whether the fault is clearly larger than it was."""
        if self.fault is None or self.place.error is None:
            return False
        factor = thresholds.BASELINE_LIMIT_FACTOR if self.entry.limit else thresholds.BASELINE_ERROR_FACTOR
        floor = thresholds.BASELINE_SPECIAL_MIN_ERROR if self.entry.kind == "special" else 0
        return self.fault.place.error is None or self.fault.place.error > max(
            floor, factor * self.place.error
        )


class Match:
    """How a baseline fits a report. `limits` are the gates and the --max-error that the job was given."""

    def __init__(
        self, entries: Sequence[Entry], report: Report, loaded: Loaded | None, limits: Collection[str]
    ) -> None:
        self._entries, self._report, self._limits = entries, report, limits
        lister = FaultLister(report, loaded)
        self._positions = lister.positions
        self._known = [Known(entry, place) for entry in entries for place in entry.places]
        self.has_entries = bool(entries)
        #: For each finding, its faults.
        self.faults = [lister.of(finding) for finding in report.findings]
        #: The faults that the baseline has, even if they are worse now.
        self.paired: dict[Fault, Known] = {}
        for is_same_place in (_has_same_nodes, _is_shrunk_otherwise):
            self._pair(self._known, is_same_place, across_stages=False)
        # Other inputs can move a fault between the job's samples and the search. Then it has the other's limit.
        self._borrowed = [Known(x.entry, x.place) for x in self._known]
        for is_same_place in (_has_same_nodes, _is_shrunk_otherwise):
            self._pair(self._borrowed, is_same_place, across_stages=True)

    def notes(self) -> Iterator[Note]:
        """Yields a note for each kind of stale entry."""
        fixed, unknown = (
            [_described(known) for known in self._known if self._staleness(known) == kind]
            for kind in ("fixed", "unknown")
        )
        return stale_notes(fixed, unknown, "node")

    def updated(self) -> list[Entry]:
        """Returns the entries that are not stale, with their reasons, and then one for each new fault."""
        entries = []
        for entry in self._entries:
            kept = (x for x in self._known if x.entry is entry and not self._staleness(x))
            worse = (x for x in self._borrowed if x.entry is entry and x.is_worse)
            if places := list(map(_as_of_now, [*kept, *worse])):
                entries.append(replace(entry, places=places))
        for faults in self.faults:
            new: dict[tuple[str, ...], Entry] = {}
            for fault in (x for x in faults if x not in self.paired):
                entry = new.setdefault(fault.entry.symptom, replace(fault.entry, places=[]))
                entry.places.append(_rounded(fault.place))
            entries += new.values()
        return entries

    def _pair(
        self, places: Sequence[Known], is_same_place: Callable[[Place, Place], bool], *, across_stages: bool
    ) -> None:
        for fault in (x for faults in self.faults for x in faults if x not in self.paired):
            for known in (x for x in places if x.fault is None):
                if across_stages == ((known.place.stage == "search") == (fault.place.stage == "search")):
                    continue
                if is_same_place(known.place, fault.place) and known.entry.symptom == fault.entry.symptom:
                    known.fault, self.paired[fault] = fault, known
                    break

    def _staleness(self, known: Known) -> Literal["fixed", "unknown"] | None:
        """Says why a place is stale. It is not if this run would not have shown its fault."""
        report, entry = self._report, known.entry
        if known.fault or self._positions is None or entry.backends != backends_in(report):
            return None
        positions = [] if entry.limit else known.place.nodes.split()
        if not all(position in self._positions.names for position in positions):
            return "unknown"
        if entry.limit and entry.limit not in self._limits:
            return None
        has_passed = self._passed.issuperset(self._positions.names[x] for x in positions)
        return "fixed" if has_passed and self._has_run(known.place) else None

    @cached_property
    def _passed(self) -> set[str]:
        vacuous = {name for note in self._report.notes if note.kind == "vacuous" for name in note.nodes}
        return {node.name for node in self._report.nodes if node.status == "pass"} - vacuous

    def _has_run(self, place: Place) -> bool:
        """Tells whether the stage that showed a fault has run to its end."""
        report = self._report
        if report.obstacles or report.verdict == "inconclusive":
            return False
        if place.stage == "search":  # which another fault can mislead
            return bool(report.search and report.search.finished and not report.findings)
        return place.stage == "part" or bool(report.end_to_end)


def _has_same_nodes(known: Place, now: Place) -> bool:
    return set(known.nodes.split()) == set(now.nodes.split())


def _is_shrunk_otherwise(known: Place, now: Place) -> bool:
    """Tells whether the same region has failed, and shrinking got further in one run than in the other."""
    if not known.region or known.region != now.region:
        return False
    before, after = set(known.nodes.split()), set(now.nodes.split())
    return before <= after or after <= before


def _as_of_now(known: Known) -> Place:
    """Returns a place to write again. Its error stays unless it is worse, so that updates do not let it creep up."""
    return _rounded(known.fault.place) if known.fault and known.is_worse else known.place


def _rounded(place: Place) -> Place:
    return place if place.error is None else replace(place, error=float(f"{place.error:.3g}"))


def _described(known: Known) -> str:
    entry = known.entry
    reason = f": {entry.reason}" if entry.reason else ""
    return f"{entry.limit or entry.kind} in {known.place.where or known.place.nodes}{reason}"
