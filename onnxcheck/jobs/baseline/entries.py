"""The baseline of `check` or `compare`: its records, which are also the schema of its JSON file."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from onnxcheck.backends.spec import Spec
from onnxcheck.errors import InputError
from onnxcheck.files import StrPath
from onnxcheck.findings import Kind, Side
from onnxcheck.jobs.baseline import files

FORMAT_VERSION = 1

#: The part of a job that shows a fault: a region or a site, the run of the whole model, or the search.
Stage = Literal["part", "whole model", "search"]


class Place(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Where a fault lies, and how large it is."""

    where: str = ""  # for people: the ops, and the names that they had
    nodes: str  # the positions of the culprits, between spaces
    region: str = ""  # a digest of the positions of the nodes that failed together, before any shrinking
    error: Annotated[float, Meta(ge=0)] | None  # None where it has no finite size
    stage: Stage = "part"


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A known fault, at some places."""

    reason: str
    kind: Kind
    wrong_side: Side
    limit: str = ""  # the option, if the fault is that --max-error or a gate was missed
    candidate: str
    reference: str
    places: list[Place]

    @property
    def backends(self) -> tuple[str, str]:
        """The candidate and the reference, however they were spelled."""
        return backend_of(self.candidate), backend_of(self.reference)

    @property
    def symptom(self) -> tuple[str, ...]:
        """What must be equal for two faults to be the same, beside their places."""
        return self.kind, self.wrong_side, self.limit, *self.backends


class _Header(Struct):
    """All that a baseline of any release is sure to have."""

    format_version: int
    baseline_of: str


class _File(_Header):
    entries: list[Entry]


def backend_of(text: str) -> str:
    """Returns a backend with its options in order, and without the time that it may take to build."""
    spec = Spec.parse(text)
    return str(Spec(spec.name, tuple(sorted(item for item in spec.options if item[0] != "build"))))


def read(path: StrPath, job: str) -> list[Entry]:
    """Reads a file. Raises `InputError` if it is no baseline of this job."""
    text = files.read_text(path)
    if not text.lstrip().startswith("{"):
        raise files.refusal(path, f"it is not JSON, as a baseline of {job} is; is it one of conformance?")
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format_version > FORMAT_VERSION:
            raise files.too_new(path)
        if header.baseline_of != job:
            raise files.refusal(path, f"it is a baseline of {header.baseline_of!r}, and not of {job}")
        entries = msgspec.json.decode(text, type=_File).entries
    except (msgspec.DecodeError, RecursionError) as error:
        raise files.refusal(path, f"it is no baseline of {job}: {error}") from error
    try:
        for entry in entries:
            backend_of(entry.candidate), backend_of(entry.reference)
    except InputError as error:
        raise files.refusal(path, str(error)) from error
    return entries


def write(path: StrPath, job: str, entries: Sequence[Entry]) -> None:
    """Writes a file."""
    data = msgspec.json.encode(_File(FORMAT_VERSION, job, list(entries)))
    files.write_text(path, f"{msgspec.json.format(data, indent=2).decode()}\n")
