"""Aligns two traces, by walking the converted model until its pairs stand.

A walk pairs generously, so it can be wrong in these ways:

- A pair is false, since the conversion moved something across it, such as a scale. Then a later site is
  wrong when it is given the original's inputs, and right when it is given the converted model's own.
- A pair is false, but by too little for that to show, as where a bias is added one node later. Then the site
  before it is another function, and together with the sites after it the same one.
- A fault is so large that its tensor was not recognised, and nothing after it was. Then putting the right
  one of the original's tensors in its place makes what follows agree again.
- A wrong tensor happens to resemble a later one of the original's. Then two sites are wrong, and with the
  tensor that has its place only one is.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site, Twin
from onnxcheck.align.flat_graph import FlatGraph, results
from onnxcheck.align.matching import Option
from onnxcheck.align.trace import Trace
from onnxcheck.align.twins import Guidance, is_same_kind, retyped_twin
from onnxcheck.align.walk import Walk

Answer = Literal["same", "different", "open"]
#: Says whether the sides of a site are the same function.
Referee = Callable[[Alignment, Site], Answer]


def align(original: Trace, converted: Trace, fixed: dict[ir.Value, Twin], referee: Referee) -> Alignment:
    """Pairs the tensors of two traces. `fixed` has the pairs of the converted model's inputs and outputs."""
    guidance, searched = Guidance(dict(fixed)), set[ir.Value]()
    walk = Walk.through(original, converted, guidance)
    for _ in range(thresholds.MAX_WALKS):
        has_learnt = (
            _doubt_false_pairs(walk.alignment, guidance)
            or _find_missed_pairs(walk, guidance, searched)
            or _pair_iterations(walk.alignment, guidance, referee)
            or _undo_false_pairs(walk, guidance, referee)
            or _undo_chance_pairs(walk, guidance, referee)
        )
        if not has_learnt:
            break
        walk = Walk.through(original, converted, guidance)
    return walk.alignment


def _doubt_false_pairs(alignment: Alignment, guidance: Guidance) -> bool:
    """Puts in doubt the pairs before a site that errs more on exact inputs than on the model's own."""
    before = len(guidance.doubted)
    for value, site in alignment.sites.items():
        if site.error <= thresholds.SITE_ROUNDING_ERROR:
            continue
        limit = max(thresholds.STANDS_OUT_FACTOR * alignment.drift(value), thresholds.SITE_ROUNDING_ERROR)
        if site.error <= limit:
            continue
        drifted = _drifted_before(alignment, site, limit)
        for each in {site, *drifted} if drifted else ():
            for inner in (x for node in each.converted.nodes for x in node.outputs if x is not value):
                guidance.doubted.setdefault(inner, limit)
    return len(guidance.doubted) > before


def _drifted_before(alignment: Alignment, site: Site, limit: float) -> set[Site]:
    """Returns the unbroken run of sites before this one whose results have drifted beyond `limit`."""
    pending, found = [site], set[Site]()
    while pending:
        for source in pending.pop().converted.inputs:
            earlier = alignment.sites.get(source)
            if earlier and earlier not in found and alignment.drift(source) > limit:
                found.add(earlier)
                pending.append(earlier)
    return found


def _pair_iterations(alignment: Alignment, guidance: Guidance, referee: Referee) -> bool:
    """Pairs what the bodies of a doubtful loop carry from one iteration to the next, by its position."""
    before, original, converted = len(guidance.fixed), alignment.original, alignment.converted
    for site in alignment.sites.values():
        was = [value for node in site.original.nodes for value in original.carried.get(node, [])]
        now = [value for node in site.converted.nodes for value in converted.carried.get(node, [])]
        if len(was) == len(now) > 0 and referee(alignment, site) != "same":
            for one, other in zip(was, now, strict=True):
                is_made = not (original.graph.is_fixed(one) or converted.graph.is_fixed(other))
                if is_made and other not in alignment.twins and is_same_kind(one, other):
                    guidance.fixed[other] = retyped_twin(one, other)
    return len(guidance.fixed) > before


def _undo_false_pairs(walk: Walk, guidance: Guidance, referee: Referee) -> bool:
    """Unpairs each tensor whose site is another function only because it ends there."""
    before, failures = set(guidance.unpaired), 0
    for value, site in walk.alignment.sites.items():
        is_free = value not in guidance.fixed and value not in guidance.unpaired
        is_outdated = any(x in guidance.unpaired and x not in before for x in site.converted.inputs)
        if not is_free or is_outdated or site.failure or referee(walk.alignment, site) != "different":
            continue
        kept = set(guidance.unpaired)
        if _agrees_without(walk, guidance, value, referee):
            failures = 0
            continue
        guidance.unpaired, failures = kept, failures + 1
        if failures == thresholds.FALSE_PAIR_MAX_FAILURES:
            break
    return guidance.unpaired != before


