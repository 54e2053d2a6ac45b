"""Drops nodes from a submodel until none can go without losing the symptom."""

from collections.abc import Callable, Iterator, Set

from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Submodel

Move = Callable[[Submodel, Set[str]], Submodel | None]


def fewer_nodes(submodel: Submodel, predicate: Predicate) -> Iterator[Submodel]:
    """Yields ever smaller submodels, so that the caller has the best so far when time runs out."""
    # Cutting keeps every value as it was. Bypassing changes them, but reaches nodes between two culprits.
    moves: list[Move] = [predicate.cut, Submodel.bypass]
    while True:
        before = submodel
        for move in moves:
            for submodel in _halving(submodel, move, predicate):  # noqa: B020 (each result is the next start)
                yield submodel
        if submodel is before:
            return


def _halving(submodel: Submodel, move: Move, predicate: Predicate) -> Iterator[Submodel]:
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
                yield (submodel := smaller)
