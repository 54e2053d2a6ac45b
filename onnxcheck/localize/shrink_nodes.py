"""Drops nodes from a submodel until none can go without losing the fault."""

from collections.abc import Callable, Iterator, Set

from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Submodel

#: Removes the named nodes in one way or another. Returns None if it cannot.
Move = Callable[[Submodel, Set[str]], Submodel | None]


def fewer_nodes(submodel: Submodel, predicate: Predicate) -> Iterator[Submodel]:
    """Yields ever smaller submodels, so that the caller has the best so far when time runs out."""
    # Cutting keeps every value as it was. Bypassing changes them, but reaches nodes between two culprits.
    moves: list[Move] = [predicate.cut, Submodel.bypass]
    before = None
    while submodel is not before:
        before = submodel
        for move in moves:
            for smaller in _halving(submodel, move, predicate):
                submodel = smaller
                yield submodel


def _halving(submodel: Submodel, move: Move, predicate: Predicate) -> Iterator[Submodel]:
    """Tries to drop each half of the nodes, then each quarter, and so on down to each node."""
    size = len(submodel.nodes)
    while size > 1:
        size = (min(size, len(submodel.nodes)) + 1) // 2
        names = submodel.names
        for start in reversed(range(0, len(names), size)):
            dropped = set(names[start : start + size])
            if dropped.issuperset(submodel.names):
                continue
            smaller = move(submodel, dropped)
            if smaller and len(smaller.nodes) < len(submodel.nodes) and predicate.shows(smaller):
                submodel = smaller
                yield submodel
