"""Judges each side's results by the oracle alone. Large tensors are judged a slice at a time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcheck.findings import Element, Note, Side, Symptom
from onnxcheck.graph.region import Region, name_of
from onnxcheck.judge import symptoms
from onnxcheck.judge.evaluations import Evaluations, Tier
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.tensor_tests import TensorTests, WrongElements
from onnxcheck.numerics.distance import l2
from onnxcheck.numerics.dtypes import from_onnx
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import Precision
from onnxcheck.oracle.evaluate import NoOracle, Value, tensors_in
from onnxcheck.oracle.slicing import Slice, slices


@np.errstate(all="ignore")
def judge_against_oracle(
    region: Region, inputs: Mapping[str, Value], results: Mapping[Side, Sequence[Value]], policy: Policy
) -> dict[Side, Judgement]:
    """Returns a judgement for each side. Raises `NoOracle` or `InvalidInputs` if the oracle has no opinion."""
    judges = {side: _SideJudge(region, side, values, policy) for side, values in results.items()}
    for part in slices(region, inputs, list(results.values())):
        oracle = Evaluations(region, part.inputs)
        for judge in judges.values():
            judge.look_at(part, oracle)
    return {side: judge.judgement() for side, judge in judges.items()}


@dataclass(frozen=True)
class _Worst:
    """The worst wrong element of one output so far, and how many there are."""

    output: str
    problem: str
    count: int
    element: Element
    is_special: bool  # NaN, an infinity or a zero's sign
    severity: float  # its error in bounds
    lower_precision: Precision | None = None
    explanation: str = ""  # such as ", as if the result were scaled by 1.02"

    def explained(self, how: str) -> "_Worst":
        """Returns a copy that says what the errors look like."""
        return replace(self, explanation=f", {how}")

    @classmethod
    def of(cls, output: str, wrong: WrongElements, tests: TensorTests, part: Slice) -> "_Worst":
        """Picks the worst of the wrong elements of a slice."""
        right, places, allowed = tests.right, wrong.places, wrong.allowed
        values, results = right.value.flat[places], tests.got.flat[places]
        severity = np.ones(places.size)
        if right.dtype.kind != "O":
            error = np.abs(results.astype(np.float64) - values.astype(np.float64))
            severity = np.nan_to_num(error / allowed if allowed.all() else error, nan=np.inf, posinf=np.inf)
        at = int(severity.argmax())
        index = [int(each) for each in np.unravel_index(places[at], right.shape)]
        if part.stop is not None:
            index[part.axis] += part.start
        got, value = results[at], values[at : at + 1].astype(right.dtype)[0]
        is_special = right.is_float and (
            not math.isfinite(got) or not math.isfinite(value) or got == value == 0
        )
        bound = f"{allowed[at]:.2g}" if allowed[at] else ""
        element = Element(index=index, got=str(got), right=str(value), allowed=bound)
        return cls(output, wrong.problem, places.size, element, bool(is_special), severity[at])


def _merged(old: _Worst | None, new: _Worst | None) -> _Worst | None:
    """Joins the slices of the first output that has any wrong element."""
    if old is None or new is None or old.output != new.output:
        return old or new
    precision = old.lower_precision if old.lower_precision == new.lower_precision else None
    worse = max(old, new, key=lambda each: each.severity)
    return replace(worse, count=old.count + new.count, lower_precision=precision)


class _SideJudge:
    """Gathers what the slices show of one side's results."""

    def __init__(self, region: Region, side: Side, results: Sequence[Value], policy: Policy) -> None:
        precision = policy.reference if side == "reference" else policy.candidate
        self._region, self._side, self._tier = region, side, Tier(precision)
        self._results, self._rejects_inaccuracy = results, policy.rejects_inaccuracy
        self._wrong_form: Symptom | None = None
        self._wrong: _Worst | None = None
        self._zero_sign: _Worst | None = None  # of a zero that arithmetic made
        self._wide_bounds = False
        self._has_bounds = False  # for any element
        self._inaccuracies: set[str] = set()  # the explanation of each error that was excused
        self._open_cases: set[str] = set()
        self._norms: dict[str, tuple[float, float]] = {}  # by output: of the errors, and of the right values

    def look_at(self, part: Slice, oracle: Evaluations) -> None:
        """Tests one slice of every output."""
        evaluation = oracle.bounds(self._tier)
        self._open_cases |= evaluation.arithmetic.open_cases
        tensors = []
        for value, right, result in zip(self._region.outputs, evaluation.outputs, self._results, strict=True):
            if isinstance(right, Interval) and value.dtype and from_onnx(value.dtype) != right.dtype:
                raise NoOracle(f"the oracle and the model disagree on the type of {value.name}")
            if symptom := symptoms.of_form(name_of(value), right, part.of(result), self._side):
                self._wrong_form = symptom
                return
            tensors += [(name_of(value), tensor) for tensor in tensors_in(part.of(result))]
        for index, (output, got) in enumerate(tensors):
            self._test(output, TensorTests(oracle, index, got, self._tier), part)

    def judgement(self) -> Judgement:
        """Sums up all slices."""
        symptom = self._wrong_form or self._symptom(self._wrong)
        if symptom:
            precision = self._wrong.lower_precision if self._wrong and not self._wrong_form else None
            judgement = Judgement.failed(symptom, lower_precision=precision)
        elif self._wide_bounds:
            reason = "the results are far apart, and the bounds too wide to say why"
            judgement = Judgement.unjudged(Doubt.WIDE_BOUNDS, reason)
        else:
            judgement = Judgement()
        if self._inaccuracies:
            message = f"the {self._side} is less accurate than good practice, within published limits"
            message += max(self._inaccuracies)
            judgement = judgement.noting(Note(kind="accuracy", message=message))
        for case in sorted(self._open_cases):
            message = f"the spec leaves open {case}, so any result passes there"
            judgement = judgement.noting(Note(kind="unspecified", message=message))
        if self._open_cases and not self._has_bounds and judgement.status == "pass":
            judgement = replace(judgement, vacuous="the spec leaves the whole result open on these inputs")
        return replace(judgement, zero_sign=self._symptom(self._zero_sign), left_open=bool(self._open_cases))

    def _test(self, output: str, tests: TensorTests, part: Slice) -> None:
        worst = self._wrong_values(output, tests, part)
        self._has_bounds = self._has_bounds or not tests.right.free.all()
        self._wide_bounds |= not worst and tests.passes_only_on_wide_bounds()
        if flips := tests.wrong_zero_signs():
            zero = _Worst.of(output, flips, tests, part)
            if tests.right.verbatim:  # an op that only copies must keep the sign
                worst = worst or zero
            else:
                self._zero_sign = _merged(self._zero_sign, zero)
        self._wrong = _merged(self._wrong, worst)
        self._add_to_norms(output, tests)

    def _wrong_values(self, output: str, tests: TensorTests, part: Slice) -> _Worst | None:
        """Returns the errors that follow the values, or that are beyond good practice and have no excuse."""
        wrong = tests.wrong_values()
        if not wrong:
            trend = tests.trend(in_every_node=True) if tests.may_hide_a_trend() else None
            return trend and _Worst.of(output, tests.furthest_off(), tests, part).explained(str(trend))
        worst = _Worst.of(output, wrong, tests, part)
        is_excused = tests.is_within_published_limits()
        trend = tests.trend(in_every_node=is_excused or tests.may_hide_a_trend()) or tests.scaled_products()
        if tests.has_narrow_accumulator():
            worst = worst.explained(f"as from a {tests.narrowest_type} accumulator")
        elif trend and (is_excused or trend.fit.is_close):
            worst = worst.explained(str(trend))
        if not is_excused:
            return replace(worst, lower_precision=tests.lower_precision())
        if trend or (self._rejects_inaccuracy and tests.is_far_beyond_good_practice()):
            return worst
        self._inaccuracies.add(worst.explanation)
        return None

    def _add_to_norms(self, output: str, tests: TensorTests) -> None:
        right = tests.right
        if right.dtype.kind == "O":
            return
        value = right.value.astype(np.float64)
        error = tests.got.astype(np.float64) - value
        counted = np.isfinite(error) & ~right.free
        errors, values = self._norms.get(output, (0, 0))
        self._norms[output] = math.hypot(errors, l2(error[counted])), math.hypot(values, l2(value[counted]))

    def _symptom(self, worst: _Worst | None) -> Symptom | None:
        if worst is None:
            return None
        result = self._results[[value.name for value in self._region.outputs].index(worst.output)]
        error, norm = self._norms.get(worst.output, (0, 0))
        return Symptom(
            kind="special" if worst.is_special else "value",
            wrong_side=self._side,
            message=symptoms.counted(worst.count, result, worst.problem + worst.explanation),
            output=worst.output,
            worst=worst.element,
            relative_error=error / norm if norm and math.isfinite(error / norm) else None,
        )
