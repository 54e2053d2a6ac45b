"""Writes a folder that shows a fault without onnxcheck, and proves that it does."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from itertools import count
from pathlib import Path
from string import Template

import numpy as np
import onnx
from onnx import numpy_helper

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import run_region
from onnxcheck.backends.worker import Worker
from onnxcheck.files import reserved, staged
from onnxcheck.findings import Finding, Symptom
from onnxcheck.localize.excerpt import excerpt
from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Submodel
from onnxcheck.numerics.dtypes import is_float

FORMAT_VERSION = 1
_FAULT_MARKER = "FAULT"  # starts the script's last line when it sees a wrong result; part of the format
_START_UP = 30  # seconds that the script may take before it runs the model


def write_reproducer(
    parent: Path, finding: Finding, submodel: Submodel, symptom: Symptom, predicate: Predicate
) -> tuple[Path, str]:
    """Writes a reproducer and runs it. `symptom` is the submodel's own.

    Returns the folder, and what went wrong in verifying it, if anything.
    """
    right = predicate.right_values(submodel)
    with new_folder(parent, finding.op_types) as (folder, stage):
        data = stage / "test_data_set_0"
        data.mkdir(parents=True)
        onnx.save(_checkable(submodel, right), stage / "model.onnx")
        inputs = [(value.name, submodel.inputs[value.name or ""]) for value in submodel.region.inputs]
        for kind, values in (("input", inputs), ("output", zip(submodel.outputs, right or (), strict=False))):
            for number, (name, value) in enumerate(values):
                convert = numpy_helper.from_list if isinstance(value, list) else numpy_helper.from_array
                (data / f"{kind}_{number}.pb").write_bytes(convert(value, name).SerializeToString())
        script = _script(
            predicate.faulty_backend,
            predicate.workaround,
            _worst(submodel, symptom, right, predicate.faulty_backend),
        )
        (stage / "reproduce.py").write_text(script, encoding="utf-8")
        (stage / "README.md").write_text(
            _readme(finding, submodel, symptom, predicate.faulty_backend), encoding="utf-8"
        )
        problem = _verify(stage / "reproduce.py", predicate)
    return folder, problem


@contextmanager
def new_folder(parent: Path, op_types: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Yields a new folder and the place to stage it. Numbers go on from those of other runs, which stay."""
    numbers = [int(path.name[:3]) for path in parent.glob("[0-9][0-9][0-9]-*")]
    words = re.findall("[a-z0-9]+", " ".join(list(dict.fromkeys(op_types))[:3]).lower())
    names = (f"{number:03}-{'-'.join(words)[:40] or 'op'}" for number in count(max(numbers, default=0) + 1))
    with reserved(parent / name for name in names) as folder, staged(folder) as stage:
        yield folder, stage


def _checkable(submodel: Submodel, right: Sequence[Value] | None) -> onnx.ModelProto:
    """Returns the model with the types and ranks that onnx.checker wants, and without unused domains."""
    proto = submodel.proto()
    values = {**submodel.inputs, **dict(zip(submodel.outputs, right or (), strict=False))}
    for info in (*proto.graph.input, *proto.graph.output):
        value, tensor = values.get(info.name), info.type.tensor_type
        if isinstance(value, np.ndarray) and not tensor.HasField("shape"):
            tensor.elem_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            tensor.shape.SetInParent()
            tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in value.shape)
    used = {"", *(node.domain for node in submodel.nodes)}
    opsets = [
        opset for opset in proto.opset_import if opset.domain in used or opset.domain == "com.microsoft"
    ]
    proto.ClearField("opset_import")
    proto.opset_import.extend(opsets)
    return proto


