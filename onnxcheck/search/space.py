"""Knows which inputs a model may be given: its free axes, and the values that each input needs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.inputs.decoder import Decoder, signature_of
from onnxcheck.inputs.generate import generate
from onnxcheck.inputs.needs import Need, find_need
from onnxcheck.inputs.rehearsal import Fact, Outcome, Rehearsal
from onnxcheck.inputs.samples import sequence_length
from onnxcheck.inputs.signature import Input, Shape
from onnxcheck.inputs.sizes import Slot, total_length
from onnxcheck.numerics.dtypes import Array, is_float_tensor
from onnxcheck.search.flow import sizing_inputs
from onnxcheck.search.trial import peak

Feeds = Mapping[str, Value]
_STEERING_ELEMENTS = 8  # only an input as short as a shape can steer sizes
_SEARCH_STREAM = 1 << 31  # apart from those of the samples, which are numbered from 0
_SQUARES_OF_DATA_SIZES = 16  # that are set aside in a model where values decide how large tensors are
_WIDEST_ELEMENT = 4  # bytes, of a tensor of which nothing is known


@dataclass(frozen=True)
class Axis:
    """A free size, and the places in the inputs that have it."""

    name: str
    slots: tuple[Slot, ...]

    def size_in(self, feeds: Feeds) -> int:
        """Returns its size in a sample."""
        name, position = self.slots[0]
        return int(feeds[name].shape[position])


def free_axes(signature: Mapping[str, Input], feeds: Feeds) -> list[Axis]:
    """Returns the axes of a sample's tensors whose sizes the model leaves open.

    Unnamed ones that have the same position and size are taken for one, as the batch of several columns is.
    """
    slots: dict[object, list[Slot]] = {}
    for name, declared in signature.items():
        if not (declared.required and isinstance(feeds.get(name), np.ndarray)):
            continue
        shape = feeds[name].shape
        for position, (dim, size) in enumerate(zip(declared.dims or [None] * len(shape), shape, strict=True)):
            if not isinstance(dim, int):
                slots.setdefault((dim or position, size), []).append((name, position))

    def label(name: str, position: int) -> str:
        dims = signature[name].dims
        return str(dims[position]) if dims and dims[position] else f"axis {position} of {name}"

    return [Axis(label(*places[0]), tuple(places)) for places in slots.values()]


class InputSpace:
    """The inputs of one model. The axes in `dims` and the inputs in `shapes` keep their sizes.

    All that a search draws at random comes from `rng`.
    """

    def __init__(
        self, model: ir.Model, dims: Mapping[str, int], shapes: Mapping[str, object], seed: int
    ) -> None:
        self.rng = np.random.default_rng([seed, _SEARCH_STREAM])
        self.model, self.signature = model, signature_of(model.graph)
        self._pinned_dims, self._pinned_inputs = set(dims), set(shapes)
        self.refused_for_memory = False  # whether a trial would have been too large

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        return Rehearsal(self.model)

    @property
    def has_free_axes(self) -> bool:
        """Whether the model leaves any size of an input open."""
        declared = (each.dims for each in self.signature.values() if each.required)
        return any(dims is None or not all(isinstance(dim, int) for dim in dims) for dims in declared)

    def axes(self, feeds: Feeds) -> list[Axis]:
        """Returns the axes whose sizes may change."""
        in_sequences = {dim for each in self.signature.values() if each.sequence for dim in each.dims or ()}
        return [
            axis
            for axis in free_axes(self.signature, feeds)
            if axis.name not in self._pinned_dims | in_sequences
            and self._pinned_inputs.isdisjoint(name for name, _ in axis.slots)
        ]

    def needs(self, feeds: Feeds) -> dict[str, Need | None]:
        """Returns what the graph asks of the values of each tensor in a sample."""
        shapes = {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}
        return self._needs(shapes, Outcome(self._facts(shapes, {})))

    def free_floats(self, feeds: Feeds) -> dict[str, Need | None]:
        """Returns the float inputs that are data, and no masks or settings, with what they need."""
        return {
            name: need
            for name, need in self.needs(feeds).items()
            if is_float_tensor(feeds[name]) and feeds[name].size and self.signature[name].required
            if need is None or (need.exact is None and need.pattern == "random")
        }

    def resized(self, feeds: Feeds, sizes: Mapping[Axis, int]) -> dict[str, Value] | None:
        """Returns the inputs that change if axes get these sizes, or None if the model cannot take them."""
        before = {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}
        after = _with_sizes(before, self._with_totals(feeds, sizes))
        kept = {name: feeds[name] for name in before if before[name] == after[name]}
        was, now = self._rehearse(before, feeds), self._rehearse(after, kept)
        if self._rules_out(now, was) or not self._fits(now, was, max(sizes.values())):
            return None
        old_needs, changed = self._needs(before, was), dict[str, Value]()
        for name, need in self._needs(after, now).items():
            if name in kept and (need == old_needs[name] or not self.signature[name].required):
                continue
            if need is None and feeds[name].size:
                changed[name] = _resampled(feeds[name], after[name], self.rng)
            else:
                changed[name] = generate(self.signature[name], after[name], need, self.rng)
        return changed

    def bytes_with(self, feeds: Feeds, sizes: Mapping[Axis, int]) -> int:
        """Returns what all of the model's tensors would take together, if axes had these sizes."""
        shapes = {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}
        return _total_bytes(self._rehearse(_with_sizes(shapes, self._with_totals(feeds, sizes)), {}))

    def has_room_for(self, feeds: Feeds, start: Feeds) -> bool:
        """Tells whether a sample stays within the memory limit, though the values of some inputs are sizes.

        Where a rehearsal cannot follow them, as it cannot floats, such inputs must not grow at all.
        """
        grown = [name for name in self._sizing if feeds.get(name) is not start.get(name)]
        grown = [name for name in grown if peak(feeds[name]) > peak(start[name])]
        if not grown:
            return True
        longest = max(int(peak(feeds[name])) for name in grown)
        if longest > thresholds.SEARCH_MAX_COUNT or not all(_may_steer(feeds[name]) for name in grown):
            return False
        shapes = {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}
        return self._fits(self._rehearse(shapes, feeds), self._rehearse(shapes, start), longest)

    @cached_property
    def _sizing(self) -> set[str]:
        return sizing_inputs(self.model)

    def redrawn(self, feeds: Feeds) -> dict[str, Value]:
        """Returns other values for the numeric inputs that are data: floats near their own, integers anew."""
        changed = {}
        for name, need in self.needs(feeds).items():
            data = feeds[name]
            if data.dtype.hasobject or not data.size or (need and (need.exact is not None or need.is_a_mask)):
                continue
            fresh: Value = generate(self.signature[name], data.shape, need, self.rng)
            if is_float_tensor(data) and not (need and need.categories):
                spread = np.nanstd(data.astype(np.float64)) if need is None and data.size > 1 else 1.0
                fresh = np.asarray(0.75 * data + 0.25 * (spread or 1.0) * fresh).astype(data.dtype)
            changed[name] = fresh
        return changed

    def _rules_out(self, now: Outcome, was: Outcome) -> bool:
        """Tells whether the graph's shapes show that the model cannot take new sizes."""
        return bool(now.broken and not was.broken)

    def _with_totals(self, feeds: Feeds, sizes: Mapping[Axis, int]) -> dict[Axis, int]:
        """Keeps a decoder's total length the sum of its cached and its new tokens."""
        axes = self.axes(feeds)
        if self._decoder and self._decoder.caches:
            return self._for_decoder(self._decoder, feeds, sizes)
        before = {axis.name: axis.size_in(feeds) for axis in free_axes(self.signature, feeds)}
        after = before | {axis.name: size for axis, size in sizes.items()}
        totals = [axis for axis in axes if total_length(axis.name, before) == before[axis.name]]
        return dict(sizes) | {axis: total_length(axis.name, after) or after[axis.name] for axis in totals}

    def _for_decoder(self, decoder: Decoder, feeds: Feeds, sizes: Mapping[Axis, int]) -> dict[Axis, int]:
        shapes = {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}
        tied = decoder.consistent(_with_sizes(shapes, sizes))
        return dict(sizes) | {
            axis: tied[slot] for axis in self.axes(feeds) for slot in axis.slots if slot in tied
        }

    @cached_property
    def _decoder(self) -> Decoder | None:
        return Decoder.of(self.model.graph)

    def _facts(self, shapes: Mapping[str, Shape], known: Feeds) -> dict[ir.Value, Fact]:
        facts = {}
        for name, shape in shapes.items():
            declared = self.signature[name]
            if _may_steer(known.get(name)):
                facts[declared.value] = Fact.of(known[name])
            elif not declared.optional:
                facts[declared.value] = Fact(ir.DataType.from_numpy(declared.dtype), shape)
        return facts

    def _rehearse(self, shapes: Mapping[str, Shape], known: Feeds) -> Outcome:
        return self._rehearsal.run(self._facts(shapes, known))

    def _needs(self, shapes: Mapping[str, Shape], outcome: Outcome) -> dict[str, Need | None]:
        fact, length = partial(self._rehearsal.fact, outcome=outcome), sequence_length(self.signature, shapes)
        return {name: find_need(self.signature[name], shape, fact, length) for name, shape in shapes.items()}

    def _fits(self, now: Outcome, was: Outcome, longest: int) -> bool:
        """Tells whether all tensors together stay within the limit, or within what they took before.

        Where shapes cannot be foreseen, each such node is taken to hold a square of the longest new axis.
        """

        unforeseen = sum(not now.facts.get(node.outputs[0], Fact()).sizes for node in self._heavy_nodes)
        unforeseen += _SQUARES_OF_DATA_SIZES * self._has_sizes_from_data
        needed = _total_bytes(now) + unforeseen * _WIDEST_ELEMENT * longest**2
        fits = needed <= max(thresholds.SEARCH_MAX_BYTES, _total_bytes(was))
        self.refused_for_memory |= not fits
        return fits

    @cached_property
    def _has_sizes_from_data(self) -> bool:
        return any(node.op_type in ("Compress", "NonZero", "Unique") for node in self.model.graph.all_nodes())

    @cached_property
    def _heavy_nodes(self) -> list[ir.Node]:
        """Those whose memory can grow with the square of a length."""
        nodes = self.model.graph.all_nodes()
        return [node for node in nodes if "Attention" in node.op_type or node.op_type == "Softmax"]


