"""Locates the first NaN and the first infinity, even where both sides agree on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair, run_region
from onnxcheck.backends.worker import Outputs
from onnxcheck.findings import Note
from onnxcheck.graph.plan import Step
from onnxcheck.graph.region import name_of
from onnxcheck.numerics.dtypes import Array, is_float

Test = Callable[[Array], Array]


class NonFiniteWatch:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._unseen: dict[str, Test] = {"infinity": np.isinf, "NaN": np.isnan}

    def look(self, step: Step, inputs: Mapping[str, Value], outputs: Sequence[Value]) -> Iterator[Note]:
        if not self._unseen or all(np.isfinite(x).all() for x in outputs if _is_float(x)):
            return
        for what, test in list(self._unseen.items()):
            if not any(test(x).any() for x in outputs if _is_float(x)):
                continue
            del self._unseen[what]
            tensors = self._every_tensor(step, inputs, outputs)
            value, data = next((value, x) for value, x in tensors.items() if _is_float(x) and test(x).any())
            node, hits = value.producer(), test(data)
            given = [name for name, x in inputs.items() if _is_float(x) and test(x).any()]
            origin = f"comes from the input {given[0]!r} and reaches" if given else "appears in"
            index = [int(i) for i in np.unravel_index(hits.argmax(), hits.shape)]
            extent = f"{hits.sum():,} of {hits.size:,} elements, from {index}"
            message = f"the first {what} {origin} {value.name!r}: {extent}"
            yield Note(kind="non-finite", message=message, nodes=[name_of(node)] if node else [])

    def _every_tensor(
        self, step: Step, inputs: Mapping[str, Value], outputs: Sequence[Value]
    ) -> dict[ir.Value, Value]:
        """In the order computed. Those inside a region take one more run."""
        region, inner = step.region, {}
        if len(region.nodes) > 1:
            values = tuple(value for node in region.nodes for value in node.outputs if value.name)
            [outcome] = run_region([self._pair.reference], replace(region, outputs=values), inputs)
            inner = dict(zip(values, outcome.values, strict=True)) if isinstance(outcome, Outputs) else {}
        return inner | dict(zip(region.outputs, outputs, strict=True))


def _is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)
