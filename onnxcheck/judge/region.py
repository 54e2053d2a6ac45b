"""Judges one region of `check`, whose backends may have failed, declined it, or handed it to another device."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.pair import Observation
from onnxcheck.backends.placement import fell_back
from onnxcheck.findings import Note, Side
from onnxcheck.judge import symptoms
from onnxcheck.judge.closeness import differ_by_rounding
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.values import judge_values
from onnxcheck.numerics.distance import distance
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values


def judge_region(seen: Observation, policy: Policy) -> Judgement:
    """Judges what two backends made of a region."""
    expected, actual = seen.expected, seen.actual
    if isinstance(expected, Failure):
        judgement = _without_reference(seen, expected, actual, policy)
    elif isinstance(actual, Failure):
        judgement = _without_candidate(seen, actual)
    elif policy.screen:
        judgement = judge_values(seen.region, seen.inputs, expected.values, actual.values, policy)
    else:
        judgement = _with_oracle_as_reference(seen, expected.values, actual.values, policy)
    if isinstance(actual, Outputs) and (elsewhere := fell_back(seen.region, actual)):
        judgement = replace(judgement, fallback=frozenset(elsewhere))
    return judgement.noting(*_notes_on_restarts(seen))


def values_to_pass_on(seen: Observation, judgement: Judgement) -> list[Value] | None:
    """Returns what later regions get: the reference's results if they fit, or else the next best.

    It is None if nothing can compute them.
    """
    expected, actual, symptom = seen.expected, seen.actual, judgement.symptom
    misshapen = symptom.wrong_side if symptom and symptom.kind in ("shape", "dtype") else None
    if isinstance(expected, Outputs) and misshapen not in ("reference", "both"):
        return expected.values
    candidate_is_sound = symptom is None or misshapen == "reference"
    if not (candidate_is_sound and isinstance(actual, Outputs)):
        with suppress(NoOracle, InvalidInputs):
            return right_values(seen.region, seen.inputs)
    return actual.values if isinstance(actual, Outputs) else None


def _with_oracle_as_reference(
    seen: Observation, expected: list[Value], actual: list[Value], policy: Policy
) -> Judgement:
    """Holds the candidate to the bounds. The reference's values are the oracle's own, and need no judging."""
    judgement = judge_values(seen.region, seen.inputs, None, actual, policy)
    outputs = zip(seen.region.outputs, expected, actual, strict=True)
    if judgement.status == "unjudged" and all(differ_by_rounding(seen.region, *x, policy) for x in outputs):
        judgement = Judgement(notes=judgement.notes)
    return replace(judgement, differences=tuple(map(distance, expected, actual)))


def _without_candidate(seen: Observation, failure: Failure) -> Judgement:
    if failure.kind == "unsupported":
        return Judgement("unsupported", failure.message)
    objection = _oracles_objection(seen)
    if isinstance(objection, InvalidInputs) and not failure.loading:
        reason = f"the candidate rejects inputs that the specification does not allow: {objection}"
        return Judgement.unjudged(Doubt.INVALID_INPUTS, reason)
    return Judgement.failed(symptoms.of_failure(failure, "candidate"))


def _without_reference(seen: Observation, expected: Failure, actual: Outcome, policy: Policy) -> Judgement:
    objection = _oracles_objection(seen)
    if isinstance(objection, InvalidInputs) and not expected.loading:
        return Judgement("refused", expected.message if expected.kind == "error" else str(objection))
    if isinstance(actual, Failure):
        return _without_either(expected, actual, has_oracle=objection is None)
    if expected.kind == "unsupported":
        judgement = judge_values(seen.region, seen.inputs, None, actual.values, policy)
        if judgement.status != "unjudged" or judgement.doubt is Doubt.WIDE_BOUNDS:
            return judgement
        # Nothing is known to differ: the candidate's result has nothing to be compared with.
        reason = f"the reference cannot run it ({expected.message}), and there is no oracle"
        return Judgement("unsupported", reason, notes=judgement.notes)
    if expected.kind == "error" and objection and not expected.loading:
        return Judgement("refused", expected.message)  # the stricter side is trusted
    return Judgement.failed(symptoms.of_failure(expected, "reference"))


def _without_either(expected: Failure, actual: Failure, *, has_oracle: bool) -> Judgement:
    died = [failure for failure in (actual, expected) if failure.kind in ("crash", "timeout")]
    if died:
        side: Side = "both" if len(died) == 2 else "candidate" if died[0] is actual else "reference"
        return Judgement.failed(symptoms.of_failure(died[0], side))
    if not has_oracle or expected.kind != "unsupported":
        return Judgement("refused", expected.message)
    if actual.kind == "unsupported":
        return Judgement("unsupported", actual.message)
    return Judgement.failed(symptoms.of_failure(actual, "candidate"))


def _oracles_objection(seen: Observation) -> NoOracle | InvalidInputs | None:
    """Returns why the oracle cannot evaluate the region, or None if it can."""
    try:
        right_values(seen.region, seen.inputs)
    except (NoOracle, InvalidInputs) as error:
        return error
    return None


def _notes_on_restarts(seen: Observation) -> Iterator[Note]:
    for side, outcome in (("reference", seen.expected), ("candidate", seen.actual)):
        crash = outcome.after if isinstance(outcome, Outputs) else None
        if crash and crash.killed_from_outside:
            message = f"the {side}'s worker was killed from outside, perhaps for lack of memory, and replaced"
            yield Note(kind="worker", message=message)
        elif crash:
            guess = "a new worker got through, so an earlier region may be the cause"
            yield Note(kind="flaky", message=f"on the {side}, {crash.message}; {guess}")
