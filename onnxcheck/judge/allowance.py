"""Estimates from below, and cheaply, how much error the oracle would allow in a region's output.

The oracle carries exact intervals through every op, in float64, and several times over. This follows only the
largest terms, to first order, through the ops that runtimes fuse most. Leaving a term or an op out can only
make the estimate smaller, which sends more results to the oracle and none past it.

A rule may count no more than the part of the oracle's bound that a sound reference does not use up itself: half
of it, or all but one rounding where the op is one of IEEE 754's. tests/judge/test_screen.py holds them to that.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.judge.region_tensors import DEFAULT_EPSILON, PRODUCTS, RegionTensors
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.ops.elementwise import DIVISION_UNITS, ROOT_UNITS
from onnxcheck.oracle.ops.transcendental import ERF_UNITS, FIT_UNITS


class Allowance(NamedTuple):
    """What rounding may do to each element of a tensor. Times the unit of rounding, these are absolute errors."""

    worst: Array  # how far a result may be from a sound reference's
    noise: Array  # the square of the half-width of the oracle's typical rounding

    def scaled(self, gain: Array | float) -> "Allowance":
        """Returns the allowance of the tensor times a factor."""
        return Allowance(self.worst * np.abs(gain), self.noise * np.square(gain))


class Estimator:
    """Works out the allowance of one output of a region, given both sides' results for it."""

    def __init__(self, tensors: RegionTensors, actual: Array) -> None:
        self.tensors, self.actual = tensors, actual
        self._allowances: dict[ir.Value, Allowance | None] = {}

    def allowance(self, value: ir.Value | None) -> Allowance | None:
        """Returns a tensor's allowance, or None if it is exact or no rule covers it.

        Raises `NoOracle` or `InvalidInputs`, since it has the oracle compute the values that it needs.
        """
        node = self.tensors.maker_of(value)
        if value is None or node is None or node.op_type not in _RULES:
            return None
        if value not in self._allowances:
            self._allowances[value] = _RULES[node.op_type](self, node)
        return self._allowances[value]


def _total(*parts: Allowance | None) -> Allowance | None:
    """Adds up errors. Bounds add as they are, and independent noise in squares."""
    total = None
    for part in filter(None, parts):
        total = Allowance(total.worst + part.worst, total.noise + part.noise) if total else part
    return total


def _rounded(inherited: Allowance | None, result: Array | None, units: float) -> Allowance | None:
    """Adds a node's own rounding, of this many units of its result."""
    if result is None:
        return inherited
    worst = np.abs(result)
    worst *= units
    noise = np.square(worst)
    if inherited is None:
        return Allowance(worst, noise)
    return Allowance(_added_to(worst, inherited.worst), _added_to(noise, inherited.noise))


def _added_to(spare: Array, other: Array) -> Array:
    """Returns a sum, in the memory of its first term if it fits. A pass takes half as long without a new array."""
    if spare.shape != np.broadcast_shapes(spare.shape, other.shape):
        return spare + other
    spare += other
    return spare


def _of_sum(terms: int, size: Array, spread: Array) -> Allowance:
    """Returns the bound of `numerics.summation`, for sums whose terms' sizes add up to `size` or more.

    That is half of the oracle's lenient bound.
    """
    likely = thresholds.SUM_BOUND_UNITS * size
    likely = _added_to(likely, thresholds.SUM_BOUND_WIDTHS * spread)
    # Neither the norm of a sum's terms nor its result exceeds their sizes, so a long sum stays under the worst case.
    widest = math.sqrt(terms) * (thresholds.SUM_NOISE_OF_NORM + thresholds.SUM_NOISE_OF_RESULT)
    if thresholds.SUM_BOUND_UNITS + thresholds.SUM_BOUND_WIDTHS * widest > terms + 1:
        likely = np.minimum(likely, (terms + 1) * size)
    return Allowance(likely, np.square(spread))


