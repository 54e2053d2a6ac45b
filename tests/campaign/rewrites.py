"""Sound rewrites. Each takes a model, its inputs and a random generator, and returns a new model."""

import logging
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory

import converters
import onnx
from campaign.graphs import Builder, gelu, graphs_in, nodes_in, standardize
from onnx import helper, version_converter
from onnxruntime.quantization import QuantType, quantize_dynamic


def renamed(model, feeds, rng, *, signature=True):
    """Gives every node and tensor a meaningless name. Without `signature`, inputs and outputs keep theirs."""
    model = deepcopy(model)
    kept = ["", *([] if signature else (x.name for x in (*model.graph.input, *model.graph.output)))]
    names = {name: name for name in kept}

    def new(name):
        return names.setdefault(name, f"v{rng.integers(2**48):x}")

    for graph in graphs_in(model.graph):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = new(value.name)
        for node in graph.node:
            node.name = f"n{rng.integers(2**48):x}"
            node.input[:], node.output[:] = [new(x) for x in node.input], [new(x) for x in node.output]
    return model


def upgraded(model, feeds, rng):
    return version_converter.convert_version(model, 21)


def optimized(model, feeds, rng):
    return _through_files(converters.optimized, model)


def float16(model, feeds, rng):
    return _through_files(converters.float16, model)


def dynamic(model, feeds, rng):
    return _through_files(quantize_dynamic, model, weight_type=QuantType.QUInt8)


def qdq(model, feeds, rng):
    """Quantises statically. Signed weights get 7 bits, since with 8 the kernels saturate on some CPUs."""
    signed = rng.random() < 0.5
    kind = QuantType.QInt8 if signed else QuantType.QUInt8
    per_channel = signed and model.opset_import[0].version >= 13
    options = {
        "activation_type": kind,
        "weight_type": kind,
        "reduce_range": signed,
        "per_channel": per_channel,
    }
    return _through_files(converters.qdq, model, samples=[feeds], **options)


def _through_files(convert, model, **options):
    """Runs a converter that works on paths. Its advice, printed or logged on every call, is dropped."""
    with TemporaryDirectory() as folder, redirect_stdout(None):
        source, target = Path(folder, "source.onnx"), Path(folder, "target.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)
        try:
            convert(source, target, **options)
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(target)


def spelled_out(model, feeds, rng):
    return _replace_nodes(model, feeds, rng, _spell_out)


def regrouped(model, feeds, rng):
    return _replace_nodes(model, feeds, rng, _regroup)


def _spell_out(b, node, sources):
    attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    match node.op_type, *node.input:
        case "Relu", x:
            b.op("Max", x, 0.0)
        case "LeakyRelu", x:
            b.op("Where", b.op("Less", x, 0.0), b.op("Mul", x, attributes["alpha"]), x)
        case "Clip", x, low, high:
            b.op("Min", b.op("Max", x, low), high)
        case "Sigmoid", x:
            b.op("Reciprocal", b.op("Add", b.op("Exp", b.op("Neg", x)), 1.0))
        case "Gelu", x if attributes.get("approximate") != b"tanh":
            gelu(b, x)
        case "Softmax", x:
            powers = b.op("Exp", b.op("Sub", x, b.reduce("ReduceMax", x, [-1])))
            b.op("Div", powers, b.reduce("ReduceSum", powers, [-1]))
        case "GlobalAveragePool", x:
            b.reduce("ReduceMean", x, [2, 3])
        case "Gemm", x, weight, bias:
            b.op(
                "Add", b.op("MatMul", x, b.op("Transpose", weight) if attributes["transB"] else weight), bias
            )
        case "LayerNormalization", x, scale, bias:
            b.op("Add", b.op("Mul", standardize(b, x, attributes["epsilon"]), scale), bias)
        case "BatchNormalization", x, *statistics:
            scale, bias, mean, variance = (b.op("Reshape", each, [-1, 1, 1]) for each in statistics)
            deviation = b.op("Sqrt", b.op("Add", variance, attributes["epsilon"]))
            b.op("Add", b.op("Mul", b.op("Div", b.op("Sub", x, mean), deviation), scale), bias)


def _regroup(b, node, sources):
    source = sources.get(node.input[0])
    inner = (source.op_type, *source.input) if source else ()
    match node.op_type, inner, *node.input:
        case "Add", ("Add", p, q), _, r:
            b.op("Add", p, b.op("Add", q, r))
        case "Mul" | "Div", ("Add" | "Sub" as sign, p, q), _, r:
            b.op(sign, b.op(node.op_type, p, r), b.op(node.op_type, q, r))
        case "Mul", ("Mul" | "Div" as first, p, q), _, r:
            b.op("Mul", p, b.op(first, r, q))
        case "Div", ("MatMul", p, q), _, scalar:
            b.op("MatMul", b.op("Div", p, scalar), q)
        case "Div", _, p, q:
            b.op("Mul", p, b.op("Reciprocal", q))
        case "Sub", _, p, q:
            b.op("Add", b.op("Neg", q), p)
        case "Pow", _, p, _:  # the generator only squares
            b.op("Mul", p, p)
        case "Add" | "Mul", _, p, q:
            b.op(node.op_type, q, p)


def _replace_nodes(model, feeds, rng, rule):
    """Puts the nodes that `rule` adds to a builder in the place of each node that it adds any for."""
    model = deepcopy(model)
    b = Builder(model.opset_import[0].version, feeds["x"].dtype, rng, prefix="new_")
    sources = {node.output[0]: deepcopy(node) for node in nodes_in(model)}
    for graph in reversed(list(graphs_in(model.graph))):  # bodies first, since their nodes are copied
        nodes = []
        for node in graph.node:
            b.nodes = []
            rule(b, node, sources)
            if b.nodes:
                b.nodes[-1].output[0] = node.output[0]
            nodes += b.nodes or [deepcopy(node)]
        graph.ClearField("node")
        graph.node.extend(nodes)
    model.graph.initializer.extend(b.constants)
    prune(model)
    return model


def prune(model):
    """Removes the nodes and constants that nothing reads, in place."""
    graphs = list(graphs_in(model.graph))
    read = {x.name for graph in graphs for x in graph.output} | {x for n in nodes_in(model) for x in n.input}
    unread = [(graph.node, x) for graph in graphs for x in graph.node if x.output[0] not in read]
    unread += [(model.graph.initializer, x) for x in model.graph.initializer if x.name not in read]
    for items, item in unread:
        items.remove(item)
    if unread:
        prune(model)


REWRITES = {
    x.__name__: x for x in (renamed, upgraded, optimized, spelled_out, regrouped, float16, dynamic, qdq)
}
