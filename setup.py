"""Adds to pyproject.toml what depends on the machine: the ONNX Runtime to require, and how to compile the shim."""

import sys
import tomllib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))
from building import runtime, shim  # noqa: E402

TARGET = shim.chosen_target()


class BuildShim(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + shim.suffix(TARGET)

    def run(self) -> None:
        """Skips setuptools' own search for a compiler, which fails on a Windows without one."""
        [extension] = self.extensions
        shim.build(Path(self.get_ext_fullpath(extension.name)), TARGET)


setup(
    install_requires=[
        *tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["dependency-groups"]["required"],
        runtime.requirement(),
    ],
    setup_requires=shim.requirements(TARGET),
    ext_modules=[Extension("onnxcheck.custom_ops._shim", [shim.SOURCE], py_limited_api=True)],
    cmdclass={"build_ext": BuildShim},
    options={"bdist_wheel": {"py_limited_api": "cp311", **({"plat_name": TARGET} if TARGET else {})}},
)
