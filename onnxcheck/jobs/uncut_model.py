"""Prepares the whole-model run of `check` and `compare`: the model uncut, as users deploy it."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.backends.program import WholeModel, fed_name
from onnxcheck.backends.worker import WHOLE_PATIENCE, Job
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import Region, name_of
from onnxcheck.judge.judgement import Judgement
from onnxcheck.localize.suspect import Suspect


class UncutModel(WholeModel):
    """A model whose `fed` nodes, the random ops and Python kernels, are replaced by their recorded results.

    In each method, `feeds` are the model's inputs, and `recorded` those results by their tensors' names.
    """

    def __init__(self, loaded: Loaded, fed: Sequence[ir.Node] = ()) -> None:
        super().__init__(loaded, fed)
        self.model, self.fed = loaded.model, fed
        self.output_names = [name_of(value) for value in self.model.graph.outputs]

    def job(self, feeds: Mapping[str, Value], recorded: Mapping[str, Value]) -> Job:
        """Returns the job that runs the model. A worker keeps its session for the next sample."""
        given = dict(feeds)
        for value in (value for node in self.fed for value in node.outputs if value.name):
            if value.name in recorded:
                given[fed_name(value)] = recorded[name_of(value)]
            else:  # it is in a branch that was not taken
                shape = [dim if isinstance(dim, int) else 1 for dim in value.shape or ()]
                given[fed_name(value)] = np.zeros(shape, value.dtype.numpy() if value.dtype else np.float32)
        return Job(
            self.program, given, self, whole=True, patience=WHOLE_PATIENCE, outputs=len(self.output_names)
        )

    def as_region(
        self, feeds: Mapping[str, Value], recorded: Mapping[str, Value]
    ) -> tuple[Region, dict[str, Value]] | None:
        """Returns the model without its fed nodes, and the inputs of that. None if one is inside control flow."""
        graph = self.model.graph
        if any(node.graph is not graph for node in self.fed):
            return None
        nodes = [node for node in graph if node not in self.fed]
        read_by_fed = [value for node in self.fed for value in node.inputs if value]
        defaults = {name_of(x): x.const_value.numpy() for x in graph.inputs if x.const_value is not None}
        region = Region.carve(nodes, [*graph.outputs, *read_by_fed], self.model.opset_imports)
        return region, defaults | dict(feeds) | dict(recorded)

    def suspect(
        self, judgement: Judgement, feeds: Mapping[str, Value], recorded: Mapping[str, Value], sample: int
    ) -> Suspect:
        """Returns the suspect for a run that failed. It has inputs only if shrinking can follow the fault."""
        assert judgement.symptom
        whole = self.as_region(feeds, recorded)
        if whole is None or judgement.shrink_above is None:
            return Suspect(Region.whole(self.model), None, judgement.symptom, sample)
        return Suspect(*whole, judgement.symptom, sample, judgement.shrink_above, on_threads=True)
