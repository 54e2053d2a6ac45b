"""Mixtures of experts. Each token goes through the few experts that its router scores highest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import hull, moved, require, unspecified
from onnxcheck.oracle.ops.activations import gelu, parameter, relu, softmax, swish
from onnxcheck.oracle.ops.block_quantized import coarsened, fields, middle
from onnxcheck.oracle.ops.contrib import microsoft, summed
from onnxcheck.oracle.ops.elementwise import add, div, maximum, minimum, mul, neg
from onnxcheck.oracle.ops.movement import concat, part, pieces, transpose
from onnxcheck.oracle.ops.products import matmul
from onnxcheck.oracle.ops.quantization import dequantized
from onnxcheck.oracle.ops.reductions import reduce_sum
from onnxcheck.oracle.ops.shapes import reshaped
from onnxcheck.oracle.registry import NoOracle

Layer = Callable[[int, Interval], Interval]  # one expert's product with some tokens, and its bias

_TIE = 2.0**-21  # scores so close can come out of a float32 Softmax in either order

_ACTIVATIONS: dict[str, Callable[[Interval], Interval]] = {
    "identity": lambda x: x,
    "relu": relu,
    "relu2": lambda x: mul(relu(x), relu(x)),
    "silu": swish,
    "gelu": lambda x: hull(gelu(x, approximate="tanh"), gelu(x)),  # the schema does not say which
    "geglu": lambda x: gelu(x, approximate="tanh"),
}


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The attributes that MoE and QMoE share."""

    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    k: int = 1
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = np.inf
    swiglu_limit_after_activation: int = 0
    use_sparse_mixer: int = 0

    def activated(self, x: Interval, linear: Interval | None) -> Interval:
        """`linear` is the result of the third layer. Without one, a gated activation finds it inside `x`."""
        if linear is None and self.activation_type in ("swiglu", "geglu"):
            require(self.swiglu_fusion in (1, 2), "a gate that is not fused needs a third layer")
            if self.swiglu_fusion == 1:
                x, linear = part(x, np.s_[:, ::2]), part(x, np.s_[:, 1::2])
            else:
                x, linear = pieces(x, [x.shape[1] // 2] * 2, 1)
        if linear is not None and self.activation_type == "swiglu":
            return self._swiglu(x, linear)
        require(
            self.activation_type in _ACTIVATIONS, f"{self.activation_type} is not an activation of experts"
        )
        x = _ACTIVATIONS[self.activation_type](x)
        return x if linear is None else mul(x, linear)

    def _swiglu(self, gate: Interval, linear: Interval) -> Interval:
        limit = parameter(self.swiglu_limit, gate)
        if self.swiglu_limit_after_activation:
            gate = minimum(swish(gate, alpha=self.activation_alpha), limit)
        else:
            gate = swish(minimum(gate, limit), alpha=self.activation_alpha)
        linear = maximum(minimum(linear, limit), neg(limit))
        return mul(gate, add(linear, parameter(self.activation_beta, gate)))

    def routes(self, scores: Interval, shares: Interval | None) -> tuple[Array, Interval]:
        """Each token's experts, and their weights: from `shares`, or else from the Softmax of the scores."""
        if self.use_sparse_mixer:
            raise NoOracle("the oracle has no sparse mixer")
        require(1 <= self.k <= scores.shape[1], "there are fewer experts than a token is to get")
        chosen = np.argsort(-scores.value, 1, kind="stable")[:, : self.k]
        weights = moved(lambda v: np.take_along_axis(v, chosen, 1), shares or softmax(scores))
        return chosen, div(weights, reduce_sum(weights, (1,))) if self.normalize_routing_weights else weights


def _mixture(
    x: Interval, scores: Interval, shares: Interval | None, layers: list[Layer | None], settings: _Settings
) -> Interval:
    current().fused = True
    tokens = reshaped(x, -1, x.shape[-1])
    require(scores.ndim == 2 and scores.shape[0] == tokens.shape[0], "each token needs one row of scores")
    if not x.size:
        return x
    chosen, weights = settings.routes(scores, shares)
    up, down, linear = layers
    assert up and down
    results = []
    for expert in np.unique(chosen):
        own = part(tokens, np.nonzero(chosen == expert)[0])
        results.append(
            down(expert, settings.activated(up(expert, own), linear(expert, own) if linear else None))
        )
    places = np.argsort(np.argsort(chosen, None, kind="stable")).reshape(chosen.shape)
    weighted = mul(part(concat(*results, axis=0), places), part(weights, np.s_[..., None]))
    y = summed(*(part(weighted, np.s_[:, each]) for each in range(settings.k)))
    return reshaped(_free_at_ties(y, scores, chosen), *x.shape)


def _free_at_ties(y: Interval, scores: Interval, chosen: Array) -> Interval:
    """Accepts anything for a token whose best unchosen expert may as well have been chosen."""
    others = scores.hi.copy()
    np.put_along_axis(others, chosen, -np.inf, 1)
    margin = np.take_along_axis(scores.lo, chosen, 1).min(1) - others.max(1)
    tied = ~(margin > _TIE * np.maximum(1, np.ptp(np.take_along_axis(scores.value, chosen, 1), 1)))
    return unspecified(y, tied[:, None], "which of two experts with the same score a token gets")


def _layer(weights: Interval | None, bias: Interval | None) -> Layer | None:
    if weights is None:
        return None
    return lambda expert, x: summed(matmul(x, transpose(part(weights, expert))), bias and part(bias, expert))


@microsoft("MoE", like=_Settings)
def mixture_of_experts(x: Interval, scores: Interval, *parameters: Any, **settings: Any) -> Interval:
    given = [*parameters, None, None, None]
    layers = [_layer(*given[start : start + 2]) for start in (0, 2, 4)]
    return _mixture(x, scores, None, layers, _Settings(**settings))


def _quantized_layer(
    codes: Interval | None,
    scales: Interval,
    bias: Interval | None,
    zeros: Interval | None,
    bits: int,
    accuracy_level: int,
) -> Layer | None:
    if codes is None:
        return None
    if bits not in (2, 4, 8):
        raise NoOracle("the oracle has no QMoE for this layout")
    _, rows, width = codes.shape
    width = width if codes.is_float else width * 8 // bits  # ideal codes are not packed
    blocks = scales.shape[2] if scales.ndim == 3 else 1
    by_block = np.s_[:, np.arange(width) // (width // blocks)]
    # The schema gives blocks of 8-bit weights an int8 input at every level.
    level = 4 if scales.ndim == 3 and (bits == 8 or accuracy_level == 4) else 0

    def apply(expert: int, x: Interval) -> Interval:
        zero = middle(bits)
        if zeros is not None:
            shape = (rows, blocks) if scales.ndim == 3 else (1, rows)
            zero = part(
                reshaped(fields(part(zeros, expert), shape[0], bits, shape[1]), rows, blocks), by_block
            )
        scale = part(reshaped(part(scales, expert), rows, blocks), by_block)
        weights = dequantized(fields(part(codes, expert), rows, bits, width), scale, zero, x.dtype)
        product = matmul(coarsened(x, level, width // blocks), transpose(weights))
        return summed(product, bias and part(bias, expert))

    return apply


@microsoft("QMoE", like=_Settings)
def quantized_mixture_of_experts(
    x: Interval,
    scores: Interval,
    *parameters: Any,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **settings: Any,
) -> Interval:
    """By default the layout of the weights is the provider's own. This is that of the CPU and of WebGPU."""
    if quant_type != "int" or weights_prepacked == 1:
        raise NoOracle("the oracle has no QMoE for this layout")
    given: list[Any] = [*parameters, *[None] * 13]
    layers = []
    for index, bits in enumerate((fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)):
        codes, scales, bias = given[3 * index : 3 * index + 3]
        layers.append(
            _quantized_layer(
                codes, scales, bias, given[9 + index], bits or expert_weight_bits, accuracy_level
            )
        )
    return _mixture(x, scores, given[12], layers, _Settings(**settings))
