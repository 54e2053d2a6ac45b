"""Remembers what a module did on its example, which is what an exporter that traces has frozen into the file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Site, own_names
from onnxcheck.align.export.trace import ModuleTrace, Readout
from onnxcheck.align.refine import Referee
from onnxcheck.graph.region import name_of
from onnxcheck.graph.traced import described, is_inside, owner_of, traced_call
from onnxcheck.localize.export.scope import Blame, main_path, module_of, own_ops
from onnxcheck.numerics.differences import sample_of
from onnxcheck.numerics.dtypes import Array

_SIZE_BAKED = "a size of the example was baked in"


@dataclass(frozen=True)
class History:
    """The example's run. Traced ops and tensors go by their names, which are the same on every sample."""

    shapes: dict[str, tuple[int, ...]]  # of the inputs
    settings: dict[str, str]  # of each op
    numbers: dict[str, Array]  # a sample of each tensor that came from Python or NumPy
    readouts: list[Readout]
    pairs: dict[str, str]  # the file's tensor for each of the module's that has one
    modules: dict[str, str]  # for each node of the file that was right, the submodule whose work it did

    @classmethod
    def of(cls, trace: ModuleTrace, alignment: Alignment, referee: Referee) -> "History":
        """Takes the alignment of the example."""
        modules: dict[str, str] = {}
        for site in alignment.sites.values():
            if referee(alignment, site) != "different":
                module = module_of(own_ops(alignment, site.original))
                modules = dict.fromkeys(own_names(site.converted), module) | modules
        return cls(
            _shapes(trace),
            {name_of(node): traced_call(node).settings for node in trace.graph.order},
            {name_of(x): data for node in trace.graph.order for x, data in _numbers(node).items()},
            trace.readouts,
            {name_of(x.original): name_of(value) for value, x in alignment.twins.items()},
            modules,
        )

    def blame(self, trace: ModuleTrace, alignment: Alignment, site: Site) -> Blame | None:
        """Returns what the module does otherwise than on the example, if the site was right there."""
        if not self.modules.keys() >= set(own_names(site.converted)):
            return None
        return (
            self._by_readouts(trace, site)
            or self._by_new_ops(alignment, site)
            or self._by_numbers(trace, site)
            or self._by_settings(trace, alignment, site)
        )

    def size_cause(self, trace: ModuleTrace) -> str:
        """Says which input has another size than in the example, if one has."""
        for name, shape in _shapes(trace).items():
            if shape != self.shapes.get(name, shape):
                return f"{_SIZE_BAKED}: {name} is {list(shape)}, and was {list(self.shapes[name])}"
        return ""

    def _by_readouts(self, trace: ModuleTrace, site: Site) -> Blame | None:
        """Finds a value that went to Python in a submodule which has a part in the site, and was another then."""
        involved = {traced_call(node).module for node in site.original.nodes}
        involved |= {self.modules[name] for name in own_names(site.converted)}
        for now, then in zip(trace.readouts, self.readouts, strict=False):
            if now[:2] != then[:2]:  # the code has gone another way
                return None
            if now.value == then.value or not any(is_inside(module, now.module) for module in involved):
                continue
            what = (
                "a branch is missing: the condition"
                if now.is_condition
                else "a value was baked in: the number"
            )
            cause = f"{what}{_at(now.statement)} is {now.value}, and was {then.value} on the example"
            return Blame(now.module, cause, ("readout", now.statement))
        return None

    def _by_new_ops(self, alignment: Alignment, site: Site) -> Blame | None:
        """Finds ops that the example did not run. Those that prepare a mask which the file reads do not count."""
        new = [node for node in site.original.nodes if name_of(node) not in self.settings]
        lacks_an_input = alignment.bypassed(site) & {x for node in new for x in node.inputs}
        if not lacks_an_input:
            new = [node for node in new if node in main_path(alignment, site.original)]
        if not new:
            return None
        op = next((node for node in new if not traced_call(node).moves), new[0])
        cause = f"a branch is missing: the module runs {described(op)}, which it did not on the example"
        if f"{name_of(op).rpartition('#')[0]}#1" in self.settings:
            cause = f"a loop was unrolled: the module runs {described(op)} more often than on the example"
            return Blame(module_of([*new, *own_ops(alignment, site.original)]), cause, ("loop", op.op_type))
        return Blame(module_of(new), cause, ("branch", traced_call(op).statement))

    def _by_numbers(self, trace: ModuleTrace, site: Site) -> Blame | None:
        for node in site.original.nodes:
            for value, data in _numbers(node).items():
                if not np.array_equal(data, self.numbers.get(name_of(value), data), equal_nan=True):
                    what = _SIZE_BAKED if self.size_cause(trace) else "a value was baked in"
                    cause = f"{what}: a tensor{_at(traced_call(node).statement)} comes from Python or NumPy"
                    maker = name_of(value).partition("/tensor@")[0]
                    return Blame(maker, cause, ("numbers", traced_call(node).statement))
        return None

    def _by_settings(self, trace: ModuleTrace, alignment: Alignment, site: Site) -> Blame | None:
        """Finds an op with other arguments. Those of a view change with every size, so they come last."""
        known = (node for node in site.original.nodes if name_of(node) in self.settings)
        changed = [x for x in known if traced_call(x).settings != self.settings[name_of(x)]]
        own = own_ops(alignment, site.original)
        op = min(changed, key=lambda node: (traced_call(node).moves, node not in own), default=None)
        if op is None or (traced_call(op).moves and not is_inside(traced_call(op).module, module_of(own))):
            return None
        what = _SIZE_BAKED if self.size_cause(trace) else "a value was baked in"
        cause = (
            f"{what}: the module runs {described(op)}, and had {self.settings[name_of(op)]} on the example"
        )
        return Blame(traced_call(op).module, cause, ("settings", traced_call(op).statement))


def _at(statement: str) -> str:
    return f" at {Path(statement).name}" if statement else ""


def _shapes(trace: ModuleTrace) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(trace[value]) for name, value in trace.inputs.items()}


def _numbers(node: ir.Node) -> Mapping[ir.Value, Array]:
    made = (x for x in node.inputs if x and owner_of(x) is None)
    held = {x: x.const_value.numpy() for x in made if x.const_value is not None}
    return {value: sample_of(data) for value, data in held.items() if data.dtype.kind != "c"}
