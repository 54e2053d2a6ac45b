"""Control flow."""

from itertools import count

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import exact, ints, moved, require
from onnxcheck.oracle.evaluate import Body, Bounded
from onnxcheck.oracle.registry import NoOracle, kernel

_MOST_ITERATIONS = 10_000  # a loop that never ends must not hang the verdict


def _holds(condition: Bounded) -> bool:
    assert isinstance(condition, Interval)
    require(condition.size == 1, "a condition has one element")
    return bool(exact(condition).item())


def _stacked(steps: list[Bounded], axis: int = 0) -> Interval:
    tensors = [step for step in steps if isinstance(step, Interval)]
    if not tensors:
        raise NoOracle("a loop that never runs does not show its outputs' shapes")
    require(len({x.shape for x in tensors}) == 1, "a scanned output changes its shape")
    return moved(lambda *arrays: np.stack(arrays, axis), *tensors)


@kernel("If")
def if_(condition: Interval, *, then_branch: Body, else_branch: Body) -> tuple[Bounded, ...]:
    return tuple(then_branch() if _holds(condition) else else_branch())


@kernel("Loop")
def loop(
    trips: Interval | None = None, condition: Interval | None = None, *initial: Bounded, body: Body
) -> tuple[Bounded, ...]:
    going: Bounded = Interval.of(True) if condition is None else condition
    state, rows = list(initial), []
    for index in count() if trips is None else range(ints(trips)[0]):
        if not _holds(going):
            if condition is None:
                raise NoOracle("runtimes disagree on whether a loop without a condition reads its body's")
            break
        if index == _MOST_ITERATIONS:
            raise NoOracle("the loop runs too long for the oracle")
        going, *results = body(Interval.of(index, np.int64), going, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    scanned = range(len(body.graph.outputs) - 1 - len(state))
    return (*state, *(_stacked([row[column] for row in rows]) for column in scanned))


@kernel("Scan", since=9)
def scan(
    *xs: Interval,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Bounded, ...]:
    def oriented(x: Interval, axis: int, backward: int) -> Interval:
        return moved(lambda v: np.moveaxis(v, axis, 0)[:: -1 if backward else 1], x)

    def step(x: Interval, index: int) -> Interval:
        return moved(lambda v: v[index, ...], x)

    state: list[Bounded] = list(xs[:-num_scan_inputs])
    zeros, rows = [0] * (len(xs) + len(body.graph.outputs)), []
    sources = list(map(oriented, xs[len(state) :], scan_input_axes or zeros, scan_input_directions or zeros))
    require(len({x.shape[0] for x in sources}) == 1, "the scanned inputs differ in length")
    for index in range(sources[0].shape[0]):
        results = body(*state, *(step(x, index) for x in sources))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    columns = zip(
        range(len(body.graph.outputs) - len(state)),
        scan_output_axes or zeros,
        scan_output_directions or zeros,
        strict=False,
    )
    return (
        *state,
        *(_stacked([row[at] for row in rows[:: -1 if back else 1]], axis) for at, axis, back in columns),
    )
