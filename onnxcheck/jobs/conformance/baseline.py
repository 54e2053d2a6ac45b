"""Reads and writes the file of known failures. A line has a case's id or a pattern, and maybe a status."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxcheck.cases.catalogue import matcher
from onnxcheck.errors import InputError
from onnxcheck.files import StrPath
from onnxcheck.findings import FAILURES, CaseResult, Note
from onnxcheck.jobs.baseline import files
from onnxcheck.report.words import printable

FORMAT_VERSION = 1
_HEADER = "# onnxcheck baseline, format "
_LINE = re.compile(rf"([\w*][\w*:/.+-]*)(?:\s+({'|'.join(FAILURES)}))?")


@dataclass(frozen=True)
class Entry:
    """One line of a baseline."""

    pattern: str
    status: str  # empty for any
    line: str  # as it was written, with its comment

    def excuses(self, result: CaseResult) -> bool:
        """Tells whether this line covers a result. A known wrong value does not excuse a new crash or hang."""
        return result.status in FAILURES and (self.status != "fail" or result.status == "fail")


class Baseline:
    """The failures that a backend's makers know of."""

    def __init__(self, entries: Sequence[Entry] = ()) -> None:
        self.entries = entries

    @classmethod
    def read(cls, path: StrPath) -> "Baseline":
        """Reads a file. Raises `InputError` if it is no baseline."""
        lines = files.read_text(path).splitlines()
        if any('"baseline_of"' in line.partition("#")[0] for line in lines):
            raise files.refusal(path, "it is a baseline of check or compare, and not of conformance")
        if lines and lines[0].startswith(_HEADER) and lines[0].strip() != f"{_HEADER}{FORMAT_VERSION}":
            raise files.too_new(path)
        entries = []
        for number, line in enumerate(lines, 1):
            if text := line.partition("#")[0].strip():
                found = _LINE.fullmatch(text)
                if not found:
                    raise InputError(
                        f"--baseline {path}, line {number}: expected a case's id, and maybe one of "
                        f"{', '.join(FAILURES)}"
                    )
                entries.append(Entry(found[1], found[2] or "", line))
        return cls(entries)

    def apply(self, results: Sequence[CaseResult], *, everything: bool) -> "BaselineMatch":
        """Matches the entries with results. Only a sweep of `everything` can tell that one names no case."""
        by_id = {result.id.lower(): result for result in results}
        match = BaselineMatch(set(), [], [], [])
        for entry in self.entries:
            ran = list(_matching(entry.pattern, by_id))
            excused = [result.id for result in ran if entry.excuses(result)]
            match.known.update(excused)
            if excused or not (everything or (ran and "*" not in entry.pattern)):
                match.kept.append(entry.line)
            elif not ran:
                match.unknown.append(entry.pattern)
            elif not any(result.status in FAILURES for result in ran):
                match.fixed.append(entry.pattern)
        return match


def _matching(pattern: str, by_id: dict[str, CaseResult]) -> Iterator[CaseResult]:
    keys = filter(matcher(pattern), by_id) if "*" in pattern else by_id.keys() & {pattern.lower()}
    return map(by_id.__getitem__, keys)


@dataclass(frozen=True)
class BaselineMatch:
    """How a baseline fits the results of a sweep."""

    known: set[str]  # the ids of excused failures
    kept: list[str]  # the lines that still hold, or that the sweep says nothing about
    fixed: list[str]
    unknown: list[str]

    def notes(self) -> Iterator[Note]:
        """Yields a note for each kind of stale entry."""
        yield from files.stale_notes(self.fixed, self.unknown, "case")

    def write(self, path: StrPath, results: Sequence[CaseResult], title: str) -> None:
        """Writes a baseline of the lines that still hold, and one for each new failure."""
        new = [f"{x.id} {x.status}" for x in results if x.status in FAILURES and x.id not in self.known]
        lines = [f"{_HEADER}{FORMAT_VERSION}", f"# {printable(title)}", *sorted([*self.kept, *new])]
        files.write_text(path, "".join(f"{line}\n" for line in lines))
