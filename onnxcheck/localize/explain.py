"""From incidents to findings: the fewest nodes, the cause, a workaround, and one finding for each cause."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import asdict, replace

from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Outputs
from onnxcheck.findings import ErrorMap, Finding
from onnxcheck.graph.region import Region
from onnxcheck.judge.assess import Assessment
from onnxcheck.judge.verdict import Policy
from onnxcheck.localize.cure import Cure, find_cure
from onnxcheck.localize.excerpt import excerpt
from onnxcheck.localize.incident import Incident
from onnxcheck.localize.pictures import error_map, subgraph
from onnxcheck.localize.reproducer import write_reproducer
from onnxcheck.localize.shrink import fewer_nodes
from onnxcheck.localize.specimen import Specimen
from onnxcheck.localize.tensors import has_subgraphs, neutral, smaller_tensors
from onnxcheck.localize.trial import OutOfTime, Trials, gist

_REPEATS = 3
_HANG_SECONDS = 5.0  # a known hang is not waited out in full at every step


@dataclass
class _Study:
    incident: Incident
    trials: Trials
    specimen: Specimen  # the smallest so far
    cure: Cure = field(default_factory=Cure)
    remarks: list[str] = field(default_factory=list)


@dataclass
class Explainer:
    pair: Pair
    policy: Policy
    budget: float  # seconds for shrinking nodes; reproducers get as much again
    reproducers: Path | None = None
    anonymize: bool = False
    #: Told of the nodes that shared a region with a culprit, once they have been checked without it.
    on_cleared: Callable[[Region, Assessment], None] = lambda region, assessment: None

    def explain(self, incidents: Sequence[Incident]) -> list[Finding]:
        deadline = time.monotonic() + self.budget
        pending, groups = list(incidents), dict[Hashable, list[tuple[Finding, _Study | None]]]()
        precedents: dict[Hashable, _Study] = {}
        while pending:
            incident, study = pending.pop(0), None
            if incident.inputs is not None:
                trials = Trials(self.pair, self.policy, incident.symptom, deadline, incident.threshold)
                original = Specimen.of(incident.region, incident.inputs)
                study = _Study(incident, trials, original)
                likeness = (gist(incident.symptom), *(node.op_type for node in original.nodes))
                try:
                    with _impatient(trials):
                        if not _follow(study, precedents.get(likeness)):
                            _diagnose(study)
                            precedents[likeness] = study
                        pending[:0] = self._check_the_rest(study, original)
                except OutOfTime:
                    study.remarks.append("the time for shrinking ran out; raise --shrink-budget for more")
            finding = _finding(study) if study else incident.finding()
            cause = (
                finding.kind,
                gist(finding),
                finding.wrong_side,
                finding.cause,
                *sorted(set(finding.op_types)),
            )
            groups.setdefault(cause, []).append((finding, study))
        deadline = time.monotonic() + self.budget
        return [self._merge(group, deadline) for group in groups.values()]

    def _check_the_rest(self, study: _Study, original: Specimen) -> list[Incident]:
        """One fault can hide another in the same region."""
        culprits = set(study.specimen.names)
        if culprits.issuperset(original.names) or not (rest := study.trials.cut(original, culprits)):
            return []
        if not rest.outputs:
            return []
        result, first = study.trials.assess(rest), study.incident
        if result.symptom:
            return [Incident(rest.region, rest.inputs, result.symptom, first.sample, first.threshold)]
        if first.threshold is None:
            self.on_cleared(rest.region, result)
        return []

    def _merge(self, group: list[tuple[Finding, _Study | None]], deadline: float) -> Finding:
        finding, study = group[0]
        places = [list(place) for place in dict.fromkeys(tuple(each.nodes) for each, _ in group)]
        finding = replace(
            finding, places=places, nodes=list(dict.fromkeys(x for place in places for x in place))
        )
        if study and finding.kind in ("value", "special"):
            finding = replace(finding, error_map=_error_map(study, finding.output))
        if self.reproducers is None or study is None:
            return finding
        study.trials.deadline = deadline
        with _impatient(study.trials):
            return self._with_reproducer(finding, study, self.reproducers)

    def _with_reproducer(self, finding: Finding, study: _Study, parent: Path) -> Finding:
        specimen, trials, remarks = study.specimen, study.trials, list(finding.remarks)
        with suppress(OutOfTime):
            for specimen in smaller_tensors(study.specimen, trials):  # noqa: B007 (the last is the smallest)
                pass
        trials.deadline = float("inf")
        if self.anonymize:
            if has_subgraphs(specimen):
                return replace(finding, remarks=[*remarks, "no reproducer: subgraphs cannot be anonymized"])
            specimen, kept = neutral(specimen, trials)
            if kept:
                remarks.append(f"the fault needs the real values of {', '.join(kept)} in the reproducer")
        symptom = trials.symptom_of(specimen) or finding
        folder, problem = write_reproducer(parent, finding, specimen, symptom, trials)
        return replace(finding, reproducer=str(folder), remarks=[*remarks, *filter(None, [problem])])


def _diagnose(study: _Study) -> None:
    trials = study.trials
    hang = trials.symptom.kind == "timeout"
    repeats = [trials.symptom_of(study.specimen) is not None for _ in range(1 if hang else _REPEATS)]
    if not all(repeats):
        study.remarks.append(f"flaky: it came back in {sum(repeats)} of {len(repeats)} repeats")
        if not any(repeats):
            return
        trials.attempts = 2 * _REPEATS
    # The cure comes first, since it keeps shrinking from sliding into another fault.
    study.cure = find_cure(study.specimen, trials)
    trials.cure, size = study.cure.options, len(study.specimen.nodes)
    for smaller in fewer_nodes(study.specimen, trials):
        study.specimen = smaller
    if len(study.specimen.nodes) < size and len(study.cure.passes) != 1:
        # With two faults in the region, it took both cures or none to pass.
        study.cure = find_cure(study.specimen, trials)
        trials.cure = study.cure.options
    trials.symptom = trials.symptom_of(study.specimen) or trials.symptom


def _follow(study: _Study, precedent: _Study | None) -> bool:
    """Tries the culprits and the cure of a region that has the same ops, as repeated layers do."""
    if precedent is None or precedent.remarks:
        return False
    positions = zip(precedent.incident.region.node_names, study.incident.region.node_names, strict=False)
    innocent = {ours for theirs, ours in positions if theirs not in precedent.specimen.names}
    study.trials.cure = precedent.cure.options
    if (guess := study.trials.cut(study.specimen, innocent)) and study.trials.shows(guess):
        study.specimen, study.cure = guess, precedent.cure
        return True
    study.trials.cure = {}
    return False


def _finding(study: _Study) -> Finding:
    specimen, cure = study.specimen, study.cure
    return study.incident.finding(
        **asdict(study.trials.symptom),
        nodes=specimen.names,
        places=[specimen.names],
        op_types=[node.op_type for node in specimen.nodes],
        optimizers=cure.passes,
        cause=cure.cause,
        workaround=_workaround(study.trials.suspect.spec, cure.options),
        excerpt=excerpt(specimen),
        subgraph=subgraph(specimen.region, specimen.inputs),
        remarks=study.remarks,
    )


def _error_map(study: _Study, output: str) -> ErrorMap | None:
    specimen, trials = study.specimen, study.trials
    if output not in specimen.outputs or (right := trials.right_values(specimen)) is None:
        return None
    [got], index = (
        run_region([trials.suspect], specimen.region, specimen.inputs),
        specimen.outputs.index(output),
    )
    return error_map(right[index], got.values[index]) if isinstance(got, Outputs) else None


def _workaround(spec: Spec, options: Mapping[str, str]) -> dict[str, str]:
    if not options:
        return {}
    if "disable" in options:
        python = f"InferenceSession(..., disabled_optimizers={options['disable'].split('+')!r})"
    else:
        level = "DISABLE_ALL" if options["opt"] == "none" else f"ENABLE_{options['opt'].upper()}"
        python = f"options.graph_optimization_level = GraphOptimizationLevel.ORT_{level}"
    return {"python": python, "backend": str(spec.setting(**options))}


@contextmanager
def _impatient(trials: Trials) -> Iterator[None]:
    worker, timeout = trials.suspect, trials.suspect.timeout
    if trials.symptom.kind == "timeout":
        worker.timeout = min(timeout, _HANG_SECONDS)
    try:
        yield
    finally:
        worker.timeout = timeout
