"""The report as one self-contained page."""

from jinja2 import Environment, PackageLoader

from onnxcheck.findings import Report
from onnxcheck.report import words


def render(report: Report) -> bytes:
    environment = Environment(loader=PackageLoader("onnxcheck.report"), autoescape=True)
    return environment.get_template("report.html").render(report=report, words=words).encode()
