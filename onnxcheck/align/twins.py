"""Chooses the twin of one converted tensor, by its values, its name and its place in the graph."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Twin
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.flat_graph import results
from onnxcheck.align.matching import Matcher, Option
from onnxcheck.align.narrowing import CONVERTERS, NarrowType, is_quantizing, lost, narrow_float, types_in
from onnxcheck.align.sameness import draws, same_folding, same_op, same_settings
from onnxcheck.align.trace import Trace
from onnxcheck.align.views import View, grid_of, may_be_float
from onnxcheck.backends.base import Value
from onnxcheck.graph.region import operands, subgraphs

_RETYPING = (*CONVERTERS, "CastLike")


@dataclass
class Guidance:
    """What the signatures and earlier walks have shown about the converted model's tensors."""

    fixed: dict[ir.Value, Twin]  # paired whatever their values: inputs, outputs and proven pairs
    doubted: dict[ir.Value, float] = field(default_factory=dict)  # paired only by value, within this gap
    unpaired: set[ir.Value] = field(default_factory=set)  # those whose pairs have proved false


@dataclass(frozen=True)
class Clues:
    """What a walk knows of a converted tensor that has no twin yet."""

    value: ir.Value
    data: Value  # None if its node could not run
    sources: list[ir.Value]  # the twins of the paired tensors that it comes from
    types: set[NarrowType]  # those that it passed through on the way
    peers: Sequence[ir.Node] = ()  # the original's nodes with its node's op, which read the same tensors
    only_casts_a_twin: bool = False  # or only quantises one


