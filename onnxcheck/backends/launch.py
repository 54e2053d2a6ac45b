"""The command that starts a backend's Python, here or on another machine, and the first bytes that it is sent."""

import json
import os
import re
import shlex
import sys
import zlib
from functools import cache
from pathlib import Path

from onnxcheck.backends import bootstrap
from onnxcheck.backends.spec import Spec
from onnxcheck.errors import InputError

_PACKAGE = Path(__file__).parents[1]
# A worker makes and frees large blocks all the time. With glibc's defaults, page faults take half of its time.
_MALLOC = {
    "GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={32 << 20}"
    f":glibc.malloc.trim_threshold={64 << 20}"
}


def command(spec: Spec) -> list[str]:
    if not spec.host:
        return [spec.python or sys.executable, "-c", bootstrap.COMMAND]
    return [*_ssh(), spec.host, f'{_quoted(spec.python or "python3")} -c "{bootstrap.COMMAND}"']


def environment() -> dict[str, str]:
    return {**_MALLOC, **os.environ, **bootstrap.TELEMETRY_OFF}


def opening(spec: Spec, program: str) -> bytes:
    """Returns the bytes that make the new Python run `program`, which is "serve" or "relay".

    Our own interpreter is told where the code is, and so uses its compiled files. Any other is sent the code,
    and gains none of our site-packages.
    """
    if spec.is_elsewhere:
        code = _sources()
    else:
        code = _packed({"path": list(map(str, sys.path)), "package": str(_PACKAGE / "__init__.py")})
    return bootstrap.opening(Path(bootstrap.__file__).read_text("utf-8"), program, code)


@cache
def _sources() -> bytes:
    """Packs the whole package, since a backend of someone else's may import any part of it."""
    files = [*_PACKAGE.rglob("*.py"), *_PACKAGE.glob("backends/**/*.js")]
    names = (file.relative_to(_PACKAGE.parent).as_posix() for file in files)
    return _packed({"sources": {name: (_PACKAGE.parent / name).read_text("utf-8") for name in names}})


def _packed(where: object) -> bytes:
    return zlib.compress(json.dumps(where).encode(), 1)


def _ssh() -> list[str]:
    given = os.environ.get("ONNXCHECK_SSH", "")
    try:
        # A backslash in a Windows path escapes nothing.
        words = shlex.split(given.replace("\\", "\\\\") if os.name == "nt" else given)
    except ValueError as error:
        raise InputError(f"ONNXCHECK_SSH is no command: {error}") from None
    return words or ["ssh", "-T"]  # a terminal would alter the bytes


def _quoted(python: str) -> str:
    """Quotes a path for the far side's shell, which is taken to be cmd if the path starts with a drive."""
    if re.match(r"[A-Za-z]:[\\/]", python):
        return python if re.fullmatch(r"[\w:\\/.-]+", python) else f'"{python}"'
    home, rest = ("~/", python[2:]) if python.startswith("~/") else ("", python)
    return home + shlex.quote(rest)
