"""Puts regions side by side in one, so that a single session runs them all, each on its own inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxcheck.graph.region import Region, is_constant, name_of


@dataclass(frozen=True)
class Batch:
    """`region` has the outputs of all its parts, in order. No part reads what another has made."""

    region: Region
    sources: dict[ir.Value, ir.Value]  # for each input of `region`, the parts' tensor that it stands for

    @classmethod
    def of(cls, parts: Sequence[Region]) -> "Batch":
        """Copies regions of one model that have no subgraphs. They share their inputs and constants."""
        shared: dict[ir.Value, ir.Value] = {}
        nodes, outputs = [], []
        for number, part in enumerate(parts):
            made: dict[ir.Value, ir.Value] = {}
            for node in (x for x in part.nodes if not any(map(is_constant, x.outputs))):
                for value in node.inputs:
                    if value and value not in made and value not in shared:
                        shared[value] = _like(value, name_of(value))
                        shared[value].const_value = value.const_value if is_constant(value) else None
                inputs = [value and (made.get(value) or shared[value]) for value in node.inputs]
                made |= {x: _like(x, x.name and f"{number}:{x.name}") for x in node.outputs}
                results, attributes = [made[x] for x in node.outputs], list(node.attributes.values())
                name = f"{number}:{node.name}"
                nodes.append(
                    ir.Node(node.domain, node.op_type, inputs, attributes, outputs=results, name=name)
                )
            outputs += [made[value] for value in part.outputs]
        return cls(
            Region.carve(nodes, outputs, parts[0].opsets), {copy: value for value, copy in shared.items()}
        )


def _like(value: ir.Value, name: str | None) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape)
