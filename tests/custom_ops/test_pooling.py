from fractions import Fraction

import numpy as np
import pytest
from custom_op_support import assert_same, call, vectors
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxcheck.custom_ops.pooling import dequantize, quantize, quantized_avg_pool, quantized_max_pool
from onnxcheck.errors import InputError

RANGE = np.float32(-1), np.float32(1)


@vectors("quantized_pooling", "pool")
def test_vectors(case, arrays):
    def pool(x, **rounding):
        window = {
            "ksize": [1, *case["ksize"], 1],
            "strides": [1, *case["strides"], 1],
            "padding": case["padding"],
        }
        limits = [np.float32(case["min"]), np.float32(case["max"])]
        op_type = f"Quantized{case['op'].title()}Pool"
        y, *passed_on = call(op_type, [x, *limits], [x.dtype, "f", "f"], **window, **rounding)
        assert passed_on == limits
        return y

    x = arrays["input"]
    assert_same(pool(x), arrays["output_onednn"])
    if case["op"] == "avg":
        assert_same(pool(x, rounding="eigen"), arrays["output_eigen"])
        whole_image = case["ksize"] == list(x.shape[1:3]) and case["padding"] == "VALID"
        assert_same(pool(x, rounding="onednn" if whole_image else "half_even"), arrays["output_ort"])
    if "input_float" in arrays:  # TensorFlow's own two tests
        codes = pool(quantize(arrays["input_float"], case["min"], case["max"]))
        np.testing.assert_allclose(
            dequantize(codes, case["min"], case["max"]), arrays["expected_float"], atol=0.2
        )


@vectors("quantized_pooling", "mapping")
def test_mapping_vectors(case, arrays):
    limits = case["min"], case["max"]
    assert_same(quantize(arrays["floats"], *limits, arrays["codes"].dtype), arrays["quantized"])
    assert_same(dequantize(arrays["codes"], *limits), arrays["dequantized"])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(-1000, 1000), st.integers(1, 1000), st.sampled_from([np.uint8, np.int8]))
def test_every_code_survives_a_round_trip(low, span, dtype):
    codes, limits = np.arange(256).astype(dtype), (low / 7, (low + span) / 7)
    assert_same(quantize(dequantize(codes, *limits), *limits, dtype), codes)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 20), st.integers(1, 25), st.integers(1, 25), st.sampled_from([np.uint8, np.int8]))
def test_same_padding_against_plain_loops(length, size, stride, dtype):
    x = np.random.default_rng(length).integers(0, 256, (1, length, 1, 1)).astype(dtype)
    starts = range(0, length, stride)
    pad = max(starts[-1] + size - length, 0) // 2
    cells = [x.ravel().tolist()[max(start - pad, 0) : start - pad + size] for start in starts]
    window = {"ksize": [1, size, 1, 1], "strides": [1, stride, 1, 1]}
    assert quantized_max_pool(x, *RANGE, **window)[0].ravel().tolist() == [max(c) for c in cells]
    averages = quantized_avg_pool(x, *RANGE, **window, rounding="half_even")[0]
    assert averages.ravel().tolist() == [round(Fraction(sum(c), len(c))) for c in cells]


@pytest.mark.parametrize(
    ("shape", "size", "padding", "result"),
    [
        ((1, 200, 200, 1), 2**62, "SAME", (1, 200, 200, 1)),
        ((1, 2, 2, 1), 3, "VALID", (1, 0, 0, 1)),
        ((0, 2, 0, 1), 2, "SAME", (0, 2, 0, 1)),
    ],
)
def test_huge_windows_and_empty_results(shape, size, padding, result):
    window = {"ksize": [1, size, size, 1], "strides": [1, 1, 1, 1], "padding": padding}
    assert_same(
        quantized_avg_pool(np.full(shape, 255, "u1"), *RANGE, **window)[0], np.full(result, 255, "u1")
    )


@pytest.mark.parametrize(
    "bad",
    [
        {"x": np.zeros((1, 4, 4, 1), np.float32)},
        {"x": np.zeros((4, 4), np.uint8)},
        {"min": np.float32(np.nan)},
        {"min": np.float32(2)},
        {"max": np.float32([1, 2])},
        {"ksize": [2, 2]},
        {"ksize": [1, 2, 2, 2]},
        {"ksize": [1, 9, 9, 1]},
        {"strides": [1, 0, 1, 1]},
        {"padding": "FULL"},
        {"rounding": "up"},
    ],
)
def test_a_bad_argument_is_named(bad):
    good = {"x": np.zeros((1, 4, 4, 1), np.uint8), "min": RANGE[0], "max": RANGE[1]}
    good |= {"ksize": [1, 2, 2, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
    with pytest.raises(InputError, match=f"`{next(iter(bad))}`"):
        quantized_avg_pool(**good | bad)
