"""Complete, validated feeds for a model: the values that were given, and generated ones for the rest."""

import math
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral

import numpy as np
import onnx_ir as ir

from onnxcheck.errors import InputError
from onnxcheck.files import protect
from onnxcheck.inputs.decoder import signature_of
from onnxcheck.inputs.generate import describe, generate
from onnxcheck.inputs.needs import Need, find_need
from onnxcheck.inputs.rehearsal import Fact, Rehearsal
from onnxcheck.inputs.signature import (
    Input,
    Shape,
    Value,
    listed,
    look_up,
    require_sample_within_limit,
    show,
)
from onnxcheck.inputs.sizes import Slot, choose_shapes
from onnxcheck.inputs.sources import InputSource, Reader, open_sources, source_files

__all__ = ["InputSource", "Sample", "Value", "gather_samples", "source_files"]

Recipe = tuple[Input, Shape, Need | None]


@dataclass(frozen=True)
class Sample:
    label: str
    load: Callable[[], dict[str, Value]]
    generated: list[str]  # one line for each generated input
    given: frozenset[str] = frozenset()  # the names of the other inputs
    step: int | None = None  # of a loop, whose earlier steps have made its state
    is_example: bool = False  # it came with a PyTorch module, and so needs no --inputs

    @property
    def feeds(self) -> dict[str, Value]:
        """Read anew on each access, so that many samples take the memory of one."""
        return self.load()


def gather_samples(
    model: ir.Model,
    inputs: InputSource = None,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    slots: Mapping[Slot, int] | None = None,
    seed: int = 0,
) -> list[Sample]:
    """At least one sample. All are validated here, so that a bad one cannot end a long run.

    `slots` gives sizes to single axes of the inputs that are not in `shapes`.
    """
    if not _is_size(seed):
        raise InputError(f"--seed {seed}: must be a whole number, 0 or more")
    protect(source_files(inputs))
    signature = signature_of(model.graph, unless=dims or {})
    for (name, position), size in (slots or {}).items():
        if name not in (shapes or {}) and (free := signature[name].dims):
            signature[name] = replace(signature[name], dims=(*free[:position], size, *free[position + 1 :]))
    planner = _Planner(
        model, signature, _checked_dims(dims or {}, signature), _checked_shapes(shapes or {}, signature)
    )
    readers, shared = open_sources(inputs, signature, planner.shapes)
    readers = readers or [("inputs" if shared else "generated", dict)]
    samples = []
    for number, (label, read) in enumerate(readers):
        given = read()
        if twice := sorted(given.keys() & shared.keys()):
            raise InputError(f"{label}: holds {listed(twice)}, which --inputs NAME=PATH gives too")
        recipes = planner.plan(given | shared, label)
        load = partial(_load, read if len(readers) > 1 else given.copy, shared, recipes, (seed, number))
        samples.append(
            Sample(label, load, [describe(*recipe) for recipe in recipes], frozenset(given | shared))
        )
    return samples


def _load(read: Reader, shared: dict[str, Value], recipes: list[Recipe], seed: Shape) -> dict[str, Value]:
    feeds = read() | shared
    for declared, shape, need in recipes:
        # A stream for each name, so that giving one input leaves the values of the others as they were.
        rng = np.random.default_rng([*seed, zlib.crc32(declared.name.encode())])
        feeds[declared.name] = generate(declared, shape, need, rng)
    return feeds


