"""RNN, GRU and LSTM.

Bounds passed from step to step grow exponentially, even where the network itself forgets its errors. So the
recurrence runs as a batch of trials: one exact, the others with every rounding overstated. Their spread
is the bound.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import exact, moved, require, rounded, unspecified
from onnxcheck.oracle.ops.quantization import dequantized
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle, Unspecified, kernel

Activation = Callable[[Array], Array]

_TRIALS = 8
_FIT_UNITS = 4  # the absolute error given to an activation, in roundings of float32
_SPREADS = 6  # the bound, in root mean square deviations of the trials

# Each activation, and the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float | None, ...]]] = {
    "Relu": (lambda x: np.maximum(x, 0), ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "Softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "Softplus": (lambda x: np.logaddexp(x, 0), ()),
    "LeakyRelu": (lambda a, x: np.where(x < 0, a * x, x), (0.01,)),
    "Elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "HardSigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "Affine": (lambda a, b, x: a * x + b, (None, None)),
    "ScaledTanh": (lambda a, b, x: a * np.tanh(b * x), (None, None)),
}


class Trials:
    """Arithmetic on arrays whose first axis counts the trials."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        arithmetic = current()
        arithmetic.multiplied = True
        self.unit = arithmetic.format(dtype, product=True).unit
        self.fine = self.unit if arithmetic.lenient else min(self.unit, 2.0**-24)
        self.fine *= 8 if arithmetic.lenient else 1  # WGSL allows tanh an error of 1e-5
        self.random = np.random.default_rng(0)

    def jittered(self, array: Array, error: Array | float, bias: Array | float = 0.0) -> Array:
        noise = self.random.uniform(-1, 1, (_TRIALS + 1, *array.shape[1:])) + bias
        noise[0] = 0
        return array + error * noise

    def of(self, x: Interval) -> Array:
        if not np.isfinite(x.magnitude).all():
            raise NoOracle("the oracle follows a recurrence only on finite numbers")
        return x.value[None] if x.is_exact else self.jittered(x.value[None], x.radius)

    def linear(self, x: Array, weights: Array, bias: Array) -> Array:
        result = x @ weights.mT + bias
        size = np.abs(x[:1]) @ np.abs(weights[:1].mT) + np.abs(bias[:1])
        return self.jittered(result, 2 * self.fine * size + self.unit * np.abs(result))

    def activation(self, function: Activation, clip: float, width: int) -> Activation:
        bias = self.random.uniform(-1, 1, (_TRIALS + 1, 1, width))  # a fit errs the same way at every step

        def apply(x: Array) -> Array:
            result = function(np.clip(x, -clip, clip))
            return self.jittered(result, _FIT_UNITS * self.fine + self.unit * np.abs(result), bias)

        return apply

    def bounded(self, array: Array, dtype: np.dtype[Any]) -> Interval:
        spread = np.sqrt(np.mean((array[1:] - array[0]) ** 2, 0))
        # A few trials can agree by chance, so no element's spread is taken as far below its neighbours'.
        spread += spread.mean(-1, keepdims=True) / 4
        return rounded(Interval.around(array[0], _SPREADS * spread, dtype), 4)


@dataclass(frozen=True)
class _Cell:
    """One direction's recurrence."""

    trials: Trials
    weights: Array
    bias: Array
    activations: list[Activation]
    clip: float

    def recur(self, h: Array, first: int = 0, last: int = 4) -> Array:
        """The state's share of these gates."""
        rows = slice(first * h.shape[-1], last * h.shape[-1])
        return self.trials.linear(h, self.weights[:, rows], self.bias[..., rows])


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    supplies = iter(alphas), iter(betas)
    for name in names:
        function, defaults = _ACTIVATIONS.get(name, (np.copy, (None,)))
        values = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        if name not in _ACTIVATIONS or None in values:
            raise NoOracle(f"the oracle has no recurrent {name} with these parameters")
        yield partial(function, *values)


