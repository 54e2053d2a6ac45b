"""Runs both models uncut, measures the end-to-end error, and has the converted one judged as `check` does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from msgspec import structs
from msgspec.structs import asdict

from onnxcheck.align.alignment import own_names
from onnxcheck.align.deployed import as_deployed, runs_as_written
from onnxcheck.align.narrowing import narrow_float, types_in
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Worker
from onnxcheck.findings import Finding, Note, Symptom
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of, subgraphs
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.ahead import RunAhead
from onnxcheck.jobs.compare.broken import broken_as_a_whole
from onnxcheck.jobs.compare.declarations import judge_declarations
from onnxcheck.jobs.compare.goal import OutputMeter
from onnxcheck.jobs.compare.original import Original
from onnxcheck.jobs.compare.races import racing_nodes
from onnxcheck.jobs.compare.reason import origin_of_special_values
from onnxcheck.jobs.compare.replay import Replayer
from onnxcheck.jobs.compare.results import converted_names_remark
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.compare.uncut import UncutSample
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.outputs import departs_when_deployed, gap_from_blank_outputs, judge_special_values
from onnxcheck.judge.races import RaceSearch
from onnxcheck.judge.verdict import Gap
from onnxcheck.judge.whole_model import (
    Parts,
    WholeRun,
    gap_left_by,
    judge_failed_whole_model,
    judge_whole_model,
)
from onnxcheck.localize.suspect import Suspect

_BACKENDS_FAULT = (
    "the sites are right one by one, so look at the backend: `onnxcheck check` on the converted model"
)
_ONLY_DEPLOYED = "a default session has this fault; with the optimiser off, the converted model is right"
_ORIGINAL_DEPARTS = Note(
    kind="deployed",
    message="a default session changes the outputs of both models, or cannot run them; try `onnxcheck check`",
)


@dataclass
class WholeModelResult:
    """What the whole-model runs of one sample have shown. Names are the original's."""

    errors: dict[str, float] = field(default_factory=dict)  # of each output; empty if the model did not run
    deployed_errors: dict[str, float] = field(default_factory=dict)  # the same in a default session, if any
    outputs: tuple[Mapping[str, Value], Mapping[str, Value]] | None = None  # of both models, if both ran
    findings: list[Finding] = field(default_factory=list)
    notes: tuple[Note, ...] = ()
    gap: Gap | None = None


