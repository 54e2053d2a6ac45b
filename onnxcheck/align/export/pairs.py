"""Pairs the tensors of a module with those of its export, in the module's order, by their values alone.

Each result of the module's ops, computed from the file's values (`following`), gets the first of these:

1. The tensor of the file that it equals.
2. One that differs, if what follows proves the pair (`proof`): the closest, or its pair on the example.
3. None. Then it was folded into its neighbours, and its site grows.

A large fault leaves nothing close, and all that follows unpaired. Then the nearest tensors are put to the proof.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Twin
from onnxcheck.align.export.candidates import Candidate
from onnxcheck.align.export.cuts import needed_nodes, possible_cuts
from onnxcheck.align.export.following import Follower, Match
from onnxcheck.align.export.likeness import FLOAT32_UNIT, gap, is_telling, pair_gap, picks_the_same
from onnxcheck.align.export.proof import Evidence, evidence
from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.align.trace import Trace
from onnxcheck.align.twins import is_same_kind, retyped_twin
from onnxcheck.graph.region import name_of
from onnxcheck.graph.traced import traced_call
from onnxcheck.numerics.differences import sample_of


@dataclass(frozen=True)
class Pairs:
    """The twins of the file's tensors. `settled` are those whose sites have proved right, each with its gap."""

    twins: dict[ir.Value, Twin]
    settled: dict[ir.Value, float]


def find_pairs(
    original: ModuleTrace,
    converted: Trace,
    fixed: Mapping[ir.Value, Twin],
    guesses: Mapping[str, ir.Value],
    least_unit: float,
) -> Pairs:
    """Returns the pairs of two traces.

    `fixed` has those that hold whatever their values. `guesses` are the file's tensors that the module's, by
    their names, had on the example. `least_unit` is that of the type in which the backend computes float32.
    """
    return _Pairer(Follower(original, converted, least_unit), fixed, guesses).run()


