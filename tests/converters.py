"""ONNX Runtime's own converters, from a path to a path."""

import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.onnx_model import OnnxModel


class Samples(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def optimized(source, target, samples=()):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(source, options)
    return target


def float16(source, target, samples=(), keep=None):
    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=keep)
    onnx.save(model.model, target)
    return target


def dynamic(source, target, samples=(), keep=None):
    quantization.quantize_dynamic(source, target, nodes_to_exclude=keep)
    return target


def qdq(source, target, samples, keep=None, **options):
    quantization.quantize_static(source, target, Samples(samples), nodes_to_exclude=keep, **options)
    return target


def qoperator(source, target, samples, keep=None):
    form = {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    }
    return qdq(source, target, samples, keep, **form)


def four_bit(source, target, samples=(), keep=None):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, nodes_to_exclude=keep)
    quantizer.process()
    onnx.save(quantizer.model.model, target)
    return target


def with_weight(source, name, change):
    """A copy of the model in which `change` has been applied to one initializer."""
    model = onnx.ModelProto()
    model.CopyFrom(source if isinstance(source, onnx.ModelProto) else onnx.load(source))
    [tensor] = [x for x in model.graph.initializer if x.name == name]
    old = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(change(old).astype(old.dtype), name))
    return model
