"""Tells which failures on a searched sample are faults.

Any finite type runs out of range at some scale, and a search reaches values at which two sites differ to no
effect. Both are worth knowing, and no fault of a backend or of a conversion.
"""

import math
from collections.abc import Iterable

import numpy as np

from onnxcheck.backends.base import Value
from onnxcheck.findings import Symptom
from onnxcheck.judge.judgement import Policy
from onnxcheck.numerics.dtypes import is_float_tensor
from onnxcheck.numerics.precision import Precision, format_of
from onnxcheck.search.trial import Strain

OF_VALUES = ("value", "special")


def range_left_by_region(inputs: Iterable[Value], symptom: Symptom, policy: Policy, strain: Strain) -> str:
    """Returns the type whose range explains the failure of a region, or "" if it is a fault."""
    if strain is not Strain.EXAGGERATED or symptom.kind not in OF_VALUES:
        return ""
    return strained_type(inputs, policy.coarser)


def stands_for_whole_model(symptom: Symptom, strain: Strain) -> bool:
    """Tells whether a fault that only the uncut model shows on a searched sample is a finding.

    Such a run has no exact inputs for each op, so ties and large scales magnify its rounding without bound.
    """
    if symptom.kind == "value":
        return strain is Strain.NONE
    return symptom.kind != "special" or strain is not Strain.EXAGGERATED


def strained_type(tensors: Iterable[Value], precision: Precision) -> str:
    """Returns the type of the first tensor whose largest element has no square in it, as a variance needs."""
    for data in (x for x in tensors if is_float_tensor(x) and x.size):
        held = format_of(data.dtype, precision)
        largest = float(np.nan_to_num(np.abs(data.astype(np.float64)), posinf=math.inf).max())
        if largest > math.sqrt(held.largest) or 0 < largest < math.sqrt(held.smallest_normal):
            return data.dtype.name if held == format_of(data.dtype) else precision
    return ""
