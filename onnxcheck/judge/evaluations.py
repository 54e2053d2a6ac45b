"""Asks the oracle for a region's right values under several assumptions, each at most once."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np

from onnxcheck import thresholds
from onnxcheck.graph.region import Region
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.precision import Precision
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import Bounded, NoOracle, Value, evaluate, tensors_in
from onnxcheck.oracle.registry import DependsOnRounding
from onnxcheck.oracle.slopes import Slopes


@dataclass(frozen=True)
class Tier:
    """How much rounding the bounds allow: good practice by default. `Arithmetic` has the same fields."""

    precision: Precision
    lenient: bool = False  # what TOSA and WGSL allow
    fast_products: bool = False  # narrow accumulators in dot products, and Winograd convolutions
    narrow_sums: bool = False  # narrow accumulators in every sum, and nothing else
    in_float32: bool = False  # only what float32 would round
    stepwise: bool = False  # for draws: noise enters at each step inside a kernel, and not once at its end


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
        self.slopes = Slopes(region, inputs)
        self._by_products: dict[int, Array | None] = {}

    def bounds(self, tier: Tier) -> Evaluation:
        """Returns the right values with their bounds. Raises `NoOracle` or `InvalidInputs`."""
        return self._evaluated(tier, None)

    def draws(self, tier: Tier, index: int, count: int | None = None) -> list[Interval]:
        """Returns one output tensor several times, each with typical rounding drawn at random."""
        seeds = range(count or self.draws_needed(tier, index))
        return [self._evaluated(tier, seed).tensors[index] for seed in seeds]

    def draws_needed(self, tier: Tier, index: int) -> int:
        """Returns how many draws give a fair measure of an output tensor's noise."""
        size = max(self.bounds(tier).tensors[index].size, 1)
        return min(thresholds.NOISE_MAX_DRAWS, 1 + thresholds.NOISE_SAMPLE_ELEMENTS // size)

    def noise(self, tier: Tier, index: int, seed: int) -> Array:
        """Returns the errors of one draw."""
        right = self.bounds(Tier(tier.precision)).tensors[index]
        return np.asarray(self._evaluated(tier, seed).tensors[index].value - right.value)

    def rounded_stepwise(self, tier: Tier, index: int) -> Array:
        """Returns an output tensor as a backend gives it that rounds the result of every step to nearest."""
        arithmetic = Arithmetic(tier.precision, values_only=True, stepwise=True)
        tensors: list[Interval] = list(tensors_in(evaluate(self.region, self.inputs, arithmetic)))
        return tensors[index].value

    def slope(self, tier: Tier, index: int) -> Array:
        """Returns how an output tensor changes with a factor on every dot product, or else on itself."""
        evaluation = self.bounds(tier)
        value = evaluation.tensors[index].value
        if not evaluation.arithmetic.multiplied:
            return value
        if index not in self._by_products:
            self._by_products[index] = self.slopes.by_products(index)
        slope = self._by_products[index]
        return value if slope is None or slope.shape != value.shape else slope

    def _evaluated(self, tier: Tier, seed: int | None) -> Evaluation:
        if (tier, seed) not in self._made:
            noise = None if seed is None else np.random.default_rng(seed)
            arithmetic = Arithmetic(**asdict(tier), noise=noise)
            try:
                outputs = evaluate(self.region, self.inputs, arithmetic)
            except NoOracle as error:
                if arithmetic.straddled or arithmetic.open_cases:
                    raise DependsOnRounding(str(error)) from error
                raise
            self._made[tier, seed] = Evaluation(outputs, list(tensors_in(outputs)), arithmetic)
        return self._made[tier, seed]