def _product(estimator: Estimator, node: ir.Node) -> Allowance | None:
    """Gets the norm of each sum's terms from one run of the op on its squared operands."""
    if any(node.attributes.get_float(factor, 1) != 1 for factor in ("alpha", "beta")):
        return None
    first, second = (estimator.tensors.value(value) for value in node.inputs[:2])
    if node.op_type == "Conv":
        terms = math.prod(second.shape[1:])
    else:
        terms = first.shape[0 if node.attributes.get_int("transA") else -1]
    norm = np.sqrt(
        estimator.tensors.applied(node, {x: np.square(estimator.tensors.value(x)) for x in node.inputs if x})
    )
    result = estimator.tensors.size(node)
    spread = thresholds.SUM_NOISE_OF_NORM * math.sqrt(terms) * norm
    if result is not None:
        result *= thresholds.SUM_NOISE_OF_RESULT * math.sqrt(terms)
        spread = _added_to(spread, result)
    return _of_sum(terms, norm, spread)


def _reduction(estimator: Estimator, node: ir.Node) -> Allowance | None:
    data, result = estimator.tensors.value(node.inputs[0]), np.abs(estimator.tensors.value(node.outputs[0]))
    terms = data.size // max(result.size, 1)
    size = estimator.tensors.applied(node, {node.inputs[0]: np.abs(data)})
    return _of_sum(terms, size, math.sqrt(terms) * thresholds.SUM_NOISE_OF_RESULT * result)


def _addition(estimator: Estimator, node: ir.Node) -> Allowance | None:
    inherited = _total(*map(estimator.allowance, node.inputs))
    return inherited and _rounded(inherited, estimator.tensors.known(node), thresholds.SCREEN_ADDITION_UNITS)


def _multiplication(estimator: Estimator, node: ir.Node) -> Allowance | None:
    one, other = node.inputs
    if one is other:  # a square has a bound on one side only
        return None
    of_one, of_other = estimator.allowance(one), estimator.allowance(other)
    inherited = _total(
        of_one and of_one.scaled(estimator.tensors.value(other)),
        of_other and of_other.scaled(estimator.tensors.value(one)),
    )
    return inherited and _rounded(inherited, estimator.tensors.known(node), 1)


def _division(estimator: Estimator, node: ir.Node) -> Allowance | None:
    of_top, of_bottom = map(estimator.allowance, node.inputs)
    inverse, result = 1 / estimator.tensors.value(node.inputs[1]), estimator.tensors.known(node)
    inherited = _total(
        of_top and of_top.scaled(inverse),
        of_bottom.scaled(inverse).scaled(result) if of_bottom and result is not None else None,
    )
    return _rounded(inherited, result, DIVISION_UNITS / 2)


def _root(estimator: Estimator, node: ir.Node) -> Allowance | None:
    root, inherited = estimator.tensors.value(node.outputs[0]), estimator.allowance(node.inputs[0])
    return _rounded(inherited and inherited.scaled(1 / (2 * root)), root, ROOT_UNITS / 2)


def _fitted(estimator: Estimator, node: ir.Node) -> Allowance | None:
    """Covers functions whose error is absolute, as that of a polynomial fit is."""
    if node.op_type == "Gelu":  # half of x, times 1 plus Erf or Tanh
        return _rounded(None, estimator.tensors.value(node.inputs[0]), FIT_UNITS / 4)
    units = ERF_UNITS if node.op_type == "Erf" else FIT_UNITS
    return _rounded(None, np.ones((), estimator.actual.dtype), units / 2)


def _batch_normalization(estimator: Estimator, node: ir.Node) -> Allowance | None:
    inherited = estimator.allowance(node.inputs[0])
    if inherited is None:
        return None
    gain, mean, _ = estimator.tensors.channel_terms(node)
    centred = _rounded(inherited, mean, thresholds.SCREEN_ADDITION_UNITS)
    assert centred
    return _rounded(centred.scaled(gain), estimator.tensors.known(node), thresholds.SCREEN_ADDITION_UNITS)


