"""Tests a pair whose values differ: it is true if the ops that follow agree with the file only when given its tensor.

A tensor of the module that equals none of the file's was folded away, or the file computes it wrongly. Only in
the second case does a tensor of the file stand in its place.
"""

import heapq
import math
from collections import ChainMap
from collections.abc import Container, Iterator
from enum import Enum, auto

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.export.candidates import Candidate
from onnxcheck.align.export.following import Follower, Values
from onnxcheck.align.export.likeness import gap, is_telling
from onnxcheck.backends.base import Value
from onnxcheck.graph.traced import traced_call

_MOST_NODES = 64  # that are looked at, with those that only move elements


class Evidence(Enum):
    """What the following ops say of a pair."""

    PROVED = auto()
    REFUTED = auto()  # they agree with the file as well or better without it
    LIKELY = auto()  # they decide nothing, as after a second fault, but no later result is closer to it
    OPEN = auto()


def evidence(
    follower: Follower, value: ir.Value, candidate: Candidate, cuts: Container[ir.Value]
) -> Evidence:
    """Runs the ops after a tensor twice, with and without the candidate in its place, until one of them decides."""
    without: Values = {}
    held = follower.candidates.data(candidate)
    with_it = ChainMap({value: held}, without)
    own_gap, has_rival = gap(follower[value], held), False
    after, is_moved_alike = follower.place(candidate.value), False

    def gap_to_file(result: ir.Value, data: Value, since: int) -> float:
        if result in follower.pairs or not is_telling(data):
            return math.inf
        match = follower.match(result, data, follower.options(data, since))
        return match.candidate.gap if match else math.inf

    for node in _following(follower, value, cuts):
        for other in filter(None, node.inputs):
            if other not in with_it:
                follower.run_ahead(other, without)
        changed, plain = follower.run(node, with_it), follower.run(node, without)
        if not (changed and plain):
            break
        for result, one, other in zip(node.outputs, changed, plain, strict=True):
            with_it[result], without[result] = one, other
            has_rival |= result in cuts and gap(other, held) < own_gap
            if result not in cuts or not gap(other, one):
                continue
            gained = gap_to_file(result, one, after)
            if traced_call(node).moves:  # which any tensor of the file would survive that is moved alike
                is_moved_alike |= gained < math.inf
                continue
            kept = gap_to_file(result, other, follower.frontier(value))
            if gained * thresholds.STANDS_OUT_FACTOR < kept:
                return Evidence.PROVED
            if kept < math.inf:
                is_no_worse = gained <= thresholds.TWIN_TIE_FACTOR * kept
                is_likely = is_moved_alike or candidate.gap <= thresholds.TWIN_MAX_GAP
                return Evidence.PROVED if is_likely and is_no_worse else Evidence.REFUTED
    if is_moved_alike and candidate.gap < thresholds.RELATED_MAX_GAP:
        return Evidence.PROVED
    return Evidence.LIKELY if own_gap < thresholds.GROSS_ERROR and not has_rival else Evidence.OPEN


def _following(follower: Follower, value: ir.Value, cuts: Container[ir.Value]) -> Iterator[ir.Node]:
    """Yields the first ops that depend on a tensor, in their order."""
    graph, seen, computing = follower.original.graph, set[ir.Node](), 0
    waiting = [(graph.order[node], node) for node in graph.readers.get(value, ())]
    while waiting and computing < thresholds.EXPORT_PROOF_OPS and len(seen) < _MOST_NODES:
        _, node = heapq.heappop(waiting)
        if node in seen:
            continue
        seen.add(node)
        yield node
        computing += not traced_call(node).moves and any(result in cuts for result in node.outputs)
        for reader in {x for result in node.outputs for x in graph.readers.get(result, ())}:
            heapq.heappush(waiting, (graph.order[reader], reader))
