"""Which backends run here, and how to get those that do not."""

from contextlib import ExitStack
from importlib.metadata import entry_points

from msgspec import Struct

from onnxcheck.backends.connection import Unavailable
from onnxcheck.backends.serve import BUILT_IN, ENTRY_POINT_GROUP
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.errors import InputError

_WELL_KNOWN = ("webgpu", "cuda", "tensorrt", "openvino", "coreml", "dml", "qnn")


class Availability(Struct, frozen=True):
    name: str
    available: bool
    detail: str  # versions, or the way to get it


def list_backends() -> list[Availability]:
    """Starts each backend in a worker, since being installed does not mean that it works."""
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise InputError("ONNX Runtime is not installed: pip install onnxruntime") from None

    from onnxcheck.backends import ort_plugins

    listed = onnxruntime.get_available_providers() if hasattr(onnxruntime, "get_available_providers") else []
    providers = [name for name in listed if name != "AzureExecutionProvider"]
    plugins = ort_plugins.installed()
    names = [*BUILT_IN, *_WELL_KNOWN, *providers, *plugins, *entry_points(group=ENTRY_POINT_GROUP).names]
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(spec)) for spec in dict.fromkeys(map(Spec.parse, names))]
        return sorted(map(_availability, workers), key=lambda each: not each.available)


def _availability(worker: Worker) -> Availability:
    try:
        facts = [f"{package} {version}" for package, version in worker.versions.items()]
    except Unavailable as error:
        return Availability(worker.spec.name, False, error.reason)
    facts += [f"computes float32 in {worker.precision}"] if worker.precision != "f32" else []
    facts += [worker.caveat] if worker.caveat else []
    return Availability(worker.spec.name, True, ", ".join(facts) or "built in")
