"""The oracle's ai.onnx.ml: right values from the specification, and bounds that admit no more than they must."""

import math

import numpy as np
import onnx_ir as ir
import pytest
from classical import ML, NODES, ROWS, votes
from helpers import model, run_plain

from onnxcheck.graph.load import load
from onnxcheck.graph.region import Region
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import InvalidInputs, evaluate, right_values
from onnxcheck.oracle.forest import Forest, Mode
from onnxcheck.oracle.registry import Unspecified

NAN = math.nan


def lone(op, attributes, *, kind="float[]", before="", opsets=ML):
    """One op, with results of undeclared types. `before` is an expression of x that gives its input."""
    outputs = "y, z" if op.endswith("Classifier") else "y"
    source = f"t = {before} " if before else ""
    call = f"ai.onnx.ml.{op} <{attributes}> ({'t' if before else 'x'})"
    return model(f"({kind} x) => ({outputs})", f"{source}{outputs} = {call}", opsets=opsets)


def bounds(proto, x):
    return evaluate(Region.whole(load(proto).model), {"x": x}, Arithmetic())


def values(op, attributes, x, **settings):
    x = np.float32(x) if isinstance(x, list) else x
    return right_values(Region.whole(load(lone(op, attributes, **settings)).model), {"x": x})


def sigmoid(x):
    return 1 / (1 + np.exp(-np.array(x)))


def stump(mode, missing=0):
    return f"""n_targets = 1, nodes_treeids = [4, 4, 4], nodes_nodeids = [7, 0, 1], nodes_featureids = [0, 0, 0],
        nodes_modes = ["{mode}", "LEAF", "LEAF"], nodes_values = [1.0, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
        nodes_falsenodeids = [0, 0, 0], nodes_missing_value_tracks_true = [{missing}, 0, 0],
        target_treeids = [4], target_nodeids = [1], target_ids = [0], target_weights = [1.0]"""


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize(
    ("mode", "taken"),
    {
        "LEQ": [1, 1, 0],
        "LT": [1, 0, 0],
        "GTE": [0, 1, 1],
        "GT": [0, 0, 1],
        "EQ": [0, 1, 0],
        "NEQ": [1, 0, 1],
    }.items(),
)
def test_a_split_below_at_and_above_its_threshold_and_on_nan(mode, taken, missing):
    [y] = values("TreeEnsembleRegressor", stump(f"BRANCH_{mode}", missing), [[0], [1], [2], [NAN]])
    assert y.ravel().tolist() == [*taken, missing]


@pytest.mark.parametrize(
    ("aggregate", "right"),
    {
        "SUM": [15, 16, 19, 28],
        "AVERAGE": [12.5, 13, 14.5, 19],
        "MIN": [11, 12, 11, 12],
        "MAX": [14, 14, 18, 26],
    }.items(),
)
def test_aggregates_come_before_the_base_value(aggregate, right):
    settings = f'n_targets = 1, base_values = [10.0], aggregate_function = "{aggregate}"'
    [y] = values("TreeEnsembleRegressor", f"{NODES}, {votes('target', [1, 2, 4, 8, 16])}, {settings}", ROWS)
    assert y.ravel().tolist() == right


MEMBERS = """n_targets = 2, tree_roots = [0], nodes_modes = uint8[2] {6, 6}, nodes_featureids = [0, 0],
    nodes_splits = float[2] {0, 0}, membership_values = float[5] {0, 40, nan, 2, nan}, nodes_truenodeids = [0, 1],
    nodes_trueleafs = [1, 1], nodes_falsenodeids = [1, 2], nodes_falseleafs = [0, 1],
    leaf_targetids = [0, 1, 0], leaf_weights = float[3] {1, 2, 3}"""
OPSET_5 = '"": 21, "ai.onnx.ml": 5'


def test_tree_ensemble_asks_for_members_exactly():
    [y] = values("TreeEnsemble", MEMBERS, [[0], [40], [2], [2.5], [NAN]], opsets=OPSET_5)
    assert y.tolist() == [[1, 0], [1, 0], [0, 2], [3, 0], [3, 0]]


