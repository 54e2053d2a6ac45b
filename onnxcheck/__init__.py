"""Finds the op that is wrong in an ONNX model, on which side, and why."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxcheck.backends.availability import list_backends
    from onnxcheck.backends.base import Backend, Session, Unsupported
    from onnxcheck.custom_ops.registry import NodeInfo, onnx_op
    from onnxcheck.errors import InputError
    from onnxcheck.findings import Finding, Report
    from onnxcheck.jobs.check.api import check, rewrite, run
    from onnxcheck.jobs.check.library import get_library_path
    from onnxcheck.jobs.compare.api import compare
    from onnxcheck.jobs.conformance.api import conformance
    from onnxcheck.report.json import load_report

# People check private models. This has to come before the runtimes are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

__all__ = [
    "Backend",
    "Finding",
    "InputError",
    "NodeInfo",
    "Report",
    "Session",
    "Unsupported",
    "check",
    "compare",
    "conformance",
    "get_library_path",
    "list_backends",
    "load_report",
    "onnx_op",
    "rewrite",
    "run",
]

# Imported on first use, so that `onnxcheck --help` does not wait for onnx.
_MODULES = {
    "backends.base": ("Backend", "Session", "Unsupported"),
    "custom_ops.registry": ("NodeInfo", "onnx_op"),
    "errors": ("InputError",),
    "findings": ("Finding", "Report"),
    "jobs.check.api": ("check", "rewrite", "run"),
    "backends.availability": ("list_backends",),
    "jobs.compare.api": ("compare",),
    "jobs.check.library": ("get_library_path",),
    "jobs.conformance.api": ("conformance",),
    "report.json": ("load_report",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
