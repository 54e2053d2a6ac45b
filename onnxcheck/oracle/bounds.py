"""How bounds pass through an op, and what the op's own rounding adds. Kernels are built from these.

| the op | helper |
|---|---|
| needs a shape, an axis or an index | `exact`, `ints` |
| copies elements | `moved` |
| never decreases when an input grows (a maximum) | `increasing` |
| is elementwise, and monotone in each input | `monotone` |
| jumps (Floor, quantisation) | `stepped` |
| rounds its result | `rounded` |
| sums or averages, with weights that are not negative | `total` |
| sums products | `dot` |
| has no defined result somewhere | `unspecified` |
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnxcheck import thresholds
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.numerics.precision import Format
from onnxcheck.numerics.summation import summation_units
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.registry import DependsOnRounding, InvalidInputs

ArrayFunction = Callable[..., Any]


def exact(x: Interval) -> Array:
    """The value of an input that steers the op, and so must not depend on rounding."""
    if not x.is_exact:
        raise DependsOnRounding("a shape, an index or a parameter depends on rounding")
    return x.value


def ints(x: Interval) -> list[int]:
    return [int(each) for each in exact(x).reshape(-1)]


def require(condition: Any, message: str) -> None:
    """For what the spec demands of inputs. What a kernel merely does not cover raises `NoOracle`."""
    if not condition:
        raise InvalidInputs(message)


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidInputs(f"shapes {', '.join(map(str, shapes))} do not broadcast") from None


def moved(move: ArrayFunction, *xs: Interval) -> Interval:
    """`move` takes one array for each of `xs`, and only copies their elements (or fills in constants)."""
    dtype, storage = xs[0].dtype, xs[0].value.dtype
    value = lo = hi = np.asarray(move(*(x.value for x in xs)), storage)
    if any(x.lo is not x.hi for x in xs):
        lo, hi = (
            np.asarray(move(*(x.lo for x in xs)), storage),
            np.asarray(move(*(x.hi for x in xs)), storage),
        )
    return Interval(value, lo, hi, dtype, all(x.verbatim for x in xs))


def increasing(function: ArrayFunction, *xs: Interval, dtype: DTypeLike | None = None) -> Interval:
    """A function, elementwise or not, that never decreases when an input grows. Adds no rounding."""
    dtype = xs[0].dtype if dtype is None else dtype
    value = function(*(x.value for x in xs))
    if all(x.lo is x.hi for x in xs):
        return Interval.of(value, dtype)
    return Interval.between(value, function(*(x.lo for x in xs)), function(*(x.hi for x in xs)), dtype)


def monotone(function: ArrayFunction, *xs: Interval, dtype: DTypeLike | None = None) -> Interval:
    """An elementwise function whose extremes lie at the ends of its inputs' bounds. Adds no rounding."""
    dtype = xs[0].dtype if dtype is None else dtype
    broadcast_shape(*(x.shape for x in xs))
    value = function(*(x.value for x in xs))
    if all(x.lo is x.hi for x in xs):
        return Interval.of(value, dtype)
    lo = hi = value
    for ends in product(*((x.value,) if x.lo is x.hi else (x.lo, x.hi) for x in xs)):
        corner = function(*ends)
        lo, hi = np.minimum(lo, corner), np.maximum(hi, corner)
    free = sum(x.free for x in xs if x.dtype.kind != "b" and x.lo is not x.hi)
    return freed(Interval.between(value, lo, hi, dtype), free)


def stepped(function: ArrayFunction, *xs: Interval, dtype: DTypeLike | None = None) -> Interval:
    """A monotone function with jumps: where a bound straddles one, both outcomes are right."""
    result = monotone(function, *xs, dtype=dtype)
    current().straddled |= not result.is_exact
    return result


def hull(x: Interval, other: Interval, where: ArrayLike = True) -> Interval:
    """The value of `x`, with bounds that also admit `other` at the given elements."""
    lo, hi = (
        np.where(where, np.minimum(x.lo, other.lo), x.lo),
        np.where(where, np.maximum(x.hi, other.hi), x.hi),
    )
    return Interval.between(x.value, lo, hi, x.dtype)


