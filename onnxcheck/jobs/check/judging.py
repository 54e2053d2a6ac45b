"""Has large regions judged on other threads, while the main one fetches those that follow."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from onnxcheck.backends.outcome import Outcome
from onnxcheck.backends.pair import Observation
from onnxcheck.jobs.check.reference_run import CROWDING_BYTES
from onnxcheck.judge.judgement import Judgement, Policy
from onnxcheck.judge.region import judge_region
from onnxcheck.threads import thread_pool

_WORTH_A_THREAD = 256 << 10  # bytes of tensors


class Foreseen(NamedTuple):
    """What a batch has shown of one region."""

    seen: Observation
    size: int  # the bytes of its tensors
    again: Callable[[], Outcome | None]  # runs the candidate's batch once more
    give_up: Callable[[], None]  # has all later regions run alone


class Prejudged(NamedTuple):
    """A region from a batch, and what waits for its judgement."""

    foreseen: Foreseen
    judgement: Callable[[], Judgement]


def judged_ahead(regions: Iterable[Foreseen | None], policy: Policy) -> Iterator[Prejudged | None]:
    """Yields the regions in their order. It reads on only while the next to go is with a thread."""
    waiting: deque[Prejudged | None] = deque()
    held = 0
    with thread_pool() as pool:
        for region in regions:
            if region:
                judge = partial(judge_region, region.seen, policy)
                waiting.append(Prejudged(region, pool.submit(judge).result if _is_large(region) else judge))
                held += region.size
                del judge
            else:
                waiting.append(None)
            del region  # it holds the tensors
            while waiting and not (waiting[0] and _is_large(waiting[0].foreseen) and held <= CROWDING_BYTES):
                held -= waiting[0].foreseen.size if waiting[0] else 0
                yield waiting.popleft()
        yield from waiting


def _is_large(region: Foreseen) -> bool:
    """One that crowds others out stays on the main thread, and the screen shares out its slices."""
    return _WORTH_A_THREAD <= region.size <= CROWDING_BYTES
