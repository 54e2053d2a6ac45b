"""Every case, and the choice among them."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from onnxcheck.cases import published
from onnxcheck.cases.case import Case
from onnxcheck.cases.generators import generated_cases
from onnxcheck.cases.near_misses import pattern_cases
from onnxcheck.cases.reorder import reorder_cases
from onnxcheck.errors import InputError

_TYPE_ALIASES = {"float": "float32", "double": "float64", "half": "float16"}  # ONNX's own names


@dataclass(frozen=True)
class CaseSelection:
    """A case must match one item of each list that has any. In names, * is a wildcard and case is ignored."""

    ops: Sequence[str] = ()
    types: Sequence[str] = ()
    opsets: Sequence[str] = ()  # "17", "11-17", "-17" or "21-"
    ids: Sequence[str] = ()
    depth: int = 1  # multiplies the number of seeds

    @property
    def is_everything(self) -> bool:
        return not (self.ops or self.types or self.opsets or self.ids)

    def cases(self, helpers: published.Helpers = nullcontext) -> list[Case]:
        """Returns the chosen cases. `helpers` share the making of onnx's own."""
        if self.depth < 1:
            raise InputError(f"--depth {self.depth}: must be 1 or more")
        spans = [_span(text) for text in self.opsets]
        stems = {pattern.partition("*")[0].lower()[: len(published.PREFIX)] for pattern in self.ids or ["*"]}
        cases: list[Case] = []
        if stems != {published.PREFIX}:
            cases += [*generated_cases(self.depth), *pattern_cases(self.depth), *reorder_cases()]
        if any(map(published.PREFIX.startswith, stems)):  # they take seconds to list
            cases += published.published_cases(helpers)
        types = [_TYPE_ALIASES.get(name.lower(), name) for name in self.types]
        ops = _chosen("--ops", self.ops, {case.op_type for case in cases})
        dtypes = _chosen("--types", types, {case.dtype for case in cases})
        ids = _chosen("--cases", self.ids, {case.id for case in cases})
        cases = [
            case
            for case in cases
            if case.op_type in ops and case.dtype in dtypes and case.id in ids
            if not spans or any(case.opset in span for span in spans)
        ]
        if not cases:
            raise InputError(
                "no case matches all of --ops, --types, --opsets and --cases; "
                "an op has cases only at the opsets where it changed"
            )
        return cases


def matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(pattern), re.IGNORECASE).match


def _chosen(option: str, patterns: Sequence[str], names: Collection[str]) -> Collection[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        if not (found := {pattern} if pattern in names else set(filter(matcher(pattern), names))):
            close = difflib.get_close_matches(pattern, [x for x in names if x[:1] == pattern[:1].upper()], 1)
            close = close or [x for x in names if x == f"pattern:{pattern}"]
            hint = f"did you mean {close[0]}?" if close else "--list shows them"
            raise InputError(f"{option} {pattern}: no case matches it; {hint}")
        chosen |= found
    return chosen or names


def _span(text: str) -> range:
    if not re.fullmatch(r"[0-9]+|[0-9]+-[0-9]*|-[0-9]+", text):
        raise InputError(f"--opsets {text}: must be a number, or a range such as 11-17, -17 or 21-")
    first, dash, last = text.partition("-")
    return range(int(first or 0), int((last if dash else first) or 2**31) + 1)
