"""Pairs the inputs and outputs of the converted model with those of the original."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnxcheck.align.views import View, can_hold, layouts
from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError
from onnxcheck.findings import Kind
from onnxcheck.graph.declarations import declaration_of
from onnxcheck.graph.region import name_of
from onnxcheck.graph.save import fits
from onnxcheck.inputs.signature import show
from onnxcheck.numerics.dtypes import is_integer

Dims = list[int | ir.SymbolicDim]
_Dim = TypeVar("_Dim")


class Rejected(Exception):
    """The converted model does not take a sample. `original` is None if it wants an input that is new."""

    def __init__(self, kind: Kind, message: str, original: ir.Value | None, converted: ir.Value) -> None:
        super().__init__(message)
        self.kind, self.original, self.converted = kind, original, converted


class Signature:
    """The paired inputs and outputs. `inputs` and `outputs` map the original's names to converted values."""

    def __init__(self, original: ir.Graph, converted: ir.Graph, names: Mapping[str, str]) -> None:
        """Matches by `names`, then by equal names, then by type and shape in the order listed."""
        self.original, self.converted = original, converted
        sides = [(original.inputs, converted.inputs), (original.outputs, converted.outputs)]
        for was, now in names.items():
            if not any(was in map(name_of, one) and now in map(name_of, other) for one, other in sides):
                raise self.refusal(f"--map {was}={now}: there is no such pair of inputs or outputs")
        if len(set(names.values())) < len(names):
            raise self.refusal("--map gives one name to two tensors")
        self.guessed: list[str] = []  # matched by their order alone
        self.inputs, self.outputs = (_matched(one, other, names, self.guessed) for one, other in sides)
        for value in original.inputs:
            if names.get(name_of(value), value.name) != value.name and not _is_alike(
                value, self.inputs[name_of(value)]
            ):
                raise self.refusal(f"the input {value.name!r} has another type or shape")
        if not self.outputs and len(original.outputs) == len(converted.outputs) == 1:
            self.outputs = {name_of(original.outputs[0]): converted.outputs[0]}

    def refusal(self, cause: str) -> InputError:
        """Returns an error that shows both signatures."""
        return InputError(
            f"{cause}. The original is {_listing(self.original)}, and the converted model is "
            f"{_listing(self.converted)}. --map ORIGINAL=CONVERTED pairs two names"
        )

    def views(self, feeds: Mapping[str, Value]) -> dict[str, View]:
        """Returns the form in which the converted model takes each of these inputs. Raises `Rejected`."""
        originals = {name_of(value): value for value in self.original.inputs}
        given = {name: value for name, value in self.inputs.items() if name in feeds}
        for value in self.converted.inputs:
            if value not in given.values() and not value.is_initializer():
                raise self._lacking(value, originals)
        return {name: _view(feeds[name], originals[name], value) for name, value in given.items()}

    def encoded(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """Returns the original's inputs as the converted model takes them. Raises `Rejected`."""
        views = self.views(feeds)
        return {name_of(self.inputs[name]): view.encode(feeds[name]) for name, view in views.items()}

    def _lacking(self, value: ir.Value, originals: Mapping[str, ir.Value]) -> Rejected:
        """Returns the rejection for an input that gets no value. It may be one that was renamed and changed."""
        left = [x for name, x in originals.items() if name not in self.inputs and not x.is_initializer()]
        message = f"the converted model needs an input {value.name!r}, {declaration_of(value)}, and gets none"
        return Rejected("error", message, left[0] if len(left) == 1 else None, value)

    def fixed_shapes(self) -> dict[str, list[int]]:
        """Returns the input shapes that the converter fixed, since generated inputs must suit both models."""
        shapes = {}
        for value in self.original.inputs:
            other = self.inputs.get(name_of(value))
            if other and other.shape and other.shape.is_static() and not value.is_initializer():
                shape = list(other.shape.numpy())
                if min(shape) > 0 and fits(value, np.broadcast_to(0, shape)):
                    shapes[name_of(value)] = shape
        return shapes

    def fixed_dims(self) -> dict[str, int]:
        """Returns the sizes that the converter gave to the original's named axes."""
        named = ((axis_name(axis), size) for _, _, axis, size in self._frozen())
        return {name: size for name, size in named if name.isidentifier()}

    def fixed_slots(self) -> dict[tuple[str, int], int]:
        """Returns the sizes that it gave to the other free axes, by their inputs' names and their positions."""
        frozen = self._frozen()
        return {(name, at): size for name, at, axis, size in frozen if not axis_name(axis).isidentifier()}

    def _frozen(self) -> Iterator[tuple[str, int, int | ir.SymbolicDim, int]]:
        """Yields each free axis of an input that now has a size: the input, the position, the axis and the size."""
        for value in self.original.inputs:
            other = self.inputs.get(name_of(value))
            dims = axes_in_order_of(value, other) if other else None
            if not (other and other.shape and value.shape and dims):
                continue
            own = list(value.shape)
            positions = _orders(list(range(len(own))))[_orders(own).index(dims)]
            for at, size in zip(positions, other.shape, strict=True):
                if isinstance(at, int) and not is_fixed(own[at]) and isinstance(size, int) and size > 0:
                    yield name_of(value), at, own[at], size


def axes_in_order_of(original: ir.Value, converted: ir.Value) -> Dims | None:
    """Returns the original's axes in the converted tensor's order, or None if the shapes are unknown or clash."""
    if original.shape is None or converted.shape is None:
        return None
    return next((x for x in _orders(list(original.shape)) if _can_equal(x, list(converted.shape))), None)


def axis_name(dim: int | ir.SymbolicDim) -> str:
    """Returns the name of a free axis, and "" for any other."""
    return "" if isinstance(dim, int) else dim.value or ""


def is_fixed(dim: int | ir.SymbolicDim) -> bool:
    """Tells whether an axis has one size. Some exporters write -1 for a free one."""
    return isinstance(dim, int) and dim >= 0


def _matched(
    original: Sequence[ir.Value], converted: Sequence[ir.Value], names: Mapping[str, str], guessed: list[str]
) -> dict[str, ir.Value]:
    free, matched = {name_of(value): value for value in converted}, {}
    for name in sorted(map(name_of, original), key=lambda name: name not in names):
        if names.get(name, name) in free:
            matched[name] = free.pop(names.get(name, name))
    rest = [value for value in original if value.name not in matched and not value.is_initializer()]
    others = [value for value in free.values() if not value.is_initializer()]
    alike = {value: [other for other in others if _is_alike(value, other)] for value in rest}
    for value, options in alike.items():
        if left := [other for other in options if other not in matched.values()]:
            matched[name_of(value)] = max(
                left, key=lambda other: (other.type == value.type, other.shape == value.shape)
            )
            if len(options) > 1 or sum(options[0] in each for each in alike.values()) > 1:
                guessed.append(name_of(value))
    return matched


def _is_alike(original: ir.Value, converted: ir.Value) -> bool:
    are_tensors = isinstance(original.type, ir.TensorType) and isinstance(converted.type, ir.TensorType)
    are_shaped = are_tensors and original.shape is not None and converted.shape is not None
    return _types_agree(original, converted) and (
        not are_shaped or axes_in_order_of(original, converted) is not None
    )


def _types_agree(original: ir.Value, converted: ir.Value) -> bool:
    was, now = original.type, converted.type
    if not (isinstance(was, ir.TensorType) and isinstance(now, ir.TensorType)):
        return was is None or now is None or was == now
    return ir.DataType.UNDEFINED not in (was.dtype, now.dtype) and can_hold(
        now.dtype.numpy(), was.dtype.numpy()
    )


def _orders(dims: list[_Dim]) -> list[list[_Dim]]:
    """Returns the axes as they are, with the channels moved last, and with them moved first."""
    if len(dims) < 3:
        return [dims]
    return [dims, [dims[0], *dims[2:], dims[1]], [dims[0], dims[-1], *dims[1:-1]]]


def _can_equal(one: Sequence[object], other: Sequence[object]) -> bool:
    return len(one) == len(other) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int) and min(a, b) >= 0)
        for a, b in zip(one, other, strict=True)
    )


