"""Holds what a model declares of its inner tensors and outputs to what they really are.

Runtimes trust these declarations: they fold shapes and share buffers by them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxcheck.graph.infer import infer
from onnxcheck.graph.region import name_of, subgraphs


class Declaration(NamedTuple):
    """The type and the shape of a tensor, as far as they are stated."""

    type: ir.TypeProtocol | None
    shape: ir.Shape | None

    def __str__(self) -> str:
        dims = (str(dim if isinstance(dim, int) else dim.value or "?") for dim in self.shape or ())
        kind = "" if self.type is None else str(self.type).lower()
        return kind if self.shape is None else f"{kind}[{','.join(dims)}]"

    def contradicts(self, truth: "Declaration", sizes: Mapping[str, int] | None = None) -> bool:
        """Tells whether this cannot hold of a tensor, given the `sizes` that the inputs give to named axes."""
        if self.type is not None and truth.type is not None and self.type != truth.type:
            return True
        if self.shape is None or truth.shape is None:
            return False
        stated = (
            dim if isinstance(dim, int) else (sizes or {}).get(dim.value or "", -1) for dim in self.shape
        )
        return len(self.shape) != len(truth.shape) or any(
            size >= 0 and isinstance(real, int) and size != real
            for size, real in zip(stated, truth.shape, strict=True)
        )


def declaration_of(value: ir.Value) -> Declaration:
    """Returns what is known of a tensor now."""
    return Declaration(value.type, value.shape)


def declarations_in(model: ir.Model) -> dict[str, Declaration]:
    """Returns what a model declares of the results of its nodes, and of the inputs of its subgraphs."""
    values = (value for value in inner_values(model) if value.type is not None or value.shape is not None)
    return {name_of(value): declaration_of(value) for value in values}


def inner_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yields the tensors whose types follow from the model's inputs, each before those that are made from it."""

    def within(graph: ir.Graph) -> Iterator[ir.Value]:
        for node in graph:
            for body in subgraphs(node):
                yield from (value for value in body.inputs if not value.is_initializer())
                yield from within(body)
            yield from (value for value in node.outputs if value.name)

    return within(model.graph)


def declaring(model: ir.Model, declarations: Mapping[str, Declaration]) -> ir.Model:
    """Returns a copy of a model that declares this and nothing else. It shares the weights."""
    copy = model.clone()
    for value in inner_values(copy):
        kind = value.type if value.is_graph_input() else None  # a subgraph's inputs need their types
        value.type, value.shape = declarations.get(name_of(value), (kind, None))
    return copy


def inferred(model: ir.Model) -> dict[str, Declaration]:
    """Returns what follows for each inner tensor from the model's inputs and ops alone."""
    bare = declaring(model, {})
    infer(bare)
    return {name_of(value): declaration_of(value) for value in inner_values(bare)}


def axis_sizes(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Returns the sizes that inputs of these shapes give to a graph's named axes, where they agree."""
    return {axis: min(sizes) for axis, sizes in _sizes_given(graph, shapes).items() if len(sizes) == 1}


def clashing_axis(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> str:
    """Says so if inputs of these shapes give one named axis several sizes, and otherwise returns ""."""
    for axis, sizes in _sizes_given(graph, shapes).items():
        if len(sizes) > 1:
            return f"the model's inputs share the axis {axis}, and give it the sizes {sorted(sizes)}"
    return ""


def falsehood(name: str, declared: Declaration, truth: Declaration, sizes: Mapping[str, int]) -> str:
    """Words a declaration that does not hold."""
    axes = dict.fromkeys(dim.value or "" for dim in declared.shape or () if not isinstance(dim, int))
    where = ", ".join(f"{axis} = {sizes[axis]}" for axis in axes if axis in sizes)
    return f"the model declares {name!r} as {declared}{where and f' with {where}'}, but it is {truth}"


def _sizes_given(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> dict[str, set[int]]:
    sizes: dict[str, set[int]] = {}
    for value in graph.inputs:
        for dim, size in zip(value.shape or (), shapes.get(name_of(value), ()), strict=False):
            if not isinstance(dim, int) and dim.value:
                sizes.setdefault(dim.value, set()).add(size)
    return sizes
