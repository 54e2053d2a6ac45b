"""Small regions, with their results on ONNX Runtime, for the tests of the judges."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnxcheck.graph.region import Region
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.values import judge_values


class Case:
    """A body of nodes that ends in y, with its inputs and its results on ONNX Runtime."""

    def __init__(self, body, **inputs):
        self.inputs = inputs
        text = f'<ir_version: 10, opset_import: ["": 20, "my": 1]> g () => (y) {{ {body} }}'
        self.proto = onnx.parser.parse_model(text)
        for name, x in inputs.items():
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            self.proto.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
        self.proto = onnx.shape_inference.infer_shapes(self.proto)
        self.region = Region.whole(ir.from_proto(self.proto))

    def run(self, **changed):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        return ort.InferenceSession(self.proto.SerializeToString(), options).run(None, self.inputs | changed)[
            0
        ]

    def judge(self, actual, expected=None, **policy):
        expected = self.run() if expected is None else expected
        return judge_values(self.region, self.inputs, [expected], [actual], Policy(**policy))


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (scale * np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)
