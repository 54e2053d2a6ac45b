"""Keeps what is known of each node of a model, over all samples and loop iterations."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import onnx_ir as ir

from onnxcheck.findings import Finding, NodeResult, Note, Status
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import all_nodes, is_constant, name_of, subgraphs
from onnxcheck.judge.judgement import Doubt, Judgement
from onnxcheck.judge.verdict import Coverage, Decision, Gap, decide, obstacles_beside_findings

# A node that ran more than once gets the earliest of its statuses here: one doubt outweighs many passes.
_PRECEDENCE: tuple[Status, ...] = (
    *("fail", "unjudged", "unsupported", "fallback", "pass"),
    *("random", "python", "skipped", "unreached", "constant"),
)


class Ledger:
    """The statuses, errors, notes and gaps of one `check` or `compare`. Nodes go by their names.

    Without `asks_for_all`, the user has selected the regions to check.
    """

    def __init__(self, loaded: Loaded, *, asks_for_all: bool = True) -> None:
        self._loaded, self._asks_for_all = loaded, asks_for_all
        self._statuses: dict[str, tuple[Status, str]] = {}  # with the reason
        self._doubts: dict[str, Doubt] = {}
        self._proved: set[str] = set()  # passed at least once, and not vacuously
        self._vacuous: dict[str, dict[str, None]] = {}  # the nodes for each way of proving little
        self._notes: dict[tuple[str, str], dict[str, None]] = {}  # the nodes for each kind and message
        self._errors: dict[ir.Node | None, dict[str, float]] = {}
        self._gaps: dict[Gap, None] = {}
        # A finding excuses a job that falls short of these, but one that a baseline accepts does not.
        self.has_run_samples = False  # each of the job's own got to its end
        self.whole_runs = 0  # the samples on which both sides ran uncut

    def record(self, names: Sequence[str], judgement: Judgement) -> None:
        """Takes the judgement of these nodes. If they failed, their status waits for the finding.

        That is because shrinking may yet clear some of them.
        """
        for note in judgement.notes:
            self.note(note, names)
        if judgement.status == "fail" or judgement.status == "refused":
            return
        self.mark(judgement.fallback, "fallback")
        judged = [name for name in names if name not in judgement.fallback]
        self.mark(judged, judgement.status, judgement.reason)
        if judgement.doubt:
            self._doubts |= dict.fromkeys(judged, judgement.doubt)
        elif judgement.vacuous:
            self._vacuous.setdefault(judgement.vacuous, {}).update(dict.fromkeys(judged))
        elif judgement.status == "pass":
            self._proved.update(judged)

    def mark(self, names: Iterable[str], status: Status, reason: str = "") -> None:
        """Gives nodes a status, unless they have a graver one."""
        for name in names:
            if name not in self._statuses or _rank(status) < _rank(self._statuses[name][0]):
                self._statuses[name] = status, reason

    def note(self, note: Note, names: Iterable[str] = ()) -> None:
        """Adds a note about its own nodes and these. Equal notes are merged."""
        self._notes.setdefault((note.kind, note.message), {}).update(dict.fromkeys([*note.nodes, *names]))

    def leave_out(self, gap: Gap) -> None:
        """Records something that was not checked."""
        self._gaps[gap] = None

    def measure(
        self, field: Literal["local_error", "accumulated_error"], errors: Iterable[tuple[ir.Value, float]]
    ) -> None:
        """Records the errors of tensors. A node keeps the worst of its outputs."""
        for value, error in errors:
            known = self._errors.setdefault(value.producer(), {})
            known[field] = max(known.get(field, 0.0), error)

    def adopt(self, other: "Ledger") -> None:
        """Takes from the ledger of a searched sample what it proved, and all about nodes that ran only there.

        Its other doubts and notes are about inputs that the user never asked for.
        """
        new = other._statuses.keys() - self._statuses.keys()
        for name, (status, reason) in other._statuses.items():
            if name in new or status == "fail":
                self.mark([name], status, reason)
        self._doubts |= {name: doubt for name, doubt in other._doubts.items() if name in new}
        self._proved |= other._proved
        for own, others in ((self._notes, other._notes), (self._vacuous, other._vacuous)):
            for key, names in others.items():
                if about_new := [name for name in names if name in new]:
                    own.setdefault(key, {}).update(dict.fromkeys(about_new))  # type: ignore[arg-type]
        self._errors = other._errors | self._errors

    def has_run(self, name: str) -> bool:
        """Tells whether a node has any status yet."""
        return name in self._statuses

    def not_checked(self) -> list[str]:
        """Returns a line for each gap."""
        return [gap.what for gap in self._gaps]

    def notes(self) -> list[Note]:
        """Returns the notes. A vacuous pass gets one only if no other sample made up for it."""
        notes = [
            Note(kind=kind, message=message, nodes=list(x)) for (kind, message), x in self._notes.items()
        ]
        for message, names in self._vacuous.items():
            if unproved := [name for name in names if name not in self._proved]:
                notes.append(Note(kind="vacuous", message=message, nodes=unproved))
        return notes

    def nodes(self, findings: Iterable[Finding]) -> list[NodeResult]:
        """Returns the result of every node, and of every call of a function, which gets its worst node's."""
        for finding in findings:
            self.mark(finding.nodes, "fail")
        results = {}
        for node in all_nodes(self._loaded.model.graph):
            status, reason = self._status_of(node)
            errors: dict[str, Any] = {
                field: float(x) for field, x in self._errors.get(node, {}).items() if x < math.inf
            }
            name = name_of(node)
            results[name] = NodeResult(
                name=name, op_type=node.op_type, status=status, reason=reason, **errors
            )
        for name, (op_type, inlined) in self._loaded.calls.items():
            status = min((results[x].status for x in inlined if x in results), key=_rank, default="unreached")
            results[name] = NodeResult(name=name, op_type=op_type, status=status)
        return list(results.values())

    def decide(self, findings: Sequence[Finding]) -> Decision:
        """Returns the job's verdict."""
        graph = self._loaded.model.graph
        makers = filter(None, (value.producer() for value in graph.outputs))
        has_real_output = any(node.name in self._proved for node in makers)
        coverage = (self._coverage_of(node, has_real_output) for node in all_nodes(graph))
        return decide("node", coverage, self._doubts.values(), list(self._gaps), found=bool(findings))

    def obstacles(self, findings: Sequence[Finding], samples: int) -> list[str]:
        """Returns what would stand in the way of a pass if the findings were accepted."""
        graph = self._loaded.model.graph
        failed = {name for x in findings for name in x.nodes}
        failed |= {
            name for x in findings for each in x.occurrences if not each.searched for name in each.region
        }
        makers = filter(None, (value.producer() for value in graph.outputs))
        has_real_output = any(node.name in self._proved or node.name in failed for node in makers)

        def coverage_of(node: ir.Node) -> Coverage:
            """A loop that its body's finding leaves unjudged goes with that finding."""
            inner = (x.name for body in subgraphs(node) for x in body.all_nodes())
            is_known = node.name in failed or not failed.isdisjoint(inner)
            return "known" if is_known else self._coverage_of(node, has_real_output)

        return obstacles_beside_findings(
            list(map(coverage_of, graph.all_nodes())),
            self._doubts.values(),
            list(self._gaps),
            has_stopped=not self.has_run_samples,
            lacks_whole_run=self._asks_for_all and self.whole_runs < samples,
        )

    def _status_of(self, node: ir.Node) -> tuple[Status, str]:
        if any(map(is_constant, node.outputs)):
            return "constant", ""
        return self._statuses.get(name_of(node), ("unreached", ""))

    def _coverage_of(self, node: ir.Node, has_real_output: bool) -> Coverage:
        status, _ = self._status_of(node)
        if status == "random" and not self._asks_for_all:
            return "skipped"
        if status == "fallback" and _only_counts(node):
            return "skipped"
        if status != "pass" or node.name in self._proved:
            return status
        # Zeros beside real outputs, as of a mask without padding, are like a branch that was not taken.
        return "unreached" if has_real_output else "vacuous"


def _only_counts(node: ir.Node) -> bool:
    """Tells whether a node makes sizes or lengths for others, which runtimes keep on the CPU by design."""
    read = [] if node.op_type in ("Shape", "Size") else [value for value in node.inputs if value]
    is_inner = not any(value.is_graph_output() for value in node.outputs)
    return is_inner and all(x.dtype in (ir.DataType.INT32, ir.DataType.INT64) for x in (*read, *node.outputs))


def gravest(statuses: Iterable[Status]) -> Status:
    """Returns the status that stands for all of these."""
    return min(statuses, key=_rank)


def _rank(status: Status) -> int:
    return _PRECEDENCE.index(status)
