"""Reports for the tests of the renderers."""

import msgspec
from helpers import DATA

import onnxcheck
from onnxcheck.findings import ErrorMap, NodeResult, Note, OutputError, Report, SiteResult, Vertex

HOSTILE_NAMES = [
    "</script><script>document.title = 'run'</script>",
    '"><img src="planted.png" onerror="document.title = \'run\'">',
    "</title></style></pre><!--<script><link rel=stylesheet href=planted.css>",
    "{{ 7 * 7 }} {% raw %} ${1} %s [bold red] ]]> &amp; __proto__",
    "\x1b[2J\x00\r\n\u202e\u2028\uffff層",
    "long" * 500,
]


def failing(**changes):
    """A LayerNorm that an optimiser pass breaks."""
    return msgspec.structs.replace(onnxcheck.load_report(DATA / "formats" / "report-1.json"), **changes)


def report_of(nodes=(), verdict="pass", **fields):
    return Report(**{"findings": [], "notes": []} | fields, verdict=verdict, nodes=list(nodes))


def node(name, status="pass", op_type="Relu", **fields):
    return NodeResult(name=name, op_type=op_type, status=status, **fields)


def named(name):
    """A report with this text in every place that a model, a runtime or a user can fill."""
    finding = failing().findings[0]
    finding = msgspec.structs.replace(
        finding,
        **dict.fromkeys(["message", "output", "cause", "excerpt", "reproducer"], name),
        **{field: [name] for field in ["nodes", "op_types", "optimizers", "remarks"]},
        places=[[name], [name]],
        workaround={"python": name, "backend": name},
        subgraph=[Vertex("node", name, name)],
        error_map=ErrorMap(shape=[2], grid=["90"], shares=[[1, 0]]),
    )
    return report_of(
        [node(name, "fail", name, local_error=0.5), node(f"{name}2", "unsupported", name, reason=name)],
        "fail",
        findings=[finding],
        notes=[Note(kind=name, message=name, nodes=[name])],
        sites=[SiteResult(nodes=[name], local_error=0.5, impact=0.5)],
        end_to_end=[OutputError(output=name, relative_error=0.5)],
        versions={name: {name: name}},
        **dict.fromkeys(["model", "reference", "candidate"], name),
        **{field: [name] for field in ["not_checked", "generated"]},
    )
