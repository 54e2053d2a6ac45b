"""Checks whether a message that one side encodes survives decoding on the other.

A range coder's table must be the same to the last bit at both ends, so here rounding excuses nothing. Regions
start from the reference's values, which hides such a difference; so the candidate computes each table whole.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.backends.worker import Worker
from onnxcheck.custom_ops.range_coding import decode_prefix, range_encode
from onnxcheck.custom_ops.registry import DOMAIN
from onnxcheck.errors import InputError
from onnxcheck.findings import Element, Note, Symptom
from onnxcheck.graph.plan import Plan
from onnxcheck.graph.region import Region, is_constant, name_of, operands
from onnxcheck.jobs.check.sample_run import SampleRun
from onnxcheck.judge.verdict import Gap
from onnxcheck.localize.suspect import Suspect
from onnxcheck.numerics.dtypes import Array

_CODERS = {(DOMAIN, "RangeEncode"), (DOMAIN, "RangeDecode")}
# What lies between a codec's rounded latents and the symbols that it transmits for them.
_RELABELLING = {
    "Add", "Cast", "Clip", "Flatten", "Identity", "Reshape", "Squeeze", "Sub", "Transpose", "Unsqueeze",
}  # fmt: skip


class _CannotRun(Exception):
    """A table cannot be computed on its own."""


def check_range_coders(
    plan: Plan, pair: Pair, runs: Sequence[SampleRun], suspects: Sequence[Suspect]
) -> Iterator[tuple[Region, Suspect | Note | Gap]]:
    """Yields each coder that loses a symbol, that might on other inputs, or that cannot be checked."""
    coders = [step.region for step in plan.steps if step.region.nodes[0].op_identifier()[:2] in _CODERS]
    # Downstream of a fault, a lost symbol is only its symptom.
    excused = {node for suspect in suspects for node in suspect.region.nodes}
    excused |= {node for step in plan.steps if step.role == "skipped" for node in step.region.nodes}
    for coder in coders:
        [node] = coder.nodes
        try:
            for run in runs:
                outcome = _transmit(node, plan.model, _known(plan.model, run), excused, pair)
                if isinstance(outcome, Symptom):
                    yield coder, Suspect(coder, None, outcome, run.number)
                    break
                if outcome:
                    yield coder, outcome
        except _CannotRun as error:
            yield coder, Gap(f"whether both sides build the same table for {node.name!r}: {error}")


def _transmit(
    coder: ir.Node, model: ir.Model, known: dict[ir.Value, Value], excused: set[ir.Node], pair: Pair
) -> Symptom | Note | None:
    """Sends one sample's message from the reference to the candidate. Returns None if their tables are equal."""
    table = operands(coder)[-1]
    if is_constant(table) or table in known:
        return None
    if coder.graph is not model.graph:
        raise _CannotRun("it is inside an If, Loop or Scan")
    if not excused.isdisjoint(_upstream(model, [table], known).nodes):
        return None
    symbols = operands(coder)[0] if coder.op_type == "RangeEncode" else coder.outputs[0]
    sent = [value for node in model.graph for value in _transmitted(node)]
    sender = _compute(pair.reference, model, [symbols, table, *sent], known)
    # The receiver decodes whole numbers exactly, however its own device would have rounded them.
    received = {value: sender[value] for value in sent if (sender[value] % 1 == 0).all()}
    receiver = _compute(pair.candidate, model, [table], known | received)
    if np.array_equal(sender[table], receiver[table]):
        return None
    precision = coder.attributes["precision"].as_int()
    message = "the sides build different tables for a range coder; this message survives, but others may not"
    lost = first_symbol_lost(sender[symbols], sender[table], receiver[table], precision)
    return lost or Note(kind="range-coder", message=message)


def first_symbol_lost(symbols: Array, expected: Array, actual: Array, precision: int) -> Symptom | None:
    """Encodes with the reference's table and decodes with the candidate's, and says where that goes wrong."""

    def lost(message: str, worst: Element | None = None) -> Symptom:
        return Symptom(kind="value", wrong_side="unknown", message=message, worst=worst)

    try:
        decoded = decode_prefix(
            range_encode(symbols, expected, precision=precision), symbols.shape, actual, precision
        )
    except InputError as error:
        return lost(f"no message gets from the reference to the candidate: {error}")
    wrong = np.flatnonzero(decoded != symbols.ravel()[: decoded.size])
    first = int(wrong[0]) if wrong.size else decoded.size
    if first == symbols.size:
        return None
    index = [int(each) for each in np.unravel_index(first, symbols.shape)]
    got = str(decoded[first]) if wrong.size else "no symbol"
    return lost(
        f"the candidate loses the reference's message after {first:,} of {symbols.size:,} symbols: their tables "
        "differ, and even a difference within rounding breaks a range coder",
        Element(index=index, got=got, right=str(symbols.flat[first])),
    )


def _known(model: ir.Model, run: SampleRun) -> dict[ir.Value, Value]:
    """Returns what both sides share: the inputs, and the results of random ops and Python kernels."""
    feeds = run.sample.feeds
    known: dict[ir.Value, Value] = {
        x: x.const_value.numpy() for x in model.graph.inputs if x.const_value is not None
    }
    known |= {x: feeds[name_of(x)] for x in model.graph.inputs if x.name in feeds}
    for step, results in run.once.items():
        known.update(zip(step.region.outputs, results[0], strict=True))
    return known


def _transmitted(node: ir.Node) -> Iterator[ir.Value]:
    """Yields an encoder's symbols, and the tensors that they only relabel."""
    values = operands(node)[:1] if node.op_identifier()[:2] == (DOMAIN, "RangeEncode") else []
    while len(values) == 1:
        yield values[0]
        producer = values[0].producer()
        if producer is None or producer.op_type not in _RELABELLING:
            return
        data = operands(producer)[: 2 if producer.op_type in ("Add", "Sub") else 1]
        values = [value for value in data if not is_constant(value)]


def _upstream(model: ir.Model, outputs: Sequence[ir.Value], known: Collection[ir.Value]) -> Region:
    """Returns the nodes that compute `outputs` from what is known."""
    wanted, nodes = set(outputs), []
    for node in reversed(model.graph):
        if any(x in wanted and x not in known and not is_constant(x) for x in node.outputs):
            nodes.append(node)
            wanted.update(operands(node))
    return Region.carve(nodes[::-1], outputs, model.opset_imports)


def _compute(
    worker: Worker, model: ir.Model, wanted: Sequence[ir.Value], known: Mapping[ir.Value, Value]
) -> dict[ir.Value, Value]:
    values = {x: x.const_value.numpy() for x in wanted if x.const_value is not None} | dict(known)
    if missing := [value for value in dict.fromkeys(wanted) if value not in values]:
        region = _upstream(model, missing, known)
        [outcome] = run_region([worker], region, {name_of(x): known[x] for x in region.inputs})
        if isinstance(outcome, Failure):
            raise _CannotRun(f"{worker.spec}: {outcome.message}")
        values.update(zip(missing, outcome.values, strict=True))
    return values
