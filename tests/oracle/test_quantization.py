import numpy as np
import pytest
from against_runtime import bounds, check, codes, label, node, normal

from onnxcheck.oracle.ops import block_quantized

f, u1, i1 = np.float32, np.uint8, np.int8
X, SCALES = normal(6, 40), np.abs(normal(6, 40)) / 50 + f(0.005)
A, B = (codes(5, 64), f(0.02), u1(120)), (codes(64, 7, dtype="i1", high=63), SCALES[0, :7], i1([0] * 7))
IMAGE, FILTERS = (codes(1, 4, 8, 8), f(0.02), u1(99)), (codes(6, 2, 3, 3), f(0.01), u1(130))
OUT, WIDE = (f(0.03), u1(101)), (f(0.2), u1(127))

HEALTHY = [
    node("QuantizeLinear", X, f(0.013)),
    node("QuantizeLinear", X, SCALES[:, 0], codes(6, dtype="i1", high=9), axis=0),
    node("QuantizeLinear", X, SCALES[:, :3], codes(6, 3), axis=1, block_size=16),
    node("QuantizeLinear", X, f(1e-4), np.int16(7)),
    node("ms.QuantizeLinear", X, *OUT),
    node("DequantizeLinear", *A),
    node("DequantizeLinear", codes(6, 40), SCALES[:, :3], codes(6, 3), block_size=16),
    node("DequantizeLinear", codes(6, dtype="i4"), SCALES[:, 0], axis=0),
    node("ms.DequantizeLinear", *A),
    node("DynamicQuantizeLinear", X, outputs=3),
    node("MatMulInteger", A[0], B[0], A[2], codes(7, dtype="i1", high=5)),
    node("ConvInteger", IMAGE[0], FILTERS[0], IMAGE[2], FILTERS[2], group=2, pads=[1, 0, 1, 2]),
    node("QLinearMatMul", *A, *B, *WIDE),
    node("QLinearConv", *IMAGE, *FILTERS, *WIDE, codes(6, dtype="i4", high=9999), group=2, strides=[2, 1]),
    node("ms.QLinearAdd", *A, codes(64), *OUT, f(0.05), u1(77)),
    node("ms.QLinearMul", *A, codes(5, 1), *OUT, f(0.05)),
    node("ms.QLinearSigmoid", *A, f(1 / 256), u1(0)),
    node("ms.QLinearLeakyRelu", *A, *OUT, alpha=0.2),
    node("ms.QLinearConcat", *OUT, *A, codes(2, 64), *OUT, axis=0),
    node("ms.QGemm", *A, *B, codes(7, dtype="i4", high=999), alpha=0.5),
    node("ms.QGemm", *A, B[0].T.copy(), *B[1:], None, *WIDE, transB=1),
    node("ms.MatMulIntegerToFloat", A[0], B[0], A[1], B[1], A[2], B[2], normal(7)),
    node("ms.DynamicQuantizeMatMul", normal(5, 64), *B, normal(7)),
    node("ms.MatMulNBits", X, codes(6, 3, 8), SCALES[:, :3], K=40, N=6, block_size=16),
    node(
        "ms.MatMulNBits",
        X,
        codes(6, 3, 8),
        SCALES[:, :3],
        codes(6, 2),
        None,
        normal(6),
        K=40,
        N=6,
        block_size=16,
    ),
    node("ms.MatMulNBits", X, codes(6, 2, 32), SCALES[:, :2], codes(6, 2), K=40, N=6, block_size=32, bits=8),
]


@pytest.mark.parametrize("case", HEALTHY, ids=label)
def test_the_runtime_is_accepted_and_a_fault_is_not(case):
    check(case)


def test_matmul_n_bits_may_hold_its_input_as_coarsely_as_it_declares():
    weights = codes(6, 4, 16), SCALES[:, :4]
    check(node("ms.MatMulNBits", normal(3, 128), *weights, K=128, N=6, block_size=32, accuracy_level=4), 0.2)


def test_truncation_is_rejected():
    (y,) = bounds(node("QuantizeLinear", X, f(0.03), i1(0)))
    assert not y.contains(np.trunc(X / f(0.03)).astype(i1)).all()


def test_a_tie_takes_either_code_only_where_the_division_rounds():
    (sure,) = bounds(node("QuantizeLinear", f([0.625, 0.875]), f(0.25), i1(1)))
    assert sure.is_exact and sure.value.tolist() == [3, 5]
    (unsure,) = bounds(node("QuantizeLinear", f([0.25, 0.26]), f(0.1), i1(0)))
    assert (unsure.lo.tolist(), unsure.hi.tolist()) == ([2, 3], [3, 3])


def test_infinity_saturates_and_nan_is_unspecified():
    (y,) = bounds(node("QuantizeLinear", f([np.inf, -np.inf, np.nan]), *OUT))
    assert (y.lo.tolist(), y.hi.tolist()) == ([255, 0, 0], [255, 0, 255])


@pytest.mark.parametrize("zeros", [None, codes(7, 1)], ids=["symmetric", "zero points"])
@pytest.mark.parametrize("groups", [None, np.int32([0, 1] * 16)], ids=["blocks", "g_idx"])
def test_packed_weights_give_the_same_bounds_in_pieces(zeros, groups, monkeypatch):
    weights = codes(7, 2, 8), np.abs(normal(7, 2)) / 50, zeros, groups
    case = node("ms.MatMulNBits", normal(3, 32), *weights, K=32, N=7, block_size=16)
    [whole] = bounds(case)
    monkeypatch.setattr(block_quantized, "_WEIGHTS_AT_ONCE", 3 * 32)
    [pieced] = bounds(case)
    np.testing.assert_allclose([pieced.lo, pieced.value, pieced.hi], [whole.lo, whole.value, whole.hi], 1e-12)
    if zeros is None or groups is None:  # with g_idx, ONNX Runtime ignores packed zero points
        check(case)
