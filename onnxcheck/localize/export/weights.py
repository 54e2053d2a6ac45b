"""Finds a weight of the module that the file holds with other numbers."""

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.constants import Constant, constants_of
from onnxcheck.align.export.likeness import gap, pair_gap
from onnxcheck.align.ideal import IdealSite
from onnxcheck.align.node_changes import gain
from onnxcheck.graph.region import name_of
from onnxcheck.graph.traced import owner_of
from onnxcheck.judge.sites.constants import Origin, origins
from onnxcheck.localize.export.scope import Blame
from onnxcheck.numerics.distance import distance

WEIGHTS = "weights"  # starts the theme of such a blame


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


def by_channels(ideal: IdealSite) -> Blame | None:
    """Blames a matrix unless each of its channels is a multiple of the module's, as it is after a folded norm.

    If each is, and other submodules have weights in the site, the last of those is left to blame.
    """
    matrices = [x for x in _origins(ideal) if x.fault and x.source and x.source.stored.ndim > 1]
    for each in matrices:
        assert each.source
        if owner_of(each.source.value) is not None and not _is_scaled_by_channel(each, ideal.site.unit):
            return of_weight(each.source.value, "is not the module's, whatever was folded into it")
    folded = [
        x for x in ideal.site.original.constants if owner_of(x) is not None and x.shape and len(x.shape) == 1
    ]
    owners = {owner_of(x.source.value) for x in matrices if x.source}
    last = next((x for x in reversed(folded) if owner_of(x) not in owners), None)
    if not (matrices and last):
        return None
    cause = "the weights differ: the file has folded other weights, statistics or settings of it into its neighbour"
    return Blame(owner_of(last) or "", cause, (WEIGHTS, "folded"))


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


@np.errstate(all="ignore")
def _is_scaled_by_channel(origin: Origin, unit: float) -> bool:
    assert origin.right is not None
    right, real = origin.right, origin.constant.real
    for axis in {0, 1, real.ndim - 1}:
        others = tuple(at for at in range(real.ndim) if at != axis)
        factors = (right * real).sum(others, keepdims=True) / (right * right).sum(others, keepdims=True)
        if distance(real, np.nan_to_num(factors) * right) <= pair_gap(unit):
            return True
    return False
