"""Tree ensembles. Thresholds are drawn from the features, so that rows fall on them and on both sides."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxcheck.cases.generators import generates
from onnxcheck.cases.ops.classical import batch, labels, weights
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import Array
from onnxcheck.oracle.forest import Mode
from onnxcheck.oracle.ops.scores import TRANSFORMS

_ORDERS = (Mode.BRANCH_LEQ, Mode.BRANCH_LT, Mode.BRANCH_GTE, Mode.BRANCH_GT)
_COMPARISONS = (*_ORDERS, Mode.BRANCH_EQ, Mode.BRANCH_NEQ)
_TREES = (1, 2, 5, 90)  # ONNX Runtime shares out more than 80 among threads


@dataclass
class _Node:
    tree: int
    id: int
    mode: Mode = Mode.LEAF
    feature: int = 0
    values: list[float] = field(default_factory=lambda: [0.0])  # the threshold, or the members
    missing_goes_true: int = 0
    children: tuple[int, int] = (0, 0)  # the ids of the true and the false one


def _grown(d: Sketch, x: Array, modes: tuple[Mode, ...]) -> list[list[_Node]]:
    """Trees whose nodes are listed by id. Half of the time they have one mode, for which runtimes have fast code."""
    modes = d.pick(modes, (d.pick(*modes),))
    return [_tree(d, x, number, modes) for number in range(d.pick(*_TREES))]


def _tree(d: Sketch, x: Array, tree: int, modes: tuple[Mode, ...]) -> list[_Node]:
    nodes: list[_Node] = []

    def grow(depth: int, parent: _Node | None = None, shared: int = 0) -> int:
        nodes.append(node := _Node(tree, len(nodes)))
        if not depth or (parent and not shared and d.chance(0.25)):
            return node.id
        node.mode, node.feature = d.pick(*modes), d.between(0, x.shape[1] - 1)
        if parent and shared:
            node.mode, node.feature = parent.mode, parent.feature
        column = x[:, node.feature].astype(np.float32)
        node.values = d.among([3], [*column[~np.isnan(column)].tolist(), 0.5], np.float32).tolist()
        if node.mode is Mode.BRANCH_MEMBER:  # categories are whole numbers
            node.values = np.clip(node.values, -100, 100).round().tolist()
        node.missing_goes_true = d.between(0, 1)
        true = shared or grow(depth - 1, node)
        # Exporters spell a set of categories as a chain of equality tests that share a leaf.
        is_chain = node.mode is Mode.BRANCH_EQ and nodes[true].mode is Mode.LEAF and d.chance()
        node.children = true, grow(depth - 1, node, true if is_chain else 0)
        return node.id

    grow(d.between(1, 4))
    return nodes


def _by_ids(d: Sketch, trees: list[list[_Node]], prefix: str, targets: int, low: float) -> dict[str, Any]:
    """The attributes of nodes and weights. Each leaf has a weight for every target, or for that of its tree."""
    nodes, for_all = [node for tree in trees for node in tree], len(trees) < targets or d.chance()
    leaves = [node for node in nodes if node.mode is Mode.LEAF]
    votes = [(x, target) for x in leaves for target in (range(targets) if for_all else [x.tree % targets])]
    return {
        "nodes_treeids": [x.tree for x in nodes],
        "nodes_nodeids": [x.id for x in nodes],
        "nodes_modes": [x.mode.name for x in nodes],
        "nodes_featureids": [x.feature for x in nodes],
        "nodes_values": [x.values[0] for x in nodes],
        "nodes_truenodeids": [x.children[0] for x in nodes],
        "nodes_falsenodeids": [x.children[1] for x in nodes],
        "nodes_missing_value_tracks_true": d.maybe([x.missing_goes_true for x in nodes]),
        f"{prefix}_treeids": [x.tree for x, _ in votes],
        f"{prefix}_nodeids": [x.id for x, _ in votes],
        f"{prefix}_ids": [target for _, target in votes],
        f"{prefix}_weights": weights(d, len(votes), low / len(trees), 1 / len(trees)),
    }


def _transform(d: Sketch, scores: int) -> str | None:
    return d.maybe(*TRANSFORMS) if scores > 1 else d.maybe("NONE", "LOGISTIC")


@generates("ai.onnx.ml.TreeEnsembleRegressor", rounds=6)
def tree_ensemble_regressor(d: Sketch) -> None:
    x, targets = batch(d), d.pick(1, 1, 2, 3)
    d.result_types = [np.float32]
    d.node(
        x,
        n_targets=targets,
        aggregate_function=d.maybe("SUM", "AVERAGE", "MIN", "MAX"),
        base_values=d.maybe(weights(d, targets, 0, 0.2)),
        post_transform=_transform(d, targets),
        **_by_ids(d, _grown(d, x, _COMPARISONS), "target", targets, d.pick(0, -1)),
    )


@generates("ai.onnx.ml.TreeEnsembleClassifier", rounds=6)
def tree_ensemble_classifier(d: Sketch) -> None:
    x, scores = batch(d), d.pick(1, 1, 1, 2, 3, 3, 4, 5)  # one score stands for two classes
    d.node(
        x,
        base_values=d.pick(None, weights(d, scores, 0, 0.2)),
        post_transform=_transform(d, scores),
        outputs=2,
        **_by_ids(d, _grown(d, x, _COMPARISONS), "class", scores, d.pick(0, -1)),
        **labels(d, max(scores, 2), "classlabels_int64s"),
    )


@generates("ai.onnx.ml.TreeEnsemble", rounds=8)
def tree_ensemble(d: Sketch) -> None:
    x, targets = batch(d), d.pick(1, 2, 3)
    x = x.round() if d.chance() else x
    trees = _grown(d, x, (*_COMPARISONS, Mode.BRANCH_MEMBER, Mode.BRANCH_MEMBER))
    nodes = [node for tree in trees for node in tree]
    branches, leaves = ([x for x in nodes if (x.mode is Mode.LEAF) == wanted] for wanted in (False, True))
    place = {(x.tree, x.id): index for kind in (branches, leaves) for index, x in enumerate(kind)}
    members = [value for x in branches if x.mode is Mode.BRANCH_MEMBER for value in (*x.values, np.nan)]
    children: dict[str, Any] = {}
    for side, name in enumerate(("true", "false")):
        chosen = [trees[x.tree][x.children[side]] for x in branches]
        children[f"nodes_{name}nodeids"] = [place[x.tree, x.id] for x in chosen]
        children[f"nodes_{name}leafs"] = [int(x.mode is Mode.LEAF) for x in chosen]

    def tensor(values: list[Any], dtype: Any = d.dtype) -> Any:
        return numpy_helper.from_array(np.array(values, dtype))

    transform = _transform(d, targets)
    d.node(
        x,
        n_targets=targets,
        aggregate_function=d.maybe(0, 1, 2, 3),
        post_transform=transform and TRANSFORMS.index(transform),
        tree_roots=[place[tree[0].tree, 0] for tree in trees],
        nodes_modes=tensor([x.mode for x in branches], np.uint8),
        nodes_featureids=[x.feature for x in branches],
        nodes_splits=tensor([x.values[0] for x in branches]),
        nodes_missing_value_tracks_true=d.maybe([x.missing_goes_true for x in branches]),
        membership_values=tensor(members) if members else None,
        leaf_targetids=d.several(len(leaves), 0, targets - 1),
        leaf_weights=tensor(weights(d, len(leaves), d.pick(0, -1) / len(trees), 1 / len(trees))),
        **children,
    )
