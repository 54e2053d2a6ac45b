"""Walks the converted model until its pairs stand.

A walk pairs generously, so it can be wrong in two ways, and each shows in the values:

- A pair is false, since the conversion moved something across it, such as a scale. Then a later site is
  wrong when it is given the original's inputs, and right when it is given the converted model's own.
- A fault is so large that its tensor was not recognised, and nothing after it was. Then putting the right
  one of the original's tensors in its place makes what follows agree again.
"""

import math
from itertools import islice

import onnx_ir as ir

from onnxcheck.align.trace import Trace
from onnxcheck.align.walk import Guidance, Site, Twin, Walk
from onnxcheck.numerics.distance import distance

_MOST_WALKS = 8
_ROUNDING = 1e-5  # a smaller error says nothing about a pair
_STANDS_OUT = 4
# The search for a lost pair: tensors to try, tensors to take them for, and nodes to look ahead.
_TENSORS, _OPTIONS, _AHEAD = 12, 6, 10


def align(original: Trace, converted: Trace, fixed: dict[ir.Value, Twin]) -> Walk:
    guidance, searched = Guidance(dict(fixed)), set[ir.Value]()
    walk = Walk(original, converted, guidance).go(converted.nodes)
    for _ in range(_MOST_WALKS):
        if not (_doubt_false_pairs(walk) or _find_lost_pairs(walk, searched)):
            break
        walk = Walk(original, converted, guidance).go(converted.nodes)
    return walk


def drift(walk: Walk, value: ir.Value) -> float:
    """How far a paired tensor is from the original's when the converted model runs on its own results."""
    other, view = walk.twins[value]
    try:
        return (
            distance(walk.original[other], view.decode(walk.converted[value]))
            if value in walk.converted
            else math.inf
        )
    except ValueError:  # there it has another shape
        return math.inf


def _doubt_false_pairs(walk: Walk) -> bool:
    doubted = walk.guidance.doubted
    before = len(doubted)
    for value, site in walk.sites.items():
        if site.error <= _ROUNDING or site.error <= (
            limit := max(_STANDS_OUT * drift(walk, value), _ROUNDING)
        ):
            continue
        pending, seen = [site], {site}
        while pending:
            for source in pending.pop().converted.inputs:
                earlier = walk.sites.get(source)
                if earlier and earlier not in seen and drift(walk, source) > limit:
                    seen.add(earlier)
                    pending.append(earlier)
        for each in seen if len(seen) > 1 else ():
            for inner in (x for node in each.converted.nodes for x in node.outputs if x is not value):
                doubted.setdefault(inner, limit)
    return len(doubted) > before


def _find_lost_pairs(walk: Walk, searched: set[ir.Value]) -> bool:
    before = len(walk.guidance.fixed)
    for site in walk.sites.values():
        inner = [node for node in site.converted.nodes[:-1] if node not in walk.converted.folded]
        if not _is_far_off(site) or len(site.original.nodes) < 2:
            continue
        fresh = (
            x for node in inner for x in node.outputs if x.name and x not in searched and x not in walk.twins
        )
        for value in islice((x for x in fresh if x.dtype and x.dtype.itemsize <= 4), _TENSORS):
            searched.add(value)
            if twin := _proven_twin(walk, value):
                walk.guidance.fixed[value] = twin
                break
    return len(walk.guidance.fixed) > before


def _proven_twin(walk: Walk, value: ir.Value) -> Twin | None:
    options = [x for x in walk.options(value) if walk.likeness.is_telling(x.original)]
    ahead, reached = list[ir.Node](), {value}
    for node in walk.converted.nodes:
        if len(ahead) < _AHEAD and not reached.isdisjoint(walk.converted.variables(node)):
            ahead.append(node)
            reached.update(node.outputs)

    def agreeing(trial: Walk) -> int:
        sites = (trial.sites.get(x) for node in ahead for x in node.outputs)
        return sum(not _is_far_off(x) and walk.likeness.is_telling(x.original.outputs[0]) for x in sites if x)

    best, score = None, agreeing(walk)
    for option in sorted(options, key=lambda x: x.gap * (_STANDS_OUT if x.view.layout else 1))[:_OPTIONS]:
        twin = Twin(option.original, option.view)
        if (count := agreeing(walk.assuming(value, twin).go(ahead))) > score:
            best, score = twin, count
    return best


def _is_far_off(site: Site) -> bool:
    return site.error > max(10 * _ROUNDING, min(0.3, 64 * site.narrowed.unit))
