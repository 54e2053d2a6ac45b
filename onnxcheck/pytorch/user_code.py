"""Runs the code that a user names, and turns its mistakes into errors that show the user's own traceback."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from onnxcheck.errors import InputError, UserCodeError
from onnxcheck.files import protect

_BEFORE_THE_USERS = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen importlib")


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """Raises `UserCodeError` for whatever the block raises, or if it exits."""
    try:
        yield
    except (Exception, SystemExit) as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename.startswith(_BEFORE_THE_USERS):
            trace = trace.tb_next
        first_line = "".join(str(error).strip().splitlines()[:1])
        raise UserCodeError(f"{what}: {type(error).__name__}: {first_line}") from error.with_traceback(trace)


def build(place: str, attribute: str) -> Any:
    """Returns what a function in a Python file or an importable module builds. It may be built already."""
    label = f"{place}:{attribute}"
    code = _import_file(Path(place), label) if place.endswith(".py") else _import_module(place, label)
    try:
        builder: Any = reduce(getattr, attribute.split("."), code)
    except AttributeError:
        raise InputError(f"{label}: {place} defines no {attribute}") from None
    if isinstance(builder, torch.nn.Module) or not callable(builder):
        return builder
    with user_code(label):
        return builder()


def _import_file(path: Path, label: str) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{label}: there is no file {path}")
    protect([path])
    folder = str(path.absolute().parent)
    if folder not in sys.path:  # as for a script, so that it finds its neighbours
        sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location(f"onnxcheck_module_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with user_code(label):
        spec.loader.exec_module(code)
    return code


def _import_module(name: str, label: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:  # as for `python -m`
        sys.path.insert(0, str(Path.cwd()))
    with user_code(label):
        code = importlib.import_module(name)
    protect(filter(None, [getattr(code, "__file__", None)]))
    return code
