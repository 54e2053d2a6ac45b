"""Builds the wheels for Linux, Windows and macOS, on any one of them: python -m building.wheels [FOLDER]"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from building import runtime, shim

ROOT = Path(__file__).parents[1]
_SOURCES = ("onnxcheck", "building", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md")


def build_wheels(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(tools := Path(scratch, "tools"), with_pip=True)
        pip = [str(tools / ("Scripts" if os.name == "nt" else "bin") / "python"), "-m", "pip", "--quiet"]
        subprocess.run([*pip, "install", "setuptools>=77", *shim.requirements("any")], check=True)
        for target in shim.TARGETS:
            source = _clean_copy(Path(scratch, target))
            subprocess.run(
                [*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", str(folder), str(source)],
                env={**os.environ, "ONNXCHECK_TARGET": target, "ONNXCHECK_RUNTIME": runtime.STOCK},
                check=True,
            )


def _clean_copy(copy: Path) -> Path:
    """setuptools puts whatever an earlier build has left into the next wheel."""
    copy.mkdir()
    for name in _SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
            )
        else:
            shutil.copy(ROOT / name, copy)
    return copy


if __name__ == "__main__":
    build_wheels(Path(sys.argv[1] if len(sys.argv) > 1 else "dist"))
