"""Changes one thing in the module's ops of a wrong site, to see whether they then give what the file gave."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.export.likeness import gap, pair_gap
from onnxcheck.align.export.weights import weights_of
from onnxcheck.align.flat_graph import results
from onnxcheck.align.views import can_hold
from onnxcheck.backends.base import Value
from onnxcheck.graph.traced import ReplayError, replay, traced_call
from onnxcheck.numerics.distance import inner, l2
from onnxcheck.numerics.dtypes import Array, is_float_tensor

_MOST_TRIALS = 64  # of each kind
_FITTING_STEPS = 4
_FIRST_STEP = 2.0**-10  # of a factor


class Swap(NamedTuple):
    """The module's ops agree with the file from `value` on, if it holds what the file's `held` does."""

    value: ir.Value
    held: ir.Value


class Factor(NamedTuple):
    """A weight, or an op's result, that explains the file's result when it is scaled."""

    remainder: float  # the share of the difference that is left
    value: ir.Value
    factor: float


class Trials:
    """The trials on one site, whose sides gave tensors of one shape."""

    def __init__(self, alignment: Alignment, site: Site) -> None:
        self._alignment, self._site, self._trace = alignment, site, alignment.original
        self._inputs = alignment.inputs(site)
        self._expected, self._actual = alignment.results(site)
        self._ops = [node for node in site.original.nodes if node not in self._trace.graph.folded]

    def dropped_op(self) -> ir.Node | None:
        """Returns an op that the file acts as if it only handed one of its inputs on."""
        options = ((node, x) for node in self._ops for x in self._trace.graph.variables(node))
        alike = ((node, x) for node, x in options if _is_alike(self._trace[x], self._trace[node.outputs[0]]))
        trials = islice(alike, _MOST_TRIALS)
        return next((node for node, x in trials if self._agrees({node.outputs[0]: self._trace[x]})), None)

    def transposed_weight(self) -> ir.Value | None:
        """Returns a square matrix that the file acts as if it were transposed."""
        square = {
            x: data for x, data in weights_of(self._site.original).items() if data.shape == data.shape[:1] * 2
        }
        return next(
            (x for x, data in islice(square.items(), _MOST_TRIALS) if self._agrees({x: data.T})), None
        )

    def before_activation(self) -> ir.Value | None:
        """Returns the first result of which the file's error is an elementwise function, as of a fused activation.

        Sorted by that result, the errors then lie on a curve that rises and falls only a few times.
        """
        if not is_float_tensor(self._expected) or self._expected.size < thresholds.PATTERN_MIN_ELEMENTS:
            return None
        errors = (self._actual.astype(np.float64) - self._expected).ravel()
        for value in (
            x for node in self._ops for x in node.outputs if _is_alike(self._trace[x], self._expected)
        ):
            travel = np.abs(np.diff(errors[np.argsort(self._trace[value], None)])).sum()
            if travel <= thresholds.STANDS_OUT_FACTOR * np.ptp(errors):
                return value
        return None

    def swap(self) -> Swap | None:
        """Returns the earliest tensor after which the sides agree. The fault lies before it."""
        values = [*self._site.original.inputs, *(x for node in self._ops[:-1] for x in node.outputs)]
        options = ((value, *held) for value in values for held in self._held_like(value))
        return next(
            (Swap(x, held) for x, held, data in islice(options, _MOST_TRIALS) if self._agrees({x: data})),
            None,
        )

    def right_inside(self) -> ir.Value | None:
        """Returns the last tensor inside the file's nodes that already is the right result."""
        inside = reversed(list(self._held_like(self._site.original.outputs[0])))
        return next((held for held, data in inside if self._is_close(self._expected, data)), None)

    @np.errstate(all="ignore")
    def factor(self, target: Array) -> Factor | None:
        """Returns the one factor that comes closest to making `target` of the result. Weights win a tie."""
        computing = (node.outputs[0] for node in self._ops if not traced_call(node).moves)
        values = [*weights_of(self._site.original), *computing][:_MOST_TRIALS]
        fits = []
        for value in filter(lambda x: is_float_tensor(self._trace[x]), values):
            with suppress(ReplayError):
                fits.append(self._fitted(value, target))
        fits = [fit for fit in fits if fit.remainder < thresholds.FACTOR_MAX_REMAINDER]
        least = min((fit.remainder for fit in fits), default=0)
        noise = thresholds.TWIN_TIE_GAP * l2(target) / l2(target - self._right) if fits else 0
        return next((x for x in fits if x.remainder <= max(thresholds.TWIN_TIE_FACTOR * least, noise)), None)

    @cached_property
    def _right(self) -> Array:
        return replay(self._site.original, self._inputs, wide=True)[0]

    def _fitted(self, value: ir.Value, target: Array) -> Factor:
        """Finds the best factor by secant steps, of which one is enough for ops that are linear in the tensor."""
        region, made = self._site.original, self._trace.graph.behind(value, self._inputs)
        data = (
            replay(made, self._inputs, wide=True)[0] if made.nodes else self._trace[value].astype(np.float64)
        )
        last, result, factor = 1.0, self._right, 1 + _FIRST_STEP
        for _ in range(_FITTING_STEPS):
            before, [result] = (
                result,
                replay(region, self._inputs | {value: np.asarray(data * factor)}, wide=True),
            )
            slope, left = (result - before) / (factor - last), target - result
            step = inner(slope, left) / (inner(slope, slope) or np.inf)
            remainder = l2(left - step * slope) / l2(target - self._right)
            last, factor = factor, factor + step
            if not (abs(step) > _FIRST_STEP * thresholds.TWIN_TIE_FACTOR and np.isfinite(factor)):
                break
        return Factor(remainder, value, factor)

    def _held_like(self, value: ir.Value) -> Iterator[tuple[ir.Value, Array]]:
        """Yields the tensors inside the file's nodes that could hold one of the module's, in its type and shape."""
        right = self._trace[value]
        for held in (x for node in self._site.converted.nodes[:-1] for x in results(node)):
            data: Value = self._alignment.computed(held) if held in self._alignment.keys else None
            are_arrays = isinstance(data, np.ndarray) and isinstance(right, np.ndarray)
            if are_arrays and data.size == right.size and can_hold(data.dtype, right.dtype):
                yield held, data.reshape(right.shape).astype(right.dtype)

    def _agrees(self, changed: Mapping[ir.Value, Value]) -> bool:
        try:
            [result] = replay(self._site.original, self._inputs | dict(changed))
        except ReplayError:
            return False
        return self._is_close(result, self._actual)

    def _is_close(self, one: Value, other: Value) -> bool:
        found = gap(one, other)
        is_within = found <= thresholds.TWIN_TIE_FACTOR * pair_gap(self._site.unit)
        is_blurred = self._site.unit and self._gap <= pair_gap(self._site.unit)  # then anything near would do
        return is_within and not is_blurred and found * thresholds.STANDS_OUT_FACTOR < self._gap

    @cached_property
    def _gap(self) -> float:
        return gap(self._expected, self._actual)


def _is_alike(one: Value, other: Value) -> bool:
    are_arrays = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return are_arrays and (one.shape, one.dtype) == (other.shape, other.dtype)
