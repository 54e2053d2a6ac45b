"""Sends the converted model down the original's branches, where an earlier error has turned it aside.

Otherwise a sound branch would be compared with the other one, and blamed for what happened before it.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.trace import Branch, Trace
from onnxcheck.align.views import View

_BOOLEANS = View(np.dtype(bool), np.dtype(bool))


@dataclass
class Detours:
    """What alignments have shown about the converted model's Ifs, by their names."""

    turned: set[str] = field(default_factory=set)  # those that must go against their own condition
    conditions: dict[str, ir.Value] = field(default_factory=dict)  # the original's, where it had no twin

    def learn_from(self, alignment: Alignment) -> bool:
        """Looks for Ifs that went another way than the original's values send them. Returns whether any did."""
        turned = set[str]()
        for name, branch in alignment.converted.branches.items():
            condition = branch.condition
            if condition not in alignment.twins and (counterpart := _counterpart(alignment, branch)):
                self.conditions[name], then = counterpart.condition, counterpart.then
            elif condition in alignment.twins or condition in alignment.keys:
                then = bool(alignment.given(condition).item())
            else:
                continue
            if then != branch.then:
                turned.add(name)
        self.turned ^= turned
        return bool(turned)

    def conditions_in(self, converted: Trace) -> dict[ir.Value, Twin]:
        """Returns the pairs of conditions, for a new trace of the converted model."""
        known = self.conditions.keys() & converted.branches.keys()
        return {converted.branches[name].condition: Twin(self.conditions[name], _BOOLEANS) for name in known}


def _counterpart(alignment: Alignment, branch: Branch) -> Branch | None:
    """Returns the original's If whose condition has no twin either, and comes from the same tensors.

    That is only asked of a branch with a wrong result, since a rewrite may negate a condition and swap the branches.
    """
    sites = [alignment.sites.get(value) for value in branch.nodes[-1].outputs] if branch.nodes else []
    if all(
        site and site.error <= thresholds.SITE_ROUNDING_ERROR + site.unit * thresholds.FAR_OFF_UNITS
        for site in sites
    ):
        return None
    taken = {twin.original for twin in alignment.twins.values()}
    behind = alignment.converted.graph.behind(branch.condition, alignment.twins)
    sources = {alignment.twins[value].original for value in behind.inputs if value in alignment.twins}
    free = (each for each in alignment.original.branches.values() if each.condition not in taken)
    alike = [
        x for x in free if not sources.isdisjoint(alignment.original.graph.behind(x.condition, taken).inputs)
    ]
    return alike[0] if len(alike) == 1 else None
