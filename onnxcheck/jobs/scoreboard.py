"""Gathers the figures of a `check` or a `compare`, holds them to the gates, and puts them into the report."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.findings import Finding, Report
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.decoding import Decoding
from onnxcheck.jobs.steps.loop import FeedbackLoop
from onnxcheck.jobs.steps.plan import StepPlan
from onnxcheck.jobs.steps.run import Steps
from onnxcheck.judge.figures import Figures, TokenTally
from onnxcheck.judge.verdict import Gap
from onnxcheck.report.words import count


class Scoreboard:
    """The figures of some outputs: over the job's samples, or with a `plan`, over its steps."""

    def __init__(
        self, outputs: Sequence[ir.Value], mask: str | None, plan: StepPlan | None, settings: Settings
    ) -> None:
        plan = plan if plan and plan.runs else None
        self._gates = gates = settings.gates
        asks_for_classes = gates.min_top1 is not None or gates.min_top5 is not None
        visible = [value for value in outputs if value.name not in settings.feedback] or outputs
        self.figures = Figures.of(
            visible, mask, classes=asks_for_classes, embeddings=gates.min_cosine is not None
        )
        self.steps = Steps(plan, self.figures, settings) if plan else None
        self._whole_runs = 0
        self._loop = loop = plan.loops[0] if plan else None
        tokens = loop.count - loop.pending.shape[1] if isinstance(loop, Decoding) else 0
        gates.require(has_tokens=bool(tokens), steps=tokens)

    def add_sample(
        self, right: Mapping[str, Value], got: Mapping[str, Value], feeds: Mapping[str, Value]
    ) -> None:
        """Takes the whole-model runs of a sample. Steps have had their own, with each side on its own state."""
        self._whole_runs += 1
        if not self.steps:
            self.figures.add(right, got, feeds)

    def judge(self, ledger: Ledger) -> list[Finding]:
        """Returns the gates that were missed. One whose figure could not be measured stands in the way of a pass."""
        ledger.whole_runs += self._whole_runs
        figures = self.figures.lowest()
        if self.steps and self.steps.generation():
            figures |= token_figures(self.steps.tallies)
        for gap in filter(None, (self.steps.gap, self.steps.lapse) if self.steps else ()):
            ledger.leave_out(gap)
        if isinstance(self._loop, FeedbackLoop) and (left := self._loop.samples[self._loop.count :]):
            ledger.leave_out(Gap(f"{count(len(left), 'sample')} after the last step of --generate"))
        for option in self._gates.unmeasured(figures):
            step = f"{option} needs a run of both whole models, and an output with rows of floats"
            ledger.leave_out(Gap(f"the figure for {option}", step))
        return list(self._gates.missed(figures))

    def complete(self, report: Report) -> None:
        """Adds the figures to a report."""
        report.end_to_end = self.figures.added_to(report.end_to_end)
        report.generation = self.steps.generation() if self.steps else None


def token_figures(tallies: Sequence[TokenTally]) -> dict[str, float]:
    """Returns what the gates on generated tokens go by."""
    if not tallies:
        return {}
    together, same_steps = TokenTally.joined(tallies), min(tally.same_steps for tally in tallies)
    return {"top1_agreement": together.top1_agreement, "kl": together.kl, "same_steps": same_steps}
