"""Words the README of a reproducer."""

import re
from collections.abc import Mapping, Sequence

from onnxcheck.backends.worker import Worker
from onnxcheck.findings import Finding, Symptom


def markdown(sections: Mapping[str, Sequence[str]]) -> str:
    """Returns each heading with its lines as an indented block.

    Nothing that a model or a runtime says can end such a block, as it could a fence.
    """
    return "\n".join(
        f"{heading}\n\n" + "".join(f"    {' '.join(line.splitlines())}\n" for line in lines)
        for heading, lines in sections.items()
    )


def title(finding: Finding) -> str:
    """Returns the start of the first heading, which names the ops."""
    ops = ", ".join(re.sub(r"\W", "", op_type) for op_type in dict.fromkeys(finding.op_types))
    return f"# {ops[:80] or 'The model'}"


def facts(finding: Finding, symptom: Symptom) -> list[str]:
    """Returns the lines that say what is wrong, and why."""
    worst = symptom.worst
    return [
        f"symptom:    {symptom.message}",
        *([f"worst:      {worst.index} is {worst.got}, should be {worst.right}"] if worst else []),
        *([f"cause:      {finding.cause}"] if finding.cause else []),
        *([f"workaround: {finding.workaround['python']}"] if finding.workaround else []),
    ]


def environment(backend: Worker, opsets: Mapping[str, int]) -> list[str]:
    """Returns the lines that name the backend, its versions and the machine."""
    return [
        f"backend:  {backend.spec.storable()}",
        *(f"{package}: {version}" for package, version in backend.versions.items()),
        f"opset:    {opsets.get('')}",
        *(f"{part + ':':9} {description}" for part, description in backend.machine.items()),
    ]