def _layer_normalization(estimator: Estimator, node: ir.Node) -> Allowance | None:
    data, scale = (estimator.tensors.value(value) for value in node.inputs[:2])
    if data.dtype != np.float32 or node.attributes.get_int("stash_type", 1) != 1:
        return None
    axes = tuple(range(node.attributes.get_int("axis", -1) % data.ndim, data.ndim))
    deviation = data - data.mean(axes, keepdims=True)
    variance = np.square(deviation).mean(axes, keepdims=True)
    of_mean = _of_sum(
        data.size // variance.size, np.abs(data).mean(axes, keepdims=True), np.zeros_like(variance)
    )
    inherited = _total(estimator.allowance(node.inputs[0]), of_mean)
    centred = _rounded(inherited, deviation, (DIVISION_UNITS + ROOT_UNITS) / 2)
    assert centred
    gain = scale / np.sqrt(variance + node.attributes.get_float("epsilon", DEFAULT_EPSILON))
    return _rounded(centred.scaled(gain), estimator.tensors.known(node), thresholds.SCREEN_ADDITION_UNITS)


def _clamp(estimator: Estimator, node: ir.Node) -> Allowance | None:
    """Covers Relu and Clip. No result may cross a limit, and one that lies well beyond it must be that limit."""
    tensors, inherited = estimator.tensors, estimator.allowance(node.inputs[0])
    if inherited is None or node.attributes:
        return None
    result, unit = tensors.value(node.outputs[0]), unit_roundoff(tensors.expected.dtype)
    limits = [0] if node.op_type == "Relu" else [tensors.value(x) for x in node.inputs[1:] if x]
    if node.outputs[0] is not tensors.output:
        is_clear = [np.abs(result - limit) > inherited.worst * unit for limit in limits]
        return inherited.scaled(np.logical_and.reduce(is_clear))
    actual = estimator.actual
    ends = np.array([actual.min(initial=np.inf), actual.max(initial=-np.inf)])
    if not np.array_equal(ends, tensors.applied(node, {node.inputs[0]: ends})):
        return None
    at_limit = reduce(np.logical_or, (result == limit for limit in limits), np.False_)
    if not (at_limit & (actual != result)).any():
        # Those at a limit have no error to allow, and their noise must not count.
        return Allowance(inherited.worst, inherited.noise * ~at_limit)
    # A result has left its limit, which is rare. Only now is it worth computing how far beyond it lay.
    return inherited.scaled(np.abs(tensors.value(node.inputs[0]) - result) <= inherited.worst * unit)


def _leaky_relu(estimator: Estimator, node: ir.Node) -> Allowance | None:
    inherited, slope = estimator.allowance(node.inputs[0]), node.attributes.get_float("alpha", 0.01)
    if inherited is None or not 0 < slope <= 1:
        return None
    result = estimator.tensors.value(node.outputs[0])
    return inherited.scaled(np.where(result > 0, 1, slope).astype(result.dtype))


def _movement(estimator: Estimator, node: ir.Node) -> Allowance | None:
    shape = estimator.tensors.value(node.inputs[0]).shape
    inherited = estimator.allowance(node.inputs[0])
    # An estimate that was worked back through a broadcast can be larger than its tensor.
    if inherited is None or any(np.broadcast_shapes(each.shape, shape) != shape for each in inherited):
        return None
    return Allowance(
        *(estimator.tensors.applied(node, {node.inputs[0]: np.broadcast_to(x, shape)}) for x in inherited)
    )


_RULES: dict[str, Callable[[Estimator, ir.Node], Allowance | None]] = {
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "GlobalAveragePool"), _reduction),
    **dict.fromkeys(("Add", "Sub"), _addition),
    "Mul": _multiplication,
    "Div": _division,
    "Sqrt": _root,
    **dict.fromkeys(("Erf", "Gelu", "Sigmoid", "Tanh"), _fitted),
    "BatchNormalization": _batch_normalization,
    "LayerNormalization": _layer_normalization,
    **dict.fromkeys(("Relu", "Clip"), _clamp),
    "LeakyRelu": _leaky_relu,
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), _movement),
}
