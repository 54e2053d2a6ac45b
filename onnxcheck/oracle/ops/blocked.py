"""ONNX Runtime's moves into and out of its blocked layout, on the layouts of the Reorder kernel.

A blocked tensor has the shape of a padded NCHW one, but holds its elements in the order of nChw8c or nChw16c.
"""

from functools import cache

import numpy as np
import onnx

from onnxcheck.custom_ops.layouts import Layout, parse_layout
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import moved, require
from onnxcheck.oracle.registry import NoOracle, kernel

_DOMAIN = "com.microsoft.nchwc"


@kernel("ReorderInput", domain=_DOMAIN)
def reorder_input(x: Interval, *, channels_last: int = 0) -> Interval:
    def move(array: Array) -> Array:
        logical = np.moveaxis(array, -1, 1) if channels_last else array
        layout = _layout(logical.shape)
        return layout.pack(logical).reshape(layout.padded)

    return moved(move, x)


@kernel("ReorderOutput", domain=_DOMAIN)
def reorder_output(x: Interval, *, channels: int, channels_last: int = 0) -> Interval:
    layout = _layout(x.shape)
    require(layout.padded == x.shape and 0 < channels <= x.shape[1], "the channels do not fill whole blocks")

    def move(array: Array) -> Array:
        logical = layout.unpack(array.ravel())[:, :channels]
        return np.moveaxis(logical, 1, -1) if channels_last else logical

    return moved(move, x)


def _layout(dims: tuple[int, ...]) -> Layout:
    return parse_layout(f"aB{'cdefghijkl'[: len(dims) - 2]}{_block_size()}b", dims)


@cache
def _block_size() -> int:
    """It follows the processor's vector width, and shows only in how far ONNX Runtime pads four channels."""
    import onnxruntime

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["{_DOMAIN}": 1]>
        probe (float[1, 4, 1, 1] x) => (float[1, padded, 1, 1] y) {{ y = {_DOMAIN}.ReorderInput(x) }}""")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        raise NoOracle("ONNX Runtime has no blocked layout on this processor") from error
    return session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1]
