"""Finds out whether a zero that has another sign on the candidate changes the model's outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.pair import run_region
from onnxcheck.graph.plan import Step
from onnxcheck.jobs.check.replay import Replayer
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.whole_model import Values, are_within_rounding
from onnxcheck.localize.suspect import Suspect


def zero_sign_suspect(replayer: Replayer, expected: Values, policy: Policy) -> Suspect | None:
    """Returns the region whose zeros change an output by their sign alone, if there is one."""
    run = replayer.run

    def change_an_output(steps: Sequence[Step]) -> bool:
        def with_candidates_zeros(
            step: Step, inputs: Mapping[str, Value], values: list[Value]
        ) -> list[Value]:
            if step not in steps:
                return values
            [actual] = run_region([replayer.pair.candidate], step.region, inputs, keep=True)
            if isinstance(actual, Failure):
                return values
            return [np.where((x == 0) & (y == 0), y, x) for x, y in zip(values, actual.values, strict=True)]

        outputs = replayer.changed(replayer.pair.reference, with_candidates_zeros)
        return outputs is not None and not are_within_rounding(expected, outputs, policy)

    steps = list(run.zero_signs)
    if not steps or not change_an_output(steps):
        return None
    culprit = next((step for step in steps if len(steps) == 1 or change_an_output([step])), steps[0])
    return Suspect(culprit.region, None, run.zero_signs[culprit], run.number)
