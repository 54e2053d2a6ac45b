"""Linear models and support vector machines. docs/classical.md says how the gaps in their specification are read."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import dot, monotone, moved, require, rounded, stepped, unspecified
from onnxcheck.oracle.forest import ML
from onnxcheck.oracle.ops.elementwise import add, mul, neg, number, power
from onnxcheck.oracle.ops.scores import (
    FLOAT,
    as_rows,
    classified,
    floats,
    in_float,
    label_among,
    listed,
    may_lead,
    opposed,
    side_by_side,
    transformed,
)
from onnxcheck.oracle.ops.transcendental import exp, sigmoid, tanh
from onnxcheck.oracle.registry import Unspecified, kernel

# libsvm's constants: the least probability of a pair, its stopping rule times the classes, and its most steps.
_LEAST_SHARE, _STOP, _MOST_STEPS = 1e-7, 0.005, 100
# The top class has at least half of each of its pairs, so the odds against it move by up to 4 times a pair's share.
_COUPLING_SLOPE = 4


@kernel("LinearRegressor", domain=ML)
def linear_regressor(
    x: Interval,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Interval:
    return transformed(_linear(x, coefficients, intercepts, targets), post_transform)


@kernel("LinearClassifier", domain=ML)
def linear_classifier(
    x: Interval,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,  # says how the model was fitted, and changes nothing
    post_transform: str = "NONE",
) -> tuple[Interval, Interval]:
    labels = listed(classlabels_ints, classlabels_strings)
    if labels.size < 2:
        raise Unspecified("the spec does not say what a classifier with one label gives")
    if labels.size > 2 or len(coefficients) != as_rows(x).shape[1]:
        return classified(labels, _linear(x, coefficients, intercepts, labels.size), post_transform)
    label, scores = classified(
        labels, _opposed(_linear(x, coefficients, intercepts, 1), post_transform), post_transform
    )
    is_open = np.array([post_transform == "NONE", False])  # -s in onnx's reference, and 1 - s in ONNX Runtime
    return label, unspecified(scores, is_open, "the first class's score where two classes share one")


@kernel("SVMRegressor", domain=ML)
def svm_regressor(
    x: Interval,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Interval:
    features = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params) if n_supports else x
    score = _linear(features, coefficients, rho, 1)
    if one_class:
        side = stepped(lambda v: np.where(v > 0, 1.0, -1.0), score)
        score = unspecified(side, np.isnan(score.value), "the side of a score that is NaN")
    return transformed(score, post_transform)


@kernel("SVMClassifier", domain=ML)
def svm_classifier(
    x: Interval,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (0, 0, 0),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Interval, Interval]:
    """As in libsvm: each pair of classes has a margin, which is a vote for the first of them if it is positive."""
    labels, vectors = listed(classlabels_ints, classlabels_strings), sum(vectors_per_class)
    if not vectors or labels.size < 2:
        raise Unspecified(
            "the spec does not describe an SVMClassifier without support vectors or with one label"
        )
    require(len(vectors_per_class) == labels.size, "vectors_per_class needs a number for each label")
    similarities = _similarities(x, support_vectors, vectors, kernel_type, kernel_params)
    margins = _margins(
        similarities, floats(coefficients, labels.size - 1, vectors).value, rho, vectors_per_class
    )
    if prob_a:
        logits = add(mul(margins, floats(prob_a, len(rho))), floats(prob_b, len(rho)))
        scores = _coupled(sigmoid(neg(logits)), labels.size)
    else:
        scores = _opposed(margins, post_transform) if labels.size == 2 else margins
    return _elected(labels, margins), transformed(scores, post_transform)


def _linear(x: Interval, weights: Sequence[float] | Array, biases: Sequence[float], count: int) -> Interval:
    rows = in_float(as_rows(x))
    matrix = moved(np.transpose, floats(weights, count, rows.shape[1]))
    return dot(np.matmul, rows, matrix, rows.shape[1], floats(biases, count) if biases else None)


def _opposed(margin: Interval, transform: str) -> Interval:
    if transform not in ("NONE", "LOGISTIC"):
        raise Unspecified(f"the spec does not say what {transform} makes of one score for two classes")
    return opposed(margin)


def _similarities(
    x: Interval, support_vectors: Sequence[float], count: int, kind: str, parameters: Sequence[float]
) -> Interval:
    """The kernel function of each row and each support vector."""
    require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"{kind} is not a kernel_type")
    rows = in_float(as_rows(x))
    gamma, offset, degree = (number(each, rows) for each in floats(parameters, 3).value)
    current().fused = True
    if kind == "RBF":
        return exp(
            neg(mul(gamma, _squared_distances(rows, floats(support_vectors, count, rows.shape[1]).value)))
        )
    products = _linear(rows, support_vectors, (), count)
    if kind == "LINEAR":
        return products
    line = add(mul(gamma, products), offset)
    return tanh(line) if kind == "SIGMOID" else power(line, degree)


def _squared_distances(rows: Interval, vectors: Array) -> Interval:
    value = np.zeros((rows.shape[0], len(vectors)))
    for feature in range(rows.shape[1]):
        value += np.square(rows.value[:, feature, None] - vectors[:, feature])
    shift = np.sqrt(np.square(rows.radius).sum(1, keepdims=True))  # how far each row may lie from its value
    distances = Interval.around(value, shift * (2 * np.sqrt(value) + shift), FLOAT)
    return rounded(distances, rows.shape[1] + 3)  # a difference, its square, and the sum


def _margins(
    similarities: Interval, coefficients: Array, rho: Sequence[float], vectors_per_class: Sequence[int]
) -> Interval:
    """A column for each pair of classes. libsvm gives a vector one coefficient for each class but its own."""
    pairs = list(combinations(range(len(vectors_per_class)), 2))
    require(len(rho) == len(pairs), "rho needs a number for each pair of classes")
    owner, columns = np.repeat(np.arange(len(vectors_per_class)), vectors_per_class), []
    for (first, second), bias in zip(pairs, rho, strict=True):
        vectors = np.flatnonzero((owner == first) | (owner == second))
        weights = np.where(owner == first, coefficients[second - 1], coefficients[first])[vectors]
        columns.append(
            _linear(moved(partial(np.take, indices=vectors, axis=1), similarities), weights, [bias], 1)
        )
    return side_by_side(*columns)


def _elected(labels: Array, margins: Interval) -> Interval:
    first, second = (np.eye(labels.size)[each] for each in np.triu_indices(labels.size, 1))
    is_nan = np.isnan(margins.value)
    won, sure, possible = margins.value > 0, margins.lo > 0, (margins.hi > 0) | is_nan
    votes = Interval.between(
        won @ first + ~won @ second,
        sure @ first + ~possible @ second,
        possible @ first + ~sure @ second,
        FLOAT,
    )
    return label_among(labels, votes.value.argmax(1), may_lead(votes))


def _coupled(shares: Interval, classes: int) -> Interval:
    """The probabilities of the classes from those of their pairs, by the second method of Wu, Lin and Weng.

    libsvm stops its iteration early, so anything from there to the exact solution is right.
    """
    shares = monotone(lambda v: v.clip(_LEAST_SHARE, 1 - _LEAST_SHARE), shares)
    is_unknown = ~np.isfinite(shares.value + shares.radius).all(1, keepdims=True)
    slack = _COUPLING_SLOPE * np.where(is_unknown, 0, shares.radius).sum(1, keepdims=True)
    slack += 16 * classes * current().format(FLOAT).unit  # each sweep rescales every probability
    wins = np.zeros((shares.shape[0], classes, classes))
    first, second = np.triu_indices(classes, 1)
    wins[:, first, second] = np.where(is_unknown, 0.5, shares.value)
    wins[:, second, first] = 1 - wins[:, first, second]
    form = np.square(wins).sum(1)[:, None] * np.eye(classes) - wins * wins.swapaxes(1, 2)

    guess = np.full((len(wins), classes), 1 / classes)
    value, lo, hi = (np.full(guess.shape, np.nan) for _ in range(3))
    for step in range(_MOST_STEPS + 1):
        slopes = np.einsum("nij,nj->ni", form, guess)
        error = np.abs(slopes - (guess * slopes).sum(1, keepdims=True)).max(1, keepdims=True)
        error = error * (step < _MOST_STEPS)
        value = np.where(np.isnan(value) & (error < _STOP / classes), guess, value)
        may_stop = np.where(error < _STOP / classes + slack, guess, np.nan)
        lo, hi = np.fmin(lo, may_stop), np.fmax(hi, may_stop)
        if (error < current().format(FLOAT).unit / classes).all():
            break
        guess = _swept(form, guess)
    result = rounded(Interval.between(np.where(np.isnan(value), guess, value), lo - slack, hi + slack, FLOAT))
    return unspecified(result, is_unknown, "the probabilities of margins that are NaN")


def _swept(form: Array, guess: Array) -> Array:
    """Lowers guess' * form * guess along each class in turn, and keeps the sum of the guess at 1."""
    guess = guess.copy()
    for index in range(guess.shape[1]):
        slopes = np.einsum("nij,nj->ni", form, guess)
        guess[:, index] += ((guess * slopes).sum(1) - slopes[:, index]) / form[:, index, index]
        guess /= guess.sum(1, keepdims=True)
    return guess
