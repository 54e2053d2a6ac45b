"""Evaluates a region in float64, integers exactly, with a bound for each element."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region, is_constant, name_of, operands, subgraphs
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.numerics.maps import Table, maps_of, table_of
from onnxcheck.numerics.precision import format_of
from onnxcheck.oracle.arithmetic import Arithmetic, current
from onnxcheck.oracle.bounds import drawn, hull, rounded
from onnxcheck.oracle.functions import function_body, has_function_body
from onnxcheck.oracle.registry import InvalidInputs, Kernel, NoOracle, find

__all__ = [
    "Body",
    "Bounded",
    "InvalidInputs",
    "NoOracle",
    "Value",
    "evaluate",
    "right_values",
    "supports",
    "tensors_in",
]

Value = Array | list[Any] | dict[Any, Any] | None  # a tensor, a sequence, a map or an empty optional
Bounded = Interval | list[Any] | Table[Interval] | None  # the same inside the oracle
Scope = MutableMapping[ir.Value, Bounded]


def evaluate(
    region: Region,
    inputs: Mapping[str, Value],
    arithmetic: Arithmetic,
    known: Mapping[ir.Value, Bounded] | None = None,
) -> list[Bounded]:
    """The region's outputs with their bounds. Raises `NoOracle` or `InvalidInputs`, and nothing else.

    A node whose results are `known` does not run.
    """
    known = known or {}
    # A constant that is only reshaped may be given in its new shape, as packed codes are once unpacked.
    reshaped = {
        node.outputs[0]
        for node in region.nodes
        if node.op_type == "Reshape"
        and node.outputs[0].name in inputs
        and all(map(is_constant, operands(node)))
    }
    settled = {*known, *reshaped}
    nodes = [node for node in region.nodes if settled.isdisjoint(node.outputs)]
    arithmetic.fused = len(region.nodes) > 1
    # An output may be an input that no node reads, and a slice of a constant may stand in for it.
    given = {*region.inputs, *region.outputs, *region.constants, *reshaped}
    with arithmetic.assumed():
        scope: Scope = {value: _given(inputs[name_of(value)]) for value in given if value.name in inputs}
        scope.update(known)
        return _run(nodes, region.outputs, scope, region.opsets)


def right_values(region: Region, inputs: Mapping[str, Value], *, rough: bool = False) -> list[Value]:
    """The region's outputs, rounded to their ONNX types. See `Arithmetic` for `rough`."""
    return [
        to_value(output) for output in evaluate(region, inputs, Arithmetic(values_only=True, rough=rough))
    ]


def to_value(x: Bounded) -> Value:
    if isinstance(x, list):
        return [to_value(item) for item in x]
    if isinstance(x, Table):
        return maps_of(x.keys, x.cells.to_array())
    return None if x is None else x.to_array()


def tensors_in(value: Any) -> Iterator[Any]:
    """Yields the tensors of a value, or of nested lists of them. Maps count as the one tensor of their table."""
    if table := value if isinstance(value, Table) else table_of(value):
        yield table.cells
    elif isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif value is not None:
        yield value


