"""Finds the narrower type in which a part of the converted model holds the original's numbers."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region, subgraphs
from onnxcheck.numerics.distance import identical
from onnxcheck.numerics.precision import unit_roundoff

CONVERTERS = ("Cast", "QuantizeLinear", "DequantizeLinear")
#: The unit of 8-bit codes and of bfloat16. Any coarser type needs a scale, as codes do.
EIGHT_BIT_UNIT = 2.0**-8


class NarrowType(NamedTuple):
    """A number type, ordered by its unit of rounding. The default is false, and means that nothing was lost."""

    unit: float = 0.0
    name: str = ""
    is_integer: bool = False

    def __bool__(self) -> bool:
        return self.unit > 0

    @property
    def is_quantized(self) -> bool:
        """Whether its numbers are codes that go with a scale."""
        return self.is_integer or self.unit > EIGHT_BIT_UNIT


def types_in(nodes: Iterable[ir.Node]) -> set[NarrowType]:
    """Returns the floats and narrow integers that the nodes read or make."""
    found = set()
    for node in nodes:
        found |= {_of_type(value.dtype) for value in (*node.inputs, *node.outputs) if value and value.dtype}
        found |= types_in(inner for graph in subgraphs(node) for inner in graph)
        if node.domain == "com.microsoft" and node.op_type.endswith(("NBits", "Bnb4", "BlockQuantized")):
            bits = node.attributes.get_int("bits", 4)  # packed into bytes
            found.add(NarrowType(2.0**-bits, f"int{bits}", is_integer=True))
        elif node.op_type == "QMoE":
            bits = node.attributes.get_int("expert_weight_bits", 4)
            found.add(NarrowType(2.0**-bits, f"int{bits}", is_integer=True))
    return found - {NarrowType()}


def narrow_float(types: Iterable[NarrowType]) -> NarrowType:
    """Returns the coarsest of these types that is a float of 16 bits or fewer."""
    floats = (each for each in types if each.unit > unit_roundoff(np.float32) and not each.is_integer)
    return max(floats, default=NarrowType())


def is_quantizing(node: ir.Node) -> bool:
    """Tells whether a node makes or reads codes. Integers with no scale are none."""
    op_type = node.op_type
    return (
        "uantize" in op_type
        or op_type.startswith(("QLinear", "QGemm"))
        or op_type.endswith(("Integer", "NBits"))
    )


def requantized(original: Region, converted: Region) -> NarrowType:
    """Returns the type of an original's codes, if the converted nodes have other scales or codes, or none."""
    if not any(map(is_quantizing, original.nodes)):
        return NarrowType()
    before, after = (
        [x.const_value.numpy() for x in each.constants if x.const_value] for each in (original, converted)
    )
    pairs = ((before, after), (after, before))
    if all(any(identical(x, y) for y in others) for some, others in pairs for x in some):
        return NarrowType()
    return max(types_in([*original.nodes, *converted.nodes]), default=NarrowType())


def lost(original: set[NarrowType], converted: set[NarrowType]) -> NarrowType:
    """Returns the coarsest type that is new, and coarser than the original's finest float."""
    known = {each.name.removeprefix("u") for each in original}
    finest = min((each.unit for each in original if not each.is_quantized), default=1.0)
    new = (each for each in converted if each.name.removeprefix("u") not in known and each.unit > finest)
    return max(new, default=NarrowType())


def _of_type(dtype: ir.DataType) -> NarrowType:
    if dtype.is_floating_point():
        return NarrowType(unit_roundoff(dtype.numpy()), dtype.numpy().name)
    if dtype.is_integer() and dtype.bitwidth <= 16:
        return NarrowType(2.0**-dtype.bitwidth, dtype.numpy().name, is_integer=True)
    return NarrowType()
