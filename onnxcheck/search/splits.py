"""Proposes rows that reach each split of a tree ensemble, and lie below it, on it and above it, or are missing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxcheck import thresholds
from onnxcheck.graph.region import name_of
from onnxcheck.numerics.dtypes import Array, is_float
from onnxcheck.oracle.evaluate import InvalidInputs
from onnxcheck.oracle.forest import Forest, Mode, is_tree_op
from onnxcheck.search.scout import Scout
from onnxcheck.search.sizes import Resizer
from onnxcheck.search.tracing import Observe, Source, trace
from onnxcheck.search.trial import Strain, Trial

_STEP = "values at the splits of the trees"
_CLEARANCE = 2.0**-10  # from a split, relative to its size, so that no rounding crosses it


@dataclass(frozen=True)
class Ensemble:
    """The trees of one node, and the tensor that they read."""

    side: int
    tensor: str
    forest: Forest


def ensembles(scout: Scout) -> list[Ensemble]:
    """Returns the tree ensembles of each model."""
    found = []
    for side, model in enumerate(dict.fromkeys(side.loaded.model for side in scout.sides)):
        for node in filter(is_tree_op, model.graph.all_nodes()):
            with suppress(InvalidInputs):
                found += [Ensemble(side, name_of(x), Forest.of(node)) for x in node.inputs[:1] if x]
    return found


class Splits:
    """Makes the trials for the tree ensembles of a search."""

    def __init__(self, resizer: Resizer) -> None:
        self._resizer, self._scout, self._rng = resizer, resizer.scout, resizer.space.rng
        self._ensembles = ensembles(resizer.scout)
        self._left_out: dict[int, int] = {}  # by the position of the ensemble: the fewest of any start

    @property
    def left_out(self) -> int:
        """The number of splits that got no rows."""
        return sum(self._left_out.values())

    def trials(self, start: Trial) -> Iterator[Trial]:
        """Yields trials for each ensemble. Splits that only one model has come first."""
        for ensemble in self._ensembles:
            others = [each.forest for each in self._ensembles if each.side != ensemble.side]
            is_own = _own_splits(ensemble.forest, others)
            is_split = ensemble.forest.mode != Mode.LEAF
            shared = np.flatnonzero(is_split & ~is_own) if ensemble.side == 0 else np.zeros(0, int)
            groups = [self._rng.permutation(x) for x in (np.flatnonzero(is_own), shared) if x.size]
            if groups:
                yield from self._for_splits(start, ensemble, groups)

    def _for_splits(self, start: Trial, ensemble: Ensemble, groups: Sequence[Array]) -> Iterator[Trial]:
        observe = partial(self._features, ensemble)
        features = observe(start)
        sources = {} if features is None else self._columns(start, observe, features)
        if features is None or not sources:
            self._leave_out(ensemble, sum(splits.size for splits in groups))
            # Many random rows still reach most leaves.
            batch = self._resizer.with_rows(start, start.feeds, thresholds.TREE_TRIAL_ROWS)
            yield from [replace(batch, is_decisive=True)] if batch is not start and not ensemble.side else []
            return
        width = features.shape[-1]
        cases = [_cases(ensemble.forest, splits, features.dtype) for splits in groups]
        nodes, values = map(np.concatenate, zip(*cases, strict=True))
        most_rows = min(nodes.size, thresholds.TREE_TRIAL_ELEMENTS // width)
        batch = self._resizer.with_rows(start, {x.input for x in sources.values()}, most_rows)
        rows = len(features) if batch is start else len(batch.feeds[next(iter(sources.values())).input])
        most = rows * (thresholds.TREE_TRIALS_OF_FIXED_SIZE if batch is start else thresholds.TREE_TRIALS)
        self._leave_out(ensemble, np.setdiff1d(nodes[most:], nodes[:most]).size)
        for first in range(0, min(nodes.size, most), rows):
            chosen = np.resize(np.arange(first, min(first + rows, nodes.size)), rows)
            wanted = _rows(ensemble.forest, nodes[chosen], values[chosen], width, self._rng)
            inputs = _inputs_for(wanted, batch, sources, observe)
            is_decisive = batch is not start or not first
            yield batch.changed(inputs, _STEP, Strain.EXAGGERATED, is_decisive=is_decisive)

    def _leave_out(self, ensemble: Ensemble, splits: int) -> None:
        position = next(at for at, each in enumerate(self._ensembles) if each is ensemble)
        self._left_out[position] = min(splits, self._left_out.get(position, splits))

    def _features(self, ensemble: Ensemble, trial: Trial) -> Array | None:
        data = self._scout.tensors(trial, ensemble.side, [ensemble.tensor]).get(ensemble.tensor)
        return None if data is None else np.atleast_2d(data)

    def _columns(self, start: Trial, observe: Observe, features: Array) -> dict[int, Source]:
        """Returns the source of each feature that follows a column of an input, row by row."""
        found = trace(self._resizer.space, start, observe, range(features.shape[-1]))
        widths = {x.input: start.feeds[x.input].size / len(features) for x in found.values()}
        return {at: x for at, x in found.items() if x.element < widths[x.input] and not widths[x.input] % 1}


def _inputs_for(
    wanted: Array, batch: Trial, sources: Mapping[int, Source], observe: Observe
) -> dict[str, Array]:
    """Returns inputs that give these features. Behind a scaler, a second run takes out what the first missed."""

    def aiming_at(features: Array) -> dict[str, Array]:
        inputs = {x.input: batch.feeds[x.input].copy() for x in sources.values()}
        for feature, source in sources.items():
            column = inputs[source.input].reshape(len(features), -1)[:, source.element]
            column[:] = source.giving(features[:, feature], column.dtype)
        return inputs

    inputs = aiming_at(wanted)
    is_exact = all((x.slope, x.offset) == (1, 0) for x in sources.values())
    got = None if is_exact else observe(batch.changed(inputs, _STEP))
    if got is None or got.shape != wanted.shape:
        return inputs
    with np.errstate(invalid="ignore"):
        return aiming_at(wanted + np.nan_to_num(wanted - got, posinf=0, neginf=0))


def _own_splits(forest: Forest, others: Sequence[Forest]) -> Array:
    """Marks the splits that no other forest has, with the same question and the same votes at its leaves."""

    def keys(each: Forest) -> list[tuple[float, ...]]:
        votes = np.bincount(each.votes.node, each.votes.weight * (1 + each.votes.target), each.mode.size)
        sets = np.zeros(each.mode.size)
        sets[list(each.members)] = [np.sqrt(np.abs(x) + 1).sum() for x in each.members.values()]
        questions = each.mode, each.feature, each.threshold, each.missing_goes_true, sets
        return list(zip(*questions, votes[each.true_child], votes[each.false_child], strict=True))

    known = {key for other in others for key in keys(other)}
    is_new = np.array([key not in known for key in keys(forest)]) if others else False
    return np.asarray((forest.mode != Mode.LEAF) & is_new)


@np.errstate(all="ignore")
def _cases(forest: Forest, splits: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Returns splits, each as often as it has values to try, and those. Each has one before any has two."""
    limits = [forest.members.get(split, forest.threshold[split : split + 1]) for split in splits.tolist()]
    nodes, on = np.repeat(splits, [x.size for x in limits]), np.concatenate(limits)
    if is_float(dtype):
        near = on.astype(dtype)
        values = [near, *(np.nextafter(near, dtype.type(end)) for end in (math.inf, -math.inf))]
        values += [np.full(on.size, math.nan)] if forest.missing_goes_true.any() else []
        values += [on + way * (np.abs(on) + _CLEARANCE) * _CLEARANCE for way in (1, -1)]
    else:
        values = [np.floor(on), np.floor(on) + 1, np.ceil(on) - 1]
    return np.tile(nodes, len(values)), np.concatenate(values).astype(np.float64)


