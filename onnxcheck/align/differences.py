"""Lists the differences in a site that its results, though they agree, say nothing about.

Smooth functions that agree on random values agree on all, so most rewrites are settled by one sample. These
are not:

| difference | it takes a sample |
|---|---|
| an edge that only one side has (`search/edges.py`) | with values on each side of it, as far as they can occur |
| a node that only one side has, and that changed nothing | on which it changes something |
| a changed row of a table | that looks the row up |
| a changed setting | of another size, if sizes are free; for an op that decides, none is enough |
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site, own_names
from onnxcheck.align.changes import changes, settings_changed
from onnxcheck.align.constants import rounding_in
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.narrowing import CONVERTERS
from onnxcheck.align.trace import Trace
from onnxcheck.align.views import may_be_float
from onnxcheck.graph.meaning import op_of
from onnxcheck.graph.region import Region, name_of, subgraphs
from onnxcheck.numerics.distance import identical
from onnxcheck.numerics.dtypes import Array, is_float_tensor
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.search.conditions import Altered, Condition, Within
from onnxcheck.search.edges import Edge, edges_of
from onnxcheck.search.flow import value_sources
from onnxcheck.search.limits import has_limit
from onnxcheck.search.ranges import Ranges, constant_of, operand

_DECIDING = (
    *("ArgMax", "ArgMin", "IsInf", "Mod", "NonMaxSuppression", "OneHot", "ScatterElements", "ScatterND"),
    *("StringNormalizer", "TfIdfVectorizer", "TopK", "Unique"),
)
_SHOWN_CHANGES = 2
_SETTING_ELEMENTS = 1024  # a site with a larger constant has its attributes compared, and no constants
_MOST_ROWS = 4


@dataclass(frozen=True, eq=False)
class Difference:
    """A change, and a sample that would exercise it."""

    change: str
    lacking: str  # completes "no sample ..."
    nodes: tuple[str, ...]  # the original's
    side: int = 0  # the model whose tensors the condition reads
    condition: Condition | None = None
    needs_sizes: bool = False  # in place of a condition: a second size of each free axis

    @property
    def key(self) -> tuple[object, ...]:
        """What identifies it across samples."""
        return self.lacking, self.nodes, self.side, *(self.condition.tensors if self.condition else ())


class _Model:
    """What the graph of one model proves, whatever the sample."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self.ranges = model, Ranges()

    @cached_property
    def _nodes(self) -> dict[str, ir.Node]:
        return {name_of(node): node for node in self._model.graph.all_nodes()}

    @cached_property
    def sources(self) -> dict[ir.Value, frozenset[str]]:
        """For each tensor, the inputs on whose values it depends."""
        return value_sources(self._model)

    def working(self, trace: Trace, region: Region) -> dict[ir.Node, ir.Node]:
        """Returns the model's own node for each of a site's that reads a variable."""
        ran = (node for node in region.nodes if node not in trace.graph.folded)
        own = {node: self._nodes.get(own_name(node)) for node in ran}
        return {node: x for node, x in own.items() if x and x.op_type == node.op_type}


