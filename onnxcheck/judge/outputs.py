"""Judges what the outputs of a conversion show at a glance: that they are blank, or have turned non-finite."""

from collections.abc import Mapping

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.findings import Symptom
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
