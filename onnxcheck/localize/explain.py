"""Turns suspects into findings: the fewest nodes, the cause, a workaround, and one finding for each cause."""

import dataclasses
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import asdict, replace

from onnxcheck import thresholds
from onnxcheck.backends.pair import Pair, Solo
from onnxcheck.backends.worker import Worker
from onnxcheck.findings import ErrorMap, Finding, worst_occurrences
from onnxcheck.graph.region import Region
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.races import ONCE, THOROUGH
from onnxcheck.judge.threads import ONE_THREAD
from onnxcheck.localize.cause import Cause, find_cause
from onnxcheck.localize.excerpt import excerpt
from onnxcheck.localize.pictures import error_map, subgraph
from onnxcheck.localize.predicate import OutOfTime, Predicate, gist
from onnxcheck.localize.reproducer import write_reproducer
from onnxcheck.localize.shrink_nodes import fewer_nodes
from onnxcheck.localize.shrink_tensors import has_subgraphs, neutral, smaller_tensors
from onnxcheck.localize.submodel import Submodel
from onnxcheck.localize.suspect import Suspect
from onnxcheck.oracle.forest import ML

_HANG_SECONDS = 5.0  # a known hang is not waited out in full at every step
_SOMETIMES = "flaky: with several threads, it shows in only some runs"


@dataclass
class _Study:
    """What is known of one suspect so far."""

    suspect: Suspect
    predicate: Predicate
    submodel: Submodel  # the smallest that shows the fault
    cause: Cause = field(default_factory=Cause)
    remarks: list[str] = field(default_factory=list)


@dataclass
class Explainer:
    """Explains the suspects of one job."""

    backends: Pair | Solo
    policy: Policy
    budget: float  # seconds for shrinking nodes; reproducers get as much again
    reproducers: Path | None = None
    anonymize: bool = False
    #: Told of the nodes that shared a region with a culprit, once they have been judged without it.
    on_cleared: Callable[[Region, Judgement], None] = lambda region, judgement: None

    def explain(self, suspects: Sequence[Suspect]) -> list[Finding]:
        """Returns one finding for each cause, with every place that has it."""
        deadline = time.monotonic() + self.budget
        pending = list(suspects)
        precedents: dict[Hashable, _Study] = {}
        groups: dict[Hashable, list[tuple[Finding, _Study | None]]] = {}
        while pending:
            suspect, study = pending.pop(0), None
            if suspect.inputs is not None:
                policy = dataclasses.replace(self.policy, rejects_inaccuracy=bool(suspect.harm))
                predicate = Predicate(self.backends, policy, suspect.symptom, deadline, suspect.shrink_above)
                study = _Study(suspect, predicate, Submodel.of(suspect.region, suspect.inputs))
                pending[:0] = self._study(study, precedents)
            finding = _finding(study) if study else suspect.finding()
            cause = finding.kind, gist(finding), finding.wrong_side, finding.cause
            groups.setdefault((*cause, *sorted(set(finding.op_types))), []).append((finding, study))
        deadline = time.monotonic() + self.budget
        return [self._merge(group, deadline) for group in groups.values()]

    def _study(self, study: _Study, precedents: dict[Hashable, _Study]) -> list[Suspect]:
        """Shrinks a suspect and finds its cause. Returns further suspects that it hid."""
        whole = study.submodel
        likeness = gist(study.suspect.symptom), *(node.op_type for node in whole.nodes)
        try:
            with _impatient(study.predicate):
                if not _follow(study, precedents.get(likeness)):
                    _diagnose(study)
                    precedents[likeness] = study
                return self._check_the_rest(study, whole)
        except OutOfTime:
            study.remarks.append("the time for shrinking ran out; `check --shrink-budget` gives it more")
            return []

    def _check_the_rest(self, study: _Study, whole: Submodel) -> list[Suspect]:
        """Judges a region without its culprits, since one fault can hide another."""
        culprits, first = set(study.submodel.names), study.suspect
        rest = None if culprits.issuperset(whole.names) else study.predicate.cut(whole, culprits)
        if not rest or not rest.outputs:
            return []
        judgement = dataclasses.replace(study.predicate, policy=self.policy).judge(rest)
        if judgement.symptom:
            return [
                dataclasses.replace(
                    first, region=rest.region, inputs=rest.inputs, symptom=judgement.symptom, harm=""
                )
            ]
        if first.shrink_above is None:
            self.on_cleared(rest.region, judgement)
        return []

    def _merge(self, group: list[tuple[Finding, _Study | None]], deadline: float) -> Finding:
        finding, study = group[0]
        places = [list(place) for place in dict.fromkeys(tuple(each.nodes) for each, _ in group)]
        nodes = list(dict.fromkeys(name for place in places for name in place))
        occurrences = worst_occurrences(x for each, _ in group for x in each.occurrences)
        finding = replace(finding, places=places, nodes=nodes, occurrences=occurrences)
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
            # A race grows rarer as its tensors shrink.
            for smaller in () if predicate.effort == THOROUGH else smaller_tensors(study.submodel, predicate):
                submodel = smaller
        predicate.deadline = float("inf")
        if self.anonymize:
            if has_subgraphs(submodel):
                return replace(finding, remarks=[*remarks, "no reproducer: subgraphs cannot be anonymized"])
            if any(node.domain == ML for node in submodel.nodes):
                remark = f"no reproducer: the attributes of {ML} hold the model's weights, and cannot be anonymized"
                return replace(finding, remarks=[*remarks, remark])
            if any(node.op_type in ("StringNormalizer", "TfIdfVectorizer") for node in submodel.nodes):
                return replace(
                    finding, remarks=[*remarks, "no reproducer: a vocabulary cannot be anonymized"]
                )
            submodel, kept = neutral(submodel, predicate)
            if kept:
                remarks.append(f"the fault needs the real values of {', '.join(kept)} in the reproducer")
        symptom = predicate.symptom_of(submodel) or finding
        folder, problem = write_reproducer(parent, finding, submodel, symptom, predicate)
        return replace(finding, reproducer=str(folder), remarks=[*remarks, *filter(None, [problem])])