def _rows(forest: Forest, nodes: Array, values: Array, width: int, rng: np.random.Generator) -> Array:
    """Returns for each node a row that reaches it, and has that value in its feature."""
    is_split = (forest.mode != Mode.LEAF) & np.isfinite(forest.threshold) & (forest.feature < width)
    parent = np.full(forest.mode.size, -1)
    for children in (forest.false_child, forest.true_child):
        parent[children[forest.mode != Mode.LEAF]] = np.flatnonzero(forest.mode != Mode.LEAF)

    low, high = (np.full((nodes.size, width), end) for end in (-math.inf, math.inf))
    rows, children = np.arange(nodes.size), nodes
    for _ in range(forest.mode.size):
        rows, children = rows[parent[children] >= 0], children[parent[children] >= 0]
        if not rows.size:
            break
        above, is_true = parent[children], forest.true_child[parent[children]] == children
        mode, place = forest.mode[above], (rows, forest.feature[above] % width)
        limit = np.array(
            [rng.choice(forest.members[x]) if len(forest.members.get(x, ())) else 0 for x in above]
        )
        limit = np.where(mode == Mode.BRANCH_MEMBER, limit, forest.threshold[above])
        is_on = np.where(
            is_true, np.isin(mode, (Mode.BRANCH_EQ, Mode.BRANCH_MEMBER)), mode == Mode.BRANCH_NEQ
        )
        is_ordered = mode < Mode.BRANCH_EQ
        is_below = is_ordered & (is_true == (mode <= Mode.BRANCH_LT))
        high[place] = np.where(is_below | is_on, np.minimum(high[place], limit), high[place])
        low[place] = np.where((is_ordered & ~is_below) | is_on, np.maximum(low[place], limit), low[place])
        children = above

    # Where the way leaves a choice, values are drawn near the feature's own splits, which varies the other trees.
    drawn = rng.standard_normal((nodes.size, width))
    for feature in np.unique(forest.feature[is_split]):
        own = forest.threshold[is_split & (forest.feature == feature)]
        drawn[:, feature] = rng.choice(own, nodes.size) + drawn[:, feature] * (own.std() or 1) / 8
    with np.errstate(invalid="ignore"):
        size = np.maximum(*(np.abs(np.nan_to_num(x, posinf=0, neginf=0)) for x in (low, high)))
        clearance = np.fmin((size + _CLEARANCE) * _CLEARANCE, (high - low) / 2)
        result = np.nan_to_num(np.clip(drawn, low + clearance, high - clearance), posinf=0, neginf=0)
    result[np.arange(nodes.size), forest.feature[nodes] % width] = np.where(np.isinf(values), 0, values)
    return result
