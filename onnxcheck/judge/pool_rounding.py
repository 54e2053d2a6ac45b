"""Names the rounding that each side of a quantised average pool follows, when they are one code apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.custom_ops.pooling import ROUNDINGS
from onnxcheck.findings import Side
from onnxcheck.graph.region import Region, attribute_values
from onnxcheck.numerics.dtypes import Array
from onnxcheck.oracle.evaluate import Value, right_values
from onnxcheck.oracle.ops.quantized_pooling import Averages, averages
from onnxcheck.oracle.registry import InvalidInputs, NoOracle

# The first that fits is named, so the usual one comes first.
_RULES: dict[str, Callable[[Array, Array], Array]] = {
    "rounds halves to even (half_even)": ROUNDINGS["half_even"],
    "multiplies by a float32 reciprocal and rounds (onednn)": ROUNDINGS["onednn"],
    "truncates toward zero (eigen)": ROUNDINGS["eigen"],
    "rounds halves away from zero": lambda sums, cells: np.trunc(sums / cells + np.copysign(0.5, sums)),
    "rounds halves up": lambda sums, cells: np.floor(sums / cells + 0.5),
    "rounds down": lambda sums, cells: np.floor(sums / cells),
}


def name_roundings(
    region: Region, inputs: Mapping[str, Value], results: Mapping[Side, Sequence[Value]]
) -> str:
    """Returns a sentence on the first output that is such an average, or "" if no known rule fits."""
    for index, output in enumerate(region.outputs):
        pool = _averages(output, region, inputs)
        if pool is None:
            continue
        rules = {side: next(_rules(pool, values[index]), None) for side, values in results.items()}
        if len(rules) == 2 and rules["reference"] == rules["candidate"] is not None:
            return f"in this quantised average, each side {rules['candidate']}"
        if named := [f"the {side} {rule}" for side, rule in rules.items() if rule]:
            return f"in this quantised average, {' and '.join(named)}"
    return ""


def _rules(pool: Averages, got: Value) -> Iterator[str]:
    """Yields the rules that give exactly these codes."""
    if not isinstance(got, np.ndarray) or got.shape != pool.sums.shape or got.dtype.kind not in "iu":
        return
    limits = np.iinfo(got.dtype).min, np.iinfo(got.dtype).max
    shifted = pool.sums + pool.cells * pool.zero
    for name, rule in _RULES.items():  # the zero point is added before rounding, or after
        either = rule(shifted, pool.cells), rule(pool.sums, pool.cells) + pool.zero
        if any(((codes.clip(*limits) == got) | pool.disputed).all() for codes in either):
            yield name
    beyond_half = np.abs((shifted / pool.cells).clip(*limits) - got) - 0.5
    if ((beyond_half < thresholds.POOL_TIE_CODES) | pool.disputed).all():
        yield "rounds to nearest, with ties left to float32 noise"


def _averages(output: ir.Value, region: Region, inputs: Mapping[str, Value]) -> Averages | None:
    """Returns the exact sums of a QLinear pool, or of a float pool between DequantizeLinear and QuantizeLinear."""

    def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
        node = value.producer() if value else None
        return node if node and node.op_type in op_types and node in region.nodes else None

    pool = made_by(output, "QLinearAveragePool", "QLinearGlobalAveragePool")
    if pool:
        operands = list(pool.inputs)
    else:
        quantize = made_by(output, "QuantizeLinear")
        pool = quantize and made_by(quantize.inputs[0], "AveragePool", "GlobalAveragePool")
        dequantize = pool and made_by(pool.inputs[0], "DequantizeLinear")
        if not (quantize and pool and dequantize):
            return None
        codes, scale, zero, *_ = *dequantize.inputs, None
        operands = [codes, scale, zero, *quantize.inputs[1:]]
    present = [value for value in operands if value]
    tapped = Region.carve(region.nodes, present, region.opsets)
    try:
        known: dict[Any, Any] = {None: None, **dict(zip(present, right_values(tapped, inputs), strict=True))}
        return averages(*[known[value] for value in operands], **attribute_values(pool))
    except (NoOracle, InvalidInputs):
        return None
