"""Works an aim back to the model's inputs: it changes them, one way at a time, as long as that gets closer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby, product

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.graph.region import name_of
from onnxcheck.numerics.dtypes import Array, is_float_tensor, is_integer
from onnxcheck.search.aims import Aim
from onnxcheck.search.conditions import Within, intervals_in
from onnxcheck.search.flow import traceable, value_sources
from onnxcheck.search.patterns import suits
from onnxcheck.search.scout import Scout
from onnxcheck.search.space import InputSpace
from onnxcheck.search.tracing import trace
from onnxcheck.search.trial import Strain, Trial, typical

_RUNGS = [4.0**power for power in range(1, 11)]
_MOST_INPUTS = 6  # that are changed one by one
_MOST_ELEMENTS = 8  # of an input whose elements are changed one by one
_ROUNDS = 3  # each may meet one part of a condition that has several
_HALVINGS = 3
_SECANT_STEPS = 4


@dataclass(frozen=True)
class _Knob:
    """One way to change inputs, by a number: scaling them, or shifting all of their elements or one."""

    names: tuple[str, ...]
    is_scale: bool
    element: int | None = None

    @property
    def rest(self) -> float:
        """The setting that changes nothing."""
        return 1.0 if self.is_scale else 0.0

    def ladders(self) -> list[list[float]]:
        """Returns rows of settings, each from the mildest to the most extreme."""
        if self.is_scale:
            return [[2, *_RUNGS], [0.5, *(1 / x for x in _RUNGS), 0], [-1, *(-x for x in _RUNGS)]]
        return [[way, *(way * x for x in _RUNGS)] for way in (1, -1)]

    @np.errstate(all="ignore")
    def turned(self, data: Array, setting: float) -> Array | None:
        """Returns a changed input, or None if its type cannot hold that."""
        wide = data.astype(np.float64)
        if self.is_scale:
            wide *= setting
        else:
            step = setting * typical(data) if is_float_tensor(data) else setting
            wide.flat[slice(None) if self.element is None else self.element] += step
        wide = wide if is_float_tensor(data) else np.rint(wide)
        result = np.asarray(wide).astype(data.dtype)
        holds = (
            np.isinf(result).sum() == np.isinf(data).sum()
            if is_float_tensor(data)
            else (result == wide).all()
        )
        return result if holds else None


class Approach:
    """Looks for trials that meet aims. Every run is measured against all of `aims`, so that they share runs."""

    def __init__(self, space: InputSpace, scout: Scout, aims: Sequence[Aim]) -> None:
        self._space, self._scout, self._aims = space, scout, aims
        self._distances = cache(self._measure)
        self._needs = cache(lambda start: space.needs(start.feeds))

    def towards(self, aim: Aim, start: Trial) -> Trial | None:
        """Returns a trial that meets an aim and that the reference accepts, if it finds one."""
        for _ in range(_ROUNDS):
            best, least = start, self._scout.distances(start, [aim])[aim]
            if least == math.inf:
                return None
            for trial, distance in self._attempts(aim, start, least):
                if not distance and self._scout.gap(trial) is not None:
                    return trial
                if 0 < distance < least:
                    best, least = trial, distance
            if best is start or len(intervals_in(aim.condition)) < 2:
                return None
            start = best
        return None

    def _attempts(self, aim: Aim, start: Trial, distance: float) -> Iterator[tuple[Trial, float]]:
        """Yields the best of each way to change the inputs, with its distance, and the mildest ways first."""
        names = self._inputs_behind(aim, start)
        for interval in intervals_in(aim.condition) if names else ():
            is_traceable = not self._traceable[aim.side].isdisjoint(interval.tensors)
            for trial in self._planted(aim.side, interval, start) if is_traceable else ():
                yield trial, self._scout.distances(trial, [aim])[aim]
        for name in (name for name in names if start.feeds[name].dtype == bool):
            trial = start.changed({name: np.asarray(~start.feeds[name])}, f"{name} negated")
            yield trial, self._scout.distances(trial, [aim])[aim]
        for _, knobs in groupby(self._knobs(names, start), lambda knob: knob.names):
            found = [
                (turned, closest)
                for knob in knobs
                for setting, closest in self._line_search(aim, start, knob, distance)
                if (turned := self._turned(start, knob, setting))
            ]
            yield from sorted(found, key=lambda each: (each[1], each[0].excess))

    def _inputs_behind(self, aim: Aim, start: Trial) -> list[str]:
        sources, renamed = self._sources[aim.side], self._scout.sides[aim.side].names
        behind = {renamed.get(x, x) for tensor in aim.condition.tensors for x in sources.get(tensor, ())}
        # A mask has trials of its own, since one of all zeros or of twos means nothing.
        numbers = (name for name, need in self._needs(start).items() if not (need and need.is_a_mask))
        return [x for x in numbers if x in behind and start.feeds[x].size and start.feeds[x].dtype != object]

    @cached_property
    def _sources(self) -> list[dict[str, frozenset[str]]]:
        of_model: Callable[[ir.Model], dict[ir.Value, frozenset[str]]] = cache(value_sources)
        models = (side.loaded.model for side in self._scout.sides)
        return [{name_of(value): names for value, names in of_model(x).items()} for x in models]

    @cached_property
    def _traceable(self) -> list[set[str]]:
        return [traceable(side.loaded.model) for side in self._scout.sides]

    def _planted(self, side: int, interval: Within, start: Trial) -> Iterator[Trial]:
        """Yields trials in which the inputs behind a tensor's closest elements are set to what they need."""

        def observe(trial: Trial) -> Array | None:
            return interval.margins(self._scout.tensors(trial, side, interval.tensors).get)

        def untouched(trial: Trial) -> Array | None:  # exact, where the margins would round
            return self._scout.tensors(trial, side, interval.tensors).get(interval.tensor)

        margins = observe(start)
        if margins is None:
            return
        outside = np.fmax(interval.low - margins, margins - interval.high).ravel()
        if not np.nanmin(outside, initial=math.inf) > 0:
            return
        limit = (
            interval.minus if isinstance(interval.minus, np.ndarray) and interval.minus.size == 1 else None
        )
        elements = np.argsort(outside)[
            : min(thresholds.PLANTED_ELEMENTS, math.ceil(outside.size / 4))
        ].tolist()
        sources = trace(self._space, start, observe if limit is None else untouched, elements)
        for margin in _inside(interval, margins) if sources else ():
            wanted = margin + (0 if limit is None else float(limit.item()))
            inputs = {name: start.feeds[name].copy() for name in {x.input for x in sources.values()}}
            for source in sources.values():
                inputs[source.input].flat[source.element] = source.giving(wanted, inputs[source.input].dtype)
            strain = Strain.EXAGGERATED if any(map(is_float_tensor, inputs.values())) else Strain.NONE
            first = next(iter(sources.values()))
            step = f"the value {inputs[first.input].flat[first.element]:g} in {first.input}"
            trial = start.changed(inputs, step, strain)
            if self._space.has_room_for(trial.feeds, start.feeds):
                yield trial

    def _knobs(self, names: Sequence[str], start: Trial) -> list[_Knob]:
        floats = [name for name in self._space.free_floats(start.feeds) if name in names]
        short = [name for name in names if start.feeds[name].size <= _MOST_ELEMENTS]
        settings = [x for x in short if x not in floats and start.feeds[x].dtype != bool]
        groups: list[tuple[str, ...]] = [(name,) for name in (*settings, *floats)]
        groups = [*groups[:_MOST_INPUTS], tuple(floats)] if len(floats) > 1 else groups[:_MOST_INPUTS]
        knobs = [_Knob(group, is_scale) for group, is_scale in product(groups, (True, False))]
        several = [name for name in short if (name,) in groups and start.feeds[name].size > 1]
        return knobs + [_Knob((name,), False, at) for name in several for at in range(start.feeds[name].size)]

    def _line_search(
        self, aim: Aim, start: Trial, knob: _Knob, distance: float
    ) -> Iterator[tuple[float, float]]:
        """Yields each ladder's mildest setting that meets the aim, and last the closest, with the distances."""
        known = {knob.rest: distance}
        is_smooth = any(is_float_tensor(start.feeds[name]) for name in knob.names)

        def at(setting: float) -> float:
            return known.setdefault(setting, self._distances(start, knob, setting).get(aim, math.inf))

        for ladder in knob.ladders():
            for milder, setting in zip([knob.rest, *ladder], ladder, strict=False):
                if not at(setting):
                    for _ in range(_HALVINGS if is_smooth and aim.is_decisive else 0):
                        middle = (milder + setting) / 2
                        milder, setting = (middle, setting) if at(middle) else (milder, middle)
                    yield setting, 0.0
                if (
                    not known[setting]
                    or known[setting] > thresholds.RECEDING_FACTOR * known[milder] > distance
                ):
                    break
        # A narrow target lies between two settings, or on the line through them.
        intervals = intervals_in(aim.condition)
        is_narrow = len(intervals) > 1 or any(math.isfinite(x.high - x.low) for x in intervals)
        for _ in range(_SECANT_STEPS if is_narrow and aim.is_decisive and all(known.values()) else 0):
            (one, first), (other, second) = sorted(known.items(), key=lambda item: item[1])[:2]
            if not 0 < first <= second < math.inf or first == distance == second:
                break
            at((one * second + other * first) / (first + second))
            if first < second:
                at((one * second - other * first) / (second - first))
        yield min(known.items(), key=lambda item: item[1])

    def _measure(self, start: Trial, knob: _Knob, setting: float) -> dict[Aim, float]:
        trial = self._turned(start, knob, setting)
        return self._scout.distances(trial, self._aims) if trial else {}

    def _turned(self, start: Trial, knob: _Knob, setting: float) -> Trial | None:
        inputs, needs = {}, self._needs(start)
        for name in knob.names:
            data = knob.turned(start.feeds[name], setting)
            if data is None or np.array_equal(data, start.feeds[name]) or not suits(data, needs[name]):
                return None
            inputs[name] = data
        names, first = ", ".join(inputs), next(iter(inputs.values()))
        if not first.any():
            step = f"zeros in {names}"
        elif len(inputs) == 1 and first.size == 1:
            step = f"{names} = {first.item():g}"
        elif not (knob.is_scale or is_float_tensor(first)):
            step = f"{names} {'plus' if setting > 0 else 'minus'} {abs(setting):.0f}"
        elif knob.is_scale:
            step = f"{names} times {setting:.4g}"
        else:
            step = (
                f"{names} moved {'up' if setting > 0 else 'down'} by {abs(setting):.4g} times its usual size"
            )
        is_whole = all(is_integer(data.dtype) for data in inputs.values())
        trial = start.changed(inputs, step, Strain.NONE if is_whole else Strain.EXAGGERATED)
        return trial if self._space.has_room_for(trial.feeds, start.feeds) else None


def _inside(interval: Within, margins: Array) -> list[float]:
    """Returns margins that meet an interval: clear of its ends, and then just inside."""
    low, high = interval.low, interval.high
    if math.isfinite(low) and math.isfinite(high):
        return [(low + high) / 2]
    limit = interval.minus if isinstance(interval.minus, np.ndarray) else margins
    end, way = (low, 1) if math.isfinite(low) else (high, -1)
    is_whole = limit.dtype.kind in "iub"
    size = typical(limit) if limit.any() else typical(margins)
    if is_whole:  # half of a sample rate or a length is more likely to be valid than its neighbour is
        return [end + way * step for step in dict.fromkeys((max(abs(int(limit.flat[0])) // 2, 1), 1))]
    return [end + way * size / 2, end + way * size * thresholds.EDGE_MARGIN / 2]
