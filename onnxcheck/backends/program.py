"""Models in the form that a worker loads."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxcheck.backends.base import Program, Value
from onnxcheck.files import scratch_folder
from onnxcheck.graph.infer import untyped
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.outline import outline, with_weights
from onnxcheck.graph.region import Region, name_of
from onnxcheck.graph.save import INLINE_BYTES, declare, region_bytes, region_skeleton, weight_bytes, write
from onnxcheck.graph.weights import weight_of


class Scratch(ExitStack):
    """Turns models into programs. Those too large for a protobuf go to files, which last until it is closed."""

    def of_model(self, model: ir.Model) -> Program:
        if weight_bytes(model) <= INLINE_BYTES:
            return ir.to_proto(model).SerializeToString()
        write(model, path := self.enter_context(scratch_folder()) / "model.onnx")
        return path

    def of_region(self, region: Region, feeds: Mapping[str, Value]) -> Program:
        tensors = {name_of(x): x.const_value for x in region.constants if x.const_value is not None}
        if weight_of(region) <= INLINE_BYTES:
            return region_bytes(region, feeds)
        proto = region_skeleton(region, feeds)
        proto.graph.initializer.extend(
            onnx.TensorProto(name=name, data_type=x.dtype) for name, x in tensors.items()
        )
        model = ir.from_proto(proto)
        for name, value in model.graph.initializers.items():
            value.const_value, value.shape = tensors[name], ir.Shape(tensors[name].shape.numpy())
        return self.of_model(model)


class WholeModel(Scratch):
    """The user's model, untouched where that is possible.

    The outputs of the nodes in `fed` become inputs, for ops that are random or that a worker cannot run.
    With `our_names`, tensors are named as in `loaded.model`. With `ask_types`, untyped tensors get an
    empty `value_info`, which ONNX Runtime fills in when it saves the graph.
    """

    def __init__(
        self,
        loaded: Loaded,
        fed: Collection[ir.Node] = (),
        *,
        our_names: bool = False,
        ask_types: bool = False,
    ) -> None:
        super().__init__()
        self._loaded, self._fed, self._our_names = loaded, set(fed), our_names
        self._ask_types = ask_types
        self.program = cache(self._build)

    def _build(self) -> Program:
        model, original = self._loaded.model, self._loaded.original
        edited = self._fed or self._ask_types or (self._our_names and self._loaded.renamed)
        if original is not None and not edited:
            return original if isinstance(original, Path) else original.SerializeToString()
        fed: list[ir.Value] = []

        def swap(node: ir.Node, graph: onnx.GraphProto) -> bool:
            if node in self._fed:
                for value in node.outputs:
                    if value.name:
                        graph.node.add(op_type="Identity", input=[fed_name(value)], output=[value.name])
                        fed.append(value)
            return node in self._fed

        proto = outline(model, swap)
        for value in fed:
            declare(info := proto.graph.input.add(), value, value.shape)
            info.name = fed_name(value)
            if value.type is None:  # any type serves to learn those of the tensors before it
                info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        edited_model = with_weights(proto, model)
        for value in untyped(edited_model) if self._ask_types else ():
            value.doc_string = "untyped"  # onnx-ir writes no value_info that is wholly empty
        return self.of_model(edited_model)


def fed_name(value: ir.Value) -> str:
    return f"{value.name}/recorded by onnxcheck"
