"""Recognises a language model's decoder by the names that exporters give its inputs and outputs."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.inputs.signature import Input, Shape, read_signature
from onnxcheck.numerics.dtypes import Array, is_float

Role = Literal["mask", "positions", "places", "types", "branch", "last", "total", "past", "kept logits"]
_ROLES: dict[Role, str] = {
    "mask": "{}attention_mask",
    "positions": "{}position_ids",
    "types": "{}token_type_ids",
    "places": "cache_position",
    "branch": "use_cache(_branch)?",
    "last": "seqlens_k",
    "total": "total_seq(uence)?_len(gth)?",
    "past": "past_seq(uence)?_len(gth)?",
    "kept logits": "(num_)?logits_to_keep",
}
_CACHE = re.compile("past|cache", re.IGNORECASE)
_CROSS = re.compile("encoder|cross", re.IGNORECASE)
_LENGTH = re.compile("past|seq|len", re.IGNORECASE)
_TENSES = re.compile(r"key_values|presents?|past|new|updated|out(put)?|in(put)?|[\W_]")


class Cache(NamedTuple):
    """An input that holds what earlier steps have computed."""

    declared: Input
    output: str | None  # that holds its next value
    batch_axis: int | None  # None where the size is fixed
    length_axis: int | None

    @property
    def is_cross(self) -> bool:
        """Whether it holds the encoder's keys or values, which the first step computes for all."""
        return bool(_CROSS.search(self.declared.name))

    @property
    def is_buffer(self) -> bool:
        """Whether it keeps its size, and each step writes into it."""
        return self.length_axis is None or "max" in str((self.declared.dims or ())[self.length_axis]).lower()