class TwinChooser:
    """Says which of the original's tensors a converted one stands for. `taken` are those paired so far."""

    def __init__(self, original: Trace, converted: Trace, guidance: Guidance) -> None:
        self._original, self._converted, self._guidance = original, converted, guidance
        self.matcher = Matcher(original)
        self._original_types = types_in(original.graph.order)
        self._original_has_codes = any(map(is_quantizing, original.graph.order))
        self._same_backend = original.runner.worker.spec == converted.runner.worker.spec
        # An output that no node reads belongs to the converted model's output alone.
        inputs = set(converted.inputs.values())
        self._reserved = {
            twin.original
            for value, twin in guidance.fixed.items()
            if value not in inputs and not original.graph.readers.get(twin.original)
        }

    def without_running(
        self, node: ir.Node, peers: Sequence[ir.Node], reads_plain: bool, taken: Container[ir.Value]
    ) -> dict[ir.Value, Twin]:
        """Returns the twins of a node's outputs if it is random, or ran as an exact copy of one of its peers.

        `reads_plain` says that it gets its inputs in the original's type and layout.
        """
        outputs = results(node)
        if draws(node):
            borrowed = self._converted.borrowed
            return {x: retyped_twin(borrowed[x], x) for x in outputs if x in borrowed}
        if not (self._same_backend and reads_plain and all(x in self._converted for x in outputs)):
            return {}
        if any(x in self._guidance.doubted or self._stays_inside(x) for x in outputs):
            return {}
        for peer in sorted(peers, key=lambda x: (x.outputs[0] in taken, x.name != node.name)):
            has_same_outputs = [x.index() for x in results(peer)] == [x.index() for x in outputs]
            if has_same_outputs and self._is_copy(peer, node):
                twins = {x: retyped_twin(y, x) for x, y in zip(outputs, results(peer), strict=True)}
                if all(self._may_pair(value, twin.original) for value, twin in twins.items()):
                    return twins
        return {}

    def options(self, clues: Clues) -> list[Option]:
        """Returns the original's tensors that could be the twin, by their place and shape."""
        following = self.matcher.downstream(clues.sources)
        among = [x for x in following if x not in clues.sources and x not in self._reserved]
        return list(self.matcher.options(clues.data, grid_of(clues.value), among))

    def choose(self, clues: Clues, taken: Container[ir.Value]) -> Twin | None:
        """Returns the twin of a tensor, or None to leave it inside a larger site.

        Close values decide. Where none are close, the tensor may be the faulty one, so a name or a place does.
        """
        value = clues.value
        if value in self._guidance.fixed:
            return self._guidance.fixed[value]
        if self._stays_inside(value):
            return None
        hints = _Hints(clues)
        options = self._plausible(clues, hints)
        hinted = [x for x in options if hints.point_at(x.original)]
        telling = hinted + [x for x in options if self.matcher.is_telling(x.original)]
        least = min((x.gap for x in telling), default=math.inf)
        tied = [x for x in telling if x.gap <= thresholds.TWIN_TIE_FACTOR * least + thresholds.TWIN_TIE_GAP]
        closest = max(tied, key=lambda x: hints.rank(x, taken), default=None)

        chosen = closest if least <= self._close_gap(clues) else None
        if not chosen and value not in self._guidance.doubted:
            chosen = self._by_hint(clues, hints, hinted, taken)
            if chosen and least < min(thresholds.RELATED_MAX_GAP, chosen.gap / thresholds.STANDS_OUT_FACTOR):
                chosen = closest
        if not chosen:
            return None
        twin = self._past_activation(Twin(chosen.original, chosen.view))
        return twin if self._may_pair(value, twin.original) else None

    def _plausible(self, clues: Clues, hints: "_Hints") -> list[Option]:
        options = self.options(clues)
        if hints.by_place and clues.value not in self._guidance.doubted:
            options = [x for x in options if not x.view.layout]  # or a wrong Transpose would pass as a layout
        node, converted = clues.value.producer(), self._converted
        if node in converted.carried and node not in converted.graph.loops:  # it is no part of a body
            options = [x for x in options if x.original.producer() not in self._original.graph.loops]
        if clues.only_casts_a_twin:  # it equals its source, and so it would any later tensor that happens to
            alike = (*_RETYPING, "Relu", "Clip") if grid_of(clues.value) else _RETYPING
            options = [x for x in options if _op_type_behind(x.original) in alike]
        return options

    def _close_gap(self, clues: Clues) -> float:
        """Returns the gap up to which values alone make a pair."""
        known = {
            x for x in self._original_types if not (x.is_quantized and self._original_has_codes)
        }  # codes may have new scales
        unit = max(lost(known, clues.types), narrow_float(clues.types)).unit
        for_type = min(thresholds.RELATED_MAX_GAP, thresholds.TWIN_MAX_GAP_UNITS * unit)
        return max(thresholds.TWIN_MAX_GAP, for_type, self._guidance.doubted.get(clues.value, 0))

    def _by_hint(
        self, clues: Clues, hints: "_Hints", hinted: list[Option], taken: Container[ir.Value]
    ) -> Option | None:
        """Returns what the name says, or else the place. That tensor may have another shape, or no value."""
        following = self.matcher.downstream(clues.sources)
        named = [x for x in following if own_name(x) in hints.names and x not in clues.sources]
        free = [x for x in hints.by_place if x not in taken]
        if not named and len(free) != 1:
            related = [x for x in hinted if x.gap < thresholds.RELATED_MAX_GAP]
            return min(related, key=Option.weighted_gap, default=None)
        original = (named or free)[0]
        if fitting := [x for x in hinted if x.original is original]:
            return min(fitting, key=Option.weighted_gap)
        if is_same_kind(original, clues.value):
            return Option(*retyped_twin(original, clues.value), math.inf)
        return None

    def _past_activation(self, twin: Twin) -> Twin:
        """Moves a twin past a Relu or a Clip that a quantiser left to the range of the codes."""
        readers, grid = self._original.graph.readers.get(twin.original, []), twin.view.grid
        if not grid or len(readers) != 1 or readers[0].op_type not in ("Relu", "Clip"):
            return twin
        result = readers[0].outputs[0]
        before, after = self._original[twin.original], self._original[result]
        absorbed = not np.array_equal(before, after) and np.array_equal(grid.codes(before), grid.codes(after))
        return Twin(result, twin.view) if absorbed and result not in self._reserved else twin

    def _is_copy(self, peer: ir.Node, node: ir.Node) -> bool:
        original, converted = self._original.graph, self._converted.graph
        if subgraphs(node) or original.opsets[node.domain] != converted.opsets[node.domain]:
            return False
        if not same_settings(peer, node):
            return False
        for was, now in zip(operands(peer), operands(node), strict=True):
            if original.is_fixed(was) != converted.is_fixed(now):
                return False
            if original.is_fixed(was) and not same_folding(was, now):
                return False
        return True

    def _may_pair(self, value: ir.Value, original: ir.Value) -> bool:
        if value in self._guidance.fixed:
            return self._guidance.fixed[value].original is original
        if not may_be_float(original) and grid_of(original) != grid_of(value):  # codes of another scale
            return False
        # A node that was put after this one may have taken over the name, and then belongs to this site.
        readers = self._converted.graph.readers.get(value, [])
        heirs = [own_name(x) for x in readers[0].outputs] if len(readers) == 1 else []
        is_inherited = own_name(original) in heirs and own_name(original) != own_name(value)
        return original not in self._reserved and not is_inherited

    def _stays_inside(self, value: ir.Value) -> bool:
        """Tells whether a tensor must have no twin. One that is only (de)quantised next belongs to its site."""
        if value in self._guidance.unpaired or lacks_its_scale(value):
            return value not in self._guidance.fixed
        return not self._original_has_codes and is_only_requantized(self._converted, value)


