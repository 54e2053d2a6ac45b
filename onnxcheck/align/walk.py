"""Goes through the converted model node by node, and pairs its tensors with the original's.

A paired tensor is replaced by the original's, so each site starts from exact inputs and shows only its own
error. That also keeps the values close enough to be recognised, however far the two models drift apart.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Site, Twin
from onnxcheck.align.flat_graph import results
from onnxcheck.align.narrowing import CONVERTERS, NarrowType, lost, narrow_float, requantized, types_in
from onnxcheck.align.sameness import same_op
from onnxcheck.align.trace import Trace
from onnxcheck.align.twins import Clues, Guidance, TwinChooser
from onnxcheck.backends.outcome import Failure


class _History(NamedTuple):
    """How a converted tensor came about since the last paired ones."""

    sources: tuple[ir.Value, ...]  # those paired tensors
    types: set[NarrowType]  # that its nodes read or made
    failure: Failure | None = None  # of the first of them that could not run


@dataclass(eq=False)
class Walk:
    """An alignment in the making, with what is needed to take it further."""

    alignment: Alignment
    chooser: TwinChooser
    taken: set[ir.Value]  # the original's tensors that have a twin; its sites are cut at them
    histories: dict[ir.Value, _History] = field(default_factory=dict)

    @classmethod
    def before(cls, original: Trace, converted: Trace, guidance: Guidance) -> "Walk":
        """Returns a walk that has visited no node yet."""
        twins = {value: guidance.fixed[value] for value in converted.inputs.values()}
        taken = {twin.original for twin in twins.values()}
        return cls(Alignment(original, converted, twins), TwinChooser(original, converted, guidance), taken)

    @classmethod
    def through(cls, original: Trace, converted: Trace, guidance: Guidance) -> "Walk":
        """Walks the whole converted model."""
        walk = cls.before(original, converted, guidance)
        walk.visit(converted.graph.nodes)
        return walk

    def visit(self, nodes: Iterable[ir.Node]) -> None:
        """Runs each of these converted nodes, and pairs its outputs where it can."""
        for node in nodes:
            self._step(node)

    def accept(self, value: ir.Value, twin: Twin, error: float) -> None:
        """Pairs a tensor whose site is known to be right, without running that."""
        self.alignment.sites[value] = replace(self._pair(value, twin), copied=True, error=error)

    def copy(self) -> "Walk":
        """Returns a walk that can try other pairs without changing this one."""
        return Walk(self.alignment.copy(), self.chooser, set(self.taken), dict(self.histories))

    def assuming(self, value: ir.Value, twin: Twin) -> "Walk":
        """Returns a copy in which this pair holds too."""
        copy = self.copy()
        copy.alignment.twins[value] = twin
        copy.taken.add(twin.original)
        return copy

    def revisit(self, node: ir.Node) -> None:
        """Undoes the pairs of a node's outputs, and visits it again."""
        for value in results(node):
            self.alignment.forget(value)
        self.taken = {twin.original for twin in self.alignment.twins.values()}
        self._step(node)

    def clues(self, value: ir.Value, peers: Sequence[ir.Node] = ()) -> Clues:
        """Gathers what is known of a tensor whose node has been visited."""
        alignment, history, node = self.alignment, self.histories[value], value.producer()
        source = node.inputs[0] if node and node.op_type in CONVERTERS else None
        return Clues(
            value,
            data=alignment.computed(value) if value in alignment.keys else None,
            sources=[
                alignment.twins[source].original for source in history.sources if source in alignment.twins
            ],
            types=history.types,
            peers=peers,
            only_casts_a_twin=bool(source and self._twin_behind(source)),
        )

    def _step(self, node: ir.Node) -> None:
        alignment, converted = self.alignment, self.alignment.converted
        inputs, outputs = converted.graph.variables(node), results(node)
        region, peers = converted.graph.carve([node], outputs), self._peers(node)
        history = self._history_after(inputs, types_in(region.nodes))
        for value in outputs:
            self.histories[value] = history
            alignment.forget(value)

        reads_plain = all(x in alignment.twins and alignment.twins[x].view.is_plain for x in inputs)
        if copies := self.chooser.without_running(node, peers, reads_plain, self.taken):
            for value, twin in copies.items():
                self.histories[value] = history._replace(failure=None)
                alignment.sites[value] = replace(self._pair(value, twin), copied=True)
            return

        outcome = history.failure or converted.runner.run(region, alignment.given)
        for index, value in enumerate(outputs):
            if isinstance(outcome, Failure):
                self.histories[value] = history._replace(failure=outcome)
            else:
                alignment.remember(value, outcome[index])
        for value in outputs:
            if chosen := self.chooser.choose(self.clues(value, peers), self.taken):
                alignment.sites[value] = self._measured(self._pair(value, chosen), value)

    def _history_after(self, inputs: Sequence[ir.Value], own_types: set[NarrowType]) -> _History:
        sources: dict[ir.Value, None] = {}
        types, failure = set(own_types), None
        for value in inputs:
            if value in self.alignment.twins:
                sources[value] = None
            else:
                earlier = self.histories[value]
                sources |= dict.fromkeys(earlier.sources)
                types |= earlier.types
                failure = failure or earlier.failure
        return _History(tuple(sources), types, failure)

    def _peers(self, node: ir.Node) -> list[ir.Node]:
        """Returns the original's nodes that have this node's op and read the twins of its inputs."""
        original, converted = self.alignment.original.graph, self.alignment.converted.graph
        twins = [self._twin_behind(value) for value in converted.variables(node)]
        if not twins or not all(twin and not twin.view.layout for twin in twins):
            return []
        inputs = [twin.original for twin in twins if twin]
        readers = original.readers.get(inputs[0], ())
        return [x for x in readers if same_op(x, node) and original.variables(x) == inputs]

    def _twin_behind(self, value: ir.Value) -> Twin | None:
        """Returns a tensor's twin, or else that of the tensor which it only narrows or widens."""
        node = value.producer()
        if value in self.alignment.twins or not (node and node.op_type in CONVERTERS and node.inputs[0]):
            return self.alignment.twins.get(value)
        return self._twin_behind(node.inputs[0])

    def _pair(self, value: ir.Value, twin: Twin) -> Site:
        """Records a pair, and returns the site that ends in it."""
        alignment = self.alignment
        original = alignment.original.graph.behind(twin.original, self.taken)
        converted = alignment.converted.graph.behind(value, alignment.twins)
        alignment.twins[value] = twin
        self.taken.add(twin.original)
        return Site(original, converted, twin.view)

    def _measured(self, site: Site, value: ir.Value) -> Site:
        """Adds to a site the type that it was narrowed to, and its error."""
        alignment, history = self.alignment, self.histories[value]
        original_types = types_in(site.original.nodes)
        narrowed = lost(original_types, history.types) if original_types else NarrowType()
        narrowed = narrowed or requantized(site.original, site.converted)
        site = replace(
            site, narrowed=narrowed, unit=max(narrowed, narrow_float(history.types | original_types)).unit
        )
        if history.failure:
            return replace(site, error=math.inf, failure=history.failure)
        return replace(site, error=alignment.error_of(site))
