"""What comes back from running a model: its outputs, or the way in which it failed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from onnxcheck.backends.base import Value


@dataclass(frozen=True)
class Failure:
    """A run that gave no outputs. `message` is for people; decide on the other fields."""

    kind: Literal["error", "crash", "timeout", "unsupported"]
    message: str
    loading: bool = False  # the error came from loading the model, and not from running it
    exit_status: str = ""  # of a crash: the name of the signal, or "exit code N"
    spoils: bool = False  # the error left the device unfit for more, so the worker was replaced

    @property
    def cost_the_worker(self) -> bool:
        return self.kind in ("crash", "timeout") or self.spoils

    @property
    def killed_from_outside(self) -> bool:
        """Whether someone else ended the process, as the kernel does when memory runs out."""
        return self.exit_status in ("SIGKILL", "SIGTERM")


@dataclass(frozen=True)
class Outputs:
    """A run's results, and where its nodes ran."""

    values: list[Value]
    elsewhere: Sequence[str] = ()  # see `base.Session`
    on_device: Sequence[str] | None = None
    after: Failure | None = None  # a crash or device error that did not happen again in a new worker
    folded: Sequence[str] = ()  # nodes that depend on constants alone once shapes are fixed


Outcome = Outputs | Failure
