"""Which function computes which op.

A kernel is a plain function. Inputs are positional: an `Interval`, a list of them for a sequence, a `Table` for
a map, or None where omitted. Attributes are keyword-only: numbers, `str`, lists, an `Interval` for a tensor, a
`Body` for a graph. A node with an attribute that the kernel does not name has no oracle. A kernel may also name
`opset` (the version of its domain) and `outputs` (how many the node has). It returns one result, or a tuple.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from onnxcheck.oracle import ops

Function = TypeVar("Function", bound=Callable[..., Any])


class NoOracle(Exception):
    """There is no kernel for this op, or it does not cover this case."""


class DependsOnRounding(NoOracle):
    """Rounding decides a shape or a branch, so results that differ entirely may both be right."""


class Unspecified(NoOracle):
    """The ONNX spec allows these inputs, but does not say what the result is."""


class InvalidInputs(Exception):
    """The ONNX spec itself rejects these inputs, so no result is right."""


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    since: int
    keywords: frozenset[str]


_KERNELS: dict[tuple[str, str], list[Kernel]] = {}
_MOST_USED = ("elementwise", "products", "convolution", "normalization", "movement", "pooling")


def kernel(
    *op_types: str,
    domain: str = "",
    since: int = 1,
    like: Callable[..., Any] | None = None,
    attributes: Iterable[str] = (),
) -> Callable[[Function], Function]:
    """Registers a function for these ops, from opset `since` until that of a later registration.

    It also takes these `attributes` and those of the kernel `like`, as `**keywords`.
    """

    def register(function: Function) -> Function:
        parameters = [
            each
            for named in (function, like or function)
            for each in inspect.signature(named).parameters.values()
        ]
        keywords = frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        for op_type in op_types:
            _KERNELS.setdefault((domain, op_type), []).append(
                Kernel(function, since, keywords.union(attributes))
            )
        return function

    return register


def find(domain: str, op_type: str, opset: int) -> Kernel | None:
    eligible = [each for each in _kernels_of(domain, op_type) if each.since <= opset]
    return max(eligible, key=lambda each: each.since, default=None)


@cache
def _kernels_of(domain: str, op_type: str) -> list[Kernel]:
    """Imports families until one has the op. All of an op's kernels are in one family."""
    families = (module.name for module in pkgutil.iter_modules(ops.__path__))
    for family in (*_MOST_USED, *families):
        importlib.import_module(f"{ops.__name__}.{family}")
        if kernels := _KERNELS.get((domain, op_type)):
            importlib.import_module(kernels[0].function.__module__)  # another thread may still be at it
            return kernels
    return []
