"""Makes one finding of a converted model that is invalid or cannot run, however many symptoms that has.

| the converted model | is found out by |
|---|---|
| is no graph: it is empty, or has a cycle, or a tensor that nothing makes | `report_on_invalid` |
| has nodes that cannot run | `one_breakdown` |
| cannot run uncut, though its nodes can | `broken_as_a_whole` |
"""

from collections.abc import Sequence
from dataclasses import replace

from msgspec.structs import asdict

from onnxcheck.align.alignment import Alignment, own_names
from onnxcheck.align.breakdown import break_of, broken_sites
from onnxcheck.align.counterparts import Counterparts
from onnxcheck.align.invalidity import invalidity
from onnxcheck.align.signature import Signature
from onnxcheck.align.store import Store
from onnxcheck.backends.outcome import Failure, Outputs
from onnxcheck.backends.pair import Pair
from onnxcheck.errors import InputError
from onnxcheck.findings import Finding, Report, Symptom
from onnxcheck.graph.defects import InvalidModel
from onnxcheck.graph.definitions import unknown_opset
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import Loaded, ModelSource, load
from onnxcheck.graph.outline import graphs_in, outline
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.goal import Goal
from onnxcheck.jobs.compare.original import OnnxOriginal
from onnxcheck.jobs.compare.results import SiteResults, converted_names_remark
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.compare.uncut import UncutSample
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.results import model_report
from onnxcheck.jobs.whole_failure import Culprit, FailedRun
from onnxcheck.judge import symptoms
from onnxcheck.judge.judgement import Judgement
from onnxcheck.judge.sites.failures import failed_with
from onnxcheck.judge.verdict import Gap

_UNCONFIRMED = Judgement("unjudged", "it differs too, perhaps only because the converted model cannot run")


def load_converted(source: ModelSource, original: Loaded) -> Loaded:
    """Loads and types the converted model. Raises `InvalidModel`, also for a new defect that loading would mend."""
    converted = load(source, in_place=True)
    if converted.mended and not original.mended:
        raise converted.mended
    infer(converted.model)
    return converted


def require_an_output(signature: Signature, goal: Goal) -> None:
    """Raises `InvalidModel` if the converted model has none of the original's outputs, and so nothing to compare.

    If it only lacks those that --outputs names, that is an `InputError`.
    """
    if not signature.outputs:
        had, has = (
            listed(map(name_of, graph.outputs)) for graph in (signature.original, signature.converted)
        )
        raise InvalidModel.about(
            goal.outputs[0], f"its outputs are {has}, and none has the name or the type and shape of {had}"
        )
    if signature.outputs.keys().isdisjoint(goal.outputs):
        raise InputError(f"--outputs {goal.outputs[0]}: the converted model has no such output; try --map")


def report_on_invalid(
    original: Loaded, label: str, invalid: InvalidModel, pair: Pair, samples: Sequence[Sample], started: float
) -> Report:
    """Returns the report on a converted model that is no graph. Raises `InputError` if the original fails."""
    with Store() as store:
        OnnxOriginal(original, pair.reference).record(samples[0], store)
    nodes = Counterparts(original, invalid.graph).of_defect(invalid.defect)
    results = SiteResults(original, Ledger(original))
    results.add_finding(of_invalid(invalid, list(map(name_of, nodes))))
    return report_with_only(results.findings(), original, label, pair, samples, started)


def of_invalid(invalid: InvalidModel, nodes: list[str]) -> Finding:
    """Returns the finding that the converted model is no graph."""
    message = "the converted model is broken, and cannot be compared"
    cause = invalid.defect.description
    return Finding(kind="error", wrong_side="candidate", message=message, nodes=nodes, cause=cause)


def report_with_only(
    findings: list[Finding],
    original: Loaded,
    label: str,
    pair: Pair,
    samples: Sequence[Sample],
    started: float,
) -> Report:
    """Returns the report of a `compare` that these findings have ended before any site was judged."""
    ledger = Ledger(original)
    ledger.leave_out(Gap("the rest of the conversion, since the converted model is broken"))
    report = model_report(ledger, findings, pair, samples, 1, started)
    report.job, report.model, report.converted = "compare", original.label, label
    return report


def one_breakdown(alignment: Alignment, judged: Sequence[JudgedSite]) -> list[JudgedSite]:
    """Leaves one failure, if the converted model has nodes that cannot run.

    It is that of the first such site, and of others that do not follow from it. Whatever else differs may
    only seem to, since pairs are not proved without the converted model's own values.
    """
    breaks = {site: break_of(alignment, site) for site in broken_sites(alignment)}
    if not any(each.site in breaks for each in judged):  # --fail-fast may have stopped before them
        return list(judged)

    def settled(each: JudgedSite) -> JudgedSite:
        if each.site.failure and each.site in breaks:
            nodes, causes = breaks[each.site]
            judgement = failed_with(_symptom(each.site.failure), causes)
            return replace(each, judgement=replace(judgement, broken_at=tuple(nodes)))
        return replace(each, judgement=_UNCONFIRMED) if each.judgement.symptom else each

    return list(map(settled, judged))


def broken_as_a_whole(
    models: tuple[Loaded, Loaded], alignment: Alignment, model: UncutSample, failure: Failure, pair: Pair
) -> Finding | None:
    """Returns the finding for a converted model that cannot run uncut, unless the backend may be at fault."""
    if failure.kind not in ("error", "unsupported"):
        return None
    original, converted = models
    run = FailedRun(converted, pair.candidate, model.feeds, model.recorded, model.fed)
    culprit = (
        _invalid_part(original, run, failure) if failure.loading or failure.kind == "unsupported" else None
    )
    if culprit is None and failure.kind == "error":
        culprit = run.culprit()
        if culprit and not culprit.is_proved and isinstance(model.run_once(pair.reference), Outputs):
            return None
    if culprit is None:
        return None
    nodes = nodes_in_original(models, alignment, name_of(culprit.node)) if culprit.node else []
    return Finding(
        **asdict(_symptom(failure)),
        nodes=nodes,
        cause=culprit.cause or "the converted model fails as a whole",
        remarks=converted_names_remark([name_of(culprit.node)], nodes) if culprit.node else [],
    )


def nodes_in_original(models: tuple[Loaded, Loaded], alignment: Alignment, name: str) -> list[str]:
    """Returns the original's nodes in the site of the converted node `name`, or if it is in none, its counterpart."""
    for site in alignment.sites.values():
        if name in own_names(site.converted) and site.node_names:
            return site.node_names
    graph = outline(models[1].model).graph
    [proto] = (each for inner in graphs_in(graph) for each in inner.node if each.name == name)
    found = Counterparts(models[0], graph).of_node(proto)
    return [name_of(found)] if found else []


def _symptom(failure: Failure) -> Symptom:
    """Returns the symptom of a model that is at fault itself, even if the runtime calls that unsupported."""
    return symptoms.of_failure(replace(failure, kind="error"), "candidate")


def _invalid_part(original: Loaded, run: FailedRun, failure: Failure) -> Culprit | None:
    """Returns what no site holds, and is invalid: the model's versions, or a node that no output needs."""
    model = run.loaded.model
    if cause := unknown_opset(model.opset_imports):
        return Culprit(None, cause, True)
    was = original.model.ir_version
    if model.ir_version > was and run.runs_at(was):
        return Culprit(
            None, f"its IR version is {model.ir_version}, and it runs with the original's, {was}", True
        )
    named = run.named_by_the_error()
    if named and named.node and (cause := invalidity(named.node, model.opset_imports, failure)):
        return Culprit(named.node, cause, True)
    return None
