"""Names the innermost submodule that a wrong site can be laid to, and the cause.

A site spans several submodules where the file has folded, fused or lost an op. The first of these that has an
answer settles it:

1. One side is in training mode.
2. The module does something else than on the example (`history`).
3. The file's nodes become right with the module's weights (`weights`).
4. The module's ops give the file's result if an op is dropped or a tensor swapped (`trials`).
5. A matrix is no multiple of the module's; one factor or another activation explains the result; or the norm
   that was folded into a matrix is all that is left.

Without one, it is the submodule that holds all of the site's own ops.
"""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.align.ideal import IdealSite
from onnxcheck.align.node_changes import gain
from onnxcheck.align.views import Layout, View
from onnxcheck.graph.region import is_random
from onnxcheck.graph.traced import common_parent, described, owner_of, traced_call
from onnxcheck.localize.export import weights
from onnxcheck.localize.export.history import History
from onnxcheck.localize.export.scope import Blame, module_of, named_by_exporter, own_nodes, own_ops
from onnxcheck.localize.export.trials import Swap, Trials
from onnxcheck.numerics.dtypes import is_float_tensor
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle

TRAINING = "training"  # starts the theme of such a blame
_SHOWN_OPS = 3


@dataclass(frozen=True)
class WrongSite:
    """A site that has failed, with what is needed to blame a submodule for it."""

    trace: ModuleTrace
    alignment: Alignment
    site: Site
    history: History
    submodules: Container[str]

    @np.errstate(all="ignore")
    def blame(self) -> Blame:
        """Takes the steps that the module lists, for a site whose nodes ran."""
        found = self._by_training() or self.history.blame(self.trace, self.alignment, self.site)
        return found or self._by_values_or_scope()

    def blame_breakdown(self, names: Container[str]) -> Blame:
        """Blames the submodule whose work a node does that cannot run. The site may reach far beyond it."""
        nodes = [node for node in self.site.converted.nodes if own_name(node) in names] or own_nodes(
            self.site
        )
        known = self.history.modules.get(own_name(nodes[0]))
        module = known if known is not None else named_by_exporter(nodes[0], self.submodules)
        cause = "" if known is None else self.history.size_cause(self.trace)
        return Blame(module_of(self._own_ops[:1]) if module is None else module, cause, ("breakdown",), nodes)

    @cached_property
    def _own_ops(self) -> list[ir.Node]:
        return own_ops(self.alignment, self.site.original)

    def _by_training(self) -> Blame | None:
        ops = [node for node in self.site.original.nodes if traced_call(node).trains]
        norms = [node for node in self._own_ops if "batch_norm" in node.op_type]
        nodes = [
            node for node in self.site.converted.nodes if _trains(node, is_a_norm=norms == self._own_ops)
        ]
        if ops and not nodes:
            cause = "the module is in training mode, and the file is not; call eval() on it"
            return Blame(traced_call(ops[0]).module, cause, (TRAINING, "module"))
        if nodes and not ops:
            cause = "it was exported in training mode, and the module is in eval mode; call eval() before the export"
            if is_random(nodes[0]):
                return Blame(self._adder(nodes[0]), cause, (TRAINING, "file"), nodes[:1])
            return Blame(module_of(norms[:1] or self._own_ops), cause, (TRAINING, "file"))
        return None

    def _by_values_or_scope(self) -> Blame:
        expected, actual = self.alignment.results(self.site)
        is_comparable = isinstance(expected, np.ndarray) and np.shape(actual) == expected.shape
        found = (is_comparable and self._by_values()) or self._by_scope(self._own_ops, own_nodes(self.site))
        return replace(found, nodes=found.nodes or own_nodes(self.site))

    def _by_values(self) -> Blame | None:
        ideal, trials = (
            IdealSite(self.alignment, self.site, self.site.original),
            Trials(self.alignment, self.site),
        )
        with suppress(NoOracle, InvalidInputs):
            if found := weights.by_restoring(ideal):
                return found
        if weight := trials.transposed_weight():
            return weights.of_weight(weight, "is transposed")
        found = self._by_dropped_op(trials) or self._by_swap(trials) or weights.by_matrices(ideal)
        if found or len({traced_call(node).module for node in self._own_ops}) == 1:
            return found
        return self._by_factor(ideal, trials) or self._by_activation(trials) or weights.by_folding(ideal)

    def _by_activation(self, trials: Trials) -> Blame | None:
        if (value := trials.before_activation()) is None:
            return None
        before, nodes = self.trace.graph.behind(value, self.site.original.inputs).nodes, own_nodes(self.site)
        after = [op for op in self._own_ops if op not in before]
        if after:
            return self._by_scope(after, nodes[-1:])
        cause = f"{_listed_nodes(nodes[-1:])} ends in an activation that the module does not have"
        return Blame(
            self.trace.passed_through.get(value, [module_of(self._own_ops)])[0], cause, ("activation",)
        )

    def _by_dropped_op(self, trials: Trials) -> Blame | None:
        if (op := trials.dropped_op()) is None:
            return None
        call = traced_call(op)
        what = "the write through a view" if op.op_type == "write_through_view" else op.op_type
        cause = f"the file lacks {what}{described(op).removeprefix(op.op_type).removeprefix('()')}"
        return Blame(call.module, cause, ("dropped", op.op_type, call.statement))

    def _by_swap(self, trials: Trials) -> Blame | None:
        graph, nodes = self.alignment.converted.graph, own_nodes(self.site)
        if right := trials.right_inside():
            before = graph.behind(right, self.site.converted.inputs).nodes
            return self._of_added([node for node in nodes if node not in before])
        if (swap := trials.swap()) is None:
            return None
        before = graph.behind(swap.held, self.site.converted.inputs).nodes
        nodes = [node for node in nodes if node in before]
        if swap.value in self.site.original.inputs:
            return self._of_added(nodes)
        return replace(self, site=self._part_before(swap))._by_values_or_scope()

    def _part_before(self, swap: Swap) -> Site:
        """Returns the start of the site, up to a pair that the trials have found."""
        right, held = self.trace[swap.value], self.alignment.computed(swap.held)
        reshaped = Layout(held.shape, held.shape, tuple(range(held.ndim)), right.shape)
        return replace(
            self.site,
            original=self.trace.graph.behind(swap.value, self.site.original.inputs),
            converted=self.alignment.converted.graph.behind(swap.held, self.site.converted.inputs),
            view=View(right.dtype, held.dtype, layout=None if held.shape == right.shape else reshaped),
        )

    def _by_factor(self, ideal: IdealSite, trials: Trials) -> Blame | None:
        """Fits the exact result of the file's nodes, since their rounding would blur a small factor."""
        try:
            target = ideal.converted_result({})
        except (NoOracle, InvalidInputs):
            target = self.alignment.results(self.site)[1].astype(np.float64)
        if (fit := trials.factor(target)) is None:
            return None
        if owner_of(fit.value) is not None:
            return weights.of_weight(fit.value, weights.scaled(fit.factor))
        op = fit.value.producer()
        assert op is not None
        cause = f"in the file, the result of {described(op)} {weights.scaled(fit.factor)}"
        return Blame(traced_call(op).module, cause, ("factor", cause))

    def _of_added(self, nodes: Sequence[ir.Node]) -> Blame | None:
        if not nodes:
            return None
        cause = f"the file runs {_listed_nodes(nodes)}, and the module has no such op there"
        if own_name(nodes[0]) in self.history.modules:
            cause = (
                f"a branch is missing: the file runs {_listed_nodes(nodes)}, as the module did on the example"
            )
        return Blame(self._adder(nodes[0]), cause, ("added", *(node.op_type for node in nodes)), nodes)

    def _adder(self, node: ir.Node) -> str:
        """Returns the submodule of a node that stands for no op: one that only hands its input on, if any does."""
        known = self.history.modules.get(own_name(node))
        named = named_by_exporter(node, self.submodules) if known is None else known
        if named is not None:
            return named
        twins = self.alignment.twins
        source = twins[node.inputs[0]].original if node.inputs[0] in twins else self.site.original.outputs[0]
        if passing := self.trace.passed_through.get(source):
            return passing[0]
        around = [*filter(None, [source.producer()]), *self.trace.graph.readers.get(source, ())]
        return common_parent(traced_call(op).module for op in around)

    def _by_scope(self, ops: Sequence[ir.Node], nodes: Sequence[ir.Node]) -> Blame:
        """Sets the two sides beside each other."""
        module, listed = module_of(ops), ", ".join(map(described, ops[:_SHOWN_OPS]))
        cause = f"the module runs {listed}{', ...' * (len(ops) > _SHOWN_OPS)}, and the file {_listed_nodes(nodes)}"
        expected, actual = self.alignment.results(self.site)
        if (
            np.shape(expected) != np.shape(actual)
            and own_name(self.site.converted.nodes[-1]) in self.history.modules
        ):
            cause = self.history.size_cause(self.trace) or cause
        elif (
            is_float_tensor(expected)
            and np.shape(actual) == expected.shape
            and (factor := gain(expected, actual))
        ):
            cause += f"; its result {weights.scaled(factor)}"
        spans = dict.fromkeys(traced_call(op).module for op in ops)
        theme = "ops", *((op.op_type, traced_call(op).statement) for op in ops)
        found = Blame(module, cause, theme, nodes)
        return replace(found, spans=[name for name in spans if name != module])


def _trains(node: ir.Node, *, is_a_norm: bool) -> bool:
    """Tells whether a node drops elements at random, or takes a batch norm's statistics from the batch."""
    if node.op_type == "BatchNormalization":
        return bool(node.attributes.get_int("training_mode")) or len(node.outputs) > 1
    return (node.op_type == "Dropout" and is_random(node)) or (is_a_norm and node.op_type == "ReduceMean")


def _listed_nodes(nodes: Sequence[ir.Node]) -> str:
    """Lists the nodes' ops. Those of a few come with their attributes."""
    if len(nodes) > _SHOWN_OPS:
        op_types, most = list(dict.fromkeys(node.op_type for node in nodes)), 2 * _SHOWN_OPS
        return f"{len(nodes)} nodes ({', '.join(op_types[:most])}{', ...' * (len(op_types) > most)})"
    return ", ".join(map(_with_attributes, nodes))


def _with_attributes(node: ir.Node) -> str:
    simple = (x for x in node.attributes.values() if isinstance(x.value, int | float | str | tuple | list))
    settings = ", ".join(
        f"{x.name}={x.value:.7g}" if isinstance(x.value, float) else f"{x.name}={x.value}" for x in simple
    )
    return f"{node.op_type}({settings})" if settings else node.op_type
