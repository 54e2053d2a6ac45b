"""Adds to each reproducer its witness: the generated inputs of the whole model that show the finding."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from onnxcheck import defaults
from onnxcheck.files import staged
from onnxcheck.findings import Finding, Report
from onnxcheck.inputs.samples import Sample
from onnxcheck.inputs.store import write_npz
from onnxcheck.jobs.settings import Settings
from onnxcheck.localize.readme import facts, markdown, title

WITNESS = "inputs.npz"
_SEVERAL = "several samples"
_WITHHELD = (
    "--anonymize leaves out the witness, which would show the model's input names, sizes and value ranges"
)
_OTHER_OPTIONS = "Run this where onnxcheck ran, and add any `--plugin` or choice of regions that it had."


def add_witnesses(
    report: Report, samples: Sequence[Sample], settings: Settings, options: Sequence[str] = ()
) -> None:
    """Completes the reproducers of a report's findings, if any were asked for.

    A finding that has no folder yet gets one with the command that shows it again. `options` are the words of
    that command which neither the report nor the settings hold.
    """
    if settings.reproducers is None:
        return
    command = [*_command(report, settings), *options]
    for number, finding in enumerate(report.findings):
        sample = samples[finding.sample]
        if finding.gate and sum(not each.generated for each in samples) > 1:  # its figure is of them all
            sample = dataclasses.replace(sample, label=_SEVERAL)
        if not settings.anonymize:
            words = [*command, *settings.step_options()] if finding.gate else command
            report.findings[number] = _completed(finding, sample, Path(settings.reproducers), words)
        elif sample.generated and finding.reproducer:
            report.findings[number] = replace(finding, remarks=[*finding.remarks, _WITHHELD])


def _completed(finding: Finding, sample: Sample, parent: Path, command: Sequence[str]) -> Finding:
    if finding.reproducer is None:
        from onnxcheck.localize.reproducer import new_folder

        with new_folder(parent, finding.op_types or ["model"]) as (folder, stage):
            stage.mkdir()
            nodes = [f"nodes:      {', '.join(finding.nodes)}"] if finding.nodes else []
            opening = markdown(
                {f"{title(finding)}: {finding.kind} fault": [*facts(finding, finding), *nodes]}
            )
            _write(stage, opening, sample, command, folder)
        return replace(finding, reproducer=str(folder))
    if sample.generated:
        folder = Path(finding.reproducer)
        _write(folder, (folder / "README.md").read_text(encoding="utf-8"), sample, command, folder)
    return finding


def _write(place: Path, opening: str, sample: Sample, command: Sequence[str], folder: Path) -> None:
    """Writes the witness and the README to `place`, which is or will become `folder`."""
    if sample.generated:
        write_npz(place / WITNESS, sample.feeds)
        inputs, text = (
            str(folder / WITNESS),
            f"`{WITNESS}` has inputs of the whole model that show the fault.",
        )
    elif sample.is_example:
        inputs, text = "", "The module's example shows the fault."
    elif sample.label != _SEVERAL and Path(sample.label).exists():
        inputs, text = sample.label, "The inputs that were given show the fault."
    else:
        inputs, text = "INPUTS", "`INPUTS` stands for the inputs that were given."
    command = [*command, "--inputs", inputs] if inputs else command
    section = {f"## In the whole model\n\n{text} {_OTHER_OPTIONS}": [shlex.join(command)]}
    with staged(place / "README.md") as stage:
        stage.write_text(f"{opening}\n{markdown(section)}", encoding="utf-8")


def _command(report: Report, settings: Settings) -> list[str]:
    words = ["onnxcheck", report.job, *filter(None, [report.model, report.converted])]
    words += ["--reference", report.reference, "--candidate", report.candidate]
    timeout = None if settings.timeout == defaults.TIMEOUT else settings.timeout
    for option, number in (("--atol", settings.atol), ("--rtol", settings.rtol), ("--timeout", timeout)):
        if number is not None:
            words += [option, str(number)]
    for library in settings.libraries:
        words += ["--custom-ops", library]
    return words
