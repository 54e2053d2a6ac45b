"""Decides from the options and the model whether a job runs in steps, and sets up its loops."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError
from onnxcheck.files import protect
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.decoder import Decoder
from onnxcheck.inputs.samples import InputSource, Sample, gather_samples, source_files
from onnxcheck.inputs.signature import listed, look_up, read_signature
from onnxcheck.inputs.sources import open_sources
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.decoding import Decoding
from onnxcheck.jobs.steps.first_step import Start
from onnxcheck.jobs.steps.loop import FeedbackLoop, Loop
from onnxcheck.jobs.steps.text import Tokenizer, find_tokenizer

_UNASKED_STEPS = 2  # one that fills the cache, and one that reads it
_FEEDBACK_STEPS = 8
_PROMPT = "The best way to learn a new language is"


@dataclass(frozen=True)
class StepPlan:
    """The loops of one job: one for each prompt, or one stream."""

    loops: Sequence[Loop]
    tokenizer: Tokenizer | None = None
    is_asked_for: bool = True  # if not, it is only the way to give a decoder valid inputs
    runs: bool = True  # if not, step 0 is a plain sample, and there is no other

    def starts(self) -> list[Sample]:
        """Returns step 0 of each loop."""
        return [Sample("step 0", x.first, x.generated, step=0 if self.runs else None) for x in self.loops]

    def require_outputs(self, known: Container[str]) -> None:
        """Raises `InputError` unless the reference gives every output that the next step needs."""
        if self.runs and (lacking := [name for name in self.loops[0].needs if name not in known]):
            raise InputError(f"the next step needs {listed(lacking)}, and the module returns no such tensor")

    def pinned(self) -> dict[str, Sequence[int]]:
        """Returns the inputs whose sizes a search must keep, since other inputs count on them."""
        decoders = [loop.decoder for loop in self.loops[:1] if isinstance(loop, Decoding)]
        return {name: () for each in decoders if each.counts_tokens for name in each.signature}


@dataclass(frozen=True)
class Planner:
    """The model whose inputs are made, the options that say how, and the paths at which a tokenizer may lie."""

    model: ir.Model
    inputs: InputSource
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    seed: int
    settings: Settings
    paths: Sequence[object]

    def plan(self) -> StepPlan | None:
        """Returns None for a job on plain samples."""
        settings = self.settings
        if settings.feedback:
            return StepPlan([self._feedback()])
        decoder = Decoder.of(self.model.graph)
        if not settings.generate and settings.prompt is None:
            return self._unasked(decoder) if decoder and decoder.caches else None
        if decoder is None or not decoder.has_scores:
            raise InputError(
                "--generate and --prompt need a model that takes input_ids and gives scores; for other models with "
                "state, name it with --feedback OUTPUT=INPUT"
            )
        tokenizer = find_tokenizer(self.paths, is_needed=settings.prompt is not None)
        return StepPlan([self._asked(decoder, given, tokenizer) for given in self._given(decoder)], tokenizer)

    def _unasked(self, decoder: Decoder) -> StepPlan | None:
        """Fills in what the user has left out. Where that does not fit the model, the usual inputs may."""
        given = self._given(decoder)
        if all(each.keys() >= decoder.signature.keys() for each in given):
            return None
        starts = [Start(decoder, each, self.dims, self.shapes, self.seed, batch=2) for each in given]
        has_a_cache = any(
            x.past or any(cache.declared.name in x.given for cache in decoder.caches) for x in starts
        )
        runs = decoder.has_scores and decoder.can_grow and not has_a_cache
        try:
            loops = [Decoding(self.model, start, _UNASKED_STEPS if runs else 1) for start in starts]
        except InputError:
            return None
        if not runs and any(loop.pending.size for loop in loops):
            return None
        return StepPlan(loops, find_tokenizer(self.paths, is_needed=False), is_asked_for=False, runs=runs)

    def _feedback(self) -> FeedbackLoop:
        graph, feedback = self.model.graph, self.settings.feedback
        outputs = list(map(name_of, graph.outputs))
        for output, name in feedback.items():
            look_up(read_signature(graph), name, f"--feedback {output}={name}")
            if output not in outputs:
                raise InputError(f"--feedback {output}={name}: the model's outputs are {listed(outputs)}")
        inputs = self.inputs or [{}] * (self.settings.generate or _FEEDBACK_STEPS)
        samples = gather_samples(self.model, inputs, dims=self.dims, shapes=self.shapes, seed=self.seed)
        count = self.settings.generate or (len(samples) if samples[1:] else _FEEDBACK_STEPS)
        return FeedbackLoop(samples, feedback, count)

    def _given(self, decoder: Decoder) -> list[dict[str, Value]]:
        """Reads the inputs. A prompt may be longer than a model that takes one token at a time declares."""
        protect(source_files(self.inputs))
        shapes = {name: tuple(shape) for name, shape in self.shapes.items()}
        readers, shared = open_sources(self.inputs, decoder.with_free_prompt(self.model.graph), shapes)
        return [read() | shared for _, read in readers] or [shared]

    def _asked(self, decoder: Decoder, given: dict[str, Value], tokenizer: Tokenizer | None) -> Decoding:
        text, made = self._prompt(decoder, given), list[str]()
        if tokenizer and text is not None:
            declared = look_up(dict(decoder.signature), "input_ids", "--prompt")
            given = given | {"input_ids": tokenizer.encode(text).astype(declared.dtype)}
            made.append(f"input_ids: the prompt {text!r}")
        if decoder.has_encoder:
            given = self._for_encoder(decoder, given, made)
        start = Start(decoder, given, self.dims, self.shapes, self.seed, batch=1)
        decoding = Decoding(self.model, start, self.settings.generate or _UNASKED_STEPS)
        decoding.generated[:0] = made
        return decoding

    def _prompt(self, decoder: Decoder, given: Mapping[str, Value]) -> str | None:
        if self.settings.prompt is not None and "input_ids" in given:
            raise InputError("--prompt and --inputs both give input_ids")
        ids = decoder.signature.get("input_ids")
        is_free = ids and not (given or self.dims or self.shapes or isinstance((ids.dims or "BT")[-1], int))
        return _PROMPT if self.settings.prompt is None and is_free else self.settings.prompt

    def _for_encoder(self, decoder: Decoder, given: dict[str, Value], made: list[str]) -> dict[str, Value]:
        """Adds the mask of the encoder's prompt, and the token with which the decoder starts."""
        tokens, added = decoder.tokens, {}
        if "input_ids" in given and (mask := decoder.signature.get("attention_mask")):
            added[mask.name] = np.ones_like(given["input_ids"], mask.dtype)
        if tokens.name not in given and tokens.name not in self.shapes:
            rows = next((len(data) for data in given.values() if np.ndim(data) > 1), 1)
            added[tokens.name] = np.zeros((rows, 1), tokens.dtype)
            made.append(f"{tokens.name}: the start token 0")
        return added | given
