"""Gives the verdict of a job. `check`, `compare` and `conformance` all get it here.

Any finding makes it `fail`. Without one, it is `pass` only if

1. at least half of the nodes or cases that were asked for and reached were judged,
2. no difference between the sides was left unjudged, and
3. nothing essential was left out, such as the run of the whole model or the rest of an interrupted job.

Anything less is `inconclusive`, and comes with what to do next. A finding that a baseline accepts counts as
judged, and excuses nothing that it kept from being checked.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from onnxcheck import thresholds
from onnxcheck.findings import CaseStatus, Status, Verdict
from onnxcheck.judge.judgement import Doubt

#: The status of a node or a case. "vacuous" is a pass that proved nothing.
Coverage = Status | CaseStatus | Literal["vacuous"]
Unit = Literal["node", "case"]

_JUDGED: set[Coverage] = {"pass", "known"}
# Python kernels run in our own process, so no backend is asked for them.
_NOT_ASKED_OR_NOT_REACHED: set[Coverage] = {"constant", "skipped", "python", "unreached"}

_CHOOSE_CASES = "choose what the backend claims to run, with --ops, --types and --opsets"
_FOR_MISSED: dict[tuple[Unit, Coverage], str] = {
    ("node", "fallback"): "check the provider's options, or convert the model to ops and types that it takes",
    ("node", "unsupported"): "--verbose says why a backend declined them; try another backend or opset",
    ("node", "vacuous"): "give --inputs on which their results are not all zero, NaN or empty",
    ("node", "random"): "random ops cannot be compared; export the model with its noise as an input",
    ("case", "fallback"): _CHOOSE_CASES,
    ("case", "unsupported"): _CHOOSE_CASES,
    ("case", "mistrusted"): "choose more cases, or more seeds with --depth",
}
_TOLERANCES = "if you know how much error is acceptable, give it as --atol and --rtol"
_FOR_DOUBT = {
    Doubt.NO_ORACLE: f"the oracle has no bound for them; {_TOLERANCES}",
    Doubt.UNSPECIFIED: "ONNX does not define their result on these inputs; avoid such inputs, or that use of the op",
    Doubt.INVALID_INPUTS: "ONNX does not allow the inputs that they got; give valid ones with --inputs",
    Doubt.ROUNDING_DECIDES: "rounding decides a shape or a branch; try other --inputs, or another --seed",
    Doubt.WIDE_BOUNDS: "their bounds are too wide to tell; `check --regions node` gives tighter ones",
    Doubt.SHARED_FAULT: "both sides look wrong; `check --reference oracle` holds each to the oracle",
    Doubt.NOT_ALIGNED: f"the two graphs share no tensor there; convert in smaller steps, or {_TOLERANCES}",
}


@dataclass(frozen=True)
class Gap:
    """Something that a job left out, beyond what the statuses of its nodes or cases say."""

    what: str  # follows "not checked:"
    next_step: str | None = None  # how to close the gap; None if a pass can do without


INTERRUPTED = Gap("what came after the interrupt", "run it again, and let it finish")


class Decision(NamedTuple):
    """A verdict, and for an inconclusive one, a line on what to do about each reason."""

    verdict: Verdict
    next_steps: list[str]


def decide(
    unit: Unit, coverage: Iterable[Coverage], doubts: Iterable[Doubt], gaps: Sequence[Gap], *, found: bool
) -> Decision:
    """Returns a job's verdict.

    `coverage` has a status for each node or case, `doubts` a reason for each node that is unjudged, and
    `found` says whether there is any finding.
    """
    if found:
        return Decision("fail", [])
    counts = Counter(status for status in coverage if status not in _NOT_ASKED_OR_NOT_REACHED)
    steps = [gap.next_step for gap in gaps if gap.next_step is not None]
    steps += _for_differences(Counter(doubts))
    if counts or not steps:  # a job that stopped before its first node has said so
        steps += _for_coverage(unit, counts)
    is_clean = not steps and not counts["unjudged"]
    return Decision("pass" if is_clean else "inconclusive", list(dict.fromkeys(steps)))


def obstacles_beside_findings(
    coverage: Sequence[Coverage],
    doubts: Iterable[Doubt],
    gaps: Sequence[Gap],
    *,
    has_stopped: bool,
    lacks_whole_run: bool,
) -> list[str]:
    """Returns the next steps of a `check` or `compare` whose findings are all accepted. None means a pass."""
    if has_stopped:
        return [
            "a finding kept the rest of the model from running; no baseline makes up for that, so mend it"
        ]
    steps = decide("node", coverage, doubts, gaps, found=False).next_steps
    if lacks_whole_run:
        steps.append(
            "a finding kept the whole model from running on every sample; mend it, or with `check`, "
            "select regions with --nodes or --ops"
        )
    if not steps and "unjudged" in coverage:
        steps.append("a finding kept other nodes from being judged; --verbose lists them")
    return steps


def decide_without_findings(obstacles: Sequence[str]) -> Decision:
    """Returns the verdict of a job whose findings a baseline has all accepted."""
    return Decision("inconclusive" if obstacles else "pass", list(obstacles))


def _for_differences(doubts: Counter[Doubt]) -> Iterator[str]:
    for doubt, count in doubts.most_common():
        yield f"the sides differ in {count:,} {'node' if count == 1 else 'nodes'}: {_FOR_DOUBT[doubt]}"


def _for_coverage(unit: Unit, counts: Counter[Coverage]) -> Iterator[str]:
    judged, asked = sum(counts[status] for status in _JUDGED), counts.total()
    if judged and judged >= thresholds.PASS_MIN_JUDGED_SHARE * asked:
        return
    missed = [(unit, status) for status, _ in counts.most_common() if (unit, status) in _FOR_MISSED]
    if not asked:
        yield f"no {unit} ran on a backend; check the selection, and that the inputs reach it"
    elif missed:
        yield f"{judged:,} of {asked:,} {unit}s were judged, and a pass needs half: {_FOR_MISSED[missed[0]]}"
    elif not counts["unjudged"]:  # those have had their line
        yield f"{judged:,} of {asked:,} {unit}s were judged, and a pass needs half"