def supports(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Whether the oracle knows this op and its attributes. It may still decline particular inputs."""
    if _kernel_for(node, opsets) is None:
        return has_function_body(node, opsets)
    return all(supports(inner, opsets) for graph in subgraphs(node) for inner in graph)


@dataclass(frozen=True)
class Body:
    """A graph attribute, as kernels receive it: call it with the graph's inputs."""

    graph: ir.Graph
    outer: Scope
    opsets: Mapping[str, int]

    def __call__(self, *inputs: Bounded) -> list[Bounded]:
        scope = ChainMap(dict(zip(self.graph.inputs, inputs, strict=True)), self.outer)
        return _run(list(self.graph), self.graph.outputs, scope, self.opsets)


def _run(
    nodes: Sequence[ir.Node], outputs: Iterable[ir.Value], scope: Scope, opsets: Mapping[str, int]
) -> list[Bounded]:
    outputs = list(outputs)
    own = scope.maps[0] if isinstance(scope, ChainMap) else scope
    uses = Counter([*(value for node in nodes for value in operands(node)), *outputs])
    for node in nodes:
        try:
            results = _apply(node, scope, opsets)
        except (NoOracle, InvalidInputs):
            raise
        except Exception as error:  # a defect in a kernel must neither end the run nor blame a backend
            raise NoOracle(f"{node.op_type} failed in the oracle: {error!r}") from error
        scope.update(zip(node.outputs, results, strict=False))
        for value in operands(node):
            uses[value] -= 1
            if not uses[value]:
                own.pop(value, None)
    return [_read(value, scope) for value in outputs]


def _apply(node: ir.Node, scope: Scope, opsets: Mapping[str, int]) -> Sequence[Bounded]:
    inputs = [None if value is None else _read(value, scope) for value in node.inputs]
    found = _kernel_for(node, opsets)
    if found is None:
        body = function_body(node, inputs, opsets)
        current().fused = True
        given = [*inputs, *[None] * len(body.inputs)][: len(body.inputs)]
        return Body(body, {}, body.opset_imports)(*given)

    while inputs and node.inputs[len(inputs) - 1] is None:
        inputs.pop()
    wanted = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=1)
    context = {"opset": opsets.get(node.domain, 1), "outputs": wanted}
    keywords = {name: _attribute(attribute, scope, opsets) for name, attribute in node.attributes.items()}
    result = found.function(
        *inputs, **{name: context[name] for name in context.keys() & found.keywords} | keywords
    )
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < wanted:
        raise NoOracle(f"the oracle's {node.op_type} lacks output {len(results)}")
    return [_settled(each) for each in results]


def _kernel_for(node: ir.Node, opsets: Mapping[str, int]) -> Kernel | None:
    found = find(node.domain, node.op_type, opsets.get(node.domain, 1))
    return found if found and found.keywords.issuperset(node.attributes) else None


def _attribute(attribute: ir.Attr, scope: Scope, opsets: Mapping[str, int]) -> Any:
    if attribute.type == ir.AttributeType.GRAPH:
        return Body(attribute.as_graph(), scope, opsets)
    if attribute.type == ir.AttributeType.TENSOR:
        return _constant(attribute.value)  # `as_tensor` checks a protocol, which takes longer than most ops
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


def _read(value: ir.Value, scope: Scope) -> Bounded:
    if value in scope:
        return scope[value]
    if value.const_value is None:
        raise NoOracle(f"{value.name} has no value")
    return _constant(value.const_value)


def _constant(tensor: ir.TensorProtocol) -> Bounded:
    array = tensor.numpy()
    if tensor.dtype == ir.DataType.STRING:
        array = np.array([bytes(text).decode() for text in array.flat], object).reshape(array.shape)
    return _given(array)


def _given(value: Value) -> Bounded:
    """An input or a constant, as the backend may see it."""
    if table := table_of(value):
        return Table(table.keys, Interval.of(table.cells, verbatim=True))
    if isinstance(value, list):
        return [_given(item) for item in value]
    if value is None:
        return None
    assert not isinstance(value, dict)
    if value.dtype.kind == "c":
        raise NoOracle("the oracle has no complex numbers")
    arithmetic = current()
    if arithmetic.rough and value.dtype == np.float32:
        return Interval(value, value, value, value.dtype)
    x = Interval.of(value, verbatim=True)
    if not x.is_float:
        return x
    held = arithmetic.format(x.dtype)
    if held.unit > 2 * format_of(x.dtype).unit and (arithmetic.stepwise or not arithmetic.values_only):
        # Small integers, such as masks and exponents, survive in any format.
        survives = (np.abs(x.value) <= 256) & (x.value == np.rint(x.value))
        if arithmetic.values_only:
            x = rounded(x)
        elif not survives.all():
            x = hull(x, rounded(x), ~survives)
    if arithmetic.lenient and (subnormal := (np.abs(x.value) < held.smallest_normal) & (x.value != 0)).any():
        x = hull(x, Interval.of(0.0), subnormal)
    return _settled(x)


def _settled(x: Bounded) -> Bounded:
    """Records an uncertain integer, and draws one outcome where the arithmetic asks for noise."""
    if not isinstance(x, Interval) or x.lo is x.hi:
        return x
    arithmetic = current()
    if not x.is_float:
        arithmetic.straddled |= not x.is_exact
    elif arithmetic.noise is not None:
        return drawn(x, arithmetic.noise)
    return replace(x, lo=x.value, hi=x.value) if arithmetic.noise is not None or x.is_exact else x