@pytest.mark.parametrize(("code", "right"), {1: sigmoid([1, -1]), 2: sigmoid([1, 0]), 3: [1, 0]}.items())
def test_tree_ensemble_numbers_its_transforms_as_the_spec_does(code, right):
    [y] = values("TreeEnsemble", f"{MEMBERS}, post_transform = {code}", [[0]], opsets=OPSET_5)
    np.testing.assert_allclose(y, [right], 1e-6)


def test_both_forms_of_trees_are_read_alike():
    old = Forest.of(ir.from_proto(lone("TreeEnsembleRegressor", stump("BRANCH_GT", 1))).graph[0])
    new = Forest.of(ir.from_proto(lone("TreeEnsemble", MEMBERS)).graph[0])
    assert (old.roots.tolist(), old.mode[0], old.threshold[0]) == ([0], Mode.BRANCH_GT, 1)
    assert (old.true_child.tolist(), old.false_child.tolist()) == ([2, 1, 2], [1, 1, 2])
    assert (new.true_child.tolist(), new.false_child.tolist()) == ([2, 3, 2, 3, 4], [1, 4, 2, 3, 4])
    assert {node: list(members) for node, members in new.members.items()} == {0: [0, 40], 1: [2]}
    assert [old.name_of(0), new.name_of(1), new.name_of(3)] == ["node 7 of tree 4", "node 1", "leaf 1"]


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        ("nodes_truenodeids = [1, 0, 0, 1, 0, 3", "nodes_truenodeids = [9, 0, 0, 1, 0, 3"),
        ("nodes_truenodeids = [1, 0, 0, 1, 0, 3", "nodes_truenodeids = [1, 0, 0, 1, 0, 2"),
        ("nodes_featureids = [0,", "nodes_featureids = [2,"),
        ("nodes_values = [0.5,", "nodes_values = ["),
        ('["BRANCH_LEQ"', '["BRANCH"'),
    ],
)
def test_malformed_trees_have_no_right_result(sound, damaged):
    attributes = f"{NODES.replace(sound, damaged)}, {votes('target', [1] * 5)}, n_targets = 1"
    with pytest.raises(InvalidInputs):
        values("TreeEnsembleRegressor", attributes, ROWS)


def test_a_feature_within_rounding_of_a_split_may_go_either_way():
    attributes = f"{NODES}, {votes('target', [1, 2, 4, 8, 16])}, n_targets = 1"
    proto = lone("TreeEnsembleRegressor", attributes, before="Sigmoid(x)")
    [y] = bounds(proto, np.float32([[0, 0], [0.01, 0]]))  # only the first is near 0.5
    np.testing.assert_allclose([y.lo.ravel(), y.hi.ravel()], [[9, 10], [10, 10]], 1e-6)


def classifier(weights, settings="", ids=(0,) * 5, labels="classlabels_int64s = [7, 3]"):
    return f"{NODES}, {votes('class', weights, ids)}, {labels}{settings and ', '}{settings}"


def test_one_score_of_a_forest_is_the_probability_of_the_second_class():
    label, scores = values("TreeEnsembleClassifier", classifier([0.125, 0.5, 0.25, 0, 0.5]), ROWS)
    assert label.tolist() == [7, 3, 7, 3]
    assert scores.tolist() == [[0.625, 0.375], [0.25, 0.75], [0.875, 0.125], [0, 1]]


@pytest.mark.parametrize(("transform", "function"), {"NONE": np.array, "LOGISTIC": sigmoid}.items())
def test_one_score_of_boosted_trees_is_the_margin_of_the_second_class(transform, function):
    settings = f'base_values = [0.25], post_transform = "{transform}"'
    label, scores = values("TreeEnsembleClassifier", classifier([-1, 0.125, 0, 1, -2], settings), ROWS)
    margins = np.array([-0.75, 0.375, 0.25, -1.625])
    assert label.tolist() == [7, 3, 3, 7]
    np.testing.assert_allclose(scores, function(np.c_[-margins, margins]), 1e-6)


def test_a_form_that_no_exporter_writes_is_left_open():
    with pytest.raises(Unspecified):
        values("TreeEnsembleClassifier", classifier([1] * 5, 'post_transform = "SOFTMAX"'), ROWS)


