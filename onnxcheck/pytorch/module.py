"""Offers a PyTorch module to the rest of onnxcheck, as something that takes and gives NumPy arrays."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.numerics.dtypes import Array
from onnxcheck.pytorch.example import Example
from onnxcheck.pytorch.recorder import Recorder
from onnxcheck.pytorch.run import watched
from onnxcheck.pytorch.state import Snapshot, as_exported
from onnxcheck.pytorch.tensors import is_plain, tensors_in, to_array, to_tensor
from onnxcheck.pytorch.user_code import user_code


class Submodule(NamedTuple):
    """What a finding says of a submodule."""

    class_name: str
    file: str  # of its `forward`
    line: int | None
    has_weights: bool


class Module:
    """A module with its example. A run leaves it as it was, and raises `UserCodeError` if `forward` does.

    Inputs go by the names of the example's leaves, and outputs by the keys that lead to them, as in `logits`
    or `output.0`.
    """

    def __init__(
        self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], label: str
    ) -> None:
        self._module, self.label = module, label
        self.example = Example(module, args, kwargs)
        self.submodules = {name: _described(each) for name, each in module.named_modules()}
        self.version = str(torch.__version__)

    def with_arguments(self, count: int) -> "Module":
        """Returns the module with an example that has places for this many positional tensors."""
        return Module(self._module, [None] * count, {}, self.label)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the outputs."""
        with as_exported(), Snapshot(self._module) as snapshot:
            outputs = self._call(self.example.leaves(inputs), snapshot, None)
            return {name: to_array(tensor, copy=True) for name, tensor in outputs.items()}

    def record(self, inputs: Mapping[str, Array], trace: ModuleTrace) -> None:
        """Fills a trace."""
        with as_exported(), Snapshot(self._module) as snapshot:
            recorder, leaves = Recorder(trace, self._module), self.example.leaves(inputs)
            for name, tensor in leaves.items():
                recorder.add_input(name, tensor)
            for name, tensor in self._call(leaves, snapshot, recorder).items():
                recorder.add_output(name, tensor)

    def _call(
        self, leaves: Mapping[str, torch.Tensor], snapshot: Snapshot, recorder: Recorder | None
    ) -> dict[str, torch.Tensor]:
        args, kwargs = self.example.call(leaves)
        with watched(snapshot, recorder), user_code(f"{self.label}: the module fails"):
            returned = self._module(*args, **kwargs)
        if isinstance(returned, np.ndarray):
            returned = to_tensor(returned)
        return {_output_name(path): x for path, x in tensors_in(returned) if is_plain(x)}


def _output_name(path: Sequence[str]) -> str:
    return ".".join(path if path and not path[0].isdigit() else ["output", *path])


def _described(module: torch.nn.Module) -> Submodule:
    has_weights = next(module.parameters(), None) is not None
    if isinstance(module, torch.jit.ScriptModule):
        return Submodule(str(module.original_name), "", None, has_weights)
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return Submodule(
        type(module).__name__, code.co_filename if code else "", code and code.co_firstlineno, has_weights
    )
