"""Turns the ops that a module runs into the nodes of a trace, with every tensor that they make."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxcheck.align.export.trace import ModuleTrace, Readout
from onnxcheck.align.region_runner import learn_type
from onnxcheck.graph import traced
from onnxcheck.graph.traced import Call, is_inside
from onnxcheck.numerics.distance import identical
from onnxcheck.pytorch.callers import Caller, Callers
from onnxcheck.pytorch.memory import Held, Memory, Window, block_of, overwriting
from onnxcheck.pytorch.operation import Operation, as_replay
from onnxcheck.pytorch.state import own_tensors
from onnxcheck.pytorch.tensors import is_plain, tensors_in, to_array

_COPIES = ("clone", "contiguous", "to", "type_as", "_to_copy", "alias", "detach")
# As ONNX's own ops, these lend their numbers to the file's random nodes.
_AS_IN_ONNX = {
    **dict.fromkeys(("randn", "randn_like"), "RandomNormal"),
    **dict.fromkeys(("rand", "rand_like"), "RandomUniform"),
}
_SEGMENT_NODES = 32


class Recorder:
    """Fills the trace of one run."""

    def __init__(self, trace: ModuleTrace, module: torch.nn.Module) -> None:
        self._trace, self._callers, self._memory = trace, Callers(module), Memory()
        self._owned: dict[tuple[int, Window], tuple[str, str]] = {}
        for owner, name, tensor in own_tensors(module):
            self._owned.setdefault((id(block_of(tensor)), Window.of(tensor)), (owner, name))
        self._names = Counter[str]()

    def add_input(self, name: str, tensor: torch.Tensor) -> None:
        value = self._trace.inputs[name] = ir.Value(name=name)
        self._keep(value, tensor)
        self._memory.assign(tensor, value)

    def add_output(self, name: str, tensor: torch.Tensor) -> None:
        value = self.value_of(tensor)
        is_taken = value in self._trace.outputs.values()
        if is_taken or value not in self._trace or value.producer() is None:  # every output needs a site
            call = Call(as_replay(np.asarray), "", moves=True)
            [value] = self._add_node("return", call, [value], [tensor], may_fold=False)
        self._trace.outputs[name] = value

    def value_of(self, tensor: torch.Tensor) -> ir.Value:
        """Returns the value that a tensor holds now."""
        held = self._memory.held_by(tensor)
        if held is None or any(write.window.dtype != tensor.dtype for write in held.writes):
            value = self._constant(tensor)
        elif held.writes:
            value = self._overwritten(tensor, held)
        else:
            value = self._constant(tensor) if self._changed_in_numpy(tensor, held.value) else held.value
        self._memory.assign(tensor, value)
        return value

    def add_op(
        self,
        operation: Operation,
        inputs: Sequence[ir.Value],
        tensors: Sequence[torch.Tensor],
        returned: Any,
        *,
        drew: bool,
    ) -> None:
        """Takes an op that has run on `tensors`, which then held `inputs`."""
        made = operation.results(returned, tensors)
        if len(made) == 1 and tensors and not operation.written and _is_same(operation, tensors[0], made[0]):
            self._memory.assign(made[0], inputs[0])
            return
        caller = self._callers.current()
        if not made:
            if isinstance(returned, bool | int | float):
                self._trace.readouts.append(Readout(*caller, isinstance(returned, bool), str(returned)))
            return
        if operation.name.endswith("dropout") and not drew:  # as in eval mode, but in place
            return
        call = operation.as_call(caller, [to_array(x, copy=True) for x in made] if drew else None)
        values = self._add_node(operation.name, call, inputs, made)
        for tensor, value in zip(made, values, strict=True):
            if any(tensor is tensors[at] for at in operation.written):
                self._memory.write(tensor, value, caller)
            else:
                self._memory.assign(tensor, value)

    def add_call(self, module: torch.nn.Module, args: Any, returned: Any) -> None:
        """Takes a submodule that has returned, as a forward hook does."""
        name = self._callers.names.get(id(module))
        if name is None:
            return
        results = [self.value_of(tensor) for _, tensor in tensors_in(returned)]
        self._trace.results.setdefault(name, []).extend(results)
        for value in results[:1]:
            maker = value.producer()
            if not (maker and is_inside(traced.traced_call(maker).module, name)):
                self._trace.passed_through.setdefault(value, []).append(name)

    def _add_node(
        self,
        op_type: str,
        call: Call,
        inputs: Sequence[ir.Value],
        made: Sequence[torch.Tensor],
        may_fold: bool = True,
    ) -> list[ir.Value]:
        name, graph, segments = (
            self._name(call.module, call.statement, op_type),
            self._trace.graph,
            self._trace.segments,
        )
        outputs = [ir.Value(name=f"{name}:{at}") for at in range(len(made))]
        domain = "" if op_type in _AS_IN_ONNX else traced.DOMAIN
        node = ir.Node(domain, _AS_IN_ONNX.get(op_type, op_type), inputs, outputs=outputs, name=name)
        call.attach(node)
        if may_fold and call.moves and not graph.variables(node):  # a view of a weight is not worth a copy
            for value in outputs:
                value.type = inputs[0].type
            graph.fold(node)
            return outputs
        for value, tensor in zip(outputs, made, strict=True):
            self._keep(value, tensor)
        graph.append(node, None)
        if not segments or len(segments[-1]) == _SEGMENT_NODES:
            segments.append([])
        segments[-1].append(node)
        return outputs

    def _name(self, module: str, statement: str, what: str) -> str:
        """Returns a new name that another sample gives the same op, whichever other statements it runs."""
        stem = f"{module}/{what}@{statement.rpartition(':')[2]}"
        self._names[stem] += 1
        return f"{stem}#{self._names[stem]}"

    def _keep(self, value: ir.Value, tensor: torch.Tensor) -> None:
        data = to_array(tensor, copy=True)
        learn_type(value, data)
        self._trace.store[value] = data

    def _constant(self, tensor: torch.Tensor) -> ir.Value:
        """Returns a value for a tensor that no op has made: a weight, or numbers from Python or NumPy."""
        # Only at first sight, since a weight that is written to is put back after the run.
        owned = self._owned.pop((id(block_of(tensor)), Window.of(tensor)), None)
        name = ".".join(filter(None, owned)) if owned else self._name(*self._callers.current(), "tensor")
        value, data = ir.Value(name=name), to_array(tensor, copy=not owned)
        if not isinstance(data, np.ndarray):
            call = Call(lambda *_, **__: [data], *self._callers.current())
            return self._add_node("tensor", call, [], [tensor])[0]
        value.const_value = ir.Tensor(data)
        learn_type(value, data)
        if owned:
            traced.set_owner(value, owned[0])
        return value

    def _overwritten(self, tensor: torch.Tensor, held: Held) -> ir.Value:
        """Returns a value for a tensor to which ops have written through other views of its memory."""
        function = overwriting(Window.of(tensor), [write.window for write in held.writes])
        writer: Caller = held.writes[-1].caller
        inputs = [held.value, *(write.value for write in held.writes)]
        call = Call(as_replay(function), *writer, moves=True)
        return self._add_node("write_through_view", call, inputs, [tensor], may_fold=False)[0]

    def _changed_in_numpy(self, tensor: torch.Tensor, value: ir.Value) -> bool:
        """Tells whether NumPy has written to a tensor. Memory that it shares cannot be resized."""
        is_shared = is_plain(tensor) and value in self._trace and not tensor.untyped_storage().resizable()
        return is_shared and not identical(self._trace[value], to_array(tensor))


def _is_same(operation: Operation, source: torch.Tensor, result: torch.Tensor) -> bool:
    """Tells whether an op has only handed a tensor on, or copied it."""
    if operation.disturbed:
        return False
    if block_of(source) is block_of(result) and Window.of(source) == Window.of(result):
        return True
    return operation.name in _COPIES and (source.dtype, source.layout) == (result.dtype, result.layout)
