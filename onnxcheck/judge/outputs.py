"""Judges the outputs of a conversion as they are: blank, newly non-finite, or too far from the original's."""

import math
from collections.abc import Mapping

import numpy as np

from onnxcheck import thresholds
from onnxcheck.backends.base import Value
from onnxcheck.findings import Note, Symptom
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.verdict import Gap
from onnxcheck.numerics.distance import pairs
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
                return Judgement.failed(symptom, "the errors of earlier sites add up to this")
    return Judgement()


def judge_end_to_end(errors: Mapping[str, float], max_error: float | None, *, narrowed: bool) -> Judgement:
    """Holds the worst output's error to --max-error. Without that, a large one that narrow types explain is a note."""
    name, error = max(errors.items(), key=lambda item: item[1], default=("", 0.0))
    if max_error is None and narrowed and error > thresholds.LARGE_CONVERSION_ERROR:
        message = (
            "the narrower types explain each site's error, but together they change the outputs much; "
            "--max-error finds nodes to keep in float"
        )
        return Judgement().noting(Note(kind="accuracy", message=message))
    if max_error is None or error <= max_error:
        return Judgement()
    finite = error if math.isfinite(error) else None
    size = "another shape, NaN or infinities" if finite is None else f"a relative error of {error:.2g}"
    message = f"{name!r} has {size}, above --max-error {max_error:g}"
    return Judgement.failed(
        Symptom(kind="value", wrong_side="candidate", message=message, output=name, relative_error=finite)
    )
