"""Carries the pairs of one sample's alignment over to another sample.

Pairs are found by their values. Zeros, ties and saturated codes make unrelated tensors equal, so on such
inputs the pairs of an ordinary sample are the better guide.
"""

from dataclasses import dataclass

import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.trace import Trace
from onnxcheck.align.twins import Guidance
from onnxcheck.align.views import View
from onnxcheck.graph.region import name_of


@dataclass(frozen=True)
class Pairing:
    """By the names of converted tensors: the name and the view of each one's twin, and those that have none."""

    twins: dict[str, tuple[str, View]]
    unpaired: frozenset[str]

    @classmethod
    def of(cls, alignment: Alignment) -> "Pairing":
        """Takes the pairs of an alignment, but for those with a layout, which holds for one size only."""
        made = _made_in(alignment.converted)
        paired = {name: alignment.twins[value] for name, value in made.items() if value in alignment.twins}
        twins = {name: (name_of(x.original), x.view) for name, x in paired.items() if not x.view.layout}
        return cls(twins, frozenset(made.keys() - paired.keys()))

    def guidance(self, original: Trace, converted: Trace, fixed: dict[ir.Value, Twin]) -> Guidance:
        """Returns what a walk of two other traces must keep to: `fixed`, and these pairs where both tensors ran."""
        originals, made = _made_in(original), _made_in(converted)
        known = {
            made[name]: Twin(originals[twin], view)
            for name, (twin, view) in self.twins.items()
            if name in made and twin in originals
        }
        unpaired = {value for name, value in made.items() if name in self.unpaired and value not in fixed}
        return Guidance(fixed | known, unpaired=unpaired)


def _made_in(trace: Trace) -> dict[str, ir.Value]:
    return {name_of(value): value for node in trace.graph.nodes for value in node.outputs if value.name}
