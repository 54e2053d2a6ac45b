"""Finds a module's weights among the constants of its export."""

import numpy as np
import onnx_ir as ir

from onnxcheck.graph.region import Region
from onnxcheck.graph.traced import owner_of, traced_call
from onnxcheck.numerics.differences import sample_of
from onnxcheck.numerics.distance import same_bytes
from onnxcheck.numerics.dtypes import Array, is_float


def weights_of(original: Region) -> dict[ir.Value, Array]:
    """Returns the parameters and buffers of floats that traced nodes read."""
    owned = {
        x: x.const_value.numpy() for x in original.constants if x.const_value and owner_of(x) is not None
    }
    return {value: data for value, data in owned.items() if is_float(data.dtype) and data.size}


def has_other_weights(original: Region, converted: Region) -> bool:
    """Tells whether a site is one op, so that nothing was folded, and has a weight that the file holds otherwise."""
    if sum(not traced_call(node).moves for node in original.nodes) != 1:
        return False
    stored = [value.const_value for value in converted.constants if value.const_value is not None]
    for weight in weights_of(original).values():
        alike = [x.numpy() for x in stored if x.size == weight.size and x.dtype.numpy() == weight.dtype]
        if alike and not any(_is_copy(weight, held) for held in alike):
            return True
    return False


def _is_copy(weight: Array, held: Array) -> bool:
    """Of a transposed matrix a sample is enough, since every element has a part in a product."""
    if held.shape == weight.shape[::-1] and np.array_equal(sample_of(weight), sample_of(held.T)):
        return True
    return same_bytes(weight, held)
