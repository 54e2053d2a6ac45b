"""Runs the converted model uncut, measures its end-to-end error, and has that run judged as `check` does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from onnxcheck.align.alignment import own_names
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.flat_graph import results
from onnxcheck.align.region_runner import learn_type
from onnxcheck.align.sameness import runs_once
from onnxcheck.align.trace import Trace
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outcome
from onnxcheck.backends.pair import Pair
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.findings import Finding, Note, Symptom
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of, subgraphs
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.replay import Replayer
from onnxcheck.jobs.compare.results import converted_names_remark
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.uncut_model import UncutModel
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.outputs import gap_from_blank_outputs, judge_special_values
from onnxcheck.judge.verdict import Gap
from onnxcheck.judge.whole_model import (
    Parts,
    WholeRun,
    gap_left_by,
    judge_failed_whole_model,
    judge_whole_model,
)
from onnxcheck.localize.explain import Explainer

_BACKENDS_FAULT = (
    "the sites are right one by one, so look at the backend: `onnxcheck check` on the converted model"
)


@dataclass
class WholeModelResult:
    """What the whole-model run of one sample has shown. Names are the original's."""

    errors: dict[str, float] = field(default_factory=dict)  # of each output; empty if the model did not run
    findings: list[Finding] = field(default_factory=list)
    notes: tuple[Note, ...] = ()
    gap: Gap | None = None


@dataclass(frozen=True)
class WholeModelStage:
    """The stage of `compare` that follows the sites of a sample."""

    original: Loaded
    converted: Loaded
    aligned: AlignedSample
    pair: Pair
    policy: Policy
    settings: Settings

    def run(self, sample: int, *, judge: bool) -> WholeModelResult:
        """Runs the model. Without `judge`, as when a site has failed, it only measures the errors."""
        aligned, trace = self.aligned, self.aligned.alignment.converted
        result = WholeModelResult()
        with _uncut(self.converted, trace) as model:
            job = model.job(_feeds(trace), _recorded(trace))
            outcome = self.pair.candidate.run(job)
            if isinstance(outcome, Failure):
                judgement = judge_failed_whole_model(outcome, self._run_original)
            else:
                run = WholeRun(
                    self.pair,
                    job,
                    outcome,
                    model.output_names,
                    model.as_region(_feeds(trace), _recorded(trace)),
                )
                got = aligned.decoded(run.named(outcome))
                result.errors = aligned.meter.errors(got)
                if not judge:
                    return result
                result.gap = gap_from_blank_outputs(aligned.meter.masked_all(aligned.meter.right))
                judgement = self._judge(run)
                if judgement.status == "pass":
                    result.findings = self._new_special_values(got, sample)
            result.notes = judgement.notes
            result.gap = result.gap or gap_left_by(judgement) or _gap_from_random_loops(model)
            if judge and judgement.symptom:
                result.findings = self._explain(model, judgement, sample)
        return result

    def _judge(self, run: WholeRun) -> Judgement:
        """Judges the run in the converted model's own names and types."""
        alignment = self.aligned.alignment
        accepted = [site.error for site in alignment.sites.values()]
        parts = Parts(
            self.aligned.encoded(self.aligned.meter.right),
            Replayer(alignment.converted),
            accepted,
            differ=True,
        )
        return judge_whole_model(run, parts, self.policy)

    def _run_original(self) -> Outcome:
        trace = self.aligned.alignment.original
        with _uncut(self.original, trace) as model:
            return self.pair.reference.run(model.job(_feeds(trace), _recorded(trace)))

    def _new_special_values(self, got: Mapping[str, Value], sample: int) -> list[Finding]:
        """Returns a finding if errors that each site may have add up to a NaN or an infinity in an output."""
        meter, alignment = self.aligned.meter, self.aligned.alignment
        judgement = judge_special_values(meter.masked_all(meter.right), meter.masked_all(got))
        if not judgement.symptom:
            return []
        broken = (site for x, site in alignment.sites.items() if alignment.drift(x) == math.inf > site.error)
        nodes = next((site.node_names for site in broken), [])
        return [Finding(**asdict(judgement.symptom), nodes=nodes, cause=judgement.cause, sample=sample)]

    def _explain(self, model: UncutModel, judgement: Judgement, sample: int) -> list[Finding]:
        """Shrinks a fault of the whole model, which takes a reference that is not the candidate."""
        trace = self.aligned.alignment.converted
        suspect = model.suspect(judgement, _feeds(trace), _recorded(trace), sample)
        everything = suspect.finding()
        findings = [everything]
        if suspect.inputs is not None and self.pair.reference.spec != self.pair.candidate.spec:
            self.settings.tell("explaining")
            findings = Explainer(self.pair, self.policy, self.settings.shrink_budget).explain([suspect])
        # Where shrinking got nowhere, the output says more than a list of all nodes.
        is_located = [bool(x.cause) or len(x.nodes) < len(everything.nodes) for x in findings]
        located = [self._in_original(x) for x, located in zip(findings, is_located, strict=True) if located]
        return located or [self._at_output(suspect.symptom, sample)]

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
        return replace(finding, nodes=nodes, places=places if nodes else [], output=output, remarks=remarks)

    def _at_output(self, symptom: Symptom, sample: int) -> Finding:
        gave_outputs = bool(symptom.output)
        symptom = replace(symptom, wrong_side="candidate", output=self._original_output(symptom.output))
        if gave_outputs:
            return Finding(**asdict(symptom), nodes=[], remarks=[_BACKENDS_FAULT], sample=sample)
        return Finding(
            **asdict(symptom), nodes=[], cause="the converted model fails as a whole", sample=sample
        )

    def _original_output(self, converted_name: str) -> str:
        """Returns the name of the original's output that this one stands for, or else that of its first."""
        names = list(self.aligned.meter.right)
        return next((x for x in names if self.aligned.outputs[x].name == converted_name), names[0])


def _uncut(loaded: Loaded, trace: Trace) -> UncutModel:
    """Returns the model with its random ops and Python kernels replaced by what they gave in the trace."""
    recorded = _recorded(trace)
    nodes = loaded.model.graph.all_nodes()
    fed = [node for node in nodes if kernel_of(node) or any(value.name in recorded for value in node.outputs)]
    for value in (value for node in fed for value in node.outputs):
        learn_type(value, recorded.get(name_of(value)))
    return UncutModel(loaded, fed)


def _gap_from_random_loops(model: UncutModel) -> Gap | None:
    """Returns a gap if a loop draws random numbers, since its result can then be compared with nothing."""
    loops = [name_of(node) for node in model.fed if subgraphs(node)]
    if not loops:
        return None
    what = f"the result of {listed(loops)}, whose body has a random op"
    return Gap(
        what, "random ops in a loop cannot be compared; export both models with their noise as an input"
    )


def _feeds(trace: Trace) -> dict[str, Value]:
    return {name: trace[value] for name, value in trace.inputs.items()}


def _recorded(trace: Trace) -> dict[str, Value]:
    nodes = (node for node in trace.graph.nodes if runs_once(node) and node not in trace.graph.loops)
    return {own_name(value): trace[value] for node in nodes for value in results(node) if value in trace}