def _worst(
    submodel: Submodel, symptom: Symptom, right: Sequence[Value] | None, backend: Worker
) -> tuple[int, tuple[int, ...], float | None] | None:
    """Returns the element that the script tests: its output, its index, and the error above which it fails."""
    if right is None or symptom.kind not in ("value", "special"):
        return None
    [wrong] = run_region([backend], submodel.region, submodel.inputs)
    if not isinstance(wrong, Outputs):
        return None
    number = submodel.outputs.index(symptom.output) if symptom.output in submodel.outputs else 0
    got, wanted = np.asarray(wrong.values[number]), np.asarray(right[number])
    if got.shape != wanted.shape or not got.size:
        return None
    with np.errstate(all="ignore"):
        error = (
            np.abs(got.astype(np.float64) - wanted.astype(np.float64))
            if is_float(got.dtype)
            else got != wanted
        )
    found = np.unravel_index(np.argmax(error), got.shape)
    index = tuple(
        map(int, symptom.worst.index if symptom.worst and len(symptom.worst.index) == got.ndim else found)
    )
    if not is_float(got.dtype) or not np.isfinite(wanted[index]) or not error[index]:
        return number, index, None
    return number, index, float(error[index] / 2 if np.isfinite(error[index]) else sys.float_info.max)


def _script(backend: Worker, workaround: Mapping[str, str], worst: object) -> str:
    templates, name = files(__package__) / "templates", backend.spec.name
    runner = name if name in ("openvino-runtime", "onnx-reference") else "ort" if backend.is_ort else "other"
    settings = {
        "backend": name,
        "options": backend.spec.backend_options,
        "workaround": dict(workaround),
        "libraries": backend.libraries,
        "timeout": backend.timeout + 5,  # it includes importing the runtime
        "worst": worst,
    }
    return Template((templates / "reproduce.txt").read_text()).substitute(
        {key: repr(value) for key, value in settings.items()},
        runner=(templates / f"{runner}.txt").read_text(),
        format_version=FORMAT_VERSION,
    )


def _verify(script: Path, predicate: Predicate) -> str:
    backend = predicate.faulty_backend

    def run(*options: str) -> subprocess.CompletedProcess[str]:
        command = [backend.spec.python or sys.executable, "-B", str(script), *options]
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=backend.timeout + _START_UP,
            check=False,
        )

    try:
        done = run()
    except subprocess.TimeoutExpired:
        return "the reproducer did not finish"
    last_line = "".join(done.stderr.strip().splitlines()[-1:])
    if not done.returncode:
        return "the reproducer does not show the fault in a new process"
    wrong_result = predicate.symptom.kind not in ("error", "crash", "timeout")
    ending = last_line.partition(":")[0]  # the name of an exception, or the script's own marker
    if ending == ModuleNotFoundError.__name__ or (wrong_result and ending != _FAULT_MARKER):
        return f"the reproducer could not be verified: {last_line}"
    return ""


def _readme(finding: Finding, submodel: Submodel, symptom: Symptom, backend: Worker) -> str:
    worst = symptom.worst
    facts = [
        f"symptom:    {symptom.message}",
        *([f"worst:      {worst.index} is {worst.got}, should be {worst.right}"] if worst else []),
        *([f"cause:      {finding.cause}"] if finding.cause else []),
        *([f"workaround: {finding.workaround['python']}"] if finding.workaround else []),
    ]
    system = [
        f"backend:  {backend.spec.storable()}",
        *(f"{package}: {version}" for package, version in backend.versions.items()),
        f"opset:    {submodel.opsets.get('')}",
        f"system:   {platform.platform()}, Python {platform.python_version()}",
        f"hardware: {_processor()}, {os.cpu_count()} cores",
    ]
    ops = ", ".join(re.sub(r"\W", "", op_type) for op_type in dict.fromkeys(finding.op_types))
    # Indented blocks: nothing that a model or a runtime says can end one, as it could a fence.
    sections = {
        f"# {ops[:80]}: {symptom.kind} fault on {backend.spec.name}": facts,
        "## Model": excerpt(submodel).splitlines(),
        "## To reproduce\n\n`test_data_set_0` has the inputs and the right outputs. The script exits non-zero "
        "while the fault is there.": ["python reproduce.py"],
        "## Environment": system,
    }
    return "\n".join(
        f"{title}\n\n" + "".join(f"    {' '.join(line.splitlines())}\n" for line in lines)
        for title, lines in sections.items()
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
