"""The pooling and reorder kernels at work in the verdict, against ONNX Runtime's own ops."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
from custom_op_support import session, vectors

from onnxcheck.custom_ops.pooling import quantized_avg_pool
from onnxcheck.graph.region import Region
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.values import judge_values

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "com.microsoft.nchwc": 1]>'
RANDOM = np.random.default_rng(0)


def judged(text, x, damage=lambda y: y):
    """Holds ONNX Runtime's result, and as the candidate a damaged copy, to the oracle."""
    model = ir.from_onnx_text(HEADER + text)
    [y] = session(ir.to_proto(model)).run(None, {"x": x})
    return judge_values(Region.whole(model), {"x": x}, [y], [damage(y)], Policy(screen=False))


def one_code_off(y):
    return y ^ y.dtype.type(1)


def pool(body, dtype="uint8", scales=(1, 1), zeros=(0, 0)):
    constants = f"float sx = {{{scales[0]}}}, float sy = {{{scales[1]}}}"
    constants += f", {dtype} zx = {{{zeros[0]}}}, {dtype} zy = {{{zeros[1]}}}"
    return f"g ({dtype}[] x) => ({dtype}[] y) <{constants}> {{ {body} }}"


def qlinear(attributes, op_type="QLinearAveragePool"):
    return f"y = com.microsoft.{op_type} <{attributes}> (x, sx, zx, sy, zy)"


@pytest.mark.parametrize(
    ("rank", "op_type", "attributes"),
    [
        (1, "QLinearAveragePool", "kernel_shape = [4], pads = [1, 2], "),
        (2, "QLinearAveragePool", 'kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER", '),
        (2, "QLinearAveragePool", "kernel_shape = [2, 2], pads = [1, 0, 1, 1], count_include_pad = 1, "),
        (2, "QLinearAveragePool", "kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, "),
        (
            2,
            "QLinearAveragePool",
            "kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1, ",
        ),
        (2, "QLinearAveragePool", "kernel_shape = [7, 7], "),
        (3, "QLinearAveragePool", "kernel_shape = [2, 1, 7], "),
        (2, "QLinearGlobalAveragePool", ""),
    ],
)
def test_healthy_pools_pass_and_one_code_off_fails(rank, op_type, attributes):
    parameters = [((1, 1), (0, 0)), ((0.037, 0.037), (3, 3)), ((0.1, 0.03), (101, 7))]
    for dtype, last, (scales, zeros) in itertools.product(["uint8", "int8"], [0, 1], parameters):
        x = RANDOM.integers(0, 256, [7] * (rank + 2)).astype(dtype)
        text = pool(qlinear(f"{attributes}channels_last = {last}", op_type), dtype, scales, zeros)
        assert judged(text, x).status == "pass"
        assert judged(text, x, one_code_off).symptom.wrong_side == "candidate"


@vectors("quantized_pooling", "pool")
def test_recorded_results_of_onnx_runtime_pass(case, arrays):
    x, padding = arrays["input"], {"SAME": "SAME_UPPER", "VALID": "VALID"}[case["padding"]]
    window = f'kernel_shape = {case["ksize"]}, strides = {case["strides"]}, auto_pad = "{padding}"'
    if case["op"] == "max":
        body = f"a = Transpose <perm = [0, 3, 1, 2]> (x)\n b = MaxPool <{window}> (a)\n"
        text, right = pool(body + "y = Transpose <perm = [0, 2, 3, 1]> (b)", x.dtype), arrays["output_ort"]
    else:
        text = pool(
            qlinear(f"{window}, channels_last = 1"),
            x.dtype,
            [case["ort_scale"]] * 2,
            [case["ort_zero_point"]] * 2,
        )
        right = arrays["output_ort_scaled"]
    region = Region.whole(ir.from_onnx_text(HEADER + text))
    assert judge_values(region, {"x": x}, None, [right], Policy()).status != "fail"


QDQ = """a = DequantizeLinear(x, sx, zx)
    b = AveragePool <kernel_shape = [2, 7]> (a)
    y = QuantizeLinear(b, sy, zy)"""


@pytest.mark.parametrize("body", [qlinear("kernel_shape = [2, 7]"), QDQ], ids=["QLinear", "QDQ"])
@pytest.mark.parametrize(("rounding", "status"), [("onednn", "pass"), ("eigen", "fail")])
def test_the_rounding_of_a_side_that_is_one_code_off_is_named(body, rounding, status):
    x = RANDOM.integers(0, 256, (1, 4, 30, 30), np.uint8)
    window = {"ksize": [1, 2, 7, 1], "strides": [1, 1, 1, 1], "padding": "VALID", "rounding": rounding}
    other = quantized_avg_pool(x.transpose(0, 2, 3, 1), np.float32(0), np.float32(255), **window)[0]
    judgement = judged(pool(body), x, lambda y: other.transpose(0, 3, 1, 2))
    [note] = [note for note in judgement.notes if note.kind == "rounding"]
    assert judgement.status == status
    assert f"({rounding}) and the reference rounds halves to even" in note.message


def test_integer_max_pool():
    x = RANDOM.integers(-128, 0, (2, 3, 9, 8), np.int8)
    text = pool("y = MaxPool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 2, 0]> (x)", "int8")
    assert judged(text, x).status == "pass"
    assert judged(text, x, one_code_off).symptom.wrong_side == "candidate"


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("ReorderInput", (2, 20, 3, 5)),
        ("ReorderInput <channels_last = 1>", (2, 3, 5, 20)),
        ("ReorderOutput <channels = 28>", (2, 32, 3, 5)),
        ("ReorderOutput <channels = 28, channels_last = 1>", (2, 32, 3, 5)),
    ],
)
def test_blocked_reorders(node, shape):
    x = RANDOM.random(shape, np.float32)
    text = f"g (float[] x) => (float[] y) {{ y = com.microsoft.nchwc.{node} (x) }}"
    try:
        healthy = judged(text, x)
    except Exception as error:
        if "not a registered" in str(error):
            pytest.skip("this processor has no blocked layout")
        raise
    assert healthy.status == "pass"
    assert judged(text, x, lambda y: y[:, ::-1]).symptom.wrong_side == "candidate"
