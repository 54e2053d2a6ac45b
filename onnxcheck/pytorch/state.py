"""Runs a module so that it is left as it was, and so that every run starts from the same state."""

import operator
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from onnxcheck.pytorch.memory import block_of
from onnxcheck.pytorch.tensors import tensors_in

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))  # its parameters, buffers, children and hooks


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yields each parameter, buffer and other tensor that a submodule holds, after the names of both."""
    for name, submodule in module.named_modules():
        own = {key: x for key, x in vars(submodule).items() if key not in _OF_EVERY_MODULE}
        attributes = {key: x for key, x in own.items() if isinstance(x, torch.Tensor | list | tuple | dict)}
        yield from ((name, *each) for each in submodule.named_parameters(recurse=False))
        yield from ((name, *each) for each in submodule.named_buffers(recurse=False))
        yield from ((name, ".".join(path), tensor) for path, tensor in tensors_in(attributes))


class Snapshot(ExitStack):
    """Puts back, on exit, a module's attributes and tensors and the state of the random generators.

    A tensor is copied only when `before_writing` announces that an op is about to change it.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        tensors = [tensor for _, _, tensor in own_tensors(module)]
        self._unsaved: dict[int, list[torch.Tensor]] = {}
        for tensor in tensors:
            data = tensor.data  # which `forward` may replace
            self._unsaved.setdefault(id(block_of(data)), []).append(data)
            self.callback(_reseat, tensor, data)
        for submodule in module.modules():
            for container in (vars(submodule), *vars(submodule).values()):
                if isinstance(container, dict | list | set):
                    self.callback(_refill, container, container.copy())
        self.callback(random.setstate, random.getstate())
        self.callback(np.random.set_state, np.random.get_state())
        self.gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
        self.enter_context(torch.random.fork_rng(self.gpus))

    def before_writing(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            for own in self._unsaved.pop(id(block_of(tensor)), ()):
                self.callback(_rewrite, own, own.clone())

    def random_state(self) -> list[bytes]:
        """Returns something that changes whenever torch draws a random number."""
        states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]
        return [state.numpy().tobytes() for state in states]


@contextmanager
def as_exported() -> Iterator[None]:
    """Has torch run a module's Python as it is written and in full float32, as an exporter sees it."""
    with ExitStack() as stack:
        # The fast path of attention gives zeros at padded positions, which no export does.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        backends: Any = torch.backends
        for kernels in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):  # TF32 has 11 bits
            stack.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            kernels.fp32_precision = "ieee"
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Without autograd, ops such as `linear` arrive whole, and are the same on every device.
        stack.enter_context(torch.inference_mode())
        yield


def _reseat(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if block_of(tensor.data) is not block_of(data):
        tensor.data = data


def _rewrite(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode():
        tensor.copy_(saved)


def _refill(container: Any, saved: Any) -> None:
    """Leaves a container alone that has not changed, since a frozen one refuses to be filled."""
    now, before = ([*x, *(x.values() if isinstance(x, dict) else ())] for x in (container, saved))
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(saved)
