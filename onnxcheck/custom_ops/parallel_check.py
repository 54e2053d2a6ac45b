"""ParallelCheck: compares N expected tensors with N actual ones, and passes the expected ones on."""

import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from onnxcheck.custom_ops.registry import DOMAIN, NodeInfo, lookup, onnx_op
from onnxcheck.errors import InputError
from onnxcheck.findings import Element, Symptom
from onnxcheck.numerics import rules, tolerance
from onnxcheck.numerics.dtypes import Array

logger = logging.getLogger("onnxcheck")

Tolerance = Annotated[float, Meta(ge=0)]


class _JudgedRegions(threading.local):
    """Carries a region's result from its RunOn nodes, which see its inputs too, to its ParallelCheck.

    ONNX Runtime runs a graph's kernels on the thread that called it, so each thread has its own.
    """

    def __init__(self) -> None:
        self.messages: dict[int, str | None] = {}  # by the region's number: its finding, if it has one


judged_regions = _JudgedRegions()


class MismatchError(Exception):
    """A ParallelCheck with `failfast` failed."""


@onnx_op("ParallelCheck", outputs=lambda types, _: types[: len(types) // 2])
def parallel_check(
    *tensors: Array,
    atol: Tolerance = 1e-5,
    rtol: Tolerance = 1e-5,
    signed_zeros: bool = False,
    mode: str = "",
    failfast: bool = False,
    region: int = -1,
    node: NodeInfo = NodeInfo(),  # noqa: B008 (immutable)
) -> tuple[Array, ...]:
    """`mode` names a TOSA rule, such as "ulp:ulp=2", to use in place of `atol` and `rtol`."""
    count, odd = divmod(len(tensors), 2)
    if odd or any(tensor is None for tensor in tensors):
        raise InputError("ParallelCheck: the inputs must be N expected tensors, then N actual ones")
    if region >= 0:
        message = judged_regions.messages.pop(region, None)
    else:
        found = _symptoms(tensors[:count], tensors[count:], atol, rtol, signed_zeros, mode)
        message = "\n".join(_explain(symptom, first) for symptom, first in found)
    if message:
        message = f"ParallelCheck {node.name!r}: {message}"
        if failfast:
            raise MismatchError(message)
        logger.warning("%s", message)
    return tensors[:count]


def mismatches(
    expected: Sequence[Array], actual: Sequence[Array], attributes: Mapping[str, Any]
) -> list[Symptom]:
    """A symptom for each pair that a ParallelCheck with these attributes rejects; `output` is its number."""
    op = lookup(DOMAIN, "ParallelCheck")
    assert op is not None
    checked = op.check_attributes(attributes)
    rule = (checked[name] for name in ("atol", "rtol", "signed_zeros", "mode"))
    return [symptom for symptom, _ in _symptoms(expected, actual, *rule)]


def _symptoms(
    expected: Sequence[Array],
    actual: Sequence[Array],
    atol: float,
    rtol: float,
    signed_zeros: bool,
    mode: str,
) -> list[tuple[Symptom, list[Element]]]:
    compare = _comparison(atol, rtol, signed_zeros, mode)
    symptoms = []
    for index, (e, a) in enumerate(zip(expected, actual, strict=True)):
        fields: dict[str, Any]
        first: list[Element] = []
        if e.dtype != a.dtype:
            fields = {"kind": "dtype", "message": f"the type is {a.dtype}, expected {e.dtype}"}
        elif e.shape != a.shape:
            fields = {"kind": "shape", "message": f"the shape is {list(a.shape)}, expected {list(e.shape)}"}
        elif found := compare(e, a):
            message = f"{found.count:,} of {e.size:,} elements out of tolerance"
            fields = {
                "kind": "special" if found.special else "value",
                "message": message,
                "worst": found.worst,
            }
            first = found.first
        else:
            continue
        symptoms.append((Symptom(wrong_side="unknown", output=str(index), **fields), first))
    return symptoms


@functools.lru_cache
def _comparison(
    atol: float, rtol: float, signed_zeros: bool, mode: str
) -> Callable[[Array, Array], tolerance.Mismatches | None]:
    if not mode:
        # A float32 attribute holds 1e-5 as 0.99999997e-5. Its shortest decimal is what was meant.
        atol, rtol = float(str(np.float32(atol))), float(str(np.float32(rtol)))
        return functools.partial(tolerance.compare, atol=atol, rtol=rtol, signed_zeros=signed_zeros)
    rule, bound = rules.parse(mode)

    def compare(expected: Array, actual: Array) -> tolerance.Mismatches | None:
        failing = ~rule.passes(expected, actual, bound)
        if not failing.any() and not rule.verify(expected, actual, bound):  # the errors fail only together
            failing = np.asarray(expected != actual)
        return tolerance.describe(expected, actual, np.flatnonzero(failing))

    return compare


def _explain(symptom: Symptom, first: list[Element]) -> str:
    rows = [("", element) for element in first] + ([("worst ", symptom.worst)] if symptom.worst else [])
    lines = [f"  {label}{x.index}: got {x.got}, expected {x.right}" for label, x in rows]
    return "\n".join([f"output {symptom.output}: {symptom.message}", *lines])
