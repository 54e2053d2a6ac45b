"""Pairs the inputs and outputs of the converted model with those of the original."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxcheck.align.views import View, can_hold, layouts
from onnxcheck.backends.base import Value
from onnxcheck.errors import InputError
from onnxcheck.graph.region import name_of
from onnxcheck.graph.save import fits
from onnxcheck.inputs.signature import show
from onnxcheck.numerics.dtypes import is_integer


class Signature:
    """The paired inputs and outputs. `inputs` and `outputs` map the original's names to converted values."""

    def __init__(self, original: ir.Graph, converted: ir.Graph, names: Mapping[str, str]) -> None:
        """Matches by `names`, then by equal names, then by type and shape in the order listed."""
        self._original, self._converted = original, converted
        sides = [(original.inputs, converted.inputs), (original.outputs, converted.outputs)]
        for was, now in names.items():
            if not any(was in map(name_of, one) and now in map(name_of, other) for one, other in sides):
                raise self.refusal(f"--map {was}={now}: there is no such pair of inputs or outputs")
        if len(set(names.values())) < len(names):
            raise self.refusal("--map gives one name to two tensors")
        self.guessed: list[str] = []  # matched by their order alone
        self.inputs, self.outputs = (_matched(one, other, names, self.guessed) for one, other in sides)
        for value in converted.inputs:
            if value not in self.inputs.values() and not value.is_initializer():
                raise self.refusal(f"nothing matches the converted model's input {value.name!r}")
        for value in original.inputs:
            if (match := self.inputs.get(name_of(value))) and not _is_alike(value, match):
                raise self.refusal(f"the input {value.name!r} has another type or shape")
        if not self.outputs:
            raise self.refusal("no output matches")

    def refusal(self, cause: str) -> InputError:
        """Returns an error that shows both signatures."""
        return InputError(
            f"{cause}. The original is {_listing(self._original)}, and the converted model is "
            f"{_listing(self._converted)}. --map ORIGINAL=CONVERTED pairs two names"
        )

    def views(self, feeds: Mapping[str, Value], label: str) -> dict[str, View]:
        """Returns the form in which the converted model takes each of these inputs of the original."""
        return {
            name: _view(feeds[name], value, label) for name, value in self.inputs.items() if name in feeds
        }

    def fixed_shapes(self) -> dict[str, list[int]]:
        """Returns the input shapes that the converter fixed, since generated inputs must suit both models."""
        shapes = {}
        for value in self._original.inputs:
            other = self.inputs.get(name_of(value))
            if other and other.shape and other.shape.is_static() and not value.is_initializer():
                shape = list(other.shape.numpy())
                if min(shape) > 0 and fits(value, np.broadcast_to(0, shape)):
                    shapes[name_of(value)] = shape
        return shapes

    def fixed_dims(self) -> dict[str, int]:
        """Returns the sizes that the converter gave to the original's named axes."""
        sizes = {}
        for value in self._original.inputs:
            other = self.inputs.get(name_of(value))
            if not (
                other and value.shape and other.shape and _can_equal(list(value.shape), list(other.shape))
            ):
                continue
            for axis, size in zip(value.shape, other.shape, strict=True):
                name = "" if isinstance(axis, int) else axis.value or ""
                if name.isidentifier() and isinstance(size, int) and size > 0:
                    sizes[name] = size
        return sizes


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
    if not (isinstance(original.type, ir.TensorType) and isinstance(converted.type, ir.TensorType)):
        return original.type is None or converted.type is None or original.type == converted.type
    if not can_hold(converted.type.dtype.numpy(), original.type.dtype.numpy()):
        return False
    if original.shape is None or converted.shape is None:
        return True
    return any(_can_equal(order, list(converted.shape)) for order in _orders(list(original.shape)))


def _orders(dims: list[object]) -> list[list[object]]:
    """Returns the axes as they are, with the channels moved last, and with them moved first."""
    if len(dims) < 3:
        return [dims]
    return [dims, [dims[0], *dims[2:], dims[1]], [dims[0], dims[-1], *dims[1:-1]]]


def _can_equal(one: Sequence[object], other: Sequence[object]) -> bool:
    return len(one) == len(other) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int) and min(a, b) >= 0)
        for a, b in zip(one, other, strict=True)
    )


def _view(data: Value, value: ir.Value, label: str) -> View:
    if not isinstance(data, np.ndarray) or value.dtype is None or data.dtype.hasobject:
        return View()
    subject = f"{label}: the converted model's input {value.name!r} is {_declared(value)}, and cannot take"
    orders: list[object] = [tuple(order) for order in _orders(list(data.shape))]
    shape = next((x for x in orders if value.shape is None or _can_equal(x, list(value.shape))), None)  # type: ignore[arg-type]
    if not isinstance(shape, tuple):
        raise InputError(f"{subject} the shape {show(data.shape)}")
    view = View(data.dtype, value.dtype.numpy(), layout=next(layouts(data.shape, shape)))
    if is_integer(data.dtype) and not np.array_equal(view.decode(view.encode(data)), data):
        raise InputError(f"{subject} values from {data.min()} to {data.max()}")
    return view


def _declared(value: ir.Value) -> str:
    dims = None if value.shape is None else [x if isinstance(x, int) else x.value for x in value.shape]
    return f"{str(value.type).lower()}{'' if dims is None else show(dims)}"


def _listing(graph: ir.Graph) -> str:
    sides = [value for value in graph.inputs if not value.is_initializer()], graph.outputs
    return " -> ".join(f"({', '.join(f'{x.name}: {_declared(x)}' for x in side)})" for side in sides)
