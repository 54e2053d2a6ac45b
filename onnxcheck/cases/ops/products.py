"""Matrix products, and the ops that are made of them."""

import numpy as np

from onnxcheck.cases.generators import generates
from onnxcheck.cases.sketch import Sketch
from onnxcheck.numerics.dtypes import is_float, to_onnx

_EQUATIONS = [
    *("ij->ji", "ij->i", "ij->", "ijk->kj", "ii->i", "ii", "iji->j", "ji", "...ij->...ji", "...i->..."),
    *("i,i", "i,j", "ij,j", "ij,ij->ij", "ij,jk", "ij,kj->ki", "ij,jk->", "bij,bjk->bik", "bik,bjk->bji"),
    *("...ij,...jk->...ik", "bhid,bhjd->bhij", "iJ, Jk -> ik", ",i->i", "ij,jk,kl->il", "bi,ijk,bj->bk"),
]
_GATES = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_FINITE = ["special", "extreme"]  # where these spread or saturate depends on the algorithm


def matrices(d: Sketch) -> tuple[list[int], list[int]]:
    """Two shapes that MatMul takes."""
    (m, k, n), batch = d.sizes(3), d.several(d.between(0, 2), 1, 3)
    a, b = [*d.broadcastable(batch), m, k], [*d.broadcastable(batch), k, n]
    return [k] if d.chance(0.15) else a, [k] if d.chance(0.15) else b


@generates("MatMul", rounds=5)
def matmul(d: Sketch) -> None:
    d.node(*map(d.values, matrices(d)))


@generates("Gemm", rounds=4)
def gemm(d: Sketch) -> None:
    (m, k, n), flip_a, flip_b = d.sizes(3), d.flag(), d.flag()
    bias = d.values(d.broadcastable([m, n]))
    factors = (0.5, -2.0, 0.0) if is_float(d.dtype) else (2.0, 3.0)
    d.node(
        d.values([k, m] if flip_a else [m, k]),
        d.values([n, k] if flip_b else [k, n]),
        d.maybe(bias) if d.opset >= 11 else bias,
        alpha=d.maybe(*factors[:2]),
        beta=d.maybe(*factors),
        transA=flip_a,
        transB=flip_b,
    )


@generates("Einsum", rounds=10)
def einsum(d: Sketch) -> None:
    equation = d.pick(*_EQUATIONS)
    terms = equation.replace(" ", "").partition("->")[0].replace("...", ".").split(",")
    letters = sorted(set("".join(terms)))
    sizes = dict(zip(letters, d.sizes(len(letters)), strict=True))
    d.node(*(d.values([sizes[letter] for letter in term]) for term in terms), equation=equation)


@generates("Det", without=_FINITE)
def det(d: Sketch) -> None:
    size = 1 if d.flavour == "scalar" else d.between(2, 5)
    d.node(d.values([*d.shape(0, 2), size, size]))


@generates(*_GATES, rounds=6, without=_FINITE)
def recurrent(d: Sketch) -> None:
    (batch, width, hidden), steps = d.sizes(3, may_be_empty=1), d.between(1, 4)
    direction, layout = d.maybe("forward", "reverse", "bidirectional"), d.has("layout") and d.chance(0.15)
    ways, rows = 1 + (direction == "bidirectional"), hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op_type]
    state, size = [batch, ways, hidden] if layout else [ways, batch, hidden], max(width, hidden) ** -0.5
    other = d.pick(None, None, "Relu", "Softsign", "HardSigmoid", "LeakyRelu", "Elu")
    d.node(
        d.values([batch, steps, width] if layout else [steps, batch, width]),
        d.uniform([ways, rows, width], -size, size),
        d.uniform([ways, rows, hidden], -size, size),
        B=d.maybe(d.uniform([ways, 2 * rows])),
        sequence_lens=d.maybe(d.uniform([batch], 1, steps, np.int32)),
        initial_h=d.maybe(d.uniform(state)),
        initial_c=d.maybe(d.uniform(state)),
        P=d.pick(None, None, d.uniform([ways, 3 * hidden])),
        hidden_size=hidden,
        direction=direction,
        layout=1 if layout else None,
        clip=d.pick(None, None, 2.0),
        linear_before_reset=d.flag(),
        activations=other and [*_GATES[d.op_type][:-1], other] * ways,
        activation_alpha=d.maybe([0.25] * ways) if other in ("HardSigmoid", "LeakyRelu", "Elu") else None,
        activation_beta=d.maybe([0.75] * ways) if other == "HardSigmoid" else None,
        outputs=d.between(1, 3 if d.op_type == "LSTM" else 2),
    )


