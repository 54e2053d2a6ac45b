"""Makes the stand-alone script of a reproducer from templates, and proves that it shows the fault."""

import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from onnxcheck.backends.scripts import run_script
from onnxcheck.backends.web import chromium
from onnxcheck.backends.worker import Worker
from onnxcheck.findings import Symptom
from onnxcheck.numerics.dtypes import Array, is_float

FORMAT_VERSION = 1
_FAULT_MARKER = "FAULT"  # starts the script's last line when it sees a wrong result; part of the format
# ONNX Runtime raises none of these for a model. A script does, where the far side's release lacks what it calls.
_OF_THE_SCRIPT = ("AttributeError", "ImportError", "NameError", "TypeError")
_START_UP = 30  # seconds that the script may take before it runs the model


def fill(template: str, backends: Sequence[Worker], settings: Mapping[str, object], **code: str) -> str:
    """Returns a script that can run these backends. `settings` go in as literals, and so stay data."""
    shared = {
        "libraries": backends[0].libraries,
        "plugins": {backend.spec.name: backend.plugin for backend in backends if backend.plugin},
        "timeout": backends[-1].timeout + backends[-1].build_seconds + 5,  # it includes importing the runtime
    }
    return Template(_template(template)).substitute(
        {key: repr(value) for key, value in {**shared, **settings}.items()},
        loaders="\n\n".join(map(_loader, dict.fromkeys(map(_family, backends)))),
        helpers=_template("helpers"),
        format_version=FORMAT_VERSION,
        **code,
    )


def loader_of(backend: Worker) -> str:
    """Returns the name of the script's function that loads a model on this backend."""
    return f"load_{_family(backend).replace('-', '_')}"


@np.errstate(all="ignore")
def worst_element(right: Array, got: Array, symptom: Symptom) -> tuple[tuple[int, ...], float | None] | None:
    """Returns the index of the element that a script tests, and the error above which it fails.

    That error is None where the element must be exact. There is no element if the shapes or none of the values
    differ.
    """
    if got.shape != right.shape or not got.size:
        return None
    errors = _errors(right, got)
    named = tuple(symptom.worst.index) if symptom.worst else None
    fits = named is not None and len(named) == got.ndim and all(np.less(named, got.shape))
    found = named if named and fits and errors[named] else np.unravel_index(np.argmax(errors), got.shape)
    index = tuple(map(int, found))
    if not errors[index]:
        return None
    if not is_float(right.dtype) or not np.isfinite(right[index]) or got[index] == right[index]:
        return index, None
    return index, min(float(errors[index] / 2), sys.float_info.max)


def verify(script: Path, backend: Worker, symptom: Symptom) -> str:
    """Runs a script in a new process where the backend runs. Returns what went wrong, unless it showed the fault."""
    failure = run_script(backend, script, backend.timeout + backend.build_seconds + _START_UP)
    if failure is None:
        return "the reproducer does not show the fault in a new process"
    if failure.kind == "timeout":
        return "the reproducer did not finish"
    last_line = failure.message
    wrong_result = symptom.kind not in ("error", "crash", "timeout")
    ending = last_line.partition(":")[0]  # the name of an exception, or the script's own marker
    never_ran = ending == ModuleNotFoundError.__name__ or (backend.is_ort and ending in _OF_THE_SCRIPT)
    if never_ran or (wrong_result and ending != _FAULT_MARKER):
        return f"the reproducer could not be verified: {last_line}"
    return ""


def _errors(right: Array, got: Array) -> Array:
    """Returns each element's error. A NaN on one side has the largest, and a zero's sign the smallest."""
    if not is_float(right.dtype):
        return np.asarray(got != right)
    right, got = right.astype(np.float64), got.astype(np.float64)
    errors = np.nan_to_num(np.abs(got - right), nan=np.inf, posinf=np.inf)
    errors = np.where(got == right, (np.signbit(got) != np.signbit(right)) * sys.float_info.min, errors)
    return np.where(np.isnan(got) & np.isnan(right), 0, errors)


def _family(backend: Worker) -> str:
    name = backend.spec.name
    return (
        name
        if name in ("openvino-runtime", "onnx-reference", "web")
        else "ort"
        if backend.is_ort
        else "other"
    )


def _loader(family: str) -> str:
    return Template(_template(family)).substitute(browsers=repr(chromium.NAMES), flags=repr(chromium.FLAGS))


def _template(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.txt").read_text("utf-8")
