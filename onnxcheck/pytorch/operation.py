"""Keeps one call of a torch op without its tensors, so that it can run again on others, or in float64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from onnxcheck.graph.traced import Call, ReplayError
from onnxcheck.numerics.dtypes import Array
from onnxcheck.pytorch.callers import Caller
from onnxcheck.pytorch.tensors import to_array, to_tensor

_CASTS = ("to", "type_as", "_to_copy")
_CLAMPS = ("relu", "relu6", "hardtanh", "clamp", "clip", "clamp_min", "clamp_max")
_COPYING = ("cat", "concat", "stack", "repeat", "flip", "roll", "_unsafe_view")
_ORDERING = ("topk", "sort", "argsort")
_TRAINING_FLAGS = ("train", "training", "use_input_stats")
_STATISTICS = ("running_mean", "running_var")  # norms update these, though their schemas do not say so
_UNTELLING = ("device", "layout", "pin_memory", "memory_format", "cudnn_enable", "cudnn_enabled", "generator")


@dataclass(frozen=True)
class _Slot:
    """Stands for one of an op's tensors."""

    number: int


class Operation:
    """One call of an op. `split` makes it."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._op, self._args, self._kwargs = op, args, kwargs
        self._parameters = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else []
        self._tags = getattr(op, "tags", ())
        self._named = dict(zip((x.name for x in self._parameters), args, strict=False)) | kwargs
        #: As torch's functions have it, without the underscore of an op that works in place.
        self.name: str = op.__name__.partition(".")[0].rstrip("_")

    @classmethod
    def split(cls, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple["Operation", list[torch.Tensor]]:
        """Returns the operation of a call, and the tensors that it takes."""
        tensors: list[torch.Tensor] = []

        def slot(tensor: torch.Tensor) -> _Slot:
            tensors.append(tensor)
            return _Slot(len(tensors) - 1)

        return cls(op, *tree_map_only(torch.Tensor, slot, (args, kwargs))), tensors

    @cached_property
    def written(self) -> list[int]:
        """The numbers of the tensors whose elements it sets."""
        return [] if torch.Tag.inplace_view in self._tags else self._declared_writes

    @cached_property
    def disturbed(self) -> list[int]:
        """The numbers of the tensors that it changes in any way."""
        return self._declared_writes + (self._numbers(_STATISTICS) if self._trains else [])

    @property
    def may_draw(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self._tags

    def results(self, returned: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the tensors that a call has made: those that it returned, and any others that it wrote."""
        made = [x for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]
        return made + [tensors[at] for at in self.written if not any(tensors[at] is x for x in made)]

    def as_call(self, caller: Caller, drawn: Sequence[Any] | None) -> Call:
        """Returns the record of a traced node. `drawn` are the op's results, if they are random."""
        is_cast = self.name in _CASTS
        is_open = self.name in _ORDERING and not self._named.get("stable")
        return Call(
            self._replay if drawn is None else partial(_as_drawn, drawn),
            *caller,
            settings=self._settings(),
            numbers=tuple(x for x in self._with_defaults().values() if isinstance(x, float)),
            moves=not is_cast and (getattr(self._op, "is_view", False) or self.name in _COPYING),
            is_pointwise=is_cast or torch.Tag.pointwise in self._tags,
            clamps=self.name in _CLAMPS,
            draws=drawn is not None,
            trains=self._trains or (drawn is not None and "dropout_p" in self._named),
            picked=self._picked if is_open else None,
        )

    @cached_property
    def _declared_writes(self) -> list[int]:
        return self._numbers([x.name for x in self._parameters if x.alias_info and x.alias_info.is_write])

    @cached_property
    def _trains(self) -> bool:
        has_two_modes = "norm" not in self.name or bool(self._numbers(_STATISTICS))
        return has_two_modes and any(self._named.get(flag) is True for flag in _TRAINING_FLAGS)

    def _numbers(self, parameters: Sequence[str]) -> list[int]:
        arguments = tree_leaves([self._named.get(name) for name in parameters]) if parameters else []
        return [x.number for x in arguments if isinstance(x, _Slot)]

    def _with_defaults(self) -> dict[str, Any]:
        return {x.name: x.default_value for x in self._parameters} | self._named

    def _settings(self) -> str:
        told = (name for name, value in self._named.items() if value is not None and name not in _UNTELLING)
        return ", ".join(f"{name}={self._named[name]}" for name in told if not self._numbers([name]))

    def _replay(self, inputs: Sequence[Any], *, wide: bool = False) -> list[Any]:
        """Runs on the CPU, whichever device the module is on."""

        def filled(argument: Any) -> Any:
            if isinstance(argument, _Slot):
                return tensors[argument.number]
            if isinstance(argument, torch.device):
                return torch.device("cpu")
            return _widened(argument) if wide and isinstance(argument, torch.dtype) else argument

        try:
            with torch.inference_mode():
                tensors = [to_tensor(data) for data in inputs]
                tensors = [x.to(_widened(x.dtype)) if wide else x for x in tensors]
                tensors = [x.clone() if at in self.disturbed else x for at, x in enumerate(tensors)]
                args, kwargs = tree_map(filled, (self._args, self._kwargs))
                made = self.results(self._op(*args, **kwargs), tensors)
                return [to_array(x.to(_widened(x.dtype)) if wide else x) for x in made]
        except Exception as error:  # an op may raise anything
            raise ReplayError(f"{self.name}: {error}") from error

    def _picked(self, source: Array, result: Array) -> Array:
        axis = self._named.get("dim", -1)
        picked = np.take_along_axis(source, result, axis) if result.dtype.kind == "i" else result
        return picked if self._named.get("sorted", True) else np.sort(picked, axis)


def as_replay(function: Callable[..., Array]) -> Callable[..., list[Any]]:
    """Returns the `replay` of a node that copies elements, by a function on arrays."""

    def replay(inputs: Sequence[Any], *, wide: bool = False) -> list[Any]:
        try:
            return [function(*(_widened_array(data) if wide else data for data in inputs))]
        except ValueError as error:
            raise ReplayError(str(error)) from error

    return replay


def _as_drawn(drawn: Sequence[Any], inputs: Sequence[Any], *, wide: bool = False) -> list[Any]:
    return [_widened_array(data) if wide else data for data in drawn]


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _widened_array(data: Any) -> Any:
    tensor = to_tensor(data)
    return to_array(tensor.to(_widened(tensor.dtype)))
