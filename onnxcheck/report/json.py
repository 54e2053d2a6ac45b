"""The report as JSON."""

from pathlib import Path

import msgspec

from onnxcheck.errors import InputError
from onnxcheck.files import StrPath
from onnxcheck.findings import REPORT_VERSION, Report


def render(report: Report) -> bytes:
    """The hook takes NumPy's floats."""
    return msgspec.json.format(msgspec.json.encode(report, enc_hook=float), indent=2) + b"\n"


def load_report(path: StrPath) -> Report:
    """Reads what `--json` wrote, in this release or an earlier one."""
    try:
        report = msgspec.json.decode(Path(path).read_bytes(), type=Report)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read the report {path}: {error}") from error
    if report.format_version > REPORT_VERSION:
        raise InputError(
            f"{path} has format version {report.format_version}, from a newer release of onnxcheck"
        )
    return report
