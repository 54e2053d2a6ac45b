"""Generates small random models from the blocks that real ones are made of.

Each constant has one reader, and no op without weights follows itself. So a mutation has only one place.
"""

from itertools import count

import numpy as np
from onnx import TensorProto, helper, numpy_helper

OPSETS = (12, 14, 17, 18, 20)
SIZES = range(5, 26)  # in nodes, with those of bodies


class Builder:
    """Collects named nodes and constants. Wherever a tensor is expected, a number or an array will do."""

    def __init__(self, opset, dtype, rng, prefix=""):
        self.opset, self.dtype, self.rng, self.prefix = opset, np.dtype(dtype), rng, prefix
        self.nodes, self.constants, self.numbers = [], [], count()

    def name(self, stem):
        return f"{self.prefix}{stem}{next(self.numbers)}"

    def tensor(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, self.name("c")))
        return self.constants[-1].name

    def op(self, op_type, *inputs, **attributes):
        inputs, name = [self.tensor(x) for x in inputs], self.name(op_type)
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def reduce(self, op_type, x, axes):
        if self.opset >= (13 if op_type == "ReduceSum" else 18):
            return self.op(op_type, x, axes, keepdims=1)
        return self.op(op_type, x, axes=axes, keepdims=1)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape, fan_in=4):
        return self.rng.normal(size=shape) / fan_in**0.5

    def gain(self, *shape):
        return self.rng.uniform(0.5, 1.5, shape)

    def info(self, name, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)

    def body(self, write):
        """Returns the graph that `write` adds the nodes of. It gives the graph's inputs and outputs."""
        outer, self.nodes = self.nodes, []
        inputs, outputs = write()
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self.name("body"), inputs, outputs)


