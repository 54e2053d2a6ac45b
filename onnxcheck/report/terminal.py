"""The report as a compiler's diagnostics."""

from collections.abc import Iterator

from rich.text import Text

from onnxcheck.findings import Finding, Report
from onnxcheck.report import cases, sites, words

_MOST_FINDINGS = 5
_MOST_NOTES = 4
_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def render(report: Report, *, verbose: bool = False) -> Text:
    return Text("\n").join(_lines(report, verbose))


def line(label: str, style: str, text: str = "") -> Text:
    """Never markup: `text` may come from a model."""
    return Text.assemble((words.printable(label), style), words.printable(text))


def _lines(report: Report, verbose: bool) -> Iterator[Text]:
    against = words.original(report) if report.converted else report.reference
    yield line(
        "", "", f"{report.converted or report.model or report.job}: {report.candidate} against {against}"
    )
    for generated in report.generated if verbose else report.generated[:6]:
        yield line("generated ", "dim", generated)
    if not verbose and len(report.generated) > 6:
        yield line(f"generated {len(report.generated) - 6} more inputs", "dim")
    if report.search and report.search.trials:
        yield line("searched ", "dim", words.search(report.search))
    yield Text()
    for finding in report.findings if verbose else report.findings[:_MOST_FINDINGS]:
        yield from _finding(finding, report, verbose)
    for finding in () if verbose else report.findings[_MOST_FINDINGS:]:
        yield line(
            words.label(finding), "bold red", f": {words.headline(finding)}: {words.location(finding)}"
        )
    for finding in report.known:
        yield from _known(finding, report, verbose)
    for index, row in enumerate(sites.ranking(report, verbose)):
        yield line(row, "" if index else "bold")
    if report.remedy:
        sentence, names = sites.remedy(report.remedy, verbose)
        yield line("remedy: ", "bold", sentence)
        yield line("    ", "", names)
    for note in report.notes if verbose else report.notes[:_MOST_NOTES]:
        shown = note.nodes if note.kind == "stale" or (verbose and not report.cases) else note.nodes[:1]
        where, more = ", ".join(shown), f" and {len(note.nodes) - 1} more" * (shown != note.nodes)
        yield line(
            f"note[{note.kind}]", "bold cyan", f": {note.message}" + (f" ({where}{more})" if where else "")
        )
    if not verbose and len(report.notes) > _MOST_NOTES:
        yield line(f"{words.count(len(report.notes) - _MOST_NOTES, 'more note')} with --verbose", "dim")
    if verbose:
        for module in (each for each in report.modules if not each.paired):
            yield line(f"{'unpaired':12}", "yellow", f"{module.class_name} {module.name}")
        for node in report.nodes:
            if node.status in words.GAPS:
                yield line(
                    f"{node.status:12}", "yellow", f"{node.op_type} {node.name}  {node.reason}".rstrip()
                )
    yield from _summary(report, verbose)


def _known(finding: Finding, report: Report, verbose: bool) -> Iterator[Text]:
    yield line(words.label(finding, "known"), "bold yellow", f": {words.headline(finding)}")
    yield line("   = ", "blue", f"reason: {words.reason(finding)}")
    if verbose:
        yield from _details(finding, report, verbose)
    else:
        yield line("  --> ", "blue", words.location(finding))
        yield Text()


def _finding(finding: Finding, report: Report, verbose: bool) -> Iterator[Text]:
    yield line(words.label(finding), "bold red", f": {words.headline(finding)}")
    yield from _details(finding, report, verbose)


def _details(finding: Finding, report: Report, verbose: bool) -> Iterator[Text]:
    yield line("  --> ", "blue", words.location(finding))
    for place in finding.places[1:] if verbose and not report.cases else ():
        yield line("  --> ", "blue", words.span(place))
    for text in finding.excerpt.splitlines():
        yield line("   |    ", "blue", text)
    for label, text in words.evidence(finding, report):
        yield line("   |  ", "blue", f"{label:12} {text}")
    for label, text in words.advice(finding):
        yield line("   = ", "blue", f"{label}: {text}")
    yield Text()


def _summary(report: Report, verbose: bool) -> Iterator[Text]:
    for label, ops in cases.standings(report.cases, verbose):
        yield line(label, "bold", ops)
    if report.cases and report.findings:
        yield line(
            "--cases ID reruns a case alone; --reproducers DIR writes a bug report for each finding", "dim"
        )
    if error := words.end_to_end(report):
        yield line("end to end: ", "bold", error)
    for label, text in words.figures(report):
        yield line(f"{label}: ", "bold", text)
    hint = (
        " (--verbose lists them)" if not verbose and any(x.status in words.GAPS for x in report.nodes) else ""
    )
    yield line("not checked: ", "bold", ("; ".join(words.gaps(report)) or "nothing") + hint)
    if report.job == "check" and any(x.excerpt and not x.reproducer for x in report.findings):
        yield line(
            "--reproducers DIR writes a bug report for each finding; --anonymize hides names and weights",
            "dim",
        )
    for step in report.next_steps:
        yield line("next: ", "bold yellow", step)
    yield line(
        report.verdict,
        _VERDICT_STYLES[report.verdict],
        f": {words.outcome(report)}. {words.coverage(report)}. {report.seconds:.1f} s",
    )
