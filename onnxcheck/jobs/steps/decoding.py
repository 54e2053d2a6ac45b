"""Makes the inputs of a decoder for each step of greedy generation."""

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError
from onnxcheck.inputs.signature import show
from onnxcheck.jobs.steps.first_step import Start
from onnxcheck.jobs.steps.loop import Loop
from onnxcheck.numerics.dtypes import Array
from onnxcheck.search.space import Feeds


class Decoding(Loop):
    """Step 0 reads the prompt, and each later one the reference's best token and the cache.

    A model without a cache reads all tokens again. One that takes a single token reads the prompt in extra steps.
    """

    def __init__(self, model: ir.Model, start: Start, count: int) -> None:
        self.decoder = decoder = start.decoder
        if count > 1 and not decoder.can_grow:
            shape = show(decoder.tokens.dims or ())
            raise InputError(
                f"--generate: {decoder.tokens.name} has the fixed shape {shape}, so no token can be added"
            )
        self._first, self._mask, self.pending, self.generated = start.first_step(model, count)
        self.count = count + self.pending.shape[1]
        self.needs = [decoder.logits, *(cache.output for cache in decoder.caches if cache.output)]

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

    def can_follow(self, outputs: Feeds) -> bool:
        """Tells whether the logits have a row of scores for each sequence."""
        logits = outputs[self.decoder.logits]
        return logits.ndim in (2, 3) and len(logits) == len(self._mask)

    def scores(self, step: int, outputs: Feeds) -> Array:
        """Returns each sequence's scores of the next token. In a padded prompt they follow its last real token."""
        logits = outputs[self.decoder.logits]
        if not self.can_follow(outputs):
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
