"""Gathers the findings and the ranking of a `compare` over all samples, under the original's node names."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from msgspec.structs import asdict, replace

from onnxcheck.align.alignment import Alignment, own_names
from onnxcheck.align.changes import dropped
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.narrowing import types_in
from onnxcheck.findings import Finding, Occurrence, SiteResult, Symptom, worst_occurrences
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.verdict import Gap
from onnxcheck.localize.pictures import error_map, subgraph
from onnxcheck.numerics.distance import finite_or_none
from onnxcheck.report.words import count

_SHOWN_NAMES = 4

Place = tuple[str, ...]  # the names of a site's nodes, which identify it across samples


@dataclass
class _Cost:
    """The worst that the samples have shown of a site whose impact was measured."""

    precision: str
    error: float = 0.0
    impact: float = 0.0
    clipped: float | None = None


class SiteResults:
    """The findings and the ranking so far. Statuses, errors and notes go to the ledger."""

    def __init__(self, original: Loaded, ledger: Ledger) -> None:
        self._original, self._ledger = original, ledger
        self._nodes = {name_of(node): node for node in original.model.graph.all_nodes()}
        self._outputs = {name_of(value): value for value in original.model.graph.outputs}
        self._findings: dict[Hashable, Finding] = {}
        self._provisional: dict[Place, Finding] = {}  # see `Judgement.provisional`
        self._cleared: set[Place] = set()  # the sites that some sample has cleared of that
        self._costs: dict[Place, _Cost] = {}
        self._has_rejection = False
        self._failures: dict[Place, list[Occurrence]] = {}  # of every sample, by their culprits

    def add_sample(self, alignment: Alignment, judged: Sequence[JudgedSite], sample: int) -> None:
        """Takes the judged sites of one sample."""
        # A site in a loop's body says more than the loop that it makes wrong.
        loops = alignment.original.graph.loops
        wrong_loops = {loops.get(x.site.original.nodes[-1]) for x in judged if _fails_for_good(x.judgement)}
        wrong_results = {x.site.original.outputs[0] for x in judged if _fails_for_good(x.judgement)}
        for each in judged:
            if each.site.original.nodes[-1] in wrong_loops:
                self._ledger.mark(each.site.node_names, "unjudged", "its body has a finding")
            elif each.judgement.symptom and not wrong_results.isdisjoint(alignment.bypassed(each.site)):
                self._ledger.mark(each.site.node_names, "unjudged", "it bypasses a node that has a finding")
            else:
                self._add_judgement(alignment, each, sample)
            self._add_errors(alignment, each)
        self.add_costs(judged)
        if len(judged) < len(alignment.sites):
            self._ledger.leave_out(Gap("the rest of the model: --fail-fast stopped at the first finding"))
            return
        self._skip_the_rest(alignment)

    def add_costs(self, judged: Sequence[JudgedSite]) -> None:
        """Ranks the sites that have an impact. Those that are ranked already take their other figures too."""
        for each in judged:
            site, place = each.site, tuple(each.site.node_names)
            if not site.error or (each.impact is None and place not in self._costs):
                continue
            cost = self._costs.setdefault(place, _Cost(site.narrowed.name))
            cost.error, cost.impact = max(cost.error, site.error), max(cost.impact, each.impact or 0.0)
            for fit in each.fits:
                cost.clipped = max(cost.clipped or 0.0, fit.clipped)
        if unranked := [each.site.error for each in judged if each.is_unranked]:
            sites = f"{count(len(unranked), 'site')} whose own error is {max(unranked):.2g} or less"
            self._ledger.leave_out(Gap(f"the impact of {sites}"))

    def add_finding(self, finding: Finding) -> None:
        """Takes a finding about the model as a whole.

        With no nodes, it goes to the one that makes its output, or else the model's first output.
        """
        nodes = finding.nodes or self._producer_of(finding.output or next(iter(self._outputs)))
        places = finding.places or [nodes]
        finding = replace(finding, nodes=nodes, places=places, op_types=self._op_types(places[0]))
        key = "whole", finding.kind, *nodes
        if first := self._findings.get(key):  # a baseline goes by the worst sample
            finding = replace(
                first, occurrences=worst_occurrences([*_occurrences(first), *_occurrences(finding)])
            )
        self._findings[key] = finding

    def adopt(self, findings: Sequence[Finding]) -> None:
        """Takes the findings of a searched sample."""
        for finding in findings:
            self._findings["searched", finding.sample, finding.kind, *finding.nodes] = finding

    def adopt_failures(self, other: "SiteResults") -> None:
        """Takes how the sites of a searched sample failed, since one with a finding may be worse there."""
        for failure in (x for seen in other._failures.values() for x in seen):
            self._saw(replace(failure, searched=True))

    def add_rejection(self, finding: Finding) -> None:
        """Takes the finding for a sample that the converted model does not take. Only the first one counts."""
        self._ledger.leave_out(Gap("the inputs that the converted model does not take"))
        if not self._has_rejection:
            self.add_finding(finding)
        self._has_rejection = True

    def blame(self, finding: Finding, output: str) -> None:
        """Takes a fault of one output. With no nodes, the one that makes the output stands for it."""
        nodes = finding.nodes or self._producer_of(output)
        finding = replace(finding, nodes=nodes, places=[nodes], op_types=self._op_types(nodes))
        self._findings["output", output, finding.kind, finding.gate] = finding

    def blamed(self) -> set[str]:
        """Returns the nodes of all findings."""
        return {name for finding in self.findings() for name in finding.nodes}

    def has_findings(self) -> bool:
        """Tells whether there is a finding that no later sample can take back."""
        return bool(self._findings)

    def has_open_findings(self) -> bool:
        """Tells whether there is a finding that a later sample may yet take back."""
        return len(self.findings()) > len(self._findings)

    def findings(self) -> list[Finding]:
        """Returns the findings. The same change in many places is one."""
        settled = self._cleared.union(tuple(x) for each in self._findings.values() for x in each.places)
        return [
            *self._findings.values(),
            *(x for place, x in self._provisional.items() if place not in settled),
        ]

    def with_occurrences(self, finding: Finding) -> Finding:
        """Adds how the sites at a finding's places failed, also those that were taken for the same fault."""
        if finding.gate or finding.max_error is not None:
            return finding
        own = [x for x in finding.occurrences if x.nodes in finding.places]
        of_sites = (
            replace(each, nodes=place)
            for place in filter(None, finding.places)
            for culprits, seen in self._failures.items()
            if not set(culprits).isdisjoint(place)
            for each in seen
            if each.searched or set(culprits) <= set(place) or set(culprits) >= set(place)
        )
        return replace(finding, occurrences=worst_occurrences([*own, *of_sites]))

    def ranking(self) -> list[SiteResult]:
        """Returns the sites whose impact was measured, by falling impact."""
        costs = sorted(self._costs.items(), key=lambda item: (-item[1].impact, -item[1].error))
        return [
            SiteResult(
                nodes=list(place),
                op_types=self._op_types(place),
                local_error=finite_or_none(cost.error),
                impact=finite_or_none(cost.impact),
                precision=cost.precision,
                sqnr=finite_or_none(round(-20 * math.log10(cost.error), 1)),
                clipped=cost.clipped,
            )
            for place, cost in costs
        ]

    def for_one_sample(self, ledger: Ledger) -> "SiteResults":
        """Returns empty results of the same kind, which keep a searched sample apart."""
        return SiteResults(self._original, ledger)

    def _skip_the_rest(self, alignment: Alignment) -> None:
        """Marks the nodes that are in no site. Every node that an output needs is in one."""
        ran = filter(None, map(own_name, alignment.original.graph.order))
        left = [name for name in ran if not self._ledger.has_run(name)]
        self._ledger.mark(
            left, "skipped", "it matches nothing in the converted model, and no output needs it"
        )

    def _add_judgement(self, alignment: Alignment, judged: JudgedSite, sample: int) -> None:
        judgement, names = judged.judgement, judged.site.node_names
        if not judgement.provisional and all(fit.uses_its_codes for fit in judged.fits):
            self._cleared.add(tuple(names))
        if judgement.provisional:  # until the last sample, the site stands as one that passed
            if tuple(names) not in self._provisional:
                self._provisional[tuple(names)] = self._site_finding(alignment, judged, sample)
            judgement = Judgement(fallback=judgement.fallback)
        self._ledger.record(names, judgement)
        if judgement.symptom:
            self._add_failure(alignment, judged, sample)
        if symptom := judged.judgement.symptom:
            self._saw(Occurrence.of(symptom, self._culprits(alignment, judged), names))

    def _saw(self, failure: Occurrence) -> None:
        key = tuple(failure.nodes)
        self._failures[key] = worst_occurrences([*self._failures.get(key, ()), failure])

    def _add_failure(self, alignment: Alignment, judged: JudgedSite, sample: int) -> None:
        culprits = self._culprits(alignment, judged)
        self._ledger.mark(culprits, "fail")
        self._ledger.mark(judged.site.node_names, "unjudged", "a node of its site has a finding")
        places = (set(place) for finding in self._findings.values() for place in finding.places)
        if not any(place <= set(culprits) or place >= set(culprits) for place in places if place):
            self._merge(self._site_finding(alignment, judged, sample), judged.judgement)

    def _culprits(self, alignment: Alignment, judged: JudgedSite) -> list[str]:
        """Returns the nodes to blame for a site. A dropped one is in the site of each of its readers."""
        if judged.judgement.broken_at:
            return list(judged.judgement.broken_at)
        lost = [] if judged.judgement.in_a_constant else dropped(alignment, judged.site)
        return list(dict.fromkeys(filter(None, map(own_name, lost)))) or judged.site.node_names

    def _add_errors(self, alignment: Alignment, judged: JudgedSite) -> None:
        site = judged.site
        if node := self._nodes.get(own_name(site.named.nodes[-1])):
            self._ledger.measure("local_error", [(node.outputs[0], site.error)])
            self._ledger.measure("accumulated_error", [(node.outputs[0], alignment.drift(judged.value))])

    def _site_finding(self, alignment: Alignment, judged: JudgedSite, sample: int) -> Finding:
        site, judgement, impact = judged.site, judged.judgement, judged.impact
        assert judgement.symptom
        remarks = converted_names_remark(own_names(site.converted), site.node_names)
        if impact and site.error:
            effect = (
                f"by {impact:.2g} (relative L2)" if math.isfinite(impact) else "in shape, NaN or infinity"
            )
            remarks.append(f"alone, this site changes the outputs {effect}")
        if not site.narrowed and any(each.is_quantized for each in types_in(site.original.nodes)):
            remarks.append("the original is quantised here too, so it is held to equal precision")
        read = (
            {x: alignment.given(x) for x in site.named.inputs} if site.is_exported else alignment.inputs(site)
        )
        return replace(
            self._finding(judgement.symptom, self._culprits(alignment, judged), judgement.cause, sample),
            output=own_name(site.named.outputs[0]),
            subgraph=subgraph(site.named, {name_of(value): data for value, data in read.items()}),
            error_map=None if site.failure else error_map(*alignment.results(site)),
            remarks=remarks,
        )

    def _finding(self, symptom: Symptom, names: list[str], cause: str, sample: int) -> Finding:
        op_types = self._op_types(names)
        return Finding(
            **asdict(symptom), nodes=names, places=[names], op_types=op_types, sample=sample, cause=cause
        )

    def _merge(self, finding: Finding, judgement: Judgement) -> None:
        """Adds a site's finding, as a further place of an earlier one if the same ops changed in the same way."""
        ops = () if judgement.of_the_backend else finding.op_types
        alike = finding.kind, *ops, finding.cause or tuple(finding.nodes)
        key = "cannot run" if judgement.broken_at else alike
        first = self._findings.setdefault(key, finding)
        if finding.nodes not in first.places:
            nodes = list(dict.fromkeys(first.nodes + finding.nodes))
            self._findings[key] = replace(first, nodes=nodes, places=[*first.places, finding.nodes])

    def _producer_of(self, output: str) -> list[str]:
        producer = self._outputs[output].producer()
        return [name_of(producer)] if producer else []

    def _op_types(self, names: Sequence[str]) -> list[str]:
        return [self._nodes[name].op_type for name in names]


def converted_names_remark(converted: Sequence[str], original: Sequence[str]) -> list[str]:
    """Returns a remark that names the converted model's nodes, unless they have the original's names."""
    if list(converted) == list(original):
        return []
    more = ", ..." if converted[_SHOWN_NAMES:] else ""
    return [f"in the converted model: {', '.join(converted[:_SHOWN_NAMES])}{more}"]


def _occurrences(finding: Finding) -> list[Occurrence]:
    return finding.occurrences or [Occurrence.of(finding, place, place) for place in finding.places]


def _fails_for_good(judgement: Judgement) -> bool:
    return judgement.symptom is not None and not judgement.provisional
