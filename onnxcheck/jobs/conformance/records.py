"""Defines what travels between a sweep and the processes that run its cases. A journal stores it too."""

from msgspec import Struct

from onnxcheck.findings import CaseResult, Finding, Symptom


class Target(Struct, frozen=True):
    """The backend under test."""

    backend: str
    libraries: tuple[str, ...]
    timeout: float


class Identity(Struct, frozen=True):
    """What a started backend says of itself."""

    versions: dict[str, str]
    precision: str


class Record(Struct, kw_only=True, omit_defaults=True):
    """One case that has run."""

    result: CaseResult
    symptom: Symptom | None = None
    notes: list[tuple[str, str]] = []  # the kind and the message of each
    op_types: list[str] = []  # of a lone node, or of one that fails by itself; else the pattern
    traits: list[str] = []  # of that node, if it is one
    optimizers: list[str] = []  # the passes behind a failure of several nodes
    size: int = 0  # of the model and its inputs, in bytes


class Batch(Struct, frozen=True):
    """The records of one task."""

    identity: Identity
    records: list[Record]


class Explanation(Struct, frozen=True):
    """The finding for the example of a group."""

    finding: Finding
    files: dict[str, bytes]  # of the reproducer, by their paths within its folder
