"""Gives a node's settings by what they mean, whatever its opset and however it spells them.

    Clip<min = 0>(x)  at opset 6    and  Clip(x, zero)  at 13  both give  {"input": x, "min": 0}
    Resize(x, scales) at opset 10   has  "coordinate_transformation_mode": "asymmetric",  which it implies

Equal settings prove that two nodes of one op are the same function of their inputs. Unequal ones may still be.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir.serde import deserialize_attribute

from onnxcheck.graph.region import is_constant
from onnxcheck.graph.spellings import RENAMED_OPS, RENAMED_SETTINGS, Settings, Spelling, respell
from onnxcheck.numerics.distance import identical

#: Gives the data of an input that is the same on every sample, and None for any other.
ReadFixed = Callable[[ir.Value], Any]

_OLDEST_OPSET = 7  # attributes that were gone by then, such as `broadcast`, are no part of what an op means


class Difference(NamedTuple):
    """A setting that two nodes do not share. It is None on the side that lacks it."""

    name: str
    was: Any
    now: Any


def constant_data(value: ir.Value) -> Any:
    """Returns the data of an initializer or of a Constant node, and None for any other tensor."""
    return value.const_value.numpy() if value.const_value is not None and is_constant(value) else None


def op_of(node: ir.Node) -> str:
    """Returns a node's op by its latest name: Resize for an Upsample."""
    return node.op_type if node.domain else RENAMED_OPS.get(node.op_type, node.op_type)


def schema_of(node: ir.Node, opsets: Mapping[str, int]) -> OpSchema | None:
    """Returns ONNX's definition of a node's op at these opsets, if it has one."""
    return _schema(node.op_type, opsets.get(node.domain, 0), node.domain)


def inputs_of(node: ir.Node, opsets: Mapping[str, int]) -> dict[str, ir.Value]:
    """Returns the inputs that a node has, by their names in its op's definition, or else by their positions."""
    schema = schema_of(node, opsets)
    formal = [x.name for x in schema.inputs if x.option != x.option.Variadic] if schema else []
    names = [*formal, *(f"input {position}" for position in range(len(formal), len(node.inputs)))]
    pairs = zip(names, node.inputs, strict=False)
    return {_latest_name(node, name): value for name, value in pairs if value is not None}


def attributes_of(node: ir.Node) -> dict[str, ir.Attr]:
    """Returns the attributes that a node states, by their latest names."""
    return {_latest_name(node, name): attribute for name, attribute in node.attributes.items()}


def settings_of(
    node: ir.Node, opsets: Mapping[str, int], read: ReadFixed = constant_data, rank: int | None = None
) -> Settings:
    """Returns a node's attributes and inputs by name, with defaults filled in and without what has no effect.

    A value is a number, a string or a list of these; an array, for a constant; an `ir.Graph`; or the `ir.Value`
    of an input that `read` does not know. `rank` is that of the first input, if its shape does not say so. Axes
    count from the front where the rank is known. Compare values with `same_setting`.
    """
    version = opsets.get(node.domain, 0)
    settings = {
        _latest_name(node, name): x for name, x in _defaults(node.op_type, version, node.domain).items()
    }
    settings |= {name: _plain(attribute) for name, attribute in attributes_of(node).items()}
    for name, value in inputs_of(node, opsets).items():
        data = read(value)
        settings[name] = value if data is None else data
    if not node.domain:
        respell(op_of(node), settings, Spelling(node, version, rank_of(node) if rank is None else rank))
    return settings


def rank_of(node: ir.Node) -> int | None:
    """Returns the rank of a node's first input, if its shape is known."""
    first = node.inputs[0] if node.inputs else None
    return None if first is None or first.shape is None else len(first.shape)


def same_setting(was: Any, now: Any) -> bool:
    """Tells whether two values mean the same. Any two run-time inputs do, and so do any two subgraphs."""
    for kind in (ir.Value, ir.Graph, type(None)):
        if isinstance(was, kind) or isinstance(now, kind):
            return isinstance(was, kind) and isinstance(now, kind)
    if isinstance(was, np.ndarray) and isinstance(now, np.ndarray):
        return identical(was, now)
    one, other = (np.ravel(x).tolist() for x in (was, now))
    return len(one) == len(other) and all(
        a == b or (a != a and b != b) for a, b in zip(one, other, strict=True)
    )


def differences(was: Settings, now: Settings) -> Iterator[Difference]:
    """Yields the settings in which two nodes differ."""
    for name in was | now:
        if not same_setting(was.get(name), now.get(name)):
            yield Difference(name, was.get(name), now.get(name))


def _latest_name(node: ir.Node, name: str) -> str:
    return name if node.domain else RENAMED_SETTINGS.get((node.op_type, name), name)


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.as_tensor().numpy()
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


@cache
def _schema(op_type: str, version: int, domain: str) -> OpSchema | None:
    is_defined = 0 < version < 2**31 and onnx.defs.has(op_type, version, domain)
    return onnx.defs.get_schema(op_type, version, domain) if is_defined else None


@cache
def _defaults(op_type: str, version: int, domain: str) -> Settings:
    """Returns an op's defaults. An attribute that this version lacks has that of the nearest one with it.

    ONNX chooses a new attribute's default so that nothing changes. `spellings` has the exceptions.
    """
    latest_name = op_type if domain else RENAMED_OPS.get(op_type, op_type)
    versions = range(1 if domain else _OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1)
    others = [_schema(latest_name, x, domain) for x in sorted(versions, key=lambda x: -abs(x - version))]
    defaults: Settings = {}
    for schema in filter(None, [*others, _schema(op_type, version, domain)]):
        stated = {name: x.default_value for name, x in schema.attributes.items() if x.default_value.type}
        defaults |= {name: _plain(deserialize_attribute(x)) for name, x in stated.items()}
    return defaults
