"""Judges the outputs of a conversion as they are: blank, newly non-finite, or too far from the original's."""

import math
from collections.abc import Mapping

import numpy as np

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.findings import Note, Symptom
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.verdict import Gap
from onnxcheck.numerics.distance import finite_or_none, pairs
from onnxcheck.numerics.dtypes import is_float


def gap_from_blank_outputs(right: Mapping[str, Value]) -> Gap | None:
    """Returns a gap if all of the original's outputs are empty or NaN, which any conversion would match."""
    tensors = (x for value in right.values() for x, _ in pairs(value, value) if x is not None and x.size)
    if any(not is_float(x.dtype) or not np.isnan(x).all() for x in tensors):
        return None
    what = "the outputs, which are empty or NaN in the original on these inputs"
    return Gap(what, "give --inputs on which the original has a real result")


def judge_special_values(right: Mapping[str, Value], got: Mapping[str, Value]) -> Judgement:
    """Fails an output that has a NaN or an infinity, where all of the original's is finite."""
    for name in (name for name in right if name in got):
        for one, other in pairs(right[name], got[name]):
            if one is None or other is None or not is_float(one.dtype):
                continue
            if np.isfinite(one).all() and not np.isfinite(other).all():
                message = f"the output {name!r} has NaN or infinities, and the original's has none there"
                symptom = Symptom(kind="special", wrong_side="candidate", message=message, output=name)
                return Judgement.failed(symptom)
    return Judgement()


def judge_end_to_end(output: str, error: float, max_error: float | None, *, deployed: bool) -> Judgement:
    """Holds the worst output's error to --max-error. `deployed` says that a default session has it."""
    if max_error is None or error <= max_error:
        return Judgement()
    size = f"a relative error of {error:.2g}" if error < math.inf else "another shape, NaN or infinities"
    message = f"{output!r} has {size}{' in a default session' * deployed}, above --max-error {max_error:g}"
    return Judgement.failed(
        Symptom(
            kind="value",
            wrong_side="candidate",
            message=message,
            output=output,
            relative_error=finite_or_none(error),
        )
    )


def note_on_large_error(error: float, reason: str, nodes: list[str]) -> Note | None:
    """Returns a note with the reason for an end-to-end error that passes, if it is large."""
    if error <= thresholds.LARGE_CONVERSION_ERROR:
        return None
    extent = f"by {error:.2g}" if error < math.inf else "in shape, NaN or infinity"
    message = f"every site is right, and the outputs differ {extent} because {reason}"
    return Note(kind="accuracy", message=message, nodes=nodes)


def departs_when_deployed(written: float, deployed: float) -> bool:
    """Tells whether a default session's end-to-end error is far beyond that of the nodes as written."""
    return deployed > max(thresholds.LARGE_CONVERSION_ERROR, thresholds.DEPLOYED_SITE_MARGIN * written)
