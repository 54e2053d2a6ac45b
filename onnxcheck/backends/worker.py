"""A backend behind a process boundary. Whatever it does to a model comes back as a record."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from onnxcheck import defaults
from onnxcheck.backends.base import Program, Value
from onnxcheck.backends.process import Process
from onnxcheck.backends.spec import Spec
from onnxcheck.errors import InputError
from onnxcheck.files import scratch_folder

#: A whole model may take this many times the timeout of one region.
WHOLE_PATIENCE = 10
_START_TIMEOUT = 120.0
_CACHE_BYTES = 256 << 20  # of sessions, for each worker


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "crash", "timeout", "unsupported"]
    message: str
    loading: bool = False


@dataclass(frozen=True)
class Outputs:
    values: list[Value]
    elsewhere: Sequence[str] = ()  # see `base.Session`
    on_device: Sequence[str] | None = None
    after: Failure | None = None  # a crash that did not happen again in a new worker


Outcome = Outputs | Failure


@dataclass(frozen=True)
class Job:
    """One run of one model."""

    program: Callable[[], Program]  # called only if the worker has no session for `key`
    feeds: Mapping[str, Value]
    key: Hashable | None = None  # None: the session is released after the run
    whole: bool = False
    patience: float = 1  # times the timeout
    outputs: int | None = None  # how many the model has


@dataclass
class _Loaded:
    number: int
    size: int
    placement: dict[str, Any] | None = None


class Cancelled(Exception):
    """The worker was ended on purpose, from another thread."""


class Worker:
    """Starts at once and is waited for at first use. A dead or hung process is replaced."""

    def __init__(self, spec: Spec, libraries: Sequence[str] = (), timeout: float = defaults.TIMEOUT) -> None:
        self.spec, self.libraries, self.timeout = spec, list(libraries), timeout
        self.python = spec.get("python") and str(Path(spec.get("python")).expanduser())
        self.options = {key: value for key, value in spec.options if key not in ("python", "declare")}
        self._numbers = itertools.count()
        self._interrupted = False
        self._overrides: dict[str, str] = {}
        self._ahead: Path | None  # a file whose optimised graph has been asked for, and not yet read
        self._optimized: dict[Program, bytes | Failure | None] = {}
        self._folder = ExitStack()
        self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.stop()
        self._folder.close()

    def restart(self) -> None:
        self._process.stop()
        self._spawn()

    def interrupt(self) -> None:
        self._interrupted = True
        self._process.kill()

    @contextmanager
    def configured(self, options: Mapping[str, str]) -> Iterator[None]:
        """Loads with other options for a while, in the same process. For jobs without a key."""
        before, self._overrides = self._overrides, {**self._overrides, **options}
        try:
            yield
        finally:
            self._overrides = before

    @cached_property
    def _info(self) -> dict[str, Any]:
        self._await_start()
        return self._started

    @property
    def precision(self) -> Any:
        """A `numerics.precision.Precision`."""
        return self.spec.get("declare") or self._info["precision"]

    @property
    def versions(self) -> dict[str, str]:
        """Raises InputError, as any first use does, if the backend is not available."""
        return self._info["versions"]

    @property
    def shows_graph(self) -> bool:
        return self._info["shows_graph"]

    @property
    def has_optimizer(self) -> bool:
        """Whether it takes the options `opt` and `disable`."""
        return self._info["has_optimizer"]

    @property
    def is_ort(self) -> bool:
        return self._info["is_ort"]

    def run(self, job: Job) -> Outcome:
        self.submit(job)
        return self.collect(job)

    def submit(self, job: Job) -> None:
        """Starts a job, so that two workers can run at the same time. `collect` must follow."""
        self._await_start()
        steps: list[Any] = []
        if (loaded := self._sessions.pop(job.key, None)) is None:
            program = job.program()
            size = len(program) if isinstance(program, bytes) else _CACHE_BYTES
            loaded = _Loaded(next(self._numbers), size + self._info["session_overhead"])
            evict = self._make_room(loaded.size)
            steps.append(["load", loaded.number, program, job.whole, self._overrides, evict])
        self._sessions[job.key] = loaded
        self._process.send([*steps, ["run", loaded.number, dict(job.feeds)]])

    def collect(self, job: Job) -> Outcome:
        outcome = self._collect_once(job)
        if isinstance(outcome, Failure) and outcome.kind == "crash":
            # An earlier job may have damaged the process, or someone else may have killed it.
            self.submit(job)
            again = self._collect_once(job)
            return replace(again, after=outcome) if isinstance(again, Outputs) else again
        return outcome

    def release(self) -> None:
        """Frees every session."""
        self._ask("release", self._make_room(_CACHE_BYTES))

    def placement(self, program: Program) -> Outputs | Failure:
        """Loads without running, for a model whose run gave no answer. The result has no values."""
        answer = self._ask("load", number := next(self._numbers), program, False, self._overrides, [])
        self._ask("release", [number])
        return answer if isinstance(answer, Failure) else Outputs([], **answer)

    def optimize_ahead(self, file: Path) -> None:
        """Has a worker that is still starting go on to `optimize`, while the caller imports and loads."""
        self._process.send([["optimize", file, self._folder.enter_context(scratch_folder())]])
        self._ahead = file

    def optimize(self, program: Program) -> bytes | Failure | None:
        self._await_start()
        if isinstance(program, Path) and program in self._optimized:
            return self._optimized.pop(program)
        with scratch_folder() as scratch:
            return self._ask("optimize", program, scratch, patience=WHOLE_PATIENCE)

    def optimizer_passes(self, program: Program) -> list[str]:
        names = self._ask("optimizer_passes", program)
        return [] if isinstance(names, Failure) else names

    def _collect_once(self, job: Job) -> Outcome:
        loaded = self._sessions[job.key]
        results, failure = self._receive(self.timeout * job.patience)
        if loaded.placement is None and results:
            loaded.placement = results[0]
            self._held += loaded.size
        if loaded.placement is None:
            self._sessions.pop(job.key, None)
        elif job.key is None and None in self._sessions:
            self._held -= self._sessions.pop(None).size
            self._ask("release", [loaded.number])
        if failure:
            return replace(failure, loading=failure.kind == "error" and loaded.placement is None)
        if job.outputs not in (None, given := len(results[-1])):
            return Failure("error", f"the model has {job.outputs} outputs, and the backend gave {given}")
        return Outputs(results[-1], **(loaded.placement or {}))

    def _make_room(self, size: int) -> list[int]:
        """Forgets the least recently used sessions, and returns their numbers."""
        evicted = []
        while self._sessions and self._held + size > _CACHE_BYTES:
            oldest = self._sessions.pop(next(iter(self._sessions)))
            self._held -= oldest.size
            evicted.append(oldest.number)
        return evicted

    def _ask(self, *request: Any, patience: float = 1) -> Any:
        self._await_start()
        self._process.send([request])
        results, failure = self._receive(self.timeout * patience)
        return failure or results[0]

    def _receive(self, timeout: float) -> tuple[list[Any], Failure | None]:
        try:
            answer = self._process.receive(timeout)
        except TimeoutError:
            failure = Failure("timeout", f"no answer within {timeout:g} s")
        except (EOFError, OSError):
            failure = Failure("crash", f"the process died with {self._process.cause_of_death()}")
        else:
            kind, message = answer.get("failure") or (None, "")
            return answer["results"], kind and Failure(kind, one_line(message))
        if self._interrupted:
            raise Cancelled
        self.restart()
        return [], failure

    def _spawn(self) -> None:
        self._sessions: dict[Hashable, _Loaded] = {}
        self._held, self._ahead = 0, None
        self._started: dict[str, Any] = {}
        try:
            self._process = Process(self.python)
        except OSError as error:
            raise InputError(f"backend {self.spec}: cannot start a worker: {error}") from error
        self._process.send([["start", self.spec.name, self.options, self.libraries]])

    def _await_start(self) -> None:
        while not self._started:
            results, failure = self._receive(_START_TIMEOUT)
            if failure and "SIGKILL" in failure.message:  # not the backend's doing
                results, failure = self._receive(_START_TIMEOUT)
            if failure:
                raise InputError(f"backend {self.spec} is not available: {failure.message}")
            self._started = results[0]
            if file := self._ahead:
                results, failure = self._receive(self.timeout * WHOLE_PATIENCE)
                self._optimized[file], self._ahead = failure or results[0], None
            self._folder.close()


def one_line(message: str) -> str:
    """Drops the status code and C++ source location that ONNX Runtime puts before what it has to say."""
    message = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/(\w+\.(?:cc|h):\d+) [^(]*\(.*?\)( const)? ", "", message
    )
    return " ".join(message.split())[:600]