@dataclass(frozen=True)
class Decoder:
    """A model that takes tokens and gives the scores of the next. It need not have a cache."""

    signature: Mapping[str, Input]
    tokens: Input
    logits: str
    caches: list[Cache]
    roles: dict[Role, Input]

    @classmethod
    def of(cls, graph: ir.Graph) -> "Decoder | None":
        """Returns None for a graph that has no tokens or no scores."""
        signature = {name: each for name, each in read_signature(graph).items() if each.required}
        prefix = "decoder_" * ("decoder_input_ids" in signature)
        tokens = signature.get(f"{prefix}input_ids")
        if tokens is None or len(tokens.dims or "BT") != 2:
            return None
        floats = [x for x in graph.outputs if x.name and (x.dtype is None or x.dtype.is_floating_point())]
        logits = next((x for x in floats if "logit" in str(x.name).lower()), floats[0] if floats else None)
        if logits is None:
            return None
        roles = {
            role: each
            for role, pattern in _ROLES.items()
            for name, each in signature.items()
            if re.fullmatch(pattern.format(prefix), name)
        }
        caches = list(_caches(signature, [x for x in floats if x is not logits], tokens))
        return cls(signature, tokens, str(logits.name), caches, roles)

    @property
    def has_encoder(self) -> bool:
        """Whether the encoder is part of the graph, and takes `input_ids` itself."""
        return self.tokens.name != "input_ids"

    @property
    def counts_tokens(self) -> bool:
        """Whether the values of some inputs, and not only shapes, say how much of a cache is in use."""
        has_counts = not self.roles.keys().isdisjoint(("places", "last", "total", "past"))
        return has_counts or any(cache.is_buffer for cache in self.caches)

    @property
    def head_sizes(self) -> dict[str, int]:
        """The named axes of the caches that look free, and whose size the attention fixes."""
        named = ((x.declared.value, (x.declared.dims or [0])[-1]) for x in self.caches)
        return {dim: size for value, dim in named if isinstance(dim, str) and (size := _head_size(value))}

    def with_free_prompt(self, graph: ir.Graph) -> dict[str, Input]:
        """Returns the graph's signature with any number of tokens, since a prompt may be read one at a time."""
        signature = read_signature(graph)
        if self.tokens.dims and self.tokens.dims[1] == 1:
            signature[self.tokens.name] = replace(self.tokens, dims=(self.tokens.dims[0], None))
        return signature

    def cache_sizes(self, batch: int, capacity: int) -> dict[tuple[str, int], int]:
        """Returns the sizes of the caches' free axes before the first step. A buffer holds `capacity` tokens."""
        sizes = {}
        for cache in self.caches:
            name, dims = cache.declared.name, cache.declared.dims or ()
            if cache.batch_axis is not None:
                sizes[name, cache.batch_axis] = batch
            if cache.length_axis is not None and cache.output:
                sizes[name, cache.length_axis] = capacity if cache.is_buffer else 0
            if dims and not isinstance(dims[-1], int) and (size := _head_size(cache.declared.value)):
                sizes[name, len(dims) - 1] = size
        return sizes

    def consistent(self, shapes: Mapping[str, Shape]) -> dict[tuple[str, int], int]:
        """Returns the sizes that make one step of these shapes: the mask covers the cached tokens and the new.

        Fused attention takes several new tokens after a cache only for a single sequence.
        """
        growing = [x for x in self.caches if not (x.is_cross or x.is_buffer) and x.declared.name in shapes]
        if not growing or self.tokens.name not in shapes:
            return {}
        (batch, new), past = (
            shapes[self.tokens.name],
            shapes[growing[0].declared.name][growing[0].length_axis or 0],
        )
        new = 1 if past and batch > 1 else new
        sizes = {(x.declared.name, x.length_axis or 0): past for x in growing} | {(self.tokens.name, 1): new}
        widths: dict[Role, int] = {"mask": past + new, "positions": new, "types": new}
        return sizes | {(each.name, 1): widths[role] for role, each in self.roles.items() if role in widths}

    def steering(self, mask: Array, new: int, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the inputs that say where `new` tokens stand. `mask` covers those and all before them."""
        total, counts = mask.shape[1], mask.cumsum(1)
        values: dict[Role, object] = {
            "mask": self._padded(mask, feeds),
            "positions": np.maximum(counts - 1, 0)[:, total - new :],
            "types": np.zeros((len(mask), new)),
            "places": np.arange(total - new, total),
            "branch": total > new,
            "last": counts[:, -1] - 1,
            "total": total,
            "past": total - new,
            "kept logits": new,
        }
        return {each.name: _as_declared(np.asarray(values[role]), each) for role, each in self.roles.items()}

    def _padded(self, mask: Array, feeds: Mapping[str, Array]) -> Array:
        """Returns the mask at the width that the model declares: a fixed one, or that of a buffer."""
        dims = self.roles["mask"].dims if "mask" in self.roles else None
        widths = [dims[-1]] if dims and isinstance(dims[-1], int) else []
        for cache in (x for x in self.caches if dims and x.is_buffer and x.declared.name in feeds):
            axes = zip(cache.declared.dims or (), feeds[cache.declared.name].shape, strict=False)
            widths += [size for dim, size in axes if dims and isinstance(dim, str) and dim == dims[-1]]
        return np.pad(mask, [(0, 0), (0, max([*widths, mask.shape[1]]) - mask.shape[1])])


def signature_of(graph: ir.Graph, unless: Container[str] = ()) -> dict[str, Input]:
    """Returns a graph's signature, with the size of a cache's heads in place of its name, `unless` that is listed."""
    decoder = Decoder.of(graph)
    sizes = {
        name: size for name, size in (decoder.head_sizes if decoder else {}).items() if name not in unless
    }
    signature = read_signature(graph)
    for name, each in signature.items():
        if each.dims and each.dims[-1] in sizes:
            signature[name] = replace(each, dims=(*each.dims[:-1], sizes[str(each.dims[-1])]))
    return signature


def _caches(signature: Mapping[str, Input], outputs: list[ir.Value], tokens: Input) -> Iterator[Cache]:
    """Pairs each cache with an output: by what their names share, or else by their order."""
    inputs = [
        x for x in signature.values() if _CACHE.search(x.name) and is_float(x.dtype) and len(x.dims or ()) > 2
    ]
    by_stem = {_TENSES.sub("", str(value.name).lower()): value.name for value in outputs}
    paired = [by_stem.get(_TENSES.sub("", each.name.lower())) for each in inputs]
    alike = [
        x.name for x in outputs if inputs and (x.shape is None or len(x.shape) == len(inputs[0].dims or ()))
    ]
    if not any(paired) and len(alike) == len(inputs):
        paired = alike
    batch = (tokens.dims or [None])[0]
    for each, output in zip(inputs, paired, strict=True) if any(paired) else ():
        free = {axis: str(dim or "") for axis, dim in enumerate(each.dims or ()) if not isinstance(dim, int)}
        batches = [axis for axis, dim in free.items() if dim == batch or "batch" in dim.lower() or not axis]
        others = [axis for axis in free if axis not in batches[:1]]
        lengths = [axis for axis in others if _LENGTH.search(free[axis])]
        lengths += [axis for axis in others if axis == len(each.dims or ()) - 2 or len(others) == 1]
        yield Cache(each, output, next(iter(batches), None), next(iter(lengths), None))


def _head_size(cache: ir.Value) -> int | None:
    """Returns the size of a head, from the fused attention that reads a cache. Inference does not see into it."""
    for node in cache.consumers():
        heads, query = (
            node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads"),
            node.inputs[0],
        )
        width = query.shape[-1] if query and query.shape else None
        if heads and isinstance(width, int) and query and query.shape:
            is_packed = node.op_type == "GroupQueryAttention" and not node.inputs[1]
            heads += 2 * is_packed * (node.attributes.get_int("kv_num_heads") or 0)
            return width // heads if len(query.shape) == 3 else width
    return None


def _as_declared(data: Array, declared: Input) -> Array:
    """Gives a number or a vector the rank and the type of its input."""
    rank = data.ndim if declared.dims is None else len(declared.dims)
    shape = (*data.shape, *[1] * rank)[:rank] if data.ndim < rank else data.shape[data.ndim - rank :]
    return data.reshape(shape).astype(declared.dtype)
