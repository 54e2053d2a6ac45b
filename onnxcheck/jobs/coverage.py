"""Keeps which branches the samples of a job have taken and which sizes they have had, and names the rest."""

from collections.abc import Iterable, Sequence
from functools import cache

import onnx_ir as ir

from onnxcheck.findings import Note
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.verdict import Gap
from onnxcheck.search.aims import Aim, Way, aim_at_way, ways_in
from onnxcheck.search.space import Feeds, InputSpace, free_axes

_WORDS = {"then_branch": "the then branch", "else_branch": "the else branch", "body": "the body"}
_SHOWN = 4


class Coverage:
    """What has run of one model, or of an original and a converted one."""

    def __init__(self, models: Sequence[Loaded | None], space: InputSpace) -> None:
        """An original that is no graph is None among `models`."""
        self.space = space
        #: The ways that no sample has taken, each with its If or Loop.
        self.untaken = {
            way: node for side, x in enumerate(models) if x for way, node in ways_in(x.model, side)
        }
        self._aim_at = cache(aim_at_way)
        self._sizes: dict[str, set[int]] = {}

    def add_ways(self, ways: Iterable[Way]) -> None:
        """Takes ways that a sample has gone."""
        for way in ways:
            self.untaken.pop(way, None)

    def add_sizes(self, feeds: Feeds) -> None:
        """Takes the sizes of inputs that both sides have run."""
        for axis in free_axes(self.space.signature, feeds):
            self._sizes.setdefault(axis.name, set()).add(axis.size_in(feeds))

    @property
    def has_varied_sizes(self) -> bool:
        """Whether every free axis has had two sizes."""
        return all(len(sizes) > 1 for sizes in self._sizes.values())

    def aims(self) -> list[Aim]:
        """Returns an aim for each way that is left."""
        return [aim for way, node in self.untaken.items() if (aim := self._aim_at(way, node))]

    def nodes_in(self, way: Way, node: ir.Node) -> list[str]:
        """Returns the names of the nodes that a way of this If or Loop leads to."""
        return [name_of(inner) for inner in node.attributes[way.attribute].as_graph().all_nodes()]

    def record_in(self, ledger: Ledger) -> None:
        """Names the outermost ways that never ran, and the axes that had one size only."""
        inner = {(way.side, name) for way, node in self.untaken.items() for name in self.nodes_in(way, node)}
        outermost = {way: node for way, node in self.untaken.items() if (way.side, way.node) not in inner}
        names = []
        for way, node in outermost.items():
            owner = "the converted model's " if way.side else ""
            names.append(f"{_WORDS[way.attribute]} of {owner}{node.op_type} {way.node!r}")
            nodes = [] if way.side else [way.node, *self.nodes_in(way, node)]
            ledger.note(Note(kind="unexercised", message=f"{names[-1]} never ran", nodes=nodes))
        if names:
            ledger.leave_out(Gap(_some(names)))
        if single := [f"{name} = {min(sizes)}" for name, sizes in self._sizes.items() if len(sizes) == 1]:
            ledger.leave_out(Gap(f"sizes other than {_some(single)}"))


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:_SHOWN]) + (f" and {len(items) - _SHOWN} more" if items[_SHOWN:] else "")
