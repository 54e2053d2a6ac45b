"""Loads a model into the form that every stage relies on, and refuses one that is malformed."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.unknown_fields import UnknownFieldSet

from onnxcheck.errors import InputError
from onnxcheck.files import protect
from onnxcheck.graph.declarations import Declaration, declarations_in
from onnxcheck.graph.defects import InvalidModel, shared_node_name, structural_defect
from onnxcheck.graph.outline import outline
from onnxcheck.graph.read import read_model, read_without_weights
from onnxcheck.graph.region import all_graphs, all_nodes, name_of, operands
from onnxcheck.graph.sparse import densified
from onnxcheck.graph.weights import bind_weights, leave_in_place
from onnxcheck.protobuf import Span

ModelSource = str | os.PathLike[str] | onnx.ModelProto | ir.Model
_CALLS = "onnxcheck.calls"  # metadata that InlinePass copies from a call to the nodes that replace it


@dataclass
class Loaded:
    """`model` is a private copy: sorted, inlined, with unique names, and `const_value` on Constant outputs."""

    model: ir.Model
    label: str
    original: Path | onnx.ModelProto | None = None  # the model as given, if a runtime can open it
    renamed: bool = False  # whether `model` has tensor names that `original` lacks
    calls: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # op type and inlined nodes
    node_names: set[str] = field(default_factory=set)  # those that the user's main graph and its bodies have
    declared: dict[str, Declaration] = field(
        default_factory=dict
    )  # by the user's model, before any inference
    mended: InvalidModel | None = (
        None  # a defect that `model` no longer has, and for which runtimes refuse it
    )


def load(source: ModelSource, *, in_place: bool = False) -> Loaded:
    """Raises `InvalidModel` for a model that breaks ONNX's rules, and `InputError` for any other bad source.

    With `in_place`, large weights stay in the model's file as external data does, so the file must last.
    """
    if in_place and isinstance(source, str | os.PathLike) and (read := read_without_weights(Path(source))):
        with suppress(InputError):  # the whole file gives the better message
            return _load(source, read)
    return _load(source, None)


def _load(source: ModelSource, without_weights: tuple[onnx.ModelProto, dict[str, Span]] | None) -> Loaded:
    path = None if isinstance(source, onnx.ModelProto | ir.Model) else Path(source)
    label, proto = label_of(source), None
    try:
        if isinstance(source, ir.Model):
            loaded = Loaded(source.clone(), label)
        elif path and without_weights:
            proto, spans = without_weights
            _require_a_model(proto)
            loaded = Loaded(ir.from_proto(densified(proto)), label, path.absolute())
            leave_in_place(loaded.model, path, spans)
        else:
            proto, binary = (
                (source, False) if isinstance(source, onnx.ModelProto) else read_model(Path(source))
            )
            _require_a_model(proto)
            loaded = Loaded(
                ir.from_proto(densified(proto)), label, path.absolute() if path and binary else proto
            )
        data = bind_weights(loaded.model, path)
        if data and not isinstance(loaded.original, Path):
            loaded.original = None
        _prepare(loaded)
    except (ValueError, TypeError, RuntimeError, KeyError, OverflowError) as error:
        # onnx-ir wraps the cause in one error for each level that it was reading.
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise _refusal(label, cause, outline(source) if isinstance(source, ir.Model) else proto) from error
    if proto and (defect := shared_node_name(proto.graph)):
        loaded.mended = InvalidModel(defect.description, defect, proto.graph)
    protect(data | ({path} if path else set()))
    return loaded


def label_of(source: ModelSource) -> str:
    """Returns what messages call a model."""
    return "the model" if isinstance(source, onnx.ModelProto | ir.Model) else str(Path(source))


def _require_a_model(proto: onnx.ModelProto) -> None:
    """Other protobufs, such as a tensor, parse as a model too, but leave fields that a model does not have."""
    parts = {"version": proto.ir_version, "graph": proto.HasField("graph"), "opset": proto.opset_import}
    if lacking := [name for name, part in parts.items() if not part]:
        if not proto.HasField("graph") and UnknownFieldSet(proto):
            raise InputError("it is not an ONNX model: it lacks a graph")
        raise InvalidModel(f"it is truncated or incomplete: it has no {' and no '.join(lacking)}")


def _refusal(label: str, cause: BaseException, proto: onnx.ModelProto | None) -> InputError:
    """Returns the error for a model that did not load. It is called invalid only for a defect that we can name."""
    is_complete = proto is not None and proto.HasField("graph") and len(proto.opset_import) > 0
    defect = structural_defect(proto) if proto and is_complete else None
    if defect is None and isinstance(cause, InvalidModel):
        defect = cause.defect
    message = f"cannot load {label}: {' '.join(str(defect.description if defect else cause).split())[:400]}"
    return InvalidModel(message, defect, proto and proto.graph) if defect else InputError(message)


def _prepare(loaded: Loaded) -> None:
    model = loaded.model
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    names = [node.name for node in all_nodes(model.graph) if node.name]
    loaded.node_names = set(names)
    if len(loaded.node_names) < len(names):  # ONNX Runtime refuses these
        loaded.original = None
    _name_uniquely(all_nodes(model.graph))
    if model.functions:
        loaded.calls, loaded.renamed = _inline(model), True
    if any(node.domain == "com.microsoft" for node in all_nodes(model.graph)):
        # ONNX Runtime needs no import of its own ops, and its GPTQ quantiser writes none.
        model.opset_imports.setdefault("com.microsoft", 1)
    _validate(model)
    if not _is_sorted(model):
        model.graph.sort()
    graphs = all_graphs(model)
    values = [x for graph in graphs for x in (*graph.inputs, *graph.initializers.values())]
    values += [x for graph in graphs for node in graph for x in node.outputs if x.name or x.uses()]
    loaded.renamed |= _name_uniquely(dict.fromkeys([*model.graph.inputs, *model.graph.outputs, *values]))
    loaded.declared = declarations_in(model)
    for node in all_nodes(model.graph):
        if node.op_identifier() == ("", "Constant", "") and node.outputs:
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0], True)
    if model.ir_version < 4:  # then every initializer had to be listed as an input, and was constant
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
        model.ir_version = 4


def _name_uniquely(items: Iterable[ir.Node] | Iterable[ir.Value]) -> bool:
    """Unlike NameFixPass, this spans sibling subgraphs and never takes a name that a later item has."""
    listed: list[ir.Node | ir.Value] = list(items)
    taken, seen, numbers = {item.name for item in listed}, {""}, Counter[str]()
    for item in listed:
        name = name_of(item)
        if name in seen:
            stem = name or (item.op_type if isinstance(item, ir.Node) else "value")
            while not name or name in taken:
                numbers[stem] += 1
                name = f"{stem}_{numbers[stem]}"
            item.name = name
            taken.add(name)
        seen.add(name)
    return bool(numbers)


def _inline(model: ir.Model) -> dict[str, tuple[str, list[str]]]:
    """Names the nodes of a function's body CALL/NODE."""
    from onnx_ir.passes.common import InlinePass

    calls = {name_of(n): n for n in all_nodes(model.graph) if n.op_identifier() in model.functions}
    for name, call in calls.items():
        call.metadata_props[_CALLS] = name
    for function in model.functions.values():
        _name_uniquely(function.all_nodes())
        for domain in function.opset_imports.keys() & model.opset_imports.keys():
            # ONNX allows another version only where the function's ops mean the same in both.
            function.opset_imports[domain] = model.opset_imports[domain]
    InlinePass()(model)
    model.functions.clear()
    inlined: dict[str, tuple[str, list[str]]] = {name: (call.op_type, []) for name, call in calls.items()}
    nodes = all_nodes(model.graph)
    callers = {node: node.metadata_props.pop(_CALLS) for node in nodes if _CALLS in node.metadata_props}
    for node, caller in callers.items():
        node.name = f"{caller}/{node.name}"
    _name_uniquely(sorted(nodes, key=callers.__contains__))
    for node, caller in callers.items():
        inlined[caller][1].append(name_of(node))
    return inlined


