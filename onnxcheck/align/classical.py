"""Says how two nodes of ai.onnx.ml differ. Their attributes are their weights, and too long to be shown whole."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.serde import deserialize_attribute

from onnxcheck.align.trace import Trace
from onnxcheck.numerics.dtypes import Array
from onnxcheck.oracle.forest import ML, Forest, Mode, is_tree_op
from onnxcheck.oracle.registry import InvalidInputs

_OF_THE_TREES = ("nodes_", "class_", "target_", "leaf_", "tree_roots", "membership_values")
_SHOWN_ELEMENTS = 4
_SIGNS = ("<=", "<", ">=", ">", "==", "!=", "in")  # by `Mode`


def site_changes(trace: Trace, before: Sequence[ir.Node], after: Sequence[ir.Node]) -> list[str]:
    """Describes what changed in the ai.onnx.ml nodes of a site, if both sides have the same ops but for Casts."""
    originals, converted = ([node for node in nodes if node.op_type != "Cast"] for nodes in (before, after))
    if [node.op_type for node in originals] != [node.op_type for node in converted]:
        return []
    described = []
    for was, now in zip(originals, converted, strict=True):
        if was.domain != ML:
            continue
        features = was.inputs[0]
        described += classical_changes(was, now, trace[features] if features and features in trace else None)
    return described


def classical_changes(original: ir.Node, converted: ir.Node, features: object = None) -> list[str]:
    """Describes each difference between two nodes of one op. Of trees, it names what these `features` reach."""
    before, after = _attributes(original), _attributes(converted)
    names, of_trees = sorted(before.keys() | after.keys()), []
    with suppress(InvalidInputs):
        if is_tree_op(original):
            of_trees = list(_trees_changed(Forest.of(original), Forest.of(converted), features))
            names = [name for name in names if not name.startswith(_OF_THE_TREES)]
    differences = {name: _difference(before.get(name), after.get(name)) for name in names}
    return [f"{original.op_type}'s {name} {how}" for name, how in differences.items() if how] + of_trees


def _attributes(node: ir.Node) -> dict[str, Array]:
    """Returns a node's attributes as vectors, with their defaults, which no version of these ops has changed."""
    declared = onnx.defs.get_schema(node.op_type, ML).attributes if onnx.defs.has(node.op_type, ML) else {}
    defaults = {
        k: deserialize_attribute(x.default_value) for k, x in declared.items() if x.default_value.type
    }
    return {name: _vector(x) for name, x in (defaults | dict(node.attributes)).items()}


def _vector(attribute: ir.Attr) -> Array:
    if attribute.type == ir.AttributeType.TENSOR:
        return np.ravel(attribute.value.numpy())
    is_float = attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
    return np.array(attribute.value, np.float32 if is_float else object).ravel()


def _difference(was: Array | None, now: Array | None) -> str:
    if was is None or now is None or was.size != now.size:
        return f"is {_shown(now)}, and was {_shown(was)}"
    places = np.flatnonzero(_unequal(was, now))
    if not places.size:
        return ""
    if was.size <= _SHOWN_ELEMENTS:
        return f"is {_shown(now)}, and was {_shown(was)}"
    first = places[0]
    others = f", and {places.size - 1:,} more of {was.size:,} differ" if places.size > 1 else ""
    return f"is {_text(now[first])} at [{first}], and was {_text(was[first])}{others}"


def _shown(values: Array | None) -> str:
    if values is None:
        return "not set"
    if values.size > _SHOWN_ELEMENTS:
        return f"a list of {values.size:,}"
    return _text(values[0]) if values.size == 1 else f"[{', '.join(map(_text, values))}]"


def _text(value: Any) -> str:
    if isinstance(value, str):
        return repr(value[:40])
    is_single = isinstance(value, np.float64) and float(np.float32(value)) == value
    return str(np.float32(value) if is_single else value)


def _unequal(was: Array, now: Array) -> Array:
    return np.asarray((was != now) & ((was == was) | (now == now)))  # NaN stays NaN


