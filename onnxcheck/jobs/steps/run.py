"""Runs the loops of a job on both sides, each on its own state and both on the reference's tokens."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from onnxcheck import thresholds
from onnxcheck.align.store import Store
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.pair import Pair
from onnxcheck.errors import InputError
from onnxcheck.findings import Generation
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.decoding import Decoding
from onnxcheck.jobs.steps.loop import Loop
from onnxcheck.jobs.steps.plan import StepPlan
from onnxcheck.jobs.steps.sides import Stepper
from onnxcheck.jobs.steps.tape import Tape
from onnxcheck.judge.figures import Figures, TokenTally
from onnxcheck.judge.verdict import Gap
from onnxcheck.numerics.distance import distance, finite_or_none
from onnxcheck.numerics.dtypes import Array
from onnxcheck.search.space import Feeds


class Steps(ExitStack):
    """The samples that the loops give, and their figures. The samples last until it is closed."""

    def __init__(self, plan: StepPlan, figures: Figures, settings: Settings) -> None:
        super().__init__()
        self.plan, self._figures, self._settings = plan, figures, settings
        self.store = self.enter_context(Store(memory=0))
        self.samples: list[Sample] = []
        self.gap: Gap | None = None
        self.tallies: list[TokenTally] = []  # one for each loop of a decoder
        self._errors: list[
            float
        ] = []  # of the candidate's outputs, for each sample; infinite if it gave none
        self.lapse: Gap | None = None  # the first step that gave no figures, although the loop went on

    def run(self, reference: Stepper, candidate: Stepper, pair: Pair) -> None:
        """Runs every loop. Raises `InputError` if the reference cannot run a step that was asked for."""
        with ThreadPoolExecutor(1) as pool:
            try:
                for loop in self.plan.loops:
                    self._run_loop(loop, reference, candidate, pool)
            except BaseException:
                pair.interrupt()
                raise

    def stands_out(self) -> int | None:
        """Returns the first sample on which the candidate's outputs are much further off than on the first."""
        first = min(self._errors[:1], default=0)
        limit = max(thresholds.SEARCH_MIN_GAP, thresholds.MAGNIFYING_FACTOR * first)
        return next((number for number, error in enumerate(self._errors) if error > limit), None)

    def generation(self) -> Generation | None:
        """Returns the figures, unless the candidate could not run every step."""
        if self.gap or self.lapse:
            return None
        steps, error = max(loop.count for loop in self.plan.loops), finite_or_none(max(self._errors))
        if not self.tallies:
            return Generation(steps=steps, relative_error=error)
        at, tally = min(enumerate(self.tallies), key=lambda each: each[1].same_steps)
        together = TokenTally.joined(self.tallies)
        text = self._text(self.plan.loops[at], tally)
        return Generation(
            steps=len(tally.right),
            relative_error=error,
            top1_agreement=together.top1_agreement,
            kl=finite_or_none(together.kl),
            first_divergence=tally.same_steps if tally.same_steps < len(tally.right) else None,
            **text,
        )

    def _run_loop(self, loop: Loop, reference: Stepper, candidate: Stepper, pool: ThreadPoolExecutor) -> None:
        tape, feeds, tally = Tape(self.store), loop.first(), TokenTally()
        own: Feeds | None = feeds  # the candidate's inputs, until it fails
        for step in range(loop.count):
            self._settings.tell("generating", step, loop.count)
            running = pool.submit(candidate, own) if own else None
            right, got = reference(feeds), running.result() if running else None
            if isinstance(right, Failure) and step:
                self._stop(step, right)
                return
            tape.append(feeds)
            lines = loop.generated or ["each later step: the state that the reference has left"]
            self.samples.append(Sample(f"step {step}", partial(tape.read, step), lines, step=step))
            if isinstance(right, Failure):  # the job's own run of this sample says why
                self.gap = Gap("the later steps: the reference cannot run the model whole", self._next_step())
                return
            if not (self.plan.is_asked_for or loop.can_follow(right)):
                self.gap = Gap("a step that reads the cache: the model gives no scores of tokens")
                return
            if isinstance(got, Failure):
                self._lapse_at(step, f"which the candidate cannot run on its own state: {got.message}")
                got = None
            self._measure(loop, step, tally, feeds, right, got)
            if step + 1 < loop.count:
                feeds = loop.following(step + 1, feeds, right)
                own = own and got and feeds | loop.state(own, got)
        self.tallies += [tally] * isinstance(loop, Decoding)

    def _measure(
        self, loop: Loop, step: int, tally: TokenTally, feeds: Feeds, right: Feeds, got: Feeds | None
    ) -> None:
        if got is None:
            self._errors.append(math.inf)
        elif isinstance(loop, Decoding):
            name = loop.decoder.logits
            is_alike = name in got and got[name].shape == right[name].shape
            self._errors.append(distance(right[name], got[name]) if is_alike else math.inf)
            if not is_alike:
                self._lapse_at(step, "in which the candidate's scores have another shape")
            elif step >= loop.pending.shape[1]:
                tally.add(scores := loop.scores(step, right), loop.scores(step, got))
                if np.isnan(scores).any():
                    self.lapse = self.lapse or Gap(
                        f"the tokens from step {step}: the reference's scores have NaN"
                    )
        else:
            self._errors.append(
                max((distance(right[name], got[name]) for name in got if name in right), default=math.inf)
            )
            self._figures.add(right, got, feeds)

    def _lapse_at(self, step: int, why: str) -> None:
        next_step = "mend what stops the candidate in that step" if self.plan.is_asked_for else None
        self.lapse = self.lapse or Gap(f"the loop from step {step}, {why}", next_step)

    def _stop(self, step: int, failure: Failure) -> None:
        if self.plan.is_asked_for:
            raise InputError(f"the reference cannot run step {step}: {failure.message}")
        self.gap = Gap(f"a step that reads the cache, which the reference cannot run: {failure.message}")

    def _next_step(self) -> str | None:
        return "choose a --reference that can" if self.plan.is_asked_for else None

    def _text(self, loop: Loop, tally: TokenTally) -> dict[str, str]:
        """Returns the text of the sequence that parts first, up to there, and the token of each side."""
        tokenizer, step = self.plan.tokenizer, tally.same_steps
        if tokenizer is None or not isinstance(loop, Decoding):
            return {}
        right: Array = np.array(tally.right)
        row = int(np.argmax(right[step] != tally.got[step])) if step < len(right) else 0
        before = [*loop.first()[loop.decoder.tokens.name][row], *loop.pending[row], *right[:step, row]]
        text = tokenizer.decode(before)
        if step == len(right):
            return {"text": text}
        ours, theirs = (
            tokenizer.decode([*before, x[step][row]]).removeprefix(text) for x in (right, tally.got)
        )
        return {"text": text, "reference_token": ours, "candidate_token": theirs}
