"""Finds the optimiser pass, or failing that the level, at which a fault starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from onnxcheck.backends.spec import LEVELS
from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Submodel

_MOST_NAMES = 3
# These only prepare the ground for other passes, so they are named last.
_GENERAL = ("ConstantFolding", "ConstantSharing", "CommonSubexpression", "RuleBasedTransformer", "Eliminate")


@dataclass(frozen=True)
class Cure:
    cause: str = ""
    passes: list[str] = field(default_factory=list)
    options: Mapping[str, str] = field(default_factory=dict)  # verified to cure the submodel


def find_cure(submodel: Submodel, predicate: Predicate) -> Cure:
    backend = predicate.faulty_backend
    if predicate.symptom.wrong_side == "both":
        return Cure("both sides share it")
    if not backend.has_optimizer:
        return Cure()
    levels = LEVELS[: LEVELS.index(backend.spec.get("opt", "all"))]
    if not levels or not predicate.is_cured(submodel, {"opt": "none"}):
        return Cure("the kernel: the fault is there from opt=none, with no optimiser pass")

    def disabling(passes: list[str]) -> dict[str, str]:
        return {"disable": "+".join(filter(None, [backend.spec.get("disable"), *passes]))}

    def cures(passes: list[str]) -> bool:
        return predicate.is_cured(submodel, disabling(passes))

    names = backend.optimizer_passes(submodel.proto().SerializeToString())
    names.sort(key=lambda name: any(word in name for word in _GENERAL))
    found: list[list[str]] = []
    while sum(map(len, found)) < _MOST_NAMES and cures(names):
        found.append(_minimal(names, cures))
        names = [name for name in names if name not in found[-1]]
    if found:
        # A container of rules cures whatever one of its rules does.
        others = [name for passes in found[1:] for name in passes if "RuleBasedTransformer" not in name]
        passes = [*found[0], *others][: max(_MOST_NAMES, len(found[0]))]
        return Cure(f"the optimiser pass {' with '.join(found[0])}", passes, disabling(found[0]))
    good = next((level for level in reversed(levels) if predicate.is_cured(submodel, {"opt": level})), None)
    if good is None:  # opt=none cured it by chance, as when a kernel reads memory that it never wrote
        return Cure()
    starts = LEVELS[LEVELS.index(good) + 1]
    return Cure(
        f"a kernel or layout chosen from opt={starts}; disabling passes does not cure it", [], {"opt": good}
    )


def _minimal(names: list[str], cures: Callable[[list[str]], bool]) -> list[str]:
    """A set from which no name can go, of the earliest names that serve. All of `names` together cure."""
    needed: list[str] = []
    while names and not (needed and cures(needed)):
        low, high = 0, len(names)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if cures(needed + names[:middle]) else (middle, high)
        needed.append(names[low])
        names = names[:low]
    return sorted(needed)