def _trees_changed(before: Forest, after: Forest, features: object) -> Iterator[str]:
    rows = np.atleast_2d(features) if isinstance(features, np.ndarray) else None
    if rows is not None and max(before.feature.max(), after.feature.max()) >= rows.shape[1]:
        rows = None
    if before.mode.size != after.mode.size or not np.array_equal(before.roots, after.roots):
        yield f"it has {_size(after)}, and had {_size(before)}{_first_to_differ(before, after, rows)}"
        return
    splits, leaves = _changed_splits(before, after), _changed_leaves(before, after)
    if rows is not None:
        parting = np.intersect1d(splits, _partings(before, after, rows))
        reached = np.intersect1d(leaves, before.leaves(rows))
        splits, leaves = (parting, reached) if parting.size or reached.size else (splits, leaves)
    for nodes, word, describe in ((splits, "splits", _split_changed), (leaves, "leaves", _leaf_changed)):
        if nodes.size:
            others = f" (one of {nodes.size:,} such {word})" if nodes.size > 1 else ""
            yield f"at {before.name_of(nodes[0])}, {describe(before, after, nodes[0])}{others}"


def _split_changed(before: Forest, after: Forest, node: int) -> str:
    was, now = _aspects(before, node), _aspects(after, node)
    aspect = next((name for name in was if was[name] != now[name]), "test")
    return f"the {aspect} is {now[aspect]}, and was {was[aspect]}"


def _aspects(forest: Forest, node: int) -> dict[str, str]:
    mode = Mode(forest.mode[node])
    members = np.sort(forest.members.get(node, ())).tolist()
    operand = str(members)[:60] if mode is Mode.BRANCH_MEMBER else _text(forest.threshold[node])
    return {
        "test": "none" if mode is Mode.LEAF else f"x[{forest.feature[node]}] {_SIGNS[mode]} {operand}",
        "branch for NaN": "the true one" if forest.missing_goes_true[node] else "the false one",
        "true branch": forest.name_of(forest.true_child[node]),
        "false branch": forest.name_of(forest.false_child[node]),
    }


def _leaf_changed(before: Forest, after: Forest, node: int) -> str:
    size = 1 + max(forest.votes.target.max() for forest in (before, after))
    votes = (forest.votes_at(np.array([node])) for forest in (before, after))
    was, now = (np.bincount(each.target.clip(0), each.weight, size) for each in votes)
    target = _unequal(was, now).argmax()
    return f"the weight for column {target} is {_text(now[target])}, and was {_text(was[target])}"


def _size(forest: Forest) -> str:
    return f"{forest.roots.size:,} trees of {forest.mode.size:,} nodes"


def _first_to_differ(before: Forest, after: Forest, rows: Array | None) -> str:
    """Names a tree that gives the rows other weights, in forests whose nodes cannot be paired."""
    if rows is None or before.roots.size != after.roots.size:
        return ""
    was, now = (
        _digests(forest)[forest.leaves(rows)].reshape(-1, forest.roots.size) for forest in (before, after)
    )
    trees = np.flatnonzero((was != now).any(0))
    return (
        f"; the first to give other weights starts at {before.name_of(before.roots[trees[0]])}"
        if trees.size
        else ""
    )


def _changed_splits(before: Forest, after: Forest) -> Array:
    fields = ("mode", "feature", "threshold", "true_child", "false_child", "missing_goes_true")
    changed = np.any([_unequal(getattr(before, x), getattr(after, x)) for x in fields], 0)
    for node in before.members.keys() & after.members.keys():
        changed[node] |= set(before.members[node]) != set(after.members[node])
    return np.flatnonzero(changed & ((before.mode != Mode.LEAF) | (after.mode != Mode.LEAF)))


def _changed_leaves(before: Forest, after: Forest) -> Array:
    return np.flatnonzero(_digests(before) != _digests(after))


def _digests(forest: Forest) -> Array:
    """Returns for each node a number that stands for its weights, in whatever order they are listed."""
    node, target, weight = forest.votes
    votes = zip(target.tolist(), weight.view(np.int64).tolist(), strict=True)
    digests = np.zeros(forest.mode.size, np.int64)
    np.add.at(digests, node, np.array([hash(vote) for vote in votes], np.int64) * (weight != 0))
    return digests


def _partings(before: Forest, after: Forest, rows: Array) -> Array:
    """Returns the nodes of `before` at which `after` sends some row another way."""
    found = [np.zeros(0, np.intp)]
    for walks, nodes in before.descend(rows):
        row = walks // before.roots.size
        found.append(nodes[before.children(nodes, rows, row) != after.children(nodes, rows, row)])
    return np.concatenate(found)
