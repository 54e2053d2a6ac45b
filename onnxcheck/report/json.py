"""The report as JSON."""

from pathlib import Path
from typing import Any

import msgspec

from onnxcheck.errors import InputError
from onnxcheck.files import StrPath
from onnxcheck.findings import REPORT_VERSION, Report


class _Versioned(msgspec.Struct):
    """All that a report of any release is sure to have."""

    format_version: int = REPORT_VERSION


def render(report: Report) -> bytes:
    """The hook takes NumPy's floats."""
    data = _as_unicode(msgspec.to_builtins(report, enc_hook=float))
    return msgspec.json.format(msgspec.json.encode(data), indent=2) + b"\n"


def _as_unicode(data: Any) -> Any:
    """A path need not be UTF-8, and JSON must be."""
    if isinstance(data, dict):
        return {key: _as_unicode(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_as_unicode, data))
    return data.encode(errors="backslashreplace").decode() if isinstance(data, str) else data


def load_report(path: StrPath) -> Report:
    """Reads what `--json` wrote, in this release or an earlier one."""
    try:
        text = Path(path).read_bytes()
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) > REPORT_VERSION:
            raise InputError(f"{path} has format version {version}, from a newer release of onnxcheck")
        return msgspec.json.decode(text, type=Report)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the report {path}: {error}") from error
