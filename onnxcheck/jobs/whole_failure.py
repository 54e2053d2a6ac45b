"""Finds the node to blame when a model cannot run uncut, for `check` and `compare` alike.

Cutting a model drops what it declares of its inner tensors, so that is the first suspect. It is convicted by
experiment: the model runs without the declarations, and fails again once that one is back.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxcheck.backends.base import Value
from onnxcheck.backends.messages import names_in
from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.declarations import (
    Declaration,
    axis_sizes,
    clashing_axis,
    declaring,
    falsehood,
    inferred,
)
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of, subgraphs
from onnxcheck.jobs.uncut_model import UncutModel


class Culprit(NamedTuple):
    """The node at which a model fails, and why, if that is known."""

    node: ir.Node | None  # None if it is about the model as a whole
    cause: str = ""
    is_proved: bool = False  # the model is at fault, whichever backends mind that


@dataclass(frozen=True)
class FailedRun:
    """A model that a worker cannot run on one sample, or whose outputs `is_right` then denies.

    `feeds`, `recorded` and `fed` are as in `UncutModel`.
    """

    loaded: Loaded
    worker: Worker
    feeds: Mapping[str, Value]
    recorded: Mapping[str, Value]
    fed: Sequence[ir.Node]
    is_right: Callable[[Outputs], bool] = lambda outputs: True

    def culprit(self) -> Culprit | None:
        """Returns the node with a declaration that makes the model fail, or else the one that the error names."""
        if culprit := self.misdeclared(only_false=False):
            return culprit
        culprit = self.named_by_the_error()
        return culprit and culprit._replace(cause=clashing_axis(self.loaded.model.graph, self._shapes))

    def misdeclared(self, *, only_false: bool = True) -> Culprit | None:
        """Returns the node whose result is declared such that the model fails, if there is one.

        With `only_false`, the declaration must be known to be false. A true one can switch a faulty fusion on.
        """
        declared = self.loaded.declared
        harmless = next(filter(self._runs, self._fewer_declarations()), None)
        if harmless is None:
            return None
        truths = self._truths(harmless)
        false = {name for name, each in declared.items() if each.contradicts(truths[name], self._sizes)}
        if only_false and not false:
            return None
        # Two declarations can clash, so those that are known to be false come back last.
        order = sorted(declared, key=false.__contains__)

        def fails_with(count: int) -> bool:
            return not self._runs(harmless | {name: declared[name] for name in order[: count + 1]})

        position = bisect_left(range(len(order)), True, key=fails_with)
        if position == len(order):
            return None
        name = order[position]
        if name in false:
            return Culprit(
                self._maker(name), falsehood(name, declared[name], truths[name], self._sizes), True
            )
        cause = f"the model declares {name!r} as {declared[name]}, and runs without that"
        return None if only_false else Culprit(self._maker(name), cause)

    def as_given(self) -> Outcome:
        """Runs the model as it is."""
        return self._run(None)

    def runs_at(self, ir_version: int) -> bool:
        """Tells whether the model runs once it states another version of the file format."""
        model = declaring(self.loaded.model, self.loaded.declared)
        model.ir_version = ir_version
        return isinstance(self._run(model), Outputs)

    @cached_property
    def contradicted(self) -> set[str]:
        """The tensors whose declarations inference alone shows to be false."""
        return {name for name, each in self.loaded.declared.items() if each.contradicts(self._inferred[name])}

    @cached_property
    def _inferred(self) -> dict[str, Declaration]:
        return inferred(self.loaded.model)

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: data.shape for name, data in self.feeds.items() if isinstance(data, np.ndarray)}

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return axis_sizes(self.loaded.model.graph, self._shapes)

    def named_by_the_error(self) -> Culprit | None:
        """Runs our copy of the model, in which every node has a name, and reads the error."""
        model = self.loaded.model
        outcome = self._run(declaring(model, self.loaded.declared))
        if not isinstance(outcome, Failure):
            outcome = self.as_given()
        nodes = list(model.graph.all_nodes())
        known = {name_of(value): node for node in reversed(nodes) for value in node.inputs if value}
        known |= {name_of(value): node for node in nodes for value in node.outputs if value.name}
        named = {name_of(node): node for node in nodes}
        mentioned = names_in(outcome.message) if isinstance(outcome, Failure) else []
        found = [named[name] for name in mentioned if name in named]
        found = found or [known[name] for name in mentioned if name in known]
        # An error in a subgraph names the nodes around it too.
        return Culprit(min(found, key=lambda node: bool(subgraphs(node)))) if found else None

    def _fewer_declarations(self) -> Iterator[dict[str, Declaration]]:
        """Yields ever fewer declarations. Some are needed: a Scan's shapes, and the types of a library's ops."""
        declared, tried = self.loaded.declared, [self.loaded.declared]
        on_top = {name_of(value) for node in self.loaded.model.graph for value in node.outputs}
        types = {name: Declaration(each.type, None) for name, each in declared.items()}
        for fewer in (
            {name: each for name, each in declared.items() if name not in self.contradicted},
            {name: types[name] if name in on_top else each for name, each in declared.items()},
            {name: each for name, each in declared.items() if name not in on_top},
            types,
        ):
            if fewer not in tried:
                tried.append(fewer)
                yield fewer

    def _truths(self, harmless: Mapping[str, Declaration]) -> dict[str, Declaration]:
        """Returns each tensor's type by inference, and its shape from a run, or in a subgraph by inference too."""
        truths = dict(self._inferred)
        model = declaring(self.loaded.model, harmless)
        made = [value for node in model.graph for value in node.outputs if value.name in self.loaded.declared]
        tensors = [
            value for value in made if isinstance(truths[name_of(value)].type or value.type, ir.TensorType)
        ]
        for value in tensors:
            shape = ir.Value(name=f"{value.name}/shape by onnxcheck")
            model.graph.append(ir.node("Shape", [value], outputs=[shape], name=shape.name))
            model.graph.outputs.append(shape)
        outcome = self._run(model)
        shapes = (
            outcome.values[len(self.loaded.model.graph.outputs) :] if isinstance(outcome, Outputs) else []
        )
        for name, data in zip(map(name_of, tensors), shapes, strict=False):
            truths[name] = Declaration(truths[name].type, ir.Shape(data.tolist()))
        return truths

    def _maker(self, tensor: str) -> ir.Node:
        """Returns the node that makes a tensor, or whose subgraph has it as an input."""
        for node in self.loaded.model.graph.all_nodes():
            given = (value for body in subgraphs(node) for value in body.inputs)
            if tensor in map(name_of, (*node.outputs, *given)):
                return node
        raise KeyError(tensor)

    def _runs(self, declarations: Mapping[str, Declaration]) -> bool:
        outcome = self._run(declaring(self.loaded.model, declarations))
        return isinstance(outcome, Outputs) and self.is_right(outcome)

    def _run(self, copy: ir.Model | None) -> Outcome:
        """Runs a copy of the model, or with None the model as it was given."""
        loaded, fed = self.loaded, self.fed
        if copy is not None:
            namesakes = {node.name: node for node in copy.graph.all_nodes()}
            loaded, fed = Loaded(copy, loaded.label), [namesakes[node.name] for node in self.fed]
            for node, namesake in zip(self.fed, fed, strict=True):
                for value, same in zip(node.outputs, namesake.outputs, strict=True):
                    same.type = value.type
        with UncutModel(loaded, fed) as model:
            return self.worker.run(replace(model.job(self.feeds, self.recorded), key=None))
