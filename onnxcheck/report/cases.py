"""The outcome of a sweep, op by op."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnxcheck.findings import CaseResult, CaseStatus
from onnxcheck.report import words

_STANDINGS: dict[CaseStatus, str] = {
    "crash": "crashes",
    "timeout": "hangs",
    "fail": "fails",
    "known": "known to fail",
    "pass": "right",
    "mistrusted": "not proved",
    "fallback": "handed back",
    "unsupported": "unsupported",
}
_MOST_OPS = 12


def standings(cases: Sequence[CaseResult], verbose: bool) -> Iterator[tuple[str, str]]:
    """A label and its ops. An op stands under the first label that any of its cases earns."""
    seen, ops = defaultdict(set), defaultdict(list)
    for case in cases:
        seen[case.op_type].add(case.status)
    for op, statuses in sorted(seen.items()):
        ops[next(status for status in _STANDINGS if status in statuses)].append(op)
    for status, label in _STANDINGS.items():
        if names := ops[status]:
            shown = names if verbose or len(names) <= _MOST_OPS else [*names[:_MOST_OPS], "..."]
            patterns = sum(name.startswith("pattern:") for name in names)
            counts = ((len(names) - patterns, "op"), (patterns, "pattern"))
            amount = " and ".join(words.count(*each) for each in counts if each[0])
            yield f"{label}: ", f"{amount} ({', '.join(shown)})"
