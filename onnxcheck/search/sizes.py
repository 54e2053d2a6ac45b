"""Proposes trials with other sizes: odd ones, 1, and both sides of each constant that a size meets."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxcheck import thresholds
from onnxcheck.search.limits import Limits
from onnxcheck.search.scout import Scout
from onnxcheck.search.space import Axis, InputSpace
from onnxcheck.search.trial import Trial

Sizes = Mapping[Axis, int]


@dataclass(frozen=True)
class Resizer:
    """Makes trials of other sizes that the reference accepts."""

    space: InputSpace
    scout: Scout

    def trials(self, start: Trial) -> Iterator[Trial]:
        """Yields the trials. The first ones give every axis a second size, and are decisive."""
        sizes = {axis: axis.size_in(start.feeds) for axis in self.space.axes(start.feeds)}
        if not sizes:
            return
        # Distinct, so that swapped axes show.
        odd = dict(sizes)
        for axis, size in sizes.items():
            odd[axis] = next(x for x in range((size + 1) | 1, 1 << 62, 2) if x not in odd.values() and x > 1)
        all_odd = self._accepted(start, [odd], is_decisive=True)
        yield from filter(None, [all_odd])
        for axis, size in sizes.items():
            if not all_odd:
                options = [
                    x for other in (odd[axis], 2 * size, size // 2) for x in ways_to(sizes, axis, other)
                ]
                yield from filter(None, [self._accepted(start, options, is_decisive=True)])
            yield from filter(None, [self._accepted(start, ways_to(sizes, axis, 1))])
        if len(sizes) > 1:
            yield from filter(None, [self._accepted(start, [dict.fromkeys(sizes, 1)])])
        for axis in sizes:
            for size in sorted(self._limits(start, sizes, axis) - {1, sizes[axis]}):
                yield from filter(None, [self._accepted(start, ways_to(sizes, axis, size))])

    def with_sizes(self, start: Trial, sizes: Sizes, *, is_decisive: bool = False) -> Trial | None:
        """Returns a trial with these sizes, if they are new and the graph's shapes allow them."""
        new = {axis: size for axis, size in sizes.items() if size != axis.size_in(start.feeds)}
        inputs = self.space.resized(start.feeds, new) if new and min(new.values()) > 0 else None
        if not inputs:
            return None
        step = ", ".join(f"{axis.name} = {axis.size_in(start.feeds | inputs)}" for axis in new)
        return start.changed(inputs, step, is_decisive=is_decisive)

    def with_rows(self, start: Trial, inputs: Container[str], rows: int) -> Trial:
        """Returns a trial in which these inputs have this many rows, or `start` if their number is fixed."""
        axes = [
            x for x in self.space.axes(start.feeds) if any(name in inputs and not at for name, at in x.slots)
        ]
        return self._accepted(start, [dict.fromkeys(axes, min(rows, thresholds.TREE_TRIAL_ROWS))]) or start

    def _accepted(self, start: Trial, options: Sequence[Sizes], *, is_decisive: bool = False) -> Trial | None:
        was_refused = self.space.refused_for_memory
        for trial in filter(None, (self.with_sizes(start, x, is_decisive=is_decisive) for x in options)):
            if self.scout.gap(trial) is not None:
                self.space.refused_for_memory = was_refused  # a smaller way has made up for any other
                return trial
        return None

    def _limits(self, start: Trial, sizes: Sizes, axis: Axis) -> set[int]:
        options = (x for size in (2 * sizes[axis], sizes[axis] + 1) for x in ways_to(sizes, axis, size))
        other = next(filter(None, (self.with_sizes(start, x) for x in options)), None)
        found = []
        for side, limits in zip(self.scout.sides, self._of_sides, strict=False):
            before, after = side.encode(start.feeds), other and side.encode(other.feeds)
            if other and before and after:
                found.append(limits.sizes((sizes[axis], before), (axis.size_in(other.feeds), after)))
        # Just beyond a limit that only one model has, too little may differ to move the outputs.
        one_sided = found[0] ^ found[-1] if found else set()
        return set[int]().union(*found, (2 * size for size in one_sided if size + 1 not in one_sided))

    @cached_property
    def _of_sides(self) -> list[Limits]:
        return [Limits(model) for model in dict.fromkeys(side.loaded.model for side in self.scout.sides)]


def ways_to(sizes: Sizes, axis: Axis, size: int) -> list[Sizes]:
    """Returns the ways to give an axis a size: alone, with what may be tied to it, and with small others."""
    others = [x for x in sizes if x is not axis]
    ways = [{axis: size}]
    ways += [{axis: size, x: size} for x in others if sizes[x] == sizes[axis]]
    ways += [{axis: size, x: sizes[x] + size - sizes[axis]} for x in others if sizes[x] > sizes[axis]]
    if size > sizes[axis]:
        ways += [{axis: size} | {x: 1 for x in others if x.slots[0][1] == 0}]
    return [way for at, way in enumerate(ways) if way not in ways[:at]]
