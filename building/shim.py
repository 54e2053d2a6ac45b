"""Compiles the one C file of onnxcheck: with the machine's own compiler, or else with Zig from its Python package."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

SOURCE = "onnxcheck/custom_ops/_shim.c"
#: Zig's name of each platform that gets a wheel, by the wheel's.
TARGETS = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "win_amd64": "x86_64-windows-gnu",
    "win_arm64": "aarch64-windows-gnu",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "macosx_11_0_x86_64": "x86_64-macos.11.0",
}
_ZIG = [sys.executable, "-m", "ziglang"]
_FLAGS = ["-shared", "-O2", "-fPIC", "-ffreestanding", "-fno-stack-protector", "-g0"]
_FROM_LIBC = ("malloc", "memcpy", "memset")


def chosen_target() -> str:
    """Returns the wheel platform that ONNXCHECK_TARGET names, or "" for this machine's own."""
    if (target := os.environ.get("ONNXCHECK_TARGET", "")) and target not in TARGETS:
        sys.exit(f"ONNXCHECK_TARGET must be one of {', '.join(TARGETS)}")
    return target or (sysconfig.get_platform().replace("-", "_") if sys.platform == "win32" else "")


def suffix(target: str) -> str:
    return ".pyd" if target.startswith("win") else ".abi3.so"


def requirements(target: str) -> list[str]:
    return ["ziglang>=0.14"] if target or not _own_compiler() else []


def build(library: Path, target: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        compiler = [*_ZIG, "cc", "-target", TARGETS[target]] if target else _own_compiler() or [*_ZIG, "cc"]
        if target.startswith("win"):
            linking = ["-nostdlib", *_import_libraries(Path(scratch), target, environment)]
        elif target.startswith("macosx") or (not target and sys.platform == "darwin"):
            linking = ["-undefined", "dynamic_lookup"]
        else:
            linking = ["-nostdlib"]  # Python's process has all that it calls
        built = Path(scratch, library.name)  # Zig writes other files beside it
        subprocess.run([*compiler, *_FLAGS, SOURCE, *linking, "-o", built], check=True, env=environment)
        library.parent.mkdir(parents=True, exist_ok=True)
        library.unlink(missing_ok=True)  # a process may have it loaded
        library.write_bytes(built.read_bytes())


def _import_libraries(folder: Path, target: str, environment: dict[str, str]) -> list[str]:
    """Windows wants to know at link time which DLL has each function."""
    header = Path(SOURCE).with_name("_stable_abi.h").read_text()
    exports = {"python3": re.findall(r"^IMPORTED .*?(\w+)\(", header, re.MULTILINE), "ucrtbase": _FROM_LIBC}
    machine = "arm64" if target.endswith("arm64") else "i386:x86-64"
    for name, functions in exports.items():
        (definition := folder / f"{name}.def").write_text(
            "\n".join([f"LIBRARY {name}.dll", "EXPORTS", *functions])
        )
        command = [*_ZIG, "dlltool", "-m", machine, "-d", str(definition), "-l", str(folder / f"{name}.lib")]
        subprocess.run(command, check=True, env=environment)
    return [str(folder / f"{name}.lib") for name in exports]


@cache
def _own_compiler() -> list[str]:
    """Returns the command of a C compiler that works, if there is one. macOS has a `cc` that only offers one."""
    command = shlex.split(os.environ.get("CC", "cc"))
    try:
        subprocess.run([*command, "--version"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return command
