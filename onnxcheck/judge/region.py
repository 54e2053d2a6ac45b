"""The verdict on a region whose backends may have failed, declined, or handed nodes to another device."""

from dataclasses import dataclass, field, replace
from typing import Literal

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Observation, Pair
from onnxcheck.backends.placement import fell_back
from onnxcheck.backends.worker import Failure, Outcome, Outputs
from onnxcheck.findings import Note, Side, Status, Symptom
from onnxcheck.judge.values import Judgement, Policy, judge_region
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, right_values


@dataclass(frozen=True)
class Assessment:
    #: "refused": neither side has a result, and no backend is to blame. The model or its inputs are.
    status: Status | Literal["refused"]
    values: list[Value] | None  # what later regions get: the reference's, if it has any that fit
    symptom: Symptom | None = None
    reason: str = ""
    notes: list[Note] = field(default_factory=list)
    fallback: set[str] = field(default_factory=set)
    judgement: Judgement | None = None


def policy_for(pair: Pair, atol: float | None = None, rtol: float | None = None) -> Policy:
    return Policy(
        reference=pair.reference.precision,
        candidate=pair.candidate.precision,
        atol=atol,
        rtol=rtol,
        screen=pair.reference.spec.name != "oracle",
    )


def assess(seen: Observation, policy: Policy) -> Assessment:
    result = _assess(seen, policy)
    for side, outcome in (("reference", seen.expected), ("candidate", seen.actual)):
        if not isinstance(outcome, Outputs) or outcome.after is None:
            continue
        message, nodes = outcome.after.message, seen.region.node_names
        if "SIGKILL" in message or "SIGTERM" in message:
            text = f"the {side}'s worker was killed from outside, perhaps for lack of memory, and replaced"
            result.notes.append(Note(kind="worker", message=text, nodes=nodes))
        else:
            text = (
                f"on the {side}, {message}; a new worker got through, so an earlier region may be the cause"
            )
            result.notes.append(Note(kind="flaky", message=text, nodes=nodes))
    return result


def _assess(seen: Observation, policy: Policy) -> Assessment:
    expected, actual = seen.expected, seen.actual
    if isinstance(expected, Outputs) and isinstance(actual, Outputs):
        return _judged(seen, expected.values, actual, policy)
    if isinstance(expected, Outputs) and isinstance(actual, Failure) and actual.kind == "unsupported":
        return Assessment("unsupported", expected.values, reason=actual.message)

    right, invalid = None, ""
    try:
        right = right_values(seen.region, seen.inputs)
    except InvalidInputs as error:
        invalid = str(error)
    except NoOracle:
        pass
    if isinstance(expected, Outputs):
        assert isinstance(actual, Failure)
        if invalid and not actual.loading:
            reason = f"the candidate rejects inputs that the specification does not allow: {invalid}"
            return Assessment("unjudged", expected.values, reason=reason)
        return Assessment("fail", expected.values, _failed(actual, "candidate"))
    if invalid and not expected.loading:
        return Assessment("refused", None, reason=invalid if expected.kind != "error" else expected.message)
    return _without_reference(seen, expected, actual, right, policy)


def _without_reference(
    seen: Observation, expected: Failure, actual: Outcome, right: list[Value] | None, policy: Policy
) -> Assessment:
    if isinstance(actual, Outputs):
        if expected.kind == "unsupported":
            judged = _judged(seen, None, actual, policy)
            reason = f"the reference cannot run it ({expected.message}), and there is no oracle"
            return replace(judged, reason=reason) if judged.status == "unjudged" else judged
        if expected.kind == "error" and right is None and not expected.loading:
            return Assessment("refused", None, reason=expected.message)  # the stricter side is trusted
        return Assessment("fail", right or actual.values, _failed(expected, "reference"))
    died = [failure for failure in (actual, expected) if failure.kind in ("crash", "timeout")]
    if died:
        side: Side = "both" if len(died) == 2 else "candidate" if died[0] is actual else "reference"
        return Assessment("fail", right, _failed(died[0], side))
    if right is not None and expected.kind == "unsupported":
        if actual.kind == "unsupported":
            return Assessment("unsupported", right, reason=actual.message)
        return Assessment("fail", right, _failed(actual, "candidate"))
    return Assessment("refused", None, reason=expected.message)


def _judged(seen: Observation, expected: list[Value] | None, actual: Outputs, policy: Policy) -> Assessment:
    judgement = judge_region(
        seen.region, seen.inputs, expected if policy.screen else None, actual.values, policy
    )
    values, symptom = expected or actual.values, judgement.symptom
    if symptom and symptom.kind in ("shape", "dtype") and symptom.wrong_side in ("reference", "both"):
        values = (
            actual.values if symptom.wrong_side == "reference" else right_values(seen.region, seen.inputs)
        )
    fallback = fell_back(seen.region, actual)
    return Assessment(
        judgement.status, values, symptom, judgement.reason, list(judgement.notes), fallback, judgement
    )


def _failed(failure: Failure, side: Side) -> Symptom:
    assert failure.kind != "unsupported"
    message = f"cannot be loaded: {failure.message}" if failure.loading else failure.message
    return Symptom(kind=failure.kind, wrong_side=side, message=message)
