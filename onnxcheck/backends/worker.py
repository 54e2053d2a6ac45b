"""Runs models on a backend that lives in another process. Whatever it does to them comes back as a record."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from onnxcheck import defaults
from onnxcheck.backends.base import Linked, Program, Value
from onnxcheck.backends.connection import Connection, Disconnected, Request
from onnxcheck.backends.outcome import Failure, Outcome, Outputs
from onnxcheck.backends.sessions import CAPACITY, Fixed, SessionCache, Slot
from onnxcheck.backends.spec import Spec
from onnxcheck.files import scratch_folder

#: A whole model may take this many times the timeout of one region.
WHOLE_PATIENCE = 10
#: The seconds that a backend which compiles may take over that, beside the timeout, unless `build=` says otherwise.
BUILD_SECONDS = 900

T = TypeVar("T")


class Repeats(NamedTuple):
    """Has a job run many times, and give the results that are farthest from the `usual` ones."""

    runs: int
    seconds: float  # after which no further run starts
    usual: list[Value]


@dataclass(frozen=True)
class Job:
    """One run of one model."""

    program: Callable[[], Program]  # called only if the worker has no session for `key`
    feeds: Mapping[str, Value]
    key: Hashable | None = None  # None: the session is released after the run
    whole: bool = False  # load it as users deploy it
    patience: float = 1  # times the timeout
    outputs: int | None = None  # how many the model has
    size: int = CAPACITY  # the bytes of its weights, if those are in a file
    repeats: Repeats | None = None

    @property
    def is_part(self) -> bool:
        """Whether its inputs may be what other nodes have computed. Only parts are repeated."""
        return not self.whole or self.repeats is not None


class Worker:
    """One backend, ready to run jobs. Any first use raises `InputError` if it is not available."""

    def __init__(self, spec: Spec, libraries: Sequence[str] = (), timeout: float = defaults.TIMEOUT) -> None:
        self.spec, self.libraries, self.timeout = spec, list(libraries), timeout
        self._sessions = SessionCache()
        self._connection = Connection(spec, libraries, on_restart=self._sessions.clear)
        self._running: Slot  # the session of the job that was submitted last
        self._overrides: dict[str, str] = {}
        self._files = ExitStack()  # of the last program that was given static shapes
        self._optimized_ahead: dict[Path, Future[Any]] = {}
        self._unfinished: Callable[[], Outcome] | None = None  # see `start`
        self._spent: list[int] = []  # sessions that go as the next is loaded

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()
        self._files.close()

    def restart(self) -> None:
        self._unfinished = None
        self._connection.restart()

    def interrupt(self) -> None:
        self._connection.interrupt()

    @contextmanager
    def configured(self, options: Mapping[str, str]) -> Iterator[None]:
        """Loads with other options for a while, in the same process. For jobs without a key."""
        self._wait()
        before, self._overrides = self._overrides, {**self._overrides, **options}
        try:
            yield
        finally:
            self._overrides = before

    @cached_property
    def _info(self) -> dict[str, Any]:
        return self._reconnecting(self._connection.started)

    @property
    def precision(self) -> Any:
        """A `numerics.precision.Precision`."""
        return self.spec.get("declare") or self._info["precision"]

    @property
    def versions(self) -> dict[str, str]:
        return self._info["versions"]

    @property
    def shows_graph(self) -> bool:
        return self._info["shows_graph"]

    @property
    def has_optimizer(self) -> bool:
        """Whether it takes the options `opt` and `disable`."""
        return self._info["has_optimizer"]

    @property
    def takes_threads(self) -> bool:
        """Whether it takes the option `threads`."""
        return self._info["takes_threads"]

    @property
    def uses_threads(self) -> bool:
        """Whether a whole model may run on several threads."""
        return (self.takes_threads or self._info["tunes_parts"]) and self.spec.get("threads") != "1"

    @property
    def parts_use_threads(self) -> bool:
        """Whether that holds for a model's parts too, which most backends run on one."""
        return self.uses_threads and not self._info["tunes_parts"]

    @property
    def is_ort(self) -> bool:
        return self._info["is_ort"]

    @property
    def compiles(self) -> bool:
        return self._info["compiles"]

    @property
    def runs_node_by_node(self) -> bool:
        """Whether it is known to compute each node alone, but for what `graph.batch.may_be_merged` names."""
        return self.is_ort and self.spec.name == "cpu" and self.spec.get("opt") == "none"

    @property
    def takes_links(self) -> bool:
        """Whether it can be given a `Linked` program."""
        return self.is_ort and self._connection.is_direct and not self.compiles

    @property
    def needs_static_shapes(self) -> bool:
        return self._info["needs_static_shapes"]

    @property
    def plugin(self) -> str:
        """The module of its provider, if that is a plugin of ONNX Runtime."""
        return self._info["plugin"]

    @property
    def caveat(self) -> str:
        return self._info["caveat"]

    @property
    def build_seconds(self) -> float:
        """The time that a model may take to compile, which does not count toward the timeout."""
        return float(self.spec.get("build") or BUILD_SECONDS * self.compiles)

    @cached_property
    def machine(self) -> dict[str, str]:
        """The system and hardware that the backend runs on."""
        answer = self._ask("machine")
        return {} if isinstance(answer, Failure) else answer

    def run(self, job: Job) -> Outcome:
        return self.start(job)()

    def start(self, job: Job) -> Callable[[], Outcome]:
        """Starts a job, and returns what waits for its outcome. Any other request waits for that first."""

        @cache
        def outcome() -> Outcome:
            self._unfinished = None
            return self._finish(job)

        self._submit(job)
        self._unfinished = outcome
        return outcome

    def _submit(self, job: Job) -> None:
        self._reconnecting(lambda: self._submit_once(job))

    def _finish(self, job: Job) -> Outcome:
        """Waits for a submitted job. A crash or device error counts only if it happens again in a new process."""
        outcome = self._collect(job)
        if isinstance(outcome, Failure) and (outcome.kind == "crash" or outcome.spoils):
            # An earlier job may have damaged the process, or someone else may have killed it.
            self._submit(job)
            again = self._collect(job)
            return replace(again, after=outcome) if isinstance(again, Outputs) else again
        if isinstance(outcome, Failure) and outcome.kind == "unsupported" and self._runs_as_written(job):
            return replace(outcome, kind="error")  # the optimiser made a node that its kernel then declined
        return outcome

    def _runs_as_written(self, job: Job) -> bool:
        """Tells whether a job that has loaded gets through on the device with the optimiser off."""
        level = self._overrides.get("opt") or self.spec.get("opt")
        if self._running.placement is None or not self.has_optimizer or level == "none":
            return False
        with self.configured({"opt": "none"}):
            outcome = self.run(replace(job, key=None))
        return isinstance(outcome, Outputs) and not outcome.elsewhere

    def hold(self, weights: int) -> None:
        """Keeps the sessions of this many bytes of weights too, for a model whose parts run again and again."""
        self._sessions.capacity = CAPACITY + weights

    def release(self) -> None:
        """Frees every session."""
        self._wait()
        self._ask("release", self._evicted(self._sessions.capacity))

    def forget(self, key: Hashable) -> None:
        """Frees the session of jobs with this key, if there is one."""
        self._wait()
        if slot := self._sessions.take(key):
            self._ask("release", [slot.number])

    def placement(self, program: Program, feeds: Mapping[str, Value] | None = None) -> Outputs | Failure:
        """Loads without running, for a model whose run gave no answer. The result has no values."""
        number = self._sessions.new_slot(0).number
        fitted, _ = self._program_of(Job(lambda: program, feeds or {}))
        answer = self._ask_about(fitted, lambda sent: ["load", number, sent, False, self._overrides, []])
        self._ask("release", [number])
        return answer if isinstance(answer, Failure) else Outputs([], **answer)

    def optimize_ahead(self, file: Path, *, preload: bool) -> None:
        """Has a worker that is still starting go on to `optimize`, while the caller imports and loads.

        With `preload`, it then loads the file for a whole-model job, which has to be its first.
        """
        self._optimized_ahead.clear()  # of an earlier job
        if not self._connection.is_direct or self._connection.has_started:
            return
        cleanup = ExitStack()
        request = ["prepare", file, cleanup.enter_context(scratch_folder()), preload]
        future = self._connection.ask_early(request, self.timeout * WHOLE_PATIENCE)
        future.add_done_callback(lambda _: cleanup.close())
        self._optimized_ahead[file] = future

    def optimize(self, program: Program) -> bytes | Failure | None:
        """Returns the graph as the backend's optimiser leaves it; None if the backend does not show it."""
        if not self.shows_graph:
            return None
        future = self._optimized_ahead.pop(program, None) if isinstance(program, Path) else None
        if future and not future.cancelled():
            return future.result()
        with scratch_folder() if self._connection.is_direct else nullcontext() as scratch:
            return self._ask_about(program, lambda sent: ["optimize", sent, scratch], WHOLE_PATIENCE)

    def optimizer_passes(self, program: Program) -> list[str]:
        names = self._ask_about(program, lambda sent: ["optimizer_passes", sent])
        return [] if isinstance(names, Failure) else names

    def _submit_once(self, job: Job) -> None:
        self._connection.started()
        requests: list[Request] = []
        slot = self._sessions.take(self._key_of(job))
        if slot is None:
            program, fixed = self._program_of(job)
            size = (
                len(program) if isinstance(program, bytes) and not isinstance(program, Linked) else job.size
            )
            sent = self._connection.program(program)
            slot = self._sessions.new_slot(self._info["session_overhead"] + size)
            slot.fixed = fixed
            evicted = self._evicted(slot.size)
            requests.append(["load", slot.number, sent, job.whole, self._overrides, evicted])
        self._running = slot
        feeds = {name: value for name, value in job.feeds.items() if name not in slot.fixed.inputs}
        run = ["repeat" if job.repeats else "run", slot.number, feeds, *(job.repeats or ())]
        self._connection.send(*requests, run)

    def _evicted(self, room: int) -> list[int]:
        spent, self._spent = self._spent, []
        return spent + self._sessions.make_room(room)

    def _program_of(self, job: Job) -> tuple[Program, Fixed]:
        if not self.needs_static_shapes:
            return job.program(), Fixed()
        from onnxcheck.backends.static_shapes import static_program  # it imports onnx

        self._files.close()
        return static_program(job.program(), job.feeds, self._files, is_part=job.is_part)

    def _key_of(self, job: Job) -> Hashable:
        """With static shapes, a session serves only inputs of the sizes that it was made for."""
        if job.key is None or not self.needs_static_shapes:
            return job.key
        from onnxcheck.backends.static_shapes import signature

        return job.key, signature(job.feeds, is_part=job.is_part)

    def _collect(self, job: Job) -> Outcome:
        try:
            return self._collect_once(job)
        except Disconnected:
            self.restart()
            self._submit_once(job)
            return self._collect_once(job)

    def _collect_once(self, job: Job) -> Outcome:
        slot = self._running
        repeating = job.repeats.seconds if job.repeats else 0
        building = self.build_seconds if self.build_seconds and slot.is_new_to(job.feeds) else 0
        results, failure = self._connection.receive(self.timeout * job.patience + repeating + building)
        if slot.placement is None and results:
            slot.placement = results[0]
        if slot.placement is not None and not (failure and failure.cost_the_worker):
            if job.key is None and slot.size < CAPACITY // 4:
                self._spent.append(slot.number)
            elif job.key is None:
                self._ask("release", [slot.number])
            else:
                self._sessions.put(self._key_of(job), slot)
        if failure:
            return replace(failure, loading=failure.kind == "error" and slot.placement is None)
        values = results[-1]
        if job.outputs not in (None, len(values)):
            return Failure(
                "error", f"the model has {job.outputs} outputs, and the backend gave {len(values)}"
            )
        return Outputs(values, **(slot.placement or {}), folded=slot.fixed.nodes)

    def _ask(self, *request: Any) -> Any:
        return self._reconnecting(lambda: self._connection.ask(request, self.timeout))

    def _ask_about(self, program: Program, request: Callable[[Any], Request], patience: float = 1) -> Any:
        """Asks for something that loads a program. `request` gets what stands for that."""
        timeout = self.timeout * patience + self.build_seconds
        return self._reconnecting(
            lambda: self._connection.ask(request(self._connection.program(program)), timeout)
        )

    def _wait(self) -> None:
        if self._unfinished:
            self._unfinished()

    def _reconnecting(self, action: Callable[[], T]) -> T:
        """Tries once more on a new line if the old one drops. A second drop ends the job, and blames no model."""
        self._wait()
        try:
            return action()
        except Disconnected:
            self.restart()
            return action()