def _diagnose(study: _Study) -> None:
    predicate = study.predicate
    if not _recurs(study):
        return
    # The cause comes first, since its workaround keeps shrinking from sliding into another fault.
    study.cause = find_cause(study.submodel, predicate)
    predicate.workaround, size = study.cause.workaround, len(study.submodel.nodes)
    for smaller in fewer_nodes(study.submodel, predicate):
        study.submodel = smaller
    if len(study.submodel.nodes) < size and len(study.cause.passes) != 1:
        # With two faults in the region, it took the workarounds of both to pass.
        study.cause = find_cause(study.submodel, predicate)
        predicate.workaround = study.cause.workaround
    predicate.symptom = predicate.symptom_of(study.submodel) or predicate.symptom


def _recurs(study: _Study) -> bool:
    """Tells whether the fault comes back, and gives the predicate the threads and attempts which that takes."""
    predicate, backend = study.predicate, study.predicate.faulty_backend
    runs = 1 if predicate.symptom.kind == "timeout" else thresholds.FLAKY_REPEATS

    def count() -> int:
        return sum(predicate.symptom_of(study.submodel) is not None for _ in range(runs))

    recurrences = count()
    if recurrences == runs:
        return True
    if backend.parts_use_threads or (study.suspect.on_threads and backend.uses_threads and not recurrences):
        predicate.effort = ONCE
        if count() == runs and not backend.parts_use_threads:
            return True
        predicate.effort = THOROUGH
        for predicate.attempts in range(1, runs + 1):
            if predicate.symptom_of(study.submodel):
                study.remarks.append(_SOMETIMES)
                return True
        predicate.effort, predicate.attempts = None, 1
        if not recurrences:
            study.remarks.append("flaky: it showed in a run with several threads, and did not come back")
            return False
    study.remarks.append(f"flaky: it came back in {recurrences} of {runs} repeats")
    predicate.attempts = 2 * runs if recurrences else 1
    return bool(recurrences)


