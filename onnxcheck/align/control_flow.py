"""Lays the nodes of control flow out in a row, so that they align like any others. It edits the graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.trace import MissingTensor
from onnxcheck.backends.base import Value
from onnxcheck.graph.definitions import breach_of_form
from onnxcheck.graph.meaning import schema_of
from onnxcheck.graph.region import attribute_values, name_of, subgraphs

#: Gives a tensor's value, once the nodes that were yielded so far have run.
Read = Callable[[ir.Value], Value]

CONTROL_FLOW = (("", "If", ""), ("", "Loop", ""), ("", "Scan", ""))
_COPY = "\x1f"  # parts a name from what makes it unique


def own_name(item: ir.Node | ir.Value) -> str:
    """Returns the name that a node or a tensor has in the user's model."""
    return name_of(item).partition(_COPY)[0]


def passing(value: ir.Value, tag: str) -> ir.Node:
    """Returns an Identity that stands for no node of the user's, and so has an empty `own_name`."""
    name = f"{_COPY}{tag}"
    return ir.node("Identity", [value], outputs=[ir.Value(name=name, type=value.type)], name=name)


def is_well_formed(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Tells whether an If, a Loop or a Scan fits its subgraphs. One that does not is left for the runtime to refuse."""
    if not schema_of(node, opsets) or breach_of_form(node, opsets):
        return False
    bodies, given, made = subgraphs(node), len(node.inputs), len(node.outputs)
    if node.op_type == "If":
        return all((len(body.inputs), len(body.outputs)) == (0, made) for body in bodies)
    [body] = bodies
    if node.op_type == "Loop":
        return (
            len(body.inputs) == given and len(body.outputs) == made + 1 >= given - 1 and all(node.inputs[2:])
        )
    attributes = attribute_values(node)
    scanned = attributes["num_scan_inputs"]
    lists = (attributes.get(f"scan_input_{key}") for key in ("axes", "directions"))
    has_its_scans = 0 < scanned <= given and all(x is None or len(x) == scanned for x in lists)
    return has_its_scans and len(body.inputs) == given and len(body.outputs) == made >= given - scanned


def scalar(data: Value) -> Any:
    """Returns a condition or a trip count. Raises `MissingTensor` if the data is not one number."""
    if not isinstance(data, np.ndarray) or data.size != 1 or data.dtype.kind not in "bi":
        raise MissingTensor
    return data.item()


def branch_nodes(node: ir.Node, *, then: bool) -> Iterator[list[ir.Node]]:
    """Yields what stands for an If: the nodes of one branch, then an Identity for each output."""
    branch = node.attributes["then_branch" if then else "else_branch"].as_graph()
    yield list(branch)
    for index, (inner, outer) in enumerate(zip(branch.outputs, node.outputs, strict=True)):
        joined = ir.Value(name=outer.name, type=outer.type, shape=outer.shape)
        outer.replace_all_uses_with(joined, replace_graph_outputs=True)
        yield [ir.node("Identity", [inner], outputs=[joined], name=f"{node.name}{_COPY}{index}")]


def first_iterations(node: ir.Node, read: Read) -> Iterator[tuple[list[ir.Node], list[ir.Value]]]:
    """Yields copies of the body of a Loop or a Scan, each with its outputs.

    Only the next copy reads those: the node itself still runs.
    """
    attributes = attribute_values(node)
    body, scanned = attributes["body"], attributes.get("num_scan_inputs", 0)
    carried = list(node.inputs[1:] if node.op_type == "Loop" else node.inputs[:-scanned])
    for index in range(thresholds.ALIGNED_ITERATIONS):
        tag = f"{_COPY}{node.name}/{index}"
        if node.op_type == "Loop":
            trips, going = node.inputs[0], carried[0] or _constant(f"going{tag}", True)
            if (trips and scalar(read(trips)) <= index) or not scalar(read(going)):
                return
            given = [_constant(f"iteration{tag}", index), going, *carried[1:]]
        else:
            slices = list(_slices(node, scanned, index, tag, read))
            if not slices:
                return
            yield slices, []
            given = [*carried, *(each.outputs[0] for each in slices)]
        copy = _instance(body, given, tag)
        yield list(copy), list(copy.outputs)
        carried = list(copy.outputs[: len(carried)])


def _slices(node: ir.Node, count: int, index: int, tag: str, read: Read) -> Iterator[ir.Node]:
    attributes, zeros = attribute_values(node), [0] * count
    axes, directions = (attributes.get(f"scan_input_{key}", zeros) for key in ("axes", "directions"))
    for number, (value, axis, backward) in enumerate(
        zip(node.inputs[-count:], axes, directions, strict=True)
    ):
        shape = np.shape(read(value)) if value else ()
        if not -len(shape) <= axis < len(shape):
            raise MissingTensor
        if index < shape[axis]:
            name = f"{own_name(node)}{tag}/{number}"
            place = _constant(f"{name}/place", -1 - index if backward else index)
            yield ir.node("Gather", [value, place], {"axis": axis}, outputs=[ir.Value(name=name)], name=name)


def _instance(body: ir.Graph, given: Sequence[ir.Value | None], tag: str) -> ir.Graph:
    copy = body.clone(allow_outer_scope_values=True)
    for graph in (copy, *copy.subgraphs()):
        made = [value for node in graph for value in node.outputs]
        for item in dict.fromkeys([*graph.inputs, *graph.initializers.values(), *graph, *made]):
            item.name = item.name and item.name + tag
    for formal, actual in zip(copy.inputs, given, strict=True):
        assert actual is not None
        for reader, position in formal.uses():
            reader.replace_input_with(position, actual)
        for position in [at for at, output in enumerate(copy.outputs) if output is formal]:
            copy.append(passed := passing(actual, f"{position}{tag}"))
            copy.outputs[position] = passed.outputs[0]
    return copy


def _constant(name: str, value: int) -> ir.Value:
    tensor = ir.Tensor(np.array(value))
    return ir.val(name, tensor.dtype, [], const_value=tensor)