@dataclass
class _Planner:
    model: ir.Model
    signature: dict[str, Input]
    dims: dict[str, int]
    shapes: dict[str, Shape]
    _plans: dict[object, list[Recipe]] = field(default_factory=dict)

    def plan(self, given: dict[str, Value], label: str) -> list[Recipe]:
        """How to generate each input that `given` lacks."""
        arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
        for name, array in arrays.items():
            if self.shapes.get(name, array.shape) != array.shape:
                raise InputError(
                    f"{label}: input {name!r} has shape {show(array.shape)}, "
                    f"but --shape says {show(self.shapes[name])}"
                )
        shapes = self.shapes | {name: array.shape for name, array in arrays.items()}
        # Only an input as short as a shape can steer sizes, so most samples share a plan.
        facts = self._facts(shapes)
        facts |= {self.signature[name].value: Fact.of(a) for name, a in arrays.items() if a.size <= 8}
        key = frozenset(given), frozenset(facts.items())
        if key not in self._plans:
            self._plans[key] = self._plan(given.keys(), shapes, facts, label)
        return self._plans[key]

    def _plan(
        self, given: Collection[str], shapes: dict[str, Shape], facts: dict[ir.Value, Fact], label: str
    ) -> list[Recipe]:
        symbols = self._bind_symbols(shapes, facts, label)
        missing = [each for name, each in self.signature.items() if each.required and name not in given]
        if not missing:
            return []
        rehearsal = Rehearsal(self.model)
        unshaped = [each for each in missing if each.name not in shapes]
        for each in unshaped:  # before inference, whose arithmetic is 64-bit
            least = [dim if isinstance(dim, int) else symbols.get(dim or "", 1) for dim in each.dims or ()]
            each.require_fit(least, "cannot generate")
        chosen, outcome = choose_shapes(rehearsal, unshaped, symbols, facts)
        shapes |= chosen
        for each in missing:
            each.require_fit(shapes[each.name], "cannot generate")
        total = sum(math.prod(shapes[each.name]) * each.dtype.itemsize for each in missing)
        require_sample_within_limit(total, f"cannot generate {listed(each.name for each in missing)}")
        fact, length = partial(rehearsal.fact, outcome=outcome), sequence_length(self.signature, shapes)
        return [
            (each, shapes[each.name], find_need(each, shapes[each.name], fact, length)) for each in missing
        ]

    def _facts(self, shapes: Mapping[str, Shape]) -> dict[ir.Value, Fact]:
        return {
            each.value: Fact(ir.DataType.from_numpy(each.dtype), shapes[name])
            for name, each in self.signature.items()
            if name in shapes and not each.sequence
        }

    def _bind_symbols(
        self, shapes: dict[str, Shape], facts: dict[ir.Value, Fact], label: str
    ) -> dict[str, int]:
        bound: dict[str, tuple[int, str]] = {}
        conflict = None
        agreed = {name: list(shape) for name, shape in shapes.items()}
        for name, shape in shapes.items():
            for axis, (dim, size) in enumerate(zip(self.signature[name].dims or (), shape, strict=False)):
                if not isinstance(dim, str):
                    continue
                if self.dims.get(dim, size) != size:
                    raise InputError(
                        f"{label}: input {name!r} has {dim}={size}, but --dim says {self.dims[dim]}"
                    )
                agreed[name][axis], first = bound.setdefault(dim, (size, name))
                if agreed[name][axis] != size:
                    conflict = (
                        f"dimension {dim!r} is {agreed[name][axis]} in {first!r} but {size} in {name!r}"
                    )
        # Exporters reuse names and runtimes do not mind, so a conflict counts only if it breaks a node.
        if conflict and (broken := (rehearsal := Rehearsal(self.model)).run(facts).broken):
            healed = rehearsal.run(self._facts({name: tuple(shape) for name, shape in agreed.items()}))
            if broken.graph is self.model.graph and healed.broken is None:
                raise InputError(f"{label}: {conflict}, which the model's {broken.op_type} cannot take")
        return {dim: size for dim, (size, _) in bound.items()} | self.dims


def sequence_length(signature: Mapping[str, Input], shapes: Mapping[str, Shape]) -> int:
    """Returns the first dynamic size after a batch axis, or failing that the first fixed one."""
    sizes = [
        (isinstance(dim, int), size)
        for name, each in signature.items()
        for dim, size in zip((each.dims or ())[1:], shapes.get(name, ())[1:], strict=False)
    ]
    return min(sizes, key=lambda pair: pair[0], default=(True, 8))[1]


def _checked_dims(dims: Mapping[str, int], signature: dict[str, Input]) -> dict[str, int]:
    symbols = sorted({dim for each in signature.values() for dim in each.dims or () if isinstance(dim, str)})
    for name, size in dims.items():
        if name not in symbols:
            raise InputError(
                f"--dim {name}: no input has such a dimension; the named ones are {listed(symbols)} "
                "(--shape sets the others)"
            )
        if not _is_size(size):
            raise InputError(f"--dim {name}={size}: must be a whole number, 0 or more")
    return {name: int(size) for name, size in dims.items()}


def _checked_shapes(shapes: Mapping[str, Sequence[int]], signature: dict[str, Input]) -> dict[str, Shape]:
    checked = {}
    for name, shape in shapes.items():
        declared = look_up(signature, name, "--shape")
        if not np.iterable(shape) or not all(map(_is_size, shape)):
            raise InputError(f"--shape {name}: sizes must be whole numbers, 0 or more, not {shape}")
        checked[name] = tuple(map(int, shape))
        declared.require_fit(checked[name], "--shape")
    return checked


def _is_size(number: object) -> bool:
    return isinstance(number, Integral) and int(number) >= 0
