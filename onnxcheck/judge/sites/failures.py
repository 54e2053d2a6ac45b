"""Words the failure of a site: its symptom, and as the cause what the conversion changed there."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from msgspec import structs

from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.changes import changes
from onnxcheck.findings import Kind, Symptom
from onnxcheck.judge import symptoms
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.sites.function import Sameness
from onnxcheck.numerics.distance import finite_or_none, pairs
from onnxcheck.numerics.dtypes import is_float

_SHOWN_CHANGES = 3


def symptom(kind: Kind, message: str) -> Symptom:
    """Returns a symptom of the converted model."""
    return Symptom(kind=kind, wrong_side="candidate", message=message)


def off_by(site: Site, detail: str) -> Symptom:
    """Returns the symptom of a site whose error is too large."""
    found = symptom("value", f"its own relative error is {site.error:.2g}, {detail}")
    return structs.replace(found, relative_error=finite_or_none(site.error))


def failed(alignment: Alignment, site: Site, seen: Symptom) -> Judgement:
    """Returns a failure whose cause is what changed in the site."""
    return failed_with(seen, (change.description for change in changes(alignment, site)))


def failed_with(seen: Symptom, causes: Iterable[str]) -> Judgement:
    """Returns a failure with the first few of these causes."""
    if seen.wrong_side == "unknown":  # the original is what the converted model should equal
        seen = structs.replace(seen, wrong_side="candidate")
    return Judgement.failed(seen, "; ".join(list(causes)[:_SHOWN_CHANGES]))


def another_function(alignment: Alignment, site: Site, sameness: Sameness) -> Judgement:
    """Returns the failure of a site whose ideal results differ."""
    gap = finite_or_none(sameness.gap)
    extent = "" if gap is None else f", by {gap:.2g} (relative L2)"
    seen = symptom("value", f"it is another function: its result differs even if no step rounds{extent}")
    causes = sameness.faults or [change.description for change in changes(alignment, site)]
    judgement = failed_with(structs.replace(seen, relative_error=gap), causes)
    return replace(
        judgement,
        cause=judgement.cause or sameness.hint,
        whatever_the_type=True,
        in_a_constant=bool(sameness.faults),
    )


def swapped_branches() -> Judgement:
    """Returns the failure of an If that takes the wrong branch, though it gets the right values."""
    seen = symptom("value", "it takes one branch, and the other has the original's result")
    return Judgement.failed(
        seen,
        "its branches are swapped, its condition is negated, or it is new and one branch is wrong",
        whatever_the_type=True,
    )


def with_other_special_values(alignment: Alignment, site: Site) -> Judgement:
    """Describes a site whose error is infinite: its shape, its type, or its NaN and infinities differ."""
    expected, actual = alignment.results(site)
    if form := symptoms.of_form("", expected, actual, "candidate"):
        return failed(alignment, site, form)
    for right, got in pairs(expected, actual):
        if right is None or got is None or not is_float(right.dtype):
            continue
        wrong = np.isfinite(right) != np.isfinite(got)
        if not wrong.any():
            continue
        seen = symptom("special", f"{wrong.sum():,} of {wrong.size:,} elements are finite on one side only")
        largest = np.abs(right[wrong]).max()
        if largest < math.inf and np.isinf(site.view.encode(right)).any():
            return Judgement.failed(seen, f"values up to {largest:.3g} overflow {site.narrowed.name}")
        judgement = failed(alignment, site, seen)
        return replace(
            judgement, cause=judgement.cause or f"a value inside leaves the range of {site.narrowed.name}"
        )
    return failed(alignment, site, symptom("special", "its NaN or infinities differ"))
