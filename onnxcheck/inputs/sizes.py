"""Chooses the dynamic dimensions of generated inputs: a guess, repaired until the graph accepts it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

import onnx_ir as ir

from onnxcheck.inputs.rehearsal import Fact, Outcome, Rehearsal
from onnxcheck.inputs.signature import Input, Shape
from onnxcheck.inputs.uses import find_uses

# Distinct, so that swapped axes show. Lengths divide by 4, and stay within any usual position table.
_BATCHES = (2, 3, 5, 7)
_LENGTHS = (16, 12, 20, 24, 8, 28)
# By rank and axis, for an input that meets a sliding window. Multiples of 32 survive five halvings.
_WINDOWED = {2: (2, 2048), 3: (2, 128, 256), 4: (2, 32, 64, 96), 5: (2, 8, 16, 32, 32)}
_WINDOW_OPS = {"Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool", "STFT"}
_USUAL = (2, 4, 8, 16, 28, 32, 48, 64, 96, 112, 128, 224, 256, 299, 384, 512, 640, 1024, 3000, 4096, 16000)
_PATCH_SIDES = (14, 16, 32)  # of vision transformers, whose position table fixes the number of patches
_MAX_ELEMENTS = 1 << 24  # a repair never grows the inputs past this
_MAX_WORK = 30_000  # node inferences for one search, a few seconds

Slot = tuple[str, int]  # an input's name and an axis
Sizes = dict[Slot, int]


def choose_shapes(
    rehearsal: Rehearsal, wanted: list[Input], symbols: Mapping[str, int], settled: Mapping[ir.Value, Fact]
) -> tuple[dict[str, Shape], Outcome]:
    """Shapes for `wanted`, given the sizes of some symbols and the facts of the other inputs."""
    search = _Search(rehearsal, wanted, settled)
    sizes = search.guess(symbols)
    outcome = search.rehearse(sizes)
    rehearsal.work = 0
    while (broken := outcome.broken) is not None:
        if repaired := search.repair(sizes, outcome, broken):
            sizes, outcome = repaired
        else:
            spent = rehearsal.work > _MAX_WORK or not search.groups
            rehearsal.excused.update(rehearsal.model.graph.all_nodes() if spent else [broken])
            outcome = search.rehearse(sizes)
    rehearsal.excused.clear()
    return search.shapes(sizes), outcome


@dataclass
class _Search:
    rehearsal: Rehearsal
    wanted: list[Input]
    settled: Mapping[ir.Value, Fact]

    def __post_init__(self) -> None:
        self.dims: dict[str, tuple[int | str | None, ...]] = {}
        self.windowed: set[str] = set()
        self.groups: dict[str | Slot, list[Slot]] = {}  # the free slots, by symbol
        for declared in self.wanted:
            uses = find_uses(declared.value, lambda value: self.rehearsal.fact(value, Outcome({})))
            window = next((u.node for u in uses if u.node.op_type in _WINDOW_OPS and u.index == 0), None)
            rank = 2
            if window is not None:
                self.windowed.add(declared.name)
                rank = len(self.rehearsal.fact((*window.inputs, None)[1], Outcome({})).shape or "NCHW")
            self.dims[declared.name] = (None,) * rank if declared.dims is None else declared.dims

    def guess(self, symbols: Mapping[str, int]) -> Sizes:
        sizes: Sizes = {}
        chosen: dict[str | int, int] = {}  # unnamed dimensions on the same axis start out equal
        for value, fact in self.settled.items():
            if value.shape and fact.sizes and not isinstance(value.shape[0], int):
                chosen.setdefault(0, fact.sizes[0])
        for name, dims in sorted(self.dims.items(), key=lambda item: item[0] not in self.windowed):
            for axis, dim in enumerate(dims):
                if isinstance(dim, int) or dim in symbols:
                    sizes[name, axis] = dim if isinstance(dim, int) else symbols[str(dim)]
                    continue
                self.groups.setdefault(dim or (name, axis), []).append((name, axis))
                if axis and name in self.windowed and len(dims) in _WINDOWED and dim not in chosen:
                    sizes[name, axis] = _WINDOWED[len(dims)][axis]
                    chosen.update({dim: sizes[name, axis]} if dim else {})
                    continue
                batch = "batch" in (dim or "").lower() or (axis == 0 and len(dims) > 1)
                pool = _BATCHES if batch else _LENGTHS
                unused = (size for size in pool if size not in (*chosen.values(), *symbols.values()))
                sizes[name, axis] = chosen.setdefault(dim or axis, next(unused, pool[0]))
        named = {key: size for key, size in chosen.items() if isinstance(key, str)} | dict(symbols)
        for symbol, slots in self.groups.items():
            if isinstance(symbol, str) and (total := total_length(symbol, named)):
                sizes |= dict.fromkeys(slots, total)
        for new, past, total_symbol in _attention_lengths(self.rehearsal.model.graph):
            # A prompt, since only a single sequence may add several tokens to a cache.
            if new in named and past in self.groups:
                sizes |= dict.fromkeys(self.groups.get(total_symbol, ()), named[new])
                sizes |= dict.fromkeys(self.groups[past], 0)
        return sizes

    def shapes(self, sizes: Sizes) -> dict[str, Shape]:
        return {
            name: tuple(sizes[name, axis] for axis in range(len(dims))) for name, dims in self.dims.items()
        }

    def rehearse(self, sizes: Sizes) -> Outcome:
        shapes = self.shapes(sizes)
        facts = {
            declared.value: Fact(ir.DataType.from_numpy(declared.dtype), shapes[declared.name])
            for declared in self.wanted
            if not declared.sequence and not declared.optional
        }
        return self.rehearsal.run({**self.settled, **facts})

    def repair(self, sizes: Sizes, outcome: Outcome, broken: ir.Node) -> tuple[Sizes, Outcome] | None:
        """The first change that carries the rehearsal past the broken node."""
        facts = [self.rehearsal.fact(value, outcome) for value in broken.inputs]
        last_resort = None
        for trial in self._trials(sizes, facts, _numbers_at(broken, facts)):
            if self.rehearsal.work > _MAX_WORK:
                break
            self.rehearsal.work += 1 + outcome.passed // 20  # remembered nodes are not free either
            if (result := self.rehearse(trial)).passed > outcome.passed:
                # An axis of 1 broadcasts against anything, so it runs, but exercises little.
                if _ones([self.rehearsal.fact(value, result) for value in broken.inputs]) <= _ones(facts):
                    return trial, result
                last_resort = last_resort or (trial, result)
        return last_resort

    def _trials(self, sizes: Sizes, facts: list[Fact], seen: set[int]) -> Iterator[Sizes]:
        def cost(trial: Sizes) -> tuple[int, int]:
            return sum(trial[slot] != size for slot, size in sizes.items()), self._elements(trial)

        tried = {tuple(sizes.values())}
        limit = max(_MAX_ELEMENTS, self._elements(sizes))
        for changes in self._changes(sizes, facts, seen):
            for trial in sorted((sizes | change for change in changes), key=cost):
                if (key := tuple(trial.values())) not in tried and self._elements(trial) <= limit:
                    tried.add(key)
                    yield trial

    def _changes(self, sizes: Sizes, facts: list[Fact], seen: set[int]) -> Iterator[list[Sizes]]:
        """In order of preference: sizes that the broken node suggests, then usual ones, and 1 last."""
        symbols = list(self.groups.values())
        group_of = {slot: slots for slots in symbols for slot in slots}
        # Height and width often have to move together, as do the operands of one Concat.
        planes = [[slot for slot in group_of if slot[0] == name and slot[1]][-2:] for name in self.dims]
        axes = [[slot for slot in group_of if slot[1] == axis] for axis in sorted({a for _, a in group_of})]
        joint = [[tied for slot in slots for tied in group_of[slot]] for slots in planes + axes if slots]

        def setting(groups: list[list[Slot]], choices: Callable[[int], Iterable[int]]) -> list[Sizes]:
            return [dict.fromkeys(slots, n) for slots in groups for n in choices(sizes[slots[0]]) if n > 1]

        def related(size: int) -> set[int]:
            pairs = list(permutations(seen, 2))
            scaled = {size * a // b for a, b in pairs if size * a % b == 0}
            return scaled | {size + a - b for a, b in pairs} | {a * b for a, b in pairs}

        def square(slots: list[Slot]) -> list[Sizes]:
            sides = {math.isqrt(abs(area)) for area in related(math.prod(sizes[slot] for slot in slots))}
            sides |= {math.isqrt(patches) * side for patches in seen for side in _PATCH_SIDES}
            return setting([[tied for slot in slots for tied in group_of[slot]]], lambda _: sides)

        def copying(shape: Shape, names: Collection[str]) -> Sizes:
            ends = {slot: slot[1] - len(self.dims[slot[0]]) for slot in group_of if slot[0] in names}
            return {t: shape[end] for slot, end in ends.items() if -end <= len(shape) for t in group_of[slot]}

        yield setting(symbols + joint, lambda _: seen)
        yield [change for slots in planes if len(slots) == 2 for change in square(slots)]
        yield setting(symbols, related)
        shapes = [fact.sizes for fact in facts if fact.sizes and all(fact.sizes)]
        yield [copying(shape, names) for shape in shapes for names in [self.dims, *([n] for n in self.dims)]]
        yield setting(symbols + joint, lambda _: _USUAL)
        # An exporter can give one name to dimensions that must differ.
        yield setting([[slot] for slots in symbols if len(slots) < 5 for slot in slots], lambda _: seen)
        yield [dict.fromkeys(slots, 1) for slots in symbols + joint]

    def _elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes(sizes).values()))


def _attention_lengths(graph: ir.Graph) -> Iterator[tuple[str, str, str]]:
    """The symbols for the new, the cached and all tokens of each GroupQueryAttention whose cache grows."""
    for node in (node for node in graph if node.op_type == "GroupQueryAttention" and len(node.outputs) > 1):
        axes = (node.inputs[0], 1), (node.inputs[3], 2), (node.outputs[1], 2)
        new, past, total = (
            str(x.shape[at]) if x and len(x.shape or ()) > at and x.shape else "" for x, at in axes
        )
        if total not in ("", past):
            yield new, past, total


def _ones(facts: list[Fact]) -> int:
    return sum((fact.shape or ()).count(1) for fact in facts)


def _numbers_at(node: ir.Node, facts: list[Fact]) -> set[int]:
    """The sizes of a node's inputs, and those that its shape operands and attributes name."""
    numbers = {size for fact in facts for size in fact.shape or ()}
    numbers |= {each.as_int() for each in node.attributes.values() if each.type == ir.AttributeType.INT}
    for array in (fact.array for fact in facts):
        if array is not None and array.dtype.kind == "i" and array.size <= 8:
            numbers |= {*array.ravel().tolist(), math.prod(filter(None, array.ravel().tolist()))}
    return {abs(number) for number in numbers if number}


def total_length(symbol: str, named: Mapping[str, int]) -> int | None:
    """A decoder's mask covers cached and new tokens. Contrib attention ops hide this from inference."""
    parts = {name: size for name, size in named.items() if "+" not in name and "total" not in name}
    past = [size for name, size in parts.items() if "past" in name]
    new = [size for name, size in parts.items() if "past" not in name and "seq" in name]
    return past[0] + new[0] if symbol not in parts and past and new else None
