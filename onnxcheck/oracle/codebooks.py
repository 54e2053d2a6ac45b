"""The levels that bitsandbytes' 4-bit codes stand for, as shares of their block's largest magnitude."""

import numpy as np

from onnxcheck.numerics.dtypes import Array

_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# The quantiles of a normal distribution, as the QLoRA paper lists them.
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip
BNB4_LEVELS = np.array([[*_FP4, *-_FP4], _NF4], np.float32)  # by MatMulBnb4's `quant_type`


def bnb4_levels(packed: Array, quant_type: int, count: int) -> Array:
    """The first `count` levels that these bytes hold, high half first."""
    return BNB4_LEVELS[quant_type][np.stack([packed >> 4, packed & 15], -1).ravel()[:count]]
