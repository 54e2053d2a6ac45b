"""Pairs the inputs of a file with the arguments of its module: by --map, by name, by order, and by value."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from onnxcheck.align.signature import axes_in_order_of
from onnxcheck.errors import InputError
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.decoder import Decoder
from onnxcheck.inputs.signature import listed, show
from onnxcheck.numerics.dtypes import Array, is_float

if TYPE_CHECKING:
    from onnxcheck.pytorch.module import Module

#: By the name of each of the file's inputs, that of the module's argument.
Leaves = dict[str, str]
_MOST_ORDERS = 24


@dataclass(frozen=True)
class InputPairer:
    """Finds the ways in which a module's arguments can be the inputs of a graph."""

    module: "Module"
    graph: ir.Graph
    names: Mapping[str, str]  # of --map, from the module's to the file's

    def pair(self, misfit: Callable[[Leaves], float]) -> tuple[Leaves, list[str]]:
        """Returns the pairs, and the inputs that only their order or their values have told apart.

        `misfit` runs both with some pairs, and says how far apart the outputs then are.
        """
        named = self._by_name()
        rest = [value for value in self._required() if value.name not in named]
        options = [named | each for each in itertools.islice(self._by_order(rest, named), _MOST_ORDERS)]
        if not options:
            has = ", ".join(
                f"{name} {x.dtype}{show(x.shape)}" for name, x in self.module.example.tensors.items()
            )
            raise InputError(
                f"the module has no argument for the file's input {listed(map(name_of, rest))}. Its example has "
                f"{has or 'no tensor'}; --map ARGUMENT=INPUT pairs two names"
            )
        if len(options) == 1:
            return options[0], []
        # Another order than the given one must be much better, since arguments may well be interchangeable.
        first, best = options[0], min(options[1:], key=misfit)
        chosen = best if math.sqrt(misfit(best)) < min(misfit(first), 1) else first
        return chosen, [name for name in chosen if any(each[name] != chosen[name] for each in options)]

    def _required(self) -> list[ir.Value]:
        return [value for value in self.graph.inputs if not value.is_initializer()]

    def _by_name(self) -> Leaves:
        example, inputs = self.module.example, list(map(name_of, self._required()))
        arguments = [*example.tensors, *example.numbers, *example.parameters]
        paired = {now: was for was, now in self.names.items() if now in inputs}
        for was in paired.values():
            if was not in arguments and not example.takes_any_keyword:
                raise InputError(
                    f"--map {was}=...: the module has no such argument; it has {listed(set(arguments))}"
                )
        decoder = Decoder.of(self.graph)
        if decoder and example.cache and not any(x.startswith(f"{example.cache}.") for x in example.tensors):
            for is_cross, kind in enumerate(("self", "cross")):
                names = (cache.declared.name for cache in decoder.caches if cache.is_cross == is_cross)
                paired = {
                    name: f"{example.cache}.{kind}.{at}"
                    for at, name in enumerate(sorted(names, key=_by_layer))
                } | paired
        # A parameter that holds a list or a dict of tensors is no leaf.
        leaves = [name for name in arguments if not any(x.startswith(f"{name}.") for x in example.tensors)]
        for simplify in (str, simplified):
            free = {simplify(name): name for name in leaves if name not in paired.values()}
            paired = {
                x: free.pop(simplify(x)) for x in inputs if x not in paired and simplify(x) in free
            } | paired
        return paired

    def _by_order(self, rest: list[ir.Value], named: Leaves) -> Iterator[Leaves]:
        """Yields the ways to pair the other inputs, first the one that keeps their order."""
        example = self.module.example
        free = {
            name: x for name, x in (example.tensors | example.numbers).items() if name not in named.values()
        }
        if not example.tensors:
            unused = [name for name in example.parameters if name not in named.values()]
            unused += [f"args.{at}" for at in range(len(example.parameters), len(self._required()))]
            yield dict(zip(map(name_of, rest), unused, strict=False))
            return
        for is_strict in (True, False):
            fitting = [[name for name, x in free.items() if _fits(x, value, is_strict)] for value in rest]
            if ways := list(itertools.islice(_distinct(fitting), _MOST_ORDERS)):
                yield from (dict(zip(map(name_of, rest), way, strict=True)) for way in ways)
                return


def simplified(name: str) -> str:
    """Returns a name without what exporters do to one: other case and separators, and TorchScript's `.1`."""
    return re.sub(r"[\W_]", "", re.sub(r"^([^.]*)\.1$", r"\1", name)).lower()


def _by_layer(cache: str) -> tuple[list[int], bool]:
    """Orders caches layer by layer, the keys first. Some exporters list all keys before all values."""
    return list(map(int, re.findall(r"\d+", cache))), "val" in cache.replace("key_values", "")


def _fits(data: Array, value: ir.Value, is_strict: bool) -> bool:
    """Tells whether a tensor can be an input. Unless `is_strict`, the same rank and kind of number are enough."""
    if (
        not isinstance(value.type, ir.TensorType)
        or is_float(data.dtype) != value.type.dtype.is_floating_point()
    ):
        return False
    if value.shape is None or not is_strict:
        return value.shape is None or len(value.shape) == data.ndim
    is_same_kind = (data.dtype == np.bool_) == (value.dtype == ir.DataType.BOOL)
    return is_same_kind and axes_in_order_of(ir.Value(shape=ir.Shape(data.shape)), value) is not None


def _distinct(options: list[list[str]], taken: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields the ways to take another name from each list."""
    if len(taken) == len(options):
        yield taken
    elif len({name for each in options[len(taken) :] for name in each} - set(taken)) >= len(options) - len(
        taken
    ):
        for name in options[len(taken)]:
            if name not in taken:
                yield from _distinct(options, (*taken, name))
