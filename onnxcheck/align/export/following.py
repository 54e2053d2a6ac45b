"""Runs a module's ops again on the file's values, and finds the file's tensors that their results equal.

A tensor that has a pair is replaced by the file's. So each op starts from what the file's nodes started from,
and the two results agree up to rounding, however far the models have drifted apart.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping
from typing import NamedTuple

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.export.candidates import Candidate, Candidates
from onnxcheck.align.export.likeness import FLOAT32_UNIT, coarsest_unit, gap, pair_gap
from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.align.trace import Trace
from onnxcheck.backends.base import Value
from onnxcheck.graph.traced import ReplayError, traced_call

Values = MutableMapping[ir.Value, Value]
_MEASURED = 4  # of the candidates whose samples tie, this many are measured in full


class Match(NamedTuple):
    """A tensor of the file that a result equals. `candidate.gap` is that of all elements."""

    candidate: Candidate
    is_narrow: bool  # a type coarser than float32 had a part in either


class Follower:
    """The pairs so far, by the module's tensors, and what its other tensors are when made from those."""

    def __init__(self, original: ModuleTrace, converted: Trace, least_unit: float) -> None:
        self.original, self.converted, self._least_unit = original, converted, least_unit
        self.candidates = Candidates(converted)
        self.pairs: dict[ir.Value, Candidate] = {}
        self.taken: set[ir.Value] = set()  # the file's tensors among them
        self._keys: dict[ir.Value, object] = {}  # in the store
        self._latest: dict[
            ir.Value, Value
        ] = {}  # not in the store yet, since a pair will replace most of them
        self._frontier: dict[ir.Value, int] = {}  # see `frontier`

    def __contains__(self, value: object) -> bool:
        return value in self._keys

    def __getitem__(self, value: ir.Value) -> Value:
        if value in self._latest:
            return self._latest[value]
        return self.original.store[self._keys[value]] if value in self._keys else self.original[value]

    def keep(self, value: ir.Value, data: Value) -> None:
        """Sets what the ops that read a tensor get."""
        self._keys[value], self._latest[value] = object(), data

    def forget(self, values: Iterable[ir.Value]) -> None:
        """Drops those of these tensors that have no pair, so that they are made again."""
        for value in values:
            if value not in self.pairs:
                self._keys.pop(value, None)
                self._latest.pop(value, None)

    def pair(self, value: ir.Value, candidate: Candidate) -> None:
        """Records a pair. The file's tensor replaces the module's, if it was computed and has its shape."""
        self.pairs[value] = candidate
        self.taken.add(candidate.value)
        shape, layout = self.converted.store.shape_of(candidate.value), candidate.view.layout
        if shape is not None and shape == (
            layout.converted if layout else self.original.store.shape_of(value)
        ):
            self._keys[value] = candidate.value
            self._latest.pop(value, None)
            if not candidate.view.is_plain:
                self.keep(value, self.candidates.data(candidate))

    def compute(self, node: ir.Node) -> bool:
        """Makes a node's results that have no pair. Returns false if they had to be the recorded ones."""
        made = self.run(node, {})
        while self._latest:
            value, data = self._latest.popitem()
            self.original.store[self._keys[value]] = data
        for at, value in enumerate(node.outputs):
            self._frontier[value] = max(map(self.frontier, filter(None, node.inputs)), default=-1)
            if value not in self.pairs:
                self.keep(value, made[at] if made else self.original[value])
        return made is not None

    def run(self, node: ir.Node, values: Mapping[ir.Value, Value]) -> list[Value] | None:
        """Returns a node's results, with `values` in place of some tensors. None if it cannot run on them."""
        inputs = [values[x] if x in values else self[x] for x in node.inputs if x]
        try:
            return traced_call(node).replay(inputs)
        except ReplayError:
            return None

    def run_ahead(self, value: ir.Value, values: Values) -> None:
        """Adds to `values` a tensor whose turn has not come, and what it is made from."""
        graph = self.original.graph
        known = ChainMap[ir.Value, object](values, self._keys)
        for node in () if value in known else graph.behind(value, known).nodes:
            if node not in graph.folded and (made := self.run(node, values)):
                values.update({x: data for x, data in zip(node.outputs, made, strict=True) if x not in known})

    def frontier(self, value: ir.Value) -> int:
        """Returns the place among the file's nodes of the latest paired tensor that this one comes from."""
        if value not in self.pairs:
            return self._frontier.get(value, -1)
        return self.place(self.pairs[value].value)

    def place(self, held: ir.Value) -> int:
        """Returns the place of the file's node that makes a tensor, and -1 for an input."""
        producer = held.producer()
        return self.converted.graph.order.get(producer, -1) if producer else -1

    def options(self, data: Value, after: int) -> list[Candidate]:
        """Returns the candidates for a result that have no pair yet, and come after a place in the file."""
        return [x for x in self.candidates.holding(data, after) if x.value not in self.taken]

    def match(self, value: ir.Value, data: Value, options: list[Candidate]) -> Match | None:
        """Returns the option that equals a result. Among equals it is the first that has the result's shape."""
        least = min((x.gap for x in options), default=math.inf)
        if least > thresholds.RELATED_MAX_GAP:
            return None
        tied = [x for x in options if x.gap <= thresholds.TWIN_TIE_FACTOR * least + thresholds.TWIN_TIE_GAP]
        matches = []
        for option in sorted(tied, key=lambda x: x.view.layout is not None)[:_MEASURED]:
            unit = self.unit(value, option.value)
            if option.gap > thresholds.TWIN_TIE_FACTOR * pair_gap(unit):
                continue
            measured = gap(data, self.candidates.data(option))
            if measured <= pair_gap(unit):
                matches.append(Match(option._replace(gap=measured), unit > FLOAT32_UNIT))
            if matches and (unit <= FLOAT32_UNIT or not measured):
                break
        return min(matches, key=lambda match: match.candidate.gap, default=None)

    def unit(self, value: ir.Value, held: ir.Value) -> float:
        """Returns the unit of the coarsest type on the way from the paired tensors to these two."""
        before = self.original.graph.behind(value, self.pairs).nodes
        after = self.converted.graph.behind(held, self.taken).nodes
        return max(self._least_unit, coarsest_unit([*before, *after]))
