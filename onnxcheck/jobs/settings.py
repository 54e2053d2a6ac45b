"""Holds the options that the jobs share, and refuses bad ones before any work starts."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxcheck import defaults
from onnxcheck.backends.spares import worker_for
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.errors import InputError
from onnxcheck.files import StrPath, protect
from onnxcheck.jobs.gates import Gates

_MOST_STEPS = 100_000
_LONGEST = 10**6  # seconds; sockets take no timeout much beyond this

#: Called with the stage, the steps done and the steps in all (0 if that is not known).
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the caller asked for. The fields are the command's options."""

    atol: float | None = None
    rtol: float | None = None
    fail_fast: bool = False
    timeout: float = defaults.TIMEOUT
    custom_ops: Sequence[StrPath] = ()
    reproducers: StrPath | None = None
    anonymize: bool = False
    shrink_budget: float = defaults.SHRINK_BUDGET
    search: bool = False
    search_budget: float = defaults.SEARCH_BUDGET
    accumulated_errors: bool = False
    generate: int | None = None
    prompt: str | None = None
    feedback: Mapping[str, str] = field(default_factory=dict)
    gates: Gates = field(default_factory=Gates)
    baseline: StrPath | None = None
    write_baseline: StrPath | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        for option, number in (
            ("atol", self.atol),
            ("rtol", self.rtol),
            ("shrink-budget", self.shrink_budget),
            ("search-budget", self.search_budget),
        ):
            if number is not None and not 0 <= number < math.inf:
                raise InputError(f"--{option} {number}: must be a finite number, 0 or more")
        if not 0 < self.timeout <= _LONGEST:
            raise InputError(f"--timeout {self.timeout}: must be above 0 and at most {_LONGEST} seconds")
        if self.generate is not None and not (
            isinstance(self.generate, int) and 0 < self.generate <= _MOST_STEPS
        ):
            raise InputError(f"--generate {self.generate}: must be a whole number from 1 to {_MOST_STEPS:,}")
        if self.feedback and self.prompt is not None:
            raise InputError("--prompt is for a language model, whose cache needs no --feedback")
        protect(self.libraries)
        for library in self.libraries:
            if not Path(library).is_file():
                raise InputError(f"--custom-ops {library}: no such file")
        if self.reproducers is not None and Path(self.reproducers).is_file():
            raise InputError(f"--reproducers {self.reproducers}: it is a file, not a folder")

    @property
    def libraries(self) -> list[str]:
        """The absolute paths of the custom-op libraries."""
        return [str(Path(library).absolute()) for library in listed(self.custom_ops)]

    @property
    def has_baseline(self) -> bool:
        """Whether a baseline is read or written."""
        return self.baseline is not None or self.write_baseline is not None

    def with_default_search(self, search: bool | None, inputs: object) -> "Settings":
        """Returns settings that search if `search` says so, or else if the user has not said what to run."""
        has_inputs = bool(inputs) if isinstance(inputs, Sequence | Mapping) else inputs is not None
        is_told = has_inputs or self.generate or self.feedback or self.prompt is not None
        return replace(self, search=not is_told if search is None else search)

    def step_options(self) -> list[str]:
        """Returns the words of a command that runs the same steps from given inputs, with the same gates."""
        words = [] if self.generate is None else ["--generate", str(self.generate)]
        words += [
            word for output, name in self.feedback.items() for word in ("--feedback", f"{output}={name}")
        ]
        return words + self.gates.as_options()

    def tell(self, stage: str, done: int = 0, total: int = 0) -> None:
        """Reports progress, if anyone listens."""
        if self.progress:
            self.progress(stage, done, total)

    @contextmanager
    def workers(self, reference: str, candidate: str) -> Iterator[tuple[Worker, Worker]]:
        """Starts the two backends, without waiting for them."""
        with self._worker(reference) as first, self._worker(candidate) as second:
            yield first, second

    def _worker(self, backend: str) -> AbstractContextManager[Worker]:
        return worker_for(Spec.parse(backend), self.libraries, self.timeout)


def listed(items: StrPath | Sequence[StrPath]) -> list[str]:
    """Returns an option's values as a list. A lone string is one item, and not a sequence of letters."""
    return (
        [str(item) for item in items]
        if isinstance(items, Sequence) and not isinstance(items, str)
        else [str(items)]
    )


def import_plugins(plugins: Sequence[str]) -> None:
    """Imports modules by name or path, so that their `@onnx_op` kernels are registered."""
    for plugin in plugins:
        _import_plugin(plugin)


def _import_plugin(plugin: str) -> None:
    path = Path(plugin if plugin.endswith(".py") else f"{plugin}.py")
    try:
        if plugin.endswith(".py") or path.is_file():
            sys.path.insert(0, str(path.absolute().parent))
            spec = importlib.util.spec_from_file_location(f"onnxcheck_plugin_{path.stem}", path)
            assert spec is not None and spec.loader is not None
            spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
        else:
            sys.path.append(str(Path.cwd()))
            importlib.import_module(plugin)
    except Exception as error:
        raise InputError(f"--plugin {plugin}: {type(error).__name__}: {error}") from error
