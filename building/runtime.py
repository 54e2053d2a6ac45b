"""Chooses the ONNX Runtime that onnxcheck requires.

Its wheels for other providers fill the same folder as the stock one, and pip has no way to ask for any of them.
To require the stock wheel beside one of those would overwrite it, so the build looks at what is installed.
"""

import os
import site
import sys
from importlib.metadata import distributions

STOCK = "onnxruntime>=1.25"


def requirement() -> str:
    """Returns ONNXCHECK_RUNTIME if that is set, or else another wheel that is installed, or else the stock one."""
    return os.environ.get("ONNXCHECK_RUNTIME") or other_wheel_in(_folders()) or STOCK


def other_wheel_in(folders: list[str]) -> str:
    """Returns the name of a package other than the stock wheel that provides `onnxruntime`, or ""."""
    for package in distributions(path=folders):
        name = package.metadata.get("Name", "").lower().replace("_", "-")
        if name != "onnxruntime" and "\nonnxruntime/__init__.py," in f"\n{package.read_text('RECORD')}":
            return name
    return ""


def _folders() -> list[str]:
    """pip takes these off the path during a build, but runs it with the Python that it installs for."""
    in_venv = sys.prefix != sys.base_prefix
    return [*site.getsitepackages(), *([] if in_venv else [site.getusersitepackages()])]
