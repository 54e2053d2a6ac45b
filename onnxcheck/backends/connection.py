"""Sends requests to a backend's process and reads the answers. A dead or hung process is replaced."""

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from onnxcheck.backends.base import Program
from onnxcheck.backends.line import LineLost
from onnxcheck.backends.messages import one_line, tells_of_a_missing_library
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.process import Process
from onnxcheck.backends.relayed import RelayedProcess
from onnxcheck.backends.shipping import Shipper
from onnxcheck.backends.spec import Spec
from onnxcheck.errors import InputError

_START_TIMEOUT = 120.0
# These keep a browser or a cache beside them, which only a relay can clear away.
_UNTIDY = ("web", "tensorrt")

#: The name of a method of `serve.Server`, then its arguments.
Request = Sequence[Any]


class Answer(NamedTuple):
    """The results of several requests, up to the first that failed."""

    results: list[Any]
    failure: Failure | None


class Unavailable(InputError):
    """The backend cannot start here. `reason` says why, or how to get it."""

    def __init__(self, backend: str, reason: str) -> None:
        super().__init__(backend, reason)  # so that it can be sent between processes
        self.backend, self.reason = backend, reason

    def __str__(self) -> str:
        return f"backend {self.backend} is not available: {self.reason}"


class Disconnected(Unavailable):
    """The line to a worker was there and has dropped. `Connection.restart` tries a new one."""


class Cancelled(Exception):
    """The process was ended on purpose, from another thread."""


