"""Writes a folder that shows a fault without onnxcheck, and proves that it does."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import onnx

from onnxcheck.backends.base import Value
from onnxcheck.backends.static_shapes import make_static
from onnxcheck.backends.worker import Worker
from onnxcheck.files import reserved, staged
from onnxcheck.findings import Finding, Symptom
from onnxcheck.inputs.store import value_proto
from onnxcheck.localize.excerpt import excerpt
from onnxcheck.localize.page import how_to_open, write_page
from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.readme import environment, facts, markdown, title
from onnxcheck.localize.script import fill, loader_of, verify, worst_element
from onnxcheck.localize.submodel import Submodel

# The sessions that the script of a flaky fault makes, and the runs in each. A race favours some sessions.
_FLAKY_REPEATS = (24, 1)
_RACE_REPEATS = (20, 500)
_RACE_MARGIN = 4  # a race is another size each time, so its script asks for less


def write_reproducer(
    parent: Path, finding: Finding, submodel: Submodel, symptom: Symptom, predicate: Predicate
) -> tuple[Path, str]:
    """Writes a reproducer and runs it. `symptom` is the submodel's own.

    Returns the folder, and what went wrong in verifying it, if anything.
    """
    right, backend = predicate.right_values(submodel), predicate.faulty_backend
    with new_folder(parent, finding.op_types) as (folder, stage):
        stage.mkdir()
        save_with_data(submodel, right, stage / "model.onnx", stage / "test_data_set_0", backend)
        worst = _worst(submodel, symptom, right, predicate)
        (stage / "reproduce.py").write_text(_script(predicate, worst), encoding="utf-8")
        workaround = dict(predicate.workaround)
        write_page(
            stage, backend, "model.onnx", "test_data_set_0", judges=True, worst=worst, workaround=workaround
        )
        (stage / "README.md").write_text(_readme(finding, submodel, symptom, backend), encoding="utf-8")
        problem = verify(stage / "reproduce.py", backend, predicate.symptom)
    return folder, problem


@contextmanager
def new_folder(parent: Path, op_types: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Yields a new folder and the place to stage it. Numbers go on from those of other runs, which stay."""
    numbers = [int(path.name[:3]) for path in parent.glob("[0-9][0-9][0-9]-*")]
    words = re.findall("[a-z0-9]+", " ".join(list(dict.fromkeys(op_types))[:3]).lower())
    names = (f"{number:03}-{'-'.join(words)[:40] or 'op'}" for number in count(max(numbers, default=0) + 1))
    with reserved(parent / name for name in names) as folder, staged(folder) as stage:
        yield folder, stage


def save_with_data(
    submodel: Submodel, outputs: Sequence[Value] | None, file: Path, data: Path, backend: Worker
) -> None:
    """Saves a model as a backend got it, and in the folder `data` its inputs and any outputs as ONNX's test data."""
    proto = _checkable(submodel, outputs)
    if backend.needs_static_shapes:
        make_static(proto, submodel.inputs, is_part=True)
    onnx.save(proto, file)
    data.mkdir()
    inputs = [submodel.inputs[info.name] for info in proto.graph.input]
    for kind, infos, values in (
        ("input", proto.graph.input, inputs),
        ("output", proto.graph.output, outputs),
    ):
        for number, (info, value) in enumerate(zip(infos, values or (), strict=False)):
            stored = value_proto(info.name, value, optional=info.type.HasField("optional_type"))
            (data / f"{kind}_{number}.pb").write_bytes(stored.SerializeToString())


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
    submodel: Submodel, symptom: Symptom, right: Sequence[Value] | None, predicate: Predicate
) -> tuple[int, tuple[int, ...] | None, float | None] | None:
    """Returns the element that the script tests: its output, its index, and the error above which it fails.

    A race hits another element each time. Then the index is None, and all are tested.
    """
    if right is None or symptom.kind not in ("value", "special"):
        return None
    wrong = predicate.wrong_values(submodel)
    number = submodel.outputs.index(symptom.output) if symptom.output in submodel.outputs else 0
    element = wrong and worst_element(np.asarray(right[number]), np.asarray(wrong[number]), symptom)
    if not element:
        return None
    index, allowed = element
    if predicate.effort and predicate.is_flaky:
        return number, None, allowed and allowed / _RACE_MARGIN
    return number, index, allowed


def _script(predicate: Predicate, worst: object) -> str:
    backend = predicate.faulty_backend
    sessions, runs = _RACE_REPEATS if predicate.effort else _FLAKY_REPEATS if predicate.is_flaky else (1, 1)
    settings = {
        "backend": backend.spec.name,
        "options": backend.spec.backend_options,
        "workaround": dict(predicate.workaround),
        "sessions": sessions,
        "runs": runs,
        "worst": worst,
    }
    return fill("reproduce", [backend], settings, load=loader_of(backend))


def _readme(finding: Finding, submodel: Submodel, symptom: Symptom, backend: Worker) -> str:
    sections = {
        f"{title(finding)}: {symptom.kind} fault on {backend.spec.name}": facts(finding, symptom),
        "## Model": excerpt(submodel).splitlines(),
        "## To reproduce\n\n`test_data_set_0` has the inputs and the right outputs. The script exits non-zero "
        "while the fault is there.": ["python reproduce.py"],
        **how_to_open(backend),
        "## Environment": environment(backend, submodel.opsets),
    }
    return markdown(sections)
