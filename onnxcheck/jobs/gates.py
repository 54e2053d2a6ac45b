"""Holds the limits that a user sets on the figures of a job, and says how far figures miss them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

from onnxcheck.errors import InputError
from onnxcheck.findings import Finding

# For each gate: the figure that it limits, and that in words.
_FIGURES = {
    "min_top1": ("top1_agreement", "the top-1 agreement"),
    "min_top5": ("top5_agreement", "the top-5 agreement"),
    "min_cosine": ("min_cosine", "the lowest cosine"),
    "max_kl": ("kl", "the mean KL divergence"),
    "min_same_steps": ("same_steps", "the number of steps before the tokens differ"),
}


@dataclass(frozen=True)
class Gates:
    """The options of these names. `figures` go by the names of the report's fields."""

    min_top1: float | None = None
    min_top5: float | None = None
    min_cosine: float | None = None
    max_kl: float | None = None
    min_same_steps: int | None = None

    def __post_init__(self) -> None:
        for name, limit in self._limits().items():
            is_share = name not in ("max_kl", "min_same_steps")
            if not (0 <= limit <= 1 if is_share else 0 <= limit < math.inf):
                raise InputError(
                    f"{_option(name)} {limit}: must be {'from 0 to 1' if is_share else '0 or more'}"
                )

    def __bool__(self) -> bool:
        return bool(self._limits())

    def require(self, *, has_tokens: bool, steps: int) -> None:
        """Refuses the gates whose figure a job cannot have."""
        others = ("min_top5", "min_cosine") if has_tokens else ("max_kl", "min_same_steps")
        for name in self._limits().keys() & others:
            why = (
                "is no figure of generated tokens" if has_tokens else "needs a language model, and --generate"
            )
            raise InputError(f"{_option(name)} {why}")
        if (self.min_same_steps or 0) > steps:
            raise InputError(f"--min-same-steps {self.min_same_steps}: only {steps} are generated")

    def as_options(self) -> list[str]:
        """Returns the words of a command that has these gates."""
        return [word for name, limit in self._limits().items() for word in (_option(name), str(limit))]

    def unmeasured(self, figures: Mapping[str, float]) -> list[str]:
        """Returns the options whose figure is missing."""
        return [_option(name) for name in self._limits() if _FIGURES[name][0] not in figures]

    def missed(self, figures: Mapping[str, float]) -> Iterator[Finding]:
        """Yields a finding, which has no nodes yet, for each gate that the figures miss."""
        for name, limit in self._limits().items():
            figure, words = _FIGURES[name]
            if figure in figures and _shortfall(name, limit, figures[figure]) > 1:
                gate = f"{_option(name)} {limit:g}"
                message = f"{words} is {figures[figure]:.6g}, and so misses {gate}"
                finite = float(figures[figure]) if math.isfinite(figures[figure]) else None
                yield Finding(
                    kind="value", wrong_side="candidate", message=message, nodes=[], gate=gate, figure=finite
                )

    def shortfall(self, figures: Mapping[str, float]) -> float:
        """Returns the largest loss over the loss that its gate allows. Up to 1, every gate is met."""
        limits = self._limits().items()
        return max(
            (_shortfall(x, limit, figures.get(_FIGURES[x][0], math.nan)) for x, limit in limits), default=0
        )

    def _limits(self) -> dict[str, float]:
        return {name: limit for name, limit in asdict(self).items() if limit is not None}


def loss_of(option: str, figure: float) -> float:
    """Returns the figure of a gate as an error, which grows as the figure gets worse."""
    if option == _option("min_same_steps"):
        return 1 / (figure + 1)
    return figure if option == _option("max_kl") else 1 - figure


def _shortfall(name: str, limit: float, figure: float) -> float:
    if math.isnan(figure):
        return math.inf
    if name == "min_same_steps":
        return 0 if figure >= limit else (limit + 1) / (figure + 1)
    loss, allowed = (figure, limit) if name == "max_kl" else (1 - figure, 1 - limit)
    return 0 if not loss > 0 else loss / allowed if allowed else math.inf


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
