"""Describes what went wrong as a `Symptom`, in the same words for every job."""

import math
from typing import Any

import numpy as np

from onnxcheck.backends.outcome import Failure
from onnxcheck.findings import Side, Symptom
from onnxcheck.numerics.distance import distance, pairs
from onnxcheck.numerics.dtypes import Array, is_float, to_onnx
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.maps import Table, maps_of
from onnxcheck.numerics.tolerance import Mismatches

_SHOWN_KEYS = 4


def of_failure(failure: Failure, side: Side) -> Symptom:
    """Returns the symptom of an error, a crash or a timeout."""
    assert failure.kind != "unsupported"
    message = f"cannot be loaded: {failure.message}" if failure.loading else failure.message
    return Symptom(kind=failure.kind, wrong_side=side, message=message, exit_status=failure.exit_status)


def of_form(output: str, right: object, got: object, side: Side) -> Symptom | None:
    """Returns the symptom of a difference in structure, type or shape, if there is one.

    `right` is a value, or the oracle's intervals for one. It is only "the other side's" if `side` is unknown.
    """
    against = "against" if side == "unknown" else "and should be"
    if isinstance(right, Table):
        right = maps_of(right.keys, right.cells.value)
    if isinstance(right, list) and isinstance(got, list) and len(right) == len(got):
        symptoms = (of_form(output, *items, side) for items in zip(right, got, strict=True))
        return next(filter(None, symptoms), None)
    if isinstance(right, dict) and isinstance(got, dict) and right.keys() != got.keys():
        message = f"the keys are {_keys(got, right)}, {against} {_keys(right, got)}"
        return Symptom(kind="shape", wrong_side=side, message=message, output=output)
    if (
        isinstance(right, Interval | np.ndarray)
        and isinstance(got, np.ndarray)
        and not _same_type(right, got)
    ):
        message = f"the type is {got.dtype}, {against} {right.dtype}"
        return Symptom(kind="dtype", wrong_side=side, message=message, output=output)
    if _outline(right) != _outline(got):
        message = f"the shape is {_outline(got)}, {against} {_outline(right)}"
        return Symptom(kind="shape", wrong_side=side, message=message, output=output)
    return None


def of_mismatches(output: str, expected: Array, actual: Array, found: Mismatches, problem: str) -> Symptom:
    """Returns the symptom of two sides that differ, where nothing says which of them is right."""
    error = distance(expected, actual)
    return Symptom(
        kind="special" if found.special else "value",
        wrong_side="unknown",
        message=counted(found.count, expected, problem),
        output=output,
        worst=found.worst,
        relative_error=error if math.isfinite(error) and is_float(expected.dtype) else None,
    )


def counted(count: int, value: object, problem: str) -> str:
    """Returns "3 of 8 elements are" and the problem, for this many elements of a value."""
    size = sum(tensor.size for tensor, _ in pairs(value, value) if tensor is not None)
    return f"{count:,} of {size:,} elements {'is' if count == 1 else 'are'} {problem}"


def is_about_a_zero_sign(symptom: Symptom) -> bool:
    """Tells whether the worst that is wrong is the sign of a zero."""
    worst = symptom.worst
    return symptom.kind == "special" and worst is not None and float(worst.got) == float(worst.right) == 0


def _same_type(right: Interval | Array, got: Array) -> bool:
    return right.dtype == got.dtype or to_onnx(right.dtype) == to_onnx(got.dtype)


def _keys(one: dict[Any, Any], other: dict[Any, Any]) -> str:
    """Lists a few keys of a map, first those that the other lacks."""
    keys = [repr(key) for key in sorted(one, key=other.__contains__)]
    return f"[{', '.join(keys[:_SHOWN_KEYS])}{', ...' * (len(keys) > _SHOWN_KEYS)}]"


def _outline(value: object) -> str:
    if isinstance(value, list | dict):
        return f"a {'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    return str(list(value.shape)) if isinstance(value, Interval | np.ndarray | np.generic) else "nothing"
