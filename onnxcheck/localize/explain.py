"""From suspects to findings: the fewest nodes, the cause, a workaround, and one finding for each cause."""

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
from onnxcheck.judge.region import Assessment
from onnxcheck.judge.values import Policy
from onnxcheck.localize.cause import Cure, find_cure
from onnxcheck.localize.excerpt import excerpt
from onnxcheck.localize.pictures import error_map, subgraph
from onnxcheck.localize.predicate import OutOfTime, Predicate, gist
from onnxcheck.localize.reproducer import write_reproducer
from onnxcheck.localize.shrink_nodes import fewer_nodes
from onnxcheck.localize.shrink_tensors import has_subgraphs, neutral, smaller_tensors
from onnxcheck.localize.submodel import Submodel
from onnxcheck.localize.suspect import Suspect

_REPEATS = 3
_HANG_SECONDS = 5.0  # a known hang is not waited out in full at every step


@dataclass
class _Study:
    suspect: Suspect
    predicate: Predicate
    submodel: Submodel  # the smallest so far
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

    def explain(self, suspects: Sequence[Suspect]) -> list[Finding]:
        deadline = time.monotonic() + self.budget
        pending, groups = list(suspects), dict[Hashable, list[tuple[Finding, _Study | None]]]()
        precedents: dict[Hashable, _Study] = {}
        while pending:
            suspect, study = pending.pop(0), None
            if suspect.inputs is not None:
                predicate = Predicate(self.pair, self.policy, suspect.symptom, deadline, suspect.threshold)
                original = Submodel.of(suspect.region, suspect.inputs)
                study = _Study(suspect, predicate, original)
                likeness = (gist(suspect.symptom), *(node.op_type for node in original.nodes))
                try:
                    with _impatient(predicate):
                        if not _follow(study, precedents.get(likeness)):
                            _diagnose(study)
                            precedents[likeness] = study
                        pending[:0] = self._check_the_rest(study, original)
                except OutOfTime:
                    study.remarks.append("the time for shrinking ran out; raise --shrink-budget for more")
            finding = _finding(study) if study else suspect.finding()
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

    def _check_the_rest(self, study: _Study, original: Submodel) -> list[Suspect]:
        """One fault can hide another in the same region."""
        culprits = set(study.submodel.names)
        if culprits.issuperset(original.names) or not (rest := study.predicate.cut(original, culprits)):
            return []
        if not rest.outputs:
            return []
        result, first = study.predicate.assess(rest), study.suspect
        if result.symptom:
            return [Suspect(rest.region, rest.inputs, result.symptom, first.sample, first.threshold)]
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
        study.predicate.deadline = deadline
        with _impatient(study.predicate):
            return self._with_reproducer(finding, study, self.reproducers)

    def _with_reproducer(self, finding: Finding, study: _Study, parent: Path) -> Finding:
        submodel, predicate, remarks = study.submodel, study.predicate, list(finding.remarks)
        with suppress(OutOfTime):
            for submodel in smaller_tensors(study.submodel, predicate):  # noqa: B007 (the last is the smallest)
                pass
        predicate.deadline = float("inf")
        if self.anonymize:
            if has_subgraphs(submodel):
                return replace(finding, remarks=[*remarks, "no reproducer: subgraphs cannot be anonymized"])
            submodel, kept = neutral(submodel, predicate)
            if kept:
                remarks.append(f"the fault needs the real values of {', '.join(kept)} in the reproducer")
        symptom = predicate.symptom_of(submodel) or finding
        folder, problem = write_reproducer(parent, finding, submodel, symptom, predicate)
        return replace(finding, reproducer=str(folder), remarks=[*remarks, *filter(None, [problem])])


def _diagnose(study: _Study) -> None:
    predicate = study.predicate
    hang = predicate.symptom.kind == "timeout"
    repeats = [predicate.symptom_of(study.submodel) is not None for _ in range(1 if hang else _REPEATS)]
    if not all(repeats):
        study.remarks.append(f"flaky: it came back in {sum(repeats)} of {len(repeats)} repeats")
        if not any(repeats):
            return
        predicate.attempts = 2 * _REPEATS
    # The cure comes first, since it keeps shrinking from sliding into another fault.
    study.cure = find_cure(study.submodel, predicate)
    predicate.cure, size = study.cure.options, len(study.submodel.nodes)
    for smaller in fewer_nodes(study.submodel, predicate):
        study.submodel = smaller
    if len(study.submodel.nodes) < size and len(study.cure.passes) != 1:
        # With two faults in the region, it took both cures or none to pass.
        study.cure = find_cure(study.submodel, predicate)
        predicate.cure = study.cure.options
    predicate.symptom = predicate.symptom_of(study.submodel) or predicate.symptom


def _follow(study: _Study, precedent: _Study | None) -> bool:
    """Tries the culprits and the cure of a region that has the same ops, as repeated layers do."""
    if precedent is None or precedent.remarks:
        return False
    positions = zip(precedent.suspect.region.node_names, study.suspect.region.node_names, strict=False)
    innocent = {ours for theirs, ours in positions if theirs not in precedent.submodel.names}
    study.predicate.cure = precedent.cure.options
    if (guess := study.predicate.cut(study.submodel, innocent)) and study.predicate.shows(guess):
        study.submodel, study.cure = guess, precedent.cure
        return True
    study.predicate.cure = {}
    return False


def _finding(study: _Study) -> Finding:
    submodel, cure = study.submodel, study.cure
    return study.suspect.finding(
        **asdict(study.predicate.symptom),
        nodes=submodel.names,
        places=[submodel.names],
        op_types=[node.op_type for node in submodel.nodes],
        optimizers=cure.passes,
        cause=cure.cause,
        workaround=_workaround(study.predicate.faulty_backend.spec, cure.options),
        excerpt=excerpt(submodel),
        subgraph=subgraph(submodel.region, submodel.inputs),
        remarks=study.remarks,
    )


def _error_map(study: _Study, output: str) -> ErrorMap | None:
    submodel, predicate = study.submodel, study.predicate
    if output not in submodel.outputs or (right := predicate.right_values(submodel)) is None:
        return None
    [got], index = (
        run_region([predicate.faulty_backend], submodel.region, submodel.inputs),
        submodel.outputs.index(output),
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
def _impatient(predicate: Predicate) -> Iterator[None]:
    worker, timeout = predicate.faulty_backend, predicate.faulty_backend.timeout
    if predicate.symptom.kind == "timeout":
        worker.timeout = min(timeout, _HANG_SECONDS)
    try:
        yield
    finally:
        worker.timeout = timeout
