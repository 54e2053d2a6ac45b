"""Sound conversions of the real models to narrower types, by the tools that people use."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import onnx
from measure import fetch, sample_inputs
from onnx import helper, numpy_helper
from onnxruntime.quantization import (
    CalibrationMethod,
    QuantFormat,
    QuantType,
    quant_pre_process,
    quantize_dynamic,
)
from onnxruntime.quantization import matmul_nbits_quantizer as nbits
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

# isort: split
import converters  # `measure` puts the tests on the path

logging.disable(logging.WARNING)
CALIBRATION_SEEDS = range(100, 108)  # the comparisons use other samples


class Recipe(NamedTuple):
    type: str
    model: str
    tool: str
    convert: Callable  # takes the source's path, the target's, and samples

    def __str__(self):
        return f"{self.model}, {self.type}, {self.tool}"

    def converted(self, folder):
        """The converted model's path. It is made on first use."""
        target = Path(folder, f"{'-'.join(str(self).replace(',', '').split())}.onnx")
        if not target.exists():
            self.convert(fetch(self.model), target, [sample_inputs(self.model, x) for x in CALIBRATION_SEEDS])
        return target


def bfloat16(source, target, samples):
    """The CPU provider has few bfloat16 kernels, so each product's operands are cast to that type and back."""
    model = onnx.load(source)
    weights, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        for place, name in enumerate(node.input[:2] if node.op_type in ("Conv", "Gemm", "MatMul") else ()):
            narrow, node.input[place] = f"{node.name}/narrow{place}", f"{node.name}/wide{place}"
            if name in weights:
                rounded = numpy_helper.to_array(weights[name]).astype(ml_dtypes.bfloat16)
                weights[name].CopyFrom(numpy_helper.from_array(rounded, narrow))
            else:
                nodes.append(helper.make_node("Cast", [name], [narrow], to=onnx.TensorProto.BFLOAT16))
            nodes.append(helper.make_node("Cast", [narrow], [node.input[place]], to=onnx.TensorProto.FLOAT))
        nodes.append(node)
    model.graph.CopyFrom(
        helper.make_graph(nodes, "g", model.graph.input, model.graph.output, weights.values())
    )
    onnx.save(model, target)


def at_opset(opset, convert):
    """Some tools write ops of a later opset, and leave the others as they are."""

    def upgraded(source, target, samples):
        onnx.save(onnx.version_converter.convert_version(onnx.load(source), opset), target)
        convert(target, target, samples)

    return upgraded


def static(source, target, samples, **options):
    quant_pre_process(source, target, skip_symbolic_shape=True)
    converters.qdq(target, target, samples, **options)


def dynamic(source, target, samples, **options):
    quantize_dynamic(source, target, **options)


def four_bits(source, target, samples, algorithm=lambda reader: None, **options):
    config = algorithm(converters.Samples(samples))
    quantizer = nbits.MatMulNBitsQuantizer(str(source), block_size=32, algo_config=config, **options)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def bnb4(source, target, samples):
    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=64)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def published(source, target, samples):
    target.write_bytes(fetch("minilm_int8").read_bytes())


def _gptq(reader):
    return nbits.GPTQWeightOnlyQuantConfig(reader, block_size=32, mse=True)


_U8U8 = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
_U8S7 = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
_PRODUCTS = {"op_types_to_quantize": ["MatMul"], "extra_options": {"MatMulConstBOnly": True}}

#: The first of each type and model is the one in which faults are planted. None saturates on any CPU.
RECIPES = [
    Recipe("float32", "minilm", "opset 17", at_opset(17, lambda source, target, samples: None)),
    *(
        Recipe("float32", name, "ONNX Runtime's optimiser", converters.optimized)
        for name in ("minilm", "resnet")
    ),
    *(
        Recipe("float16", name, "ONNX Runtime's converter", converters.float16)
        for name in ("minilm", "resnet")
    ),
    *(Recipe("bfloat16", name, "Casts", at_opset(17, bfloat16)) for name in ("minilm", "resnet")),
    Recipe("int8", "minilm", "as published", published),
    Recipe("int8", "minilm", "dynamic U8U8", partial(dynamic, weight_type=QuantType.QUInt8)),
    Recipe("int8", "minilm", "QDQ of MatMul", at_opset(17, partial(static, **_U8S7, **_PRODUCTS))),
    Recipe("int8", "resnet", "QDQ by channel", partial(static, **_U8S7)),
    Recipe("int8", "resnet", "QDQ U8U8", partial(static, **_U8U8)),
    Recipe(
        "int8",
        "resnet",
        "QDQ percentile",
        partial(static, **_U8S7, calibrate_method=CalibrationMethod.Percentile),
    ),
    Recipe("int8", "resnet", "QOperator", partial(static, **_U8S7, quant_format=QuantFormat.QOperator)),
    Recipe("int8", "resnet", "dynamic U8U8", partial(dynamic, weight_type=QuantType.QUInt8)),
    Recipe("4 bits", "minilm", "default", four_bits),
    Recipe("4 bits", "minilm", "symmetric", partial(four_bits, is_symmetric=True, accuracy_level=4)),
    Recipe("4 bits", "minilm", "QDQ", at_opset(21, partial(four_bits, quant_format=QuantFormat.QDQ))),
    Recipe(
        "4 bits",
        "minilm",
        "with embeddings",
        at_opset(21, partial(four_bits, op_types_to_quantize=("MatMul", "Gather"))),
    ),
    Recipe(
        "4 bits", "minilm", "RTN", partial(four_bits, algorithm=lambda _: nbits.RTNWeightOnlyQuantConfig())
    ),
    Recipe(
        "4 bits",
        "minilm",
        "k-quant",
        partial(four_bits, algorithm=lambda _: nbits.KQuantWeightOnlyQuantConfig()),
    ),
    Recipe(
        "4 bits",
        "minilm",
        "HQQ",
        partial(four_bits, algorithm=lambda _: nbits.HQQWeightOnlyQuantConfig(block_size=32)),
    ),
    Recipe("4 bits", "minilm", "GPTQ with MSE ranges", partial(four_bits, algorithm=_gptq)),
    Recipe("4 bits", "minilm", "NF4", bnb4),
]