class Connection:
    """The line to one backend's process, which starts at once and is waited for at first use.

    Without `backend`, the process starts none, and serves only to run a script.
    """

    def __init__(
        self, spec: Spec, libraries: Sequence[str], on_restart: Callable[[], None], *, backend: bool = True
    ) -> None:
        self._spec, self._libraries, self._on_restart = spec, list(libraries), on_restart
        self._has_backend = backend
        self._info: dict[str, Any] = {}  # empty until the backend has started
        self._refusal: Unavailable | None = None  # why it did not
        self._interrupted = False
        self._early: tuple[Future[Any], float] | None = None  # see `ask_early`; with its timeout
        #: Whether the worker is our own child, with no relay between.
        self.is_direct = sys.platform == "linux" and not spec.is_elsewhere and spec.name not in _UNTIDY
        try:
            self._process = Process(spec) if self.is_direct else RelayedProcess(spec)
        except OSError as error:
            raise InputError(f"backend {spec}: cannot start a worker: {error}") from error
        self._shipper = self._new_shipper()
        self._begin()

    @property
    def has_started(self) -> bool:
        return bool(self._info)

    def started(self) -> dict[str, Any]:
        """Waits for the backend, and returns what it says of itself. Raises `Unavailable`."""
        while not self._info:  # again if the early request took the process down
            if self._refusal:
                raise self._refusal
            answer = self._await_start()
            if answer.failure and answer.failure.killed_from_outside:
                answer = self._await_start()
            if answer.failure:
                self._refusal = Unavailable(str(self._spec), answer.failure.message)
                raise self._refusal
            self._info = answer.results[0]
            self._read_early_answer()
        return self._info

    def program(self, program: Program) -> Any:
        """Returns what stands for a program in a request, having sent ahead what the worker lacks of it."""
        self.started()
        return self._shipper.program(program) if self._spec.is_elsewhere else program

    def files(self, files: Mapping[str, Path]) -> Any:
        """Returns the worker's path of the first of some files, having sent them if it cannot see them."""
        return self._shipper.files(files) if self._spec.is_elsewhere else next(iter(files.values()))

    def libraries(self) -> list[Any]:
        """Returns the worker's paths of the custom-op libraries."""
        return [self.files({path.name: path}) for path in map(Path, self._libraries)]

    def send(self, *requests: Request) -> None:
        """Sends requests that share one answer. `receive` must follow."""
        self.started()
        self._process.send(list(requests))

    def receive(self, timeout: float) -> Answer:
        """Reads the next answer. After a crash, a timeout or a spoilt device, a new process takes over."""
        results: list[Any] = []
        try:
            answer = self._process.receive(timeout)
        except LineLost as error:
            raise self._lost(error) from None
        except TimeoutError:
            failure = Failure("timeout", f"no answer within {timeout:g} s")
        except (EOFError, OSError):
            status, last_words = self._process.cause_of_death()
            message = ": ".join([f"the process died with {status}", *last_words])
            if tells_of_a_missing_library(message):
                raise Unavailable(str(self._spec), one_line(message)) from None
            failure = Failure("crash", message, exit_status=status)
        else:
            kind, message = answer.get("failure") or (None, "")
            if kind == "unusable":
                raise Unavailable(str(self._spec), one_line(message))
            if kind != "spoilt":
                return Answer(answer["results"], kind and Failure(kind, one_line(message)))
            results, failure = answer["results"], Failure("error", one_line(message), spoils=True)
        if self._interrupted:
            raise Cancelled
        self.restart()
        return Answer(results, failure)

    def ask(self, request: Request, timeout: float) -> Any:
        """Returns the result of one request, or its `Failure`."""
        self.send(request)
        results, failure = self.receive(timeout)
        return failure or results[0]

    def ask_early(self, request: Request, timeout: float) -> Future[Any]:
        """Queues one request for a direct process that is still starting, without waiting for it.

        Once `started` has returned, the future is done, or cancelled if the process had to be replaced.
        """
        self._process.send([request])
        self._early = Future(), timeout
        return self._early[0]

    def restart(self) -> None:
        self._cancel_early()
        self._on_restart()
        line = getattr(self._process, "line", None)
        try:
            self._process.renew()
        except OSError as error:
            raise InputError(f"backend {self._spec}: cannot start a worker: {error}") from error
        if line is not getattr(self._process, "line", None):  # a new relay has an empty folder
            self._shipper = self._new_shipper()
        self._begin()

    def interrupt(self) -> None:
        """Ends the process from another thread. The thread that waits in `receive` gets `Cancelled`."""
        self._interrupted = True
        self._process.kill()

    def close(self) -> None:
        self._process.stop()
        self._cancel_early()

    def _begin(self) -> None:
        self._info = {}
        # Libraries that may have to be sent need answers first, and so wait until someone listens.
        self._is_starting = not (self._libraries and self._spec.is_elsewhere)
        if self._is_starting:
            self._send_start()

    def _send_start(self) -> None:
        start = ["start", self._spec.name, self._spec.backend_options, self.libraries()]
        self._process.send([start if self._has_backend else ["machine"]])

    def _await_start(self) -> Answer:
        if not self._is_starting:
            self._send_start()
        return self.receive(_START_TIMEOUT + float(self._spec.get("build", "0")))  # it builds a trial model

    def _new_shipper(self) -> Shipper:
        def ask(*request: Any) -> Any:
            self._process.send([request])
            results, failure = self.receive(_START_TIMEOUT)
            if failure:
                raise Unavailable(str(self._spec), f"it cannot store what it is sent: {failure.message}")
            return results[0]

        return Shipper(ask, is_remote=bool(self._spec.host))

    def _lost(self, error: LineLost) -> Unavailable:
        assert isinstance(self._process, RelayedProcess)
        where = f"to {self._spec.host}" if self._spec.host else "to its worker"
        if self._process.line.was_open:
            return Disconnected(str(self._spec), f"the connection {where} was lost: {error}")
        return Unavailable(str(self._spec), f"cannot start a worker: {error}")

    def _cancel_early(self) -> None:
        if self._early:
            self._early[0].cancel()
            self._early = None

    def _read_early_answer(self) -> None:
        if self._early is None:
            return
        (future, timeout), self._early = self._early, None
        try:
            results, failure = self.receive(timeout)
            future.set_result(failure or results[0])
        finally:
            future.cancel()  # unless it has its result