def _follow(study: _Study, precedent: _Study | None) -> bool:
    """Tries the culprits and the cause of an earlier region with the same ops, as repeated layers have."""
    if precedent is None or precedent.remarks not in ([], [_SOMETIMES]):
        return False
    namesakes = zip(precedent.suspect.region.node_names, study.suspect.region.node_names, strict=False)
    innocent = {name for earlier, name in namesakes if earlier not in precedent.submodel.names}
    study.predicate.workaround = precedent.cause.workaround
    study.predicate.effort = precedent.predicate.effort if study.suspect.on_threads else None
    guess = study.predicate.cut(study.submodel, innocent)
    if guess and study.predicate.shows(guess):
        study.submodel, study.cause = guess, precedent.cause
        study.remarks += precedent.remarks if study.predicate.effort else []
        return True
    study.predicate.workaround, study.predicate.effort = {}, None
    return False


def _finding(study: _Study) -> Finding:
    submodel, cause = study.submodel, study.cause
    return study.suspect.finding(
        **asdict(study.predicate.symptom),
        nodes=submodel.names,
        places=[submodel.names],
        op_types=[node.op_type for node in submodel.nodes],
        optimizers=cause.passes,
        cause=cause.description,
        workaround=_workaround(study.predicate.faulty_backend, cause.workaround),
        excerpt=excerpt(submodel),
        subgraph=subgraph(submodel.region, submodel.inputs),
        remarks=[*filter(None, [study.suspect.harm]), *study.remarks],
    )


def _error_map(study: _Study, output: str) -> ErrorMap | None:
    submodel, predicate = study.submodel, study.predicate
    right = predicate.right_values(submodel) if output in submodel.outputs else None
    if right is None:
        return None
    got = predicate.wrong_values(submodel)
    index = submodel.outputs.index(output)
    return None if got is None else error_map(right[index], got[index])


def _workaround(backend: Worker, options: Mapping[str, str]) -> dict[str, str]:
    if not options:
        return {}
    spec = backend.spec
    if options == ONE_THREAD:
        others = (
            'compile_model(..., {"INFERENCE_NUM_THREADS": 1})'
            if spec.name == "openvino-runtime"
            else "threads=1"
        )
        python = "options.intra_op_num_threads = 1" if backend.is_ort else others
    elif spec.name == "web":
        passes, level = (
            options.get("disable", "").replace("+", ";"),
            options.get("opt", "").replace("none", "disabled"),
        )
        setting = (
            f"extra: {{'optimization.disable_specified_optimizers': {passes!r}}}"
            if passes
            else f"graphOptimizationLevel: {level!r}"
        )
        python = f"InferenceSession.create(..., {{{setting}}})"
    elif "disable" in options:
        python = f"InferenceSession(..., disabled_optimizers={options['disable'].split('+')!r})"
    else:
        level = "DISABLE_ALL" if options["opt"] == "none" else f"ENABLE_{options['opt'].upper()}"
        python = f"options.graph_optimization_level = GraphOptimizationLevel.ORT_{level}"
    return {"python": python, "backend": str(spec.setting(**options))}


@contextmanager
def _impatient(predicate: Predicate) -> Iterator[None]:
    """Shortens the faulty backend's timeout while a hang is studied."""
    worker, timeout = predicate.faulty_backend, predicate.faulty_backend.timeout
    if predicate.symptom.kind == "timeout":
        worker.timeout = min(timeout, _HANG_SECONDS)
    try:
        yield
    finally:
        worker.timeout = timeout
