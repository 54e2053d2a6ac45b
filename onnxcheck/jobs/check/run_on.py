"""Defines the RunOn op, at which the session that hosts an instrumented model hands a region over."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxcheck.custom_ops.parallel_check import judged_regions
from onnxcheck.custom_ops.registry import DOMAIN, onnx_op
from onnxcheck.jobs.check.handover import Call, Handler, Reply, RunOnSide
from onnxcheck.numerics.dtypes import Array


class _State(threading.local):
    """What RunOn nodes share. ONNX Runtime runs a graph's kernels on the thread that called it."""

    def __init__(self) -> None:
        self.handler: Handler = _serve_user_session
        self.waiting: dict[tuple[int, str], Sequence[Array]] = {}  # results for a region's second node


def _serve_user_session(call: Call, inputs: Sequence[Array]) -> Reply:
    from onnxcheck.jobs.check.user_session import serve  # imports onnx, which only instrumented models need

    return serve(call, inputs)


_state = _State()


@contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Sends this thread's RunOn calls to a job's handler. Outside the block, they come from a user's session."""
    before, _state.handler = _state.handler, handler
    try:
        yield
    finally:
        _state.handler = before


@onnx_op(op_type="RunOn", domain=DOMAIN)
def run_on(
    *inputs: Array,
    side: RunOnSide,
    region: str,
    index: int,
    constants: int,
    reference: str,
    candidate: str,
    atol: float | None = None,
    rtol: float | None = None,
) -> tuple[Array, ...]:
    """Returns one side's results for a region.

    The first of the region's two nodes runs both sides at the same time, and leaves the other its results.
    """
    waiting = _state.waiting.pop((index, side), None)
    if waiting is not None:
        return tuple(waiting)
    reply = _state.handler(Call(index, side, region, constants, reference, candidate, atol, rtol), inputs)
    if side == "candidate":
        _state.waiting[index, "reference"] = reply.values
    elif side == "reference":
        _state.waiting[index, "candidate"] = reply.values
    judged_regions.messages[index] = reply.message
    return tuple(reply.values)
