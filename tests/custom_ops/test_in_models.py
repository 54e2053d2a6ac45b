"""Models that hold the reference kernels, through the jobs; and the examples of the manual."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
from custom_op_support import HEADER, session

import onnxcheck

MODEL = onnx.parser.parse_model(
    HEADER
    + """g (float[1, 2, 4, 4] x) => (int16[8] y, uint8[1, 2, 2, 2] largest)
    <int64[1] flat = {-1}, int64[4] image = {1, 4, 4, 2}, int64[1] count = {8}, float low = {0}, float high = {1},
     int32[1, 5] cdf = {0, 1, 2, 3, 4}, float[1] scale = {3}> {
        unit = Sigmoid(x)
        source = Reshape(unit, flat)
        codes = ai.onnxcheck.Reorder <dims = [1, 2, 4, 4], src_layout = "nchw", dst_layout = "nhwc", to = 2>
            (source, scale)
        nhwc = Reshape(codes, image)
        mean, a, b = ai.onnxcheck.QuantizedAvgPool <ksize = [1, 2, 2, 1], strides = [1, 2, 2, 1]> (nhwc, low, high)
        largest, c, d = ai.onnxcheck.QuantizedMaxPool <ksize = [1, 1, 1, 1], strides = [1, 1, 1, 1]> (mean, a, b)
        row = Reshape(mean, flat)
        symbols = Cast <to = 5> (row)
        stream = ai.onnxcheck.RangeEncode <precision = 2> (symbols, cdf)
        y = ai.onnxcheck.RangeDecode <precision = 2> (stream, count, cdf)
    }"""
)
FEEDS = {"x": np.random.default_rng(0).normal(0, 3, (1, 2, 4, 4)).astype(np.float32)}


def test_check():
    report = onnxcheck.check(MODEL, inputs=FEEDS)
    assert report.verdict == "pass"
    assert sum(node.status == "python" for node in report.nodes) == 5


def test_the_rewritten_model_runs_in_a_stock_session():
    checked = onnx_ir.to_proto(onnxcheck.rewrite(MODEL))
    y, largest = session(checked).run(None, FEEDS)
    assert y.tolist() == largest.ravel().tolist() and y.any()


@pytest.mark.parametrize(
    "code",
    re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/custom-ops.md").read_text(), re.S),
    ids=lambda code: code.split("\n")[0],
)
def test_the_examples_in_the_manual(code):
    assert "assert" in code
    exec(code, {})
