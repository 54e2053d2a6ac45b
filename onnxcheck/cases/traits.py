"""What can be said of one node and its operands. Failures are grouped by the traits that they share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxcheck.cases.sketch import type_name
from onnxcheck.graph.region import name_of
from onnxcheck.numerics.dtypes import Array, from_onnx, is_float, is_integer

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_STEPS = ("strides", "dilations", "kernel_shape", "group")  # 1 is their neutral value, and 0 that of the rest
_INTEGER_BITS = (24, 31, 53)  # that float32, int32 and float64 hold


def traits_of(node: ir.Node, feeds: Mapping[str, Any], opset: int) -> list[str]:
    """An operand that another node makes has only its type and its presence for traits."""
    known = onnx.defs.has(node.op_type, opset, node.domain)
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain) if known else None
    formals = [formal.name for formal in schema.inputs] if schema else []
    found = [f"version {schema.since_version}"] if schema else []
    found += [f"{len(node.outputs)} outputs"] * (len(node.outputs) > 1)
    for name, attribute in node.attributes.items():
        found += _attribute(name, attribute.value)
    shapes = []
    for position, value in enumerate(node.inputs):
        if value is None:
            continue
        name = formals[min(position, len(formals) - 1)] if formals else f"input {position}"
        found += [f"{name} given", f"{'constant' if value.const_value is not None else 'run-time'} {name}"]
        if value.dtype:
            dtype = from_onnx(value.dtype)
            found += [f"{name} in {type_name(dtype)}", *[f"integer {name}"] * is_integer(dtype)]
        if value.shape is not None and not value.shape.is_static():
            found.append("symbolic sizes")
        data = feeds.get(name_of(value)) if value.const_value is None else value.const_value.numpy()
        if isinstance(data, np.ndarray):
            shapes.append(data.shape)
            found += [f"{name} of rank {data.ndim}", *_values(name, data)]
    found += ["operands of unlike shapes"] * (len(set(shapes)) > 1)
    found += ["an empty operand"] * any(0 in shape for shape in shapes)
    return list(dict.fromkeys(found))


def large_integers(bits: int) -> str:
    """Returns the trait of an operand whose integers need more than this many bits."""
    return f"integers beyond 2^{bits}"


def mentions_type(traits: Iterable[str], name: str) -> bool:
    """Tells whether an operand has this type, or an attribute asks for it."""
    return any(trait.endswith((f" in {name}", f"={name}")) for trait in traits)


def _attribute(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from [f"{name}=SAME_*"] * value.startswith("SAME_")
        yield f"{name}={value}"
    elif name in _TYPE_ATTRIBUTES:
        yield from [f"integer {name}"] * is_integer(from_onnx(value))
        yield f"{name}={type_name(from_onnx(value))}"
    elif isinstance(value, int):
        yield f"{name}={value}"
    yield f"{name} given"
    numbers = value if isinstance(value, list | tuple) else [value]
    if numbers and isinstance(numbers[0], int | float):
        neutral = int(name in _STEPS)
        yield from [f"{name} above {neutral}"] * (max(numbers) > neutral)
        yield from [f"negative {name}"] * (min(numbers) < 0)


def _values(name: str, data: Array) -> Iterator[str]:
    if not data.size:
        yield f"empty {name}"
    elif is_float(data.dtype) or is_integer(data.dtype):
        x = data.astype(np.float64)
        size = np.abs(x[np.isfinite(x)]).max(initial=0)
        yield from [f"{name} of one element"] * (x.size == 1)
        yield from [f"negative {name}"] * bool((x < 0).any())
        if is_integer(data.dtype):
            yield from (large_integers(bits) for bits in _INTEGER_BITS if size >= 2**bits)
        else:
            yield from ["NaN or infinity"] * (not np.isfinite(x).all())
            yield from ["-0"] * bool(np.signbit(x[x == 0]).any())
            yield from ["large floats"] * bool(size > 16)
