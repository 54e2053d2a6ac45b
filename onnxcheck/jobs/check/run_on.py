"""The RunOn op: the point at which the session that hosts an instrumented model hands a region over."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from onnxcheck.custom_ops import parallel_check
from onnxcheck.custom_ops.registry import DOMAIN, onnx_op
from onnxcheck.numerics.dtypes import Array

Side = Literal["reference", "candidate", "skipped", "random", "python"]


@dataclass(frozen=True)
class Call:
    """A RunOn node's attributes."""

    index: int
    side: Side
    region: str
    constants: int
    reference: str
    candidate: str
    atol: float | None
    rtol: float | None


@dataclass(frozen=True)
class Result:
    expected: Sequence[Array]
    actual: Sequence[Array]
    message: str | None = None  # of the region's finding, for ParallelCheck to log or fail with


Handler = Callable[[Call, Sequence[Array]], Result]


class _State(threading.local):
    """ONNX Runtime runs a graph's kernels on the thread that called it."""

    def __init__(self) -> None:
        self.handler: Handler | None = None
        self.waiting: dict[tuple[int, str], Sequence[Array]] = {}
        self.messages: dict[int, str | None] = {}


state = _State()
#: Serves sessions that the user made, where no job has set `state.handler`.
default_handler: Handler | None = None


@onnx_op(op_type="RunOn", domain=DOMAIN)
def run_on(
    *inputs: Array,
    side: Side,
    region: str,
    index: int,
    constants: int,
    reference: str,
    candidate: str,
    atol: float | None = None,
    rtol: float | None = None,
) -> tuple[Array, ...]:
    """The first of a region's two nodes runs both sides, at the same time, while it has the inputs."""
    if (results := state.waiting.pop((index, side), None)) is not None:
        return tuple(results)
    handler = state.handler or default_handler
    assert handler is not None
    result = handler(Call(index, side, region, constants, reference, candidate, atol, rtol), inputs)
    if side == "candidate":
        state.waiting[index, "reference"] = result.expected
    elif side == "reference":
        state.waiting[index, "candidate"] = result.actual
    state.messages[index] = result.message
    return tuple(result.actual if side == "candidate" else result.expected)


parallel_check.arbiter = lambda index: state.messages.pop(index, None)
