"""What a backend implements. It lives in a worker process, so it may crash or hang freely.

The worker's modules import only NumPy and the runtime, which is all that a `python=` environment holds.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# An array; a list (sequence); a dict (map); or None (an absent optional).
Value = Any
# A serialised ONNX model that holds its weights, or the path of one.
Program = bytes | Path


class Linked(bytes):
    """A serialised model whose external data lie in `folder`. Only ONNX Runtime is given one."""

    folder: Path

    @classmethod
    def of(cls, model: bytes, folder: Path) -> Linked:
        linked = cls(model)
        linked.folder = folder
        return linked


class Unsupported(Exception):
    """The backend does not claim to run this op, or these types. That is no fault."""


class Unusable(Exception):
    """The installation is broken, as by a missing library. That ends the job, and says nothing of the model."""


class Session(ABC):
    """One loaded model."""

    #: Nodes that the runtime handed to another device, by name. An unknown name taints the whole region.
    elsewhere: Sequence[str] = ()
    #: Nodes known to run on the device itself. None where the runtime has nothing to fall back on.
    on_device: Sequence[str] | None = None

    @abstractmethod
    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        """Returns the graph's outputs, in order."""


class Backend(ABC):
    """A runtime. The constructor raises, with the way to get it, when it cannot run here."""

    #: What float32 tensors are computed in: "f32", "tf32", "bf16" or "f16".
    precision: str = "f32"
    #: Bytes that an idle session holds beyond its weights. It bounds how many are kept.
    session_overhead: int = 100_000
    #: Whether it takes the option `threads=N`: the most that one run may use.
    takes_threads: bool = False
    #: Whether it compiles each model, or each new size of one. That may take minutes, and is no hang.
    compiles: bool = False
    #: Whether it takes only models whose shapes are known when they are loaded.
    needs_static_shapes: bool = False
    #: What users should know about its results, for a note in the report.
    caveat: str = ""

    def __init__(self, name: str, options: Mapping[str, str], libraries: Sequence[str]) -> None:
        self.name = name
        self.options = dict(options)
        self.libraries = list(libraries)

    @abstractmethod
    def load(self, program: Program) -> Session:
        """Raises `Unsupported` for what the backend does not claim to run. Any other error is a finding."""

    def load_whole(self, program: Program) -> Session:
        """Loads a whole model as users deploy it, where `load` tunes its sessions for being many."""
        return self.load(program)

    def versions(self) -> dict[str, str]:
        return {}

    def is_spoilt_by(self, error: Exception) -> bool:
        """Tells whether an error has left this process unfit for more, as an illegal access does on a GPU."""
        return False

    def optimize(self, program: Program, scratch: Path) -> bytes | None:
        """The optimised graph, which needs no weights; None if the runtime does not show it."""
        return None

    def optimizer_passes(self, program: Program) -> list[str]:
        """Names for the option `disable=`. A backend that implements this takes `opt=` too."""
        return []

    def refuse_options(self, *, known: Sequence[str] = ()) -> None:
        for key in self.options.keys() - set(known):
            raise ValueError(f"it has no option {key!r}")
        if self.libraries:
            raise ValueError("it cannot load ONNX Runtime's custom-op libraries")
