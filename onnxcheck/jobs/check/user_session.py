"""Serves instrumented models in sessions that users make themselves."""

import atexit
import logging
import threading
import zlib
from collections.abc import Sequence
from functools import cache, lru_cache

import onnx_ir as ir

from onnxcheck.backends.once import run_once
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.errors import InputError
from onnxcheck.graph.load import load
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import Region, as_declared, name_of
from onnxcheck.jobs.check.handover import Call, Reply
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.region import judge_region, values_to_pass_on
from onnxcheck.numerics.dtypes import Array, pack
from onnxcheck.rewriter.stored_region import decode_region

_logger = logging.getLogger("onnxcheck")
_lock = threading.Lock()  # the workers serve one region at a time


def serve(call: Call, arrays: Sequence[Array]) -> Reply:
    """Checks the region of one RunOn node. `arrays` are its inputs, then its weights."""
    count = len(arrays) - call.constants
    with _lock:
        pair = _pair(call.reference, call.candidate)
        region = _region(call.region, count, tuple(map(_fingerprint, arrays[count:])))
        inputs = {name_of(value): array for value, array in zip(region.inputs, arrays, strict=False)}
        for value, array in zip(region.constants, arrays[count:], strict=True):
            value.const_value = ir.tensor(array)
        try:
            return _run(call, region, inputs, pair)
        except BaseException:
            pair.reset()  # Ctrl-C can leave an answer unread
            raise
        finally:
            for value in region.constants:
                value.const_value = None  # the session's memory is ours only during the call


def _run(call: Call, region: Region, inputs: dict[str, Array], pair: Pair) -> Reply:
    if call.side != "reference" and call.side != "candidate":
        outcome = run_once(Step(region, call.side), inputs, pair)
        if isinstance(outcome, Failure):
            raise InputError(outcome.message)
        return Reply(outcome.values)
    seen = pair.observe(region, inputs, keep=True)
    judgement = judge_region(seen, Policy.of(pair, call.atol, call.rtol))
    symptom, message = judgement.symptom, None
    if symptom:
        message = f"{symptom.kind}, wrong side {symptom.wrong_side}: {symptom.message}"
        if worst := symptom.worst:
            message += f"; worst {worst.index}: got {worst.got}, right {worst.right}"
    elif judgement.fallback or judgement.status != "pass":
        _logger.info("not checked: %s", ", ".join(sorted(judgement.fallback) or region.node_names))
    values = None if judgement.status == "refused" else values_to_pass_on(seen, judgement)
    if values is None:
        raise InputError(message or judgement.reason)
    return Reply(as_declared(region, values), message)


@cache
def _pair(reference: str, candidate: str) -> Pair:
    specs = Spec.parse_stored(reference), Spec.parse_stored(candidate)
    pair = Pair(*map(Worker, specs))
    for worker in (pair.reference, pair.candidate):
        atexit.register(worker.close)
    return pair


@lru_cache(maxsize=10_000)
def _region(text: str, inputs: int, weights: tuple[int, ...]) -> Region:
    """Decodes a region. `weights` keeps apart two that differ in nothing else, for the workers' caches."""
    model = load(decode_region(text)).model
    graph = model.graph
    given = tuple(graph.inputs)
    del graph.inputs[inputs:]
    return Region(tuple(graph), given[:inputs], given[inputs:], tuple(graph.outputs), model.opset_imports)


def _fingerprint(array: Array) -> int:
    return hash(tuple(array.flat)) if array.dtype == object else zlib.crc32(pack(array).data)
