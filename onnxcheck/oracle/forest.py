"""Reads the three tree ops of ai.onnx.ml into one form, and follows rows through it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import require
from onnxcheck.oracle.registry import DependsOnRounding, InvalidInputs

ML = "ai.onnx.ml"
TREE_OPS = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_MOST_FORKS = 1 << 20  # more ways than this, and the bounds would say nothing


class Mode(IntEnum):
    """What a node asks of its feature. The numbers are those of TreeEnsemble's `nodes_modes`."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


# By mode, whether the true branch is taken below, at and above the threshold.
_TAKES_TRUE = np.array(
    [[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], *[[0] * 3] * 2], bool
)


class Votes(NamedTuple):
    """The weights at the leaves, sorted by leaf. A leaf may have several, or none."""

    node: Array
    target: Array  # the class or the column that gets the weight
    weight: Array


class Reached(NamedTuple):
    """The leaves at which rows arrive. A *walk* is one row in one tree, and has the number row * trees + tree."""

    walk: Array
    leaf: Array


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees as arrays with one element for each node, leaves included. Nodes are named by their position."""

    roots: Array
    mode: Array
    feature: Array
    threshold: Array  # float64
    true_child: Array  # a leaf's children are the leaf itself
    false_child: Array
    missing_goes_true: Array
    members: Mapping[int, Array]  # the set of each BRANCH_MEMBER node
    votes: Votes
    ids: Array | None = None  # each node's tree id and node id, in the ops that have those

    @classmethod
    def of(cls, node: ir.Node) -> "Forest":
        """Reads a node for which `is_tree_op` holds. Raises `InvalidInputs` if its trees are malformed."""
        attributes = {
            name: x.value.numpy() if x.type == ir.AttributeType.TENSOR else x.value
            for name, x in node.attributes.items()
        }
        return cls.from_attributes(attributes)

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> "Forest":
        """Reads attributes that are sequences or arrays."""
        try:
            return _by_positions(attributes) if "tree_roots" in attributes else _by_ids(attributes)
        except (KeyError, ValueError) as error:
            raise InvalidInputs(f"the trees are malformed: {error}") from None

    def name_of(self, node: int) -> str:
        """Names a node as the model's attributes do."""
        if self.ids is not None:
            return f"node {self.ids[node, 1]} of tree {self.ids[node, 0]}"
        branches = np.count_nonzero(self.mode != Mode.LEAF)
        return f"node {node}" if node < branches else f"leaf {node - branches}"

    def descend(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Yields, level by level, the walks that go on and the nodes at which they are. `rows` is a matrix."""
        nodes = np.tile(self.roots, len(rows))
        walks = np.arange(nodes.size)
        for _ in range(self.mode.size + 1):
            yield walks, nodes
            goes_on = self.mode[nodes] != Mode.LEAF
            if not goes_on.any():
                return
            walks = walks[goes_on]
            nodes = self.children(nodes[goes_on], rows, walks // self.roots.size)
        raise InvalidInputs("a tree has a cycle")

    def children(self, nodes: Array, rows: Array, row: Array) -> Array:
        """Returns where each node sends the row that has its number in `row`."""
        feature = np.where(self.mode[nodes] == Mode.LEAF, 0, self.feature[nodes])
        goes_true = self._goes_true(nodes, rows[row, feature])
        return np.where(goes_true, self.true_child[nodes], self.false_child[nodes])

    def leaves(self, rows: Array) -> Array:
        """Returns the leaf of each walk."""
        leaves = np.zeros(len(rows) * self.roots.size, np.intp)
        for walks, nodes in self.descend(rows):
            leaves[walks] = nodes
        return leaves

    def possible_leaves(self, rows: Interval) -> Reached:
        """Returns every leaf that values within the bounds reach: both sides of a split that a bound straddles."""
        nodes = np.tile(self.roots, len(rows.value))
        walks, most, is_free = np.arange(nodes.size), nodes.size + _MOST_FORKS, rows.free
        done = [(walks[:0], nodes[:0])]
        while nodes.size:
            arrived = self.mode[nodes] == Mode.LEAF
            done.append((walks[arrived], nodes[arrived]))
            walks, nodes = walks[~arrived], nodes[~arrived]
            place = walks // self.roots.size, self.feature[nodes]
            goes_true = self._goes_true(nodes, rows.value[place])
            forks = is_free[place] | self._straddles(nodes, rows.lo[place], rows.hi[place])
            left, right = goes_true | forks, ~goes_true | forks
            walks = np.concatenate([walks[left], walks[right]])
            nodes = np.concatenate([self.true_child[nodes[left]], self.false_child[nodes[right]]])
            if nodes.size > most or len(done) > self.mode.size + 1:
                raise DependsOnRounding("too many splits of the trees depend on rounding")
        return Reached(*map(np.concatenate, zip(*done, strict=True)))

    def votes_at(self, leaves: Array) -> Votes:
        """Returns the votes of these leaves. In the result, `node` is a position in `leaves`."""
        at_each = np.bincount(self.votes.node, minlength=self.mode.size)
        first, counts = (np.cumsum(at_each) - at_each)[leaves], at_each[leaves]
        voter = np.repeat(np.arange(leaves.size), counts)
        chosen = np.arange(voter.size) + (first - (np.cumsum(counts) - counts))[voter]
        return Votes(voter, self.votes.target[chosen], self.votes.weight[chosen])

    def _goes_true(self, nodes: Array, values: Array) -> Array:
        thresholds = self.threshold[nodes]
        side = (values >= thresholds).astype(np.intp) + (values > thresholds)
        answers = _TAKES_TRUE[self.mode[nodes], side]
        answers = np.where(np.isnan(thresholds), self.mode[nodes] == Mode.BRANCH_NEQ, answers)
        answers |= self._has_member(nodes, values, values)
        return np.where(np.isnan(values), self.missing_goes_true[nodes], answers)

    def _straddles(self, nodes: Array, lo: Array, hi: Array) -> Array:
        thresholds = self.threshold[nodes]
        inside = (lo < thresholds) & (thresholds < hi)
        ends_differ = self._goes_true(nodes, lo) != self._goes_true(nodes, hi)
        return ends_differ | inside | ((lo < hi) & self._has_member(nodes, lo, hi))

    def _has_member(self, nodes: Array, lo: Array, hi: Array) -> Array:
        """Tells for each node whether it has a set, and a member of that lies from `lo` to `hi`."""
        found = np.zeros(nodes.size, bool)
        asking = np.flatnonzero(self.mode[nodes] == Mode.BRANCH_MEMBER)
        asking = asking[np.argsort(nodes[asking])]
        distinct, starts = np.unique(nodes[asking], return_index=True)
        for node, at in zip(distinct, np.split(asking, starts[1:]), strict=False):
            members = self.members[node]
            found[at] = ((lo[at, None] <= members) & (members <= hi[at, None])).any(1)
        return found


def is_tree_op(node: ir.Node) -> bool:
    return node.domain == ML and node.op_type in TREE_OPS


def _by_ids(given: Mapping[str, Any]) -> Forest:
    """Reads TreeEnsembleClassifier or TreeEnsembleRegressor, which name a node by a tree id and a node id."""
    mode = np.array([Mode[name] for name in given["nodes_modes"]], np.intp)
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    trees, nodes, feature, true_ids, false_ids = (_column(given, f"nodes_{x}", mode.size) for x in names)
    ids, is_branch = np.stack([trees, nodes], 1), mode != Mode.LEAF
    true_child, false_child = (
        _positions(ids, trees, np.where(is_branch, child, nodes)) for child in (true_ids, false_ids)
    )
    has_parent = np.zeros(mode.size, bool)
    has_parent[true_child[is_branch]] = has_parent[false_child[is_branch]] = True
    orphans = np.flatnonzero(~has_parent)
    roots = np.sort(orphans[np.unique(trees[orphans], return_index=True)[1]])
    require(roots.size == np.unique(trees).size, "a tree has no root")

    prefix = "class" if "class_ids" in given else "target"
    targets = np.asarray(given[f"{prefix}_ids"], np.int64)
    voters = _positions(ids, *(_column(given, f"{prefix}_{x}", targets.size) for x in ("treeids", "nodeids")))
    weights, order = _column(given, f"{prefix}_weights", targets.size, float), voters.argsort(kind="stable")
    return Forest(
        roots=roots,
        mode=mode,
        feature=feature,
        threshold=_column(given, "nodes_values", mode.size, float),
        true_child=true_child,
        false_child=false_child,
        missing_goes_true=_missing_goes_true(given, mode.size),
        members={int(x): np.zeros(0) for x in np.flatnonzero(mode == Mode.BRANCH_MEMBER)},
        votes=Votes(voters[order], targets[order], weights[order]),
        ids=ids,
    )


def _by_positions(given: Mapping[str, Any]) -> Forest:
    """Reads TreeEnsemble, which lists branches and leaves apart. Here the leaves follow the branches."""
    mode, targets = np.asarray(given["nodes_modes"], np.intp), np.asarray(given["leaf_targetids"], np.int64)
    branches, leaves = mode.size, mode.size + np.arange(targets.size)
    roots = np.asarray(given["tree_roots"], np.int64)
    require((mode < Mode.LEAF).all(), "a node has an unknown mode")
    require(((roots >= 0) & (roots < branches)).all(), "a root is not among the nodes")

    def children(side: str) -> Array:
        child, is_leaf = (_column(given, f"nodes_{side}{x}", branches) for x in ("nodeids", "leafs"))
        require(
            ((child >= 0) & (child < np.where(is_leaf, leaves.size, branches))).all(), "a child is missing"
        )
        return np.concatenate([np.where(is_leaf, branches + child, child), leaves])

    def with_leaves(array: Array, fill: Any = 0) -> Array:
        return np.pad(array, (0, leaves.size), constant_values=fill)

    listed = np.asarray(given.get("membership_values", ()), float)
    sets = [part[~np.isnan(part)] for part in np.split(listed, np.flatnonzero(np.isnan(listed)))]
    asking = np.flatnonzero(mode == Mode.BRANCH_MEMBER).tolist()
    require(len(sets) >= len(asking), "a BRANCH_MEMBER node has no set")
    return Forest(
        roots=roots,
        mode=with_leaves(mode, Mode.LEAF),
        feature=with_leaves(_column(given, "nodes_featureids", branches)),
        threshold=with_leaves(_column(given, "nodes_splits", branches, float)),
        true_child=children("true"),
        false_child=children("false"),
        missing_goes_true=with_leaves(_missing_goes_true(given, branches)),
        members=dict(zip(asking, sets, strict=False)),
        votes=Votes(leaves, targets, _column(given, "leaf_weights", leaves.size, float)),
    )


def _column(given: Mapping[str, Any], name: str, size: int, dtype: type = np.int64) -> Array:
    column: Array = np.asarray(given[f"{name}_as_tensor" if f"{name}_as_tensor" in given else name], dtype)
    require(column.size == size, f"{name} has {column.size} elements, and needs {size}")
    return column.reshape(size)


def _missing_goes_true(given: Mapping[str, Any], size: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    return _column(given, name, size, bool) if len(given.get(name, ())) else np.zeros(size, bool)


def _positions(ids: Array, trees: Array, nodes: Array) -> Array:
    """Finds nodes by their ids. A complex number holds both, and sorts by the first and then the second."""
    known, wanted = ids[:, 0] + 1j * ids[:, 1], trees + 1j * nodes
    order = np.argsort(known, kind="stable")
    found = order[np.searchsorted(known[order], wanted).clip(max=order.size - 1)]
    require((known[found] == wanted).all(), "a child or a weight names a node that is not there")
    return found
