"""Proposes trials whose values have a pattern that random ones never have, where an op could trip over it."""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxcheck.inputs.needs import Need
from onnxcheck.inputs.rehearsal import Fact
from onnxcheck.inputs.uses import find_uses
from onnxcheck.numerics.dtypes import Array, is_integer
from onnxcheck.numerics.interval import span
from onnxcheck.search.edges import COMPARISONS
from onnxcheck.search.space import InputSpace
from onnxcheck.search.trial import Strain, Trial, typical

Change = Callable[[Array], Array]

# Parts of the names of the ops that each pattern is for, so that fused and quantised forms count too.
_DIVIDING = ("Norm", "Div", "Reciprocal", "Sqrt", "Log", "Pow", "ReduceL2", "DynamicQuantize", "LRN")
_GROWING = (
    *(
        "Exp",
        "Soft",
        "Sigmoid",
        "Tanh",
        "Gelu",
        "Erf",
        "Elu",
        "Celu",
        "Selu",
        "Mish",
        "Swish",
        "Sinh",
        "Cosh",
    ),
    *("Attention", "RNN", "GRU", "LSTM", "SVM", "LinearClassifier", "Norm"),
)
_CHOOSING = ("Max", "Min", "TopK", "Hardmax", "Unique", "Round", "Floor", "Ceil", "Sign", "Mod", *COMPARISONS)
_ROUTING_NAN = ("Imputer", "IsNaN")
_UNRELATED = {"BatchNormalization", "Expand"}  # whose names only happen to match
_INDEXING = (
    "Gather",
    "GatherElements",
    "GatherND",
    "OneHot",
    "Unique",
    "Scatter",
    "ScatterElements",
    "ScatterND",
)


