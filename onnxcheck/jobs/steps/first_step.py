"""Makes the inputs of a decoder's first step agree with each other, and with what the user has given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError
from onnxcheck.inputs.decoder import Decoder
from onnxcheck.inputs.samples import gather_samples
from onnxcheck.inputs.signature import Input, listed
from onnxcheck.numerics.dtypes import Array

_PROMPT_TOKENS = 8  # of a prompt that is generated


class FirstStep(NamedTuple):
    """Step 0."""

    feeds: dict[str, Value]
    mask: Array  # of its tokens, and of those in a cache
    pending: Array  # the rest of the prompt, for a model that takes one token at a time
    generated: list[str]


@dataclass(frozen=True)
class Start:
    """What the user has said about step 0."""

    decoder: Decoder
    given: Mapping[str, Value]
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    seed: int
    batch: int  # if nothing else settles it

    @property
    def past(self) -> int:
        """How many tokens come before the prompt, as the size of a cache or of the mask says."""
        for cache in (x for x in self.decoder.caches if not (x.is_buffer or x.is_cross)):
            if (size := self._size(cache.declared, cache.length_axis or 0)) is not None:
                return size
        mask, new = self.decoder.roles.get("mask"), self._size(self.decoder.tokens, 1)
        is_growing = any(not (x.is_buffer or x.is_cross) for x in self.decoder.caches)
        total = self._size(mask, 1) if mask and is_growing else None
        return 0 if total is None else max(total - (total if new is None else new), 0)

    def first_step(self, model: ir.Model, steps: int) -> FirstStep:
        """Returns the step. A buffer of free size gets room for `steps` more."""
        decoder, given, name = self.decoder, dict(self.given), self.decoder.tokens.name
        batch, length = self._prompt_shape()
        pending = np.zeros((batch, 0), np.int64)
        if decoder.takes_one_token and length > 1 and name in given:
            pending, given[name], length = given[name][:, 1:], given[name][:, :1], 1
            given = {
                key: x
                for key, x in given.items()
                if key not in (role.name for role in decoder.roles.values())
            }
        mask, past = self._mask(given, batch, length), self.past
        sizes = decoder.cache_sizes(batch, past, mask.shape[1] + pending.shape[1] + steps)
        sizes = {
            (key, at): x for (key, at), x in sizes.items() if self._size(decoder.signature[key], at) is None
        }

        steering = decoder.steering(mask, length, {})
        known = {key: x for key, x in steering.items() if not self._is_as_wide_as_a_buffer(key)} | given
        shapes = {**self.shapes, name: (batch, length)}
        [sample] = gather_samples(model, [known], dims=self.dims, shapes=shapes, slots=sizes, seed=self.seed)
        blank = [
            x.declared.name for x in decoder.caches if x.output and x.declared.name not in given and not past
        ]
        feeds: dict[str, Value] = sample.feeds
        feeds |= {cache: np.zeros_like(feeds[cache]) for cache in blank}

        filled = [key for key in steering if key not in given]
        generated = [x for x in sample.generated if x.partition(" ")[0] not in (*blank, *filled)]
        generated += [f"{', '.join(filled)}: as the tokens so far require"] * bool(filled)
        generated += [f"{listed(blank[:1])} and {len(blank) - 1} more caches: empty at first"] * bool(blank)
        return FirstStep(feeds | decoder.steering(mask, length, feeds) | given, mask, pending, generated)

    def _size(self, declared: Input, axis: int) -> int | None:
        """Returns the size of an axis, if the model or the user has fixed it."""
        shape = (
            np.shape(self.given[declared.name])
            if declared.name in self.given
            else self.shapes.get(declared.name)
        )
        if shape is not None and axis < len(shape):
            return shape[axis]
        dim = declared.dims[axis] if declared.dims else None
        return dim if isinstance(dim, int) else self.dims.get(dim or "")

    def _prompt_shape(self) -> tuple[int, int]:
        tokens, mask, past = self.decoder.tokens, self.decoder.roles.get("mask"), self.past
        axes = {x.declared.name: x.batch_axis for x in self.decoder.caches}
        others = (x for x in self.decoder.signature.values() if len(x.dims or ()) > 1 and self._is_told(x))
        batches = (self._size(each, axes.get(each.name) or 0) for each in (tokens, *others))
        # Fused attention takes several new tokens after a cache only for a single sequence.
        batch = next((size for size in batches if size is not None), 1 if past else self.batch)
        total = self._size(mask, 1) if mask and self._is_told(mask) else None
        length = self._size(tokens, 1)
        length = (1 if past and batch > 1 else _PROMPT_TOKENS) if length is None and total is None else length
        length = (total or 0) - past if length is None else length
        if batch < 1 or length < 1:
            raise InputError(f"the prompt in {tokens.name!r} has no token")
        return batch, length

    def _is_told(self, declared: Input) -> bool:
        is_pinned = not self.dims.keys().isdisjoint((declared.dims or ())[1:2])
        return declared.name in self.given or declared.name in self.shapes or is_pinned

    def _mask(self, given: Mapping[str, Value], batch: int, length: int) -> Array:
        roles = {role: given[each.name] for role, each in self.decoder.roles.items() if each.name in given}
        if "mask" in roles and roles["mask"].any():
            is_padded = any(cache.is_buffer for cache in self.decoder.caches)
            used = max(np.flatnonzero(roles["mask"].any(0))[-1] + 1, length) if is_padded else None
            return (roles["mask"][:, :used] != 0).astype(np.int64)
        return np.ones(
            (batch, int(roles["last"].max()) + 1 if "last" in roles else self.past + length), np.int64
        )

    def _is_as_wide_as_a_buffer(self, name: str) -> bool:
        mask = self.decoder.roles.get("mask")
        width = mask.dims[-1] if mask and mask.name == name and mask.dims else None
        buffers = (cache.declared.dims or () for cache in self.decoder.caches if cache.is_buffer)
        return isinstance(width, str) and any(width in dims for dims in buffers)
