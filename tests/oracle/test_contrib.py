import numpy as np
import pytest
from against_runtime import check, codes, label, node, normal

X, Y, ROW = normal(2, 5, 16), normal(2, 5, 16, seed=1), normal(16)
GAIN, PAST, LONGER = normal(16, seed=1), normal(2, 2, 3, 8), normal(2, 7, 16)
PROJECTION = normal(16, 48, scale=0.2), normal(48, scale=0.2)
MASK, IDS = np.int32([[1, 1, 1, 0, 0], [1] * 5]), np.abs(codes(2, 5, dtype="i4", high=6))
IMAGE, FILTERS = normal(1, 3, 6, 6), normal(4, 3, 3, 3)

HEALTHY = [
    node("ms.Gelu", X),
    node("ms.BiasGelu", X, ROW),
    node("ms.FastGelu", X, ROW),
    node("ms.QuickGelu", X, alpha=1.3),
    node("ms.FusedMatMul", X, Y, alpha=0.3, transB=1),
    node("ms.FusedMatMul", X, Y, transA=1, transBatchA=1, transBatchB=1),
    node("ms.FusedGemm", X[0], Y[0], normal(5), transB=1, activation="LeakyRelu", activation_alpha=0.3),
    node("ms.FusedConv", IMAGE, FILTERS, normal(4), normal(1, 4, 4, 4), activation="Relu"),
    node("ms.FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[0.0, 6.0], pads=[1] * 4),
    node("SimplifiedLayerNormalization", X, GAIN, outputs=2),
    node("ms.SkipLayerNormalization", X, Y, GAIN, ROW, -ROW),
    node("ms.SkipSimplifiedLayerNormalization", X, Y[:1], GAIN, ROW, epsilon=1e-3),
    node("ms.EmbedLayerNormalization", IDS, MASK, LONGER[0], LONGER[1], X[:, 0], GAIN, ROW, MASK, outputs=3),
    node("ms.Attention", X, *PROJECTION, MASK, num_heads=2),
    node(
        "ms.Attention",
        X,
        *PROJECTION,
        np.int32([4, 5, 1, 0]),
        None,
        normal(2, 2, 5, 5),
        num_heads=2,
        scale=0.2,
    ),
    node(
        "ms.Attention",
        X,
        *PROJECTION,
        None,
        np.stack([PAST, -PAST]),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    node("ms.MultiHeadAttention", X, LONGER, -LONGER, normal(48), np.int32([3, 7]), num_heads=4),
    node(
        "ms.MultiHeadAttention",
        X,
        Y,
        X,
        None,
        None,
        None,
        PAST,
        -PAST,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    node("ms.RotaryEmbedding", X, [2], normal(9, 4), normal(9, 4, seed=1)),
    node(
        "ms.RotaryEmbedding",
        X,
        IDS.astype("q"),
        normal(9, 2),
        -normal(9, 2),
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=4,
    ),
    node("Attention", X, LONGER, -LONGER, normal(5, 7), q_num_heads=2, kv_num_heads=2, opset=23),
    node("Attention", PAST, PAST[:, :1], -PAST[:, 1:], is_causal=1, softcap=3.0, opset=23),
    node("RotaryEmbedding", X, normal(9, 4), -normal(9, 4), IDS.astype("q"), num_heads=2, opset=23),
]


@pytest.mark.parametrize("case", HEALTHY, ids=label)
def test_the_runtime_is_accepted_and_a_fault_is_not(case):
    check(case)
