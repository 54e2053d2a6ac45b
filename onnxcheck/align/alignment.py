"""Holds the result of aligning two models on one sample: which tensors are twins, and the sites between them."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.align.control_flow import own_name
from onnxcheck.align.narrowing import NarrowType
from onnxcheck.align.trace import Trace
from onnxcheck.align.views import View
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.graph.region import Region
from onnxcheck.graph.traced import is_traced
from onnxcheck.numerics.distance import distance


class Twin(NamedTuple):
    """The original's tensor that a converted tensor stands for, and the form in which it holds it."""

    original: ir.Value
    view: View


@dataclass(frozen=True, eq=False)
class Site:
    """The nodes that make one paired tensor from tensors paired earlier, in each of the two models."""

    original: Region
    converted: Region
    view: View
    narrowed: NarrowType = field(default_factory=NarrowType)  # false at equal precision
    unit: float = 0.0  # of that type, or of a narrow float that both models have
    error: float = 0.0  # the `distance` of the results, given the same inputs
    failure: Failure | None = None  # of the converted nodes
    copied: bool = (
        False  # it did not need to run: it is a copy on the same backend, random, or known to agree
    )

    @property
    def is_exported(self) -> bool:
        """Whether the original's nodes are the traced ops of a PyTorch module."""
        return is_traced(self.original)

    @property
    def named(self) -> Region:
        """The side by whose nodes a report goes: the original, unless it is no ONNX model."""
        return self.converted if self.is_exported else self.original

    @property
    def node_names(self) -> list[str]:
        """The names of those nodes, as the user knows them."""
        return own_names(self.named)


def own_names(region: Region) -> list[str]:
    """Returns the names that a region's nodes have in the user's model."""
    return list(dict.fromkeys(filter(None, map(own_name, region.nodes))))


@dataclass(eq=False)
class Alignment:
    """Two traces and their pairs. The dicts go by the converted model's tensors, in the order of its nodes."""

    original: Trace
    converted: Trace
    twins: dict[ir.Value, Twin]
    sites: dict[ir.Value, Site] = field(default_factory=dict)
    # Where the store has each tensor as its node made it from the original's inputs.
    keys: dict[ir.Value, object] = field(default_factory=dict)
    _drifts: dict[tuple[ir.Value, Twin], float] = field(default_factory=dict)

    def copy(self) -> "Alignment":
        """Returns an alignment to which pairs can be added without changing this one."""
        return replace(self, twins=dict(self.twins), sites=dict(self.sites), keys=dict(self.keys))

    def remember(self, value: ir.Value, data: Value) -> None:
        """Stores a converted tensor that was computed from the original's inputs."""
        self.keys[value] = key = object()
        self.original.store[key] = data

    def with_result(self, site: Site, result: Value) -> Site:
        """Replaces a site's converted result by one in the original's type and layout. Returns the new site."""
        [value] = site.converted.outputs
        self.remember(value, site.view.encode(result))
        self.sites[value] = replace(site, error=distance(*self.results(site)))
        return self.sites[value]

    def forget(self, value: ir.Value) -> None:
        """Drops what is known of a converted tensor, before its node runs again."""
        self.twins.pop(value, None)
        self.sites.pop(value, None)
        self.keys.pop(value, None)

    def computed(self, value: ir.Value) -> Value:
        """Returns what `remember` was given."""
        return self.original.store[self.keys[value]]

    def given(self, value: ir.Value) -> Value:
        """Returns what the converted nodes read for a tensor: its twin's data, or else their own result."""
        twin = self.twins.get(value)
        if twin is None:
            return self.computed(value)
        right = self.original[twin.original]
        data = twin.view.encode(right)
        if value in self.keys and not twin.view.grid and twin.view.alters(right):
            # Converters clamp masks such as -3e38, and an infinity here would be of our making.
            own = self.computed(value)
            return np.where(np.isinf(data), own, data) if own.shape == data.shape else data
        return data

    def inputs(self, site: Site) -> dict[ir.Value, Value]:
        """Returns what a site's original nodes read: their own inputs, but for the altered ones."""
        return {value: self.original[value] for value in site.original.inputs} | self.altered_inputs(site)

    def altered_inputs(self, site: Site) -> dict[ir.Value, Value]:
        """Returns the inputs that reach a site quantised, clipped or overflowed.

        That is the error of the sites that made them, so the original's nodes get them in the same state.
        """
        twins = {value: self.twins[value] for value in site.converted.inputs}
        return {
            original: view.decode(self.given(value))
            for value, (original, view) in twins.items()
            if original in site.original.inputs and view.alters(self.original[original])
        }

    def from_same_inputs(self, site: Site) -> Region | None:
        """Returns the original's nodes that make a site's result from what its converted nodes read.

        That is more than the site where a conversion regroups, as (a * b) * c into a * (b * c), and a * b has
        a twin elsewhere. It is None if the original needs other tensors too.
        """
        read = {self.twins[value].original for value in site.converted.inputs}
        region = self.original.graph.behind(site.original.outputs[0], read)
        return region if read.issuperset(region.inputs) else None

    def bypassed(self, site: Site) -> set[ir.Value]:
        """Returns the tensors that a site's original nodes read, and its converted ones do not."""
        return set(site.original.inputs) - {self.twins[value].original for value in site.converted.inputs}

    def was_rerun(self, site: Site) -> bool:
        """Tells whether a site's original nodes ran again, so that its expected result is not the trace's."""
        return site.original in self.original.store

    def results(self, site: Site) -> tuple[Value, Value]:
        """Returns the original's result and the converted one's, both in the original's type and layout."""
        [output], [value] = site.original.outputs, site.converted.outputs
        expected = self.original.store[site.original] if self.was_rerun(site) else self.original[output]
        return expected, expected if site.copied else site.view.decode(self.computed(value))

    def error_of(self, site: Site, *, keep: bool = False) -> float:
        """Measures a site whose converted nodes have run. The original's run again if its inputs were altered."""
        if altered := self.altered_inputs(site):
            inputs = {value: self.original[value] for value in site.original.inputs} | altered
            again = self.original.runner.run(site.original, inputs.__getitem__, keep=keep)
            recorded = self.original[site.original.outputs[0]]
            self.original.store[site.original] = recorded if isinstance(again, Failure) else again[0]
        return distance(*self.results(site))

    def drift(self, value: ir.Value) -> float:
        """Returns how far a paired tensor is from its twin when the converted model runs on its own results."""
        if value not in self.converted:
            return math.inf
        pair = value, self.twins[value]
        if pair not in self._drifts:
            self._drifts[pair] = self._drift(*pair)
        return self._drifts[pair]

    def _drift(self, value: ir.Value, twin: Twin) -> float:
        try:
            return distance(self.original[twin.original], twin.view.decode(self.converted[value]))
        except ValueError:  # there it has another shape
            return math.inf

    def fell_back(self, site: Site) -> bool:
        """Tells whether the candidate handed any of a site's converted nodes to another device."""
        trace = self.converted
        ran = (node for node in site.converted.nodes if own_name(node) and node not in trace.graph.folded)
        return any(node.name in trace.runner.fallback for node in ran)
