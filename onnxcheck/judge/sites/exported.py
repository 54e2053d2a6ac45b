"""Judges a site whose original nodes are a PyTorch module's ops, and whose file holds them in the same type.

The oracle knows no torch op, so PyTorch itself gives the right result, in float64. Its own error against that
is the yardstick. Each step is taken only if the one before leaves a difference:

1. The file's result is within a few roundings of the module's, or orders equal values in another way.
2. It is within the yardstick of the right result.
3. So is the result of the file's nodes in float64. Then they are the same function, and the backend is held
   to their own bounds.

The oracle's bounds excuse nothing before that. They allow for what ONNX leaves open, and PyTorch does not.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from msgspec import structs

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.export.likeness import FLOAT32_UNIT, gap, is_round, picks_the_same
from onnxcheck.align.ideal import IdealSite
from onnxcheck.align.sameness import draws
from onnxcheck.findings import Note, Symptom
from onnxcheck.graph.region import name_of
from onnxcheck.graph.traced import ReplayError, has_statistics, replay, traced_call
from onnxcheck.judge import symptoms
from onnxcheck.judge.judgement import Doubt, Judgement, Policy
from onnxcheck.judge.sites import bounds, failures
from onnxcheck.judge.values import doubt_from, vacuity
from onnxcheck.numerics import tolerance
from onnxcheck.numerics.differences import typical_size
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle

_TIES = Note(
    kind="ties", message="equal values are put in another order than PyTorch's, which leaves it open"
)
_STATISTICS = Note(
    kind="statistics",
    message="a batch norm differs by less than PyTorch's own rounding there, as statistics from two machines do",
)
_LEFT_OPEN = "ONNX leaves the result of these nodes open on such inputs, and PyTorch does not"


@np.errstate(all="ignore")
def judge_exported(alignment: Alignment, site: Site, policy: Policy, *, is_same: bool) -> Judgement:
    """Judges a site whose nodes gave a result. `is_same` says that they are known to be the module's function."""
    expected, actual = alignment.results(site)
    if form := symptoms.of_form("", expected, actual, "candidate"):
        return failures.failed_with(form, [])
    if not isinstance(expected, np.ndarray) or expected.dtype.kind == "c":
        return Judgement() if not site.error else bounds.without_bounds(site, thresholds.NO_BOUND_MAX_ERROR)
    unit = max(FLOAT32_UNIT, site.unit, policy.unit(expected.dtype) if is_float(expected.dtype) else 0)
    if not policy.has_tolerances and gap(expected, actual) <= thresholds.EXPORT_SAME_UNITS * unit:
        return Judgement(vacuous=vacuity(site.converted, [actual]))
    if _differs_in_ties(alignment, site):
        return Judgement().noting(_TIES)
    module_draws = any(traced_call(node).draws for node in site.original.nodes)
    if module_draws and any(map(draws, site.converted.nodes)):
        return Judgement("random")
    if policy.has_tolerances:
        return _by_tolerances(expected, actual, *policy.tolerances)
    if module_draws or any(map(draws, site.converted.nodes)):
        message = f"only the {'module' if module_draws else 'file'} draws random numbers"
        return Judgement.failed(failures.symptom("value", message), whatever_the_type=True)
    return _Site(IdealSite.of(alignment, site), policy, unit).judge(is_same=is_same)


def _differs_in_ties(alignment: Alignment, site: Site) -> bool:
    node = site.original.nodes[-1]
    if not (traced_call(node).picked and node.inputs[0]):
        return False
    return picks_the_same(node, alignment.original[node.inputs[0]], *alignment.results(site))


def _by_tolerances(expected: Array, actual: Array, atol: float, rtol: float) -> Judgement:
    found = tolerance.compare(expected, actual, atol=atol, rtol=rtol)
    if found is None:
        return Judgement()
    return failures.failed_with(symptoms.of_mismatches("", expected, actual, found, "different"), [])


class _Yardstick:
    """The right result, and how far from it another may be."""

    def __init__(self, right: Array, pytorchs: Array, unit: float) -> None:
        self.right, self._is_exact = right, not is_float(pytorchs.dtype)
        self.sizes = np.nan_to_num(np.abs(right), posinf=0) + typical_size(right) + np.finfo(np.float32).tiny
        own = self.errors(pytorchs)
        # Where rounding has taken PyTorch itself over a step of the function, any result may be right.
        step = max(thresholds.EXPORT_STEP_UNITS * unit, thresholds.EXPORT_WORST_OVER_RMS * np.median(own))
        self._counts = np.isfinite(own) & (own <= step)
        own_gap = thresholds.EXPORT_OWN_ERROR_FACTOR * self.gap(pytorchs)
        self.allowed = max(thresholds.EXPORT_SAME_UNITS * unit, own_gap)

    def errors(self, got: Array, right: Array | None = None) -> Array:
        """Returns each element's error over its size. It is infinite where exact or special values differ."""
        right, got = self.right if right is None else right, got.astype(np.float64)
        errors = np.inf if self._is_exact else np.nan_to_num(np.abs(got - right) / self.sizes, nan=np.inf)
        errors = np.where(np.isfinite(got) & np.isfinite(right), errors, np.inf)
        return np.where((got == right) | (np.isnan(got) & np.isnan(right)), 0, errors)

    def gap(self, got: Array, right: Array | None = None) -> float:
        """Returns the rms of the errors that count, or a share of the worst if that is more."""
        errors = self.errors(got, right)[self._counts]
        if not errors.size:
            return 0.0
        return float(max(np.sqrt(np.square(errors).mean()), errors.max() / thresholds.EXPORT_WORST_OVER_RMS))

    def wrong_places(self, got: Array) -> Array:
        """Returns the flat indices of the elements that are further off than the rms may be."""
        return np.flatnonzero((self.errors(got) > self.allowed) & self._counts)


