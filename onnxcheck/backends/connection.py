"""Sends requests to a backend's process and reads the answers. A dead or hung process is replaced."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from onnxcheck.backends.messages import one_line
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.process import Process
from onnxcheck.backends.spec import Spec
from onnxcheck.errors import InputError

_START_TIMEOUT = 120.0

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


class Cancelled(Exception):
    """The process was ended on purpose, from another thread."""


class Connection:
    """The line to one backend's process, which starts at once and is waited for at first use."""

    def __init__(self, spec: Spec, libraries: Sequence[str], on_restart: Callable[[], None]) -> None:
        self._spec, self._libraries, self._on_restart = spec, list(libraries), on_restart
        self._info: dict[str, Any] = {}  # empty until the backend has started
        self._interrupted = False
        self._early: tuple[Future[Any], float] | None = None  # see `ask_early`; with its timeout
        self._spawn()

    def started(self) -> dict[str, Any]:
        """Waits for the backend, and returns what it says of itself. Raises `Unavailable`."""
        while not self._info:  # again if the early request took the process down
            answer = self.receive(_START_TIMEOUT)
            if answer.failure and answer.failure.killed_from_outside:
                answer = self.receive(_START_TIMEOUT)
            if answer.failure:
                raise Unavailable(str(self._spec), answer.failure.message)
            self._info = answer.results[0]
            self._read_early_answer()
        return self._info

    def send(self, *requests: Request) -> None:
        """Sends requests that share one answer. `receive` must follow."""
        self.started()
        self._process.send(list(requests))

    def receive(self, timeout: float) -> Answer:
        """Reads the next answer. After a crash or a timeout, a new process takes over."""
        try:
            answer = self._process.receive(timeout)
        except TimeoutError:
            failure = Failure("timeout", f"no answer within {timeout:g} s")
        except (EOFError, OSError):
            status, last_words = self._process.cause_of_death()
            message = ": ".join([f"the process died with {status}", *last_words])
            failure = Failure("crash", message, exit_status=status)
        else:
            kind, message = answer.get("failure") or (None, "")
            return Answer(answer["results"], kind and Failure(kind, one_line(message)))
        if self._interrupted:
            raise Cancelled
        self.restart()
        return Answer([], failure)

    def ask(self, request: Request, timeout: float) -> Any:
        """Returns the result of one request, or its `Failure`."""
        self.send(request)
        results, failure = self.receive(timeout)
        return failure or results[0]

    def ask_early(self, request: Request, timeout: float) -> Future[Any]:
        """Queues one request for a process that is still starting, without waiting for it.

        Once `started` has returned, the future is done, or cancelled if the process had to be replaced.
        """
        self._process.send([request])
        self._early = Future(), timeout
        return self._early[0]

    def restart(self) -> None:
        self.close()
        self._on_restart()
        self._spawn()

    def interrupt(self) -> None:
        """Ends the process from another thread. The thread that waits in `receive` gets `Cancelled`."""
        self._interrupted = True
        self._process.kill()

    def close(self) -> None:
        self._process.stop()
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

    def _spawn(self) -> None:
        self._info = {}
        try:
            self._process = Process(self._spec.python)
        except OSError as error:
            raise InputError(f"backend {self._spec}: cannot start a worker: {error}") from error
        self._process.send([["start", self._spec.name, self._spec.backend_options, self._libraries]])
