"""The report as one self-contained page. Only the tables need JavaScript."""

import base64
import hashlib
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, get_args

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from onnxcheck.findings import FAILURES, CaseResult, CaseStatus, ModuleResult, Report
from onnxcheck.report import drawing, sites, words


def render(report: Report) -> bytes:
    environment = Environment(
        loader=PackageLoader("onnxcheck.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "words": words,
        "drawing": drawing,
        "remedy": sites.remedy,
        "children_of": _children_of,
        "table_data": _table_data,
    }
    script = (files("onnxcheck.report") / "templates/report.js").read_text("utf-8")
    page = environment.get_template("report.html").render(
        report=report,
        nodes=[node for node in report.nodes if node.status != "constant"],
        matrix=_matrix(report.cases),
        statuses=get_args(CaseStatus),
        failures=FAILURES,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode()


def _printable(value: Any) -> Any:
    return words.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _table_data(records: Sequence[msgspec.Struct]) -> dict[str, Any]:
    """Numbered rows, with a column for each field that any record fills."""
    rows = [{"#": number, **msgspec.structs.asdict(record)} for number, record in enumerate(records, 1)]
    for row in rows:
        if "impact" in row and row["impact"] is None:  # not finite, which JSON cannot say
            row["impact"] = sys.float_info.max
    columns = [field for field in rows[0] if any(row[field] not in (None, "", []) for row in rows)]
    return {"columns": columns, "rows": [[_cell(row[field]) for field in columns] for row in rows]}


def _cell(value: Any) -> Any:
    return _printable(", ".join(value) if isinstance(value, list) else value)


def _children_of(modules: Sequence[ModuleResult]) -> dict[str, list[ModuleResult]]:
    children = defaultdict(list)
    for module in modules[1:]:
        children[module.name.rpartition(".")[0]].append(module)
    return children


def _matrix(cases: Sequence[CaseResult]) -> dict[str, dict[str, Counter[str]]]:
    """The count of each status, by op and type. Ops with failures come first."""
    matrix: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for case in cases:
        matrix[case.op_type][case.dtype][case.status] += 1
    failing = {case.op_type for case in cases if case.status in FAILURES}
    return {op: matrix[op] for op in sorted(matrix, key=lambda op: (op not in failing, op))}