class DifferenceFinder:
    """Finds the differences in the sites of one pair of models."""

    def __init__(self, original: ir.Model, converted: ir.Model) -> None:
        self._models = _Model(original), _Model(converted)

    def in_sites(self, alignment: Alignment, sites: Sequence[Site]) -> Iterator[tuple[Site, Difference]]:
        """Yields the differences in sites that have passed. Their conditions may be met already."""
        traces = alignment.original, alignment.converted
        nodes = {
            site: [
                self._models[side].working(traces[side], x)
                for side, x in enumerate((site.original, site.converted))
            ]
            for site in sites
            if not (site.copied or site.failure)
        }
        in_a_site = (
            region for x in alignment.sites.values() for region in enumerate((x.original, x.converted))
        )
        aligned = {(side, name) for side, region in in_a_site for name in own_names(region)}
        # Where values are equal by chance, a node can land in the site beside that of its counterpart.
        beside = defaultdict[Site, list[Site]](list)
        for site in nodes:
            for before in filter(nodes.__contains__, map(alignment.sites.get, site.converted.inputs)):
                assert before is not None
                beside[site].append(before)
                beside[before].append(site)
        for site, both in nodes.items():
            found = list(_of_rows(site, both))
            for side in (0, 1):
                own, others = both[side], list(both[1 - side].values())
                strays = [
                    node for x in beside[site] for node in _unmatched(nodes[x][1 - side], nodes[x][side])
                ]
                found += self._of_edges(site, side, list(own.values()), others, strays)
                found += self._of_idle_nodes(site, side, traces[side], own, [*others, *strays])
                found += self._of_bodies(site, side, both, aligned)
            yield from ((site, each) for each in (*found, *_of_settings(alignment, site, both)))

    def described(self, alignment: Alignment, site: Site, difference: Difference) -> str:
        """Returns what changed in the site, which takes longer to tell than that something did."""
        found = [x.description for x in changes(alignment, site, is_wrong=False) if x.kind != "weight"]
        return "; ".join(found[:_SHOWN_CHANGES]) or difference.change

    def _of_bodies(
        self, site: Site, side: int, nodes: Sequence[dict[ir.Node, ir.Node]], aligned: Set[tuple[int, str]]
    ) -> Iterator[Difference]:
        """Yields the edges in a loop's body that are in no site of their own, as those on its counter are."""

        def inner(side: int) -> list[ir.Node]:
            bodies = (body for node in nodes[side].values() for body in subgraphs(node))
            return [x for body in bodies for x in body.all_nodes() if (side, name_of(x)) not in aligned]

        return self._of_edges(site, side, inner(side), inner(1 - side), [])

    def _of_edges(
        self,
        site: Site,
        side: int,
        own: Sequence[ir.Node],
        others: Sequence[ir.Node],
        strays: Sequence[ir.Node],
    ) -> Iterator[Difference]:
        model, names = self._models[side], tuple(site.node_names)
        theirs = [edge for node in others for edge in edges_of(node)]
        theirs += [edge for node in strays for edge in edges_of(node) if edge.kind in ("epsilon", "floor")]
        unit = thresholds.CONSTANT_MAX_UNITS * max(
            site.unit * (not site.narrowed.is_quantized), unit_roundoff(np.float32)
        )
        for edge in (edge for node in own for edge in edges_of(node)):
            if any(
                _is_same_edge(edge, other, unit, is_narrow=bool(site.unit)) for other in theirs
            ) or _is_taken_over(edge, site, others):
                continue
            if not model.sources.get(edge.tensor):  # it is about sizes, which have their own trials
                continue
            change, subject = (
                f"the nodes around {edge.node.op_type} changed",
                f"in which the input of {edge.node.op_type}",
            )
            conditions = edge.sides(name_of(edge.tensor), model.ranges[edge.tensor])
            for words, condition in (conditions | _between(edge, theirs)).items():
                yield Difference(change, f"{subject} {words}", names, side, condition)

    def _of_idle_nodes(
        self, site: Site, side: int, trace: Trace, own: dict[ir.Node, ir.Node], others: Sequence[ir.Node]
    ) -> Iterator[Difference]:
        extra = Counter(map(op_of, own)) - Counter(map(op_of, others))
        for ran, node in own.items():
            if op_of(node) not in extra or node.op_type in ("Identity", "Dropout", *CONVERTERS):
                continue
            source = _passed_through(trace, ran)
            if source is None or edges_of(node):
                continue
            change = f"{node.op_type} was {'added' if side else 'dropped'}"
            tensor, names = node.inputs[ran.inputs.index(source)], tuple(site.node_names)
            assert tensor is not None
            steering = (x for x in node.inputs if x and x is not tensor)
            is_free = not _is_static(tensor)
            if any(map(self._models[side].sources.get, steering)) or (is_free and has_limit(node)):
                condition = Altered(name_of(tensor), name_of(node.outputs[0]))
                yield Difference(change, f"in which {node.op_type} changes its input", names, side, condition)
            elif is_free and not _is_neutral_arithmetic(node):
                yield Difference(change, "of another size", names, needs_sizes=True)


def _unmatched(nodes: dict[ir.Node, ir.Node], others: dict[ir.Node, ir.Node]) -> list[ir.Node]:
    """Returns the nodes of one side of a site whose op it has more often than the other side."""
    extra = Counter(map(op_of, nodes)) - Counter(map(op_of, others))
    return [node for node in nodes.values() if op_of(node) in extra and not has_limit(node)]


def _of_settings(
    alignment: Alignment, site: Site, nodes: Sequence[dict[ir.Node, ir.Node]]
) -> Iterator[Difference]:
    before, after = (
        [x for x in each.values() if x.op_type not in ("Identity", *CONVERTERS)] for each in nodes
    )
    if list(map(op_of, before)) != list(map(op_of, after)):
        return
    decides = any(node.op_type in _DECIDING or node.domain == "ai.onnx.ml" for node in before)
    is_free = not all(_is_static(node.inputs[0]) for node in before if node.inputs)
    constants = [x.const_value for x in site.original.constants if x.const_value is not None]
    has_floats = any(x.dtype.is_floating_point() for x in constants)
    # In a site of several nodes, or of a narrow type, floats change for good reasons.
    with_constants = not has_floats or (len(before) == 1 and not site.narrowed)
    with_constants &= all(x.size <= _SETTING_ELEMENTS for x in constants)
    for kind, description in settings_changed(alignment, site, with_constants=with_constants):
        if decides or (kind == "constant" and has_floats and not any(map(edges_of, before))):
            yield Difference(description, "on which that matters", tuple(site.node_names))
        elif is_free and (kind == "attribute" or not (kind == "weight" or has_floats)):
            yield Difference(description, "of another size", tuple(site.node_names), needs_sizes=True)


