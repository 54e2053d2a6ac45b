"""ONNX Runtime, with one execution provider: built in, or a plugin."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxcheck.backends import ort_plugins, ort_values, ort_wheels
from onnxcheck.backends.base import Backend, Linked, Program, Session, Unsupported, Value
from onnxcheck.backends.ort_errors import classified, is_out_of_memory
from onnxcheck.backends.ort_log import first_error, log_of
from onnxcheck.backends.ort_passes import pass_names
from onnxcheck.backends.providers import how_to_get, plain, precision_of, traits_of
from onnxcheck.backends.sessions import CAPACITY
from onnxcheck.backends.trial import TRIAL, TRIAL_FEEDS
from onnxcheck.protobuf import external_data, mapped

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


class OrtSession(Session):
    def __init__(self, session: ort.InferenceSession, provider: str, *, marks_results: bool = False) -> None:
        self._session, self._is_on_device = session, provider != CPU
        self._marks_results = marks_results
        # It keeps the model's bytes, and so a second copy of each weight, to load again on other providers.
        session._model_bytes = None
        if provider != CPU:
            parts = session.get_provider_graph_assignment_info()
            placed = [(part.ep_name, node.name) for part in parts for node in part.get_nodes()]
            self.on_device = [name for where, name in placed if where == provider]
            self.elsewhere = [name for where, name in placed if where != provider]

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        try:
            results = ort_values.run(self._session, feeds)
        except Exception as error:
            raise classified(error, on_device=self._is_on_device) from None
        return list(map(ort_values.without_marker_bit, results)) if self._marks_results else results


class OrtBackend(Backend):
    takes_threads = True

    def __init__(self, name: str, options: Mapping[str, str], libraries: Sequence[str]) -> None:
        super().__init__(name, options, libraries)
        if not hasattr(ort, "get_available_providers"):
            raise RuntimeError(ort_wheels.clash(is_broken=True) or "ONNX Runtime's files are missing")
        self.level = self.options.pop("opt", "all")
        self.disabled = [name for name in self.options.pop("disable", "").split("+") if name]
        self.threads = _thread_count(self.options.pop("threads", "0"))
        self.entries = {key: self.options.pop(key) for key in options if key.startswith("session.")}
        self.plugin: Any = None
        self.device: Any = None  # the plugin's
        ort.set_default_logger_severity(4)
        self.provider = self._find_provider()
        if self.provider == CPU and self.options:
            raise ValueError(f"it has no option {next(iter(self.options))!r}")
        traits = traits_of(self.provider)
        self.session_overhead, self.compiles = traits.session_overhead, traits.compiles
        self.needs_static_shapes, self.caveat = (
            traits.needs_static_shapes,
            ort_wheels.clash() or traits.caveat,
        )
        kind = ort_plugins.kind_of(self.device) if self.plugin else ""
        self.precision = precision_of(self.provider, self.options, kind)
        if traits.uses_cuda:
            _preload_cuda()
        self._fill_in_options()
        self._trial = self._try_out(traits.advice)

    def versions(self) -> dict[str, str]:
        versions = {"onnxruntime": ort.__version__}
        if hasattr(self.plugin, "__version__"):
            versions[self.plugin.__name__] = self.plugin.__version__
        return versions | ({"device": ort_plugins.described(self.device)} if self.plugin else {})

    def is_spoilt_by(self, error: Exception) -> bool:
        """A device's errors can last until the process ends, and its memory may be full of other sessions."""
        if self.provider == CPU:
            return False
        try:
            self._trial.run(TRIAL_FEEDS)
        except Exception:
            return True
        return is_out_of_memory(error)

    def load(self, program: Program) -> Session:
        return self._session(program, self._settings_of_a_part())

    def load_whole(self, program: Program) -> Session:
        return self._session(program, self._settings_of_the_whole())

    def optimize(self, program: Program, scratch: Path) -> bytes | None:
        if self.compiles:  # it would compile the whole model, and then refuse to save that
            return None
        settings = self.settings()
        settings.intra_op_num_threads = 1
        settings.add_session_config_entry("session.disable_prepacking", "1")
        saved = _saving(settings, scratch)
        self._create(program, settings)
        return saved.read_bytes()

    def optimize_and_load(self, file: Path, scratch: Path) -> tuple[bytes, Session] | None:
        """Does `optimize` and `load_whole` in one session, which then keeps its weights beside the packed ones.

        Returns None for a heavy model, and in a subclass, which has its own way to load.
        """
        if type(self) is not OrtBackend or self.compiles or not _is_light(file):
            return None
        settings = self._settings_of_the_whole()
        saved = _saving(settings, scratch)
        session = self._session(file, settings)
        return saved.read_bytes(), session

    def optimizer_passes(self, program: Program) -> list[str]:
        settings = self.settings()
        settings.log_severity_level = 0
        built = Path(ort.__file__).parent.glob("capi/onnxruntime_pybind11_state*")
        library = next(file for file in built if file.suffix in (".so", ".pyd"))
        return pass_names(log_of(lambda: self._create(program, settings)), library)

    def settings(self) -> ort.SessionOptions:
        settings = ort.SessionOptions()
        settings.log_severity_level = 4
        settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, LEVELS[self.level])
        if self.provider != CPU:
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for key, value in self.entries.items():
            settings.add_session_config_entry(key, value)
        for library in self.libraries:
            settings.register_custom_ops_library(library)
        return settings

    def _session(self, program: Program, settings: ort.SessionOptions) -> OrtSession:
        marks_results = plain(self.provider) == "qnn" and self.precision == "f16"
        return OrtSession(self._create(program, settings), self.provider, marks_results=marks_results)

    def _create(self, program: Program, settings: ort.SessionOptions) -> ort.InferenceSession:
        if isinstance(program, Linked):
            settings.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(program.folder)
            )
        if self.plugin:
            settings.add_provider_for_devices([self.device], self.options)
        try:
            return ort.InferenceSession(
                program,
                settings,
                providers=None if self.plugin else self._providers(),
                disabled_optimizers=self.disabled,
                enable_fallback=False,
                read_config_from_model=False,
            )
        except Exception as error:
            failure = classified(error, on_device=self.provider != CPU)
        as_written = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if isinstance(failure, Unsupported) and settings.graph_optimization_level != as_written:
            # If it loads as written, the optimiser made a node that has no kernel, and that is a fault.
            settings = self.settings()
            settings.graph_optimization_level = as_written
            self._create(program, settings)
            raise RuntimeError(str(failure))
        raise failure

    def _providers(self) -> list[tuple[str, dict[str, str]]]:
        """TensorRT is deployed with CUDA behind it. What runs there still counts as a fallback."""
        providers = [(self.provider, self.options)]
        if self.provider == TENSORRT and CUDA in ort.get_available_providers():
            providers.append((CUDA, {"device_id": self.options.get("device_id", "0")}))
        return providers

    def _find_provider(self) -> str:
        built_in = {plain(provider): provider for provider in ort.get_available_providers()}
        # Once a plugin is registered, the runtime may list it with its own.
        if plain(self.name) in built_in and not ort_plugins.is_registered(built_in[plain(self.name)]):
            return built_in[plain(self.name)]
        self.plugin = ort_plugins.find(self.name)
        if self.plugin:
            self.device = ort_plugins.device_of(self.plugin, self.options.pop("device", ""))
            return self.plugin.get_ep_name()
        if traits_of(self.name).package or plain(self.name) in map(plain, ort.get_all_providers()):
            clash = "" if traits_of(self.name).is_plugin else ort_wheels.clash()
            raise RuntimeError(clash or how_to_get(self.name))
        raise RuntimeError("no backend has this name; `onnxcheck backends` lists them")

    def _fill_in_options(self) -> None:
        if plain(self.provider) == "qnn" and "backend_path" not in self.options:
            self.options.setdefault("backend_type", "htp")
        if self.provider == TENSORRT and "trt_timing_cache_enable" not in self.options:
            # Regions share their layers, and timing those is most of a build. The folder is the relay's.
            self.options["trt_timing_cache_enable"] = "True"
            self.options.setdefault("trt_timing_cache_path", tempfile.gettempdir())

    def _try_out(self, advice: str) -> OrtSession:
        """Runs a small model. A provider can be listed and still lack a driver, a library or kernels for its chip."""
        try:
            session = self._create(TRIAL, self._settings_of_a_part())
            if self.provider not in session.get_providers():
                cause = self._why_it_did_not_start() or "check its options, driver and libraries"
                raise RuntimeError(f"{self.provider} did not start: {cause}")
            trial = OrtSession(session, self.provider)
            trial.run(TRIAL_FEEDS)
        except Exception as error:
            raise RuntimeError(f"{advice}{error}") from None
        return trial

    def _why_it_did_not_start(self) -> str:
        """The runtime only logs that, and goes on with the CPU."""
        settings = self._settings_of_a_part()
        settings.log_severity_level = 2
        ort.set_default_logger_severity(2)
        try:
            return first_error(log_of(lambda: self._create(TRIAL, settings)))
        finally:
            ort.set_default_logger_severity(4)

    def _settings_of_the_whole(self) -> ort.SessionOptions:
        settings = self.settings()
        settings.intra_op_num_threads = self.threads
        return settings

    def _settings_of_a_part(self) -> ort.SessionOptions:
        settings = self.settings()
        # A thread pool costs 17 ms to make, and an arena holds on to the largest tensors ever seen.
        settings.intra_op_num_threads = 1
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False
        return settings


def _saving(settings: ort.SessionOptions, scratch: Path) -> Path:
    """Has a session write its optimised graph, without the weights. Returns the file."""
    saved = Path(tempfile.mkdtemp(dir=scratch), "optimized.onnx")
    settings.optimized_model_filepath = str(saved)
    if os.name == "posix":  # Windows lets few users make links, and writes the weights out
        saved.with_name("weights").symlink_to(os.devnull)
    settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    return saved


def _is_light(file: Path) -> bool:
    """Tells whether a second copy of a model's weights takes no more memory than a worker's sessions may."""
    if file.stat().st_size > CAPACITY:
        return False
    with mapped(file) as view:
        return not external_data(view)


@cache
def _preload_cuda() -> None:
    """Loads CUDA and cuDNN from their pip packages, where the system's loader does not look."""
    with suppress(Exception):  # the trial says what is missing
        ort.preload_dlls()


def _thread_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text):
        raise ValueError("threads must be a whole number from 0, which is the default, to 999")
    return int(text)
