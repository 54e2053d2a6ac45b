"""Defines the one record that every judge answers with, and the settings that they judge by."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from onnxcheck import thresholds
from onnxcheck.backends.pair import Pair
from onnxcheck.findings import Note, Symptom
from onnxcheck.numerics.precision import Precision, unit_roundoff


@dataclass(frozen=True)
class Policy:
    """What each side computes float32 in, and any fixed tolerances that replace the bounds."""

    reference: Precision = "f32"
    candidate: Precision = "f32"
    atol: float | None = None
    rtol: float | None = None
    screen: bool = True  # if false, even identical results go to the oracle
    rejects_inaccuracy: bool = False  # no published limit excuses an error that is far beyond good practice

    @classmethod
    def of(cls, pair: Pair, atol: float | None = None, rtol: float | None = None) -> "Policy":
        """Returns the policy for two backends. With the oracle as the reference, nothing is screened."""
        screen = pair.reference.spec.name != "oracle"
        return cls(pair.reference.precision, pair.candidate.precision, atol, rtol, screen)

    @property
    def has_tolerances(self) -> bool:
        """Whether the user gave --atol or --rtol."""
        return self.atol is not None or self.rtol is not None

    @property
    def tolerances(self) -> tuple[float, float]:
        """The values of --atol and --rtol, with the default for one that was not given."""
        atol, rtol = (thresholds.DEFAULT_TOLERANCE if x is None else x for x in (self.atol, self.rtol))
        return atol, rtol

    @property
    def coarser(self) -> Precision:
        """The precision of the side that rounds more."""
        return max(self.reference, self.candidate, key=lambda each: unit_roundoff(np.float32, each))

    def unit(self, dtype: DTypeLike) -> float:
        """Returns the relative size of one rounding of this type, on the side that rounds more."""
        return max(unit_roundoff(dtype, self.reference), unit_roundoff(dtype, self.candidate))


class Doubt(Enum):
    """Why a result could be called neither right nor wrong."""

    NO_ORACLE = auto()  # the oracle lacks the op, or this use of it
    UNSPECIFIED = auto()  # the ONNX spec does not say what the result is
    INVALID_INPUTS = auto()  # the spec rejects the inputs
    ROUNDING_DECIDES = auto()  # a shape or a branch depends on rounding
    WIDE_BOUNDS = auto()  # the error is large, and so are the bounds
    SHARED_FAULT = auto()  # both sides leave the bounds in the same way
    NOT_ALIGNED = auto()  # a site is too large to have bounds


@dataclass(frozen=True)
class Judgement:
    """The answer for one region, site, case, side or whole-model run. The default is a plain pass.

    The statuses are those of a report's nodes, and "refused": no side has a result and no backend is to
    blame, so the model or its inputs are. `reason`, `cause` and messages are for people; code decides on the
    other fields.
    """

    status: Literal["pass", "fail", "unjudged", "unsupported", "fallback", "random", "python", "refused"] = (
        "pass"
    )
    reason: str = ""  # for a status other than pass and fail
    doubt: Doubt | None = None  # of the status unjudged
    notes: tuple[Note, ...] = ()

    # Of a failure.
    symptom: Symptom | None = None
    cause: str = ""
    lower_precision: Precision | None = None  # would explain it, had the wrong side declared that
    provisional: bool = False  # it stands only if every sample shows it
    whatever_the_type: bool = False  # of a site: it is another function, so no narrow type excuses it
    in_a_constant: bool = False  # of a site: a constant is wrong, so its nodes are to blame, and no lost one
    of_the_backend: bool = False  # of a site: all sites with this cause share one fault, whatever their ops
    broken_at: tuple[str, ...] = ()  # of a site that cannot run: its culprits. All such sites are one fault
    shrink_above: float | None = (
        None  # of a whole model: the gap above which a part of it still has the fault
    )

    # Of a pass.
    vacuous: str = ""  # why it proves little, if it does
    left_open: bool = False  # the spec accepts any result in some elements
    zero_sign: Symptom | None = None  # arithmetic gave a zero of the other sign, which may or may not matter

    fallback: frozenset[str] = frozenset()  # the nodes that did not run on the candidate's own device
    differences: tuple[float, ...] = ()  # for each output, the `distance` between the sides

    @classmethod
    def failed(cls, symptom: Symptom, cause: str = "", **fields: Any) -> "Judgement":
        """Returns a failure with this symptom."""
        return cls("fail", symptom=symptom, cause=cause, **fields)

    @classmethod
    def unjudged(cls, doubt: Doubt, reason: str) -> "Judgement":
        """Returns the answer that neither right nor wrong could be shown."""
        return cls("unjudged", reason, doubt)

    def noting(self, *notes: Note) -> "Judgement":
        """Returns a copy with more notes. Whoever records them adds the nodes."""
        return replace(self, notes=(*self.notes, *notes)) if notes else self
