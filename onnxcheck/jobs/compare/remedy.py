"""Finds a remedy: few nodes that, kept in float, bring a conversion within its error budget."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from functools import cache

import onnx_ir as ir

from onnxcheck import thresholds
from onnxcheck.align.alignment import Site
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.narrowing import CONVERTERS, types_in
from onnxcheck.align.sameness import draws
from onnxcheck.backends.base import Value
from onnxcheck.backends.outcome import Failure
from onnxcheck.findings import Remedy
from onnxcheck.graph.region import is_constant
from onnxcheck.jobs.compare.sample import AlignedSample

_NOT_WORKING = (*CONVERTERS, "Shape")

Names = tuple[str, ...]  # of one site's nodes, as a converter knows them


class Hybrid:
    """The converted model on one sample, in which any site can be the original's.

    It outlives the alignment's store, and copies the few tensors that it needs.
    """

    def __init__(self, aligned: AlignedSample) -> None:
        self._alignment = alignment = aligned.alignment
        self.meter = aligned.meter
        self._outputs = {name: aligned.outputs[name].value for name in aligned.meter.right}
        loops = alignment.converted.graph.loops
        self.sites = {value: site for value, site in alignment.sites.items() if value.producer() not in loops}
        random = [value for value, site in self.sites.items() if draws(site.converted.nodes[-1])]
        self._given = {
            value: alignment.given(value) for value in (*alignment.converted.inputs.values(), *random)
        }
        self._inputs = {value: alignment.original[value] for value in alignment.original.inputs.values()}
        self.names = {site: names_to_keep(site) for site in self.sites.values()}
        self.readers: dict[ir.Value, list[Site]] = defaultdict(list)
        for site in self.sites.values():
            for value in site.converted.inputs:
                self.readers[value].append(site)

    def outputs(self, kept: Collection[Names]) -> dict[str, Value]:
        """Returns the outputs when these sites are the original's. There are none if a site then fails."""
        try:
            return self._run(kept)
        except ValueError:  # a tensor changed its shape, and no longer fits its layout
            return {}

    def weight_share(self, kept: Collection[Names]) -> float:
        """Returns the share of the original's weights that these sites hold."""
        held = {x for site, names in self.names.items() if names in kept for x in site.original.constants}
        everything = {x for site in self.names for x in site.original.constants}
        return round(_count_floats(held) / (_count_floats(everything) or 1), 3)

    def _run(self, kept: Collection[Names]) -> dict[str, Value]:
        alignment = self._alignment
        converted, original = (
            dict(self._given),
            dict(self._inputs),
        )  # the tensors that each kind of site reads
        wanted = {x for site, names in self.names.items() if names in kept for x in site.original.inputs}
        for value, site in self.sites.items():
            precise = None
            if value not in self._given:
                is_kept = self.names[site] in kept
                if is_kept:
                    result = alignment.original.runner.run(site.original, original.__getitem__, keep=True)
                else:
                    result = alignment.converted.runner.run(site.converted, converted.__getitem__, keep=True)
                if isinstance(result, Failure):
                    return {}
                precise = self._as_passed_on(result[0], value, kept) if is_kept else None
                converted[value] = site.view.encode(precise) if is_kept else result[0]
            [twin] = site.original.outputs
            if twin in wanted:
                original[twin] = site.view.decode(converted[value]) if precise is None else precise
            for source in site.converted.inputs:
                if self.readers[source][-1] is site and source not in self._outputs.values():
                    del converted[source]
        outputs = {name: value for name, value in self._outputs.items() if value in converted}
        return {name: alignment.twins[value].view.decode(converted[value]) for name, value in outputs.items()}

    def _as_passed_on(self, data: Value, value: ir.Value, kept: Collection[Names]) -> Value:
        """Returns a kept site's result. A quantiser still gives it codes if any quantised node reads it."""
        grid = self.sites[value].view.grid
        if grid and any(reader.narrowed and self.names[reader] not in kept for reader in self.readers[value]):
            return grid.values(grid.codes(data)).astype(data.dtype)
        return data


