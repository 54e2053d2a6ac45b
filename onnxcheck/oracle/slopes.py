"""Shows what a wrong factor or offset inside a region would do to its outputs, by finite differences."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region, operands
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import Bounded, InvalidInputs, NoOracle, Value, evaluate, tensors_in

_STEP = 1e-9  # of a finite difference: small, and yet far above the rounding of float64


class Slopes:
    """The derivatives of a region's output tensors, which `index` counts. Each is None where there is none."""

    def __init__(self, region: Region, inputs: Mapping[str, Value]) -> None:
        self._region, self._inputs = region, inputs

    def inner_tensors(self) -> Iterator[tuple[ir.Value, Array]]:
        """Yields each float tensor that a node of the region makes, with its right values, the last first."""
        for value, tensor in reversed(self._all_tensors.items()):
            if isinstance(tensor, Interval) and tensor.is_float and tensor.size:
                yield value, tensor.value

    def by_products(self, index: int) -> Array | None:
        """Returns the derivative by a factor on every dot product, without its bias."""
        return self._slope(index, {}, gain=1 + _STEP)

    def by_tensor(self, index: int, value: ir.Value, direction: Array | float) -> Array | None:
        """Returns the derivative by a change of one inner tensor. Only the nodes after it run again."""
        tensor = self._all_tensors[value]
        assert isinstance(tensor, Interval)
        stale = {value}
        for node in self._region.nodes:
            if not stale.isdisjoint(operands(node)):
                stale.update(node.outputs)
        known = {each: x for each, x in self._all_tensors.items() if each not in stale}
        known[value] = Interval.of(tensor.value + _STEP * direction, tensor.dtype)
        return self._slope(index, known)

    @cached_property
    def _all_tensors(self) -> dict[ir.Value, Bounded]:
        made = [value for node in self._region.nodes for value in node.outputs if value.name]
        values = tuple(dict.fromkeys([*made, *self._region.outputs]))
        tensors = evaluate(replace(self._region, outputs=values), self._inputs, _smooth())
        return dict(zip(values, tensors, strict=True))

    def _slope(self, index: int, known: Mapping[ir.Value, Bounded], gain: float = 1.0) -> Array | None:
        try:
            before = list(tensors_in([self._all_tensors[value] for value in self._region.outputs]))
            after = list(tensors_in(evaluate(self._region, self._inputs, _smooth(gain), known)))
        except (NoOracle, InvalidInputs):  # the tensor steers an op, as a Resize's scales do
            return None
        if len(after) != len(before) or after[index].shape != before[index].shape:
            return None
        return np.asarray((after[index].value - before[index].value) / _STEP)


def _smooth(gain: float = 1.0) -> Arithmetic:
    """Casts and quantisers must not round, or the step would vanish in them."""
    return Arithmetic(values_only=True, ideal=True, gain=gain)
