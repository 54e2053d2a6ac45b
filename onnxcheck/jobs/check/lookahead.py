"""Has both sides run the regions of a sample before the judge gets to them, many in one session.

The reference runs one chain (`reference_run`), the candidate a batch before that, and the judge takes the batch
before that again. All this only saves time. Where a batch fails, its regions run alone, and a fault counts only
if it is not the batch's own (`regions`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile

from onnxcheck.backends.base import Value
from onnxcheck.backends.batches import Shares, can_be_linked, start_batch
from onnxcheck.backends.outcome import Failure, Outcome
from onnxcheck.backends.pair import Observation, Pair
from onnxcheck.graph.batch import Batch
from onnxcheck.graph.declarations import axis_sizes
from onnxcheck.graph.plan import Plan, Step
from onnxcheck.graph.region import Region
from onnxcheck.graph.save import INLINE_BYTES
from onnxcheck.graph.weights import weight_of
from onnxcheck.jobs.check.judging import Foreseen, Prejudged, judged_ahead
from onnxcheck.jobs.check.reference_run import (
    CROWDING_BYTES,
    NODES,
    TENSOR_BYTES,
    WEIGHT_BYTES,
    Expected,
    ReferenceRun,
)
from onnxcheck.judge.judgement import Policy
from onnxcheck.numerics.distance import identical

_COMPILED = 16  # a batch is this many times as large for a backend that compiles each


class Lookahead:
    """Serves one sample of a plan without control flow. `tensors` are the host's, as they are at each step."""

    def __init__(
        self, pair: Pair, policy: Policy, plan: Plan, tensors: Mapping[str, Value], *, keep: bool
    ) -> None:
        self._pair, self._plan, self._tensors, self._keep = pair, plan, tensors, keep
        self._policy = policy
        self._positions = {step: position for position, step in enumerate(plan.steps)}
        shapes = {name: getattr(data, "shape", ()) for name, data in tensors.items()}
        self._axes = axis_sizes(plan.model.graph, shapes)
        self._coming: Iterator[Prejudged | None] = iter(())
        self._is_off = False
        #: The batches on which the candidate has failed.
        self.failed: list[tuple[Batch, Failure]] = []

    def take(self, step: Step, inputs: Mapping[str, Value]) -> Prejudged | None:
        """Returns what is known of the next checked step, or None if it has to run alone."""
        if self._is_off or not _can_be_batched(step):
            return None
        try:
            known = next(self._coming)
        except StopIteration:
            steps = self._plan.steps
            rest = (steps[position] for position in range(self._positions[step], len(steps)))
            regions = (each.region for each in takewhile(_can_be_batched, rest))
            self._coming = judged_ahead(self._through(regions), self._policy)
            known = next(self._coming)
        if known and not all(
            x is inputs[k] or identical(x, inputs[k]) for k, x in known.foreseen.seen.inputs.items()
        ):
            # An earlier region has passed on other values than the reference's first ones.
            self._give_up()
            return None
        return known

    def _through(self, regions: Iterator[Region]) -> Iterator[Foreseen | None]:
        """Yields an item for each region, at least up to the first that the reference fails on."""
        reference = ReferenceRun(
            self._pair.reference, self._plan, regions, self._tensors, self._axes, keep=self._keep
        )
        running: Iterator[Foreseen | None] = iter(())
        for group in self._groups(reference):
            if self._is_crowding(group):
                yield from running
                yield from self._start(group)
            else:
                finished, running = running, self._start(group)
                yield from finished
            del group
        yield from running
        self._heed(reference.failure)
        yield from [None] * len(reference.failed)

    def _groups(self, reference: ReferenceRun) -> Iterator[list[Expected]]:
        scale = _COMPILED if self._pair.candidate.compiles else 1
        group: list[Expected] = []
        tensors = weights = nodes = 0
        for expected in reference:
            group.append(expected)
            tensors += expected.size
            weights += weight_of(expected.region)
            nodes += len(expected.region.nodes)
            del expected
            if tensors >= TENSOR_BYTES * scale or weights >= WEIGHT_BYTES * scale or nodes >= NODES * scale:
                yield group
                group, tensors, weights, nodes = [], 0, 0, 0
        yield from filter(None, [group])

    def _is_crowding(self, group: Sequence[Expected]) -> bool:
        return sum(each.size for each in group) > CROWDING_BYTES

    def _start(self, group: Sequence[Expected]) -> Iterator[Foreseen | None]:
        """Starts a batch on the candidate, and returns what yields its regions."""
        batch, inputs = Batch([each.region for each in group]), [each.inputs for each in group]
        return self._results(group, batch, start_batch(self._pair.candidate, batch, inputs, keep=self._keep))

    def _results(
        self, group: Sequence[Expected], batch: Batch, wait: Callable[[], Shares | Failure]
    ) -> Iterator[Foreseen | None]:
        def again(position: int) -> Outcome | None:
            shares = start_batch(self._pair.candidate, batch, [each.inputs for each in group], keep=False)()
            return shares if isinstance(shares, Failure) else shares[position]

        for position, (each, actual) in enumerate(zip(group, self._outcomes(batch, wait()), strict=True)):
            if actual is None:
                yield None
            else:
                seen = Observation(each.region, each.inputs, each.outputs, actual)
                yield Foreseen(seen, each.size, partial(again, position), self._give_up)

    def _outcomes(self, batch: Batch, shares: Shares | Failure) -> Sequence[Outcome | None]:
        if not isinstance(shares, Failure):
            return shares
        [first, *others] = batch.regions
        if not others and not (self._pair.candidate.takes_links and can_be_linked(first)):
            return [shares]  # it has run alone
        self.failed.append((batch, shares))
        self._heed(shares)
        return [None] * len(batch.regions)

    def _heed(self, failure: Failure | None) -> None:
        """Gives up after a timeout, since each further hang would be waited for twice."""
        if failure and failure.kind == "timeout":
            self._give_up()

    def _give_up(self) -> None:
        self._is_off, self._coming = True, iter(())


def _can_be_batched(step: Step) -> bool:
    return (
        step.role == "checked" and bool(step.region.outputs) and weight_of(step.region) <= INLINE_BYTES // 2
    )