class _Pairer:
    """Takes the steps that the module lists."""

    def __init__(
        self, follower: Follower, fixed: Mapping[ir.Value, Twin], guesses: Mapping[str, ir.Value]
    ) -> None:
        self._follower, self._trace, self._guesses = follower, follower.original, guesses
        self._fixed = {twin.original: Candidate(held, twin.view) for held, twin in fixed.items()}
        self._reserved = set(fixed)
        self._nodes = needed_nodes(self._trace)
        self._cuts = possible_cuts(self._trace, self._nodes)
        self._settled: dict[ir.Value, float] = {}
        self._lost: dict[ir.Value, int] = {}  # of an unpaired tensor: the ops in a row that have had no pair
        self._forced: set[ir.Value] = set()  # unpaired, and not what the ops would make of the paired tensors
        self._tried: set[ir.Value] = set()

    def run(self) -> Pairs:
        """Goes through the ops, and back to where a large fault turns out to be."""
        follower, at = self._follower, 0
        for value in self._trace.inputs.values():
            follower.keep(value, self._trace[value])
            if value in self._fixed:
                follower.pair(value, self._fixed[value])
        while at < len(self._nodes):
            node, at = self._nodes[at], at + 1
            if recovered := self._visit(node):
                at = self._nodes.index(recovered) + 1
                follower.forget(value for later in self._nodes[at:] for value in later.outputs)
        pairs = self._fixed | follower.pairs
        return Pairs({x.value: Twin(value, x.view) for value, x in pairs.items()}, self._settled)

    def _visit(self, node: ir.Node) -> ir.Node | None:
        """Pairs a node's results. Returns an earlier node if that got a pair instead, so the run resumes there."""
        follower, call = self._follower, traced_call(node)
        unpaired = [value for value in node.outputs if value not in follower.pairs]
        if not unpaired:
            return None
        inputs = [value for value in node.inputs if value and value not in follower.pairs]
        is_forced = not follower.compute(node) or call.draws or not self._forced.isdisjoint(inputs)
        lost = max((self._lost.get(value, 0) for value in inputs), default=0)
        for value in unpaired:
            (self._forced.add if is_forced else self._forced.discard)(value)
            self._lost[value] = lost + (value in self._cuts and not call.moves)
            if value not in self._cuts or self._pair(node, value):
                continue
            is_overdue = self._lost[value] > max(lost, thresholds.EXPORT_LOST_OPS)
            if (is_overdue or value in self._fixed) and (recovered := self._recover(value)):
                return recovered
            if value in self._fixed:
                follower.pair(value, self._fixed[value])
        return None

    def _pair(self, node: ir.Node, value: ir.Value) -> bool:
        follower, data = self._follower, self._follower[value]
        if value in self._fixed:
            options = [x for x in follower.candidates.holding(data) if x[:2] == self._fixed[value][:2]]
            return self._take(value, follower.match(value, data, options))
        options, guess = self._options(value), self._guess(value)
        guessed = [x for x in options if guess and x.value is guess.value]
        if guess and guessed and follower.unit(value, guess.value) > FLOAT32_UNIT:
            follower.pair(
                value, min(guessed, key=lambda x: x.gap)
            )  # other inputs may leave a narrow type's range
            return True
        if self._take(value, follower.match(value, data, options if is_telling(data) else guessed)):
            return True
        return (
            self._by_ties(node, value, options)
            or self._by_move(node, value)
            or self._by_proof(value, options, guess)
        )

    def _options(self, value: ir.Value) -> list[Candidate]:
        options = self._follower.options(self._follower[value], self._follower.frontier(value))
        return [x for x in options if x.value not in self._reserved]

    def _guess(self, value: ir.Value) -> Candidate | None:
        held = self._guesses.get(name_of(value))
        if held is None or held in self._follower.taken | self._reserved or not is_same_kind(value, held):
            return None
        return Candidate(held, retyped_twin(value, held).view)

    def _take(self, value: ir.Value, match: Match | None) -> bool:
        """Pairs two equal tensors. That settles their site, if it was tested on about the module's own values."""
        if match is None:
            return False
        recorded, held = self._trace[value], self._follower.candidates.data(match.candidate)
        is_tested = not match.is_narrow and value not in self._forced and is_telling(recorded)
        is_tested = is_tested and recorded.shape == held.shape
        if is_tested and gap(sample_of(recorded), sample_of(held)) <= thresholds.TWIN_MAX_GAP:
            self._settled[match.candidate.value] = match.candidate.gap
        self._follower.pair(value, match.candidate)
        return True

    def _by_ties(self, node: ir.Node, value: ir.Value, options: list[Candidate]) -> bool:
        """Pairs a result of a topk or a sort with one that has equal values in another order."""
        follower, source = self._follower, node.inputs[0] if node.inputs else None
        for option in options if source and traced_call(node).picked else ():
            held = follower.candidates.data(option)
            if source and picks_the_same(node, follower[source], follower[value], held):
                follower.pair(value, option)
                return True
        return False

    def _by_move(self, node: ir.Node, value: ir.Value) -> bool:
        """Hands a pair on to a result that equals it too, as after a fused Relu or a folded factor of nearly 1."""
        follower, graph = self._follower, self._trace.graph
        region = graph.behind(value, follower.pairs)
        if traced_call(node).moves or len(region.inputs) != 1 or value in self._forced:
            return False
        [source] = region.inputs
        if (
            source in self._fixed
            or source not in follower.pairs
            or not set(region.nodes) >= set(graph.readers[source])
        ):
            return False
        candidate = follower.pairs[source]
        if gap(follower[value], follower[source]) > pair_gap(follower.unit(value, candidate.value)):
            return False
        del follower.pairs[source]
        self._settled.pop(candidate.value, None)
        follower.pair(value, candidate)
        return True

    def _by_proof(self, value: ir.Value, options: list[Candidate], guess: Candidate | None) -> bool:
        follower = self._follower
        guessed = [x for x in options if guess and x.value is guess.value]
        related = [x for x in options if x.gap < thresholds.RELATED_MAX_GAP and is_telling(follower[value])]
        for group in (guessed, related):
            if not group:
                continue
            closest = min(group, key=lambda x: x.gap * (thresholds.STANDS_OUT_FACTOR if x.view.layout else 1))
            found = evidence(follower, value, closest, self._cuts)
            if found in (Evidence.PROVED, Evidence.LIKELY) or (found is Evidence.OPEN and group is guessed):
                follower.pair(value, closest)
                return True
        if guess and not guessed and follower.place(guess.value) > follower.frontier(value):
            follower.pair(value, guess)  # it has no value, or one of another size
            return True
        return False

    def _recover(self, lost: ir.Value) -> ir.Node | None:
        """Looks behind a tensor for the first that a proof can pair. Returns its node."""
        follower = self._follower
        for node in self._trace.graph.behind(lost, follower.pairs).nodes:
            for value in node.outputs:
                is_open = value in self._cuts and value in follower and value not in follower.pairs
                if is_open and value not in self._tried and value not in self._fixed:
                    self._tried.add(value)
                    if self._recover_at(value):
                        return node
        return None

    def _recover_at(self, value: ir.Value) -> bool:
        follower, options = self._follower, self._options(value)
        data, sources = follower[value], self._trace.graph.behind(value, follower.pairs).inputs
        # Where the file has dropped an op, its input stands in its place, and keeps its own pair.
        for source in (x for x in sources if x in follower.pairs and np.shape(follower[x]) == np.shape(data)):
            if follower[source].dtype == data.dtype and (
                evidence(follower, value, follower.pairs[source]._replace(gap=np.inf), self._cuts)
                is Evidence.PROVED
            ):
                follower.keep(value, follower[source])
                self._forced.add(value)
                self._lost[value] = 0
                return True
        plain = [
            x for x in options if not x.view.layout or x.view.layout.axes == tuple(sorted(x.view.layout.axes))
        ]
        closest = sorted(options, key=lambda x: x.gap)[: thresholds.MISSED_PAIR_OPTIONS // 2]
        for option in dict.fromkeys([*plain[: thresholds.MISSED_PAIR_TENSORS], *closest]):
            if evidence(follower, value, option, self._cuts) is Evidence.PROVED:
                follower.pair(value, option)
                return True
        return False
