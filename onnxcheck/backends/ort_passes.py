"""The names of optimiser passes, taken from the ONNX Runtime at hand, which has no API that lists them."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import onnxruntime as ort

_WORDS = rb"Fus|Elimin|Rewrite|Remov|Transform|Optimiz|Propagat|Fold|Shar|Decompos"


def pass_names(load_verbosely: Callable[[], object]) -> list[str]:
    """Too many do no harm: a name that is no pass is ignored."""
    logged = re.findall(
        r"GraphTransformer (\w+) modified|Applying graph transformer (\w+)", _stderr_of(load_verbosely)
    )
    return sorted({*(first or second for first, second in logged), *_names_in_library()})


def _stderr_of(action: Callable[[], object]) -> str:
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with suppress(Exception):  # the fault under study may be that it does not load
                action()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        log.seek(0)
        return log.read().decode(errors="replace")


@cache
def _names_in_library() -> frozenset[str]:
    """The log leaves out rewrite rules. Their names are among the library's strings or its class names."""
    library = next(Path(ort.__file__).parent.glob("capi/onnxruntime_pybind11_state*.so")).read_bytes()
    strings = re.findall(
        rb"\0(?:N11onnxruntime\d\d)?([A-Z][A-Za-z0-9_]{5,60}?)(?:(?<=[a-z])E)?(?=\0)", library
    )
    return frozenset(name.decode() for name in strings if re.search(_WORDS, name))
