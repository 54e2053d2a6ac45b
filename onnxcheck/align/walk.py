"""Goes through the converted model node by node, and pairs its tensors with the original's.

A paired tensor is replaced by the original's, so each site starts from exact inputs and shows only its own
error. That also keeps the values close enough to be recognised, however far the two models drift apart.
"""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.align.control_flow import own_name
from onnxcheck.align.matching import Likeness, Option, same_folding, same_op, same_settings
from onnxcheck.align.narrowing import NarrowType, lost, types_in
from onnxcheck.align.trace import Trace, draws
from onnxcheck.align.views import View, grid_of
from onnxcheck.backends.base import Value
from onnxcheck.backends.worker import Failure
from onnxcheck.graph.region import Region, operands, subgraphs
from onnxcheck.numerics.distance import distance

# Gaps up to which two tensors are the same on their values alone. They decide no finding: a site that is
# paired wrongly is paired again, and one that is not paired only grows.
_CLOSE = 1e-4  # a hundred times a float32 MatMul's rounding
_CLOSE_UNITS = 16  # at reduced precision
_RELATED = 0.3
CONVERTERS = ("Cast", "QuantizeLinear", "DequantizeLinear")
_RETYPING = (*CONVERTERS, "CastLike")


class Twin(NamedTuple):
    original: ir.Value
    view: View


@dataclass(frozen=True, eq=False)
class Site:
    """The nodes that make one tensor from tensors paired earlier, in each model."""

    original: Region
    converted: Region
    view: View
    narrowed: NarrowType = field(default_factory=NarrowType)
    error: float = 0.0  # the `distance` of the results, given the same inputs
    failure: Failure | None = None
    copied: bool = False  # the same nodes on the same backend, or a random op: it did not need to run


@dataclass
class Guidance:
    """What earlier walks have shown about the converted model's tensors."""

    fixed: dict[ir.Value, Twin]  # paired whatever their values: inputs, outputs and proven pairs
    doubted: dict[ir.Value, float] = field(default_factory=dict)  # paired only by value, within this gap