def _agrees_without(walk: Walk, guidance: Guidance, value: ir.Value, referee: Referee) -> bool:
    """Unpairs a tensor, and those that then differ, until every way on from it ends in a site that agrees.

    A fault that later nodes only erase stays a fault. So a later site must have differed too, or a later
    tensor must take over the twin, or find one that it lacked.
    """
    alignment, trial, graph = walk.alignment, walk.copy(), walk.alignment.converted.graph
    producer, inside, has_evidence = value.producer(), {value}, False
    assert producer is not None
    guidance.unpaired.add(value)
    trial.revisit(producer)
    readers = (node for node in graph.nodes if not inside.isdisjoint(graph.variables(node)))
    for number, node in enumerate(readers):
        if number >= thresholds.MISSED_PAIR_LOOKAHEAD:
            return False
        trial.revisit(node)
        for output in results(node):
            old, new = alignment.sites.get(output), trial.alignment.sites.get(output)
            has_evidence |= bool(old and referee(alignment, old) == "different")
            if not new:
                continue
            has_moved = not old or new.original.outputs[0] is alignment.twins[value].original
            # Without evidence it does not matter whether the site agrees, and asking takes the oracle.
            if (has_evidence or has_moved) and referee(trial.alignment, new) == "same":
                has_evidence = True
            elif output in guidance.fixed:
                return False
            else:
                guidance.unpaired.add(output)
                trial.revisit(node)
        inside.update(output for output in results(node) if output not in trial.alignment.twins)
    return has_evidence


def _undo_chance_pairs(walk: Walk, guidance: Guidance, referee: Referee) -> bool:
    """Pairs a tensor by its place and against its values, where fewer sites are then wrong."""
    alignment = walk.alignment

    def wrong(attempt: Alignment, nodes: Sequence[ir.Node]) -> int:
        sites = filter(None, (attempt.sites.get(x) for node in nodes for x in node.outputs))
        return sum(referee(attempt, site) == "different" for site in sites)

    for value, site in alignment.sites.items():
        places = [] if value in guidance.fixed else _places_skipped(walk, site)
        nodes = [site.converted.nodes[-1], *_nodes_after(alignment.converted.graph, value)] if places else []
        if (before := wrong(alignment, nodes)) < 2:
            continue
        for place in places:
            guidance.fixed[value], attempt = retyped_twin(place, value), walk.copy()
            for node in nodes:
                attempt.revisit(node)
            if wrong(attempt.alignment, nodes) < before:
                return True
        del guidance.fixed[value]
    return False


def _places_skipped(walk: Walk, site: Site) -> list[ir.Value]:
    """Returns the results with no twin of the original's nodes that read just what a site's converted ones do."""
    graph, [value] = walk.alignment.original.graph, site.converted.outputs
    read = {walk.alignment.twins[x].original for x in site.converted.inputs}
    readers = dict.fromkeys(
        node for x in site.converted.inputs for node in graph.readers[walk.alignment.twins[x].original]
    )
    places = (node.outputs[0] for node in readers if set(graph.variables(node)) == read)
    return [place for place in places if place not in walk.taken and is_same_kind(place, value)]


def _find_missed_pairs(walk: Walk, guidance: Guidance, searched: set[ir.Value]) -> bool:
    """Looks inside each site that is far off for a tensor whose twin makes the following nodes agree."""
    alignment, before = walk.alignment, len(guidance.fixed)
    for site in alignment.sites.values():
        if not _is_far_off(site) or len(site.original.nodes) < 2:
            continue
        inner = [node for node in site.converted.nodes[:-1] if node not in alignment.converted.graph.folded]
        unpaired = [x for node in inner for x in results(node) if x not in alignment.twins]
        # Eight-byte tensors are shapes and indices, which equal one another by chance.
        fresh = [x for x in unpaired if x not in searched and x.dtype and x.dtype.itemsize <= 4]
        for value in fresh[: thresholds.MISSED_PAIR_TENSORS]:
            searched.add(value)
            if twin := _proven_twin(walk, value):
                guidance.fixed[value] = twin
                break
    return len(guidance.fixed) > before


def _proven_twin(walk: Walk, value: ir.Value) -> Twin | None:
    matcher = walk.chooser.matcher
    options = [x for x in walk.chooser.options(walk.clues(value)) if matcher.is_telling(x.original)]
    ahead = _nodes_after(walk.alignment.converted.graph, value)

    def agreeing(alignment: Alignment) -> int:
        sites = filter(None, (alignment.sites.get(x) for node in ahead for x in node.outputs))
        return sum(not _is_far_off(x) and matcher.is_telling(x.original.outputs[0]) for x in sites)

    best, best_count = None, agreeing(walk.alignment)
    # After a large fault the values say little, so the nearest are tried as well as the closest.
    closest = sorted(options, key=Option.weighted_gap)[: thresholds.MISSED_PAIR_OPTIONS]
    nearest = [x for x in options if not x.view.layout][: thresholds.MISSED_PAIR_OPTIONS]
    for option in dict.fromkeys([*nearest, *closest]):
        twin = Twin(option.original, option.view)
        attempt = walk.assuming(value, twin)
        attempt.visit(ahead)
        count = agreeing(attempt.alignment)
        if count > best_count:
            best, best_count = twin, count
    return best


def _nodes_after(graph: FlatGraph, value: ir.Value) -> list[ir.Node]:
    ahead, reached = list[ir.Node](), {value}
    for node in graph.nodes:
        if len(ahead) < thresholds.MISSED_PAIR_LOOKAHEAD and not reached.isdisjoint(graph.variables(node)):
            ahead.append(node)
            reached.update(node.outputs)
    return ahead


def _is_far_off(site: Site) -> bool:
    for_type = min(thresholds.RELATED_MAX_GAP, thresholds.FAR_OFF_UNITS * site.unit)
    return site.error > max(thresholds.TWIN_MAX_GAP, for_type)
