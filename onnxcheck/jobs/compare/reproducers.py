"""Writes the reproducers of a `compare`, at its end.

The sample of each finding is aligned and judged once more, so that no tensor has to be kept during the run.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from onnxcheck.align.alignment import Alignment
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.deployed import runs_as_written, with_quantizers
from onnxcheck.align.store import Store
from onnxcheck.align.trace import MissingTensor, Trace
from onnxcheck.backends.base import Value
from onnxcheck.custom_ops.registry import kernel_of
from onnxcheck.findings import Finding, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import Region, is_random, name_of
from onnxcheck.graph.save import INLINE_BYTES
from onnxcheck.graph.weights import bytes_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.comparison import Comparison
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.sites import JudgedSite, judge_sites
from onnxcheck.jobs.compare.uncut import UncutSample
from onnxcheck.jobs.results import seconds_since
from onnxcheck.jobs.witnesses import add_witnesses
from onnxcheck.localize.conversion import Counterparts, recorded_part, write_conversion_reproducer
from onnxcheck.localize.submodel import Submodel

_WHOLE_BYTES = 64 << 20  # of weights; a larger model is not copied whole into a reproducer
_DROWNED = "the reproducer's script sees more rounding than fault, so it may fail for a right conversion too"


class Reproducers:
    """Gives each finding of one `compare` a folder."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._models = comparison, comparison.models
        self._pair, self._settings = comparison.pair, comparison.settings

    def write(self, report: Report, samples: Sequence[Sample], options: Sequence[str]) -> None:
        """Writes the folders if they were asked for, and names them in the report's findings.

        `options` are words of the command that shows a finding again.
        """
        if self._settings.reproducers is None or not report.findings:
            return
        started = time.monotonic()
        self._settings.tell("reproducers")
        for number in dict.fromkeys(x.sample for x in report.findings if _needs_models(x)):
            report.findings = self._on_sample(report.findings, samples[number], number)
        options = [*options, *self._comparison.goal.as_options(self._models[0].model.graph)]
        add_witnesses(report, samples, self._settings, options)
        report.seconds = seconds_since(started - report.seconds)

    def _on_sample(self, findings: Sequence[Finding], sample: Sample, number: int) -> list[Finding]:
        with Store() as store:
            aligned, judge = self._comparison.align(sample, store)
            judged = judge_sites(aligned, self._pair, judge, self._settings)
            return [
                self._with_models(x, aligned, judged, sample)
                if x.sample == number and _needs_models(x)
                else x
                for x in findings
            ]

    def _with_models(
        self, finding: Finding, aligned: AlignedSample, judged: Sequence[JudgedSite], sample: Sample
    ) -> Finding:
        """Tries the finding's site, and then the whole models, whose inputs are copied only if generated."""
        assert self._settings.reproducers is not None
        choices: list[Counterparts] = []
        for each in (each for each in judged if _is_site_of(finding, each)):
            if each.value in aligned.swapped:
                with suppress(MissingTensor):
                    choices += self._of_branches(aligned.alignment, each)
            else:
                choices.append(self._of_site(aligned.alignment, each))
        if sample.generated:
            choices += self._of_whole_models(finding, aligned)
        for parts in choices:
            if _can_stand_alone(parts.original) and _can_stand_alone(parts.converted):
                finding = write_conversion_reproducer(
                    Path(self._settings.reproducers), finding, parts, self._pair
                )
            if finding.reproducer:
                break
        return finding

    def _of_site(self, alignment: Alignment, judged: JudgedSite) -> Counterparts:
        site, judgement = judged.site, judged.judgement
        if site.is_exported:
            original = recorded_part(alignment.results(site)[0], site.original.nodes)
        else:
            original = _submodel(site.original, alignment.inputs(site))
        if judgement.of_the_backend:
            converted = _submodel(*with_quantizers(alignment, site))
            return Counterparts(original, converted, site.view, self._deployed_options())
        converted = _submodel(site.converted, {x: alignment.given(x) for x in site.converted.inputs})
        fault = judgement.symptom and judgement.symptom.relative_error
        is_drowned = judgement.whatever_the_type and fault and 2 * fault < site.error
        return Counterparts(original, converted, site.view, caveat=_DROWNED if is_drowned else "")

    def _of_branches(self, alignment: Alignment, judged: JudgedSite) -> Iterator[Counterparts]:
        """Yields a converted If that takes the wrong branch, of which its site holds only the right one."""
        model, trace = self._models[1].model, alignment.converted
        made = (value for node in trace.graph.order for value in node.outputs)
        traced = {name_of(value): value for value in (*trace.inputs.values(), *made)}
        for result in (
            x for node in model.graph.all_nodes() for x in node.outputs if x.name == judged.value.name
        ):
            region = Region.carve(list(filter(None, [result.producer()])), [result], model.opset_imports)
            if all(value.name in traced for value in region.inputs):
                read = {value: traced[name_of(value)] for value in region.inputs}
                cuts = {alignment.twins[x].original for x in read.values() if x in alignment.twins}
                behind = alignment.original.graph.behind(judged.site.original.outputs[0], cuts)
                original = _submodel(behind, {x: alignment.original[x] for x in behind.inputs})
                converted = _submodel(region, {value: trace[x] for value, x in read.items()})
                yield Counterparts(original, converted, judged.site.view)

    def _of_whole_models(self, finding: Finding, aligned: AlignedSample) -> Iterator[Counterparts]:
        """Yields the nodes behind an output, for each output that may show the finding."""
        if finding.max_error is not None and self._comparison.goal.mask is not None:
            return
        names = [finding.output] if finding.output in aligned.outputs else list(aligned.meter.right)
        for name in names:
            output = aligned.outputs[name]
            if self._comparison.original.is_graph:
                original = _behind(self._models[0], aligned.alignment.original, name)
            else:
                original = recorded_part(aligned.meter.right[name], ())
            converted = _behind(self._models[1], aligned.alignment.converted, output.name)
            if original and converted:
                yield Counterparts(original, converted, output.view)
                if options := self._deployed_options():
                    yield Counterparts(original, converted, output.view, options)

    def _deployed_options(self) -> dict[str, str]:
        return {"opt": "all"} if runs_as_written(self._pair.candidate) else {}


