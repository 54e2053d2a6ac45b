"""Locates the first NaN and the first infinity that arithmetic makes, even where both sides agree on them.

Masks are made of infinities on purpose, and a Softmax or a maximum removes them again. So a negative infinity
gets a note only if arithmetic or an input brings it and an output is not finite, and a positive one that comes
from a constant only if an output has it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import run_region
from onnxcheck.backends.worker import Worker
from onnxcheck.findings import Note
from onnxcheck.graph.region import Region, name_of, operands
from onnxcheck.numerics.dtypes import Array, is_float_tensor

Test = Callable[[Array], Array]
_TESTS: dict[str, Test] = {"NaN": np.isnan, "+inf": lambda x: x == np.inf, "-inf": lambda x: x == -np.inf}


class NonFiniteWatch:
    """Looks at the results of each region in turn, and remembers where non-finite values began."""

    def __init__(self, reference: Worker) -> None:
        self._reference = reference
        self._origins: dict[str, Note] = {}  # by the keys of `_TESTS`
        self._from_inputs: dict[str, Note] = {}
        self._from_constant: Note | None = None  # of +inf
        self._in_outputs: set[str] = set()

    def look_at_region(self, region: Region, inputs: Mapping[str, Value], outputs: Sequence[Value]) -> None:
        """Finds the node that made a non-finite value, if this region's results are the first to have one."""
        if all(np.count_nonzero(np.isfinite(x)) == x.size for x in outputs if is_float_tensor(x)):
            return
        tensors = None
        for kind, test in _TESTS.items():
            if kind in self._origins or not _any_has(outputs, test) or _any_has(inputs.values(), test):
                continue
            tensors = tensors or self._every_tensor(region, inputs, outputs)
            value = next(x for x in tensors if _any_has([tensors[x]], test) and x.producer() in region.nodes)
            if kind == "NaN" or not _is_handed_an_infinity(value, tensors):
                self._origins[kind] = _note(kind, "appears in", value, tensors[value])
            elif kind == "+inf" and not self._from_constant:
                self._from_constant = _note(kind, "comes from a constant, and reaches", value, tensors[value])

    def look_at_model(self, inputs: Mapping[str, Value], outputs: Sequence[Value]) -> None:
        """Takes the inputs and outputs of a sample that has run."""
        for kind, test in _TESTS.items():
            if _any_has(outputs, test):
                self._in_outputs.add(kind)
            for name, data in inputs.items():
                if kind not in self._from_inputs and _any_has([data], test):
                    self._from_inputs[kind] = _note(kind, "comes from the input", ir.Value(name=name), data)

    def notes(self) -> list[Note]:
        """Returns a note for the first infinity and for the first NaN, if a reader should look into them."""
        shows_in_outputs = bool(self._in_outputs)
        made = {kind: x for kind, x in self._origins.items() if kind != "-inf" or shows_in_outputs}
        given = {kind: x for kind, x in self._from_inputs.items() if kind == "NaN" or shows_in_outputs}
        found = given | made
        if self._from_constant and "+inf" in self._in_outputs:
            found.setdefault("+inf", self._from_constant)
        return list(filter(None, [found.get("+inf") or found.get("-inf"), found.get("NaN")]))

    def _every_tensor(
        self, region: Region, inputs: Mapping[str, Value], outputs: Sequence[Value]
    ) -> dict[ir.Value, Value]:
        """Returns the region's tensors in the order computed. Those inside it take one more run."""
        tensors = {value: inputs[name_of(value)] for value in region.inputs}
        if len(region.nodes) > 1:
            made = tuple(value for node in region.nodes for value in node.outputs if value.name)
            [outcome] = run_region([self._reference], replace(region, outputs=made), inputs)
            if isinstance(outcome, Outputs):
                tensors.update(zip(made, outcome.values, strict=True))
        return tensors | dict(zip(region.outputs, outputs, strict=True))


def _is_handed_an_infinity(value: ir.Value, tensors: Mapping[ir.Value, Value]) -> bool:
    """Tells whether the node that makes a tensor has an infinity in an operand or an attribute."""
    node = value.producer()
    assert node is not None
    given = [tensors.get(x) if x.const_value is None else x.const_value.numpy() for x in operands(node)]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.TENSOR:
            given.append(attribute.as_tensor().numpy())
        elif attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            given.append(np.array(attribute.value))
    return _any_has(given, np.isinf)


def _note(kind: str, origin: str, value: ir.Value, data: Array) -> Note:
    hits, node = _TESTS[kind](data), value.producer()
    index = [int(i) for i in np.unravel_index(hits.argmax(), hits.shape)]
    extent = f"{hits.sum():,} of {hits.size:,} elements, from {index}"
    message = f"the first {'NaN' if kind == 'NaN' else 'infinity'} {origin} {value.name!r}: {extent}"
    return Note(kind="non-finite", message=message, nodes=[name_of(node)] if node else [])


def _any_has(values: Iterable[Value], test: Test) -> bool:
    return any(test(x).any() for x in values if is_float_tensor(x))
