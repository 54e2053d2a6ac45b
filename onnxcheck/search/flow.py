"""Follows the values of a model's inputs through its graph."""

import onnx_ir as ir

from onnxcheck.graph.region import name_of, operands, subgraphs

Sources = dict[ir.Value, frozenset[str]]

# Each element of the result comes from one element of the first input, or of any for the joining ones.
_JOINING = {"Add", "Concat", "Div", "FeatureVectorizer", "Max", "Min", "Mul", "Sub", "Sum", "Where"}
_ELEMENT_BY_ELEMENT = _JOINING | {
    *("ArrayFeatureExtractor", "BatchNormalization", "Cast", "CastLike", "Clip", "DepthToSpace", "Dropout"),
    *("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Imputer", "Neg", "Pad"),
    *("Reshape", "Scaler", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# The inputs whose values say how large a result is, or how long it takes.
_SIZING = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "Loop"), (0,)),
    **dict.fromkeys(
        ("AffineGrid", "CenterCropPad", "Col2Im", "DFT", "Expand", "OneHot", "Pad", "RoiAlign", "Tile"), (1,)
    ),
    **dict.fromkeys(("Range", "MelWeightMatrix"), (0, 1, 2)),
    **dict.fromkeys(("Resize", "Upsample"), (1, 2, 3)),
}


def value_sources(model: ir.Model) -> Sources:
    """Returns for each tensor the inputs on whose values, and not only on whose shapes, it depends."""
    sources = {value: frozenset([name_of(value)]) for value in model.graph.inputs}
    for node in model.graph.all_nodes():
        read = [] if node.op_type in ("Shape", "Size") else operands(node)
        found = frozenset[str]().union(*(sources.get(value, ()) for value in read))
        sources |= dict.fromkeys(
            [*node.outputs, *(x for body in subgraphs(node) for x in body.inputs)], found
        )
    return sources


def traceable(model: ir.Model) -> set[str]:
    """Returns the tensors that an input reaches element by element, with nothing that mixes elements between."""
    reached = set(model.graph.inputs)
    for node in model.graph.all_nodes():
        read = node.inputs if node.op_type in _JOINING else node.inputs[:1]
        if node.op_type in _ELEMENT_BY_ELEMENT and not reached.isdisjoint(read):
            reached.update(node.outputs)
        elif subgraphs(node) and not reached.isdisjoint(operands(node)):
            reached.update(node.outputs, *(body.inputs for body in subgraphs(node)))
    return set(map(name_of, reached))


def sizing_inputs(model: ir.Model) -> set[str]:
    """Returns the inputs whose values have a part in the size of a tensor, or in the trips of a loop."""
    steering = [
        value
        for node in model.graph.all_nodes()
        for index, value in enumerate(node.inputs)
        if value and index in _SIZING.get(node.op_type, ())
    ]
    steering += [
        node.attributes["body"].as_graph().outputs[0] for node in model.graph.all_nodes() if _is_while(node)
    ]
    sources = value_sources(model) if steering else {}
    return {name for value in steering for name in sources.get(value, ())}


def _is_while(node: ir.Node) -> bool:
    """Tells whether only its condition ends a Loop."""
    return node.op_identifier() == ("", "Loop", "") and node.inputs[0] is None
