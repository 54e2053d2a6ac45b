"""The type of an ONNX map, for which onnx-ir has no class."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir


@dataclass(unsafe_hash=True)
class MapType:
    """A map from integers or strings to values of one type. It is no tensor, and so has no `dtype`."""

    key_type: ir.DataType
    elem_type: Any  # an onnx-ir type
    shape: ir.Shape | None = field(default=None, compare=False)  # of each value, as the model declares it
    denotation: str | None = field(default=None, compare=False)
    dtype: None = None

    def __repr__(self) -> str:
        return f"Map({self.key_type}, {self.elem_type})"
