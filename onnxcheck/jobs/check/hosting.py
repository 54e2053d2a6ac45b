"""Chooses the host of a plan. ONNX Runtime is imported only for one that has control flow."""

from functools import cache, partial

from onnxcheck.backends.pair import Pair
from onnxcheck.errors import InputError
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.plan import Plan
from onnxcheck.graph.region import is_constant
from onnxcheck.jobs.check.host import Host, PlainHost
from onnxcheck.jobs.results import advice
from onnxcheck.jobs.settings import Settings

# What the oldest ONNX Runtime that onnxcheck takes is known to load.
_LOADED_IR_VERSION, _LOADED_OPSETS = 11, {"": 23, "ai.onnx.ml": 5, "com.microsoft": 1}


def open_host(loaded: Loaded, plan: Plan, pair: Pair, settings: Settings) -> Host:
    """Returns the quickest host that can run a plan. Raises `InputError` if ONNX Runtime refuses the model."""
    in_session = cache(partial(open_session_host, loaded, plan, pair, settings))
    if not all(any(map(is_constant, node.outputs)) for node in plan.hosted()):
        return in_session()
    model = plan.model
    is_recent = any(
        version > _LOADED_OPSETS.get(domain, 1) for domain, version in model.opset_imports.items()
    )
    if is_recent or model.ir_version > _LOADED_IR_VERSION:
        in_session()  # a runtime that is too old for the model is not to be blamed for that
    return PlainHost(plan, in_session)


def open_session_host(loaded: Loaded, plan: Plan, pair: Pair, settings: Settings) -> Host:
    """Instruments a model and loads it. Raises `InputError` if ONNX Runtime refuses it."""
    from onnxcheck.jobs.check.session_host import SessionHost
    from onnxcheck.rewriter.instrument import Manifest, instrument

    try:
        manifest = Manifest.of(pair.reference.spec, pair.candidate.spec)
        return SessionHost(plan, instrument(plan, manifest), settings.libraries)
    except InputError as error:
        raise InputError(f"{loaded.label}: {error}{advice(None, str(error))}") from error
