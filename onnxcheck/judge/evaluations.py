"""Asks the oracle for a region's right values under several assumptions, each at most once."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxcheck import thresholds
from onnxcheck.graph.region import Region
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import Precision
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import Bounded, NoOracle, Value, evaluate
from onnxcheck.oracle.registry import DependsOnRounding

_STEP = 1e-9  # of a finite difference: small, and yet far above the rounding of float64


class Tier(NamedTuple):
    """How much rounding the bounds allow: good practice by default, and more with each flag."""

    precision: Precision
    lenient: bool = False  # what TOSA and WGSL allow
    fast_products: bool = False  # narrow accumulators and Winograd convolutions


class Evaluation(NamedTuple):
    """The oracle's answer under one tier."""

    outputs: list[Bounded]
    tensors: list[Interval]  # the same in a row, with sequences taken apart
    arithmetic: Arithmetic  # says what the evaluation met on its way


class Evaluations:
    """The evaluations of one region on one set of inputs, made on first need and shared by both sides."""

    def __init__(self, region: Region, inputs: Mapping[str, Value]) -> None:
        self.region, self.inputs = region, inputs
        self._made: dict[tuple[Tier, int | None], Evaluation] = {}

    def bounds(self, tier: Tier) -> Evaluation:
        """Returns the right values with their bounds. Raises `NoOracle` or `InvalidInputs`."""
        return self._evaluated(tier, None)

    def draws(self, tier: Tier, index: int) -> list[Interval]:
        """Returns one output tensor several times, each with typical rounding drawn at random."""
        size = max(self.bounds(tier).tensors[index].size, 1)
        count = min(thresholds.NOISE_MAX_DRAWS, 1 + thresholds.NOISE_SAMPLE_ELEMENTS // size)
        return [self._evaluated(tier, seed).tensors[index] for seed in range(count)]

    def slope(self, tier: Tier, index: int) -> Array:
        """Returns how an output tensor changes with a factor on every dot product, or else on itself."""
        evaluation = self.bounds(tier)
        value = evaluation.tensors[index].value
        if not evaluation.arithmetic.multiplied:
            return value
        return np.asarray((self._with_larger_products[index].value - value) / _STEP)

    @cached_property
    def _with_larger_products(self) -> list[Interval]:
        return list(
            tensors_in(evaluate(self.region, self.inputs, Arithmetic(values_only=True, gain=1 + _STEP)))
        )

    def _evaluated(self, tier: Tier, seed: int | None) -> Evaluation:
        if (tier, seed) not in self._made:
            arithmetic = Arithmetic(*tier, noise=None if seed is None else np.random.default_rng(seed))
            try:
                outputs = evaluate(self.region, self.inputs, arithmetic)
            except NoOracle as error:
                if arithmetic.straddled or arithmetic.open_cases:
                    raise DependsOnRounding(str(error)) from error
                raise
            self._made[tier, seed] = Evaluation(outputs, list(tensors_in(outputs)), arithmetic)
        return self._made[tier, seed]


def tensors_in(value: Any) -> Iterator[Any]:
    """Yields the tensors of a value, or of nested lists of them."""
    if isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif value is not None:
        yield value
