"""Holds what a PyTorch module did on one sample."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxcheck.align.trace import Trace


class Readout(NamedTuple):
    """A tensor's value that went to Python, where no exporter that traces can follow it."""

    module: str
    statement: str
    is_condition: bool  # as in `if x.max() > 8`, and not as in `x.item()`
    value: str


@dataclass(eq=False)
class ModuleTrace(Trace):
    """A trace whose nodes are traced ops. Submodules go by their names in `named_modules()`.

    A node has the same name on every sample on which the same statement runs it.
    """

    results: dict[str, list[ir.Value]] = field(default_factory=dict)  # of each submodule that was called
    passed_through: dict[ir.Value, list[str]] = field(
        default_factory=dict
    )  # those that returned it as it came
    readouts: list[Readout] = field(default_factory=list)
