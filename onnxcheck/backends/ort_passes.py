"""The names of optimiser passes, taken from the ONNX Runtime at hand, which has no API that lists them."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

_WORDS = rb"Fus|Elimin|Rewrite|Remov|Transform|Optimiz|Propagat|Fold|Shar|Decompos"
_NAME = rb"([A-Z][A-Za-z0-9_]{5,60}?)"
# A string; a class's name as GCC and Clang write it; and as Microsoft's compiler does.
_PATTERNS = (
    rb"\0(?:N11onnxruntime\d\d)?" + _NAME + rb"(?:(?<=[a-z])E)?(?=\0)",
    rb"\?AV" + _NAME + rb"@onnxruntime@@",
)


def pass_names(verbose_log: str, library: Path) -> list[str]:
    """Returns the passes in the log of a load, and in the runtime's own file. A name that is no pass is ignored."""
    logged = re.findall(r"GraphTransformer (\w+) modified|Applying graph transformer (\w+)", verbose_log)
    return sorted({*(first or second for first, second in logged), *_names_in(library)})


@cache
def _names_in(library: Path) -> frozenset[str]:
    """The log leaves out rewrite rules. Their names are among the library's strings or its class names."""
    content = library.read_bytes()
    strings = (name for pattern in _PATTERNS for name in re.findall(pattern, content))
    return frozenset(name.decode() for name in strings if re.search(_WORDS, name))
