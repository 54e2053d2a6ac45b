"""Finds the installed Chromium and starts it on one page, with no window and no way out to the network."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

NAMES = (
    *("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "microsoft-edge", "chrome"),
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    r"C:\Program Files\Google\Chrome\Application\chrome.exe",
    r"C:\Program Files (x86)\Microsoft\Edge\Application\msedge.exe",
)
FLAGS = (
    *(
        "--headless",
        "--no-first-run",
        "--disable-extensions",
        "--disable-breakpad",
        "--disable-dev-shm-usage",
    ),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    *("--password-store=basic", "--use-mock-keychain", "--enable-unsafe-webgpu"),
)


def find(given: str) -> str:
    """Returns the path of the browser that was given, or else of the first that is installed."""
    for name in [given] if given else NAMES:
        if path := shutil.which(os.path.expanduser(name)):  # noqa: PTH111 (Path would drop a "./")
            return str(Path(path).absolute())
    if given:
        raise ValueError(f"browser={given} is no program")
    raise RuntimeError("it needs Chromium, Chrome or Edge: install one, or name it with browser=PATH")


def start(browser: str, url: str) -> subprocess.Popen[bytes]:
    """Starts a browser with a new profile. The worker's relay ends it, and removes that with its folder."""
    profile = tempfile.mkdtemp(prefix="web")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # as which its sandbox does not start
    return subprocess.Popen(
        [browser, *FLAGS, *["--no-sandbox"] * is_root, f"--user-data-dir={profile}", url],
        cwd=profile,
        # It makes a socket in its temporary folder, and dies if the path of that is long.
        env={**os.environ, "TMPDIR": ".", "XDG_CONFIG_HOME": profile, "XDG_CACHE_HOME": profile},
    )