def steering_facts(model: ir.Model, feeds: Feeds) -> dict[ir.Value, Fact]:
    """Returns what a rehearsal needs to know of a sample."""
    given = {value: feeds.get(value.name or "") for value in model.graph.inputs}
    return {
        value: Fact.of(data) if _may_steer(data) else Fact(ir.DataType.from_numpy(data.dtype), data.shape)
        for value, data in given.items()
        if isinstance(data, np.ndarray) and isinstance(value.type, ir.TensorType)
    }


def _total_bytes(outcome: Outcome) -> int:
    known = (fact for fact in outcome.facts.values() if fact.sizes is not None and fact.dtype)
    return sum(math.prod(x.sizes or ()) * _element_bytes(x.dtype) for x in known)


def _may_steer(data: object) -> bool:
    return isinstance(data, np.ndarray) and data.size <= _STEERING_ELEMENTS and data.dtype.kind in "biu"


def _element_bytes(dtype: int) -> int:
    return 8 if dtype == ir.DataType.STRING else math.ceil(ir.DataType(dtype).itemsize)


def _with_sizes(shapes: Mapping[str, Shape], sizes: Mapping[Axis, int]) -> dict[str, Shape]:
    new = {slot: size for axis, size in sizes.items() for slot in axis.slots}
    return {
        name: tuple(new.get((name, position), size) for position, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def _resampled(data: Array, shape: Shape, rng: np.random.Generator) -> Array:
    """Cuts a tensor to a shape, and fills what is new with elements like those in the same columns.

    Each is drawn alone, and floats are varied, since values that repeat would hide those that are dropped.
    """
    places, is_new = list(np.indices(shape, sparse=True)), np.zeros(shape, bool)
    for position, (old, new) in enumerate(zip(data.shape, shape, strict=True)):
        if new > old:
            is_new |= places[position] >= old
            places[position] = np.where(
                places[position] < old, places[position], rng.integers(old, size=shape)
            )
    result = np.ascontiguousarray(data[tuple(places)])
    if is_float_tensor(result):
        result[is_new] = _varied(result[is_new].astype(np.float64), data.astype(np.float64), rng)
    return result


@np.errstate(all="ignore")
def _varied(copies: Array, data: Array, rng: np.random.Generator) -> Array:
    """Returns numbers of which half lie near these copies, and half are spread as all of `data` is."""
    finite = data[np.isfinite(data)]
    near = copies * rng.uniform(0.75, 1.25, copies.size)
    if not finite.size:
        return near
    spread = rng.normal(finite.mean(), finite.std(), copies.size)
    return np.where(rng.random(copies.size) < 0.5, near, np.abs(spread) if finite.min() >= 0 else spread)
