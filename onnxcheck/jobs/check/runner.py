"""One checked run of a model, from its plan to its report."""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.errors import InputError, Interrupted
from onnxcheck.findings import Finding, Note, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.plan import Plan, Step
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.check.accumulation import accumulated_errors
from onnxcheck.jobs.check.host import Host, HostError
from onnxcheck.jobs.check.range_coders import check_range_coders
from onnxcheck.jobs.check.regions import Refused, RegionPass, Stop, Trace
from onnxcheck.jobs.check.run_on import Result
from onnxcheck.jobs.check.whole_model import UntouchedRun
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.results import advice, versions
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.region import policy_for
from onnxcheck.localize.explain import Explainer
from onnxcheck.localize.suspect import Suspect
from onnxcheck.rewriter.instrument import Manifest, instrument


class CheckRunner:
    def __init__(self, loaded: Loaded, plan: Plan, pair: Pair, settings: Settings) -> None:
        self.loaded, self.pair, self.settings = loaded, pair, settings
        self.ledger = Ledger(loaded)
        self.host = open_host(loaded, plan, pair, settings)
        self.regions = RegionPass(pair, policy_for(pair, settings.atol, settings.rtol), self.ledger, settings)
        self.untouched = UntouchedRun(loaded, self.host, self.regions)

    def run(self, samples: Sequence[Sample], started: float) -> Report:
        self._note_backends()
        try:
            if finished := self._check_regions(samples):
                if self.settings.accumulated_errors:
                    self._accumulate(samples)
                self.untouched.check(samples)
                check_range_coders(self.host.plan, samples, self.regions)
            self.untouched.settle_hosted_nodes()
            findings = self._explain()
        except KeyboardInterrupt:
            self.ledger.not_checked.append("what came after the interrupt")
            findings = [*(suspect.finding() for suspect in self._suspects()), *self._precision_findings()]
            raise Interrupted(self._report(samples, findings, started, finished=False)) from None
        return self._report(samples, findings, started, finished=finished)

    def _check_regions(self, samples: Sequence[Sample]) -> bool:
        total, done = len(samples) * len(self.host.plan.steps), 0

        def visit(step: Step, inputs: dict[str, Value]) -> Result:
            nonlocal done
            self.settings.tell("regions", done, max(total, done := done + 1))
            return self.regions.visit(step, inputs)

        for sample in samples:
            self.regions.traces.append(trace := Trace())
            try:
                trace.outputs = self.host.run(sample.feeds, visit, self.pair.interrupt)
            except (Stop, Refused, HostError) as error:
                if not (self.regions.suspects or self.regions.coarse):
                    raise InputError(f"{self.loaded.label}: {error}{advice(sample, str(error))}") from error
                self.ledger.not_checked.append(f"the rest of the model: {error}")
                return False
        return True

    def _accumulate(self, samples: Sequence[Sample]) -> None:
        if any(suspect.symptom.kind == "timeout" for suspect in self._suspects()):
            return  # it would hang again
        for number, (sample, trace) in enumerate(zip(samples, self.regions.traces, strict=True)):
            self.settings.tell("accumulated errors", number, len(samples))
            errors = accumulated_errors(self.host, self.pair, sample.feeds, trace)
            self.ledger.measure("accumulated_error", errors)

    def _suspects(self) -> list[Suspect]:
        return [*self.regions.suspects.values(), *self.untouched.suspects]

    def _explain(self) -> list[Finding]:
        # A backend that computes in lower precision does so all over. In one place, it is a fault of that op.
        for key, alike in list(self.regions.coarse.items()):
            if len(alike) == 1:
                self.regions.suspects.setdefault(alike[0].region, self.regions.coarse.pop(key)[0])
        settings = self.settings
        folder = None if settings.reproducers is None else Path(settings.reproducers)
        explainer = Explainer(
            self.pair,
            self.regions.policy,
            settings.shrink_budget,
            folder,
            settings.anonymize,
            self.ledger.record,
        )
        if self._suspects() or self.regions.coarse:
            settings.tell("explaining")
        return [*explainer.explain(self._suspects()), *self._precision_findings(explainer)]

    def _precision_findings(self, explainer: Explainer | None = None) -> list[Finding]:
        findings = []
        for (side, precision), alike in self.regions.coarse.items():
            first = explainer.explain(alike[:1])[0] if explainer else alike[0].finding()
            places = [first.nodes, *(suspect.region.node_names for suspect in alike[1:])]
            cause = f"the {side} computes float32 in {precision} without declaring it"
            remark = (
                f"if that is intended, add declare={precision} to the backend, and the bounds will follow"
            )
            nodes = list(dict.fromkeys(name for place in places for name in place))
            findings.append(
                replace(first, nodes=nodes, places=places, cause=cause, remarks=[*first.remarks, remark])
            )
        return findings

    def _note_backends(self) -> None:
        reference, candidate = self.pair.reference, self.pair.candidate
        if reference.spec == candidate.spec:
            message = "both sides are the same backend, so they share every fault; try --reference oracle"
            self.ledger.note(Note(kind="backend", message=message))
        for side, worker in (("reference", reference), ("candidate", candidate)):
            if worker.precision != "f32" and worker.precision not in str(worker.spec).lower():
                message = (
                    f"the {side} computes float32 in {worker.precision} here, and the bounds follow that"
                )
                self.ledger.note(Note(kind="precision", message=message))

    def _report(
        self, samples: Sequence[Sample], findings: list[Finding], started: float, *, finished: bool
    ) -> Report:
        return Report(
            nodes=self.ledger.nodes(findings),
            verdict=self.ledger.verdict(findings, finished=finished),
            findings=findings,
            notes=self.ledger.notes(),
            not_checked=self.ledger.not_checked,
            end_to_end=self.untouched.end_to_end(),
            model=self.loaded.label,
            reference=str(self.pair.reference.spec),
            candidate=str(self.pair.candidate.spec),
            samples=len(samples),
            generated=list(dict.fromkeys(line for sample in samples for line in sample.generated)),
            versions=versions(self.pair),
            seconds=round(time.monotonic() - started, 3),
        )


def open_host(loaded: Loaded, plan: Plan, pair: Pair, settings: Settings) -> Host:
    try:
        return Host(
            plan, instrument(plan, Manifest.of(pair.reference.spec, pair.candidate.spec)), settings.libraries
        )
    except InputError as error:
        raise InputError(f"{loaded.label}: {error}{advice(None, str(error))}") from error
