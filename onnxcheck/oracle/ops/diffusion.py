"""The ops that ONNX Runtime's optimiser writes into diffusion models. They keep channels last."""

from typing import Any

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.bounds import moved
from onnxcheck.oracle.ops.activations import gelu, swish
from onnxcheck.oracle.ops.contrib import microsoft, summed
from onnxcheck.oracle.ops.convolution import conv
from onnxcheck.oracle.ops.elementwise import mul
from onnxcheck.oracle.ops.movement import pieces
from onnxcheck.oracle.ops.normalization import group_normalization
from onnxcheck.oracle.ops.shapes import reshaped


def _channels_first(x: Interval) -> Interval:
    return moved(lambda v: np.moveaxis(v, -1, 1), x)


def _channels_last(x: Interval) -> Interval:
    return moved(lambda v: np.moveaxis(v, 1, -1), x)


@microsoft("GroupNorm")
def group_norm(
    x: Interval,
    scale: Interval,
    shift: Interval,
    *,
    activation: int,
    channels_last: int = 1,
    epsilon: float = float(np.float32(1e-5)),
    groups: int,
) -> Interval:
    x = _channels_first(x) if channels_last else x
    y = group_normalization(x, scale, shift, epsilon=epsilon, num_groups=groups, opset=21)
    y = swish(y) if activation else y
    return _channels_last(y) if channels_last else y


@microsoft("SkipGroupNorm", like=group_norm)
def skip_group_norm(
    x: Interval,
    scale: Interval,
    shift: Interval,
    skip: Interval,
    bias: Interval | None = None,
    **options: Any,
) -> tuple[Interval, Interval]:
    def by_channel(each: Interval) -> Interval:
        rows = reshaped(each, -1, 1, 1, each.shape[-1])
        return rows if options.get("channels_last", 1) else _channels_first(rows)

    x = summed(x, skip if skip.ndim == 4 else by_channel(skip), bias and by_channel(bias))
    return group_norm(x, scale, shift, **options), x


@microsoft("NhwcConv", like=conv)
def nhwc_conv(x: Interval, w: Interval, bias: Interval | None = None, **geometry: Any) -> Interval:
    """The filters have their channels last too, as the optimiser writes them, although the schema says first."""
    return _channels_last(conv(_channels_first(x), _channels_first(w), bias, **geometry))


@microsoft("BiasAdd")
def bias_add(x: Interval, bias: Interval, skip: Interval) -> Interval:
    return summed(x, bias, skip)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Interval, bias: Interval) -> Interval:
    linear, gate = pieces(summed(x, bias), [x.shape[-1] // 2] * 2, x.ndim - 1)
    return mul(linear, gelu(gate))
