"""Adds the trials for an original that is code, such as a PyTorch module.

No graph says which ops, constants and branches it has: an exporter that traces leaves out just those that the
example did not reach. So every pattern is tried, and sizes are tried far from the example's.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.inputs.needs import Need
from onnxcheck.inputs.rehearsal import Outcome
from onnxcheck.inputs.signature import Shape
from onnxcheck.search.patterns import Patterns
from onnxcheck.search.sizes import Resizer, Sizes, ways_to
from onnxcheck.search.space import Axis, Feeds, InputSpace
from onnxcheck.search.trial import Trial

_GROWTH_STEP = 4
_SYMBOL = re.compile(r"s\d+|.*_dynamic_axes_\d+")  # as either exporter names an axis that the user has not


class ExampleSpace(InputSpace):
    """The inputs of a module. Its example says which are masks, and whether true keeps a token or hides it."""

    def __init__(
        self,
        model: ir.Model,
        dims: Mapping[str, int],
        shapes: Mapping[str, object],
        seed: int,
        example: Feeds,
    ) -> None:
        super().__init__(model, dims, shapes, seed)
        self._example = example

    def axes(self, feeds: Feeds) -> list[Axis]:
        """Takes batches for one axis, and so the exporter's own names at one position, if their sizes are equal.

        A module may happen to broadcast a mask of another size, and no export is meant to.
        """
        tied: dict[object, Axis] = {}
        for axis in super().axes(feeds):
            _, position = axis.slots[0]
            key = (position, axis.size_in(feeds)) if not position or _SYMBOL.fullmatch(axis.name) else axis
            first = tied.get(key, Axis(axis.name, ()))
            tied[key] = Axis(first.name, first.slots + axis.slots)
        return list(tied.values())

    def masks(self, feeds: Feeds) -> dict[str, bool]:
        """Returns the masks, each with the value that keeps a token."""
        needs = self.needs(feeds).items()
        return {name: x.pattern == "mask" for name, x in needs if x and x.is_a_mask and feeds[name].ndim}

    def hides_a_row(self, feeds: Feeds) -> bool:
        """Tells whether a mask leaves no token of some sequence."""
        return any(not ((feeds[x] != 0) == keeps).any(-1).all() for x, keeps in self.masks(feeds).items())

    def _rules_out(self, now: Outcome, was: Outcome) -> bool:
        """Only the module can refuse a size. If the graph of its export does, that is the fault."""
        return False

    def _needs(self, shapes: Mapping[str, Shape], outcome: Outcome) -> dict[str, Need | None]:
        needs = super()._needs(shapes, outcome)
        for name, need in needs.items():
            data = self._example.get(name)
            if isinstance(data, np.ndarray) and data.dtype == np.bool_ and data.shape[-1:] > (1,):
                keeps = data[..., 0].any() or data[..., -1].all()
                needs[name] = replace(
                    need or Need("a mask"), low=0, high=1, pattern="mask" if keeps else "padding"
                )
        return needs


class CodePatterns(Patterns):
    """Every pattern, whatever the file's ops."""

    def of_structure(self, start: Trial) -> Iterator[Trial]:
        """Yields other values first. They are decisive, since an example is often all zeros or ones."""
        if fresh := self._space.redrawn(start.feeds):
            yield start.changed(fresh, "other values", is_decisive=True)
        yield from super().of_structure(start)

    def of_floats(self, start: Trial) -> Iterator[Trial]:
        """Yields the trials at the usual scale, and then one in which a whole sequence is masked."""
        yield from super().of_floats(start)
        masks = self._space.masks(start.feeds) if isinstance(self._space, ExampleSpace) else {}
        inputs = {name: start.feeds[name].copy() for name in masks}
        for name, keeps in masks.items():
            inputs[name][(-1,) * (inputs[name].ndim - 1)] = not keeps
        if inputs:
            yield start.changed(inputs, "every token of a sequence masked")

    def _has(self, parts: tuple[str, ...]) -> bool:
        return True

    @staticmethod
    def _may_repeat(value: ir.Value, need: Need | None) -> bool:
        """The module says what repeated indices mean, even where the nodes that stand for it do not."""
        return need is None or (need.exact is None and need.pattern in ("random", "distinct"))


class CodeResizer(Resizer):
    """Also tries a ladder of sizes, for the limits that only the code knows."""

    def trials(self, start: Trial) -> Iterator[Trial]:
        """Yields the usual trials, and then for each axis smaller, next and far larger sizes."""
        yield from super().trials(start)
        sizes = {axis: axis.size_in(start.feeds) for axis in self.space.axes(start.feeds)}
        for axis, size in sizes.items():
            for other in sorted({2, size // 2, size + 1, size + 2} - {0, 1, size, (size + 1) | 1}):
                yield from filter(None, [self._accepted(start, ways_to(sizes, axis, other))])
        for axis, size in sizes.items():
            yield from filter(None, [self._accepted(start, ways_to(sizes, axis, 2 * size + 1))])
            yield from filter(None, [self._accepted(start, list(self._far_larger(start, sizes, axis)))])

    def _far_larger(self, start: Trial, sizes: Sizes, axis: Axis) -> Iterator[Sizes]:
        """Yields ways to grow an axis that stay cheap, the largest first."""
        factor = thresholds.EXPORT_MAX_GROWTH
        while factor >= _GROWTH_STEP:
            for way in ways_to(sizes, axis, factor * sizes[axis] + 1):
                if self.space.bytes_with(start.feeds, way) <= thresholds.EXPORT_GROWN_BYTES:
                    yield way
            factor //= _GROWTH_STEP
