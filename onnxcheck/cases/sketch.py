"""A model under construction. It fits each call to the op's schema at the case's opset."""

import re
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcheck.cases.case import CaseData
from onnxcheck.cases.draw import Draw
from onnxcheck.graph.outline import graphs_in
from onnxcheck.numerics.dtypes import from_onnx, to_onnx
from onnxcheck.oracle.forest import ML

#: The name of a result, a tensor, integers (an int64 tensor), a float (a scalar of the case's type), a tuple
#: of tensors (a sequence), a dict (a map), or None for an omitted input.
Operand = Any

STANDARD_DOMAINS = ("", ML)
OTHER_DOMAINS_OPSET = 17  # of the default domain, in a model of another domain's op
_UNLISTED = ("SimplifiedLayerNormalization",)  # ONNX Runtime adds it to the default domain
_LEFT_OUT = re.compile("complex|float6|e8m0")  # the oracle has no arithmetic for them


def is_foreign(op_type: str) -> bool:
    """Whether the op is not one of the default domain's, as onnx defines it."""
    return "." in op_type or op_type in _UNLISTED


def schema_of(op_type: str, opset: int) -> Any:
    """An op of another domain is named as in com.microsoft.Gelu, and has None unless onnx defines it."""
    domain, _, name = op_type.rpartition(".")
    return _schema(name, opset, domain) if domain in STANDARD_DOMAINS and name not in _UNLISTED else None


_schema = cache(onnx.defs.get_schema)


@cache
def allowed_types(op_type: str, opset: int, constraint: str = "") -> list[np.dtype[Any]]:
    """The element types of a constraint. By default, of the first input or output that has a choice."""
    schema = schema_of(op_type, opset)
    choices = {}
    for each in schema.type_constraints:
        names = {text.rstrip(")").rpartition("(")[2] for text in each.allowed_type_strs}
        codes = (onnx.TensorProto.DataType.Value(x.upper()) for x in names if not _LEFT_OUT.search(x))
        choices[each.type_param_str] = [from_onnx(code) for code in sorted(codes)]
    if constraint:
        return choices[constraint]
    found = [choices[x.type_str] for x in (*schema.inputs, *schema.outputs) if x.type_str in choices]
    return next((types for types in found if len(types) > 1), found[0] if found else [np.dtype("f")])