def _validate(model: ir.Model) -> None:
    if not model.graph.outputs:
        raise InvalidModel("its graph has no outputs")
    for value in model.graph.inputs:
        if value.type is None:
            raise InvalidModel.about(name_of(value), f"its input {value.name!r} has no type")
    for graph in all_graphs(model):
        needed = [*graph.outputs, *(value for node in graph for value in node.inputs if value is not None)]
        for value in needed:
            if not (value.producer() is not None or value.is_graph_input() or value.is_initializer()):
                raise InputError(f"nothing produces the tensor {value.name!r}")
        for node in graph:
            if not all(isinstance(text, str) for text in (node.name, node.op_type, node.domain)):
                raise InvalidModel("it is corrupt: a name is not UTF-8")
            if any(attr.type == ir.AttributeType.UNDEFINED for attr in node.attributes.data.values()):
                raise InputError(f"node {node.name!r} has an attribute with no type")
            if node.domain not in model.opset_imports:
                raise InputError(
                    f"node {node.name!r} is in the domain {node.domain!r}, which is not imported"
                )


def _is_sorted(model: ir.Model) -> bool:
    for graph in all_graphs(model):
        later = set(graph)
        for node in graph:
            if any(value.producer() in later for value in operands(node)):
                return False
            later.remove(node)
    return True
