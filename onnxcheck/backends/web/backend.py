"""The backend `web`: onnxruntime-web, on its WebAssembly or its WebGPU provider."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from onnxcheck.backends.base import Backend, Program, Session, Unsupported, Value
from onnxcheck.backends.ort_errors import classified
from onnxcheck.backends.ort_passes import pass_names
from onnxcheck.backends.trial import TRIAL, TRIAL_FEEDS
from onnxcheck.backends.web import chromium
from onnxcheck.backends.web.page import Page, PageError
from onnxcheck.backends.web.placement import placement_in
from onnxcheck.numerics import dtypes
from onnxcheck.protobuf import external_data, leaves_its_folder

_PROVIDERS = ("wasm", "webgpu")
_PACKAGE = "node_modules/onnxruntime-web"
_CARRIED = {*range(1, 14), 21, 22}  # ONNX's element types that its JavaScript API has
# What that API says of the other types, of sequences and of maps, and of a value for an input that has a default.
_NOT_CARRIED = re.compile(
    r"Can't access output tensor data|Reading data from non-tensor|unsupported data type|^invalid input '"
)
_keys = itertools.count()
_unused: list[int] = []  # the keys of sessions that the page has yet to release


class WebSession(Session):
    """A session in the page. It is loaded again if that has been replaced."""

    def __init__(self, page: Page, program: Program, options: dict[str, Any]) -> None:
        self._page, self._program, self._options, self._key = page, program, options, next(_keys)
        weakref.finalize(self, _unused.append, self._key)
        self._load()
        if options["executionProviders"] != ["wasm"]:
            self.on_device, self.elsewhere = placement_in(page.log)

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        if not all(isinstance(x, np.ndarray) and dtypes.to_onnx(x.dtype) in _CARRIED for x in feeds.values()):
            raise Unsupported("onnxruntime-web takes no sequences, maps, complex numbers, bfloat16 or float8")
        self._page.ensure_sound()
        if self._page.number != self._loaded_in:
            self._load()
        return self._call("run", self._key, dict(feeds))

    def _load(self) -> None:
        self._page.ensure_sound()
        if _unused:
            self._call("release", [_unused.pop() for _ in range(len(_unused))])
        program, options = self._program, self._options
        if isinstance(program, Path):
            folder, program = program.parent, program.read_bytes()
            files = [{"path": x, "data": _read_within(folder, x)} for x in external_data(memoryview(program))]
            options = {**options, "externalData": files} if files else options
        self._call("load", self._key, program, options)
        self._loaded_in = self._page.number

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._page.call(method, *arguments)
        except PageError as error:
            is_carried = not _NOT_CARRIED.search(str(error))
            failure = classified(error, on_device=False) if is_carried else Unsupported(str(error))
        # After any other error, later sessions of the page may fail or hang.
        if not (method == "load" and isinstance(failure, Unsupported)):
            self._page.give_up()
        raise failure


class WebBackend(Backend):
    session_overhead = 1 << 20

    def __init__(self, name: str, options: Mapping[str, str], libraries: Sequence[str]) -> None:
        super().__init__(name, options, libraries)
        self._entries = {key: value for key, value in options.items() if key.startswith("session.")}
        self.refuse_options(known=("provider", "package", "browser", "opt", "disable", *self._entries))
        self._provider = options.get("provider", "wasm").lower()
        if self._provider not in _PROVIDERS:
            raise ValueError(f"provider must be one of {', '.join(_PROVIDERS)}")
        self._files = Path(options.get("package", _PACKAGE)).expanduser().absolute() / "dist"
        if not (self._files / f"ort.{self._provider}.min.mjs").is_file():
            raise RuntimeError(
                f"{self._files.parent} is not the package; get it with: npm install onnxruntime-web, "
                "or name its folder with package=DIR"
            )
        self._page = _page(chromium.find(options.get("browser", "")), self._files, self._provider)

    def versions(self) -> dict[str, str]:
        return self._page.versions

    def load(self, program: Program) -> Session:
        level = self.options.get("opt", "all")
        try:
            return WebSession(self._page, program, self._settings(level))
        except Unsupported as refusal:
            if level == "none":
                raise
            # If it loads as written, the optimiser made a node that has no kernel, and that is a fault.
            WebSession(self._page, program, self._settings("none"))
            raise RuntimeError(str(refusal)) from None

    def optimizer_passes(self, program: Program) -> list[str]:
        settings = {**self._settings(self.options.get("opt", "all")), "logSeverityLevel": 0}
        with suppress(Exception):  # the fault under study may be that it does not load
            WebSession(self._page, program, settings)
        library = self._files / "ort-wasm-simd-threaded.wasm"
        return pass_names(self._page.log, library) if library.is_file() else []

    def _settings(self, level: str) -> dict[str, Any]:
        disabled = self.options.get("disable", "").replace("+", ";")
        return {
            "executionProviders": [self._provider],
            "graphOptimizationLevel": "disabled" if level == "none" else level,
            "logSeverityLevel": 0 if self._provider == "webgpu" else 3,
            "extra": self._entries
            | ({"optimization.disable_specified_optimizers": disabled} if disabled else {}),
        }


@cache  # a backend is made anew for each change of its options
def _page(browser: str, files: Path, provider: str) -> Page:
    page = Page(browser, files, provider)
    trial = WebSession(page, TRIAL, {"executionProviders": [provider], "logSeverityLevel": 0})
    trial.run(TRIAL_FEEDS)
    if trial.on_device == []:
        raise RuntimeError("the log of this release of onnxruntime-web does not show where nodes run")
    return page


def _read_within(folder: Path, location: str) -> bytes:
    if leaves_its_folder(location):
        raise ValueError(f"the external data {location!r} is outside the model's folder")
    return (folder / location).read_bytes()