@dataclass(frozen=True)
class _Site:
    """The last two steps that the module lists."""

    ideal: IdealSite
    policy: Policy
    unit: float

    def judge(self, *, is_same: bool) -> Judgement:
        """Returns the judgement of a site whose results are not close."""
        site, (_, actual) = self.ideal.site, self._results
        if not self._yardstick.gap(actual) > self._yardstick.allowed:
            return Judgement()
        try:
            is_same = is_same or self._is_same_function()
        except (NoOracle, InvalidInputs) as error:
            return self._without_oracle(doubt_from(error), str(error))
        if not is_same and self._may_be_noise_in_statistics():
            return Judgement().noting(_STATISTICS)
        if not is_same:
            return Judgement.failed(self._symptom(), whatever_the_type=True)
        own = bounds.by_own_bounds(self.ideal.alignment, site, self.policy)
        if own.symptom:
            return own
        if own.left_open and site.error > thresholds.NO_BOUND_MAX_ERROR:
            return Judgement.failed(self._symptom(), _LEFT_OPEN, whatever_the_type=True)
        if site.error == np.inf:
            return Judgement.failed(
                self._symptom(), "a value inside the file's nodes leaves its type's range"
            )
        return Judgement().noting(bounds.ROUNDS_MORE)

    @cached_property
    def _results(self) -> tuple[Array, Array]:
        return self.ideal.alignment.results(self.ideal.site)

    @cached_property
    def _yardstick(self) -> _Yardstick:
        """If an op has no float64 kernel, the result that PyTorch gave stands for the right one."""
        expected, _ = self._results
        try:
            right = self.ideal.original_result({}).value
        except NoOracle:
            right = expected
        right = right if right.shape == expected.shape else expected
        return _Yardstick(right.astype(np.float64), expected, self.unit)

    def _is_same_function(self) -> bool:
        """Allows for the rounding of the constants that the exporter has computed, such as folded weights."""
        yardstick, exact = self._yardstick, self.ideal.converted_result({})
        if exact.shape != yardstick.right.shape:
            raise NoOracle("the oracle and the backend disagree on a shape")
        if (found := yardstick.gap(exact)) <= yardstick.allowed or found == np.inf:
            return found < np.inf
        rng, nudged = np.random.default_rng(0), {}
        for value in self.ideal.site.converted.constants:
            if value.const_value is not None and is_float((data := value.const_value.numpy()).dtype):
                signs = rng.choice([-1.0, 1.0], data.shape) * ~is_round(data)
                nudged[value] = np.asarray(data * (1 + self.unit * signs))
        spread = yardstick.gap(self.ideal.converted_result(nudged), exact)
        return found <= yardstick.allowed + thresholds.EXPORT_OWN_ERROR_FACTOR * np.nan_to_num(
            spread, posinf=0
        )

    def _may_be_noise_in_statistics(self) -> bool:
        """Tells whether a site has a batch norm, and differs by less than PyTorch's own rounding up to there.

        Running statistics are sums of results with that noise, so two machines that gather them differ by it.
        """
        alignment, site = self.ideal.alignment, self.ideal.site
        if not has_statistics(site.original):
            return False
        drift = max(map(alignment.drift, site.converted.inputs), default=0.0)
        if site.error > min(thresholds.STANDS_OUT_FACTOR * drift, thresholds.NO_BOUND_MAX_ERROR):
            return False
        [output] = site.original.outputs
        everything, recorded = alignment.original.graph.behind(output, ()), alignment.original[output]
        try:
            [right] = replay(everything, {x: alignment.original[x] for x in everything.inputs}, wide=True)
        except ReplayError:
            return False
        return site.error <= distance(right, recorded.astype(np.float64))

    def _without_oracle(self, doubt: Doubt, reason: str) -> Judgement:
        """With no exact result of the file's nodes, only what no rounding could cause is a fault."""
        yardstick, (_, actual) = self._yardstick, self._results
        found = yardstick.gap(actual)
        if found <= thresholds.EXPORT_OWN_ERROR_FACTOR * yardstick.allowed:
            return Judgement()
        if found <= max(thresholds.NO_BOUND_MAX_ERROR, thresholds.NO_BOUND_MAX_UNITS * yardstick.allowed):
            return Judgement.unjudged(doubt, reason)
        judgement = Judgement.failed(self._symptom(), whatever_the_type=True)
        return replace(judgement, cause=_LEFT_OPEN) if doubt is Doubt.UNSPECIFIED else judgement

    def _symptom(self) -> Symptom:
        yardstick, (expected, actual) = self._yardstick, self._results
        places = yardstick.wrong_places(actual)
        allowed = yardstick.allowed * yardstick.sizes.flat[places] if is_float(expected.dtype) else None
        found = tolerance.describe(expected, actual, places, allowed)
        assert found is not None
        output = name_of(self.ideal.site.converted.outputs[0])
        seen = symptoms.of_mismatches(output, expected, actual, found, "off by more than rounding explains")
        return structs.replace(seen, wrong_side="candidate")
