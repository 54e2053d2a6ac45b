"""Prepares what a report draws of a finding: its subgraph, and where in the tensor the errors lie."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.findings import ErrorMap, Vertex
from onnxcheck.graph.region import Region, is_constant, name_of, operands
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.maps import as_tensor

_MOST_NODES = 16
_MOST_ELEMENTS = 3  # of a constant that is shown by value
_ROWS, _COLUMNS, _BINS = 24, 64, 32


def subgraph(region: Region, inputs: Mapping[str, Value]) -> list[Vertex]:
    """Returns the region's first nodes, each after what it reads. Small constants appear inside their nodes."""
    nodes = [node for node in region.nodes if not any(map(is_constant, node.outputs))]
    vertices: list[Vertex] = []
    source: dict[ir.Value, int] = {}
    for node in nodes[:_MOST_NODES]:
        literals = {x: text for x in operands(node) if (text := _literal(x))}
        read = [value for value in dict.fromkeys(operands(node)) if value not in literals]
        for value in read:
            if value not in source:
                source[value] = len(vertices)
                data = value.const_value if is_constant(value) else inputs.get(name_of(value))
                label = f"{str(value.dtype or '').lower()}{list(getattr(data, 'shape', ()))}"
                vertices.append(Vertex("constant" if is_constant(value) else "input", name_of(value), label))
        label = " ".join([node.op_type, *literals.values()])
        vertices.append(Vertex("node", name_of(node), label, sorted({source[value] for value in read})))
        source |= dict.fromkeys(node.outputs, len(vertices) - 1)
    if nodes[_MOST_NODES:]:
        return [*vertices, Vertex("rest", "", f"{len(nodes) - _MOST_NODES:,} more", [len(vertices) - 1])]
    return vertices + [
        Vertex("output", name_of(x), "output", [source[x]]) for x in region.outputs if x in source
    ]


def _literal(value: ir.Value) -> str:
    tensor = value.const_value
    if tensor is None or not is_constant(value) or tensor.size > _MOST_ELEMENTS:
        return ""
    return "{" + ", ".join(map(str, tensor.numpy().flat)) + "}"


def error_map(right: Value, got: Value) -> ErrorMap | None:
    """Maps the errors. Returns None unless the two are tensors of one shape and several elements, and differ."""
    right, got = as_tensor(right), as_tensor(got)
    if not (isinstance(right, np.ndarray) and isinstance(got, np.ndarray)):
        return None
    if right.shape != got.shape or right.size < 2:
        return None
    errors = _errors(right, got)
    if not errors.any():
        return None
    errors /= errors.max()
    grid = errors.reshape(-1, next(size for size in reversed(errors.shape) if size > 1))
    for axis, most in enumerate((_ROWS, _COLUMNS)):
        grid = np.maximum.reduceat(grid, _starts(grid.shape[axis], most), axis)
    levels = np.ceil(9 + 3 * np.log10(np.maximum(grid, 1e-4))).clip(0, 9).astype(int)
    shares = []
    squares = np.square(errors, out=errors)
    for axis, size in enumerate(squares.shape):
        along = squares.sum(tuple(other for other in range(squares.ndim) if other != axis))
        shares.append((np.add.reduceat(along, _starts(size, _BINS)) / along.sum()).round(4).tolist())
    return ErrorMap(shape=list(right.shape), grid=["".join(map(str, row)) for row in levels], shares=shares)


def _starts(size: int, most: int) -> Array:
    return np.arange(0, size, math.ceil(size / most))


@np.errstate(all="ignore")
def _errors(right: Array, got: Array) -> Array:
    """Returns the absolute errors. Where those have no size (NaN, text, a zero's sign), 1 marks the wrong elements."""
    differs = (right != got) & ((right == right) | (got == got))
    if right.dtype.kind in "OSUTc":
        return differs.astype(np.float64)
    errors = np.subtract(got, right, dtype=np.float64, casting="unsafe")
    np.abs(errors, out=errors)
    errors[~differs] = 0
    special = ~np.isfinite(errors)
    if special.any():
        return special.astype(np.float64)
    if errors.any():
        return errors
    return (differs | ((right == 0) & (np.signbit(right) != np.signbit(got)))).astype(np.float64)
