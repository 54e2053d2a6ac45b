"""Chooses the dynamic dimensions of generated inputs: a guess, repaired until the graph accepts it."""

import math
from collections.abc import Iterator, Mapping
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
        if repaired := search.repair(sizes, outcome):
            sizes, outcome = repaired
        else:
            rehearsal.excused.add(broken)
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
                unused = (size for size in pool if size not in chosen.values())
                sizes[name, axis] = chosen.setdefault(dim or axis, next(unused, pool[0]))
        named = {key: size for key, size in chosen.items() if isinstance(key, str)} | dict(symbols)
        for symbol, slots in self.groups.items():
            if isinstance(symbol, str) and (total := _total_length(symbol, named)):
                sizes |= dict.fromkeys(slots, total)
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

    def repair(self, sizes: Sizes, outcome: Outcome) -> tuple[Sizes, Outcome] | None:
        """The first change that carries the rehearsal past the broken node."""
        for trial in self._changes(sizes, outcome):
            if self.rehearsal.work > _MAX_WORK:
                break
            self.rehearsal.work += 1 + outcome.passed // 50  # a remembered node costs about a fiftieth
            if (result := self.rehearse(trial)).passed > outcome.passed:
                return trial, result
        return None

    def _changes(self, sizes: Sizes, outcome: Outcome) -> Iterator[Sizes]:
        """Sizes that the broken node suggests come before usual ones, small before large, and 1 last."""
        assert outcome.broken is not None
        facts = [self.rehearsal.fact(value, outcome) for value in outcome.broken.inputs]
        seen = {size for fact in facts for size in fact.shape or () if size}
        for array in (fact.array for fact in facts):
            if array is not None and array.dtype.kind == "i" and array.size <= 8:
                seen |= {
                    abs(size) for size in [*array.ravel().tolist(), math.prod(array.ravel().tolist())] if size
                }
        pairs = list(permutations(seen, 2))
        by_symbol = list(self.groups.values())
        free = [slot for slots in by_symbol for slot in slots]
        # Height and width often have to move together, as do the operands of one Concat.
        together = [[slot for slot in free if slot[0] == name and slot[1]][-2:] for name in self.dims]
        together += [[slot for slot in free if slot[1] == axis] for axis in sorted({a for _, a in free})]
        together = [
            [s for group in by_symbol if set(group) & set(slots) for s in group] for slots in together
        ]

        def related(size: int) -> set[int]:
            scaled = {size * a // b for a, b in pairs if size * a % b == 0}
            return scaled | {size + a - b for a, b in pairs} | {size * a for a in seen}

        tiers = [
            [(slots, size) for slots in by_symbol + together for size in seen],
            [(slots, size) for slots in by_symbol for size in related(sizes[slots[0]])],
            [(slots, size) for slots in by_symbol + together for size in _USUAL],
            [
                (slots, math.isqrt(abs(size)))
                for slots in together
                if slots
                for size in related(self._area(sizes, slots))
            ],
            # An exporter can give one name to dimensions that must differ.
            [([slot], size) for slots in by_symbol if 1 < len(slots) < 5 for slot in slots for size in seen],
        ]
        tiers = [[(slots, size) for slots, size in tier if size > 1] for tier in tiers]
        tried = {tuple(sizes.values())}
        limit = max(_MAX_ELEMENTS, self._elements(sizes))
        for tier in [*tiers, [(slots, 1) for slots in by_symbol + together]]:
            for trial in sorted((sizes | dict.fromkeys(*change) for change in tier), key=self._elements):
                if (key := tuple(trial.values())) not in tried and self._elements(trial) <= limit:
                    tried.add(key)
                    yield trial

    def _elements(self, sizes: Sizes) -> int:
        return sum(map(math.prod, self.shapes(sizes).values()))

    @staticmethod
    def _area(sizes: Sizes, slots: list[Slot]) -> int:
        return max(sizes[slots[0]] * sizes[slots[-1]], 1)


def _total_length(symbol: str, named: Mapping[str, int]) -> int | None:
    """A decoder's mask covers cached and new tokens. Contrib attention ops hide this from inference."""
    parts = {name: size for name, size in named.items() if "+" not in name and "total" not in name}
    past = [size for name, size in parts.items() if "past" in name]
    new = [size for name, size in parts.items() if "past" not in name and "seq" in name]
    return past[0] + new[0] if symbol not in parts and past and new else None
