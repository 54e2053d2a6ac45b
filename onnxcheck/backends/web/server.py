"""The HTTP server through which a worker talks to its page.

It listens on 127.0.0.1, where any web site that the user has open could reach it. So every path starts with a
secret, and a request that names another host or origin is refused. The browser learns the secret from an entrance
that works once, since other users of the machine can read its command line.
"""

from __future__ import annotations

import pkgutil
import queue
import secrets
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from onnxcheck.backends import wire

_PAGE = b'<!doctype html><meta charset="utf-8"><script type="module" src="page.js"></script>'
_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}


class PageServer(ThreadingHTTPServer):
    """Serves the page and the runtime's `files`. Each POST brings an answer, and takes the next request away."""

    def __init__(self, files: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file for file in files.iterdir() if file.suffix in _TYPES}
        self.address = f"127.0.0.1:{self.server_port}"
        self.secret, self.key = secrets.token_urlsafe(), secrets.token_urlsafe()
        self.entrance = f"http://{self.address}/{self.key}"
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.open_pages: set[object] = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """A page that is replaced drops its connections."""


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        server, name = self.server, self._name()
        if (
            self._is_from_our_page()
            and server.key
            and secrets.compare_digest(self._path(), f"/{server.key}".encode())
        ):
            server.key = ""
            self._reply([], HTTPStatus.FOUND, headers={"Location": f"/{server.secret}/index.html"})
        elif name == "index.html":
            self._reply([_PAGE], kind="text/html")
        elif name == "page.js":
            self._reply([pkgutil.get_data(__package__, name)], kind=_TYPES[".js"])
        elif name in server.files:
            file = server.files[name]
            self._reply(
                [file.read_bytes()], kind=_TYPES[file.suffix], headers={"Cache-Control": "max-age=86400"}
            )
        elif name == "lifeline":
            self._hold_lifeline()
        else:
            self.send_error(HTTPStatus.FORBIDDEN)

    def do_POST(self) -> None:
        if self._name() != "next":
            self.send_error(HTTPStatus.FORBIDDEN)
            return
        self.server.answers.put(wire.receive(self.rfile))
        self._reply(wire.serialize(self.server.requests.get()))

    def log_message(self, *_: Any) -> None:
        pass

    def _hold_lifeline(self) -> None:
        """Never finishes its reply, so that the connection closes only when the page is gone."""
        self.server.open_pages.add(self)
        self.close_connection = True
        with suppress(OSError):
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.rfile.read(1)
        self.server.open_pages.discard(self)

    def _name(self) -> str:
        """Returns what follows the secret in the path, or "" for a request that is not our page's."""
        secret, _, name = self._path()[1:].partition(b"/")
        is_ours = self._is_from_our_page() and secrets.compare_digest(secret, self.server.secret.encode())
        return name.decode() if is_ours else ""

    def _path(self) -> bytes:
        return self.path.encode()

    def _is_from_our_page(self) -> bool:
        origin = f"http://{self.server.address}"
        return self.headers["Host"] == self.server.address and self.headers.get("Origin", origin) == origin

    def _reply(
        self,
        parts: list[Any],
        status: HTTPStatus = HTTPStatus.OK,
        kind: str = "application/octet-stream",
        headers: dict[str, str] | None = None,
    ) -> None:
        self.send_response(status)
        for name, value in {
            "Content-Type": kind,
            "Content-Length": str(sum(map(len, parts))),
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.writelines(parts)
