"""Single faults. Each changes one node of a model in place, and says how, or returns None if it cannot."""

import numpy as np
from campaign.graphs import graphs_in, nodes_in
from campaign.rewrites import prune
from onnx import helper, numpy_helper

_OTHER_VALUE = {
    "alpha": lambda old: old * 3,
    "approximate": lambda old: "tanh",
    "axis": lambda old: 1,
    "count_include_pad": lambda old: 1 - old,
    "epsilon": lambda old: 0.5,
    "pads": lambda old: [0, 0, old[0] + old[2], old[1] + old[3]],
    "perm": lambda old: [*old[:-2], old[-1], old[-2]],
    "axes": lambda old: [2 if old == [1] else 1],
}
_FAMILIES = (
    ("Add", "Sub", "Mul"),
    ("Div", "Mul"),
    ("Relu", "Tanh", "Sigmoid", "Softplus", "Erf"),
    ("LeakyRelu", "Elu", "HardSigmoid"),
    ("Neg", "Abs"),
    ("Sqrt", "Abs"),
    ("Greater", "Less"),
    ("MaxPool", "AveragePool"),
    ("GlobalAveragePool", "GlobalMaxPool"),
    ("ReduceMean", "ReduceMax", "ReduceMin"),
    ("Softmax", "LogSoftmax"),
)
# The first of two neighbouring operands whose order matters.
_ORDERED = {
    **dict.fromkeys(["Sub", "Div", "MatMul", "Greater", "Less", "Concat"], 0),
    **dict.fromkeys(["Where", "BatchNormalization", "LayerNormalization", "InstanceNormalization"], 1),
}


def attribute(model, node, rng):
    if not (known := [x for x in node.attribute if x.name in _OTHER_VALUE]):
        return None
    chosen = known[rng.integers(len(known))]
    value = _OTHER_VALUE[chosen.name](helper.get_attribute_value(chosen))
    chosen.CopyFrom(helper.make_attribute(chosen.name, value))
    return f"{chosen.name} is now {value}"


def constant(model, node, rng):
    """Scales a constant of floats, or moves one of its elements."""
    own = [x for x in model.graph.initializer if x.name in node.input]
    if not (floats := [x for x in own if numpy_helper.to_array(x).dtype.kind == "f"]):
        return None
    chosen = floats[rng.integers(len(floats))]
    values = numpy_helper.to_array(chosen).copy()
    if rng.random() < 0.5:
        values *= (factor := float(rng.choice([0.5, 1.05, 1.25, 2])))
        change = f"{chosen.name} is scaled by {factor}"
    else:
        values.flat[index := rng.integers(values.size)] += 2 * np.abs(values).max()
        change = f"element {index} of {chosen.name} is larger"
    chosen.CopyFrom(numpy_helper.from_array(values, chosen.name))
    return change


def swapped(model, node, rng):
    if (first := _ORDERED.get(node.op_type)) is None:
        return None
    node.input[first], node.input[first + 1] = node.input[first + 1], node.input[first]
    return f"operands {first} and {first + 1} are swapped"


def other_op(model, node, rng):
    family = next((x for x in _FAMILIES if node.op_type in x), ())
    if not family:
        return None
    node.op_type = str(rng.choice([x for x in family if x != node.op_type]))
    return f"it is now {node.op_type}"


def dropped(model, node, rng):
    """Lets the node's readers read its first input. Where that would rename an output, an Identity stays."""
    source, result = node.input[0], node.output[0]
    if any(x.name == result for graph in graphs_in(model.graph) for x in graph.output):
        node.CopyFrom(helper.make_node("Identity", [source], [result], node.name))
    else:
        for reader in nodes_in(model):
            reader.input[:] = [source if x == result else x for x in reader.input]
    prune(model)
    return "it is dropped"


MUTATIONS = {x.__name__: x for x in (attribute, constant, swapped, other_op, dropped)}
