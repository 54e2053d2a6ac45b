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
from onnxcheck.jobs.steps.decoding import Decoding, Start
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

    def starts(self) -> list[Sample]:
        """Returns step 0 of each loop."""
        return [Sample("step 0", loop.first, loop.generated, step=0) for loop in self.loops]

    def require_outputs(self, known: Container[str]) -> None:
        """Raises `InputError` unless the reference gives every output that the next step needs."""
        if lacking := [name for name in self.loops[0].needs if name not in known]:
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
        decoder, is_asked_for = Decoder.of(self.model.graph), settings.generate or settings.prompt is not None
        if decoder is None and is_asked_for:
            raise InputError(
                "--generate and --prompt need a model that takes input_ids and gives scores; for other models with "
                "state, name it with --feedback OUTPUT=INPUT"
            )
        if decoder is None or not (is_asked_for or decoder.caches):
            return None
        starts = self._given(decoder)
        if not is_asked_for and self._is_settled(decoder, starts):
            return None
        tokenizer = find_tokenizer(self.paths, is_needed=settings.prompt is not None)
        return StepPlan(
            [self._decoding(decoder, x, tokenizer) for x in starts], tokenizer, bool(is_asked_for)
        )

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

    def _is_settled(self, decoder: Decoder, starts: Sequence[Mapping[str, Value]]) -> bool:
        """Tells whether the user has said what a cache holds or how long it is, or the model takes no second step."""
        named = {*self.shapes, *(name for start in starts for name in start)}
        for cache in (each for each in decoder.caches if not each.is_cross):
            length = None if cache.length_axis is None else (cache.declared.dims or ())[cache.length_axis]
            if cache.declared.name in named or length in self.dims:
                return True
        mask, tokens = decoder.roles.get("mask"), decoder.tokens
        length = (tokens.dims or (None, None))[1]
        covers_a_past = any(
            np.shape(x[mask.name]) != np.shape(x.get(tokens.name, 0))
            for x in starts
            if mask and mask.name in x
        )
        return covers_a_past or (isinstance(length, int) and length > 1)

    def _decoding(self, decoder: Decoder, given: dict[str, Value], tokenizer: Tokenizer | None) -> Decoding:
        settings, name, made = self.settings, decoder.tokens.name, []
        if settings.prompt is not None and "input_ids" in given:
            raise InputError("--prompt and --inputs both give input_ids")
        is_free = not (given or self.dims or self.shapes or isinstance((decoder.tokens.dims or "BT")[1], int))
        text = _PROMPT if settings.prompt is None and settings.generate and is_free else settings.prompt
        if tokenizer and text is not None:
            ids = tokenizer.encode(text).astype(
                look_up(dict(decoder.signature), "input_ids", "--prompt").dtype
            )
            given, made = given | {"input_ids": ids}, [f"input_ids: the prompt {text!r}"]
        if decoder.has_encoder and "input_ids" in given and "attention_mask" in decoder.signature:
            given = {
                "attention_mask": np.ones_like(given["input_ids"], decoder.signature["attention_mask"].dtype)
            } | given
        if decoder.has_encoder and settings.generate and name not in given and name not in self.shapes:
            rows = next((len(data) for data in given.values() if np.ndim(data) > 1), 1)
            given = given | {name: np.zeros((rows, 1), decoder.tokens.dtype)}
            made.append(f"{name}: the start token 0")
        start = Start(given, self.dims, self.shapes, self.seed, batch=1 if settings.generate else 2)
        decoding = Decoding(self.model, decoder, start, settings.generate or _UNASKED_STEPS)
        decoding.generated[:0] = made
        return decoding