def type_name(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind == "O" else dtype.name


class Sketch(Draw):
    def __init__(self, seed: str, op_type: str, opset: int, dtype: np.dtype[Any], flavour: str) -> None:
        super().__init__(seed, dtype, flavour)
        self.op_type, self.opset = op_type, opset
        self.graph = onnx.GraphProto(name="case")
        self.tensors: dict[str, Any] = {}
        self.fed: list[str] = []  # the rest of `tensors` are constants
        self.result_types: list[Any] = []  # of the results of another domain's op, unless they are the case's

    def has(self, name: str) -> bool:
        """Whether this version of the op has the attribute or the input."""
        schema = schema_of(self.op_type, self.opset)
        return schema is None or name in schema.attributes or any(x.name == name for x in schema.inputs)

    def type_for(self, constraint: str) -> np.dtype[Any]:
        """One of the types that the schema allows; half the time the case's own, if it can be."""
        allowed = allowed_types(self.op_type, self.opset, constraint)
        return self.dtype if self.dtype in allowed and self.chance() else self.pick(*allowed)

    def signed(self, index: int, size: int) -> int:
        """Axes and indices may count from the back since opset 11."""
        return index - size if self.opset >= 11 and self.chance(0.4) else index

    def axis(self, rank: int) -> int:
        return self.signed(self.between(0, rank - 1), rank)

    def axes(self, rank: int, least: int = 1) -> list[int]:
        return [self.signed(axis, rank) for axis in self.shuffled(rank)[: self.between(least, rank)]]

    def input(self, value: Operand) -> str:
        """A run-time operand."""
        self.fed.append(name := self.constant(value))
        return name

    def constant(self, value: Operand, name: str = "") -> str:
        name = name or f"t{len(self.tensors)}"
        if isinstance(value, tuple):
            self.tensors[name] = list(value)
        elif isinstance(value, dict):
            self.tensors[name] = value
        else:
            own = self.dtype if isinstance(value, float) else getattr(value, "dtype", np.int64)
            self.tensors[name] = np.array(value).astype(own)
        return name

    def op(self, op_type: str, *inputs: Operand, outputs: int = 1, **keywords: Any) -> str:
        """Adds a node, and returns its first output. Operands given by value are constants.

        A keyword is an attribute or an input, as this opset has it, and is left out if it is neither or None.
        """
        schema, operands = schema_of(op_type, self.opset), list(inputs)
        keywords = {name: value for name, value in keywords.items() if value is not None}
        for position, formal in enumerate(schema.inputs if schema else ()):
            if formal.name in keywords:
                operands += [None] * (position + 1 - len(operands))
                operands[position] = keywords.pop(formal.name)
        while operands and operands[-1] is None:
            operands.pop()
        domain, _, op_type = op_type.rpartition(".")
        name = f"{op_type.lower()}{len(self.graph.node)}"
        self.graph.node.append(
            helper.make_node(
                op_type,
                ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands],
                [f"{name}_{index}" if index else name for index in range(outputs)],
                name,
                domain=domain or None,
                **{key: value for key, value in keywords.items() if not schema or key in schema.attributes},
            )
        )
        return name

    def node(self, *inputs: Operand, **keywords: Any) -> None:
        """Adds the op under test. Chance decides which operands are constants, but never all of them."""
        self.op(self.op_type, *inputs, **keywords)
        names, share = list(self.tensors), self.pick(0, 0.5, 1)
        first = self.pick(*names[:1] * 4, *names[:2]) if names else ""
        self.fed = [x for x in names if x == first or isinstance(self.tensors[x], list) or self.chance(share)]

    def _model(self, symbolic: bool) -> onnx.ModelProto:
        domains = {node.domain for node in self.graph.node} - {""}
        versions = {"": OTHER_DOMAINS_OPSET, ML: self.opset} if ML in domains else {"": self.opset}
        opsets = [helper.make_opsetid(x, versions.get(x, 1)) for x in ("", *domains)]
        model = helper.make_model(self.graph, opset_imports=opsets)
        graph = model.graph
        read = {name for inner in graphs_in(graph) for node in inner.node for name in node.input}
        for name, tensor in self.tensors.items():
            if name not in read:
                continue
            if name not in self.fed:
                graph.initializer.append(numpy_helper.from_array(tensor, name))
            elif isinstance(tensor, dict):
                keys = (
                    onnx.TensorProto.STRING if isinstance(next(iter(tensor)), str) else onnx.TensorProto.INT64
                )
                values = helper.make_tensor_type_proto(to_onnx(self.dtype), [])
                graph.input.add(name=name, type=helper.make_map_type_proto(keys, values))
            elif isinstance(tensor, list):
                graph.input.append(helper.make_tensor_sequence_value_info(name, to_onnx(self.dtype), None))
            else:
                # A list of sizes has a fixed length, and onnx's shape inference reads a symbolic one as 0.
                free = symbolic and (tensor.ndim > 1 or tensor.dtype != np.int64)
                shape = [f"n{size}" if free and size > 1 else size for size in tensor.shape]
                graph.input.append(helper.make_tensor_value_info(name, to_onnx(tensor.dtype), shape))
        for node in graph.node:
            for name in (name for name in node.output if name and name not in read):
                output = graph.output.add(name=name)
                if (
                    node.domain or is_foreign(node.op_type)
                ) and node.op_type != "ZipMap":  # onnx cannot infer most of these
                    dtype = dict(zip(node.output, self.result_types, strict=False)).get(name, self.dtype)
                    output.type.tensor_type.elem_type = to_onnx(dtype)
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)

    def finish(self) -> CaseData:
        """The outputs are the results that no node reads. Raises InferenceError if the model is not valid."""
        model = self._model(symbolic=self.chance(0.25))
        return CaseData(model, {info.name: self.tensors[info.name] for info in model.graph.input})
