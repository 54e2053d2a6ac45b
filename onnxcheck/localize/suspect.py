"""Holds a failing region as it was first seen, until it can be shrunk and explained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from onnxcheck.backends.base import Value
from onnxcheck.findings import Finding, Occurrence, Symptom
from onnxcheck.graph.region import Region
from onnxcheck.localize.pictures import subgraph


@dataclass(frozen=True)
class Suspect:
    """A region, the inputs on which it failed, and how it failed."""

    region: Region
    inputs: Mapping[str, Value] | None  # None where there is nothing to shrink, or no room to keep them
    symptom: Symptom
    sample: int = 0
    shrink_above: float | None = None  # see `Judgement`
    harm: str = ""  # what it does to the model's outputs, if only that makes it a fault
    cause: str = ""  # if it is known without shrinking
    on_threads: bool = False  # it was seen in a run with all of the backend's threads

    def finding(self, **known: Any) -> Finding:
        """Returns a finding with the `known` fields. With nothing more known, the whole region is to blame."""
        nodes = [node for node in self.region.nodes if node.op_type != "Constant"]
        names = [node.name for node in nodes]
        fields: dict[str, Any] = {
            "nodes": names,
            "places": [names],
            "op_types": [node.op_type for node in nodes],
            "sample": self.sample,
            "cause": self.cause,
            "remarks": [self.harm] if self.harm else [],
            "subgraph": subgraph(self.region, self.inputs or {}),
        }
        culprits = known.get("nodes", names)
        fields["occurrences"] = [Occurrence.of(self.symptom, culprits, self.region.node_names)]
        return Finding(**msgspec.structs.asdict(self.symptom) | fields | known)
