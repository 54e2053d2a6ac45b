"""Judges a model that ran uncut on the candidate, for `check` and `compare` alike.

Its parts, the regions or sites, have been judged one by one. But some faults vanish at any cut, so the error at
the outputs must be *explained*: by rounding, and by what those parts are known to do. A *replay* runs the parts
one after the other, each on the results of those before, and so shows what they add up to.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.pair import Observation, Pair
from onnxcheck.backends.worker import Job
from onnxcheck.findings import Note, Symptom
from onnxcheck.graph.region import Region, name_of
from onnxcheck.judge import symptoms
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.region import judge_region
from onnxcheck.judge.spread import Divergence, Noise, gaps
from onnxcheck.judge.threads import on_one_thread, threads_move_as_much
from onnxcheck.judge.values import judge_values, within_tolerances
from onnxcheck.judge.verdict import Gap
from onnxcheck.numerics.distance import distance, is_exact

Values = Mapping[str, Value]  # by the names of the model's outputs
ReplaySide = Literal["reference", "candidate"]
#: Replays the parts on one side, with noise or without. Returns None if that does not get through.
Replay = Callable[[ReplaySide, Noise | None], Values | None]

_ONLY_WHOLE = "only the whole-model run shows it"


@dataclass(frozen=True)
class Parts:
    """What a model's parts have shown on one sample."""

    expected: Values  # the outputs to judge, as the reference gave them
    replay: Replay
    accepted: Sequence[float] = ()  # the differences with which parts passed
    differ: bool = False  # by more than rounding: they have findings, or they were converted
    order_matters: bool = False  # see `RaceSearch`


@dataclass(frozen=True)
class WholeRun:
    """A model's run on the candidate, and the means to repeat it."""

    pair: Pair
    job: Job
    outcome: Outputs
    names: Sequence[str]  # of the model's outputs, in order
    # The model as one region, with its inputs, if the oracle may be asked about it.
    for_oracle: tuple[Region, Mapping[str, Value]] | None = None

    def named(self, outcome: Outputs) -> Values:
        """Returns the outputs of this model by name."""
        return dict(zip(self.names, outcome.values, strict=True))


def judge_whole_model(run: WholeRun, parts: Parts, policy: Policy) -> Judgement:
    """Judges whether rounding and the parts explain the outputs. Cheap tests come first."""
    divergences = _discounted(run.named(run.outcome), parts, policy)
    if divergences is None:
        return Judgement.unjudged(Doubt.ROUNDING_DECIDES, "its nodes cannot run one after the other")
    unexplained = _unexplained(divergences)
    if unexplained is None:
        return _passed(divergences)

    judgement = _blame_whole(run, unexplained, divergences, policy)
    if not judgement.symptom:
        return judgement
    alone = on_one_thread(run.pair.candidate, run.job, run.outcome, steady=not parts.order_matters)
    without_threads = alone and _discounted(run.named(alone), parts, policy)
    if not (alone and without_threads and _unexplained(without_threads) is None):
        return judgement
    if parts.order_matters:
        message = f"{unexplained!r} depends on the order in which threads write to the same place"
        return Judgement().noting(Note(kind="sensitive", message=message))
    of_threads = _blame_threads(run, unexplained, distance(alone.values, run.outcome.values))
    return replace(of_threads, shrink_above=judgement.shrink_above)


def judge_failed_whole_model(failure: Failure, on_reference: Callable[[], object]) -> Judgement:
    """Judges a model that gave no outputs. `on_reference` runs its counterpart whole on the reference."""
    if failure.kind == "unsupported":
        return Judgement("unsupported", failure.message)
    if failure.kind == "error":
        expected = on_reference()
        if isinstance(expected, Failure) and expected.kind == "error":
            return Judgement("refused", failure.message)
    return Judgement.failed(symptoms.of_failure(failure, "candidate"), shrink_above=math.inf)


def judge_part_of_whole(
    seen: Observation, policy: Policy, symptom: Symptom, shrink_above: float
) -> Judgement:
    """Judges what shrinking has left of a whole model that had this symptom.

    Once it is small enough, that is done as for a region. Until then the gap between the sides decides.
    """
    expected, actual = seen.expected, seen.actual
    if isinstance(expected, Failure) or isinstance(actual, Failure):
        return judge_region(seen, policy)
    if len(seen.region.nodes) <= thresholds.ORACLE_MAX_NODES:
        judgement = judge_region(seen, policy)
        if judgement.status != "unjudged":
            return judgement
    worst = max(gaps(*sides).max() for sides in zip(expected.values, actual.values, strict=True))
    return Judgement.failed(symptom) if worst > shrink_above else Judgement()


def gap_left_by(judgement: Judgement) -> Gap | None:
    """Returns what is missing for a pass, if a whole-model run was neither passed nor failed."""
    if judgement.status == "unsupported":
        what = f"the whole model, which the candidate cannot run: {judgement.reason}"
        return Gap(what, "the candidate cannot run the model as it is; replace the ops that it declines")
    if judgement.status == "refused":
        what = f"the whole model, which neither side can run: {judgement.reason}"
        return Gap(what, "the nodes run apart but not together; check the shapes that the model declares")
    if judgement.status == "unjudged":
        return Gap(
            f"the error of the whole model: {judgement.reason}", "try other --inputs, or another --seed"
        )
    return None


