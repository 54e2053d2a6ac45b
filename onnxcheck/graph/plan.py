"""How a model is divided for checking."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import onnx_ir as ir

from onnxcheck.graph.region import Region, all_nodes

#: "checked" runs on both backends. The others run once: "skipped" (not selected) and "random" on the
#: reference, and "python" in the calling process.
Role = Literal["checked", "skipped", "random", "python"]


@dataclass(frozen=True, eq=False)
class Step:
    region: Region
    role: Role


@dataclass(frozen=True)
class Plan:
    """A node can be in several regions, but each tensor that leaves one leaves only that one.

    Nodes in no region stay in the instrumented model, and run in the session that hosts it: Constant,
    control flow, and those tied to a value that cannot cross a custom op.
    """

    model: ir.Model
    steps: list[Step]
    selected: bool = False  # it was made with --nodes or --ops, even if those chose every region

    @property
    def asks_for_all(self) -> bool:
        """Whether the whole model is to be checked. A stored plan shows a selection only by its skipped steps."""
        return not self.selected and all(step.role != "skipped" for step in self.steps)

    @cached_property
    def last_readers(self) -> dict[ir.Value, Region]:
        """The last region that reads each tensor."""
        return {value: step.region for step in self.steps for value in step.region.inputs}

    def hosted(self) -> list[ir.Node]:
        inside = {node for step in self.steps for node in step.region.nodes}
        return [node for node in all_nodes(self.model.graph) if node not in inside]
