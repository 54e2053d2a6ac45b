"""The first code that a new Python runs for us. It arrives on the standard input, and so does the rest.

Nothing of onnxcheck need be installed there. This file imports only the standard library, and keeps to syntax
that old releases of Python read, so that it can tell them that they are too old.
"""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import zlib
from types import ModuleType

#: For `python -c`. It means the same between double quotes in sh, cmd and PowerShell.
COMMAND = "import sys;exec(sys.stdin.buffer.raw.readline())"
TELEMETRY_OFF = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
_OLDEST_PYTHON = (3, 10)


class _Listing:
    """Serves `pkgutil.iter_modules` for a package that was sent."""

    def __init__(self, names: list[str]) -> None:
        self._names = sorted(set(names) - {"__init__"})

    def iter_modules(self, prefix: str) -> list[tuple[str, bool]]:
        return [(prefix + name, False) for name in self._names]

    def find_spec(self, *_: object) -> None:
        return None


class SentModules:
    """Imports from source texts, which are keyed by their paths, such as "onnxcheck/errors.py"."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        stem = name.replace(".", "/")
        if f"{stem}.py" in self._sources:
            return importlib.machinery.ModuleSpec(name, self, origin=f"{stem}.py")  # type: ignore[arg-type]
        if f"{stem}/__init__.py" not in self._sources:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=f"{stem}/__init__.py")  # type: ignore[arg-type]
        spec.submodule_search_locations = [folder := f"{os.sep}<sent>{os.sep}{name}"]
        within = (file.rpartition("/") for file in self._sources)
        names = [file[:-3] for parent, _, file in within if parent == stem and file.endswith(".py")]
        sys.path_importer_cache[folder] = _Listing(names)
        return spec

    def get_data(self, file: str) -> bytes:
        """Serves `pkgutil.get_data`."""
        return self._sources[file.replace(os.sep, "/")].encode()

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        file = module.__file__ = module.__spec__.origin
        exec(compile(self._sources[file], file, "exec", dont_inherit=True), vars(module))


def opening(source: str, program: str, code: bytes) -> bytes:
    """Returns what `COMMAND` reads: this file's `source`, and where to find the `code` of `program`."""
    call = f"\nmain(source, {program!r}, {len(code)})"
    # `python -c` looks in the current folder first, where a json.py would stand in for Python's own.
    away = "sys.path[:] = filter(None, sys.path)"
    return f"{away}; source = {source!a}; exec(source + {call!a})\n".encode() + code


def main(source: str, program: str, size: int) -> None:
    if sys.version_info < _OLDEST_PYTHON:
        sys.exit(f"its Python is {sys.version.split()[0]}, and a worker needs 3.10 or later")
    os.environ.update(TELEMETRY_OFF)
    code = b""
    while len(code) < size:  # unbuffered, since what follows is the program's
        code += os.read(0, size - len(code)) or sys.exit("the input ended early")
    where = json.loads(zlib.decompress(code))
    sys.path[:] = where.get("path", sys.path)
    if "sources" in where:
        sys.meta_path.insert(0, SentModules(where["sources"]))
    else:  # by its file, since the path may lead to another copy
        spec = importlib.util.spec_from_file_location("onnxcheck", where["package"])
        assert spec and spec.loader
        spec.loader.exec_module(sys.modules.setdefault("onnxcheck", importlib.util.module_from_spec(spec)))
    module = importlib.import_module(f"onnxcheck.backends.{program}")
    module.main(*([opening(source, "serve", code)] if program == "relay" else []))
