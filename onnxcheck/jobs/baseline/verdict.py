"""Sets the known findings of a report aside, says what is new about the others, and gives the verdict anew."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from onnxcheck.findings import Finding, Report
from onnxcheck.jobs.baseline.faults import Fault
from onnxcheck.jobs.baseline.match import Match
from onnxcheck.judge.verdict import decide_without_findings
from onnxcheck.report.words import count

_FAILED_FAST = "--fail-fast stops at a known finding too; run it again without"
_MASKED = "inputs on which a further fault moves the outputs less than a known one does"
_SHOWN_PLACES = 4


def settled(report: Report, match: Match, *, fail_fast: bool) -> Report:
    """Returns the report as the baseline leaves it. A finding is known only if all of its faults are."""
    findings, known = [], []
    for finding, faults in zip(report.findings, match.faults, strict=True):
        if all(x in match.paired and not match.paired[x].is_worse for x in faults):
            known.append(replace(finding, reason=_reasons(faults, match)))
        else:
            findings.append(replace(finding, remarks=[*_news(faults, match), *finding.remarks]))
    report = replace(report, findings=findings, known=known, notes=[*match.notes(), *report.notes])
    if not known:
        return report
    _mark_nodes(report, known)
    if report.search:
        report.not_checked.append(_MASKED)
    if not findings:
        decision = decide_without_findings([_FAILED_FAST] if fail_fast else report.obstacles)
        report.verdict, report.next_steps, report.obstacles = decision.verdict, decision.next_steps, []
    return report


def _reasons(faults: Sequence[Fault], match: Match) -> str:
    reasons = (match.paired[x].entry.reason for x in faults if x in match.paired)
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def _news(faults: Sequence[Fault], match: Match) -> Iterator[str]:
    """Yields remarks on what the baseline does not accept of a finding."""
    paired = [match.paired[x] for x in faults if x in match.paired]
    new = [f"{x.entry.limit or x.entry.kind} in {x.place.where}" for x in faults if x not in match.paired]
    new = list(dict.fromkeys(new))
    if new and match.has_entries:
        more = f"; and {len(new) - _SHOWN_PLACES} more" * (len(new) > _SHOWN_PLACES)
        yield f"not in the baseline: {'; '.join(new[:_SHOWN_PLACES])}{more}"
    for known in (x for x in paired if x.is_worse):
        assert known.fault
        now = known.fault.place
        size = "no longer finite" if now.error is None else f"now {now.error:.2g}"
        size += " on inputs of the search" * (now.stage == "search")
        yield f"worse than in the baseline: the error in {now.where} was {known.place.error:.2g}, and is {size}"
    if paired:
        places = count(len({x.place.nodes for x in paired}), "place")
        yield f"the baseline has {places} of it: {_reasons(faults, match) or 'no reason given'}"


def _mark_nodes(report: Report, known: Sequence[Finding]) -> None:
    """Gives the reason to the nodes that are in a known finding and in no other."""
    blamed = {name for finding in report.findings for name in finding.nodes}
    reasons = {name: x.reason for x in known for name in x.nodes if name not in blamed}
    report.nodes = [
        replace(x, reason=f"known: {reasons[x.name]}".removesuffix(": ")) if x.name in reasons else x
        for x in report.nodes
    ]
