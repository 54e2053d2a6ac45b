"""Writes a plan as the instrumented model, and reads one back."""

from dataclasses import dataclass
from typing import Annotated, Any, get_args

import msgspec
import onnx
import onnx_ir as ir
from onnx import helper

from onnxcheck.backends.spec import Spec
from onnxcheck.custom_ops.registry import DOMAIN
from onnxcheck.errors import InputError
from onnxcheck.graph.load import Loaded, load
from onnxcheck.graph.outline import outline, with_weights
from onnxcheck.graph.plan import Plan, Role, Step
from onnxcheck.graph.region import Region, attribute_values, name_of
from onnxcheck.graph.save import declare
from onnxcheck.rewriter.stored_region import FORMAT_VERSION, METADATA_KEY, decode_region, encode_region

Tolerance = Annotated[float, msgspec.Meta(ge=0)] | None


class Manifest(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The settings that an instrumented model stores."""

    format_version: int
    reference: str
    candidate: str
    atol: Tolerance = None
    rtol: Tolerance = None
    fail_fast: bool = False
    calls: dict[str, tuple[str, list[str]]] = {}  # see `Loaded`

    @classmethod
    def of(cls, reference: Spec, candidate: Spec, **settings: Any) -> "Manifest":
        names: dict[str, Any] = {
            "reference": str(reference.storable()),
            "candidate": str(candidate.storable()),
        }
        return cls(format_version=FORMAT_VERSION, **names, **settings)


def instrument(plan: Plan, manifest: Manifest) -> onnx.ModelProto:
    """The outline of the instrumented model. `with_weights` completes it."""
    writer = _Writer(plan, manifest)
    proto = outline(plan.model, writer.swap)
    if DOMAIN not in plan.model.opset_imports:
        proto.opset_import.add(domain=DOMAIN, version=1)
    proto.producer_name = "onnxcheck"
    proto.metadata_props.add(key=METADATA_KEY, value=msgspec.json.encode(manifest))
    return proto


class _Writer:
    def __init__(self, plan: Plan, manifest: Manifest) -> None:
        self.manifest = manifest
        self.roots = {step.region.nodes[-1]: (index, step) for index, step in enumerate(plan.steps)}
        self.hosted = set(plan.hosted())
        graphs = list(plan.model.graphs())
        self.taken = {node.name for graph in graphs for node in graph}
        self.taken |= {x.name for graph in graphs for node in graph for x in node.outputs}
        self.taken |= {x.name for graph in graphs for x in (*graph.inputs, *graph.initializers.values())}

    def swap(self, node: ir.Node, graph: onnx.GraphProto) -> bool:
        if node in self.roots:
            self._write(graph, name_of(node), *self.roots[node])
        return node not in self.hosted

    def _write(self, graph: onnx.GraphProto, name: str, index: int, step: Step) -> None:
        region, manifest = step.region, self.manifest
        inputs = [name_of(value) for value in (*region.inputs, *region.constants)]
        stored: dict[str, Any] = {
            "region": encode_region(region),
            "index": index,
            "constants": len(region.constants),
        }
        stored |= {"reference": manifest.reference, "candidate": manifest.candidate}
        stored |= {key: x for key in ("atol", "rtol") if (x := getattr(manifest, key)) is not None}

        def add(
            op_type: str, label: str, operands: list[str], suffix: str = "", **attributes: Any
        ) -> list[str]:
            outputs = [self._fresh(f"{x.name}/{suffix}") if suffix else name_of(x) for x in region.outputs]
            graph.node.append(
                helper.make_node(
                    op_type, operands, outputs, self._fresh(f"{name}/{label}"), domain=DOMAIN, **attributes
                )
            )
            for output, value in zip(outputs, region.outputs, strict=True):
                if suffix or not value.is_graph_output():
                    declare(info := graph.value_info.add(), value, None)
                    info.name = output
            return outputs

        if step.role != "checked":
            add("RunOn", step.role, inputs, side=step.role, **stored)
            return
        expected = add("RunOn", "reference", inputs, "expected", side="reference", **stored)
        actual = add("RunOn", "candidate", inputs, "actual", side="candidate", **stored)
        add("ParallelCheck", "check", expected + actual, region=index, failfast=int(manifest.fail_fast))

    def _fresh(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name


@dataclass(frozen=True)
class Restored:
    loaded: Loaded
    plan: Plan
    manifest: Manifest


def is_instrumented(model: ir.Model) -> bool:
    return any(node.op_identifier()[:2] == (DOMAIN, "RunOn") for node in model.graph.all_nodes()) or (
        METADATA_KEY in model.metadata_props
    )


def restore(checked: Loaded) -> Restored:
    """Undoes `instrument`, so that a stored model gets all that `check` gives."""
    try:
        return _restore(checked)
    except InputError as error:
        raise InputError(f"cannot load {checked.label}: {error}") from error
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot load {checked.label}: its instrumentation is corrupt ({error!r})"
        ) from error


def _restore(checked: Loaded) -> Restored:
    text = checked.model.metadata_props.pop(METADATA_KEY)
    if (version := msgspec.json.decode(text)["format_version"]) > FORMAT_VERSION:
        raise InputError(f"it has format version {version}, from a newer release of onnxcheck")
    manifest = msgspec.json.decode(text, type=Manifest)
    for backend in (manifest.reference, manifest.candidate):
        Spec.parse_stored(backend)
    stored: list[tuple[onnx.GraphProto, Role]] = []
    written: set[str] = set()

    def swap(node: ir.Node, graph: onnx.GraphProto) -> bool:
        attributes = attribute_values(node)
        if node.domain != DOMAIN or node.op_type != "RunOn":
            return node.domain == DOMAIN and node.op_type == "ParallelCheck" and "region" in attributes
        role: Any = {"reference": "checked"}.get(attributes["side"], attributes["side"])
        if role in get_args(Role):
            region = decode_region(attributes["region"]).graph
            stored.append((region, role))
            graph.node.extend(inner for inner in region.node if inner.name not in written)
            graph.value_info.extend(region.output)
            written.update(inner.name for inner in region.node)
        return True

    loaded = load(with_weights(outline(checked.model, swap), checked.model))
    loaded.label, loaded.calls = checked.label, manifest.calls
    nodes = {node.name: node for node in loaded.model.graph.all_nodes()}
    values = {value.name: value for node in nodes.values() for value in node.outputs}
    steps = [
        Step(
            Region.carve(
                [nodes[node.name] for node in region.node],
                [values[output.name] for output in region.output],
                loaded.model.opset_imports,
            ),
            role,
        )
        for region, role in stored
    ]
    return Restored(loaded, Plan(loaded.model, steps), manifest)
