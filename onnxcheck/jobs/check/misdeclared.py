"""Makes a finding of a model that cannot even be cut into regions, since it declares a false type or shape."""

from collections.abc import Sequence

from msgspec.structs import asdict

from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.pair import Pair
from onnxcheck.findings import Finding, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.results import model_report
from onnxcheck.jobs.whole_failure import FailedRun
from onnxcheck.judge import symptoms
from onnxcheck.judge.verdict import Gap


def report_on_misdeclared(
    loaded: Loaded, pair: Pair, samples: Sequence[Sample], started: float
) -> Report | None:
    """Returns a report if a false declaration is all that keeps the reference from running the first sample."""
    on_reference, on_candidate = (
        FailedRun(loaded, worker, samples[0].feeds, {}, ()) for worker in (pair.reference, pair.candidate)
    )
    failure = on_reference.as_given() if on_reference.contradicted else None
    if not (isinstance(failure, Failure) and failure.kind == "error"):
        return None
    culprit = on_reference.misdeclared()
    if not (culprit and culprit.node):
        return None
    names = [name_of(culprit.node)]
    symptom = symptoms.of_failure(
        failure, "both" if isinstance(on_candidate.as_given(), Failure) else "reference"
    )
    finding = Finding(
        **asdict(symptom), nodes=names, places=[names], op_types=[culprit.node.op_type], cause=culprit.cause
    )
    ledger = Ledger(loaded)
    ledger.leave_out(Gap("the rest of the model, since it cannot run with that declaration"))
    report = model_report(ledger, [finding], pair, samples, 1, started)
    report.model = loaded.label
    return report
