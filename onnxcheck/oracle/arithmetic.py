"""What an evaluation assumes of the backend. The helpers in `bounds` read it, so kernels need not."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxcheck.numerics.precision import Format, Precision, format_of


@dataclass
class Arithmetic:
    precision: Precision = "f32"
    lenient: bool = False  # allow what published limits allow, not only good practice
    fast_products: bool = False  # allow narrow accumulators and Winograd convolutions
    narrow_sums: bool = False  # every sum has a narrow accumulator, and all else is good practice
    in_float32: bool = False  # bounds are those of float32, whatever the types
    # Each step inside a kernel settles on one result: a draw with `noise`, or else the nearest of its type.
    # So a row's sum passes the same error to all of the row.
    stepwise: bool = False
    noise: np.random.Generator | None = None  # if set, each node's result is one draw of typical rounding
    values_only: bool = False  # the bounds will not be read, so the costly ones are left out
    rough: bool = False  # with `values_only`: float32 operands stay float32, which is enough for an estimate
    gain: float = 1.0  # multiplies every dot product, to show what a wrong factor would look like
    fused: bool = False  # the region has several nodes, which a backend may reassociate
    # Narrow types lose nothing: a Cast between floats changes no value, and a quantiser neither rounds nor
    # clips, so its codes are fractions. Bounds are those of float32.
    ideal: bool = False

    # What the evaluation met on its way.
    open_cases: set[str] = field(default_factory=set)  # behaviour that the spec leaves open
    straddled: bool = False  # a bound lay across a discontinuity, so errors need not be small
    multiplied: bool = False  # there was a dot product of floats
    coarsest_unit: float = 0.0  # of any step that rounded
    summed_narrow: bool = False  # there was a sum in a type narrower than float32

    @property
    def admits_an_ulp(self) -> bool:
        """Whether a fused result may be a whole ulp from a sound one. That widens bounds, and not typical noise."""
        return self.lenient and self.noise is None

    def format(self, dtype: np.dtype[Any], *, product: bool = False) -> Format:
        """The format of results of this type, or of the operands of a dot product."""
        if self.ideal or self.in_float32:
            return format_of(np.dtype(np.float32))
        held = format_of(dtype, "f32" if self.precision == "tf32" and not product else self.precision)
        # The oracle rounds as much as a float64 backend does.
        return held._replace(unit=2 * held.unit) if dtype == np.float64 else held

    def accumulator(self, dtype: np.dtype[Any], *, narrow: bool) -> Format:
        """The format of partial sums. Good practice keeps those of narrow types in float32."""
        held = self.format(dtype)
        self.summed_narrow |= held.unit > format_of(np.dtype(np.float32)).unit
        return held if narrow or self.narrow_sums or dtype == np.float64 else format_of(np.dtype(np.float32))

    @contextmanager
    def assumed(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Arithmetic] = ContextVar("arithmetic")


def current() -> Arithmetic:
    return _CURRENT.get()
