"""The fewest nodes to keep in float, found by running the converted model with the original's in their place."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from functools import cache

import onnx_ir as ir

from onnxcheck.align.control_flow import own_name
from onnxcheck.align.trace import draws
from onnxcheck.align.walk import Site, Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.worker import Failure
from onnxcheck.findings import Remedy
from onnxcheck.jobs.compare.goal import Yardstick

Names = tuple[str, ...]

# Quantising again rounds differently after the first change, which moves the error by a few per cent.
_HEADROOM = 0.92
_MOST_REMOVALS = 16  # tried, once a list is found


class Hybrid:
    """The converted model on one sample, site by site. It needs no tensor from the walk's store."""

    def __init__(self, walk: Walk, yardstick: Yardstick, outputs: Mapping[str, ir.Value]) -> None:
        self._walk, self._yardstick, self._outputs = walk, yardstick, outputs
        self.sites = {x: span for x, span in walk.sites.items() if x.producer() not in walk.converted.loops}
        random = [value for value, span in self.sites.items() if draws(span.converted.nodes[-1])]
        self._given = {value: walk.given(value) for value in (*walk.converted.inputs.values(), *random)}
        self._inputs = {value: walk.original[value] for value in walk.original.inputs.values()}
        self.names = {span: names_to_keep(span) for span in self.sites.values()}
        self.readers: dict[ir.Value, list[Site]] = defaultdict(list)
        for span in self.sites.values():
            for value in span.converted.inputs:
                self.readers[value].append(span)

    def error(self, kept: Collection[Names]) -> float:
        try:
            return self._yardstick.error(self._run(kept))
        except ValueError:  # a tensor changed its shape, and no longer fits its layout
            return math.inf

    def _run(self, kept: Collection[Names]) -> dict[str, Value]:
        walk, values, exact = self._walk, dict(self._given), dict(self._inputs)
        wanted = {x for span, names in self.names.items() if names in kept for x in span.original.inputs}
        for value, span in self.sites.items():
            result: list[Value] | Failure = [values.get(value)]
            if is_kept := self.names[span] in kept and value not in self._given:
                result = walk.original.run(span.original, exact.__getitem__, keep=True)
            elif value not in self._given:
                result = walk.converted.run(span.converted, values.__getitem__, keep=True)
            if isinstance(result, Failure):
                return {}
            values[value] = span.view.encode(result[0]) if is_kept else result[0]
            precise = result[0] if is_kept else None
            # A quantiser gives a tensor codes as long as any quantised node makes or reads it.
            grid, readers = span.view.grid, self.readers[value]
            if is_kept and grid and any(x.narrowed and self.names[x] not in kept for x in readers):
                precise = grid.values(grid.codes(result[0])).astype(result[0].dtype)
                values[value] = span.view.encode(precise)
            if (other := span.original.outputs[0]) in wanted:
                exact[other] = span.view.decode(values[value]) if precise is None else precise
            for source in span.converted.inputs:
                if self.readers[source][-1] is span and source not in self._outputs.values():
                    del values[source]
        return {
            name: walk.twins[x].view.decode(values[x]) for name, x in self._outputs.items() if x in values
        }


def names_to_keep(span: Site) -> Names:
    """As a converter knows the site's nodes. ONNX Runtime's quantiser first turns a Gemm into NAME_MatMul."""
    floats = [
        node for node in span.original.nodes if any(_is_float(x) for x in (*node.inputs, *node.outputs))
    ]
    names = [own_name(node) for node in floats if own_name(node) and node.op_type != "Shape"]
    renamed = [f"{own_name(node)}_MatMul" for node in floats if node.op_type == "Gemm"]
    names += [name for name in renamed if any(own_name(x).startswith(name) for x in span.converted.nodes)]
    return tuple(dict.fromkeys(names)) if span.narrowed else ()


def find_remedy(
    hybrids: Sequence[Hybrid], impacts: Mapping[Names, float], budget: float, tell: Callable[[], None]
) -> Remedy | None:
    ranked = _ranked(hybrids, impacts)

    @cache
    def error(kept: tuple[Names, ...], limit: float) -> float:
        tell()
        worst = 0.0
        for hybrid in hybrids:
            if (worst := max(worst, hybrid.error(set(kept)))) > limit:
                break
        return worst

    for limit in (_HEADROOM * budget, budget):
        count = bisect_left(range(len(ranked) + 1), True, 1, key=lambda n: error(ranked[:n], limit) <= limit)
        if count > len(ranked):
            continue
        kept = ranked[:count]
        for site in kept[-2::-1][:_MOST_REMOVALS]:
            if error(fewer := tuple(each for each in kept if each != site), limit) <= limit:
                kept = fewer
        nodes = list(dict.fromkeys(name for site in kept for name in site))
        return Remedy(nodes=nodes, relative_error=error(kept, limit))
    return None


def vetted(remedy: Remedy | None, hybrid: Hybrid, known: Set[str]) -> tuple[Remedy | None, str]:
    """The remedy, if a converter can follow it, and what the user must know. `known` are the nodes' own names."""
    if remedy is None:
        return None, "keeping nodes in float does not meet --max-error"
    if any(known.isdisjoint((name, name.removesuffix("_MatMul"))) for name in remedy.nodes):
        return None, (
            "keeping nodes in float would meet --max-error, but a converter finds nodes by name, and these "
            "have none: name the original's nodes, inline its functions, and convert it again"
        )
    if any(span.narrowed and not span.narrowed.is_quantized for span in hybrid.sites.values()):
        return remedy, (
            "the remedy holds only if no Cast is left between kept nodes. ONNX Runtime's "
            "OnnxModel.convert_float_to_float16 removes those; its plain function of that name does not"
        )
    return remedy, ""


def _ranked(hybrids: Sequence[Hybrid], impacts: Mapping[Names, float]) -> tuple[Names, ...]:
    """By impact. A site whose result has codes is followed by its readers, which would keep it so."""
    groups: dict[Names, list[Names]] = defaultdict(list)
    for hybrid in hybrids:
        for value, span in hybrid.sites.items():
            groups[hybrid.names[span]] += [hybrid.names[x] for x in hybrid.readers[value] if span.view.grid]
    order = sorted(groups, key=lambda site: -impacts.get(site, 0))
    return tuple(dict.fromkeys(each for site in order for each in (site, *groups[site]) if each))


def _is_float(value: ir.Value | None) -> bool:
    return bool(value and value.dtype and value.dtype.is_floating_point())
