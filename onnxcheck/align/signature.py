"""Which of the converted model's inputs and outputs stand for which of the original's."""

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
    """`inputs` and `outputs` map the original's names to the converted model's values."""

    def __init__(self, original: ir.Graph, converted: ir.Graph, names: Mapping[str, str]) -> None:
        """Matches by `names`, then by equal names, then by type and shape in the order listed."""
        self._original, self._converted = original, converted
        sides = [(original.inputs, converted.inputs), (original.outputs, converted.outputs)]
        for ours, theirs in names.items():
            if not any(ours in map(name_of, one) and theirs in map(name_of, other) for one, other in sides):
                raise self.refusal(f"--map {ours}={theirs}: there is no such pair of inputs or outputs")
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
        return InputError(
            f"{cause}. The original is {_listing(self._original)}, and the converted model is "
            f"{_listing(self._converted)}. --map ORIGINAL=CONVERTED pairs two names"
        )

    def views(self, feeds: Mapping[str, Value], label: str) -> dict[str, View]:
        """How the converted model takes each of these inputs of the original."""
        return {
            name: _view(feeds[name], value, label) for name, value in self.inputs.items() if name in feeds
        }

    def fixed_shapes(self) -> dict[str, list[int]]:
        """Converters fix sizes that the original leaves open, and generated inputs must suit both."""
        shapes = {}
        for value in self._original.inputs:
            other = self.inputs.get(name_of(value))
            if other and other.shape and other.shape.is_static() and not value.is_initializer():
                shape = list(other.shape.numpy())
                if min(shape) > 0 and fits(value, np.broadcast_to(0, shape)):
                    shapes[name_of(value)] = shape
        return shapes

    def fixed_dims(self) -> dict[str, int]:
        return {
            str(ours.value): theirs
            for value in self._original.inputs
            if (other := self.inputs.get(name_of(value))) and value.shape and other.shape
            if _can_equal(list(value.shape), list(other.shape))
            for ours, theirs in zip(value.shape, other.shape, strict=True)
            if not isinstance(ours, int) and str(ours.value).isidentifier() and ours.value
            if isinstance(theirs, int) and theirs > 0
        }


def _matched(
    ours: Sequence[ir.Value], theirs: Sequence[ir.Value], names: Mapping[str, str], guessed: list[str]
) -> dict[str, ir.Value]:
    free, matched = {name_of(value): value for value in theirs}, {}
    for name in sorted(map(name_of, ours), key=lambda name: name not in names):
        if names.get(name, name) in free:
            matched[name] = free.pop(names.get(name, name))
    rest = [value for value in ours if value.name not in matched and not value.is_initializer()]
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


def _is_alike(ours: ir.Value, theirs: ir.Value) -> bool:
    if not (isinstance(ours.type, ir.TensorType) and isinstance(theirs.type, ir.TensorType)):
        return ours.type is None or theirs.type is None or ours.type == theirs.type
    if not can_hold(theirs.type.dtype.numpy(), ours.type.dtype.numpy()):
        return False
    if ours.shape is None or theirs.shape is None:
        return True
    return any(_can_equal(order, list(theirs.shape)) for order in _orders(list(ours.shape)))


def _orders(dims: list[object]) -> list[list[object]]:
    """As they are, with the channels moved last, and with them moved first."""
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
