"""Gets the tensors inside a region as cheaply as it can, for the estimates of `allowance`."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region, name_of, operands
from onnxcheck.numerics.dtypes import Array
from onnxcheck.oracle.evaluate import NoOracle, Value, right_values

PRODUCTS = ("MatMul", "Gemm", "Conv")
DEFAULT_EPSILON = 1e-5  # of ONNX's normalisations
# On floats of one type these are NumPy's own, without the oracle's detour through float64.
_PLAIN: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "MatMul": np.matmul,
}


class RegionTensors:
    """The tensors that lead to one output of a region. `expected` is the reference's result for that."""

    def __init__(
        self, region: Region, inputs: Mapping[str, Value], output: ir.Value, expected: Array
    ) -> None:
        self.output, self.expected = output, expected
        self._opsets = region.opsets
        self._order = {node: position for position, node in enumerate(region.nodes)}
        self._values: dict[ir.Value, Value] = {output: expected}
        # A slice of a constant may stand in for it.
        self._values |= {
            x: inputs[name_of(x)] for x in (*region.inputs, *region.constants) if x.name in inputs
        }

    def maker_of(self, value: ir.Value | None) -> ir.Node | None:
        """Returns the standard op in the region whose only result this is, if there is one."""
        node = value.producer() if value else None
        return node if node and node in self._order and not node.domain and len(node.outputs) == 1 else None

    def value(self, value: ir.Value | None) -> Array:
        """Returns a tensor, which the oracle computes on first need. Raises `NoOracle` or `InvalidInputs`."""
        assert value is not None
        if value not in self._values and value.const_value is not None:
            self._values[value] = value.const_value.numpy()
        elif value not in self._values:
            node = value.producer()
            assert node is not None
            self._values[value] = self.applied(node, {}, value)
        return self._values[value]  # type: ignore[return-value]

    def applied(
        self, node: ir.Node, replaced: Mapping[ir.Value | None, Array], output: ir.Value | None = None
    ) -> Array:
        """Returns a node's result when some of its operands are replaced."""
        given = {name_of(x): replaced[x] if x in replaced else self.value(x) for x in operands(node)}
        is_plain = node.op_type in _PLAIN and not (node.domain or node.attributes)
        if is_plain and all(getattr(x, "dtype", None) == self.expected.dtype for x in given.values()):
            return np.asarray(_PLAIN[node.op_type](*(given[name_of(x)] for x in node.inputs if x)))
        [result] = right_values(
            Region.carve([node], [output or node.outputs[0]], self._opsets), given, rough=True
        )
        return result  # type: ignore[return-value]

    def size(self, node: ir.Node) -> Array | None:
        """Returns the magnitude of a node's result, or None if that is not to be had without computing it."""
        known = self.known(node)
        return None if known is None else np.abs(known)

    def known(self, node: ir.Node) -> Array | None:
        """Returns a node's result, or None if that is not to be had without computing it."""
        [result] = node.outputs
        known = self._values[result] if result in self._values else self._undone.get(result)
        return known if isinstance(known, np.ndarray) else None

    def channel_terms(self, node: ir.Node) -> tuple[Array, Array, Array]:
        """Returns the gain, the mean and the bias of a BatchNormalization, shaped to broadcast."""
        data = node.inputs[0]
        if data is None or data.shape is None or node.attributes.get_int("training_mode"):
            raise NoOracle("its statistics or its rank are not known")
        by_channel = (-1, *[1] * (len(data.shape) - 2))
        scale, bias, mean, variance = (self.value(value).reshape(by_channel) for value in node.inputs[1:])
        return scale / np.sqrt(variance + node.attributes.get_float("epsilon", DEFAULT_EPSILON)), mean, bias

    @cached_property
    def _undone(self) -> dict[ir.Value, Array]:
        """The tensors before the output, by undoing its last ops. That spares the dot product before them.

        Where a Relu or a Clip has cut an element off, these are wrong, but such an element has no allowance.
        """
        value, data = self.output, self.expected
        found = {value: data}
        while node := self.maker_of(value):
            inside = [(self._order[maker], x) for x in node.inputs if x and (maker := self.maker_of(x))]
            if not inside:
                break
            _, value = max(inside, key=lambda each: each[0])
            before = self._before(node, value, data)
            if before is None:
                break
            found[value] = data = before
        return found

    def _before(self, node: ir.Node, operand: ir.Value, result: Array) -> Array | None:
        """Returns one operand of a node from its result, or None if the op cannot be undone."""
        is_first = operand is node.inputs[0]
        if node.op_type in ("Relu", "Clip") and is_first:
            return result
        if node.op_type == "BatchNormalization" and is_first:
            gain, mean, bias = self.channel_terms(node)
            before = result / gain
            before += mean - bias / gain
            return before
        if node.op_type not in ("Add", "Mul", "Div") or node.inputs[0] is node.inputs[1]:
            return None
        other = self.value(node.inputs[1 if is_first else 0])
        if node.op_type == "Div":
            return result * other if is_first else None
        return result - other if node.op_type == "Add" else result / other