def are_within_rounding(
    expected: Values, actual: Values, policy: Policy, accepted: Sequence[float] = ()
) -> bool:
    """Tells whether two runs' outputs are so close that no replay is needed."""
    return _unexplained(_divergences(expected, actual, policy, accepted)) is None


def _discounted(actual: Values, parts: Parts, policy: Policy) -> dict[str, Divergence] | None:
    """Returns how far each output is from the baseline that explains it best. None if there is no baseline."""

    def add_noise(to: dict[str, Divergence], side: ReplaySide, replays: Sequence[tuple[int, int]]) -> None:
        for seed, amplitude in replays:
            if _unexplained(to) is not None:
                _admit(to, parts.replay(side, Noise(policy.coarser, seed, amplitude)), amplitude)

    from_reference = _divergences(parts.expected, actual, policy, parts.accepted)
    if not parts.differ:
        add_noise(from_reference, "reference", thresholds.NOISY_REPLAYS[:1])  # it still has its sessions
    if _unexplained(from_reference) is None and not any(x.is_sensitive for x in from_reference.values()):
        return from_reference

    replayed = parts.replay("candidate", None)
    if replayed is not None:
        from_replay = _divergences({name: replayed[name] for name in parts.expected}, actual, policy)
        if parts.differ:
            for name, divergence in from_replay.items():
                divergence.admit_known(parts.expected[name])
            add_noise(from_replay, "candidate", thresholds.NOISY_REPLAYS)
        if parts.differ or _unexplained(from_replay) is None:
            return from_replay
    elif parts.differ:
        return None
    _admit(from_reference, replayed, 1)
    add_noise(from_reference, "reference", thresholds.NOISY_REPLAYS[1:])
    return from_reference


def _divergences(
    baseline: Values, actual: Values, policy: Policy, accepted: Sequence[float] = ()
) -> dict[str, Divergence]:
    together = math.hypot(*accepted)  # independent errors add up in squares
    return {
        name: Divergence(value, actual[name], policy.coarser, together) for name, value in baseline.items()
    }


def _admit(divergences: Mapping[str, Divergence], outputs: Values | None, amplitude: float) -> None:
    if outputs is not None:
        for name, divergence in divergences.items():
            divergence.admit(outputs[name], amplitude)


def _unexplained(divergences: Mapping[str, Divergence]) -> str | None:
    """Returns the name of the first output whose error is not explained."""
    return next((name for name, each in divergences.items() if not each.is_explained), None)


def _passed(divergences: Mapping[str, Divergence]) -> Judgement:
    judgement = Judgement()
    for name in (name for name, each in divergences.items() if each.is_sensitive):
        message = (
            f"rounding alone moves {name!r} so far that it could hide a fault which no single part shows"
        )
        judgement = judgement.noting(Note(kind="sensitive", message=message))
    return judgement


def _blame_threads(run: WholeRun, name: str, effect: float) -> Judgement:
    message = f"{name!r} depends on the number of threads"
    if threads_move_as_much(run.pair.reference, run.job, effect):
        return Judgement().noting(Note(kind="sensitive", message=f"{message}, on the reference too"))
    message = f"{_ONLY_WHOLE}: {message}, and is right with one"
    return Judgement.failed(Symptom(kind="value", wrong_side="candidate", message=message, output=name))


def _blame_whole(
    run: WholeRun, name: str, divergences: Mapping[str, Divergence], policy: Policy
) -> Judgement:
    actual = run.named(run.outcome)
    if policy.has_tolerances and all(
        within_tolerances(x.baseline, actual[key], policy) for key, x in divergences.items()
    ):
        return Judgement()
    divergence = divergences[name]
    gap, allowed = float(divergence.gaps.max()), float(divergence.allowed.max())
    if gap == math.inf:
        extent = "it differs in shape, type, NaN or infinity"
    elif is_exact(divergence.baseline):
        extent = f"{100 * gap:.3g}% of the elements differ, where rounding explains {100 * allowed:.3g}%"
    else:
        extent = f"off by {gap:.2g}, where rounding explains {allowed:.2g}"
    symptom = Symptom(kind="value", wrong_side="unknown", message=f"{_ONLY_WHOLE}: {extent}", output=name)
    by_oracle = _ask_oracle(run, divergences, policy)
    if by_oracle and by_oracle.status == "pass":
        return Judgement(notes=by_oracle.notes)
    # Halfway between what is allowed and what was seen, on a logarithmic scale.
    shrink_above = math.sqrt(min(gap, 1) * allowed)
    return Judgement.failed((by_oracle and by_oracle.symptom) or symptom, shrink_above=shrink_above)


def _ask_oracle(run: WholeRun, divergences: Mapping[str, Divergence], policy: Policy) -> Judgement | None:
    """Judges a small model as one region. A few noisy replays can miss a tie, which bounds do not."""
    if run.for_oracle is None or len(run.for_oracle[0].nodes) > thresholds.ORACLE_MAX_NODES:
        return None
    region, inputs = run.for_oracle
    region = replace(region, outputs=tuple(value for value in region.outputs if value.name in divergences))
    actual = run.named(run.outcome)
    baselines = [divergences[name_of(value)].baseline for value in region.outputs]
    results = [actual[name_of(value)] for value in region.outputs]
    return judge_values(region, inputs, baselines if policy.screen else None, results, policy)