class Patterns:
    """The patterns for a set of ops. With `always`, as for a narrow type, both scales are tried whatever the ops."""

    def __init__(self, space: InputSpace, op_types: Set[str], *, always: bool) -> None:
        self._space, self._op_types, self._always = space, op_types - _UNRELATED, always

    def directions(self) -> list[int]:
        """Returns 1 if large scales are worth trying, and -1 if small ones are."""
        return [way for way, ops in ((1, _GROWING), (-1, _DIVIDING)) if self._always or self._has(ops)]

    def scaled(self, start: Trial, exponent: int) -> Trial | None:
        """Returns a trial whose floats are 2 ** exponent times as large."""
        factor = 2.0**exponent
        return self._floats(
            start, lambda x: x * factor, f"values {factor:g} times as large", Strain.EXAGGERATED
        )

    def of_structure(self, start: Trial) -> Iterator[Trial]:
        """Yields the trials with other masks and indices, and those without an optional input."""
        yield from self._absent(start)
        yield from self._masks(start)
        yield from self._indices(start)

    def of_floats(self, start: Trial) -> Iterator[Trial]:
        """Yields the trials at the usual scale. A single odd row comes first, since it is the easier to explain."""
        changes: list[tuple[Change, str, Strain]] = []
        if self._has(_DIVIDING):
            changes += [(_in_first_row(_constant), "one constant row", Strain.DEGENERATE)]
            changes += [(_in_first_row(np.zeros_like), "one row of zeros", Strain.DEGENERATE)]
            changes += [(_constant, "constant values", Strain.DEGENERATE)]
        if self._has(_DIVIDING) or self._has(_CHOOSING):
            changes += [(np.zeros_like, "zeros", Strain.DEGENERATE)]
        if self._has(_CHOOSING):
            changes += [(_tied, "tied values", Strain.DEGENERATE)]
            changes += [(lambda x: -np.abs(x), "negative values", Strain.EXAGGERATED)]
            changes += [(np.abs, "positive values", Strain.EXAGGERATED)]
        if self._graph_has(_ROUTING_NAN):
            changes += [(self._with_missing, "missing values", Strain.DEGENERATE)]
        if self._graph_has(("IsInf",)):
            yield from self._with_infinities(start)
        yield from filter(None, (self._floats(start, *change) for change in changes))

    def _has(self, parts: tuple[str, ...]) -> bool:
        """Tells whether the models may have one of these ops."""
        return self._graph_has(parts)

    def _graph_has(self, parts: tuple[str, ...]) -> bool:
        return any(part in op_type for op_type in self._op_types for part in parts)

    @np.errstate(all="ignore")
    def _floats(self, start: Trial, change: Change, step: str, strain: Strain) -> Trial | None:
        inputs = {}
        for name, need in self._space.free_floats(start.feeds).items():
            before = start.feeds[name]
            after = np.asarray(change(before.astype(np.float64))).astype(before.dtype)
            is_new = not np.array_equal(before, after, equal_nan=True)
            if is_new and suits(after, need) and np.isinf(after).sum() <= np.isinf(before).sum():
                inputs[name] = after
        inputs = {
            name: x
            for name, x in inputs.items()
            if self._space.has_room_for(start.feeds | {name: x}, start.feeds)
        }
        return start.changed(inputs, step, strain) if inputs else None

    def _with_missing(self, x: Array) -> Array:
        missing = np.asarray(self._space.rng.random(x.shape) < 0.25)
        missing[(0,) * (x.ndim - 1)] = True
        return np.where(missing, math.nan, x)

    def _with_infinities(self, start: Trial) -> Iterator[Trial]:
        free = self._space.free_floats(start.feeds)
        inputs = {name: start.feeds[name].copy() for name, need in free.items() if need is None}
        for data in inputs.values():
            data.flat[[0, -1]] = -math.inf, math.inf
        if inputs and self._space.has_room_for(start.feeds | inputs, start.feeds):
            yield start.changed(inputs, "infinite values", Strain.DEGENERATE)

    def _absent(self, start: Trial) -> Iterator[Trial]:
        for name, declared in self._space.signature.items():
            if declared.optional and start.feeds.get(name) is not None:
                yield start.changed({name: None}, f"no {name}")

    def _masks(self, start: Trial) -> Iterator[Trial]:
        needs = self._space.needs(start.feeds).items()
        masks = {name: x.pattern == "mask" for name, x in needs if x and x.is_a_mask}
        masks = {name: keeps for name, keeps in masks.items() if start.feeds[name].shape[-1:] > (1,)}

        def padded(name: str, way: int) -> Array:
            mask = start.feeds[name]
            rows = np.arange(mask.size // mask.shape[-1]).reshape(*mask.shape[:-1], 1)
            kept = np.arange(mask.shape[-1]) < np.maximum(3 * mask.shape[-1] // 4 - rows, 1)
            return np.ascontiguousarray(kept[..., ::way] == masks[name]).astype(mask.dtype)

        for way, end in ((1, "end"), (-1, "start")) if masks else ():
            trial = start.changed({name: padded(name, way) for name in masks}, f"masks padded at the {end}")
            yield replace(trial, mask=next((name for name, keeps in masks.items() if keeps), None))
        if masks:
            yield start.changed({x: np.full_like(start.feeds[x], masks[x]) for x in masks}, "no padding")

    def _indices(self, start: Trial) -> Iterator[Trial]:
        if not self._has(_INDEXING):
            return
        needs = {
            name: need
            for name, need in self._space.needs(start.feeds).items()
            if is_integer(start.feeds[name].dtype) and start.feeds[name].size > 1
            if self._may_repeat(self._space.signature[name].value, need)
        }
        if needs:
            repeated = {name: np.full_like(start.feeds[name], start.feeds[name].flat[0]) for name in needs}
            # A race between repeated writes shows only in the many runs that judging gives them.
            yield start.changed(repeated, "repeated indices", is_decisive=self._graph_has(("Scatter",)))
        if ends := {name: x.high for name, x in needs.items() if x and x.low == 0 < x.high < math.inf}:
            inputs = {name: start.feeds[name].copy() for name in ends}
            for name, last in ends.items():
                inputs[name].flat[[0, -1]] = 0, min(last, span(inputs[name].dtype)[1])
            yield start.changed(inputs, "the first and the last index")

    @staticmethod
    def _may_repeat(value: ir.Value, need: Need | None) -> bool:
        """Tells whether an input is indices, and ONNX says what it means if they repeat."""
        if need and (need.exact is not None or need.pattern not in ("random", "distinct")):
            return False
        readers = [use.node for use in find_uses(value, lambda _: Fact())]
        writers = [
            node for node in readers if node.op_type.startswith("Scatter") or node.op_type == "MaxUnpool"
        ]
        if any(node.attributes.get_string("reduction", "none") == "none" for node in writers):
            return False
        return any(node.op_type in _INDEXING for node in readers)


def suits(data: Array, need: Need | None) -> bool:
    """Tells whether values keep what an op needs of them: a range, or else a sign."""
    if need is None:
        return True
    if math.isfinite(need.low) and math.isfinite(need.high):
        return not ((data < need.low) | (data > need.high)).any()
    return not ((need.low > 0 and (data <= 0).any()) or (need.high < 0 and (data >= 0).any()))


def _constant(x: Array) -> Array:
    """Small, so that no sum overflows, and a power of two, so that a mean is exact."""
    return np.full_like(x, typical(x) / 8)


def _tied(x: Array) -> Array:
    step = typical(x) / 2
    return np.round(x / step) * step


def _in_first_row(change: Change) -> Change:
    def changed(x: Array) -> Array:
        if x.ndim < 2 or x.size == x.shape[-1]:
            return x
        result = x.copy()
        result[(0,) * (x.ndim - 1)] = change(x)[(0,) * (x.ndim - 1)]
        return result

    return changed
