"""What the classifiers and regressors of ai.onnx.ml share: their features, post-transforms and labels."""

from collections.abc import Sequence

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import freed, monotone, moved, require, rounded, unspecified
from onnxcheck.oracle.ops.activations import softmax
from onnxcheck.oracle.ops.cast import converted
from onnxcheck.oracle.ops.elementwise import neg, retyped
from onnxcheck.oracle.ops.transcendental import sigmoid, special
from onnxcheck.oracle.registry import Unspecified

FLOAT = np.dtype(np.float32)
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of TreeEnsemble's codes
# ONNX Runtime and onnx's reference take the inverse of erf from Winitzki's formula. Its error is up to 2e-3 of
# the result, and in float32 its square root of a difference leaves up to 1e-3 near zero. Both are doubled here.
_PROBIT_RELATIVE, _PROBIT_ABSOLUTE = 4e-3, 2e-3
_NEARLY_ZERO = 1e-7  # both take a score below this for a zero in SOFTMAX_ZERO
_UNDERFLOWS = -80.0  # exp of less is not a normal float32


def as_rows(x: Interval) -> Interval:
    """A matrix with a row for each example. Every runtime takes a vector for one example."""
    if x.ndim not in (1, 2):
        raise Unspecified("the spec has features only as a vector or a matrix")
    return moved(np.atleast_2d, x)


def in_float(x: Interval) -> Interval:
    """Features of any type, for an op whose parameters and results are float32."""
    return retyped(converted(x, FLOAT), FLOAT)


def floats(values: Sequence[float] | Array, *shape: int) -> Interval:
    """An attribute as a tensor of this shape."""
    require(len(values) == np.prod(shape), f"an attribute has {len(values)} numbers, and needs {list(shape)}")
    return Interval.of(np.reshape(values, shape), FLOAT)


def listed(integers: Sequence[int], strings: Sequence[str]) -> Array:
    """The labels or categories of an op that takes them as integers or as strings."""
    require(bool(integers) != bool(strings), "labels must be given either as integers or as strings")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def side_by_side(*columns: Interval) -> Interval:
    return moved(lambda *parts: np.concatenate(parts, 1), *columns)


def opposed(margin: Interval) -> Interval:
    """The scores of two classes, from the one by which the second leads."""
    return side_by_side(neg(margin), margin)


def transformed(scores: Interval, transform: str) -> Interval:
    require(transform in TRANSFORMS, f"{transform} is not a post_transform")
    if transform == "NONE":
        return scores
    if transform == "LOGISTIC":
        return sigmoid(scores)
    if transform == "PROBIT":
        return _probit(scores)
    if scores.shape[1] == 1:
        raise Unspecified(f"the spec does not say what {transform} makes of a single score")
    return softmax(scores) if transform == "SOFTMAX" else _softmax_zero(scores)


def classified(
    labels: Array, scores: Interval, transform: str, absent: Array | bool = False
) -> tuple[Interval, Interval]:
    """A classifier's labels and scores. The spec does not say whether the top class is taken before the
    transform or after, nor whether a class that is `absent` from the votes competes, so each way is right."""
    result = transformed(scores, transform)
    possible = may_lead(scores) | may_lead(scores, absent)
    if transform != "NONE":
        possible |= may_lead(result, result.free)
    return label_among(labels, scores.value.argmax(1), possible), result


def may_lead(scores: Interval, left_out: Array | bool = False) -> Array:
    """Which classes can have the top score of their row. No rule breaks a tie, and none ranks NaN."""
    has_nan = np.isnan(scores.value).any(1, keepdims=True)
    if has_nan.any():
        current().open_cases.add("the top class of scores that include NaN")
    best = np.where(left_out, -np.inf, scores.lo).max(1, keepdims=True)
    return np.asarray(((scores.hi >= best) & ~np.asarray(left_out)) | has_nan)


def label_among(labels: Array, chosen: Array, possible: Array) -> Interval:
    """The `chosen` labels, with bounds that admit the `possible` ones. Strings are bounded in their sort order."""
    order = np.argsort(labels, kind="stable")
    ranked, possible = labels[order], possible[:, order]
    lowest, highest = possible.argmax(1), labels.size - 1 - possible[:, ::-1].argmax(1)
    return Interval(labels[chosen], ranked[lowest], ranked[highest], labels.dtype)


def _probit(scores: Interval) -> Interval:
    shares = rounded(scores, 1, scale=1)  # runtimes go through 2p - 1
    result = monotone(special("ndtri"), shares)
    result = rounded(result.widened(_PROBIT_RELATIVE * result.magnitude + _PROBIT_ABSOLUTE))
    inside = (shares.lo > 0) & (shares.hi < 1)
    return unspecified(result, ~inside, "PROBIT of a score that is not between 0 and 1")


def _softmax_zero(scores: Interval) -> Interval:
    """A Softmax that leaves zeros out, and as they are."""
    is_zero = (scores.lo == 0) & (scores.hi == 0)
    others = moved(lambda v: np.where(is_zero, -np.inf, v), scores)
    in_doubt = (scores.lo <= _NEARLY_ZERO) & (scores.hi >= -_NEARLY_ZERO) & ~is_zero
    result = freed(softmax(others), in_doubt.any(1, keepdims=True))
    vanishes = is_zero.any(1, keepdims=True) & (others.lo.max(1, keepdims=True) < _UNDERFLOWS)
    return unspecified(result, vanishes, "SOFTMAX_ZERO of a row with zeros and no larger power")
