"""Finds a weight of the module that the file holds with other numbers."""

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.constants import Constant, constants_of
from onnxcheck.align.export.likeness import FLOAT32_UNIT, gap, pair_gap
from onnxcheck.align.export.weights import weights_of
from onnxcheck.align.ideal import IdealSite
from onnxcheck.align.node_changes import gain
from onnxcheck.graph.region import name_of
from onnxcheck.graph.traced import common_parent, owner_of
from onnxcheck.judge.sites.constants import Origin, origins
from onnxcheck.localize.export.scope import Blame
from onnxcheck.numerics.distance import distance, l2
from onnxcheck.numerics.dtypes import Array

WEIGHTS = "weights"  # starts the theme of such a blame
UNRELATED = "is not the module's, whatever was folded into it"
OTHER_CHECKPOINT = "the weights differ throughout, as if they came from another checkpoint or seed"


def by_restoring(ideal: IdealSite) -> Blame | None:
    """Blames a weight if the file's nodes become right with the module's in its place. Raises as the oracle does."""
    found = _origins(ideal)
    changed = [x for x in found if x.fault and x.source and owner_of(x.source.value) is not None]
    if not changed:
        return None
    right = ideal.original_result({}).value
    restored = {x.constant.value: x.constant.holding(x.right) for x in found if x.right is not None}
    left = gap(right, ideal.converted_result(restored))
    if left > pair_gap(ideal.site.unit) or left * thresholds.STANDS_OUT_FACTOR >= gap(
        right, ideal.converted_result({})
    ):
        return None
    worst = max(changed, key=lambda x: distance(x.right, x.constant.real))
    assert worst.source and worst.right is not None
    real = worst.constant.real
    if factor := gain(worst.right, real):
        return of_weight(worst.source.value, scaled(factor))
    return of_weight(
        worst.source.value, f"differs from the module's by {distance(worst.right, real):.2g} (relative L2)"
    )


def by_matrices(ideal: IdealSite) -> Blame | None:
    """Blames the matrices whose channels are no multiples of the module's, as they would be after a folded norm."""
    other = [weight for weight, is_scaled in _changed_matrices(ideal).items() if not is_scaled]
    owners = list(dict.fromkeys(owner_of(weight) or "" for weight in other))
    if len(owners) > thresholds.EXPORT_MAX_WEIGHT_FINDINGS:
        return Blame(common_parent(owners), OTHER_CHECKPOINT, (WEIGHTS, OTHER_CHECKPOINT))
    if not other:
        return None
    return of_weight(other[0], UNRELATED)


def by_folding(ideal: IdealSite) -> Blame | None:
    """Blames the last submodule that has only vectors, in a site whose matrices are right channel by channel."""
    owners = set(map(owner_of, _changed_matrices(ideal)))
    folded = [owner for x in weights_of(ideal.original) if (owner := owner_of(x)) not in owners]
    if not (owners and folded):
        return None
    cause = (
        "the weights differ: the file has folded other weights, statistics or settings into the op before it"
    )
    return Blame(folded[-1] or "", cause, (WEIGHTS, "folded"))


def of_weight(weight: ir.Value, difference: str) -> Blame:
    """Returns the blame for a parameter or a buffer. `difference` follows its name."""
    owner = owner_of(weight) or ""
    role = name_of(weight).removeprefix(owner).lstrip(".")
    return Blame(owner, f"the weights differ: in the file, {role} {difference}", (WEIGHTS, role, difference))


def scaled(factor: float) -> str:
    """Words a factor with three digits of its distance from 1."""
    return f"is {1 + float(f'{factor - 1:.3g}'):.10g} times the module's"


def _origins(ideal: IdealSite) -> list[Origin]:
    sources: list[Constant] = constants_of(ideal.original).found
    return origins(sources, constants_of(ideal.site.converted).found)


def _changed_matrices(ideal: IdealSite) -> dict[ir.Value, bool]:
    """Returns those that the file holds with other numbers, each with whether its channels were only scaled."""
    held, limit = [x.real for x in constants_of(ideal.site.converted).found], pair_gap(ideal.site.unit)
    changed = {}
    for weight, data in weights_of(ideal.original).items():
        right = data.astype(np.float64)
        alike = [y for x in held for y in (x, x.T) if y.shape == right.shape and right.ndim > 1]
        # Equal norms mean the same numbers, perhaps in another order.
        if alike and all(abs(l2(x) - l2(right)) > FLOAT32_UNIT * l2(right) for x in alike):
            changed[weight] = any(_remainder_by_channel(right, x) <= limit for x in alike)
    return changed


@np.errstate(all="ignore")
def _remainder_by_channel(right: Array, held: Array) -> float:
    remainders = []
    for axis in (0, 1):  # a transposed convolution has its channels second
        others = tuple(at for at in range(right.ndim) if at != axis)
        factors = (right * held).sum(others, keepdims=True) / (right * right).sum(others, keepdims=True)
        remainders.append(distance(held, np.nan_to_num(factors) * right))
    return min(remainders)
