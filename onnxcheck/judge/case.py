"""Judges one conformance case, which has a candidate and no reference."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.placement import fell_back
from onnxcheck.cases.case import Answer, CaseData
from onnxcheck.findings import Note
from onnxcheck.graph.region import Region, is_random
from onnxcheck.judge import symptoms
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.values import doubt_from, judge_values
from onnxcheck.numerics.distance import identical
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import Precision
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle, evaluate, right_values


def case_policy(precision: Precision) -> Policy:
    """Returns the policy for a backend that faces the oracle alone."""
    return Policy(candidate=precision, screen=False)


def judge_failed_case(
    region: Region, data: CaseData, failure: Failure, placement: Outputs | None
) -> Judgement:
    """Judges a case that gave no result. `placement` says where its nodes would have run, if that is known."""
    if failure.kind == "unsupported":
        return Judgement("unsupported", failure.message)
    if placement and placement.elsewhere and not placement.on_device:
        return Judgement("fallback", f"ran on another provider, where it failed: {failure.message}")
    if failure.kind == "error" and data.answer is None:
        try:
            right_values(region, data.feeds)
        except (NoOracle, InvalidInputs) as error:  # then the backend may be right to refuse
            judgement = Judgement.unjudged(doubt_from(error), f"refused, and {error}")
            return judgement.noting(*_note_on_spec(judgement, str(error)))
    return Judgement.failed(symptoms.of_failure(failure, "candidate"))


def judge_case(region: Region, data: CaseData, outputs: Outputs, precision: Precision) -> Judgement:
    """Judges a case's results. A case of which any part ran on another device is no pass."""
    elsewhere = fell_back(region, outputs)
    if elsewhere.issuperset(region.node_names) and not outputs.on_device:
        return Judgement("fallback", "ran on another provider")
    judgement = _judge_results(region, data, outputs.values, precision)
    if judgement.zero_sign:
        judgement = judgement.noting(
            Note(kind="zero-sign", message="arithmetic gives a zero of the other sign")
        )
    if outputs.after:
        message = "the process died, and a new one got through; an earlier case may be why"
        judgement = judgement.noting(Note(kind="flaky", message=message))
    if judgement.symptom:
        return replace(judgement, symptom=structs.replace(judgement.symptom, wrong_side="candidate"))
    # Runtimes fold Constant nodes away, and there is nothing in them to run.
    away = sorted({node.op_type for node in region.nodes if node.name in elsewhere} - {"Constant"})
    if away:
        return Judgement(
            "fallback", f"{', '.join(away)} may have run on another provider", notes=judgement.notes
        )
    if judgement.status == "unjudged":
        return judgement.noting(*_note_on_spec(judgement, judgement.reason))
    may_be_vacuous = judgement.vacuous or judgement.left_open
    return replace(
        judgement, vacuous=data.vacuous or (_vacuity(region, data, precision) if may_be_vacuous else "")
    )


def _judge_results(region: Region, data: CaseData, values: list[Value], precision: Precision) -> Judgement:
    """Holds results to the oracle, and to the outputs that come with the case where the oracle cannot say."""
    answer, is_drawn = data.answer, any(map(is_random, region.nodes))
    if answer and not answer.binding and not is_drawn and identical(list(answer.values), values):
        return judge_values(region, data.feeds, values, values, Policy())  # that spares the oracle
    judgement = judge_values(region, data.feeds, None, values, case_policy(precision))
    if answer is None or judgement.symptom or (judgement.status == "pass" and not answer.binding):
        return judgement
    if is_drawn:
        return Judgement.unjudged(Doubt.NO_ORACLE, "the result is random")
    by_answer = _by_answer(region, data, answer, values)
    # An example does not close what the spec leaves open, and its tolerance is one for float32.
    is_open = judgement.doubt is Doubt.INVALID_INPUTS and not answer.binding
    return judgement if by_answer.symptom and (is_open or precision != "f32") else by_answer


def _by_answer(region: Region, data: CaseData, answer: Answer, values: list[Value]) -> Judgement:
    return judge_values(region, data.feeds, answer.values, values, Policy(atol=answer.atol, rtol=answer.rtol))


def _note_on_spec(judgement: Judgement, silence: str) -> list[Note]:
    return [Note(kind="unspecified", message=silence)] if judgement.doubt is Doubt.UNSPECIFIED else []


def _vacuity(region: Region, data: CaseData, precision: Precision) -> str:
    """Says why any backend would pass this case, or returns "". An empty result does prove its shape."""
    try:
        rights = evaluate(region, data.feeds, Arithmetic(precision))
    except (NoOracle, InvalidInputs):
        return ""
    filled = [x for x in rights if isinstance(x, Interval) and x.size]
    if not filled or any(x.dtype == object for x in filled):
        return ""
    if all(x.free.all() for x in filled):
        return "the spec leaves every element of the result open"
    for name, trivial in (("zero", 0), ("NaN", np.nan)):
        if all(x.is_float and x.contains(np.full(x.shape, trivial)).all() for x in filled):
            return f"a result that is all {name} is right on these inputs"
    return ""
