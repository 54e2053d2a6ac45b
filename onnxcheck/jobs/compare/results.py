"""What the sites have shown so far, over all samples, under the names of the original's nodes."""

import math
from collections.abc import Hashable

from msgspec.structs import asdict, replace

from onnxcheck.align.control_flow import own_name
from onnxcheck.align.narrowing import types_in
from onnxcheck.align.walk import Site, Walk
from onnxcheck.findings import Finding, NodeResult, SiteResult, Symptom, Verdict
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.site import Ruling
from onnxcheck.localize.pictures import error_map, subgraph

_LEAST_COMPARED = 0.5  # of the nodes that ran, for a pass


class Tally:
    def __init__(self, original: Loaded) -> None:
        self.ledger, self.sample = Ledger(original), 0
        self._nodes = {name_of(node): node for node in original.model.graph.all_nodes()}
        self._outputs = {name_of(value): value for value in original.model.graph.outputs}
        self._findings: dict[Hashable, Finding] = {}
        self._sites: dict[tuple[str, ...], tuple[SiteResult, float, float]] = {}  # with its error and impact
        # One faint sample leaves most codes unused, so that is a finding only if no other sample uses them.
        self._few_codes: dict[tuple[str, ...], Finding] = {}
        self._using_codes: set[tuple[str, ...]] = set()
        self._complete = True

    def leave_out(self, what: str) -> None:
        if what not in self.ledger.not_checked:
            self.ledger.not_checked.append(what)

    def doubt(self, what: str) -> None:
        """Leaves out something without which there is no pass."""
        self.leave_out(what)
        self._complete = False

    def add(self, walk: Walk, span: Site, ruling: Ruling, impact: float | None, drift: float) -> None:
        names = node_names(span)
        for note in ruling.notes:
            self.ledger.note(replace(note, nodes=names))
        if ruling.uses_codes:
            self._using_codes.add(tuple(names))
        if ruling.few_codes:  # until the last sample, the site stands as one that passed
            if tuple(names) not in self._few_codes:
                self._few_codes[tuple(names)] = self._site_finding(walk, span, ruling, impact)
            ruling = Ruling(clipped=ruling.clipped)
        if ruling.symptom:
            self.ledger.mark(names, "fail")
            if not any(names in finding.places for finding in self._findings.values()):
                finding = self._site_finding(walk, span, ruling, impact)
                self._merge((finding.kind, *finding.op_types, finding.cause or tuple(names)), finding)
        elif ruling.status == "pass" and _fell_back(walk, span):
            self.ledger.mark(names, "fallback")
        elif ruling.status == "pass":
            self.ledger.prove(names)
        else:
            self.ledger.mark(names, ruling.status, ruling.reason)
        if node := self._nodes.get(own_name(span.original.nodes[-1])):
            self.ledger.measure("local_error", [(node.outputs[0], span.error)])
            self.ledger.measure("accumulated_error", [(node.outputs[0], drift)])
        if impact is not None:
            known, error, before = self._sites.get(tuple(names), (None, 0.0, 0.0))
            error, impact = max(error, span.error), max(before, impact)
            shares = [x for x in (ruling.clipped, known and known.clipped) if isinstance(x, float)]
            site = SiteResult(
                nodes=names,
                op_types=self._op_types(names),
                local_error=_finite(error),
                impact=_finite(impact),
                precision=span.narrowed.name,
                sqnr=_finite(round(-20 * math.log10(error), 1)),
                clipped=max(shares, default=None),
            )
            self._sites[tuple(names)] = site, error, impact

    def close_sample(self, walk: Walk) -> None:
        """Every node that an output needs is in a site."""
        ran = [name for node in walk.original.order if (name := own_name(node))]
        left = [name for name in ran if not self.ledger.has_run(name)]
        self.ledger.mark(left, "skipped", "it matches nothing in the converted model, and no output needs it")

    def blame_output(self, output: str, symptom: Symptom, cause: str, nodes: list[str] | None = None) -> None:
        """For a fault of the model as a whole. Without `nodes`, the one that makes the output stands for it."""
        producer = self._outputs[output].producer()
        names = nodes or ([name_of(producer)] if producer else [])
        self._merge(symptom.message, self._finding(symptom, names, cause))

    def findings(self) -> list[Finding]:
        settled = self._using_codes.union(tuple(x) for each in self._findings.values() for x in each.places)
        return [*self._findings.values(), *(x for site, x in self._few_codes.items() if site not in settled)]

    def sites(self) -> list[SiteResult]:
        return [site for site, *_ in sorted(self._sites.values(), key=lambda x: (-x[2], -x[1]))]

    def verdict(self, nodes: list[NodeResult]) -> Verdict:
        statuses = [node.status for node in nodes]
        doubtful = statuses.count("unjudged") + statuses.count("unsupported")
        enough = statuses.count("pass") >= _LEAST_COMPARED * (statuses.count("pass") + doubtful)
        return self.ledger.verdict(self.findings(), finished=self._complete and enough)

    def _site_finding(self, walk: Walk, span: Site, ruling: Ruling, impact: float | None) -> Finding:
        assert ruling.symptom
        names = node_names(span)
        inputs = {name_of(value): data for value, data in walk.inputs(span).items()}
        theirs = list(dict.fromkeys(filter(None, map(own_name, span.converted.nodes))))
        remarks = [f"in the converted model: {', '.join(theirs[:4])}{', ...' if theirs[4:] else ''}"] * (
            theirs != names
        )
        if impact is not None:
            effect = (
                f"by {impact:.2g} (relative L2)" if math.isfinite(impact) else "in shape, NaN or infinity"
            )
            remarks.append(f"alone, this site changes the outputs {effect}")
        if not span.narrowed and any(each.is_quantized for each in types_in(span.original.nodes)):
            remarks.append("the original is quantised here too, so it is held to equal precision")
        return replace(
            self._finding(ruling.symptom, names, ruling.cause),
            output=own_name(span.original.outputs[0]),
            subgraph=subgraph(span.original, inputs),
            error_map=None if span.failure else error_map(*walk.results(span)),
            remarks=remarks,
        )

    def _finding(self, symptom: Symptom, names: list[str], cause: str) -> Finding:
        finding = Finding(**asdict(symptom), nodes=names, places=[names], sample=self.sample)
        return replace(finding, op_types=self._op_types(names), cause=cause)

    def _merge(self, key: Hashable, finding: Finding) -> None:
        """The same change in many places is one finding."""
        first = self._findings.setdefault(key, finding)
        if finding.nodes not in first.places:
            nodes = list(dict.fromkeys(first.nodes + finding.nodes))
            self._findings[key] = replace(first, nodes=nodes, places=[*first.places, finding.nodes])

    def _op_types(self, names: list[str]) -> list[str]:
        return [self._nodes[name].op_type for name in names]


def node_names(span: Site) -> list[str]:
    return list(dict.fromkeys(filter(None, map(own_name, span.original.nodes))))


def _fell_back(walk: Walk, span: Site) -> bool:
    trace = walk.converted
    return any(
        x.name in trace.fallback for x in span.converted.nodes if own_name(x) and x not in trace.folded
    )


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
