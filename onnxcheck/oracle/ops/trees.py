"""Tree ensembles. docs/classical.md says how the gaps in their specification are read."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import require, rounded, unspecified
from onnxcheck.oracle.forest import ML, Forest, Mode, Reached
from onnxcheck.oracle.ops.elementwise import add, div, number, sub
from onnxcheck.oracle.ops.scores import (
    FLOAT,
    TRANSFORMS,
    as_rows,
    classified,
    in_float,
    listed,
    opposed,
    side_by_side,
    transformed,
)
from onnxcheck.oracle.registry import Unspecified, kernel

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # in the order of TreeEnsemble's codes
_WALKS_AT_ONCE = 1 << 18


def _named(prefix: str, names: str) -> list[str]:
    return [f"{prefix}_{name}" for name in names.split()]


_NODES = _named("nodes", "featureids modes truenodeids falsenodeids missing_value_tracks_true hitrates")
_NODES_BY_ID = [*_NODES, *_named("nodes", "treeids nodeids values values_as_tensor hitrates_as_tensor")]
_BASE = _named("base", "values values_as_tensor")
_VOTES = "treeids nodeids ids weights weights_as_tensor"


class _Tally(NamedTuple):
    """What the trees give each row and target."""

    scores: Interval
    absent: Array  # no leaf had a weight for it


@kernel("TreeEnsembleRegressor", domain=ML, attributes=[*_NODES_BY_ID, *_BASE, *_named("target", _VOTES)])
def tree_ensemble_regressor(
    x: Interval, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **rest: Any
) -> Interval:
    scores = _tally(_forest(rest), x, n_targets, aggregate_function, FLOAT).scores
    return transformed(_with_base(scores, rest), post_transform)


@kernel("TreeEnsembleClassifier", domain=ML, attributes=[*_NODES_BY_ID, *_BASE, *_named("class", _VOTES)])
def tree_ensemble_classifier(
    x: Interval,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **rest: Any,
) -> tuple[Interval, Interval]:
    forest, labels = _forest(rest), listed(classlabels_int64s, classlabels_strings)
    voted = np.unique(forest.votes.target).tolist()
    if labels.size < 2 or (labels.size == 2 and voted == [1]):
        raise Unspecified("runtimes disagree on trees that have weights for their last class alone")
    if labels.size == 2 and voted == [0]:
        score = _with_base(_tally(forest, x, 1, "SUM", FLOAT).scores, rest)
        return classified(labels, _two_classes(forest, score, post_transform), post_transform)
    scores, absent = _tally(forest, x, labels.size, "SUM", FLOAT)
    return classified(labels, _with_base(scores, rest), post_transform, absent & (not _base(rest).size))


@kernel(
    "TreeEnsemble",
    domain=ML,
    since=5,
    attributes=[
        *_NODES,
        *_named("nodes", "splits trueleafs falseleafs"),
        *("tree_roots", "membership_values", "leaf_targetids", "leaf_weights"),
    ],
)
def tree_ensemble(
    x: Interval, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **rest: Any
) -> Interval:
    require(0 <= aggregate_function < len(_AGGREGATES), f"{aggregate_function} is not an aggregate_function")
    require(0 <= post_transform < len(TRANSFORMS), f"{post_transform} is not a post_transform")
    scores = _tally(_forest(rest), x, n_targets, _AGGREGATES[aggregate_function], x.dtype).scores
    return transformed(scores, TRANSFORMS[post_transform])


def _forest(attributes: Mapping[str, Any]) -> Forest:
    return Forest.from_attributes(
        {k: x.value if isinstance(x, Interval) else x for k, x in attributes.items()}
    )


def _base(attributes: Mapping[str, Any]) -> Array:
    tensor = attributes.get("base_values_as_tensor")
    return np.ravel(attributes.get("base_values", ()) if tensor is None else tensor.value)


def _with_base(scores: Interval, attributes: Mapping[str, Any]) -> Interval:
    base = _base(attributes)
    if not base.size:
        return scores
    if base.size != scores.shape[1]:
        raise Unspecified("the spec does not say how base_values of another length are added")
    return rounded(add(scores, Interval.of(base, scores.dtype)), 0, scale=np.abs(base))


def _two_classes(forest: Forest, score: Interval, transform: str) -> Interval:
    """Exporters give a binary classifier one score, under class 0, that is really the second class's.

    It is a probability in a forest, whose weights are never negative, and a margin in boosted trees.
    """
    if transform not in ("NONE", "LOGISTIC"):
        raise Unspecified(f"the spec does not say what {transform} makes of one score for two classes")
    if transform == "NONE" and (forest.votes.weight >= 0).all():
        return side_by_side(sub(number(1, score), score), score)
    return opposed(score)


def _tally(forest: Forest, x: Interval, targets: int, aggregate: str, dtype: np.dtype[Any]) -> _Tally:
    rows = as_rows(x if x.is_float else in_float(x))
    features = forest.feature[forest.mode != Mode.LEAF]
    require(((features >= 0) & (features < rows.shape[1])).all(), "a node reads a feature that is not there")
    require(((forest.votes.target >= 0) & (forest.votes.target < targets)).all(), "a target is out of range")
    require(aggregate in _AGGREGATES, f"{aggregate} is not an aggregate_function")
    step = max(1, _WALKS_AT_ONCE // max(forest.roots.size, 1))
    parts = [
        _tally_part(forest, _rows(rows, slice(start, start + step)), targets, aggregate)
        for start in range(0, max(rows.shape[0], 1), step)
    ]
    value, lo, hi, count, size = map(np.concatenate, zip(*parts, strict=True))
    scores = Interval.between(value, lo, hi, dtype)
    if aggregate in ("MIN", "MAX"):
        return _Tally(unspecified(rounded(scores), count == 0, f"the {aggregate} of no weights"), count == 0)
    # The worst case, since the many equal weights of a forest round alike.
    arithmetic = current()
    share = arithmetic.accumulator(dtype, narrow=arithmetic.lenient).unit / arithmetic.format(dtype).unit
    scores = rounded(scores, scale=count * size * share)
    if aggregate == "AVERAGE":
        scores = div(scores, number(forest.roots.size, scores))
    return _Tally(scores, count == 0)


def _rows(x: Interval, part: slice) -> Interval:
    value = x.value[part]
    return Interval.of(value, x.dtype) if x.is_exact else Interval(value, x.lo[part], x.hi[part], x.dtype)


def _tally_part(forest: Forest, rows: Interval, targets: int, aggregate: str) -> tuple[Array, ...]:
    """Returns the scores, their lowest and highest over all ways, and the number and total size of their terms."""
    shape, leaves = (rows.shape[0], targets), forest.leaves(rows.value)
    voter, target, weight = forest.votes_at(leaves)
    cell = voter // forest.roots.size * targets + target
    value, count, size = (
        np.bincount(cell, terms, shape[0] * targets).astype(np.float64).reshape(shape)
        for terms in (weight, None, np.abs(weight))
    )
    if aggregate in ("MIN", "MAX"):
        extreme = np.full(value.size, np.nan)
        (np.fmin if aggregate == "MIN" else np.fmax).at(extreme, cell, weight)
        value = np.where(count > 0, extreme.reshape(shape), 0)
    if rows.lo is rows.hi:
        return value, value, value, count, size
    reached = forest.possible_leaves(rows)
    others = Reached(*(each[reached.leaf != leaves[reached.walk]] for each in reached))
    current().straddled |= bool(others.walk.size)
    if aggregate in ("MIN", "MAX"):
        return value, *_range_of_weights(forest, others, value), count, size
    down, up = _detours(forest, leaves, others, shape)
    return value, value + down, value + up, count + (down < up), size + up - down


def _detours(forest: Forest, leaves: Array, others: Reached, shape: tuple[int, int]) -> tuple[Array, Array]:
    """Returns how far each sum can fall and rise when walks end at their other possible leaves."""

    def weights(at: Array) -> Array:
        voter, target, weight = forest.votes_at(at)
        return np.bincount(voter * shape[1] + target, weight, at.size * shape[1]).reshape(-1, shape[1])

    change = weights(others.leaf) - weights(leaves[others.walk])
    walks, of_walk = np.unique(others.walk, return_inverse=True)

    def summed(furthest: np.ufunc) -> Array:
        by_walk, by_row = np.zeros((walks.size, shape[1])), np.zeros(shape)
        furthest.at(by_walk, of_walk, change)
        np.add.at(by_row, walks // forest.roots.size, by_walk)
        return by_row

    return summed(np.minimum), summed(np.maximum)


def _range_of_weights(forest: Forest, others: Reached, value: Array) -> tuple[Array, Array]:
    """Bounds a minimum or a maximum: in a row with other possible leaves, it may be any weight, or none."""
    in_doubt = np.isin(np.arange(len(value)), others.walk // forest.roots.size)[:, None]
    weights = forest.votes.weight
    return np.where(in_doubt, weights.min(initial=0), value), np.where(
        in_doubt, weights.max(initial=0), value
    )