def graphs_in(graph):
    """Yields a graph and all the bodies in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(model):
    return [node for graph in graphs_in(model.graph) for node in graph.node]


# A block takes a tensor and its shape, and returns a tensor of the same shape.


def activation(b, x, shape):
    since = {"Relu": 1, "Tanh": 1, "Sigmoid": 1, "Softplus": 1, "HardSwish": 14, "Gelu": 20}
    return b.pick(
        lambda: b.op("Relu", x),
        lambda: b.op(b.pick(*(op for op in since if since[op] <= b.opset)), x),
        lambda: b.op(b.pick("LeakyRelu", "Elu", "HardSigmoid"), x, alpha=b.pick(0.1, 0.2)),
        lambda: b.op("Clip", x, b.pick(0.0, -1.0), b.pick(1.0, 6.0)),
        lambda: b.op("Mul", x, b.op("Sigmoid", x)),
        lambda: b.op("Gelu", x, approximate="none") if b.opset >= 20 else gelu(b, x),
    )()


def gelu(b, x):
    return b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", b.op("Erf", b.op("Div", x, 2**0.5)), 1.0))


def project(b, x, shape):
    return b.op("MatMul", x, b.weight(shape[-1], shape[-1], fan_in=shape[-1]))


def dense(b, x, shape):
    return activation(b, b.op("Add", project(b, x, shape), b.weight(shape[-1])), shape)


def conv(b, x, shape):
    channels, size, group, dilation = shape[1], b.pick(1, 3, 3), b.pick(1, 1, 2, shape[1]), b.pick(1, 1, 2)
    weight = b.weight(channels, channels // group, size, size, fan_in=channels // group * size**2)
    bias = b.pick([], [b.weight(channels)])
    x = b.op("Conv", x, weight, *bias, group=group, pads=[size // 2 * dilation] * 4, dilations=[dilation] * 2)
    if b.pick(True, True, False):
        statistics = b.gain(channels), b.weight(channels), b.weight(channels), b.gain(channels)
        x = b.op("BatchNormalization", x, *statistics, epsilon=b.pick(1e-5, 1e-3))
    return activation(b, x, shape)


def layer(b, x, shape):
    return (conv if len(shape) == 4 else dense)(b, x, shape)


def residual(b, x, shape):
    return b.op("Add", layer(b, x, shape), x)


def repeated(b, x, shape):
    """Adds the same block several times. Half of the time, even the weights are equal."""
    block, times, tied = b.pick(layer, residual), b.pick(2, 3), b.pick(True, False)
    outer, seed, first = b.rng, b.rng.integers(2**32), len(b.constants)
    for _ in range(times):
        b.rng = np.random.default_rng(seed)
        x = block(b, x, shape)
    b.rng = outer
    for constant in [] if tied else b.constants[first:]:
        if constant.dims:
            other = numpy_helper.to_array(constant) * b.gain(*constant.dims).astype(b.dtype)
            constant.CopyFrom(numpy_helper.from_array(other, constant.name))
    return x


def standardize(b, x, epsilon):
    centred = b.op("Sub", x, b.reduce("ReduceMean", x, [-1]))
    return rms(b, centred, epsilon)


def rms(b, x, epsilon):
    mean_square = b.reduce("ReduceMean", b.op("Pow", x, 2.0), [-1])
    return b.op("Div", x, b.op("Sqrt", b.op("Add", mean_square, epsilon)))


def norm(b, x, shape):
    if len(shape) == 4:
        return b.op("InstanceNormalization", x, b.gain(shape[1]), b.weight(shape[1]), epsilon=1e-3)
    scale, bias = b.gain(shape[-1]), b.weight(shape[-1])
    if b.opset >= 17 and b.pick(True, True, False):
        return b.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=1e-5)
    if b.pick(True, False):
        return b.op("Mul", rms(b, x, 1e-5), scale)
    return b.op("Add", b.op("Mul", standardize(b, x, 1e-5), scale), bias)


def attention(b, x, shape):
    query, key, value = (project(b, x, shape) for _ in range(3))
    scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 2, 1]))
    scores = b.op("Div", scores, shape[-1] ** 0.5)
    if b.pick(True, False):
        scores = b.op("Where", np.tri(shape[1], dtype=bool), scores, -20.0)
    return b.op("MatMul", b.op("Softmax", scores, axis=-1), value)


def pool(b, x, shape):
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    if b.pick(True, False):
        return b.op("MaxPool", x, **window)
    return b.op("AveragePool", x, count_include_pad=b.pick(0, 1), **window)


def gate(b, x, shape):
    summary = b.reduce(b.pick("ReduceMean", "ReduceMax", "ReduceSum"), x, [b.pick(1, 2, -1)])
    return b.op("Mul", x, b.op("Sigmoid", b.op("Mul", summary, 0.5)))


def shuffle(b, x, shape):
    groups = b.op("Reshape", x, [0, 2, shape[1] // 2, -1])
    return b.op(
        "Reshape", b.op("Transpose", groups, perm=[0, 2, 1, 3]), b.pick(list(shape), [-1, *shape[1:]])
    )


def rotate(b, x, shape):
    half = shape[-1] // 2
    low, high = (b.op("Slice", x, [start], [start + half], [-1]) for start in (0, half))
    return b.op("Concat", b.op("Neg", high), low, axis=-1)


def select(b, x, shape):
    chosen = b.op(b.pick("Greater", "Less"), x, b.pick(0.25, b.weight(shape[-1])))
    return b.op("Where", chosen, x, b.op("Sub", b.op("Mul", x, 0.5), 0.125))


def branch(b, x, shape):
    taken = b.op("Greater", b.op("ReduceMax", x, keepdims=0), b.pick(0.1, 50.0))
    then, otherwise = (b.body(lambda: ([], [b.info(layer(b, x, shape), shape)])) for _ in range(2))
    return b.op("If", taken, then_branch=then, else_branch=otherwise)


def loop(b, x, shape):
    def write():
        step, going, state = b.name("step"), b.name("going"), b.name("state")
        scalar = helper.make_tensor_value_info
        inputs = [scalar(step, TensorProto.INT64, []), scalar(going, TensorProto.BOOL, [])]
        result = b.op("Add", layer(b, state, shape), x)
        outputs = [scalar(b.op("Identity", going), TensorProto.BOOL, []), b.info(result, shape)]
        return [*inputs, b.info(state, shape)], outputs

    return b.op("Loop", b.pick(2, 3), True, x, body=b.body(write))


def classifier(b, x, shape):
    """Returns ten scores for each item of the batch. It is the only block that changes the shape."""
    pooled = b.op("GlobalAveragePool", x) if len(shape) == 4 else b.reduce("ReduceMean", x, [-1])
    weight, transposed = b.weight(shape[1], 10), b.pick(0, 1)
    flat = b.op("Flatten", pooled)
    scores = b.op("Gemm", flat, weight.T if transposed else weight, b.weight(10), transB=transposed)
    return b.op("Softmax", scores, axis=-1) if b.pick(True, False) else scores


def _draw(rng, opset, dtype):
    b = Builder(opset, dtype, rng)
    shape = b.pick((2, 4, 8, 8), (1, 8, 6, 10), (2, 6, 16), (1, 8, 8), (2, 12, 32))
    blocks = [layer, residual, repeated, norm, gate, shuffle, rotate, select, branch, loop]
    blocks += [pool, conv] if len(shape) == 4 else [attention, dense]
    tensors = ["x"]
    for index in rng.permutation(len(blocks))[: b.pick(2, 3, 4)]:
        tensors.append(blocks[index](b, tensors[-1], shape))
    outputs = [b.info(name, shape) for name in b.pick(tensors[-1:], tensors[-1:], tensors[-2:])]
    if b.pick(True, False, False):
        outputs[-1] = b.info(classifier(b, tensors[-1], shape), (shape[0], 10))
    graph = helper.make_graph(b.nodes, "random", [b.info("x", shape)], outputs, b.constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return model, {"x": rng.normal(size=shape).astype(dtype)}


def generate(seed):
    """Returns a model and inputs for it. One model in five is in float16."""
    rng = np.random.default_rng(seed)
    opset, dtype = int(rng.choice(OPSETS)), np.float16 if seed % 5 == 4 else np.float32
    while True:
        model, feeds = _draw(rng, opset, dtype)
        if len(nodes_in(model)) in SIZES:
            return model, feeds
