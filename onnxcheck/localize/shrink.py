"""Drops nodes from a specimen until none can go without losing the symptom."""

from collections.abc import Callable, Iterator, Set

from onnxcheck.localize.specimen import Specimen
from onnxcheck.localize.trial import Trials

Move = Callable[[Specimen, Set[str]], Specimen | None]


def fewer_nodes(specimen: Specimen, trials: Trials) -> Iterator[Specimen]:
    """Yields ever smaller specimens, so that the caller has the best so far when time runs out."""
    # Cutting keeps every value as it was. Bypassing changes them, but reaches nodes between two culprits.
    moves: list[Move] = [trials.cut, Specimen.bypass]
    while True:
        before = specimen
        for move in moves:
            for specimen in _halving(specimen, move, trials):  # noqa: B020 (each result is the next start)
                yield specimen
        if specimen is before:
            return


def _halving(specimen: Specimen, move: Move, trials: Trials) -> Iterator[Specimen]:
    size = len(specimen.nodes)
    while size > 1:
        size = (min(size, len(specimen.nodes)) + 1) // 2
        names = specimen.names
        for start in reversed(range(0, len(names), size)):
            dropped = set(names[start : start + size])
            if dropped.issuperset(specimen.names):
                continue
            smaller = move(specimen, dropped)
            if smaller and len(smaller.nodes) < len(specimen.nodes) and trials.shows(smaller):
                yield (specimen := smaller)
