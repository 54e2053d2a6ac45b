"""Makes a submodel's tensors small, and its names and weights neutral."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.outline import graphs_in
from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Declaration, Submodel, renamed
from onnxcheck.numerics.dtypes import Array, is_float

Axes = frozenset[tuple[str, int]]
_SMALL_ENOUGH = 64  # elements in all; a reader can take in that many
_SHAPE_LENGTH = 8  # an int64 vector this short may be a shape


def smaller_tensors(submodel: Submodel, predicate: Predicate) -> Iterator[Submodel]:
    """Yields ever smaller submodels. Axes of one size usually have to shrink together."""
    failed: set[Axes] = set()
    while True:
        arrays = _arrays(submodel)
        if sum(array.size for array in arrays.values()) <= _SMALL_ENOUGH:
            return
        for size, axes in _groups(arrays):
            if axes in failed:
                continue
            half = (size + 1) // 2
            parts = dict.fromkeys([(0, min(2, half)), (0, half), (size - half, size)])
            options = (_sliced(submodel, arrays, axes, size, slice(*part)) for part in parts)
            if smaller := next(filter(predicate.shows, options), None):
                submodel = smaller
                yield submodel
                break
            failed.add(axes)
        else:
            return


def neutral(submodel: Submodel, predicate: Predicate) -> tuple[Submodel, list[str]]:
    """Replaces names and values. Also returns the tensors that kept their values, since the fault needs them."""
    anonymous = _with_neutral_names(submodel)
    rng, arrays = np.random.default_rng(0), _arrays(anonymous)
    kept = [name for name in anonymous.needs if name not in arrays]  # sequences and maps
    for name, array in arrays.items():
        if array.dtype == np.int64 and array.size <= _SHAPE_LENGTH and name in anonymous.constants:
            continue  # shapes and axes are structure
        options = (_with_arrays(anonymous, {name: x}) for x in _stand_ins(array, rng))
        if changed := next(filter(predicate.shows, options), None):
            anonymous = changed
        else:
            kept.append(name)
    return anonymous, kept


def _arrays(submodel: Submodel) -> dict[str, Array]:
    found = {
        x: submodel.constants[x].numpy() if x in submodel.constants else submodel.feeds[x]
        for x in submodel.needs
    }
    return {name: array for name, array in found.items() if isinstance(array, np.ndarray)}


def _groups(arrays: Mapping[str, Array]) -> Iterator[tuple[int, Axes]]:
    """Yields axes to shrink together. For each size, largest first: all of them, all but one, each alone."""
    for size in sorted({size for array in arrays.values() for size in array.shape if size > 1}, reverse=True):
        axes = [(name, i) for name, array in arrays.items() for i, n in enumerate(array.shape) if n == size]
        yield size, frozenset(axes)
        if 1 < len(axes) <= 6:
            yield from ((size, frozenset(axes) - {axis}) for axis in axes)
            yield from ((size, frozenset([axis])) for axis in axes)


def _sliced(submodel: Submodel, arrays: Mapping[str, Array], axes: Axes, size: int, part: slice) -> Submodel:
    changed = {}
    for name, array in arrays.items():
        index = tuple(part if (name, axis) in axes else slice(None) for axis in range(array.ndim))
        if any(item is part for item in index):
            changed[name] = np.ascontiguousarray(array[index])
        elif array.dtype == np.int64 and array.ndim == 1 and array.size <= _SHAPE_LENGTH and size in array:
            changed[name] = np.where(array == size, part.stop - part.start, array)
    return _with_arrays(submodel, changed)


def _with_arrays(submodel: Submodel, arrays: Mapping[str, Array]) -> Submodel:
    declared = dict(submodel.declared)
    for name, array in arrays.items():
        kind, shape = declared[name]
        if shape is not None and len(shape) == array.ndim:
            dims = [
                size if isinstance(dim, int) else dim for dim, size in zip(shape, array.shape, strict=True)
            ]
            declared[name] = kind, ir.Shape(dims)
    constants = {name: ir.tensor(array) for name, array in arrays.items() if name in submodel.constants}
    feeds = {name: array for name, array in arrays.items() if name not in constants}
    return replace(
        submodel,
        constants={**submodel.constants, **constants},
        feeds={**submodel.feeds, **feeds},
        declared=declared,
    )


def _stand_ins(array: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Yields random values that share only a power of two for scale, and the sign, with the real ones."""
    if array.dtype.kind in "OSU":
        yield np.full(array.shape, "text", object)
        return
    sizes = np.abs(array.astype(np.float64))
    scale = 2.0 ** np.ceil(np.log2(sizes[np.isfinite(sizes)].max(initial=0) or 1))
    for _ in range(3):
        values = np.asarray(rng.uniform(-scale if (array < 0).any() else 0, scale, array.shape))
        yield (values if is_float(array.dtype) else np.trunc(values)).astype(array.dtype)


def _with_neutral_names(submodel: Submodel) -> Submodel:
    def numbered(prefix: str) -> Callable[[str], str]:
        seen: dict[str, str] = {"": ""}
        return lambda name: seen.setdefault(name, f"{prefix}{len(seen)}")

    tensor, dimension, node_name = numbered("t"), numbered("d"), numbered("n")
    names = {name: tensor(name) for name in [*submodel.needs, *(x for n in submodel.nodes for x in n.output)]}
    nodes = [renamed(node, names) for node in submodel.nodes]
    for node in nodes:
        node.name = node_name(node.name)
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            attribute.ClearField("doc_string")
            if attribute.HasField("t"):
                attribute.t.ClearField("name")

    def declaration(kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> Declaration:
        dims = [dim if isinstance(dim, int) else dim.value and dimension(dim.value) for dim in shape or ()]
        return kind, None if shape is None else ir.Shape(dims)

    return Submodel(
        nodes=tuple(nodes),
        outputs=tuple(names[name] for name in submodel.outputs),
        constants={
            names[x]: ir.tensor(submodel.constants[x].numpy())
            for x in submodel.needs
            if x in submodel.constants
        },
        feeds={names[name]: value for name, value in submodel.inputs.items()},
        declared={names[name]: declaration(*submodel.declared[name]) for name in names if name},
        opsets=submodel.opsets,
    )


def has_subgraphs(submodel: Submodel) -> bool:
    """Tells whether a submodel has control flow, whose bodies `neutral` does not reach."""
    return len(list(graphs_in(submodel.proto().graph))) > 1
