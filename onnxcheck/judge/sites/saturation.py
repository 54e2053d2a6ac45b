"""Estimates what a site would lose on an x86 CPU without VNNI, whichever CPU this is.

There an integer kernel multiplies uint8 activations by int8 weights with the instruction `vpmaddubsw`, which
adds each two neighbouring products in 16 bits. 255 * 127 * 2 does not fit, so the sum *saturates*.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from onnxcheck.align.trace import MissingTensor, Trace
from onnxcheck.graph.region import Region
from onnxcheck.numerics.distance import l2
from onnxcheck.numerics.dtypes import Array

_ROWS = 64  # of the activations, from which the estimate is taken
_CHANNELS = 256  # of the weights, likewise
_TOP_CODE = np.iinfo(np.uint8).max
_INT16 = np.iinfo(np.int16)
# Where an integer op has its activations, their zero point, and its weights.
_INTEGER_OPS = {
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), (0, 2, 3)),
    "MatMulInteger": (0, 2, 1),
    "MatMulIntegerToFloat": (0, 4, 1),
}

_DYNAMIC_OPS = ("DynamicQuantizeLSTM", "DynamicQuantizeMatMul")  # they quantise their first input themselves


class _Product(NamedTuple):
    """A node that multiplies codes, and its operands."""

    node: ir.Node
    activations: Array  # as uint8
    zero: float  # of those
    weights: Array


def expected_loss(trace: Trace, region: Region) -> float:
    """Returns the relative L2 error that saturation would add to the worst of these converted nodes."""
    try:
        return max((_loss(product) for node in region.nodes for product in _products(trace, node)), default=0)
    except MissingTensor:
        return 0.0


def has_integer_kernel(region: Region) -> bool:
    """Tells whether these nodes can saturate as they are written, and not only once they are fused."""
    return any(node.op_type in (*_INTEGER_OPS, *_DYNAMIC_OPS) for node in region.nodes)


def _products(trace: Trace, node: ir.Node) -> Iterator[_Product]:
    """Yields the node's product if ONNX Runtime computes it from uint8 and int8."""
    inputs = [*node.inputs, None, None, None]
    sources = [value.producer() if value else None for value in inputs[:2]]
    dequantizers = [x for x in sources if x and x.op_type == "DequantizeLinear"]
    is_fused = node.op_type in ("Conv", "Gemm", "MatMul") and len(dequantizers) == 2
    if is_fused:
        activations, _, zero = [*dequantizers[0].inputs, None][:3]
        weights = dequantizers[1].inputs[0]
    elif node.op_type in _INTEGER_OPS:
        activations, zero, weights = (inputs[place] for place in _INTEGER_OPS[node.op_type])
    elif node.op_type in _DYNAMIC_OPS:
        activations, zero, weights = inputs[0], None, inputs[1]
    else:
        return
    if not (activations and weights and trace.graph.is_fixed(weights) and trace[weights].dtype == np.int8):
        return
    codes, zero_point = trace[activations], float(trace[zero].mean()) if zero else 0.0
    if node.op_type in _DYNAMIC_OPS:
        low, high = float(codes.min(initial=0)), float(codes.max(initial=0))
        step = (high - low) / _TOP_CODE
        if 0 < step < math.inf:
            yield _Product(node, np.rint((codes - low) / step), -low / step, trace[weights])
    elif codes.dtype == np.uint8:
        yield _Product(node, codes, zero_point, trace[weights])
    elif codes.dtype == np.int8 and is_fused:  # the optimiser shifts them to uint8
        shift = -np.iinfo(np.int8).min
        yield _Product(node, codes.view(np.uint8) ^ np.uint8(shift), zero_point + shift, trace[weights])


def _loss(product: _Product) -> float:
    if not (product.activations.size and product.weights.size):
        return 0.0
    rows, channels = _of_conv(product) if "Conv" in product.node.op_type else _of_matrices(product)
    channels = channels[:: math.ceil(len(channels) / _CHANNELS)].astype(np.float32)
    rows = rows.astype(np.float32)
    lost = np.zeros((len(rows), len(channels)), np.float32)
    even, odd = channels[:, :-1:2], channels[:, 1::2]
    channel, pair = np.nonzero(_TOP_CODE * np.abs(even + odd) > _INT16.max)
    sums = rows[:, 2 * pair] * even[channel, pair] + rows[:, 2 * pair + 1] * odd[channel, pair]
    np.add.at(lost.T, channel, (sums - sums.clip(_INT16.min, _INT16.max)).T)
    if not lost.any():
        return 0.0
    return l2(lost) / (l2(np.einsum("rk,ck->rc", rows - product.zero, channels)) or l2(lost))


def _of_matrices(product: _Product) -> tuple[Array, Array]:
    """Returns some rows of the activations, and a row of weights for each column of the result."""
    attributes, weights = product.node.attributes, product.weights
    weights = weights[:, None] if weights.ndim == 1 else weights
    activations = product.activations.T if attributes.get_int("transA") else product.activations
    rows = activations.reshape(-1, activations.shape[-1])
    channels = weights if attributes.get_int("transB") else np.swapaxes(weights, -1, -2)
    picked = np.random.default_rng(0).integers(len(rows), size=_ROWS)
    return rows[picked], channels.reshape(-1, rows.shape[1])


def _of_conv(product: _Product) -> tuple[Array, Array]:
    """Returns some windows of the first group's input, and the filters. Both have their channels last."""
    _, depth, *kernel = product.weights.shape
    filters = np.moveaxis(product.weights, 1, -1).reshape(len(product.weights), -1)
    if depth == 1 and product.node.attributes.get_int("group", 1) == len(filters) > 1:
        return np.zeros((0, filters.shape[1])), filters  # depthwise kernels widen before they multiply
    images = np.moveaxis(product.activations[:, :depth], 1, -1)
    lacking = [(0, max(0, size - length)) for size, length in zip(kernel, images.shape[1:-1], strict=True)]
    images = np.pad(images, [(0, 0), *lacking, (0, 0)], constant_values=round(product.zero))
    windows = sliding_window_view(images, (1, *kernel, depth))
    places = np.random.default_rng(0).integers(windows.shape[: images.ndim], size=(_ROWS, images.ndim))
    return windows[tuple(places.T)].reshape(_ROWS, -1), filters