@pytest.mark.parametrize(
    "labels", ["classlabels_int64s = [1, 2, 3]", 'classlabels_strings = ["a", "b", "c"]']
)
def test_either_of_two_tied_labels_is_right_and_no_other(labels):
    proto = lone("TreeEnsembleClassifier", classifier([1, 1, 1, 2, 2], ids=[0, 0, 1, 1, 1], labels=labels))
    label, _ = bounds(proto, np.float32([[0, -1], [0, 1]]))
    options = np.array([1, 2, 3] if "int" in labels else list("abc"), label.dtype)
    admitted = [label.contains(np.repeat(each, 2)).tolist() for each in options]
    assert admitted == [[True, False], [True, True], [False, False]]


def test_the_bound_of_a_large_forest_holds_its_equal_weights_and_no_lost_tree():
    trees = 700
    ids, zeros, leaves = list(range(trees)), [0] * trees, ", ".join(['"LEAF"'] * trees)
    lists = {
        "treeids": ids,
        "nodeids": zeros,
        "featureids": zeros,
        "truenodeids": zeros,
        "falsenodeids": zeros,
    }
    attributes = ", ".join(f"nodes_{name} = {each}" for name, each in lists.items()) + (
        f", nodes_modes = [{leaves}], nodes_values = {[0.0] * trees}, n_targets = 1"
        f", target_treeids = {ids}, target_nodeids = {zeros}, target_ids = {zeros}"
        f", target_weights = {[1 / trees] * trees}"
    )
    [y] = bounds(lone("TreeEnsembleRegressor", attributes), np.float32([[0]]))
    one_by_one = np.cumsum(np.full(trees, 1 / trees, np.float32))
    assert y.contains(one_by_one[-1:]).all()
    assert not y.contains(one_by_one[-2:-1]).any()


@pytest.mark.parametrize(
    ("transform", "right"),
    {
        "NONE": [0.5, 0, 0.975],
        "LOGISTIC": sigmoid([0.5, 0, 0.975]),
        "SOFTMAX": np.exp([0.5, 0, 0.975]) / np.exp([0.5, 0, 0.975]).sum(),
        "SOFTMAX_ZERO": [sigmoid(-0.475), 0, sigmoid(0.475)],
        "PROBIT": [0, -np.inf, 1.959964],
    }.items(),
)
def test_post_transforms(transform, right):
    attributes = (
        f'coefficients = [0.5, 0.0, 0.975], classlabels_ints = [4, 5, 6], post_transform = "{transform}"'
    )
    label, scores = values("LinearClassifier", attributes, [[1]])
    assert label.tolist() == [6]
    np.testing.assert_allclose(scores, [right], 1e-6)


@pytest.mark.parametrize(
    ("kernel", "function"),
    {
        "LINEAR": lambda product, distance: product,
        "POLY": lambda product, distance: (0.5 * product + 1) ** 3,
        "RBF": lambda product, distance: math.exp(-0.5 * distance),
        "SIGMOID": lambda product, distance: math.tanh(0.5 * product + 1),
    }.items(),
)
def test_the_kernels_of_an_svm(kernel, function):
    attributes = f"""n_supports = 2, support_vectors = [1.0, 0.0, -1.0, 1.0], coefficients = [2.0, -1.0],
        rho = [0.25], kernel_type = "{kernel}", kernel_params = [0.5, 1.0, 3.0]"""
    [y] = values("SVMRegressor", attributes, [[1, 2]])
    assert y.item() == pytest.approx(2 * function(1, 4) - function(1, 5) + 0.25)


SVC = """vectors_per_class = [1, 1, 1], support_vectors = [1.0, 2.0, 4.0], kernel_params = [0.0, 0.0, 0.0],
    coefficients = [1.0, -1.0, -1.0, 3.0, 3.0, -0.25], rho = [0.0, 0.5, 0.0], classlabels_ints = [4, 5, 6]"""


def test_an_svm_has_a_margin_for_each_pair_and_the_class_with_most_votes():
    label, scores = values("SVMClassifier", SVC, [[1]])
    assert (label.tolist(), scores.tolist()) == ([5], [[-1, -0.5, 5]])


