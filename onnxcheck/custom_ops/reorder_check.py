"""benchdnn's check of a reorder: a stimulus, an exact comparison, and MISTRUSTED for a hollow pass."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxcheck.custom_ops.layouts import parse_layout
from onnxcheck.custom_ops.reorder import Rounding, convert, scales_shape
from onnxcheck.numerics import tolerance
from onnxcheck.numerics.dtypes import Array

_FLOAT_REACH = 2.0**40  # far enough to saturate an int32 at any usual scale


class Problem(NamedTuple):
    dims: tuple[int, ...]
    src_layout: str
    src_type: np.dtype[Any]
    dst_layout: str
    dst_type: np.dtype[Any]
    scale: float = 1.0
    scale_mask: int = 0
    rounding: Rounding = "nearest"


class Outcome(NamedTuple):
    state: Literal["PASSED", "FAILED", "MISTRUSTED"]
    reason: str = ""
    mismatches: tolerance.Mismatches | None = None


def check(problem: Problem, implementation: Callable[[Array, Array], Array], seed: int = 0) -> Outcome:
    """Tests `implementation(source buffer, scales) -> destination buffer`.

    The packing is ours and the whole destination is compared, padding too, so layout errors cannot cancel.
    """
    source = parse_layout(problem.src_layout, problem.dims, "src_layout")
    scales = make_scales(problem)
    x = stimulus(problem, scales, seed)
    return judge(problem, x, scales, implementation(source.pack(x), scales.ravel()))


def make_scales(problem: Problem) -> Array:
    """All different, from `scale` up to twice that, so that any mix-up of channels shows."""
    shape = scales_shape(problem.dims, problem.scale_mask)
    count = int(np.prod(shape))
    return (
        (problem.scale * (1 + np.arange(count) / 2 ** count.bit_length())).astype(np.float32).reshape(shape)
    )


def stimulus(problem: Problem, scales: Array, seed: int = 0) -> Array:
    """Extremes, zeros, ties and ordinary values in equal shares, shuffled so that any displacement shows."""
    random, dims = np.random.default_rng(seed), problem.dims
    (low, high), (bottom, top) = _limits(problem.src_type), _limits(problem.dst_type)
    factors = np.where(scales == 0, 1, scales).astype(np.float64)
    whole = np.floor(random.uniform(max(bottom, -128), min(top, 255), dims))
    kinds: list[Any] = [
        high,
        low,
        0,
        (whole + 0.5) / factors,
        (whole + random.random(dims)) / factors,
        random.uniform(max(low, bottom), min(high, top), dims),  # an int32 beyond 2**24 among them
    ]
    choice = random.permutation(int(np.prod(dims))).reshape(dims) % len(kinds)
    return np.choose(choice, kinds).clip(low, high).astype(problem.src_type)


def judge(problem: Problem, x: Array, scales: Array, actual: Array) -> Outcome:
    """The verdict on the buffer `actual`, for the stimulus `x` in logical order."""
    values = convert(x, scales, problem.dst_type, problem.rounding)
    expected = parse_layout(problem.dst_layout, problem.dims, "dst_layout").pack(values)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        got, right = (f"{buffer.dtype}{list(buffer.shape)}" for buffer in (actual, expected))
        return Outcome("FAILED", f"the result is {got}, expected {right}")
    if found := tolerance.compare(expected, actual, atol=0, rtol=0):
        return Outcome("FAILED", f"{found.count:,} of {expected.size:,} cells differ", found)
    if missing := _unexercised(problem, scales, values.astype(np.float64)):
        return Outcome("MISTRUSTED", f"no expected value is {' or '.join(missing)}")
    return Outcome("PASSED")


def _unexercised(problem: Problem, scales: Array, values: Array) -> list[str]:
    bottom, top = _limits(problem.dst_type)
    reach = np.multiply.outer(_limits(problem.src_type), scales.astype(np.float64))
    saturates = problem.dst_type.itemsize == 1
    wanted = {
        "ordinary": (True, (values != bottom) & (values != top) & (values != 0)),
        "the largest": (saturates and (reach > top).any(), values == top),
        "the smallest": (saturates and (reach < bottom).any(), values == bottom),
        "zero": (problem.dst_type.kind == "i", values == 0),
    }
    return [name for name, (needed, seen) in wanted.items() if needed and not seen.any()]


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-_FLOAT_REACH, _FLOAT_REACH)
