"""Calls a module with every op passing through our hands."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from onnxcheck.pytorch.operation import Operation
from onnxcheck.pytorch.recorder import Recorder
from onnxcheck.pytorch.state import Snapshot


class _Watcher(TorchDispatchMode):
    """Runs each op, after the snapshot has saved what it will change, and tells the recorder."""

    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot, recorder: Recorder | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._snapshot, self._recorder = snapshot, recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.higher_order.cond:  # its branch is recorded like any other code
            condition, then, otherwise, operands = args
            with self:
                return (then if condition else otherwise)(*operands)
        operation, tensors = Operation.split(op, args, kwargs)
        self._snapshot.before_writing([tensors[at] for at in operation.disturbed])
        if self._recorder is None:
            return op(*args, **kwargs)
        inputs = list(map(self._recorder.value_of, tensors))
        state = operation.may_draw and self._snapshot.random_state()
        returned = op(*args, **kwargs)
        drew = bool(state) and (state != self._snapshot.random_state() or bool(kwargs.get("generator")))
        self._recorder.add_op(operation, inputs, tensors, returned, drew=drew)
        return returned


@contextmanager
def watched(snapshot: Snapshot, recorder: Recorder | None) -> Iterator[None]:
    """Watches the ops that this thread runs, and with a recorder, the submodules that it calls."""
    thread = threading.current_thread()

    def on_return(module: torch.nn.Module, args: Any, returned: Any) -> None:
        if recorder and threading.current_thread() is thread:
            with _disable_current_modes():
                recorder.add_call(module, args, returned)

    # A hook for all modules leaves the user's own untouched.
    with register_module_forward_hook(on_return), _Watcher(snapshot, recorder):
        yield
