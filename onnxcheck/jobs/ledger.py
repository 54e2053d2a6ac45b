"""What is known of each node so far, over all samples and loop iterations."""

import math
from collections.abc import Iterable
from typing import Literal

import onnx_ir as ir

from onnxcheck.findings import Finding, NodeResult, Note, Status, Verdict
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import Region, is_constant, name_of
from onnxcheck.judge.region import Assessment

# A node that ran more than once gets the earliest of its statuses here: one doubt outweighs many passes.
_PRECEDENCE: tuple[Status, ...] = (
    *("fail", "unjudged", "unsupported", "fallback", "pass"),
    *("random", "python", "skipped", "unreached", "constant"),
)


class Ledger:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._statuses: dict[str, tuple[Status, str]] = {}
        self._notes: dict[tuple[str, str], dict[str, None]] = {}
        self._proved: set[str] = set()  # passed, and not vacuously
        self._errors: dict[ir.Node | None, dict[str, float]] = {}
        self.not_checked: list[str] = []

    def mark(self, names: Iterable[str], status: Status, reason: str = "") -> None:
        for name in names:
            if name not in self._statuses or _rank(status) < _rank(self._statuses[name][0]):
                self._statuses[name] = status, reason

    def prove(self, names: Iterable[str]) -> None:
        self.mark(names := list(names), "pass")
        self._proved.update(names)

    def note(self, note: Note) -> None:
        self._notes.setdefault((note.kind, note.message), {}).update(dict.fromkeys(note.nodes))

    def record(self, region: Region, assessment: Assessment) -> None:
        """The nodes of a failing region wait for its finding, which may clear some of them."""
        for note in assessment.notes:
            self.note(note)
        if assessment.status in ("fail", "refused"):
            return
        self.mark(assessment.fallback, "fallback")
        names = [name for name in region.node_names if name not in assessment.fallback]
        if assessment.status == "pass" and not any(note.kind == "vacuous" for note in assessment.notes):
            self.prove(names)
        self.mark(names, assessment.status, assessment.reason)

    def measure(
        self, field: Literal["local_error", "accumulated_error"], errors: Iterable[tuple[ir.Value, float]]
    ) -> None:
        """A node keeps the worst error of its outputs."""
        for value, error in errors:
            known = self._errors.setdefault(value.producer(), {})
            known[field] = max(known.get(field, 0.0), error)

    def has_run(self, name: str) -> bool:
        return name in self._statuses

    def notes(self) -> list[Note]:
        notes = []
        for (kind, message), names in self._notes.items():
            nodes = [name for name in names if kind != "vacuous" or name not in self._proved]
            if nodes or not names:
                notes.append(Note(kind=kind, message=message, nodes=nodes))
        return notes

    def nodes(self, findings: Iterable[Finding]) -> list[NodeResult]:
        for finding in findings:
            self.mark(finding.nodes, "fail")
        results = {}
        for node in self._loaded.model.graph.all_nodes():
            name = name_of(node)
            status, reason = self._statuses.get(name, ("unreached", ""))
            status = "constant" if any(map(is_constant, node.outputs)) else status
            errors = {field: float(x) for field, x in self._errors.get(node, {}).items() if x < math.inf}
            results[name] = NodeResult(
                name=name, op_type=node.op_type, status=status, reason=reason, **errors
            )
        for name, (op_type, inlined) in self._loaded.calls.items():
            status = min((results[x].status for x in inlined if x in results), key=_rank, default="unreached")
            results[name] = NodeResult(name=name, op_type=op_type, status=status)
        return list(results.values())

    def verdict(self, findings: list[Finding], *, finished: bool) -> Verdict:
        if findings:
            return "fail"
        passed = any(self._statuses[name][0] == "pass" for name in self._proved)
        return "pass" if passed and finished else "inconclusive"


def _rank(status: Status) -> int:
    return _PRECEDENCE.index(status)