def freed(x: Interval, where: ArrayLike) -> Interval:
    """Accepts anything at the given elements."""
    if not np.any(where):
        return x
    lowest, highest = (np.asarray(end, x.value.dtype) for end in span(x.dtype))
    return Interval.between(x.value, np.where(where, lowest, x.lo), np.where(where, highest, x.hi), x.dtype)


def unspecified(x: Interval, where: ArrayLike, case: str) -> Interval:
    """Frees elements for which the spec defines no result. `case` completes "the spec leaves open ..."."""
    if np.any(where):
        current().open_cases.add(case)
    return freed(x, where)


def rounded(x: Interval, units: ArrayLike = 1.0, *, scale: ArrayLike | None = None) -> Interval:
    """Adds `units` roundings of each element, and one of `scale`: an error that does not shrink with the
    result.

    Underflow and overflow are allowed but not required, since a backend may hold more precision. Integers
    pass through.
    """
    arithmetic = current()
    if x.is_float and arithmetic.stepwise and arithmetic.values_only:
        return Interval.of(arithmetic.format(x.dtype).nearest(x.value), x.dtype)
    if not x.is_float or arithmetic.values_only:
        return x
    held, magnitude = arithmetic.format(x.dtype), x.magnitude
    arithmetic.coarsest_unit = max(arithmetic.coarsest_unit, held.unit)
    # Flushing to zero is common in float32, but in float16 it loses values that matter.
    flushes = arithmetic.lenient or held.smallest_normal < 1e-30
    underflow = held.smallest_normal * (1 if flushes else held.unit)
    radius = magnitude * np.multiply(units, held.unit) + np.where(magnitude > 0, underflow, 0)
    if scale is not None:
        radius = radius + np.multiply(scale, held.unit)
    if not (magnitude < np.inf).all():  # an end that is infinite already must not drag the other one along
        near = np.minimum(np.abs(x.lo), np.abs(x.hi)) * np.multiply(units, held.unit) + underflow
        radius = np.where(np.isinf(magnitude), near + np.abs(x.value) * held.unit, radius)
    wide = x.widened(radius)
    lo, hi = wide.lo, wide.hi
    if scale is None and ((lo < 0) & (hi > 0)).any():  # rounding never crosses zero
        lo, hi = np.where((lo < 0) & (x.lo >= 0), 0.0, lo), np.where((hi > 0) & (x.hi <= 0), -0.0, hi)
    if not (-held.largest <= lo.min(initial=0) and hi.max(initial=0) <= held.largest):
        lo, hi = np.where(lo < -held.largest, -np.inf, lo), np.where(hi > held.largest, np.inf, hi)
    result = Interval(wide.value, lo, hi, x.dtype)
    return drawn(result, arithmetic.noise) if arithmetic.stepwise and arithmetic.noise else result


def drawn(x: Interval, noise: np.random.Generator) -> Interval:
    """One outcome within the bounds of a float tensor, at random."""
    radius = x.radius
    step = np.where(np.isfinite(radius), radius, 0) * noise.uniform(-1, 1, x.shape)
    return Interval.of(np.where(step == 0, x.value, np.clip(x.value + step, x.lo, x.hi)), x.dtype)


def total(add_up: ArrayFunction, x: Interval, terms: int) -> Interval:
    """A sum or an average of floats. `add_up` weighs up to `terms` elements, none negatively, into each."""
    arithmetic, result = current(), increasing(add_up, x)
    if arithmetic.values_only:
        return rounded(result)
    size = np.asarray(add_up(magnitude := x.magnitude))
    accumulator = arithmetic.accumulator(x.dtype, narrow=arithmetic.lenient)
    weight = np.minimum(add_up(np.ones(x.shape)) / max(terms, 1), 1)  # of one term
    norm = np.sqrt(add_up(magnitude**2) * weight)
    units = _sum_units(terms, result.value, size, norm, [x.value], accumulator)
    result = _stagnating(result.widened(units * accumulator.unit), terms, size, accumulator)
    result = _overflowing(result, size, accumulator)
    if (x.lo >= 0).all():
        result = Interval(result.value, np.maximum(result.lo, 0), result.hi, x.dtype)
    return rounded(result, 2)  # an average also multiplies by a rounded 1 / terms