def _of_rows(site: Site, nodes: Sequence[dict[ir.Node, ir.Node]]) -> Iterator[Difference]:
    lookups = [[node for node in each.values() if node.op_type == "Gather"] for each in nodes]
    if [len(each) for each in lookups] != [1, 1]:
        return
    (original,), (converted,) = lookups
    if site.narrowed.is_quantized and may_be_float(original.outputs[0]):
        return
    was, now, indices = constant_of(original.inputs[0]), constant_of(converted.inputs[0]), original.inputs[1]
    if was is None or now is None or indices is None or was.shape != now.shape or not was.size:
        return
    if is_float_tensor(was) != is_float_tensor(now):
        return
    changed = np.moveaxis(_beyond_rounding(was, now), original.attributes.get_int("axis", 0), 0)
    rows = np.flatnonzero(changed.reshape(len(changed), -1).any(axis=1))
    if rows.size < len(changed) / 2:  # else it is a rounding or a fold, and any sample has met some
        for row in rows[:_MOST_ROWS].tolist():
            condition = Within(name_of(indices), 0, 0, np.array(row))
            change = f"row {row} of Gather's table changed"
            yield Difference(change, f"that looks up row {row}", tuple(site.node_names), 0, condition)


@np.errstate(all="ignore")
def _beyond_rounding(was: Array, now: Array) -> Array:
    """Marks the elements of a constant that have changed by more than its new type explains."""
    changed: Array = was.astype(now.dtype) != now
    if is_float_tensor(now) and now.dtype != was.dtype:
        right = was[changed].astype(np.float64)
        changed[changed] = np.abs(now[changed].astype(np.float64) - right) > rounding_in(now.dtype, right)
    return changed


def _is_same_edge(one: Edge, other: Edge, unit: float, *, is_narrow: bool) -> bool:
    if {one.kind, other.kind} <= {"epsilon", "floor"}:  # a fused normalisation has the same term inside
        first, second = (x.at.astype(float) ** (1 + (x.kind == "floor")) for x in (one, other))
        # A narrow type has few bits for so small a number.
        return bool(np.allclose(first, second, thresholds.EDGE_MARGIN if is_narrow else unit, 0))

    if one.rule != other.rule or one.at.size != other.at.size:
        return False
    return bool(np.allclose(one.at.astype(float).ravel(), other.at.astype(float).ravel(), unit, 0))


def _is_taken_over(edge: Edge, site: Site, others: Sequence[ir.Node]) -> bool:
    """Tells whether a fused activation or the range of a quantiser's codes has the same edge."""
    for node in others:
        if node.attributes.get_string("activation") == edge.node.op_type:
            settings = node.attributes.get_floats("activation_params") or ()
            return edge.node.op_type != "Clip" or edge.at.item() in settings
    if not (site.narrowed.is_quantized and edge.kind in ("bend", "jump")):
        return False
    if edge.node.op_type == "Round" or not (grid := site.view.grid):
        return edge.node.op_type == "Round"
    low, high = grid.range
    return not ((edge.at > low + abs(grid.scale)) & (edge.at < high - abs(grid.scale))).any()


def _between(edge: Edge, others: Sequence[Edge]) -> dict[str, Condition]:
    """Returns the condition that a value lies between a threshold and the one that took its place."""
    alike = [x for x in others if x.kind == edge.kind == "jump" and x.at.size == edge.at.size == 1]
    if len(alike) != 1 or not is_float_tensor(edge.at):
        return {}
    low, high = sorted(float(x.at.item()) for x in (edge, alike[0]))
    inset = (high - low) / 4
    condition = Within(name_of(edge.tensor), low + inset, high - inset)
    return {f"has a value between {low:g} and {high:g}": condition} if 0 < inset < math.inf else {}


def _passed_through(trace: Trace, node: ir.Node) -> ir.Value | None:
    """Returns the input that a node's result equals on this sample, if there is one."""
    result = node.outputs[0]
    inputs = (x for x in trace.graph.variables(node) if x in trace and x in node.inputs and result in trace)
    tensors = (x for x in inputs if isinstance(trace[x], np.ndarray))
    return next((x for x in tensors if identical(trace[x], trace[result])), None)


def _is_static(value: ir.Value | None) -> bool:
    return value is None or (value.shape is not None and value.shape.is_static())


def _is_neutral_arithmetic(node: ir.Node) -> bool:
    """Tells whether a node's other operand is a constant number, which does the same at any size."""
    constants = (operand(node, at, "") for at in range(len(node.inputs)))
    return node.op_type in ("Add", "Div", "Mul", "Pow", "Sub") and any(x is not None for x in constants)
