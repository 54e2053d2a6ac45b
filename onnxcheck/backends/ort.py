"""ONNX Runtime, with one execution provider: built in, or a plugin."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxcheck.backends import ort_values
from onnxcheck.backends.base import Backend, Program, Session, Unsupported, Value

CPU = "CPUExecutionProvider"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "openvino": "onnxruntime-openvino",
    "dml": "onnxruntime-directml",
    "qnn": "onnxruntime-qnn",
    "migraphx": "onnxruntime-migraphx",
}
_NO_KERNEL = re.compile(
    r"NOT_IMPLEMENTED|is not a registered function/op|No Op registered for|not supported|[Uu]nsupported"
    r"|not (yet )?(been )?implemented|only supports? |does(n't| not) support|ValidateOpsetForDomain"
    r"|Only .* are supported|Provider type for .* is not set"  # the second, where a plugin is the provider
)
# y = Relu(x) on float[2], opset 14, serialised: workers do not import onnx.
_TRIAL = bytes.fromhex(
    "08073a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020802"
    "620f0a0179120a0a08080112040a02080242040a00100e"
)


class OrtSession(Session):
    def __init__(self, session: ort.InferenceSession, provider: str) -> None:
        self._session = session
        # It keeps the model's bytes, and so a second copy of each weight, to load again on other providers.
        session._model_bytes = None
        if provider != CPU:
            parts = session.get_provider_graph_assignment_info()
            placed = [(part.ep_name, node.name) for part in parts for node in part.get_nodes()]
            self.on_device = [name for where, name in placed if where == provider]
            self.elsewhere = [name for where, name in placed if where != provider]

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        try:
            return ort_values.run(self._session, feeds)
        except Exception as error:
            raise _classified(error) from None


class OrtBackend(Backend):
    takes_threads = True

    def __init__(self, name: str, options: Mapping[str, str], libraries: Sequence[str]) -> None:
        super().__init__(name, options, libraries)
        self.level = self.options.pop("opt", "all")
        self.disabled = [name for name in self.options.pop("disable", "").split("+") if name]
        self.threads = _thread_count(self.options.pop("threads", "0"))
        self.entries = {key: self.options.pop(key) for key in options if key.startswith("session.")}
        self.plugin: Any = None
        ort.set_default_logger_severity(4)
        self.provider = self._find_provider()
        self.precision = _precision(name, self.options)
        if self.provider == CPU and self.options:
            raise ValueError(f"it has no option {next(iter(self.options))!r}")
        if self.provider != CPU:
            self.session_overhead = 2 << 20
        # A provider can be listed and still not work: no driver, no adapter, a bad option or library.
        try:
            trial = self._create(_TRIAL, self.settings())
        except Exception as error:
            raise RuntimeError(f"{_ADVICE.get(name, '')}{error}") from None
        if self.provider not in trial.get_providers():
            raise RuntimeError(f"{self.provider} did not start; check its options, driver and libraries")

    def versions(self) -> dict[str, str]:
        plugin = (
            {self.plugin.__name__: self.plugin.__version__} if hasattr(self.plugin, "__version__") else {}
        )
        return {"onnxruntime": ort.__version__, **plugin}

    def load(self, program: Program) -> Session:
        settings = self.settings()
        # A thread pool costs 17 ms to make, and an arena holds on to the largest tensors ever seen.
        settings.intra_op_num_threads = 1
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False
        return OrtSession(self._create(program, settings), self.provider)

    def load_whole(self, program: Program) -> Session:
        settings = self.settings()
        settings.intra_op_num_threads = self.threads
        return OrtSession(self._create(program, settings), self.provider)

    def optimize(self, program: Program, scratch: Path) -> bytes | None:
        settings, saved = self.settings(), scratch / "optimized.onnx"
        settings.intra_op_num_threads = 1
        settings.optimized_model_filepath = str(saved)
        (scratch / "weights").symlink_to(os.devnull)
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        settings.add_session_config_entry("session.disable_prepacking", "1")
        self._create(program, settings)
        return saved.read_bytes()

    def optimizer_passes(self, program: Program) -> list[str]:
        from onnxcheck.backends.ort_passes import pass_names

        settings = self.settings()
        settings.log_severity_level = 0
        return pass_names(lambda: self._create(program, settings))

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

    def _create(self, program: Program, settings: ort.SessionOptions) -> ort.InferenceSession:
        if self.plugin:
            settings.add_provider_for_devices(self._plugin_devices()[:1], self.options)
        try:
            return ort.InferenceSession(
                program,
                settings,
                providers=None if self.plugin else [(self.provider, self.options)],
                disabled_optimizers=self.disabled,
                enable_fallback=False,
                read_config_from_model=False,
            )
        except Exception as error:
            failure = _classified(error)
        plain = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if isinstance(failure, Unsupported) and settings.graph_optimization_level != plain:
            # If it loads as written, the optimiser made a node that has no kernel, and that is a fault.
            settings = self.settings()
            settings.graph_optimization_level = plain
            self._create(program, settings)
            raise RuntimeError(str(failure))
        raise failure

    def _find_provider(self) -> str:
        if built_in := short_names(ort.get_available_providers()).get(self.name):
            return built_in
        module = f"onnxruntime_ep_{self.name.replace('-', '_').replace('.', '_')}"
        try:
            self.plugin = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            raise RuntimeError(self._how_to_get()) from None
        if not self._plugin_devices():
            ort.register_execution_provider_library(self.name, self.plugin.get_library_path())
        if not self._plugin_devices():
            raise RuntimeError(f"the plugin {module} finds no device on this machine")
        return self.plugin.get_ep_name()

    def _plugin_devices(self) -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == self.plugin.get_ep_name()]

    def _how_to_get(self) -> str:
        if self.name == "webgpu":
            return "install it with: pip install onnxruntime-ep-webgpu"
        if self.name in PACKAGES or self.name in short_names(ort.get_all_providers()):
            package = PACKAGES.get(self.name, "a build of ONNX Runtime that has it")
            return (
                f"install {package} in an environment of its own, and give {self.name}:python=ENV/bin/python"
            )
        return "no backend has this name; `onnxcheck backends` lists them"


_ADVICE = {
    "webgpu": "it needs a GPU driver or, in software, Mesa's lavapipe and "
    "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 (see docs/backends.md). "
}


def short_names(providers: Sequence[str]) -> dict[str, str]:
    return {provider.lower().removesuffix("executionprovider"): provider for provider in providers}


def _thread_count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text):
        raise ValueError("threads must be a whole number from 0, which is the default, to 999")
    return int(text)


def _classified(error: Exception) -> Exception:
    return Unsupported(str(error)) if _NO_KERNEL.search(str(error)) else error


def _precision(name: str, options: Mapping[str, str]) -> str:
    """What each provider documents that it does with float32."""

    def enabled(key: str, default: str = "0") -> bool:
        return options.get(key, default).lower() in ("1", "true")

    if enabled("trt_fp16_enable") or options.get("precision", "").upper() == "FP16":
        return "f16"
    if enabled("trt_bf16_enable"):
        return "bf16"
    return "tf32" if name == "tensorrt" or (name == "cuda" and enabled("use_tf32", "1")) else "f32"
