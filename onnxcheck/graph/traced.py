"""Defines *traced* nodes, each of which stands for one op that a PyTorch module ran, and runs them again.

A traced node carries its op as a function on NumPy arrays, so nothing outside `onnxcheck.pytorch` needs torch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol

import onnx_ir as ir

from onnxcheck.graph.region import Region
from onnxcheck.numerics.dtypes import Array

DOMAIN = "pytorch"
_CALL, _OWNER = "onnxcheck.call", "onnxcheck.owner"


class ReplayError(Exception):
    """An op cannot run on these inputs, or in this type."""


class Replay(Protocol):
    """Runs an op on other inputs. Raises `ReplayError`."""

    def __call__(self, inputs: Sequence[Any], *, wide: bool = False) -> list[Any]:
        """Returns the op's results. With `wide`, every float is float64."""


@dataclass(frozen=True)
class Call:
    """One op that a module ran."""

    replay: Replay
    module: str  # the innermost submodule that was running, as in `named_modules()`
    statement: str = ""  # the file and the line that called the op, unless they are torch's own
    settings: str = ""  # its arguments other than tensors, as Python writes them
    numbers: tuple[float, ...] = ()  # the floats among those, which an exporter makes constants
    moves: bool = False  # it only rearranges elements
    is_pointwise: bool = False
    clamps: bool = False  # as a Relu or a Clip does
    draws: bool = False  # random numbers, so `replay` gives what it gave the first time
    trains: bool = False  # it behaves as in training
    # Of an op that may order equal values in any way: what one of its results picks from its input.
    picked: Callable[[Array, Array], Array] | None = None

    def attach(self, node: ir.Node) -> None:
        node.meta[_CALL] = self


def call_of(node: ir.Node) -> Call | None:
    """Returns the op that a node stands for, or None for a node of an ONNX model."""
    return node.meta.get(_CALL)


def traced_call(node: ir.Node) -> Call:
    """Returns the op of a node that is known to be traced."""
    return node.meta[_CALL]


def is_traced(region: Region) -> bool:
    return any(map(call_of, region.nodes[-1:]))


def has_statistics(region: Region) -> bool:
    """Tells whether traced nodes include a batch norm."""
    return any("batch_norm" in node.op_type for node in region.nodes)


def described(node: ir.Node) -> str:
    """Returns a traced op as Python would call it, without its tensors, and the line that did."""
    call = traced_call(node)
    return f"{node.op_type}({call.settings})" + (f" at {Path(call.statement).name}" if call.statement else "")


def is_inside(module: str, parent: str) -> bool:
    """Tells whether a submodule is `parent`, or lies within it."""
    return not parent or f"{module}.".startswith(f"{parent}.")


def common_parent(modules: Iterable[str]) -> str:
    """Returns the innermost submodule that holds all of these."""
    levels = zip(*(name.split(".") for name in modules), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def set_owner(constant: ir.Value, module: str) -> None:
    constant.meta[_OWNER] = module


def owner_of(constant: ir.Value) -> str | None:
    """Returns the submodule that holds a parameter or a buffer, and None for a tensor that `forward` made."""
    return constant.meta.get(_OWNER)


def replay(region: Region, given: Mapping[ir.Value, Any], *, wide: bool = False) -> list[Any]:
    """Returns the outputs of traced nodes. Raises `ReplayError`.

    `given` has the region's inputs, and may replace its constants and what its nodes make.
    """
    known = {x: x.const_value.numpy() for x in region.constants if x.const_value is not None} | dict(given)
    for node in region.nodes:
        if not all(value in known for value in node.outputs):
            made = traced_call(node).replay([known[x] for x in node.inputs if x], wide=wide)
            known = dict(zip(node.outputs, made, strict=True)) | known
    return [known[value] for value in region.outputs]
