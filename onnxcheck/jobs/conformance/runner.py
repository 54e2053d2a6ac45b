"""Takes one sweep of conformance cases from their list to the report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path

from msgspec.structs import asdict, replace

from onnxcheck.cases.case import Case
from onnxcheck.errors import InputError
from onnxcheck.findings import CaseResult, Finding, Note, Report
from onnxcheck.jobs.conformance import tasks
from onnxcheck.jobs.conformance.baseline import Baseline, BaselineMatch
from onnxcheck.jobs.conformance.grouping import Group, group_failures
from onnxcheck.jobs.conformance.journal import Journal
from onnxcheck.jobs.conformance.pool import completed
from onnxcheck.jobs.conformance.records import Batch, Explanation, Identity, Record, Target
from onnxcheck.jobs.results import own_versions, seconds_since
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.verdict import Gap, decide
from onnxcheck.localize.reproducer import new_folder

BATCH = 50  # cases in a task: a fraction of a second on the CPU, and far more than it costs to send them
_BY_GRAVITY = ["value", "special", "shape", "dtype", "crash", "timeout", "error"]  # the silent ones first


class Sweep:
    """The cases of one `conformance` job, and the records of those that have run.

    `everything` says that the cases are the whole catalogue.
    """

    def __init__(
        self, target: Target, cases: Sequence[Case], settings: Settings, baseline: Baseline, everything: bool
    ) -> None:
        self.target, self.settings, self.baseline, self.everything = target, settings, baseline, everything
        self.cases = {case.id: case for case in cases}
        self.identity: Identity | None = None
        self.has_others = False  # the journal has results that this selection leaves out
        self._records: dict[str, Record] = {}
        self._explanations: dict[str, Finding] = {}  # by the id of a group's example

    @property
    def records(self) -> list[Record]:
        """The records in the catalogue's order, whichever finished first."""
        return [self._records[key] for key in self.cases if key in self._records]

    @property
    def finished(self) -> bool:
        """Whether every case has a record."""
        return self._records.keys() >= self.cases.keys()

    def run(self, pool: Executor | None, journal: Journal | None) -> None:
        """Runs the cases that the journal does not have yet."""
        for batch in journal.recover() if journal else ():
            self._add(batch)
            self.has_others |= any(record.result.id not in self.cases for record in batch.records)
        waiting = [case for key, case in self.cases.items() if key not in self._records]
        # Even with nothing left to run, the backend must show that it is the one in the journal.
        calls = [(self.target, waiting[at : at + BATCH]) for at in range(0, len(waiting) or 1, BATCH)]
        for _, batch in completed(pool, tasks.run_batch, calls):
            self._add(batch)
            if journal:
                journal.append(batch)
            self.settings.tell("cases", len(self._records), len(self.cases))
            if self.settings.fail_fast and any(record.symptom for record in batch.records) and self._groups():
                return

    def _add(self, batch: Batch) -> None:
        if self.identity not in (None, batch.identity):
            raise InputError(
                f"backend {self.target.backend} is not the same throughout the cluster or the journal: "
                f"{_described(batch.identity)}, against {_described(self.identity)}"
            )
        self.identity = batch.identity
        self._records.update((x.result.id, x) for x in batch.records if x.result.id in self.cases)

    def explain(self, pool: Executor | None) -> None:
        """Shrinks and explains one example of each group of failures."""
        examples, parent = [group.example for group in self._groups()], self.settings.reproducers
        calls = [(self.target, self.cases[x.result.id], x.symptom, parent is not None) for x in examples]
        explanations = {}
        for position, explanation in completed(pool, tasks.explain, calls):
            explanations[position] = explanation
            self.settings.tell("explaining", len(explanations), len(calls))
        for position, example in enumerate(examples):  # folders are numbered in this order
            self._explanations[example.result.id] = self._saved(explanations[position])

    def _saved(self, explanation: Explanation) -> Finding:
        if not explanation.files or self.settings.reproducers is None:
            return explanation.finding
        with new_folder(Path(self.settings.reproducers), explanation.finding.op_types) as (folder, stage):
            for name, data in explanation.files.items():
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                (stage / name).write_bytes(data)
        return replace(explanation.finding, reproducer=str(folder))

    def _baseline_match(self) -> BaselineMatch:
        results = [record.result for record in self.records]
        return self.baseline.apply(results, everything=self.everything and self.finished)

    def write_baseline(self, path: Path) -> None:
        """Writes the failures as a baseline."""
        title = f"{self.target.backend}: {_described(self.identity)}"
        self._baseline_match().write(path, [record.result for record in self.records], title)

    def _groups(self) -> list[Group]:
        records, known = self.records, self._baseline_match().known
        failures = [x for x in records if x.symptom and x.result.id not in known]
        groups = group_failures(failures, [x for x in records if x.result.status == "pass" and x.traits])
        return sorted(groups, key=_gravity)

    def _finding(self, group: Group) -> Finding:
        example = group.example
        assert example.symptom is not None
        ids = [example.result.id, *(x.result.id for x in group.records if x is not example)]
        finding = self._explanations.get(ids[0]) or Finding(
            **asdict(example.symptom), nodes=[], op_types=example.op_types, optimizers=example.optimizers
        )
        share = f"it shows in {len(ids):,} of the {len(ids) + group.passing:,} cases with that condition"
        return replace(
            finding,
            nodes=ids,
            places=[[key] for key in ids],
            condition=" and ".join(group.condition),
            remarks=[*finding.remarks, share] if group.condition else finding.remarks,
        )

    def report(self, started: float) -> Report:
        """Returns the report of the cases that have run so far."""
        match = self._baseline_match()
        results = [_excused(x.result) if x.result.id in match.known else x.result for x in self.records]
        left = len(self.cases) - len(results)
        gaps = (
            [Gap(f"{left:,} cases after the sweep stopped", "run it again; --resume keeps its progress")]
            if left
            else []
        )
        findings = [self._finding(group) for group in self._groups()]
        decision = decide("case", (result.status for result in results), (), gaps, found=bool(findings))
        return Report(
            job="conformance",
            verdict=decision.verdict,
            next_steps=decision.next_steps,
            findings=findings,
            notes=[*match.notes(), *self._notes()],
            cases=results,
            not_checked=[gap.what for gap in gaps],
            reference="oracle",
            candidate=self.target.backend,
            versions={
                "onnxcheck": own_versions(),
                "candidate": self.identity.versions if self.identity else {},
            },
            seconds=seconds_since(started),
        )

    def _notes(self) -> Iterator[Note]:
        precision = self.identity.precision if self.identity else "f32"
        if precision != "f32":
            message = f"the candidate computes float32 in {precision} here, and the bounds follow that"
            yield Note(kind="precision", message=message)
        merged = defaultdict(list)
        for record in self.records:
            for note in record.notes:
                merged[note].append(record.result.id)
        for (kind, message), ids in sorted(merged.items()):
            yield Note(kind=kind, message=message, nodes=ids)


def _gravity(group: Group) -> tuple[int, int]:
    symptom = group.example.symptom
    assert symptom is not None
    return _BY_GRAVITY.index(symptom.kind), -len(group.records)


def _excused(result: CaseResult) -> CaseResult:
    return replace(result, status="known", reason=f"{result.status}: {result.reason}")


def _described(identity: Identity | None) -> str:
    assert identity is not None
    return ", ".join([*map(" ".join, identity.versions.items()), identity.precision])
