"""Python functions as ONNX ops: `@onnx_op`, and the checks on what goes into a kernel and comes out."""

from __future__ import annotations

import importlib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from onnxcheck.errors import InputError
from onnxcheck.numerics.dtypes import Array

if TYPE_CHECKING:
    import onnx_ir as ir

DOMAIN = "ai.onnxcheck"
_BUILT_IN = ("parallel_check", "pooling", "range_coding", "reorder")

MaybeType = np.dtype[Any] | None
TypeRule = Callable[[Sequence[MaybeType], Mapping[str, Any]], Sequence[DTypeLike | None]]
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class NodeInfo(NamedTuple):
    """What a kernel receives through a keyword-only parameter annotated with this class."""

    name: str = ""
    output_types: Sequence[MaybeType] = ()  # None where the model omits the output or gives no type


class Op:
    """A kernel with the schema that its signature spells out."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        op_type: str,
        domain: str,
        outputs: Sequence[DTypeLike] | TypeRule | None,
    ) -> None:
        self.kernel, self.op_type, self.domain, self._outputs = kernel, op_type, domain, outputs
        parameters = inspect.signature(kernel).parameters.values()
        self._inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.max_inputs = None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(self._inputs)
        keywords = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        hints = {name: self._annotation(parameter) for name, parameter in keywords.items()}
        self._node_parameters = [name for name, hint in hints.items() if hint is NodeInfo]
        self.attribute_types = {name: hint for name, hint in hints.items() if hint is not NodeInfo}
        self._defaults = {name: p.default for name, p in keywords.items() if p.default is not p.empty}
        fields = [
            (name, hint, None if name in self._defaults else msgspec.NODEFAULT)
            for name, hint in self.attribute_types.items()
        ]
        self._schema = msgspec.defstruct(op_type, fields, kw_only=True, forbid_unknown_fields=True)

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            raise TypeError(
                f"{self.op_type}: annotate the attribute `{parameter.name}`, for example with int"
            )
        # One at a time, since the annotations of inputs may name types imported only for a type checker.
        holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
        scope = getattr(inspect.unwrap(self.kernel), "__globals__", {})
        return typing.get_type_hints(holder, scope, scope, include_extras=True)["hint"]

    def check_attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes as the annotated types, with the defaults filled in."""
        given = {name: _plain(value) for name, value in attributes.items()}
        try:
            checked = msgspec.convert(given, self._schema, strict=False)  # ONNX holds a bool as an int
        except msgspec.ValidationError as error:
            raise InputError(f"{self.op_type}: bad attribute: {error}".replace("`$.", "`")) from None
        return self._defaults | {name: getattr(checked, name) for name in given}

    def output_types(
        self, input_types: Sequence[MaybeType], attributes: Mapping[str, Any], count: int
    ) -> list[MaybeType]:
        """The types of a node's `count` outputs; None where they cannot be told."""
        self._check_inputs(range(len(input_types)))  # a type may be unknown though the input is there
        if self._outputs is None:
            return [input_types[0] if input_types else None] * count
        types = self._stated_types(input_types, attributes)
        if len(types) != count:
            raise InputError(f"{self.op_type} has {len(types)} outputs, but the node has {count}")
        return types

    def _stated_types(
        self, input_types: Sequence[MaybeType], attributes: Mapping[str, Any]
    ) -> list[MaybeType]:
        rule = self._outputs or ()
        types = rule(input_types, self.check_attributes(attributes)) if callable(rule) else rule
        return [None if dtype is None else np.dtype(dtype) for dtype in types]

    def run(
        self,
        inputs: Sequence[Array | None],
        attributes: Mapping[str, Any],
        *,
        node_name: str = "",
        output_types: Sequence[MaybeType] | None = None,
    ) -> list[Array]:
        """Calls the kernel. Its results are held to `output_types`, or failing that to `outputs=`."""
        self._check_inputs(inputs)
        if output_types is None:
            output_types = self._stated_types([x if x is None else x.dtype for x in inputs], attributes)
        return self.bind(attributes, NodeInfo(node_name, output_types))(inputs)

    def bind(
        self, attributes: Mapping[str, Any], node: NodeInfo
    ) -> Callable[[Sequence[Array | None]], list[Array]]:
        """The kernel for one node, with its attributes checked once."""
        keywords = self.check_attributes(attributes) | dict.fromkeys(self._node_parameters, node)

        def call(inputs: Sequence[Array | None]) -> list[Array]:
            self._check_inputs(inputs)
            returned = self.kernel(*inputs, **keywords)
            results = returned if isinstance(returned, tuple | list) else [returned]
            return self._check_results(results, node.output_types)

        return call

    def _check_inputs(self, inputs: Sequence[object]) -> None:
        if self.max_inputs is not None and len(inputs) > self.max_inputs:
            raise InputError(f"{self.op_type} takes {self.max_inputs} inputs, but got {len(inputs)}")
        for index, parameter in enumerate(self._inputs):
            if parameter.default is parameter.empty and (index >= len(inputs) or inputs[index] is None):
                raise InputError(f"{self.op_type}: the input `{parameter.name}` is missing")

    def _check_results(self, results: Sequence[Any], declared: Sequence[MaybeType]) -> list[Array]:
        if declared and len(results) != len(declared):
            raise InputError(
                f"{self.op_type} returned {len(results)} outputs, but the node has {len(declared)}"
            )
        arrays = []
        for index, result in enumerate(results):
            if not isinstance(result, np.ndarray | np.generic):
                raise InputError(
                    f"{self.op_type} returned {type(result).__name__} for output {index}, not an array"
                )
            array = np.asarray(result, object if result.dtype.kind in "UT" else None)
            if declared and declared[index] is not None and array.dtype != declared[index]:
                raise InputError(
                    f"{self.op_type} returned {array.dtype} for output {index}, declared {declared[index]}"
                )
            arrays.append(array)
        return arrays


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


_OPS: dict[tuple[str, str], Op] = {}


def onnx_op(
    op_type: str | None = None, domain: str = DOMAIN, outputs: Sequence[DTypeLike] | TypeRule | None = None
) -> Callable[[Kernel], Kernel]:
    """Registers a function as the kernel of an op, by default under the function's name.

    Positional parameters are the inputs, and annotated keyword-only parameters the attributes. `outputs`
    gives the output types, as a list or as a function of the input types and the attributes; without it they
    are taken to be the first input's. A later registration replaces an earlier one.
    """
    if callable(op_type):
        raise TypeError("write @onnx_op(...) with parentheses")

    def register(kernel: Kernel) -> Kernel:
        op = Op(kernel, op_type or kernel.__name__, domain, outputs)
        is_built_in = str(getattr(kernel, "__module__", "")).startswith(f"{__package__}.")
        if not is_built_in or (domain, op.op_type) not in _OPS:  # they load late, and count as the earliest
            _OPS[domain, op.op_type] = op
        return kernel

    return register


def lookup(domain: str, op_type: str) -> Op | None:
    if domain == DOMAIN and (domain, op_type) not in _OPS:
        _import_built_in()
    return _OPS.get((domain, op_type))


def kernel_of(node: ir.Node) -> Op | None:
    """Returns the Python kernel that computes this node, if there is one."""
    return lookup(node.domain, node.op_type) if node.domain else None


def registered() -> list[Op]:
    _import_built_in()
    return list(_OPS.values())


def _import_built_in() -> None:
    for module in _BUILT_IN:
        importlib.import_module(f"{__package__}.{module}")
