"""Makes a `Module` of the forms in which users give one, and its example."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onnxcheck.errors import InputError
from onnxcheck.pytorch.module import Module
from onnxcheck.pytorch.tensors import tensors_in, to_tensor

_FORMS = "a torch.nn.Module, (module, args) or (module, args, kwargs)"


def open_module(built: Any, inputs: Any, label: str) -> tuple[Module, Any]:
    """Returns the module, and what is left of `inputs`: nothing, if they are its example."""
    parts: list[Any] = list(built) if isinstance(built, tuple | list) and built else [built]
    module, *example = parts
    if not isinstance(module, torch.nn.Module) or example[2:]:
        raise InputError(f"{label}: expected {_FORMS}, and got {_outline(built)}")
    label = label or type(module).__name__
    if _is_an_example(inputs):
        example, inputs = [inputs], None
    if len(example) == 1 and isinstance(example[0], Mapping):
        example = [(), *example]
    defaults: list[Any] = [(), {}]
    args, kwargs = example + defaults[len(example) :]
    if not isinstance(kwargs, Mapping):
        raise InputError(f"{label}: expected {_FORMS}, and got {_outline(built)}")
    args = args if type(args) in (tuple, list) else [args]
    kwargs = {name: _as_argument(value) for name, value in kwargs.items()}
    return Module(module, list(map(_as_argument, args)), kwargs, label), inputs


def _is_an_example(inputs: Any) -> bool:
    """Tells arguments of the module from what `compare` takes otherwise: paths, and dicts of arrays."""
    is_arrays = isinstance(inputs, tuple) and any(isinstance(each, np.ndarray) for each in inputs)
    is_samples = isinstance(inputs, list) and all(isinstance(each, Mapping) for each in inputs)
    return is_arrays or isinstance(inputs, np.ndarray) or (any(tensors_in(inputs)) and not is_samples)


def _as_argument(value: Any) -> Any:
    return to_tensor(value) if isinstance(value, np.ndarray) else value


def _outline(item: Any) -> str:
    parts = [type(each).__name__ for each in item] if isinstance(item, tuple | list) else None
    return type(item).__name__ if parts is None else f"({', '.join(parts)})"
