"""Tells whether the two sides of a site are the same function, whatever their narrow types cost.

Both sides are evaluated as if no type rounded (`align/ideal.py`). What is left to differ is their constants:

1. Each converted constant is *restored* to the original's that it was made from. If the results then agree,
   the nodes are the same, and each constant must be a rounding of its source (`constants`, `weights`).
2. Otherwise the converter may have folded or moved factors. Each such constant is *estimated*, with the error
   that its rounding leaves open, and the results must agree within what those errors do to them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.constants import Coded, Constant, constants_of
from onnxcheck.align.ideal import IdealSite
from onnxcheck.align.narrowing import types_in
from onnxcheck.align.node_changes import gain
from onnxcheck.align.refine import Answer
from onnxcheck.align.views import may_be_float
from onnxcheck.graph.region import Region, subgraphs
from onnxcheck.graph.traced import call_of
from onnxcheck.judge.sites.constants import Estimate, Origin, estimate, origins
from onnxcheck.judge.sites.packed import is_only_packed
from onnxcheck.judge.sites.recast import is_only_recast
from onnxcheck.judge.spread import gaps
from onnxcheck.numerics.distance import distance
from onnxcheck.numerics.dtypes import Array
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.oracle.evaluate import InvalidInputs, NoOracle

_FLOAT32_UNIT = unit_roundoff(np.float32)


@dataclass(frozen=True)
class Sameness:
    """Whether a site's sides are the same function.

    "open" leaves the answer to the site's actual results: a constant was clamped or corrected, or `obstacle`
    says why there is no answer.
    """

    answer: Answer
    gap: float = 0.0  # of different functions: the distance between their ideal results
    faults: tuple[str, ...] = ()  # of the constants; with the answer "same", to no effect on these inputs
    hint: str = ""  # of different functions: what the results show of the cause
    obstacle: str = ""
    on_any_inputs: bool = False  # the answer comes from the nodes and their constants alone


@np.errstate(all="ignore")
def judge_function(alignment: Alignment, site: Site) -> Sameness:
    """Compares the functions of a site whose converted nodes ran, and gave a result of the right shape."""
    if is_only_packed(alignment, site) or is_only_recast(alignment, site):
        return Sameness("same", on_any_inputs=True)
    ideal = IdealSite.of(alignment, site)
    try:
        sameness = _Comparison(ideal).sameness()
    except (NoOracle, InvalidInputs) as error:
        return Sameness("open", obstacle=str(error))
    obstacle = next(_obstacles(ideal), "") if sameness.answer == "different" and not sameness.faults else ""
    return Sameness("open", obstacle=obstacle) if obstacle else sameness


class _Comparison:
    """The steps that the module lists, for one site."""

    def __init__(self, ideal: IdealSite) -> None:
        self._ideal = ideal
        self._right = ideal.original_result({}).value
        self._sources = constants_of(ideal.original).found
        self._origins = origins(self._sources, constants_of(ideal.site.converted).found)
        self._origins = [_among_settings(x, ideal.original) or x for x in self._origins]
        kept = {x.source for x in self._origins if not x.fault}
        self._lost = [source for source in self._sources if source not in kept]

    def sameness(self) -> Sameness:
        """Takes the first step, and the second if that does not decide."""
        restored = self._result([x.constant.real if x.right is None else x.right for x in self._origins])
        if not _agree(self._right, restored):
            return self._by_estimates()
        has_codes = any(isinstance(x.constant, Coded) and x.constant.stored.ndim > 1 for x in self._origins)
        changed = [x for x in self._origins if x.fault]
        faulty = [x for x in changed if not (has_codes and x.may_be_a_correction)]
        if faulty and len(changed) > 1:  # they may make up for each other
            by_estimates = self._by_estimates()
            if by_estimates.answer == "different":
                return Sameness("different", by_estimates.gap, tuple(map(str, faulty)))
            return by_estimates
        if faulty:
            return self._with_one_fault(faulty[0])
        return Sameness("open" if changed or any(x.out_of_range for x in self._origins) else "same")

    def _with_one_fault(self, faulty: Origin) -> Sameness:
        """Tries whether the wrong elements of a constant have an effect on these inputs."""
        reals = [x.constant.real if x.right is None else x.right for x in self._origins]
        place = self._origins.index(faulty)
        reals[place] = np.where(faulty.wrong, faulty.constant.real, reals[place])
        result = self._result(reals)
        answer: Answer = "same" if _agree(self._right, result) else "different"
        return Sameness(answer, distance(self._right, result), (str(faulty),))

    def _by_estimates(self) -> Sameness:
        estimates = self._estimates()
        result = self._result([x.real for x in estimates])
        if result.shape != self._right.shape:
            raise NoOracle("the oracle and the backend disagree on a shape")
        gap = distance(self._right, result)
        faults = tuple(
            f"{y.source} {x.fault}" for x, y in zip(estimates, self._origins, strict=True) if x.fault
        )
        if faults or not self._is_explained(result, estimates):
            factor = gain(self._right, result)
            hint = "" if factor is None else f"the result is {factor:.4g} times the original's"
            return Sameness("different", gap, faults, hint)
        return Sameness("open" if any(x.out_of_range for x in self._origins) else "same")

    def _estimates(self) -> list[Estimate]:
        """Estimates the constants. A rounding is its source, unless constants have been folded or traded."""
        nothing_folded = not self._lost and sum(bool(x.fault) for x in self._origins) < 2
        folded_narrow = any(map(_is_narrow_float, self._sources))
        return [
            Estimate(x.right)
            if x.right is not None and not x.fault and (nothing_folded or x.out_of_range)
            else estimate(x, folded_narrow=folded_narrow)
            for x in self._origins
        ]

    def _is_explained(self, result: Array, estimates: Sequence[Estimate]) -> bool:
        """Tells whether the constants' uncertainties and the rounding of float32 explain a difference."""
        allowed = np.zeros(2)
        # A fusion may put the exact value in the place of a narrow one, as that of the root of 2 in Gelu.
        lost = {x.value: estimate(Origin(x), folded_narrow=False) for x in self._lost if _is_narrow_float(x)}
        is_uncertain = bool(lost) or any(x.uncertainties for x in estimates)
        seeds = range(thresholds.NOISE_MAX_DRAWS // 2 if is_uncertain else 0)
        # Opposite draws move each near tie both ways.
        for seed, sign in ((seed, sign) for seed in seeds for sign in (1, -1)):
            rng = np.random.default_rng(seed)
            spread = gaps(result, self._result([x.drawn(rng, sign) for x in estimates]))
            if lost:
                drawn = {value: each.drawn(rng, sign) for value, each in lost.items()}
                spread += gaps(self._right, self._ideal.original_result(drawn).value)
            allowed = np.maximum(allowed, np.nan_to_num(spread, posinf=0))
            if (gaps(result, self._right) <= allowed).all():
                return True
        bounds = self._ideal.original_result({}, with_bounds=True)
        nearest = np.where(bounds.contains(result), result, result.clip(bounds.lo, bounds.hi))
        return bool((gaps(result, nearest) <= allowed).all())

    def _result(self, reals: Sequence[Array]) -> Array:
        """Returns the converted result if its constants held these numbers."""
        constants = (each.constant for each in self._origins)
        return self._ideal.converted_result(
            {x.value: x.holding(y) for x, y in zip(constants, reals, strict=True)}
        )


def _among_settings(origin: Origin, original: Region) -> Origin | None:
    """Returns the origin of a constant that a narrow type has clamped, if it is a number that a traced op took."""
    if origin.constant.stored.size != 1 or (origin.source and not origin.fault):
        return None
    numbers = (x for call in filter(None, map(call_of, original.nodes)) for x in call.numbers)
    [found] = origins([Constant(ir.Value(), np.asarray(x, np.float32)) for x in numbers], [origin.constant])
    return found if found.out_of_range and not found.fault else None


def _is_narrow_float(constant: Constant) -> bool:
    return constant.stored.itemsize <= 2 and not isinstance(constant, Coded)


def _agree(right: Array, result: Array) -> bool:
    """Tells whether two ideal results are within one rounding of float32, of each element or a typical one."""
    if right.shape != result.shape:
        return False
    sizes = np.abs(right.flat[:: right.size // thresholds.GAP_SAMPLE_ELEMENTS + 1])
    sizes = sizes[(sizes > 0) & (sizes < thresholds.CLAMPED_FROM)]
    typical = float(np.median(sizes)) if sizes.size else 0.0
    return bool(np.allclose(result, right, _FLOAT32_UNIT, _FLOAT32_UNIT * typical, equal_nan=True))


def _obstacles(ideal: IdealSite) -> Iterator[str]:
    """Yields the reasons for which ideal results may differ although the functions are the same."""
    original, converted = ideal.original, ideal.site.converted
    nodes = (*original.nodes, *converted.nodes)
    read = {ideal.alignment.twins[value].original for value in _read_for_values(ideal.site)}
    if not read <= set(original.inputs):
        yield "its sides start from different tensors"
    if any(subgraphs(node) or _has_narrow_attribute(node) for node in nodes):
        yield "it has constants inside a node"
    if not any(each.is_quantized for each in types_in(nodes)):
        return
    if not (constants_of(original).complete and constants_of(converted).complete):
        yield "the scale of some codes is not known"
    before, after = (Counter(node.op_type for node in each.nodes) for each in (original, converted))
    if any(before[op_type] + before[op_type.lower()] != after[op_type] for op_type in ("Round", "Floor")):
        yield "a quantiser is spelled out"
    before, after = (Counter(map(_activation, each.nodes[:-1])) for each in (original, converted))
    if any(before[op_type] != after[op_type] for op_type in ("Relu", "Clip")):
        yield "an activation may have been left to the range of the codes"


def _read_for_values(site: Site) -> list[ir.Value]:
    """Returns the converted inputs. An export reads some for sizes or masks that the module has at hand."""
    inputs = list(site.converted.inputs)
    if not site.is_exported:
        return inputs
    read = {x for node in site.converted.nodes if node.op_type not in ("Shape", "Size") for x in node.inputs}
    return [value for value in inputs if value in read and may_be_float(value)]


def _activation(node: ir.Node) -> str:
    """Returns a node's op, and for a traced one that clamps, the op that an exporter makes of it."""
    call = call_of(node)
    return ("Relu" if node.op_type == "relu" else "Clip") if call and call.clamps else node.op_type


def _has_narrow_attribute(node: ir.Node) -> bool:
    tensors = (x.value for x in node.attributes.values() if x.type == ir.AttributeType.TENSOR)
    return any(tensor.dtype.is_floating_point() and tensor.dtype.itemsize < 4 for tensor in tensors)