class Walk:
    def __init__(self, original: Trace, converted: Trace, guidance: Guidance) -> None:
        self.original, self.converted, self.guidance = original, converted, guidance
        self.likeness, self.store = Likeness(original), original.store
        self.twins = {x: guidance.fixed[x] for x in converted.inputs.values()}
        self.sites: dict[ir.Value, Site] = {}
        self._cuts = {twin.original for twin in self.twins.values()}
        # For a tensor that is not paired: the paired ones that it comes from, and what its nodes met.
        self._sources: dict[ir.Value, dict[ir.Value, None]] = {}
        self._types: dict[ir.Value, set[NarrowType]] = {}
        self._failures: dict[ir.Value, Failure] = {}
        self._keys: dict[ir.Value, object] = {}  # of each result in the store
        self._original_types = types_in(original.order)
        self._has_codes = any(node.op_type == "QuantizeLinear" for node in original.nodes)
        self._same_backend = original.worker.spec == converted.worker.spec
        self._reserved = {
            twin.original
            for value, twin in guidance.fixed.items()
            if value not in self.twins and not original.readers.get(twin.original)
        }

    def go(self, nodes: Iterable[ir.Node]) -> "Walk":
        for node in nodes:
            self._step(node)
        return self

    def assuming(self, value: ir.Value, twin: Twin) -> "Walk":
        """A copy in which this pair holds too."""
        trial = copy.copy(self)
        for name in ("twins", "sites", "_cuts", "_sources", "_types", "_failures", "_keys"):
            setattr(trial, name, getattr(self, name).copy())
        trial.twins[value] = twin
        trial._cuts.add(twin.original)
        return trial

    def given(self, value: ir.Value) -> Value:
        """What the converted model's nodes get for this tensor."""
        if (twin := self.twins.get(value)) is None:
            return self.store[self._keys[value]]
        data = twin.view.encode(right := self.original[twin.original])
        if value in self._keys and not twin.view.grid and twin.view.alters(right):
            # Converters clamp masks such as -3e38, and an infinity here would be of our making.
            own = self.store[self._keys[value]]
            return np.where(np.isinf(data), own, data) if own.shape == data.shape else data
        return data

    def inputs(self, site: Site) -> dict[ir.Value, Value]:
        """What the original's nodes get: their own inputs, but for what the converted model cannot hold."""
        return {value: self.original[value] for value in site.original.inputs} | self._altered(site)

    def had_altered_inputs(self, site: Site) -> bool:
        return site in self.store

    def results(self, site: Site) -> tuple[Value, Value]:
        """The original's result and the converted one's, in the original's terms."""
        [output], [value] = site.original.outputs, site.converted.outputs
        expected = self.store[site] if site in self.store else self.original[output]
        return expected, expected if site.copied else site.view.decode(self.store[self._keys[value]])

    def options(self, value: ir.Value) -> list[Option]:
        """The original's tensors that one which is not paired could be, by its place and shape."""
        sources = [self.twins[source].original for source in self._sources[value]]
        among = [x for x in self.likeness.downstream(sources) if x not in sources and x not in self._reserved]
        data = self.store[self._keys[value]] if value in self._keys else None
        return list(self.likeness.options(data, grid_of(value), among))

    def _step(self, node: ir.Node) -> None:
        inputs, outputs = self.converted.variables(node), self.converted.results(node)
        region, peers = self.converted.carve([node], outputs), self._peers(node)
        sources = {
            x: None for value in inputs for x in ([value] if value in self.twins else self._sources[value])
        }
        pending = [value for value in inputs if value not in self.twins]
        types = types_in(region.nodes).union(*(self._types[value] for value in pending))
        for value in outputs:
            self._sources[value], self._types[value] = sources, types
            for known in (self.twins, self.sites, self._failures, self._keys):
                known.pop(value, None)
        if copies := self._copies(node, peers):
            for value, twin in copies.items():
                self._pair(value, twin, copied=True)
            return

        failures = (self._failures[value] for value in pending if value in self._failures)
        results = next(failures, None) or self.converted.run(region, self.given)
        for index, value in enumerate(outputs):
            if isinstance(results, Failure):
                self._failures[value] = results
            else:
                self.store[self._keys.setdefault(value, object())] = results[index]
        for value in outputs:
            if chosen := self.guidance.fixed.get(value) or self._choose(value, peers):
                self._pair(value, chosen)

    def _peers(self, node: ir.Node) -> list[ir.Node]:
        """The original's nodes with the same op that read the same tensors."""
        twins = [self.twins.get(value) for value in self.converted.variables(node)]
        if not twins or not all(twin and not twin.view.layout for twin in twins):
            return []
        inputs = [twin.original for twin in twins if twin]
        readers = self.original.readers.get(inputs[0], ())
        return [x for x in readers if same_op(x, node) and self.original.variables(x) == inputs]

    def _copies(self, node: ir.Node, peers: list[ir.Node]) -> dict[ir.Value, Twin]:
        """The pairs for a node whose results are known without running it."""
        outputs = self.converted.results(node)
        if draws(node):
            borrowed = self.converted.borrowed
            return {x: Twin(borrowed[x], _retyping(borrowed[x], x)) for x in outputs if x in borrowed}
        if not self._same_backend or any(
            x in self.guidance.doubted or self._is_premature(x) for x in outputs
        ):
            return {}
        for peer in sorted(peers, key=lambda x: (x.outputs[0] in self._cuts, x.name != node.name)):
            ours = self.original.results(peer)
            if self._is_copy(peer, node) and len(ours) == len(outputs):
                twins = {
                    value: Twin(other, _retyping(other, value))
                    for value, other in zip(outputs, ours, strict=True)
                }
                if all(self._may_pair(value, twin.original) for value, twin in twins.items()):
                    return twins
        return {}

    def _is_copy(self, peer: ir.Node, node: ir.Node) -> bool:
        if subgraphs(node) or self.original.opsets[node.domain] != self.converted.opsets[node.domain]:
            return False
        return same_settings(peer, node) and all(
            self.original.is_fixed(ours) and same_folding(ours, theirs)
            if self.converted.is_fixed(theirs)
            else not self.original.is_fixed(ours) and self.twins[theirs].view.is_plain
            for ours, theirs in zip(operands(peer), operands(node), strict=True)
        )

    def _may_pair(self, value: ir.Value, other: ir.Value) -> bool:
        if fixed := self.guidance.fixed.get(value):
            return fixed.original is other
        readers = self.converted.readers.get(value, [])
        # A node that was put after this one has taken over the name, and belongs to this site.
        heirs = [own_name(x) for x in readers[0].outputs] if len(readers) == 1 else []
        return other not in self._reserved and (
            own_name(other) not in heirs or own_name(other) == own_name(value)
        )

    def _is_premature(self, value: ir.Value) -> bool:
        """The quantisation of a result belongs to the site that makes it."""
        readers = {node.op_type for node in self.converted.readers.get(value, ())}
        return not self._has_codes and readers in ({"QuantizeLinear"}, {"DequantizeLinear"})

    def _choose(self, value: ir.Value, peers: list[ir.Node]) -> Twin | None:
        if self._is_premature(value):
            return None
        options, names, node = self.options(value), _names(value), value.producer()
        by_place = [x for peer in peers for x in peer.outputs[value.index() :][:1] if x.name]
        if (limit := self.guidance.doubted.get(value)) is None and by_place:
            options = [x for x in options if not x.view.layout]  # or a wrong Transpose would pass as a layout
        if node and node.op_type == "Cast" and node.inputs[0] in self.twins:
            # It equals its source, and so it would any later tensor that happens to.
            options = [x for x in options if (maker := x.original.producer()) and maker.op_type in _RETYPING]

        def rank(option: Option) -> tuple[bool, ...]:
            producer = option.original.producer()
            return (
                own_name(option.original) in names,
                not option.view.layout,
                option.original in by_place,
                bool(producer and node and same_op(producer, node)),
                option.original not in self._cuts,
            )

        hinted = [x for x in options if own_name(x.original) in names or x.original in by_place]
        telling = hinted + [x for x in options if self.likeness.is_telling(x.original)]
        least = min((x.gap for x in telling), default=math.inf)
        best = max((x for x in telling if x.gap <= 2 * least + 1e-7), key=rank, default=None)
        narrowed = lost(self._original_types, self._types[value])
        close = max(_CLOSE, min(_RELATED, _CLOSE_UNITS * narrowed.unit), limit or 0)
        twin = Twin(*best[:2]) if best and least <= close else None
        if not twin and limit is None and (hint := self._hint(value, hinted, by_place, names)):
            twin = Twin(*(best if best and least < min(_RELATED, hint.gap / 4) else hint)[:2])
        twin = twin and self._past_activation(twin)
        return twin if twin and self._may_pair(value, twin.original) else None

    def _past_activation(self, twin: Twin) -> Twin:
        """Quantisers leave a Relu or a Clip to the range of the codes, which then hold its result."""
        readers, grid = self.original.readers.get(twin.original, []), twin.view.grid
        if not grid or len(readers) != 1 or readers[0].op_type not in ("Relu", "Clip"):
            return twin
        before, after = self.original[twin.original], self.original[result := readers[0].outputs[0]]
        absorbed = not np.array_equal(before, after) and np.array_equal(grid.codes(before), grid.codes(after))
        return Twin(result, twin.view) if absorbed and result not in self._reserved else twin

    def _hint(
        self, value: ir.Value, hinted: list[Option], by_place: list[ir.Value], names: set[str]
    ) -> Option | None:
        """What the name says, or else the place. It may have another shape, or no value at all."""
        sources = [self.twins[source].original for source in self._sources[value]]
        free = [x for x in by_place if x not in self._cuts]
        named = [x for x in self.likeness.downstream(sources) if own_name(x) in names and x not in sources]
        for other in named[:1] or free * (len(free) == 1):
            unshaped = Option(other, _retyping(other, value), math.inf) if _same_kind(other, value) else None
            return min((x for x in hinted if x.original is other), key=_plainest, default=unshaped)
        return min((x for x in hinted if x.gap < _RELATED), key=_plainest, default=None)

    def _pair(self, value: ir.Value, twin: Twin, *, copied: bool = False) -> None:
        regions = self.original.cone(twin.original, self._cuts), self.converted.cone(value, self.twins)
        self.twins[value] = twin
        self._cuts.add(twin.original)
        if copied:
            self.sites[value] = Site(*regions, twin.view, copied=True)
            return
        read = types_in(regions[0].nodes)
        narrowed = lost(read, self._types[value]) if read else NarrowType()
        if failure := self._failures.get(value):
            self.sites[value] = Site(*regions, twin.view, narrowed, math.inf, failure)
            return
        expected, site = self.original[twin.original], Site(*regions, twin.view)
        if altered := self._altered(site):
            inputs = {x: self.original[x] for x in site.original.inputs} | altered
            again = self.original.run(site.original, inputs.__getitem__)
            expected = expected if isinstance(again, Failure) else again[0]
        error = distance(expected, twin.view.decode(self.store[self._keys[value]]))
        self.sites[value] = site = Site(*regions, twin.view, narrowed, error)
        if altered:
            self.store[site] = expected

    def _altered(self, site: Site) -> dict[ir.Value, Value]:
        """The inputs that arrive quantised, clipped or overflowed, which is the error of the sites that made them."""
        twins = {value: self.twins[value] for value in site.converted.inputs}
        return {
            other: view.decode(self.given(value))
            for value, (other, view) in twins.items()
            if other in site.original.inputs and view.alters(self.original[other])
        }


def _names(value: ir.Value) -> set[str]:
    """Its own, and those that it had before it was quantised or cast."""
    names = {own_name(value), own_name(value).removesuffix("_quantized")}
    node = value.producer()
    return names | _names(node.inputs[0]) if node and node.op_type in CONVERTERS and node.inputs[0] else names


def _plainest(option: Option) -> float:
    return option.gap / (1 if option.view.layout else 4)


def _same_kind(original: ir.Value, converted: ir.Value) -> bool:
    ours, theirs = original.dtype, converted.dtype
    return (
        not (ours and theirs) or ours == theirs or (ours.is_floating_point() and theirs.is_floating_point())
    )


def _retyping(original: ir.Value, converted: ir.Value) -> View:
    if isinstance(original.type, ir.TensorType) and isinstance(converted.type, ir.TensorType):
        return View(original.type.dtype.numpy(), converted.type.dtype.numpy())
    return View()
