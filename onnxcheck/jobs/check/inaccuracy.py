"""Finds regions that passed on published limits, but whose errors visibly move an output of the model.

Their results are *grafted*: a replay on the reference takes the candidate's results for those regions alone.
What that does to the outputs is their own doing.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.pair import Observation, run_region
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, as_declared
from onnxcheck.jobs.check.replay import Replayer
from onnxcheck.jobs.check.suspects import InputStore
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.region import judge_region
from onnxcheck.judge.visibility import Visibility
from onnxcheck.judge.whole_model import Values
from onnxcheck.localize.suspect import Suspect


class InaccuracySearch:
    """The search in one sample. `expected` are the reference's outputs; `blamed` regions have a finding."""

    def __init__(
        self, replayer: Replayer, expected: Values, policy: Policy, blamed: Collection[Region]
    ) -> None:
        self._replayer, self._policy = replayer, replace(policy, rejects_inaccuracy=True)
        differences = replayer.run.differences
        self._differing = {
            step for step, gaps in differences.items() if any(gaps) and step.region not in blamed
        }
        # These replays must not take the differences that were accepted for rounding, as they are in question.
        plain = replace(replayer, run=replace(replayer.run, differences={}))
        self._visibility = Visibility(expected, lambda noise: plain("reference", noise), policy.coarser)

    def suspects(self) -> list[Suspect]:
        """Returns the regions that do harm. Those with the same ops have the same cause, and count together."""
        if not self._harm_of(self._differing):  # that spares most models the oracle
            return []
        inaccurate = self._far_beyond_good_practice()
        together = self._harm_of(inaccurate)
        if not together:
            return []
        alike: dict[tuple[str, ...], list[Step]] = {}
        for step in inaccurate:
            alike.setdefault(tuple(node.op_type for node in step.region.nodes), []).append(step)
        harms: dict[Step, str] = {}
        for steps in alike.values():
            if harm := together if len(alike) == 1 else self._harm_of(steps):
                harms |= dict.fromkeys(steps, harm)
        harms = harms or dict.fromkeys(inaccurate, together)
        return [replace(inaccurate[step], harm=harm) for step, harm in harms.items()]

    def _harm_of(self, steps: Collection[Step]) -> str:
        """Says what the candidate's results for these steps do to the outputs; "" if nothing visible."""

        def graft(step: Step, inputs: Mapping[str, Value], values: list[Value]) -> list[Value]:
            actual = self._on_candidate(step, inputs) if step in steps else None
            return as_declared(step.region, actual.values) if actual else values

        outputs = self._replayer.changed(self._replayer.pair.reference, graft) if steps else None
        moved = outputs and self._visibility.moved_output(outputs)
        if not moved:
            return ""
        name, gap = moved
        extent = f"moves {name!r} by {gap:.1%}" if math.isfinite(gap) else f"changes the form of {name!r}"
        return f"this is within published limits, but far beyond good practice, and it {extent}"

    def _far_beyond_good_practice(self) -> dict[Step, Suspect]:
        """Judges the regions again, this time without the excuse of published limits."""
        suspects: dict[Step, Suspect] = {}
        store = InputStore()

        def judge(step: Step, inputs: Mapping[str, Value], values: list[Value]) -> list[Value]:
            is_open = step in self._differing and step not in suspects
            if is_open and (actual := self._on_candidate(step, inputs)):
                seen = Observation(step.region, inputs, Outputs(values), actual)
                if symptom := judge_region(seen, self._policy).symptom:
                    suspects[step] = Suspect(
                        step.region, store.copied(inputs), symptom, self._replayer.run.number
                    )
            return values

        self._replayer.changed(self._replayer.pair.reference, judge)
        return suspects

    def _on_candidate(self, step: Step, inputs: Mapping[str, Value]) -> Outputs | None:
        [outcome] = run_region([self._replayer.pair.candidate], step.region, inputs, keep=True)
        return None if isinstance(outcome, Failure) else outcome