class _Hints:
    """What a tensor's names and its place in the graph say about its twin."""

    def __init__(self, clues: Clues) -> None:
        self._node, position = clues.value.producer(), clues.value.index()
        self.names = _names(clues.value)
        self.by_place = [x for peer in clues.peers for x in peer.outputs[position:][:1] if x.name]

    def point_at(self, original: ir.Value) -> bool:
        """Tells whether the name or the place fits this tensor of the original."""
        return own_name(original) in self.names or original in self.by_place

    def rank(self, option: Option, taken: Container[ir.Value]) -> tuple[bool, ...]:
        """Orders options whose values are equally close. The best is the largest."""
        producer = option.original.producer()
        return (
            own_name(option.original) in self.names,
            not option.view.layout,
            option.original in self.by_place,
            bool(producer and self._node and same_op(producer, self._node)),
            option.original not in taken,
        )


def _names(value: ir.Value) -> set[str]:
    """Returns a tensor's name, and those that it had before it was quantised or cast."""
    names = {own_name(value), own_name(value).removesuffix("_quantized")}
    node = value.producer()
    if node and node.op_type in CONVERTERS and node.inputs[0]:
        names |= _names(node.inputs[0])
    return names


def is_only_requantized(trace: Trace, value: ir.Value) -> bool:
    """Tells whether all that happens to a tensor is that it is quantised, or dequantised."""
    readers = {node.op_type for node in trace.graph.readers.get(value, ())}
    return readers in ({"QuantizeLinear"}, {"DequantizeLinear"})


def lacks_its_scale(value: ir.Value) -> bool:
    """Tells whether a tensor is one of the two factors of a dynamically quantised product: sums, or scales."""
    node = value.producer()
    assert node is not None
    sources = [_op_type_behind(x) for x in node.inputs if x]
    if node.op_type == "Mul":
        return "DynamicQuantizeLinear" in sources
    return node.op_type.endswith("Integer") or (node.op_type == "Cast" and sources[0].endswith("Integer"))


def _op_type_behind(value: ir.Value) -> str:
    producer = value.producer()
    return producer.op_type if producer else ""


def is_same_kind(original: ir.Value, converted: ir.Value) -> bool:
    """Tells whether two tensors have the same type, or both have floats."""
    was, now = original.dtype, converted.dtype
    return not (was and now) or was == now or (was.is_floating_point() and now.is_floating_point())


def retyped_twin(original: ir.Value, converted: ir.Value) -> Twin:
    """Returns the twin of a converted tensor that differs from it in type at most."""
    was, now = original.dtype, converted.dtype
    are_tensors = all(isinstance(value.type, ir.TensorType) for value in (original, converted))
    are_sequences = all(isinstance(value.type, ir.SequenceType) for value in (original, converted))
    if (
        was
        and now
        and (are_tensors or (are_sequences and was.is_floating_point() and now.is_floating_point()))
    ):
        return Twin(original, View(was.numpy(), now.numpy()))
    return Twin(original, View())
