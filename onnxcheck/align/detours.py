"""Sends the converted model down the original's branches, where an earlier error has turned it aside.

Otherwise a sound branch would be compared with the other one, and blamed for what happened before it.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Twin
from onnxcheck.align.refine import Answer, Referee
from onnxcheck.align.trace import Branch, Trace
from onnxcheck.align.views import View

_BOOLEANS = View(np.dtype(bool), np.dtype(bool))


@dataclass
class Detours:
    """What alignments have shown about the converted model's Ifs, by their names."""

    turned: set[str] = field(default_factory=set)  # those that must go against their own condition
    conditions: dict[str, ir.Value] = field(default_factory=dict)  # the original's, where it had no twin
    on_trial: str = ""  # one that was turned only to see whether its other branch is the right one
    tried: set[str] = field(default_factory=set)
    swapped: set[str] = field(default_factory=set)  # those for which it was

    def learn_from(self, alignment: Alignment, referee: Referee) -> bool:
        """Looks for Ifs that should take their other branch. Returns whether any was turned."""
        branches = alignment.converted.branches

        def answers(name: str) -> set[Answer]:
            made = (value for node in branches[name].nodes for value in node.outputs)
            return {referee(alignment, alignment.sites[value]) for value in made if value in alignment.sites}

        if name := self.on_trial:
            self.on_trial = ""
            if (
                name not in branches
                or answers(name) != {"same"}
                or not _has_results(alignment, branches[name])
            ):
                self.turned ^= {name}
                return True
            if self._way_of_original(alignment, name) != branches[name].then:
                self.swapped.add(name)
        turned = {
            x
            for x in branches.keys() - self.swapped
            if self._way_of_original(alignment, x) != branches[x].then
        }
        if not turned:
            self.on_trial = next(
                (x for x in branches if x not in self.tried and "different" in answers(x)), ""
            )
            turned = {self.on_trial} - {""}
            self.tried |= turned
        self.turned ^= turned
        return bool(turned)

    def _way_of_original(self, alignment: Alignment, name: str) -> bool:
        """Returns whether the original's values send an If to its first branch."""
        branch = alignment.converted.branches[name]
        if branch.condition not in alignment.twins and (counterpart := _counterpart(alignment, branch)):
            self.conditions[name] = counterpart.condition
            return counterpart.then
        is_known = branch.condition in alignment.twins or branch.condition in alignment.keys
        return bool(alignment.given(branch.condition).item()) if is_known else branch.then

    def conditions_in(self, converted: Trace) -> dict[ir.Value, Twin]:
        """Returns the pairs of conditions, for a new trace of the converted model."""
        known = self.conditions.keys() & converted.branches.keys()
        return {converted.branches[name].condition: Twin(self.conditions[name], _BOOLEANS) for name in known}


def _has_results(alignment: Alignment, branch: Branch) -> bool:
    """Tells whether what an If gives has a twin."""
    return bool(branch.nodes) and branch.nodes[-1].outputs[0] in alignment.sites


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