def dot(
    multiply: ArrayFunction, a: Interval, b: Interval, terms: int, bias: Interval | None = None
) -> Interval:
    """`multiply(a, b) + bias` for floats. `multiply` sums up to `terms` products into each result."""
    arithmetic = current()
    arithmetic.multiplied, typical = True, arithmetic.noise is not None
    value = multiply(a.value, b.value)
    if arithmetic.gain != 1:
        value = value * arithmetic.gain
    if bias is not None:
        broadcast_shape(value.shape, bias.shape)
        value = value + bias.value
    if arithmetic.rough:
        return Interval(value, value, value, a.dtype)
    if arithmetic.values_only:
        return rounded(Interval.of(value, a.dtype))
    size_a, size_b = a.magnitude, b.magnitude
    size, norm = np.asarray(multiply(size_a, size_b)), np.sqrt(multiply(size_a**2, size_b**2))

    error = np.zeros(())
    if a.lo is not a.hi:
        error = error + multiply(a.radius, size_b)
    if b.lo is not b.hi:
        error = error + multiply(size_a, b.radius)

    # Operands are rounded again in a lower precision, and in a narrow type when a factor is folded into them.
    unit = arithmetic.format(a.dtype, product=True).unit
    if unit > 2.0**-24 and (arithmetic.fused or a.dtype == np.float32):
        error = error + 2 * unit * (norm if typical else size)

    if bias is not None:
        error, size, norm = error + bias.radius, size + bias.magnitude, np.hypot(norm, bias.magnitude)
    unbounded = any(x and x.lo is not x.hi and np.isinf(x.radius).any() for x in (a, b, bias))
    accumulator = arithmetic.accumulator(a.dtype, narrow=arithmetic.fast_products)
    units = _sum_units(terms, value, size, norm, [a.value, b.value], accumulator)
    underflow = terms * accumulator.smallest_normal * (accumulator.unit if accumulator.unit > 2.0**-24 else 1)
    result = Interval.around(value, error + units * accumulator.unit + underflow * (size > 0), a.dtype)
    result = _stagnating(result, terms, size, accumulator)
    return rounded(_overflowing(freed(result, unbounded & ~np.isfinite(error)), size, accumulator))


def _sum_units(
    terms: int, result: Array, size: Array, norm: Array, operands: list[Array], accumulator: Format
) -> Array:
    """TOSA allows a sum 2 * `terms` roundings, which in float16 is half of it at 512 terms. We allow less."""
    arithmetic = current()
    typical = arithmetic.noise is not None
    units = summation_units(terms, result, size, norm, operands, typical=typical)
    if typical or not arithmetic.lenient:
        return units
    units = units * thresholds.SUM_LENIENT_FACTOR
    is_narrow = accumulator.unit > 2.0**-24
    return np.minimum(units, thresholds.NARROW_SUM_MAX_UNITS * size) if is_narrow else units


def _stagnating(x: Interval, terms: int, size: Array, accumulator: Format) -> Interval:
    """A narrow accumulator that has grown large drops the terms that follow, so a sum of one sign falls short.

    That excuses nothing. It is only allowed where a narrow accumulator is tried as the cause of an error.
    """
    if not current().narrow_sums or current().noise is not None:
        return x
    one_sidedness = np.nan_to_num(np.abs(x.value) / size)
    lost = min(1, terms * accumulator.unit) * one_sidedness * x.value
    return hull(x, Interval.of(x.value - np.nan_to_num(lost, posinf=0, neginf=0), x.dtype))


def _overflowing(x: Interval, size: Array, accumulator: Format) -> Interval:
    """Whether a partial sum overflows depends on the order of the terms."""
    risky = (size > accumulator.largest) & np.isfinite(x.value)
    return unspecified(x, risky, "a sum whose partial sums may overflow")