@generates("Attention", rounds=4, without=[*_FINITE, "empty"])
def attention(d: Sketch) -> None:
    (queries, keys, width), (batch, shared, repeats) = d.sizes(3), d.several(3, 1, 2)
    heads, flat, past, value_width = shared * repeats, d.chance(), d.pick(0, 0, 2), d.pick(width, 3)
    layouts = [(heads, queries, width), (shared, keys, width), (shared, keys, value_width)]
    mask = [*d.pick([], [batch, 1], [batch, heads]), queries, past + keys]
    caches = [d.uniform([batch, shared, past, size]) for size in (width, value_width) if past]
    outputs = d.pick(3, 4) if past else 1
    d.node(
        *(d.uniform([batch, n, h * w] if flat else [batch, h, n, w]) for h, n, w in layouts),
        d.maybe(d.uniform(mask), d.values(mask, bool) | (np.arange(past + keys) == 0)),
        *caches,
        q_num_heads=heads if flat else None,
        kv_num_heads=shared if flat else None,
        is_causal=d.flag(),
        scale=d.maybe(0.25, 1.0),
        softcap=d.pick(None, None, 0.5),
        left_window_size=d.pick(None, None, 1) if keys >= queries else None,
        qk_matmul_output_mode=d.maybe(0, 1, 3) if outputs == 4 else None,
        outputs=outputs,
    )


@generates("RotaryEmbedding", rounds=4, without=["empty"])
def rotary_embedding(d: Sketch) -> None:
    (batch, length, half), heads, flat = d.sizes(3), d.between(1, 3), d.chance()
    turned, positions = d.maybe(d.between(1, half)), d.maybe(d.uniform([batch, length], 0, length + 2, "q"))
    cache = [batch, length] if positions is None else [length + 3]
    d.node(
        d.values([batch, length, heads * 2 * half] if flat else [batch, heads, length, 2 * half]),
        *d.uniform([2, *cache, turned or half]),
        positions,
        num_heads=heads if flat else None,
        rotary_embedding_dim=turned and 2 * turned,
        interleaved=d.flag(),
    )


@generates("DFT", rounds=5, without=[*_FINITE, "empty"])
def dft(d: Sketch) -> None:
    shape, onesided = d.sizes(d.between(2, 3)), d.flag()
    axis = d.maybe(d.between(1, len(shape) - 1))
    length = d.maybe(np.array(d.between(1, 9), d.type_for("T2")))
    x = d.values([*shape, 1 if onesided else d.between(1, 2)])
    d.node(x, length, axis=axis, onesided=onesided, inverse=None if onesided else d.flag())


@generates("STFT", rounds=3, without=[*_FINITE, "empty"])
def stft(d: Sketch) -> None:
    (batch, size), onesided = d.sizes(2), d.maybe(0, 1)
    x, window = d.values([min(batch, 3), size + 6, d.between(1, 2) if onesided == 0 else 1]), d.chance()
    length = d.maybe(size) if window else size
    d.node(x, d.between(1, 3), d.uniform([size], 0, 1) if window else None, length, onesided=onesided)


@generates(
    "HannWindow",
    "HammingWindow",
    "BlackmanWindow",
    rounds=2,
    without=[*_FINITE, "empty", "scalar", "ties"],
    types=["float32", "float64"],
)
def cosine_window(d: Sketch) -> None:
    size = np.array(d.sizes(1)[0] + 2, d.type_for("T1"))
    d.node(size, periodic=d.maybe(0, 0, 1), output_datatype=to_onnx(d.dtype))


@generates("MelWeightMatrix", rounds=3, without=[*_FINITE, "empty", "ties"], types=["float32", "float64"])
def mel_weight_matrix(d: Sketch) -> None:
    rate, length, kind = d.pick(8000, 16000, 22050), d.pick(16, 25, 64, 400), d.type_for("T1")
    sizes = [np.array(x, kind) for x in (d.sizes(1)[0], length, rate)]
    edges = [np.array(x, np.float32) for x in (d.pick(0, 20, 300), rate / d.pick(2, 3))]
    d.node(*sizes, *edges, output_datatype=to_onnx(d.dtype))
