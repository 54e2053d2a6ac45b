"""Holds the arguments of one call of a module, and makes the same call with other tensors in them."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from onnxcheck.numerics.dtypes import Array
from onnxcheck.pytorch.caches import as_cache
from onnxcheck.pytorch.tensors import tensors_in, to_array, to_tensor


class Example:
    """The arguments of a call. Its *leaves* are its tensors and its numbers, as in `x` or `batch.mask`."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        held = [*module.parameters(), *module.buffers()]
        self._device = held[0].device if held else torch.device("cpu")
        self._float = next((x.dtype for x in held if x.is_floating_point()), None)
        self._is_of_transformers = any(x.__module__.startswith("transformers.") for x in type(module).__mro__)
        #: The names of the parameters of `forward`, and whether it takes others too.
        self.parameters, self.takes_any_keyword = _parameters(module)
        #: The parameter in which a decoder takes its cache, or "". Its leaves are NAME.self.N and NAME.cross.N.
        self.cache = next(
            (name for name in ("past_key_values", "cache", "past") if name in self.parameters), ""
        )
        self._positional = [
            self.parameters[at] if at < len(self.parameters) else f"args.{at}" for at in range(len(args))
        ]
        keywords = sorted(
            kwargs, key=lambda x: [*self.parameters, x].index(x) if x in self.parameters else 1 << 30
        )
        arguments = dict(zip(self._positional, args, strict=True)) | {name: kwargs[name] for name in keywords}
        # Copies, so that a tensor which is given twice counts as two.
        self._arguments = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
        self._tensors = {".".join(path): tensor for path, tensor in tensors_in(self._arguments)}

    @property
    def tensors(self) -> dict[str, Array]:
        return {name: to_array(tensor) for name, tensor in self._tensors.items()}

    @property
    def numbers(self) -> dict[str, Array]:
        """The arguments that are Python's own numbers, which some exporters make inputs."""
        return {name: np.asarray(x) for name, x in self._arguments.items() if isinstance(x, int | float)}

    def leaves(self, data: Mapping[str, Array]) -> dict[str, torch.Tensor]:
        """Returns new tensors of this data, each with the type and on the device of the example's."""
        leaves = {}
        for name, array in data.items():
            tensor, like = to_tensor(array), self._tensors.get(name)
            if like is not None:
                leaves[name] = tensor.to(like.device, like.dtype, copy=True)
            else:
                is_float = tensor.is_floating_point() and name not in self._arguments
                leaves[name] = tensor.to(self._device, self._float if is_float else None, copy=True)
        return leaves

    def call(self, leaves: Mapping[str, torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """Returns arguments with these leaves, which the module may change. An unknown name is a new keyword."""
        in_place_of = {id(self._tensors[name]): x for name, x in leaves.items() if name in self._tensors}
        arguments = copy.deepcopy(self._arguments, in_place_of)
        new = [name for name in leaves if name not in self._tensors]
        if cached := {name: leaves[name] for name in new if self.cache and name.startswith(f"{self.cache}.")}:
            arguments[self.cache] = as_cache(cached, for_transformers=self._is_of_transformers)
            arguments |= {"use_cache": True} if "use_cache" in self.parameters else {}
        for name in (name for name in new if name not in cached):
            given = arguments.get(name)
            arguments[name] = leaves[name] if given is None else type(given)(leaves[name].item())
        return [arguments.pop(name) for name in self._positional], arguments


def _parameters(module: torch.nn.Module) -> tuple[list[str], bool]:
    if isinstance(module, torch.jit.ScriptModule):
        method: Any = module.forward
        return [argument.name for argument in method.schema.arguments[1:]], False
    parameters = inspect.signature(module.forward).parameters.values()
    names = [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return names, any(x.kind == x.VAR_KEYWORD for x in parameters)