def _view(data: Value, original: ir.Value, value: ir.Value) -> View:
    subject = f"the converted model's input {value.name!r} is {declaration_of(value)}, and cannot take"
    if not _types_agree(original, value):
        raise Rejected("dtype", f"{subject} {str(original.type).lower()}", original, value)
    if not isinstance(data, np.ndarray) or value.dtype is None:
        return View()
    orders = [data.shape] if data.dtype.hasobject else map(tuple, _orders(list(data.shape)))
    shape = next((x for x in orders if value.shape is None or _can_equal(x, list(value.shape))), None)
    if shape is None:
        raise Rejected("shape", f"{subject} the shape {show(data.shape)}", original, value)
    if data.dtype.hasobject:
        return View()
    view = View(data.dtype, value.dtype.numpy(), layout=next(layouts(data.shape, shape)))
    if is_integer(data.dtype) and not np.array_equal(view.decode(view.encode(data)), data):
        raise Rejected("dtype", f"{subject} values from {data.min()} to {data.max()}", original, value)
    return view


def _listing(graph: ir.Graph) -> str:
    sides = [value for value in graph.inputs if not value.is_initializer()], graph.outputs
    return " -> ".join(f"({', '.join(f'{x.name}: {declaration_of(x)}' for x in side)})" for side in sides)
