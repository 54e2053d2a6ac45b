"""Small models of ai.onnx.ml, as their exporters write them."""

from helpers import model

ML = '"": 18, "ai.onnx.ml": 3'
# Tree 0 asks x[0] <= 0.5. Tree 1 asks x[1] <= -0.25, and if not, x[0] <= 2.
NODES = """
    nodes_treeids = [0, 0, 0, 1, 1, 1, 1, 1], nodes_nodeids = [0, 1, 2, 0, 1, 2, 3, 4],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_featureids = [0, 0, 0, 1, 0, 0, 0, 0], nodes_values = [0.5, 0.0, 0.0, -0.25, 0.0, 2.0, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0, 1, 0, 3, 0, 0], nodes_falsenodeids = [2, 0, 0, 2, 0, 4, 0, 0]
"""
ROWS = [[0, -1], [1, -1], [0, 1], [3, 1]]  # they reach the leaves (0, 2), (1, 2), (0, 3) and (1, 4)


def votes(prefix, weights, ids=(0, 0, 0, 0, 0)):
    """One weight for each of the five leaves."""
    return (
        f"{prefix}_treeids = [0, 0, 1, 1, 1], {prefix}_nodeids = [1, 2, 1, 3, 4], "
        f"{prefix}_ids = {list(ids)}, {prefix}_weights = {[float(x) for x in weights]}"
    )


def forest(weights=(0.1, 0.45, 0.2, 0.05, 0.5), *, nodes=NODES, keys='"no", "yes"'):
    """A binary random forest with skl2onnx's default ending."""
    return model(
        "(float[N, 2] x) => (seq(map(string, float)) shares, string[N] label)",
        f"""top, scores = ai.onnx.ml.TreeEnsembleClassifier
                <{nodes}, {votes("class", weights)}, classlabels_strings = ["no", "yes"]> (x)
            label = Identity(top)
            shares = ai.onnx.ml.ZipMap <classlabels_strings = [{keys}]> (scores)""",
        opsets=ML,
    )


def on_words(coefficients="1.0, -2.0, 0.5"):
    """A regression on a dict of features."""
    return model(
        "(map(string, float) x) => (float[1, 1] y)",
        f"""row = ai.onnx.ml.DictVectorizer <string_vocabulary = ["b", "a", "c"]> (x)
            y = ai.onnx.ml.LinearRegressor <coefficients = [{coefficients}]> (row)""",
        opsets=ML,
    )
