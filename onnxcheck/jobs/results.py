"""Builds the parts that the reports and the error messages of the jobs have in common."""

import platform
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version

from msgspec.structs import replace

from onnxcheck.backends.messages import is_about_an_unknown_op
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.static_shapes import with_open_sizes
from onnxcheck.findings import Finding, Note, OutputError, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.numerics.distance import finite_or_none


def model_report(
    ledger: Ledger, findings: list[Finding], pair: Pair, samples: Sequence[Sample], ran: int, started: float
) -> Report:
    """Returns the report of `check` or `compare`, which the job completes. `ran` of the samples count."""
    decision, steps = ledger.decide(findings), dict(enumerate(sample.step for sample in samples))
    findings = [x if x.gate else replace(x, step=steps.get(x.sample)) for x in findings]
    return Report(
        verdict=decision.verdict,
        next_steps=decision.next_steps,
        obstacles=ledger.obstacles(findings, len(samples)) if findings else [],
        findings=findings,
        notes=[note for note in ledger.notes() if not _is_overtaken(note, findings)],
        nodes=ledger.nodes(findings),
        not_checked=ledger.not_checked(),
        reference=str(pair.reference.spec),
        candidate=str(pair.candidate.spec),
        samples=ran,
        generated=list(dict.fromkeys(line for sample in samples for line in sample.generated)),
        versions=versions(pair),
        seconds=seconds_since(started),
    )


def notes_on_backends(pair: Pair, loaded: Loaded) -> Iterator[Note]:
    """Yields what a reader has to know of how each side runs a model."""
    for side, worker in (("reference", pair.reference), ("candidate", pair.candidate)):
        if worker.caveat:
            yield Note(kind="backend", message=worker.caveat)
        if worker.needs_static_shapes and (open_inputs := with_open_sizes(loaded.model)):
            message = (
                f"the {side} was given the sizes of each sample as static shapes; to deploy the model like that, "
                f"fix the sizes of {', '.join(open_inputs)}"
            )
            yield Note(kind="backend", message=message)
        was_asked_for = worker.precision in str(worker.spec).lower()
        if worker.precision != "f32" and not was_asked_for:
            message = f"the {side} computes float32 in {worker.precision} here, and the bounds follow that"
            yield Note(kind="precision", message=message)


def _is_overtaken(note: Note, findings: Sequence[Finding]) -> bool:
    """Tells whether a note calls a change unexercised, and a later sample has shown it to be a fault."""
    blamed = {name for finding in findings for name in finding.nodes}
    return note.kind == "unexercised" and bool(note.nodes) and blamed.issuperset(note.nodes)


class EndToEnd:
    """The worst error of each of a model's outputs so far."""

    def __init__(self) -> None:
        self.errors: dict[str, float] = {}
        self._exact: set[str] = set()  # the outputs whose error is a share of unequal elements

    def add(self, output: str, error: float, *, as_share: bool = False) -> None:
        """Takes an output's `distance` on one sample. `as_share` lists it as a share of unequal elements."""
        self.errors[output] = max(self.errors.get(output, 0.0), error)
        if as_share:
            self._exact.add(output)

    def results(self) -> list[OutputError]:
        """Returns the errors as the report lists them."""
        results = []
        for output, error in self.errors.items():
            finite = finite_or_none(error)
            if output in self._exact:
                results.append(OutputError(output=output, relative_error=None, unequal_share=finite))
            else:
                results.append(OutputError(output=output, relative_error=finite))
        return results


def seconds_since(started: float) -> float:
    """Returns the time since a reading of `time.monotonic`."""
    return round(time.monotonic() - started, 3)


def own_versions() -> dict[str, str]:
    """Returns the versions of what runs in this process."""
    packages = {name: version(name) for name in ("onnxcheck", "onnx")}
    return packages | {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def versions(pair: Pair) -> dict[str, dict[str, str]]:
    """Returns the versions on all sides. Raises `InputError` if a backend is not available."""
    return {
        "onnxcheck": own_versions(),
        "reference": pair.reference.versions,
        "candidate": pair.candidate.versions,
    }


def advice(sample: Sample | None, error: str) -> str:
    """Returns what to append to a runtime's refusal of a model, or of a sample."""
    if is_about_an_unknown_op(error):
        return ". Give its Python kernel with --plugin, or its library with --custom-ops"
    if sample and sample.step:
        return f" (step {sample.step})"
    if sample and sample.generated:
        return (
            f". These inputs were generated: {'; '.join(sample.generated)}. Give real ones with --inputs, "
            "or sizes with --dim NAME=N or --shape INPUT=1x3x224x224"
        )
    return f" (inputs: {sample.label})" if sample else ""