@dataclass(frozen=True)
class WholeModelStage:
    """The stage of `compare` that follows the sites of a sample."""

    original: Original
    converted: Loaded
    aligned: AlignedSample
    judged: Sequence[JudgedSite]
    pair: Pair
    policy: Policy
    settings: Settings
    races: RaceSearch

    def run(
        self, sample: int, *, judge: bool, deployed: bool = True, ahead: RunAhead | None = None
    ) -> WholeModelResult:
        """Runs the models. Without `judge`, as when a site has failed, it only measures the errors.

        With `deployed`, a narrowed model also runs as a default session does.
        """
        converted = self.aligned.alignment.converted
        known = (
            ahead.outputs_for({name: converted[x] for name, x in converted.inputs.items()}) if ahead else None
        )
        raced = self._races(sample) if judge else []
        result = self._run_candidate(sample, judge=judge, known=known)
        result.findings += raced
        if deployed and result.errors and self._is_narrowed and runs_as_written(self.pair.candidate):
            self._add_deployed(result, sample, judge=judge and not result.findings)
        if judge and not result.findings:
            told = judge_declarations(self._models, self.aligned.alignment, sample)
            result.findings += [told] if isinstance(told, Finding) else []
            result.notes += (told,) if isinstance(told, Note) else ()
        return result

    def _races(self, sample: int) -> list[Finding]:
        suspects = racing_nodes(self.aligned.alignment.converted, self.races, self.pair, self.policy, sample)
        return list(map(self._in_original, self._explained(suspects))) if suspects else []

    def _explained(self, suspects: Sequence[Suspect]) -> list[Finding]:
        from onnxcheck.localize.explain import Explainer

        self.settings.tell("explaining")
        folder = None if self.settings.reproducers is None else Path(self.settings.reproducers)
        return Explainer(self.pair, self.policy, self.settings.shrink_budget, folder).explain(suspects)

    @cached_property
    def _of_original(self) -> Mapping[str, Value] | Failure:
        return self.original.run_uncut(self.aligned.alignment.original)

    @cached_property
    def _meter(self) -> OutputMeter:
        """Measures against the uncut original, unless that fails, or is its trace but for what threads change."""
        is_recorded = self.aligned.alignment.original.ran_node_by_node
        if (is_recorded and self._is_narrowed) or isinstance(self._of_original, Failure):
            return self.aligned.meter
        return self.aligned.meter.against(self._of_original)

    @property
    def _is_narrowed(self) -> bool:
        return any(each.site.narrowed for each in self.judged)

    @property
    def _models(self) -> tuple[Loaded, Loaded]:
        return self.original.loaded, self.converted

    def _run_candidate(self, sample: int, *, judge: bool, known: Outputs | None = None) -> WholeModelResult:
        aligned, meter, result = self.aligned, self._meter, WholeModelResult()
        with UncutSample(self.converted, aligned.alignment.converted) as model:
            job = model.job(model.feeds, model.recorded)
            outcome = known or self.pair.candidate.run(job)
            if isinstance(outcome, Failure):
                judgement = judge_failed_whole_model(outcome, lambda: self._of_original)
                if judge and not isinstance(self._of_original, Failure):
                    found = broken_as_a_whole(self._models, aligned.alignment, model, outcome, self.pair)
                    if found:
                        return WholeModelResult(findings=[structs.replace(found, sample=sample)])
            else:
                for_oracle = model.as_region(model.feeds, model.recorded)
                run = WholeRun(self.pair, job, outcome, model.output_names, for_oracle)
                got = aligned.decoded(run.named(outcome))
                result.errors, result.outputs = meter.errors(got), (meter.right, got)
                if not judge:
                    return result
                result.gap = gap_from_blank_outputs(meter.masked_all(meter.right))
                judgement = self._judge(run)
                if judgement.status == "pass":
                    result.findings = self._new_special_values(got, sample)
            result.notes = judgement.notes
            result.gap = result.gap or gap_left_by(judgement) or _gap_from_random_loops(model)
            if judge and judgement.symptom:
                result.findings = self._explain(model, judgement, sample)
            self.pair.candidate.forget(job.key)
        return result

    def _add_deployed(self, result: WholeModelResult, sample: int, *, judge: bool) -> None:
        """Measures the errors of a default session. Where they are far larger, that run is judged too."""
        candidate = self.pair.candidate
        with UncutSample(self.converted, self.aligned.alignment.converted) as model, as_deployed(candidate):
            outcome = model.run_once(candidate)
        if isinstance(outcome, Outputs):
            result.deployed_errors = self._meter.errors(self.aligned.decoded(model.named(outcome)))
        written, deployed = (
            max(result.errors.values()),
            max(result.deployed_errors.values(), default=math.inf),
        )
        if not (judge and departs_when_deployed(written, deployed)):
            return
        if self._original_departs_too(written):
            result.notes += (_ORIGINAL_DEPARTS,)
            return
        with Worker(candidate.spec.setting(opt="all"), candidate.libraries, candidate.timeout) as worker:
            stage = replace(self, pair=Pair(self.pair.reference, worker))
            found = stage._run_candidate(sample, judge=True)
        result.findings = [structs.replace(x, remarks=[*x.remarks, _ONLY_DEPLOYED]) for x in found.findings]
        if isinstance(outcome, Failure) and not found.findings:
            message = f"a default session cannot run the converted model: {outcome.message}"
            result.notes += (Note(kind="deployed", message=message),)

    def _original_departs_too(self, written: float) -> bool:
        outputs = self.original.run_uncut(self.aligned.alignment.original, deployed=True)
        return isinstance(outputs, Failure) or departs_when_deployed(written, self._meter.error(outputs))

    def _judge(self, run: WholeRun) -> Judgement:
        """Judges the run in the converted model's own names and types."""
        alignment = self.aligned.alignment
        # A runtime may hand a narrow float on in float32, so only the uncut run shows what such an original gives.
        meter = self._meter if narrow_float(types_in(alignment.original.graph.nodes)) else self.aligned.meter
        accepted = [site.error for site in alignment.sites.values()]
        parts = Parts(
            self.aligned.encoded(meter.right),
            Replayer(alignment.converted),
            accepted,
            differ=True,
            order_matters=self.races.order_matters,
        )
        return judge_whole_model(run, parts, self.policy)

    def _new_special_values(self, got: Mapping[str, Value], sample: int) -> list[Finding]:
        """Returns a finding if errors that each site may have lead to a NaN or an infinity in an output."""
        meter = self._meter
        judgement = judge_special_values(meter.masked_all(meter.right), meter.masked_all(got))
        if not judgement.symptom:
            return []
        cause, nodes = origin_of_special_values(self.aligned.alignment, self.judged)
        return [Finding(**asdict(judgement.symptom), nodes=nodes, cause=cause, sample=sample)]

    def _explain(self, model: UncutSample, judgement: Judgement, sample: int) -> list[Finding]:
        """Shrinks a fault of the whole model, which takes another reference, unless threads are the cause."""
        suspect = model.suspect(judgement, model.feeds, model.recorded, sample)
        everything = suspect.finding()
        findings = [everything]
        may_be_threads = suspect.symptom.kind in ("value", "special") and self.pair.candidate.uses_threads
        sides_differ = self.pair.reference.spec != self.pair.candidate.spec
        if suspect.inputs is not None and (sides_differ or may_be_threads):
            findings = self._explained([suspect])
        # Where shrinking got nowhere, the output says more than a list of all nodes.
        is_located = [bool(x.cause) or len(x.nodes) < len(everything.nodes) for x in findings]
        located = [self._in_original(x) for x, located in zip(findings, is_located, strict=True) if located]
        at_output = self._at_output(suspect.symptom, sample)
        if findings[0].reproducer:
            remarks = [*findings[0].remarks, *at_output.remarks]
            at_output = structs.replace(at_output, reproducer=findings[0].reproducer, remarks=remarks)
        return located or [at_output]

    def _in_original(self, finding: Finding) -> Finding:
        """Renames the nodes of a finding in the converted model to those of the sites that they are in."""
        sites = self.aligned.alignment.sites.values()

        def renamed(place: list[str]) -> list[str]:
            touched = (site for site in sites if not set(place).isdisjoint(own_names(site.converted)))
            return list(dict.fromkeys(name for site in touched for name in site.node_names))

        places = list(map(renamed, finding.places))
        remarks = [*converted_names_remark(finding.places[0], places[0]), *finding.remarks, _BACKENDS_FAULT]
        output = finding.output if places[0] else self._original_output(finding.output)
        nodes = list(dict.fromkeys(name for place in places for name in place))
        occurrences = [
            structs.replace(x, nodes=renamed(x.nodes), region=renamed(x.region)) for x in finding.occurrences
        ]
        return structs.replace(
            finding,
            occurrences=occurrences,
            nodes=nodes,
            places=places if nodes else [],
            output=output,
            remarks=remarks,
        )

    def _at_output(self, symptom: Symptom, sample: int) -> Finding:
        gave_outputs = bool(symptom.output)
        symptom = structs.replace(
            symptom, wrong_side="candidate", output=self._original_output(symptom.output)
        )
        if gave_outputs:
            return Finding(**asdict(symptom), nodes=[], remarks=[_BACKENDS_FAULT], sample=sample)
        return Finding(
            **asdict(symptom), nodes=[], cause="the converted model fails as a whole", sample=sample
        )

    def _original_output(self, converted_name: str) -> str:
        """Returns the name of the original's output that this one stands for, or else that of its first."""
        names = list(self.aligned.meter.right)
        return next((x for x in names if self.aligned.outputs[x].name == converted_name), names[0])


def _gap_from_random_loops(model: UncutSample) -> Gap | None:
    """Returns a gap if a loop draws random numbers, since its result can then be compared with nothing."""
    loops = [name_of(node) for node in model.fed if subgraphs(node)]
    if not loops:
        return None
    what = f"the result of {listed(loops)}, whose body has a random op"
    return Gap(
        what, "random ops in a loop cannot be compared; export both models with their noise as an input"
    )