def _needs_models(finding: Finding) -> bool:
    """Tells whether a finding is about a site or an output's values, and has no reproducer yet."""
    return finding.reproducer is None and bool(finding.subgraph or finding.output)


def _is_site_of(finding: Finding, judged: JudgedSite) -> bool:
    symptom = judged.judgement.symptom
    if symptom is None or finding.max_error is not None:
        return False
    return symptom.kind == finding.kind and own_name(judged.site.named.outputs[0]) == finding.output


def _submodel(region: Region, inputs: Mapping[ir.Value, Value]) -> Submodel:
    return Submodel.of(region, {name_of(value): data for value, data in inputs.items()})


def _behind(loaded: Loaded, trace: Trace, output: str) -> Submodel | None:
    """Returns the nodes that compute one of a model's outputs, unless their weights are too large to copy."""
    with UncutSample(loaded, trace) as model:
        whole = model.as_region(model.feeds, model.recorded)
    part = whole and Submodel.of(*whole).producing({output})
    return part if part and _weight_bytes(part) <= _WHOLE_BYTES else None


def _can_stand_alone(part: Submodel) -> bool:
    """Tells whether a script can run these nodes without onnxcheck, with the same result each time."""
    nodes = part.region.nodes if part.nodes and part.outputs else ()
    is_repeatable = not any(kernel_of(node) or is_random(node) for node in nodes)
    return bool(nodes) and is_repeatable and _weight_bytes(part) <= INLINE_BYTES


def _weight_bytes(part: Submodel) -> int:
    return bytes_of(map(part.constants.get, part.needs))
