"""Holds ONNX Runtime's result for one node to the oracle's bounds."""

import numpy as np
import onnx
import onnx_ir as ir

from onnxcheck.graph.region import Region
from onnxcheck.oracle.arithmetic import Arithmetic
from onnxcheck.oracle.evaluate import evaluate


def normal(*shape, scale=1.0, seed=0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype("f")


def codes(*shape, dtype="u1", high=None):
    info = np.iinfo(dtype)
    low, high = (-high if info.min else 0, high) if high else (info.min, info.max)
    return np.random.default_rng(shape).integers(low, high, shape, dtype, endpoint=True)


def node(op, *inputs, outputs=1, opset=22, **attributes):
    """A model of one node, and its feed. `op` may start with "ms."; an input may be None."""
    feed = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs) if x is not None}
    names = [f"x{index}" * (x is not None) for index, x in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)]
    domain = "com.microsoft" * op.startswith("ms.")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op.removeprefix("ms."), names, results, domain=domain, **attributes)],
        op,
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def label(case):
    return case[0].graph.name


def bounds(case):
    model, feed = case
    return evaluate(Region.whole(ir.from_proto(model)), feed, Arithmetic())


def run(case):
    import onnxruntime  # after onnxcheck, which turns its telemetry off

    model, feed = case
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def check(case, fault=1e-4):
    """The runtime's results are accepted. The first is not once it is scaled, or shifted by one element."""
    found, results = bounds(case), run(case)
    for bound, result in zip(found, results, strict=True):
        assert (bound.shape, bound.dtype) == (result.shape, result.dtype)
        assert bound.contains(result).all()
    if found[0].is_float:
        assert not found[0].contains(results[0].astype("d") * (1 + fault)).all()
    assert not found[0].contains(np.roll(results[0], 1)).all()
