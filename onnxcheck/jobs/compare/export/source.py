"""Recognises a PyTorch module among the arguments of `compare`, and imports torch only for one."""

import importlib.util
import re
import sys
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxcheck.errors import InputError

if TYPE_CHECKING:
    from onnxcheck.pytorch.module import Module

_CODE = re.compile(r"(?P<place>.+\.py|[\w.]+):(?P<attribute>[^\W\d][\w.]*)")
_CHECKPOINTS = (".pt", ".pth", ".pt2", ".ckpt", ".pkl", ".safetensors")
_BUILD = "a function that returns the module, or (module, args)"


def is_module(original: object) -> bool:
    """Tells whether `original` is a module or names one. Raises `InputError` for a checkpoint or a bare script."""
    if isinstance(original, str | PathLike):
        path = Path(original)
        if path.suffix == ".py":
            raise InputError(f"{path}: name {_BUILD}, as in {path}:build")
        if path.suffix.lower() in _CHECKPOINTS:
            raise InputError(
                f"{path}: a checkpoint is never loaded; load it in {_BUILD}, and give net.py:build"
            )
        return bool(_CODE.fullmatch(str(original))) and not path.exists() and path.suffix != ".onnx"
    torch = sys.modules.get("torch")
    first = original[0] if isinstance(original, tuple | list) and original else original
    return torch is not None and isinstance(first, torch.nn.Module)


def open_module(original: Any, inputs: Any) -> tuple["Module", Any]:
    """Returns the module, and what is left of `inputs`: nothing, if they are its example."""
    if importlib.util.find_spec("torch") is None:
        raise InputError(f"{original}: a PyTorch module needs torch: pip install torch")
    from onnxcheck.pytorch import source, user_code

    if named := isinstance(original, str | PathLike) and _CODE.fullmatch(str(original)):
        return source.open_module(user_code.build(named["place"], named["attribute"]), inputs, str(original))
    return source.open_module(original, inputs, "")
