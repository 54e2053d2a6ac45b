"""Ops that reduce, rank or normalise along axes."""

import numpy as np

from onnxcheck.cases.generators import generates
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import Array

_DOMAINS = {"ReduceLogSum": (0.1, 9), "ReduceProd": (-2, 2), "CumProd": (-2, 2)}
_EPSILONS = (1e-12, 1e-3, 0.1)


def _activations(d: Sketch, shape: list[int]) -> Array:
    """At times so small that epsilon matters."""
    return d.values(shape, within=(-0.01, 0.01) if d.chance(0.25) else None)


@generates(
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"),
    *("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"),
    rounds=2,
)
def reduce(d: Sketch) -> None:
    x = d.values(d.shape(), within=_DOMAINS.get(d.op_type))
    noop = d.flag() if d.has("noop_with_empty_axes") else None
    axes = d.maybe(d.axes(x.ndim, min(x.ndim, 1)))
    if noop is not None and d.chance(0.2):
        axes = []
    d.node(
        x,
        axes=axes if noop is not None else axes or None,
        keepdims=d.maybe(0, 0, 1),
        noop_with_empty_axes=noop,
    )


@generates("ArgMax", "ArgMin", rounds=2)
def arg_extreme(d: Sketch) -> None:
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    shape[axis or 0] = shape[axis or 0] or 2
    d.node(d.values(shape), axis=axis, keepdims=d.maybe(0, 0, 1), select_last_index=d.flag())


@generates("TopK", rounds=2)
def top_k(d: Sketch) -> None:
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    size = shape[-1 if axis is None else axis] = shape[-1 if axis is None else axis] or 2
    k = d.between(1, size)
    order = d.maybe(1, 0 if k == 1 else 1)
    d.node(d.values(shape), k=k, K=[k], axis=axis, largest=d.maybe(0, 0, 1), sorted=order, outputs=2)


@generates("CumSum", "CumProd", rounds=2)
def cumulative(d: Sketch) -> None:
    x = d.values(d.shape(1), within=_DOMAINS.get(d.op_type))
    d.node(x, np.array(d.axis(x.ndim), d.type_for("T2")), exclusive=d.flag(), reverse=d.flag())


@generates("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LogCumSumExp", rounds=2)
def along_axis(d: Sketch) -> None:
    x = d.values(d.shape(1))
    d.node(x, axis=d.maybe(d.axis(x.ndim)) if x.ndim > 1 else 0, p=d.maybe(1, 2))


@generates("LayerNormalization", "RMSNormalization", rounds=4)
def layer_normalization(d: Sketch) -> None:
    shape = d.sizes(d.between(2, 4), may_be_empty=1)
    axis = d.maybe(d.signed(d.between(shape[0] == 0, len(shape) - 1), len(shape)))
    inner = shape[-1 if axis is None else axis :]
    scale, bias = (d.uniform(d.pick(inner, inner, d.broadcastable(inner)), 0.5, 2) for _ in range(2))
    outputs = d.pick(1, 1, 3) if d.has("B") else 1
    epsilon = d.maybe(*_EPSILONS)
    d.node(_activations(d, shape), scale, B=d.maybe(bias), axis=axis, epsilon=epsilon, outputs=outputs)


@generates("InstanceNormalization", "GroupNormalization", rounds=2)
def group_normalization(d: Sketch) -> None:
    shape, groups = d.sizes(d.between(3, 5), may_be_empty=1), d.between(1, 3)
    shape[1] *= groups
    scale, bias = d.uniform([2, shape[1]], -2, 2)
    d.node(_activations(d, shape), scale, bias, epsilon=d.maybe(*_EPSILONS), num_groups=groups)


@generates("BatchNormalization", rounds=2)
def batch_normalization(d: Sketch) -> None:
    shape = d.sizes(d.between(2, 5), may_be_empty=1)
    given = [*d.uniform([3, shape[1]]), d.uniform([shape[1]], 0.001, d.pick(0.01, 2))]
    training = {"training_mode": 1, "momentum": d.maybe(0.5), "outputs": 3}
    trains = d.has("training_mode") and all(shape) and d.chance(0.3)
    d.node(d.values(shape), *given, epsilon=d.maybe(*_EPSILONS), **(training if trains else {}))


@generates("MeanVarianceNormalization", without=["scalar", "empty"], rounds=2, types=["float32"])
def mean_variance_normalization(d: Sketch) -> None:
    d.node(d.values([size + 1 for size in d.sizes(4)]), axes=sorted(d.shuffled(4)[: d.between(1, 3)]))


@generates("LRN", rounds=3)
def lrn(d: Sketch) -> None:
    x = d.values(d.sizes(d.pick(4, 4, 4, 3, 5), may_be_empty=1))
    d.node(x, size=d.between(1, 5), alpha=d.maybe(0.01, 0.5), beta=d.maybe(0.5, 1.0), bias=d.maybe(0.5, 2.0))


@generates("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", rounds=2, without=["empty", "special"])
def loss(d: Sketch) -> None:
    batch, classes, *rest = d.shape(2)
    d.node(
        d.values([batch, classes + 1, *rest]),
        d.uniform([batch, *rest], 0, classes, d.type_for("Tind")),
        d.maybe(d.uniform([classes + 1], 0.5, 2)),
        reduction=d.maybe("none", "sum", "mean"),
        ignore_index=d.maybe(0, 1, -100) if batch > 2 else None,
        outputs=d.between(1, 2) if d.has("scores") else 1,
    )
