"""The report as JUnit XML, with one test case for each node."""

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from onnxcheck.findings import Report
from onnxcheck.report import words
from onnxcheck.report.words import printable


def render(report: Report) -> bytes:
    suite = TestSuite(printable(f"onnxcheck {report.job} {report.model}".strip()))
    for name in ("reference", "candidate"):
        suite.add_property(name, printable(getattr(report, name)))
    blamed = {name: finding for finding in reversed(report.findings) for name in finding.nodes}
    cases = []
    for node in report.nodes:
        if node.status == "constant":
            continue
        cases.append(case := TestCase(printable(node.name), printable(node.op_type)))
        if finding := blamed.get(node.name):
            case.result = [failure := Failure(printable(words.headline(finding)), finding.kind)]
            failure.text = words.finding_text(finding, report)
        elif node.status != "pass":
            case.result = [Skipped(printable(f"{node.status} {node.reason}".strip()))]
    if report.verdict == "inconclusive":  # a suite of skips would look green
        cases.append(case := TestCase("verdict", "onnxcheck"))
        case.result = [Error(printable(f"inconclusive; not checked: {'; '.join(words.gaps(report))}"))]
    suite.add_testcases(cases)
    xml = JUnitXml()
    xml.add_testsuite(suite)
    xml.update_statistics()
    return xml.tostring()
