"""Recognises an environment in which two of ONNX Runtime's wheels have overwritten each other.

onnxruntime, onnxruntime-gpu, onnxruntime-openvino and others all fill one folder, and pip says nothing when the
second replaces the first, or when removing one takes the other's files along.
"""

from __future__ import annotations

import sys
from functools import cache
from pathlib import Path

_STOCK = "onnxruntime"


def clash(*, is_broken: bool = False) -> str:
    """Says what is wrong and gives the command that mends it, or returns "".

    With `is_broken`, the package is known to lack its files.
    """
    wheels = _wheels()
    if not wheels or (len(wheels) == 1 and not is_broken):
        return ""
    kept = next((name for name in wheels if name != _STOCK), _STOCK)
    others = " ".join(name for name in wheels if name != kept)
    pip = f"{sys.executable} -m pip"
    reinstall = f"{pip} install --force-reinstall --no-deps {kept}=={wheels[kept]}"
    if not others:
        return f"{kept} has lost its files, as when another wheel of it is removed; mend it with: {reinstall}"
    return (
        f"{' and '.join(wheels)} have overwritten each other's files; "
        f"mend it with: {pip} uninstall --yes {others} && {reinstall}"
    )


@cache
def _wheels() -> dict[str, str]:
    """Returns the versions of the wheels that claim the package, in the first folder of the path that has any."""
    for folder in sys.path:
        records = sorted(Path(folder).glob("onnxruntime*.dist-info/RECORD"))
        claims = (x.parent.stem for x in records if b"\nonnxruntime/__init__.py," in b"\n" + x.read_bytes())
        if found := {
            name.replace("_", "-"): version for name, _, version in (x.partition("-") for x in claims)
        }:
            return found
    return {}
