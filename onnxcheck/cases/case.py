"""A case is a name and a recipe, so that a catalogue is cheap to list and to send to another machine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx


@dataclass(frozen=True)
class Answer:
    """Outputs that come with a case, and how closely their source wants them met."""

    values: Sequence[Any]
    atol: float = 0.0
    rtol: float = 0.0
    binding: bool = False  # it holds even where the oracle has an opinion


@dataclass(frozen=True)
class CaseData:
    model: onnx.ModelProto
    feeds: Mapping[str, Any]
    answer: Answer | None = None
    vacuous: str = ""  # why a pass would prove nothing, if its maker can tell


@dataclass(frozen=True)
class Case:
    id: str
    op_type: str  # or "pattern:NAME", for several nodes
    dtype: str
    opset: int
    build: Callable[[], CaseData]
