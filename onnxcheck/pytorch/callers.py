"""Tells from Python's stack which submodule is running, and from which line it called an op.

Hooks would miss a submodule whose `forward`, or another method, is called directly.
"""

import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

_NOT_THE_USERS = (str(Path(torch.__file__).parent / "_")[:-1], str(Path(__file__).parent / "_")[:-1])


class Caller(NamedTuple):
    module: str
    statement: str  # as FILE:LINE; empty if the submodule is one of torch's own


class Callers:
    """Knows the submodules of one module by their names in `named_modules()`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.names = {id(submodule): name for name, submodule in module.named_modules()}

    def current(self) -> Caller:
        frame: FrameType | None = sys._getframe(1)
        statement = ""
        while frame:
            code = frame.f_code
            if not (statement or code.co_filename.startswith(_NOT_THE_USERS)):
                statement = f"{code.co_filename}:{frame.f_lineno}"
            if code.co_argcount and code.co_varnames[0] == "self":
                name = self.names.get(id(frame.f_locals.get("self")))
                if name is not None:
                    return Caller(name, statement)
            frame = frame.f_back
        return Caller("", "")