def _unrolled(
    step: Callable[..., list[Array]],
    gates: int,
    defaults: list[str],
    states: list[Interval | None],
    x: Interval,
    w: Interval,
    r: Interval,
    b: Interval | None = None,
    lengths: Interval | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = np.inf,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Interval, ...]:
    """The output at every step, and then the last states."""
    trials, backwards = (
        Trials(x.dtype),
        [False, True] if direction == "bidirectional" else [direction == "reverse"],
    )
    ways, width = len(backwards), hidden_size or r.shape[-1]
    require(
        x.ndim == 3 and w.shape == (ways, gates * width, x.shape[2]), "the weights do not match the input"
    )
    require(r.shape == (ways, gates * width, width), "the recurrence weights do not match the state")

    def given(value: Interval) -> Array:
        return trials.of(value).swapaxes(1, 2) if layout else trials.of(value)

    inputs, weights, recurrence = given(x), trials.of(w), trials.of(r)
    _, steps, batch, _ = inputs.shape
    biases = np.zeros((1, ways, 2 * gates * width)) if b is None else trials.of(b)
    ends = np.full((batch, 1), steps) if lengths is None else exact(lengths).reshape(batch, 1)
    require(((ends >= 0) & (ends <= steps)).all(), "a sequence's length is out of range")
    named = _activations(activations or defaults * ways, activation_alpha, activation_beta)
    y, last = (
        np.zeros((_TRIALS + 1, steps, ways, batch, width)),
        np.zeros((len(states), _TRIALS + 1, ways, batch, width)),
    )
    for held, state in zip(last, states, strict=True):
        held[:] = 0 if state is None else given(state)

    for way, backward in enumerate(backwards):
        bias, recurrent_bias = np.split(biases[:, way, None], 2, -1)
        functions = [trials.activation(next(named), clip, width) for _ in defaults]
        cell, now = _Cell(trials, recurrence[:, way], recurrent_bias, functions, clip), last[:, :, way]
        for time in range(steps)[:: -1 if backward else 1]:
            new = step(cell, way, trials.linear(inputs[:, time], weights[:, way], bias), *now)
            now[:] = np.where(
                time < ends, [trials.jittered(each, trials.unit * np.abs(each)) for each in new], now
            )
            y[:, time, way] = np.where(time < ends, now[0], 0)

    case, padding = (
        "a recurrent op's output beyond a sequence's length",
        np.arange(steps)[:, None, None, None] >= ends,
    )
    results = [unspecified(trials.bounded(y, x.dtype), padding, case)]
    results += [unspecified(trials.bounded(each, x.dtype), ends == 0, case) for each in last]
    return tuple(moved(lambda v: np.moveaxis(v, -2, 0), each) if layout else each for each in results)


def _padded(xs: Sequence[Any], count: int) -> list[Any]:
    return [*xs, *[None] * (count - len(xs))]


@kernel("RNN", since=7, like=_unrolled)
def rnn(*xs: Any, **attributes: Any) -> tuple[Interval, ...]:
    def step(cell: _Cell, way: int, x: Array, h: Array) -> list[Array]:
        return [cell.activations[0](x + cell.recur(h))]

    return _unrolled(step, 1, ["Tanh"], _padded(xs[5:], 1), *xs[:5], **attributes)


@kernel("GRU", since=7, like=_unrolled)
def gru(*xs: Any, linear_before_reset: int = 0, **attributes: Any) -> tuple[Interval, ...]:
    def step(cell: _Cell, way: int, x: Array, h: Array) -> list[Array]:
        (f, g), width = cell.activations, 2 * h.shape[-1]
        update, reset = map(f, np.split(x[..., :width] + cell.recur(h, 0, 2), 2, -1))
        carried = reset * cell.recur(h, 2) if linear_before_reset else cell.recur(reset * h, 2)
        return [(1 - update) * g(x[..., width:] + carried) + update * h]

    return _unrolled(step, 3, ["Sigmoid", "Tanh"], _padded(xs[5:], 1), *xs[:5], **attributes)


def _lstm(
    xs: Sequence[Any], read: Callable[[Trials, Array], Array], input_forget: int = 0, **attributes: Any
) -> tuple[Interval, ...]:
    """`read` gives the hidden state as its product gets it."""
    if input_forget:
        raise Unspecified("the spec does not say how the input and forget gates are coupled")
    *states, peepholes = _padded(xs[5:], 3)

    def step(cell: _Cell, way: int, x: Array, h: Array, c: Array) -> list[Array]:
        f, g, squash = cell.activations
        into, out, forget, new = np.split(x + cell.recur(read(cell.trials, h)), 4, -1)
        see = np.split(cell.trials.of(peepholes)[:, way, None], 3, -1) if peepholes else np.zeros(3)
        c = f(forget + see[2] * c) * c + f(into + see[0] * c) * g(new)
        if (np.abs(c[0]) > cell.clip).any():
            raise Unspecified("the spec does not say whether the cell state is clipped")
        return [f(out + see[1] * c) * squash(c), c]

    return _unrolled(step, 4, ["Sigmoid", "Tanh", "Tanh"], states, *xs[:5], **attributes)


@kernel("LSTM", since=7, like=_unrolled, attributes=["input_forget"])
def lstm(*xs: Any, **attributes: Any) -> tuple[Interval, ...]:
    return _lstm(xs, lambda _, h: h, **attributes)


@kernel("DynamicQuantizeLSTM", domain="com.microsoft", like=_unrolled, attributes=["input_forget"])
def dynamic_quantize_lstm(x: Interval, *xs: Any, **attributes: Any) -> tuple[Interval, ...]:
    """The weights are codes, transposed. The input is quantised to 8 bits once, and the state at every step."""

    def weights(codes: Interval, scale: Interval, zero: Interval) -> Interval:
        scale, zero = (reshaped(each, codes.shape[0], 1, -1) for each in (scale, zero))
        return moved(np.matrix_transpose, dequantized(codes, scale, zero))

    def half_step(array: Array) -> float:
        return 0.0 if current().ideal else (array.max(initial=0) - array.min(initial=0)) / 510

    operands = x.widened(half_step(x.value)), weights(xs[0], *xs[7:9]), weights(xs[1], *xs[9:]), *xs[2:7]
    return _lstm(operands, lambda trials, h: trials.jittered(h, half_step(h[0])), **attributes)
