"""What is known of each execution provider: how to get it, what it needs, and what it computes float32 in.

The facts are from each provider's source. Names are as in a spec, without hyphens.
"""

from __future__ import annotations

import platform
from collections.abc import Mapping
from typing import NamedTuple

_GPU_SESSION = 32 << 20  # each has a device arena and library handles of its own, so few are kept


class Traits(NamedTuple):
    package: str = ""  # that has it
    is_plugin: bool = False  # that package installs beside ONNX Runtime, and does not replace it
    system: str = ""  # the only one that has it, as `platform.system` names it
    compiles: bool = False
    needs_static_shapes: bool = False
    session_overhead: int = 2 << 20
    uses_cuda: bool = False
    advice: str = ""  # for when it is there and does not start
    caveat: str = ""


_TRAITS = {
    "cpu": Traits(session_overhead=100_000),
    "webgpu": Traits(
        "onnxruntime-ep-webgpu",
        is_plugin=True,
        advice="it needs a GPU driver or, in software, Mesa's lavapipe and "
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 (see docs/backends.md). ",
    ),
    "cuda": Traits("onnxruntime-gpu", session_overhead=_GPU_SESSION, uses_cuda=True),
    # Where its parser declines part of a model, it refuses a dimension with neither size nor name.
    "tensorrt": Traits(
        "onnxruntime-gpu",
        compiles=True,
        needs_static_shapes=True,
        session_overhead=_GPU_SESSION,
        uses_cuda=True,
    ),
    "nvtensorrtrtx": Traits(
        "onnxruntime-ep-nv-tensorrt-rtx-cu13",
        is_plugin=True,
        compiles=True,
        needs_static_shapes=True,
        session_overhead=_GPU_SESSION,
    ),
    "migraphx": Traits("onnxruntime-migraphx", compiles=True, session_overhead=_GPU_SESSION),
    "openvino": Traits("onnxruntime-openvino", compiles=True),
    "qnn": Traits("onnxruntime-qnn", is_plugin=True, compiles=True, needs_static_shapes=True),
    "dml": Traits("onnxruntime-directml", system="Windows", session_overhead=_GPU_SESSION),
    "coreml": Traits(
        "onnxruntime",
        system="Darwin",
        compiles=True,
        caveat="Core ML picks the CPU, GPU or Neural Engine for each graph, so a region may run on another of "
        "them than it does in the whole model; MLComputeUnits narrows its choice",
    ),
    "vitisai": Traits(compiles=True, needs_static_shapes=True),
}
_OPENVINO_HALF = ("GPU", "NPU")  # the devices that default to FP16


def plain(name: str) -> str:
    """Returns the one spelling of a provider's, a plugin's or a module's name."""
    return name.lower().removesuffix("executionprovider").replace("-", "").replace("_", "").replace(".", "")


def traits_of(name: str) -> Traits:
    return _TRAITS.get(plain(name), Traits())


def how_to_get(name: str) -> str:
    """Returns advice on a provider that is known, and is not installed."""
    traits = traits_of(name)
    if traits.system and traits.system != platform.system():
        system = traits.system.replace("Darwin", "macOS")
        return f"only {system} has it, in {traits.package}; {name}:ssh=HOST reaches such a machine"
    if traits.is_plugin:
        return f"install it with: pip install {traits.package}"
    package = traits.package or "a build of ONNX Runtime that has it"
    return f"install {package} in an environment of its own, and give {name}:python=ENV/bin/python"


def precision_of(name: str, options: Mapping[str, str], device: str = "") -> str:
    """Returns what a provider computes float32 in. `device` is the kind that a plugin was given."""

    def enabled(key: str, default: str = "0") -> bool:
        return options.get(key, default).lower() in ("1", "true")

    match plain(name):
        case "cuda":
            return "tf32" if enabled("use_tf32", "1") else "f32"
        case "tensorrt" | "migraphx" as provider:
            prefix, usual = ("trt", "tf32") if provider == "tensorrt" else (provider, "f32")
            if enabled(f"{prefix}_int8_enable") and options.get(f"{prefix}_int8_calibration_table_name"):
                raise ValueError(
                    "with a calibration table it computes float32 in int8, for which there are no bounds; "
                    "check a model with QuantizeLinear nodes instead"
                )
            # With both, each layer gets whichever is faster, and bfloat16 rounds more coarsely.
            return (
                "bf16"
                if enabled(f"{prefix}_bf16_enable")
                else "f16"
                if enabled(f"{prefix}_fp16_enable")
                else usual
            )
        case "nvtensorrtrtx":
            return "tf32"
        case "openvino":
            asked, devices = options.get("precision", "").upper(), options.get("device_type", device).upper()
            is_half = asked == "FP16" or (not asked and any(kind in devices for kind in _OPENVINO_HALF))
            return "f16" if is_half or "NPU" in devices else "f32"  # an NPU has nothing wider
        case "coreml":
            if options.get("MLComputeUnits") == "CPUOnly":
                return "f32"
            is_typed = options.get("ModelFormat") == "MLProgram"
            return "f32" if is_typed and not enabled("AllowLowPrecisionAccumulationOnGPU") else "f16"
        case "qnn":
            backend = (options.get("backend_type") or options.get("backend_path", "htp")).lower()
            # The simulator computes in float32 until it is told which chip to be.
            is_a_chip = (
                device == "NPU" or "soc_model" in options or platform.machine() in ("aarch64", "ARM64")
            )
            return "f16" if "htp" in backend and is_a_chip else "f32"
    return "f16" if options.get("precision", "").upper() == "FP16" else "f32"