def test_an_svm_couples_consistent_pairs_into_their_probabilities():
    right = np.array([0.2, 0.7, 0.1])
    odds = np.log([right[1] / right[0], right[2] / right[0], right[2] / right[1]])
    proto = lone("SVMClassifier", f"{SVC}, prob_a = [0.0, 0.0, 0.0], prob_b = {odds.tolist()}")
    x = np.float32([[1]])
    _, scores = bounds(proto, x)
    assert scores.contains(right).all()
    assert scores.contains(run_plain(proto, {"x": x})[1]).all()
    assert not scores.contains(right + 0.005).any()


WORDS = np.array([["b", "?"]], object)
STRINGS = {"kind": "string[]"}
OPSET_4 = {"opsets": '"": 20, "ai.onnx.ml": 4'}


@pytest.mark.parametrize(
    ("op", "attributes", "x", "right", "settings"),
    [
        ("Scaler", "offset = [1.0, 2.0], scale = [2.0, -1.0]", [[3, 3]], [[4, -1]], {}),
        ("Normalizer", 'norm = "MAX"', [[-4, 2], [0, 0], [-1, 0]], [[-2, 1], [0, 0], [-1, 0]], {}),
        ("Normalizer", 'norm = "L1"', [[-3, 1]], [[-0.75, 0.25]], {}),
        ("Normalizer", 'norm = "L2"', [2, -2, 2, 2], [0.5, -0.5, 0.5, 0.5], {}),
        ("Binarizer", "threshold = 1.0", [0, 1, 2], [0, 0, 1], {}),
        (
            "Imputer",
            "imputed_value_floats = [5.0, 6.0], replaced_value_float = nan",
            [[0, NAN]],
            [[0, 6]],
            {},
        ),
        ("Imputer", "imputed_value_floats = [5.0]", [[0, 1]], [[5, 1]], {}),
        ("OneHotEncoder", "cats_int64s = [2, -1]", [2.9, -1.5, 0], [[1, 0], [0, 1], [0, 0]], {}),
        ("OneHotEncoder", 'cats_strings = ["a", "b"]', WORDS, [[[0, 1], [0, 0]]], STRINGS),
        ("CategoryMapper", 'cats_strings = ["b"], cats_int64s = [8]', WORDS, [[8, -1]], STRINGS),
        (
            "LabelEncoder",
            'keys_floats = [1.0, nan], values_strings = ["a", "b"]',
            [NAN, 2],
            ["b", "_Unused"],
            {},
        ),
        ("LabelEncoder", "keys_floats = [1.0, 1.0], values_int64s = [5, 6]", [1], [6], OPSET_4),
        ("FeatureVectorizer", "inputdimensions = [2]", [1, 2], [[1, 2]], {}),
        ("LinearRegressor", "coefficients = [1.0, 2.0, 3.0, 4.0], targets = 2", [1, -2], [[-3, -5]], {}),
        ("ZipMap", "classlabels_int64s = [9, 2]", [[1, 2], [3, 4]], [{9: 1, 2: 2}, {9: 3, 2: 4}], {}),
        ("DictVectorizer", "int64_vocabulary = [4, 1, 2]", {1: 0.5, 4: 2.0, 9: 3.0}, [[2, 0.5, 0]], "map"),
        ("CastMap", 'cast_to = "TO_INT64"', {3: -1.5, 1: 2.0}, [[2, -1]], "map"),
        ("CastMap", 'map_form = "SPARSE", max_map = 4', {3: -1.5, 1: 2.0}, [[0, 2, 0, -1.5]], "map"),
    ],
)
def test_features(op, attributes, x, right, settings):
    [y] = values(op, attributes, x, **{"kind": "map(int64, float)"} if settings == "map" else settings)
    assert (y if isinstance(y, list) else y.tolist()) == right


def test_a_label_picked_by_scores_that_nearly_tie_may_be_either():
    proto = model(
        "(float[N, 3] x) => (y)",
        "e = Exp(x) top = ArgMax <axis = 1> (e) y = ai.onnx.ml.ArrayFeatureExtractor(names, top)",
        constants='string[3] names = {"a", "b", "c"}',
        opsets=ML,
    )
    [y] = bounds(proto, np.float32([[1, 1.0000001, 0], [0, 0, 1]]))
    assert (y.lo.tolist(), y.hi.tolist()) == ([["a", "c"]], [["b", "c"]])
