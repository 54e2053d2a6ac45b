"""Gathers the end-to-end errors of a `compare` over all samples, and keeps the reason for the worst."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from onnxcheck import thresholds
from onnxcheck.findings import Finding, Note, OutputError
from onnxcheck.jobs.compare.reason import Reason, reason_for
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.compare.whole_model import WholeModelResult
from onnxcheck.jobs.results import EndToEnd
from onnxcheck.judge.outputs import judge_end_to_end, note_on_large_error
from onnxcheck.numerics.distance import finite_or_none


class _Worst(NamedTuple):
    error: float
    deployed: bool  # it is that of a default session, and the nodes as written have less
    output: str
    sample: int
    reason: Reason


class Accuracy:
    """The errors so far, as written and in a default session. The worse of the two counts."""

    def __init__(self, max_error: float | None) -> None:
        self._max_error = max_error
        self._written, self._deployed = EndToEnd(), EndToEnd()
        self._worst: _Worst | None = None  # of the errors that are large, or above `max_error`

    def is_worst(self, result: WholeModelResult) -> bool:
        """Tells whether a sample has a larger error than all that were added."""
        before = [*self._written.errors.values(), *self._deployed.errors.values()]
        own = [*result.errors.values(), *result.deployed_errors.values()]
        return max(own, default=0) > max(before, default=0)

    def add_sample(
        self, aligned: AlignedSample, judged: Sequence[JudgedSite], result: WholeModelResult, number: int
    ) -> None:
        """Takes the whole-model runs of one sample."""
        for output, error in result.errors.items():
            self._written.add(output, error)
        for output, error in result.deployed_errors.items():
            self._deployed.add(output, error)
        errors = [*result.errors.items(), *result.deployed_errors.items()]
        output, error = max(errors, key=lambda item: item[1], default=("", 0.0))
        limits = (thresholds.LARGE_CONVERSION_ERROR, self._max_error)
        if error > (self._worst.error if self._worst else min(x for x in limits if x is not None)):
            reason = reason_for(aligned.alignment, judged, aligned.outputs[output].value, error)
            self._worst = _Worst(error, error > result.errors[output], output, number, reason)

    def missed_budget(self) -> Finding | None:
        """Returns the finding that --max-error was missed, if it was."""
        if not (worst := self._worst):
            return None
        symptom = judge_end_to_end(
            worst.output, worst.error, self._max_error, deployed=worst.deployed
        ).symptom
        if not symptom:
            return None
        cause, nodes = worst.reason
        return Finding(
            **asdict(symptom), nodes=nodes, cause=cause, sample=worst.sample, max_error=self._max_error
        )

    def note(self) -> Note | None:
        """Returns the reason for a large error, for a conversion that has no finding."""
        return self._worst and note_on_large_error(self._worst.error, *self._worst.reason)

    def results(self) -> list[OutputError]:
        """Returns the errors as the report lists them."""
        deployed = {output: finite_or_none(error) for output, error in self._deployed.errors.items()}
        return [replace(each, deployed_error=deployed.get(each.output)) for each in self._written.results()]
