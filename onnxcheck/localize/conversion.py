"""Writes the reproducer of a wrong conversion: the same part of both models, and a script that runs the two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from onnxcheck.align.views import View
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure, Outcome
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.findings import Finding
from onnxcheck.graph.region import Region
from onnxcheck.graph.traced import described
from onnxcheck.localize.excerpt import excerpt
from onnxcheck.localize.page import how_to_open, write_page
from onnxcheck.localize.readme import environment, facts, markdown, title
from onnxcheck.localize.reproducer import new_folder, save_with_data
from onnxcheck.localize.script import fill, loader_of, verify, worst_element
from onnxcheck.localize.submodel import Submodel
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import Array

_RECORDED, _RECORDED_OPSETS = "recorded_from_pytorch", {"": 21}


@dataclass(frozen=True)
class Counterparts:
    """A part of the original, and the part of the converted model that should give the same one output."""

    original: Submodel
    converted: Submodel
    view: View  # in which the converted part holds that output
    options: Mapping[str, str] = field(default_factory=dict)  # that the candidate needs to show the fault
    caveat: str = ""  # what the script cannot tell


def recorded_part(result: Array, ops: Sequence[ir.Node]) -> Submodel:
    """Returns a part that hands on what a PyTorch module's ops have made, so that the script needs no torch."""
    source = ir.Value(name=_RECORDED, type=ir.TensorType(ir.DataType.from_numpy(result.dtype)))
    node = ir.node("Identity", [source], outputs=[ir.Value(name="result", type=source.type)], name="recorded")
    node.doc_string = "\n".join(map(described, ops))
    return Submodel.of(Region.carve([node], node.outputs, _RECORDED_OPSETS), {_RECORDED: result})


def write_conversion_reproducer(parent: Path, finding: Finding, parts: Counterparts, pair: Pair) -> Finding:
    """Returns the finding with its reproducer, or as it was if these parts do not show it."""
    [expected] = run_region([pair.reference], parts.original.region, parts.original.inputs)
    if isinstance(expected, Failure):
        return finding
    with pair.candidate.configured(parts.options):
        [actual] = run_region([pair.candidate], parts.converted.region, parts.converted.inputs)
    test = _test(finding, parts.view, expected.values[0], actual)
    if test is None:
        return finding
    with new_folder(parent, finding.op_types) as (folder, stage):
        stage.mkdir()
        save_with_data(
            parts.original, expected.values, stage / "original.onnx", stage / "original_data", pair.reference
        )
        got = None if isinstance(actual, Failure) else actual.values
        save_with_data(
            parts.converted, got, stage / "converted.onnx", stage / "converted_data", pair.candidate
        )
        (stage / "reproduce.py").write_text(_script(parts, pair, expected.values[0], test), encoding="utf-8")
        (stage / "README.md").write_text(_readme(finding, parts, pair), encoding="utf-8")
        in_browser = pair.candidate if pair.candidate.spec.name == "web" else pair.reference
        write_page(stage, in_browser, "converted.onnx", "converted_data")
        problem = verify(stage / "reproduce.py", pair.candidate, finding)
    remarks = [*finding.remarks, *filter(None, [problem, parts.caveat])]
    return replace(finding, reproducer=str(folder), remarks=remarks)


def _test(finding: Finding, view: View, right: Value, actual: Outcome) -> dict[str, object] | None:
    """Returns what the script tests beyond the result's type and shape. It is None if there is no fault to see."""
    if isinstance(actual, Failure):
        return {} if actual.kind == finding.kind else None
    originals, results = _tensors(right), _tensors(actual.values[0])
    if len(originals) != len(results):
        return {}
    for number, (wanted, held) in enumerate(zip(originals, results, strict=True)):
        got = view.decode(held) if held.size == wanted.size else held
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return {}
        if finding.max_error is not None:
            if distance(wanted, got) > finding.max_error:
                return {"max_error": finding.max_error}
        elif element := worst_element(wanted, got, finding):
            return {"worst": (number, *element)}
    return None


def _tensors(value: Value) -> list[Array]:
    """Returns the tensors of a value, as the script's function of this name does."""
    if isinstance(value, dict):
        return [np.array(sorted(value), object), np.array([value[key] for key in sorted(value)])]
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [] if value is None else [np.asarray(value)]


def _script(parts: Counterparts, pair: Pair, right: Value, test: Mapping[str, object]) -> str:
    reference, candidate, view = pair.reference.spec, pair.candidate.spec, parts.view
    runs_both = (reference.host, reference.python) == (
        candidate.host,
        candidate.python,
    ) and reference.name != "oracle"
    held_as = view.converted or getattr(right, "dtype", None)
    settings = {
        "original": (reference.name, reference.backend_options) if runs_both else None,
        "converted": (candidate.name, {**candidate.backend_options, **parts.options}),
        "type": None if held_as is None or held_as.hasobject else held_as.name,
        "codes": view.grid[:2] if view.grid and view.holds_codes else None,
        "layout": view.layout and view.layout[1:],
        "worst": None,
        "max_error": None,
        **test,
    }
    first = pair.reference if runs_both else pair.candidate
    loaders = {"load_original": loader_of(first), "load_converted": loader_of(pair.candidate)}
    return fill("conversion", [first, pair.candidate], settings, **loaders)


def _readme(finding: Finding, parts: Counterparts, pair: Pair) -> str:
    caveat = [f"note:       {parts.caveat}"] if parts.caveat else []
    sections = {
        f"{title(finding)}: {finding.kind} fault in a conversion": [*facts(finding, finding), *caveat],
        "## Original": [
            *parts.original.nodes[-1].doc_string.splitlines(),
            *excerpt(parts.original).splitlines(),
        ]
        if _RECORDED in parts.original.feeds
        else excerpt(parts.original).splitlines(),
        "## Converted": excerpt(parts.converted).splitlines(),
        "## To reproduce\n\n`original_data` and `converted_data` have each model's inputs, and the output that it "
        "gave. The script exits non-zero while the converted one fails or differs.": ["python reproduce.py"],
        **how_to_open(pair.candidate),
        "## Environment": environment(pair.candidate, parts.converted.opsets),
    }
    return markdown(sections)