def names_to_keep(site: Site) -> Names:
    """Returns a narrowed site's nodes as a converter knows them.

    ONNX Runtime's quantiser first turns a Gemm into a node called NAME_MatMul.
    """
    if site.is_exported:
        return _names_before_narrowing(site)
    floats = [node for node in site.original.nodes if any(map(_is_float, (*node.inputs, *node.outputs)))]
    names = [own_name(node) for node in floats if own_name(node) and node.op_type != "Shape"]
    renamed = [f"{own_name(node)}_MatMul" for node in floats if node.op_type == "Gemm"]
    names += [name for name in renamed if any(own_name(x).startswith(name) for x in site.converted.nodes)]
    return tuple(dict.fromkeys(names)) if site.narrowed else ()


def float_name(name: str) -> str:
    """Returns the name that a node had before ONNX Runtime's quantiser put others in its place."""
    return re.sub(r"(_quant(_\w+)?)$", "", name)


def _names_before_narrowing(site: Site) -> Names:
    """Returns the nodes of an export that do a narrowed site's work, since the float export is not at hand."""
    working = (
        x for x in site.converted.nodes if x.op_type not in _NOT_WORKING and "QuantizeLinear" not in x.op_type
    )
    narrow = (x for x in working if types_in([x]) and not any(map(is_constant, x.outputs)))
    return (
        tuple(dict.fromkeys(float_name(own_name(x)) for x in narrow if own_name(x))) if site.narrowed else ()
    )


def find_kept(
    hybrids: Sequence[Hybrid],
    impacts: Mapping[Names, float],
    shortfall: Callable[[tuple[Names, ...], float], float],
) -> tuple[Names, ...] | None:
    """Keeps sites by falling impact until the limits are met, then drops those that turn out not to matter.

    `shortfall` is the loss with some sites kept, over what is allowed. It may stop once that exceeds its limit.
    """
    ranked, shortfall = _ranked(hybrids, impacts), cache(shortfall)
    for limit in (thresholds.REMEDY_HEADROOM, 1):
        count = bisect_left(
            range(len(ranked) + 1), True, 1, key=lambda n: shortfall(ranked[:n], limit) <= limit
        )
        if count > len(ranked):
            continue
        kept = ranked[:count]
        for site in kept[-2::-1][: thresholds.REMEDY_MAX_REMOVALS]:
            fewer = tuple(each for each in kept if each != site)
            if shortfall(fewer, limit) <= limit:
                kept = fewer
        return kept
    return None


def vetted(remedy: Remedy | None, hybrid: Hybrid, known: Set[str], goal: str) -> tuple[Remedy | None, str]:
    """Returns the remedy if a converter can follow it, and a caveat.

    `known` are the nodes' own names, and `goal` the options that it should meet.
    """
    if remedy is None:
        return None, f"keeping nodes in float does not meet {goal}"
    if any(known.isdisjoint((name, name.removesuffix("_MatMul"))) for name in remedy.nodes):
        return None, (
            f"keeping nodes in float would meet {goal}, but a converter finds nodes by name, and these "
            "have none: name the original's nodes, inline its functions, and convert it again"
        )
    if any(site.narrowed and not site.narrowed.is_quantized for site in hybrid.sites.values()):
        return remedy, (
            "the remedy holds only if no Cast is left between kept nodes. ONNX Runtime's "
            "OnnxModel.convert_float_to_float16 removes those; its plain function of that name does not"
        )
    return remedy, ""


def _ranked(hybrids: Sequence[Hybrid], impacts: Mapping[Names, float]) -> tuple[Names, ...]:
    """Returns the sites by impact. A site whose result has codes is followed by its readers, which would keep it so."""
    groups: dict[Names, list[Names]] = defaultdict(list)
    for hybrid in hybrids:
        for value, site in hybrid.sites.items():
            groups[hybrid.names[site]] += [hybrid.names[x] for x in hybrid.readers[value] if site.view.grid]
    order = sorted(groups, key=lambda site: -impacts.get(site, 0))
    return tuple(dict.fromkeys(each for site in order for each in (site, *groups[site]) if each))


def _count_floats(constants: Set[ir.Value]) -> int:
    return sum(x.const_value.size for x in constants if x.const_value is not None and _is_float(x))


def _is_float(value: ir.Value | None) -> bool:
    return bool(value and value.dtype and value.dtype.is_floating_point())
