"""Pooling, and the ops that undo a sliding window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcheck.custom_ops.pooling import Window, window_maxima
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval, span
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import exact, hull, increasing, ints, require, total, unspecified
from onnxcheck.oracle.ops.elementwise import absolute, number, power
from onnxcheck.oracle.ops.indexing import positions, scattered
from onnxcheck.oracle.ops.movement import blank, part
from onnxcheck.oracle.ops.reductions import reduce_max, reduce_mean, reduce_sum
from onnxcheck.oracle.ops.shapes import expand, reshaped
from onnxcheck.oracle.registry import Unspecified, kernel

Ints = Sequence[int]
_NAN_IN_ORDER = "NaN in a maximum or a minimum"
_ONLY_PADDING = "a window that holds only padding"


@dataclass(frozen=True)
class Windows:
    """Where the windows lie, with one entry for each spatial axis."""

    size: Array
    kernel: Array
    strides: Array
    dilations: Array
    before: Array
    after: Array
    count: Array

    @classmethod
    def over(
        cls,
        size: Ints,
        kernel_shape: Ints,
        strides: Ints = (),
        dilations: Ints = (),
        pads: Ints = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        opset: int = 22,
    ) -> "Windows":
        require(len(size) == len(kernel_shape) > 0, "the kernel does not match the spatial axes")
        length, shape = np.array(size), np.array(kernel_shape)
        step, gap = (np.array(each or [1] * len(size)) for each in (strides, dilations))
        reach = (shape - 1) * gap + 1
        before, after = np.reshape(pads if pads and auto_pad == "NOTSET" else [0] * 2 * len(size), (2, -1))
        if auto_pad.startswith("SAME"):
            padding = (-(-length // step) - 1) * step + reach - length
            if (padding < -1).any():
                raise Unspecified("the spec does not say whether negative padding shifts the windows")
            before = (np.maximum(padding, 0) + (auto_pad == "SAME_LOWER")) // 2
            after = np.maximum(padding, 0) - before
        room = length + before + after - reach
        count = room // step + 1
        if ceil_mode and not auto_pad.startswith("SAME"):
            rounded_up = -(-room // step) + 1
            starts_inside = rounded_up - ((rounded_up - 1) * step >= length + before)
            disputed = count if auto_pad == "VALID" else rounded_up if opset < 22 else starts_inside
            if (starts_inside != disputed).any():
                raise Unspecified("the spec's text and its shape inference count these windows differently")
            count = starts_inside
        require((count > 0).all(), "the kernel is larger than the padded input")
        return cls(length, shape, step, gap, before, after, count)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.size), 0))

    @property
    def terms(self) -> int:
        return int(self.kernel.prod())

    def view(self, array: Array, fill: Any = 0) -> Array:
        """The windows of the last axes, as further axes."""
        reach = (self.kernel - 1) * self.dilations + 1
        widths = [(0, 0)] * (array.ndim - len(self.size))
        widths += zip(self.before, self.after + self.strides, strict=True)  # the last may hang over
        padded = np.pad(array, widths, constant_values=fill)
        every: Any = np.lib.stride_tricks.sliding_window_view(padded, tuple(reach), self.axes)
        starts = (slice(0, count * step, step) for count, step in zip(self.count, self.strides, strict=True))
        return every[(..., *starts, *(slice(None, None, gap) for gap in self.dilations))]

    def by_axis(self, first: int = 2) -> dict[int, Window]:
        """The same windows, without dilations, as the quantised pooling kernels take them."""
        rows = np.transpose([self.kernel, self.strides, self.before, self.count]).tolist()
        return {axis: Window(*row) for axis, row in enumerate(rows, first)}

    def maximum(self, array: Array, lowest: Any) -> Array:
        if array.dtype.kind in "iu" and (self.dilations == 1).all():
            return window_maxima(array, self.by_axis())
        return self.view(array, lowest).max(self.axes)

    def sum(self, array: Array) -> Array:
        return self.view(array).sum(self.axes)

    def cells(self, with_padding: int = 0) -> Array:
        """How many cells each window covers, apart from what hangs over the padding."""
        if not with_padding:
            return self.sum(np.ones(self.size))
        none, size = 0 * self.size, self.size + self.before + self.after
        return Windows(size, self.kernel, self.strides, self.dilations, none, none, self.count).cells()


@kernel("MaxPool")
def max_pool(
    x: Interval,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    opset: int,
    outputs: int,
) -> tuple[Interval, ...]:
    windows = Windows.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, opset)
    lowest, axes = span(x.dtype)[0], windows.axes
    y = increasing(lambda v: windows.maximum(v, lowest), x)
    results = [y]
    if outputs > 1:  # the spec does not say which of equal cells is selected
        plane = np.arange(windows.size.prod()).reshape(windows.size, order="F" if storage_order else "C")
        index = windows.view(
            plane + plane.size * np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * plane.ndim),
            -1,
        )

        def winners(cells: Array, best: Array) -> Array:
            return (windows.view(cells, lowest) >= np.expand_dims(best, axes)) & (index >= 0)

        possible = winners(x.hi, y.lo)
        first, last = (
            index.min(axes, initial=x.size, where=possible),
            index.max(axes, initial=0, where=possible),
        )
        chosen = index.min(axes, initial=x.size, where=winners(x.value, y.value))
        results.append(Interval.between(chosen, first, last, np.int64))
    has_nan, empty = x.is_float and np.isnan(y.value), windows.cells() == 0
    return tuple(
        unspecified(unspecified(each, has_nan, _NAN_IN_ORDER), empty, _ONLY_PADDING) for each in results
    )


@kernel("AveragePool")
def average_pool(
    x: Interval,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
    opset: int,
) -> Interval:
    windows = Windows.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, opset)
    cells = windows.cells(count_include_pad)
    result = total(lambda v: windows.sum(v) / cells, x, windows.terms)
    if count_include_pad and (cells < windows.terms).any():
        current().open_cases.add("whether what hangs over the padding counts in an average")
        result = hull(result, total(lambda v: windows.sum(v) / windows.terms, x, windows.terms))
    return unspecified(result, cells == 0, _ONLY_PADDING)


@kernel("LpPool", since=2)
def lp_pool(
    x: Interval,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
    opset: int,
) -> Interval:
    windows = Windows.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, opset)
    return power(total(windows.sum, power(absolute(x), number(p, x)), windows.terms), number(1 / p, x))


def _spatial(x: Interval) -> tuple[int, ...]:
    require(x.ndim >= 2 and all(x.shape[2:]), "there is nothing to pool")
    return tuple(range(2, x.ndim))


@kernel("GlobalMaxPool")
def global_max_pool(x: Interval) -> Interval:
    return reduce_max(x, _spatial(x))


@kernel("GlobalAveragePool")
def global_average_pool(x: Interval) -> Interval:
    return reduce_mean(x, _spatial(x))


@kernel("GlobalLpPool", since=2)
def global_lp_pool(x: Interval, *, p: int = 2) -> Interval:
    return power(reduce_sum(power(absolute(x), number(p, x)), _spatial(x)), number(1 / p, x))


@kernel("MaxUnpool")
def max_unpool(
    x: Interval,
    indices: Interval,
    shape: Interval | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Interval:
    size = (
        (np.array(x.shape[2:]) - 1) * (strides or 1)
        + kernel_shape
        - np.reshape(pads or [0, 0], (2, -1)).sum(0)
    )
    zeros, targets = expand(blank(x), shape or Interval.of([*x.shape[:2], *size])), exact(indices)
    require(((targets >= 0) & (targets < zeros.size)).all(), "an index is out of range")
    return scattered(zeros, targets, x)


@kernel("Col2Im")
def col2im(
    x: Interval,
    image: Interval,
    block: Interval,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Interval:
    windows = Windows.over(ints(image), ints(block), strides, dilations, pads)
    blocks = int(windows.count.prod())
    require(x.ndim == 3 and x.shape[1] % windows.terms == 0 and x.shape[2] == blocks, "the blocks do not fit")
    zeros = expand(blank(x), Interval.of([x.shape[0], x.shape[1] // windows.terms, *windows.size]))
    targets = (
        windows.view(positions(zeros), -1).reshape(*zeros.shape[:2], blocks, windows.terms).swapaxes(2, 3)
    )
    inside = targets.ravel() >= 0
    return scattered(zeros, targets.ravel()[inside], part(reshaped(x, -1), inside), "add")
