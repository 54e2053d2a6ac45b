"""Collects the failing regions of one `check`, and has them explained."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from onnxcheck.backends.base import Value
from onnxcheck.findings import Finding, Occurrence, Side, Symptom, worst_occurrences
from onnxcheck.graph.region import Region
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.precision import Precision

if TYPE_CHECKING:
    from onnxcheck.localize.explain import Explainer

_KEPT_BYTES = 512 << 20  # of failing regions' inputs; further suspects are reported without shrinking


class InputStore:
    """Keeps the inputs of failing regions, which otherwise last only while the region runs."""

    def __init__(self) -> None:
        self._room = _KEPT_BYTES

    def copied(self, inputs: Mapping[str, Value]) -> Mapping[str, Value] | None:
        """Returns a copy, or None if there is no room left for it."""
        size = sum(getattr(array, "nbytes", 0) for array in inputs.values())
        if size > self._room:
            return None
        self._room -= size
        return copy.deepcopy(inputs)


class Suspects:
    """One suspect for each region that failed, from the first sample on which it did."""

    def __init__(self) -> None:
        self._by_region: dict[Region, Suspect] = {}
        # Those that a lower precision would explain, by the wrong side and that precision.
        self._imprecise: dict[tuple[Side, Precision], dict[Region, Suspect]] = {}
        self._store = InputStore()
        self._seen: dict[tuple[str, ...], list[Occurrence]] = {}  # on every sample, by the region's nodes

    def __bool__(self) -> bool:
        return bool(self._by_region or self._imprecise)

    def all(self) -> list[Suspect]:
        """Returns every suspect."""
        return [*self._by_region.values(), *(x for alike in self._imprecise.values() for x in alike.values())]

    def add(self, suspect: Suspect) -> None:
        """Takes a suspect whose inputs, if it has any, will last."""
        self._by_region.setdefault(suspect.region, suspect)

    def adopt(self, other: Suspects, wanted: Container[Region]) -> None:
        """Takes those of another collection whose regions are wanted."""
        for region in {x.region for x in other.all() if x.region in wanted}:
            for seen in other._seen.get(tuple(region.node_names), ()):
                self._saw(replace(seen, searched=True))
        for suspect in other._by_region.values():
            if suspect.region in wanted:
                self.add(suspect)
        for key, alike in other._imprecise.items():
            for region in (region for region in alike if region in wanted):
                self._imprecise.setdefault(key, {}).setdefault(region, alike[region])

    def add_region(
        self,
        region: Region,
        inputs: Mapping[str, Value],
        symptom: Symptom,
        sample: int,
        lower_precision: Precision | None,
    ) -> None:
        """Takes a region that has just failed, and copies its inputs, which last only while it runs."""
        self._saw(Occurrence.of(symptom, region.node_names, region.node_names))
        if lower_precision is None:
            if region not in self._by_region:
                self.add(Suspect(region, self._store.copied(inputs), symptom, sample))
            return
        alike = self._imprecise.setdefault((symptom.wrong_side, lower_precision), {})
        if region not in alike:  # only the first is shrunk
            alike[region] = Suspect(region, None if alike else self._store.copied(inputs), symptom, sample)

    def add_race(self, region: Region, inputs: Mapping[str, Value], symptom: Symptom, sample: int) -> None:
        """Takes a region that has just failed with several threads, and copies its inputs."""
        if region not in self._by_region:
            self.add(Suspect(region, self._store.copied(inputs), symptom, sample, on_threads=True))

    def findings(self, explainer: Explainer | None) -> list[Finding]:
        """Returns the findings. Without an explainer, as after an interrupt, nothing is shrunk."""

        def explain(suspects: list[Suspect]) -> list[Finding]:
            return explainer.explain(suspects) if explainer else [each.finding() for each in suspects]

        # A backend that computes in lower precision does so all over. In one place, it is a fault of that op.
        widespread = {key: list(alike.values()) for key, alike in self._imprecise.items() if len(alike) > 1}
        lone = {
            region: x for alike in self._imprecise.values() if len(alike) == 1 for region, x in alike.items()
        }
        findings = explain(
            [*self._by_region.values(), *(x for x in lone.values() if x.region not in self._by_region)]
        )
        for (side, precision), alike in widespread.items():
            findings.append(_precision_finding(explain(alike[:1])[0], alike[1:], side, precision))
        return list(map(self._over_all_samples, findings))

    def _saw(self, occurrence: Occurrence) -> None:
        key = tuple(occurrence.region)
        self._seen[key] = worst_occurrences([*self._seen.get(key, ()), occurrence])

    def _over_all_samples(self, finding: Finding) -> Finding:
        """Adds how a finding's regions failed after their first time, which may have been worse."""
        occurrences = []
        for first in finding.occurrences:
            seen = [replace(x, nodes=first.nodes) for x in self._seen.get(tuple(first.region), ())]
            is_searched = bool(seen) and all(x.searched for x in seen)
            occurrences += [replace(first, searched=is_searched), *seen]
        return replace(finding, occurrences=worst_occurrences(occurrences))


def _precision_finding(first: Finding, others: list[Suspect], side: Side, precision: Precision) -> Finding:
    places = [first.nodes, *(suspect.region.node_names for suspect in others)]
    occurrences = (Occurrence.of(x.symptom, x.region.node_names, x.region.node_names) for x in others)
    remark = f"if that is intended, add declare={precision} to the backend, and the bounds will follow"
    return replace(
        first,
        nodes=list(dict.fromkeys(name for place in places for name in place)),
        places=places,
        occurrences=[*first.occurrences, *occurrences],
        cause=f"the {side} computes float32 in {precision} without declaring it",
        remarks=[*first.remarks, remark],
    )
