"""Makes the inputs of a decoder for each step of greedy generation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError
from onnxcheck.inputs.decoder import Decoder
from onnxcheck.inputs.samples import gather_samples
from onnxcheck.inputs.signature import listed, show
from onnxcheck.jobs.steps.loop import Loop
from onnxcheck.numerics.dtypes import Array
from onnxcheck.search.space import Feeds

_PROMPT_TOKENS = 8  # of a prompt that is generated


@dataclass(frozen=True)
class Start:
    """What the user has said about step 0."""

    given: Mapping[str, Value]
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    seed: int
    batch: int  # if nothing else settles it


class Decoding(Loop):
    """Step 0 reads the prompt, and each later one the reference's best token and the cache.

    A model without a cache reads all tokens again. One that takes a single token reads the prompt in extra steps.
    """

    def __init__(self, model: ir.Model, decoder: Decoder, start: Start, count: int) -> None:
        self.decoder, given = decoder, dict(start.given)
        name, declared = decoder.tokens.name, decoder.tokens.dims or (None, None)
        batch, length = self._prompt_shape(start)
        is_single = declared[1] == 1 and bool(decoder.caches)
        if count > 1 and isinstance(declared[1], int) and not is_single:
            raise InputError(
                f"--generate: {name} has the fixed shape {show(declared)}, so no token can be added"
            )
        #: The tokens of the prompt that are still to be read after step 0.
        self.pending = np.zeros((batch, 0), np.int64)
        if is_single and name in given:
            self.pending, given[name], length = given[name][:, 1:], given[name][:, :1], 1
            given = {
                key: data
                for key, data in given.items()
                if key not in (x.name for x in decoder.roles.values())
            }
        self.needs = [decoder.logits, *(cache.output for cache in decoder.caches if cache.output)]
        self.count = count + self.pending.shape[1]
        self._mask = self._first_mask(given, batch, length)

        sizes = decoder.cache_sizes(batch, self._mask.shape[1] + self.count)
        steering = decoder.steering(self._mask, length, {})
        shapes = {**start.shapes, name: (batch, length)}
        known = {key: data for key, data in steering.items() if not self._is_as_wide_as_a_buffer(key)} | given
        [sample] = gather_samples(
            model, [known], dims=start.dims, shapes=shapes, slots=sizes, seed=start.seed
        )
        feeds: dict[str, Value] = sample.feeds
        blank = [x.declared.name for x in decoder.caches if x.output and x.declared.name not in given]
        feeds |= {cache: np.zeros_like(feeds[cache]) for cache in blank}
        self._first = feeds | decoder.steering(self._mask, length, feeds) | given

        filled = [key for key in steering if key not in given]
        self.generated = [x for x in sample.generated if x.partition(" ")[0] not in (*blank, *filled)]
        self.generated += [f"{listed(filled)}: as the tokens so far require"] * bool(filled)
        self.generated += [f"{len(blank)} caches: empty, and then the reference's"] * bool(blank)

    def first(self) -> dict[str, Value]:
        """Returns the inputs of step 0."""
        return dict(self._first)

    def following(self, step: int, feeds: Feeds, outputs: Feeds) -> dict[str, Value]:
        """Appends the best token, or the next of the prompt."""
        declared, is_pending = self.decoder.tokens, step <= self.pending.shape[1]
        token = self.pending[:, step - 1] if is_pending else self.scores(step - 1, outputs).argmax(-1)
        tokens = token[:, None] if self.decoder.caches else np.c_[feeds[declared.name], token]
        following = {**feeds, **self.state(feeds, outputs), declared.name: tokens.astype(declared.dtype)}
        mask = np.pad(self._mask, [(0, 0), (0, step)], constant_values=1)
        return following | self.decoder.steering(mask, tokens.shape[1], following)

    def state(self, feeds: Feeds, outputs: Feeds) -> dict[str, Value]:
        """Returns the caches. A merged decoder gives the encoder's only once, and empty ones after that."""
        state = {}
        for cache in self.decoder.caches:
            name, new = cache.declared.name, outputs.get(cache.output or "")
            state[name] = feeds[name] if new is None or (cache.is_cross and not new.size) else new
        return state

    def scores(self, step: int, outputs: Feeds) -> Array:
        """Returns each sequence's scores of the next token. In a padded prompt they follow its last real token."""
        logits = outputs[self.decoder.logits]
        if logits.ndim not in (2, 3) or len(logits) != len(self._mask):
            raise InputError(
                f"--generate: {self.decoder.logits!r} is {show(logits.shape)}, and so no scores of tokens"
            )
        padding = self._mask[:, ::-1].argmax(1) if not step and logits.shape[1] > 1 else 0
        return logits[np.arange(len(logits)), -1 - padding] if logits.ndim == 3 else logits

    def all_at_once(self, tokens: Array) -> dict[str, Value] | None:
        """Returns one step that reads the prompt and these tokens, and so has the scores of all steps at its end.

        It is None if the model cannot take that, or if padding would stand between the two.
        """
        declared = self.decoder.tokens
        if isinstance((declared.dims or (None, None))[1], int) or not self._mask[:, -1].all():
            return None
        together = np.c_[self._first[declared.name], tokens].astype(declared.dtype)
        mask = np.pad(self._mask, [(0, 0), (0, tokens.shape[1])], constant_values=1)
        return (
            self._first
            | {declared.name: together}
            | self.decoder.steering(mask, together.shape[1], self._first)
        )

    def _prompt_shape(self, start: Start) -> tuple[int, int]:
        declared = self.decoder.tokens
        if (shape := np.shape(start.given.get(declared.name, 0)) or start.shapes.get(declared.name)) and len(
            shape
        ) == 2:
            return shape[0], shape[1]
        rows = [len(data) for data in start.given.values() if np.ndim(data) > 1]
        usual = [*rows, start.batch][0], _PROMPT_TOKENS
        axes = zip(declared.dims or (None, None), usual, strict=True)
        batch, length = (
            dim if isinstance(dim, int) else start.dims.get(dim or "", size) for dim, size in axes
        )
        return batch, length

    def _first_mask(self, given: Mapping[str, Value], batch: int, length: int) -> Array:
        """Returns the mask of the prompt and of any cache that was given."""
        roles = {role: given[each.name] for role, each in self.decoder.roles.items() if each.name in given}
        if "mask" in roles and roles["mask"].ndim == 2 and roles["mask"].any():
            used = max(np.flatnonzero(roles["mask"].any(0))[-1] + 1, length)
            return (roles["mask"][:, :used] != 0).astype(np.int64)
        growing = (
            x for x in self.decoder.caches if not (x.is_buffer or x.is_cross) and x.declared.name in given
        )
        past = next((given[x.declared.name].shape[x.length_axis] for x in growing), 0)
        return np.ones((batch, int(roles["last"].max()) + 1 if "last" in roles else past + length), np.int64)

    def _is_as_wide_as_a_buffer(self, name: str) -> bool:
        mask = self.decoder.roles.get("mask")
        dims = [dim for cache in self.decoder.caches if cache.is_buffer for dim in cache.declared.dims or ()]
        return bool(
            mask
            and mask.name == name
            and mask.dims
            and isinstance(mask.dims[-1], str)
            and mask.dims[-1] in dims
        )
