"""The report as JUnit XML, with one test case for each node or conformance case."""

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from onnxcheck.findings import CaseResult, Finding, Report
from onnxcheck.report import words
from onnxcheck.report.words import printable


def render(report: Report) -> bytes:
    suite = TestSuite(printable(f"onnxcheck {report.job} {report.model}".strip()))
    for name in ("reference", "candidate"):
        suite.add_property(name, printable(getattr(report, name)))
    blamed = {name: finding for finding in reversed(report.findings) for name in finding.nodes}
    known = {name for finding in report.known for name in finding.nodes}
    cases, shown = [], set()
    for result in report.cases or report.nodes:
        if result.status == "constant":
            continue
        name = result.id if isinstance(result, CaseResult) else result.name
        cases.append(case := TestCase(printable(name), printable(result.op_type)))
        if finding := blamed.get(name):
            case.result = [_failure(finding, report, result.reason if report.cases else "")]
            shown.add(id(finding))
        elif name in known:
            case.result = [Skipped(printable(result.reason))]
        elif result.status != "pass":
            case.result = [Skipped(printable(f"{result.status} {result.reason}".strip()))]
    for number, finding in enumerate(report.findings, 1):
        if id(finding) not in shown:  # one that blames no node must fail the suite too
            cases.append(case := TestCase(f"finding {number}", "onnxcheck"))
            case.result = [_failure(finding, report)]
    for number, finding in enumerate(report.known, 1):
        cases.append(case := TestCase(f"known finding {number}", "onnxcheck"))
        skipped = Skipped(printable(f"known: {words.headline(finding)}: {words.reason(finding)}"))
        skipped.text = words.finding_text(finding, report)
        case.result = [skipped]
    if report.verdict == "inconclusive":  # a suite of skips would look green
        cases.append(case := TestCase("verdict", "onnxcheck"))
        error = Error(printable(f"inconclusive; not checked: {'; '.join(words.gaps(report))}"))
        error.text = "\n".join(printable(f"next: {step}") for step in report.next_steps)
        case.result = [error]
    suite.add_testcases(cases)
    xml = JUnitXml()
    xml.add_testsuite(suite)
    xml.update_statistics()
    return xml.tostring()


def _failure(finding: Finding, report: Report, detail: str = "") -> Failure:
    failure = Failure(printable(f"{words.headline(finding)}: {detail}".removesuffix(": ")), finding.kind)
    failure.text = words.finding_text(finding, report)
    return failure
