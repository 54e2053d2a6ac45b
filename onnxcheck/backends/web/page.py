"""A page in which onnxruntime-web runs, as the worker sees it."""

from __future__ import annotations

import os
import queue
import sys
import time
from pathlib import Path
from typing import Any

from onnxcheck.backends.base import Unusable
from onnxcheck.backends.web import chromium
from onnxcheck.backends.web.server import PageServer

_OPENING_SECONDS = 100.0
_POLL_SECONDS = 0.1


class PageError(RuntimeError):
    """What the runtime threw."""


class Page:
    """One browser with one page. `number` counts the pages, since sessions do not outlast theirs."""

    def __init__(self, browser: str, files: Path, provider: str) -> None:
        self._provider, self._server = provider, PageServer(files)
        self._browser = chromium.start(browser, self._server.entrance)
        self._program, self._is_broken = browser, False
        self.number, self.log = 0, ""  # the log is that of the last call
        self.versions = self._open()

    def ensure_sound(self) -> None:
        """Replaces the page if an error may have left the runtime in it unfit for more."""
        if self._is_broken:
            self._is_broken = False
            self.number += 1
            self._server.requests.put(["replace"])
            self._open()

    def give_up(self) -> None:
        self._is_broken = True

    def call(self, *request: Any) -> Any:
        """Calls one of the methods in page.js."""
        self._server.requests.put(request)
        answer = self._await_answer()
        self.log = answer["log"]
        if "error" in answer:
            raise PageError(answer["error"])
        return answer["result"]

    def _open(self) -> dict[str, str]:
        deadline = time.monotonic() + _OPENING_SECONDS
        while self._server.answers.empty():
            if self._browser.poll() is not None or time.monotonic() > deadline:
                raise Unusable(f"the browser {self._program} does not open its page")
            time.sleep(_POLL_SECONDS / 10)
        self._server.answers.get()
        try:
            return self.call("start", self._provider)
        except PageError as error:
            raise Unusable(str(error)) from None

    def _await_answer(self) -> Any:
        """A page that dies takes the worker along, so that it counts as a crash and is tried again."""
        while True:
            try:
                return self._server.answers.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if not self._server.open_pages:
                    print("the browser's page crashed", file=sys.stderr, flush=True)
                    os._exit(1)
