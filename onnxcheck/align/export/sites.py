"""Aligns an export with its module: it finds the pairs, and runs those sites that they have not settled."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.export.likeness import FLOAT32_UNIT
from onnxcheck.align.export.pairs import Pairs, find_pairs
from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.align.export.weights import has_other_weights
from onnxcheck.align.flat_graph import results
from onnxcheck.align.refine import Referee
from onnxcheck.align.trace import Trace
from onnxcheck.align.twins import Guidance, retyped_twin
from onnxcheck.align.walk import Walk
from onnxcheck.graph.region import name_of


@dataclass(frozen=True)
class ExportAligner:
    """Aligns the traces of one sample."""

    referee: Referee
    guesses: Mapping[str, str]  # by the names of the module's tensors, those of their pairs on the example
    least_unit: float  # of the type in which the backend computes float32
    runs_all: bool  # every site, as the user's own tolerances need

    def align(self, original: ModuleTrace, converted: Trace, fixed: Mapping[ir.Value, Twin]) -> Alignment:
        """Returns the alignment. `fixed` has the pairs of the file's inputs and outputs."""
        made = {name_of(value): value for node in converted.graph.nodes for value in results(node)}
        guesses = {name: made[held] for name, held in self.guesses.items() if held in made}
        drawn = {x: retyped_twin(lent, x) for x, lent in converted.borrowed.items()}
        pairs = find_pairs(original, converted, {**drawn, **fixed}, guesses, self.least_unit)
        alignment = self._walk(original, converted, pairs, set())
        doubtful = self._doubtful(alignment) - fixed.keys()
        if not doubtful:
            return alignment
        merged = self._walk(original, converted, pairs, doubtful)
        wrong = (site for site in merged.sites.values() if self.referee(merged, site) != "same")
        needless = doubtful - {
            value for site in wrong for node in site.converted.nodes for value in node.outputs
        }
        if needless == doubtful:
            return merged
        return self._walk(original, converted, pairs, needless) if needless else alignment

    def _walk(self, original: Trace, converted: Trace, pairs: Pairs, undone: Set[ir.Value]) -> Alignment:
        twins = {value: twin for value, twin in pairs.twins.items() if value not in undone}
        graph, taken = converted.graph, {twin.original for twin in twins.values()}
        settled, to_run = dict[ir.Value, float](), set[ir.Node]()
        for value, twin in twins.items():
            region = graph.behind(value, twins)
            is_whole = undone.isdisjoint(x for node in region.nodes for x in node.outputs)
            is_settled = value in pairs.settled and is_whole and not self.runs_all
            if is_settled and not has_other_weights(original.graph.behind(twin.original, taken), region):
                settled[value] = pairs.settled[value]
            else:
                to_run.update(region.nodes)
        for branch in converted.branches.values():  # so that it is known which way the module's values lead
            to_run.update(graph.behind(branch.condition, twins).nodes)

        unpaired = {value for node in graph.nodes for value in results(node)} - twins.keys()
        walk = Walk.before(original, converted, Guidance(twins, unpaired=unpaired))
        for node in graph.nodes:
            if node in to_run:
                walk.visit([node])
            for value in () if node in to_run else filter(settled.__contains__, results(node)):
                walk.accept(value, twins[value], settled[value])
        return walk.alignment

    def _doubtful(self, alignment: Alignment) -> set[ir.Value]:
        """Returns the pairs that may be what makes a site look wrong.

        Those end one wrong site and start another, as they do where a factor was moved. Or a narrow type has a
        part in them, whose rounding makes a tensor look like its neighbours.
        """
        sites = alignment.sites
        wrong = {x: site for x, site in sites.items() if self.referee(alignment, site) == "different"}
        broken = {value for value, site in wrong.items() if site.failure}
        inputs = {x for site in wrong.values() for x in site.converted.inputs if x in sites}
        blurred = {x for x in (*inputs, *wrong) if sites[x].unit > FLOAT32_UNIT}
        return ((inputs & wrong.keys()) | blurred) - broken
