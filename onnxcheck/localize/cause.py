"""Finds what a fault needs: several threads, an optimiser pass, or failing that a level. That gives a workaround."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxcheck.backends.spec import LEVELS
from onnxcheck.judge.threads import ONE_THREAD
from onnxcheck.localize.predicate import Predicate
from onnxcheck.localize.submodel import Submodel

_SHOWN_PASSES = 3
_CONTAINER = "RuleBasedTransformer"  # disabling it disables every rule in it
# These only prepare the ground for other passes, so they are named last.
_GENERAL = ("ConstantFolding", "ConstantSharing", "CommonSubexpression", _CONTAINER, "Eliminate")


@dataclass(frozen=True)
class Cause:
    """Where in a backend a fault comes from. The default says that nothing is known."""

    description: str = ""
    passes: list[str] = field(default_factory=list)  # disabling each, or the first few together, removes it
    workaround: Mapping[str, str] = field(default_factory=dict)  # backend options that were seen to remove it


def find_cause(submodel: Submodel, predicate: Predicate) -> Cause:
    """Runs a failing submodel on one thread, then with ever less of the optimiser, and says what cures it."""
    backend = predicate.faulty_backend
    if predicate.symptom.wrong_side == "both":
        return Cause("both sides share it")
    ran_on_threads = predicate.effort or backend.parts_use_threads
    if ran_on_threads and backend.takes_threads and predicate.is_cured_by(submodel, ONE_THREAD):
        what = (
            "a race between threads" if predicate.is_flaky else "the way that the work is split among threads"
        )
        return Cause(f"{what}: one thread cures it", workaround=ONE_THREAD)
    if not backend.has_optimizer:
        return Cause()
    lower_levels = LEVELS[: LEVELS.index(backend.spec.get("opt", "all"))]
    if not lower_levels or not predicate.passes_with(submodel, {"opt": "none"}):
        return Cause("the kernel: the fault is there from opt=none, with no optimiser pass")
    cause = _find_passes(submodel, predicate) or _find_level(submodel, predicate, lower_levels)
    is_luck = predicate.is_flaky and not predicate.is_cured_by(submodel, cause.workaround)
    return Cause() if is_luck else cause


def _find_passes(submodel: Submodel, predicate: Predicate) -> Cause | None:
    backend = predicate.faulty_backend

    def disabling(passes: list[str]) -> dict[str, str]:
        return {"disable": "+".join(filter(None, [backend.spec.get("disable"), *passes]))}

    def suffices(passes: list[str]) -> bool:
        return predicate.passes_with(submodel, disabling(passes))

    names = backend.optimizer_passes(submodel.proto().SerializeToString())
    names.sort(key=lambda name: any(word in name for word in _GENERAL))
    found: list[list[str]] = []
    while sum(map(len, found)) < _SHOWN_PASSES and suffices(names):
        found.append(_minimal(names, suffices))
        names = [name for name in names if name not in found[-1]]
    if not found:
        return None
    first, *alternatives = found
    others = [name for passes in alternatives for name in passes if _CONTAINER not in name]
    shown = [*first, *others][: max(_SHOWN_PASSES, len(first))]
    return Cause(f"the optimiser pass {' with '.join(first)}", shown, disabling(first))


def _find_level(submodel: Submodel, predicate: Predicate, levels: Sequence[str]) -> Cause:
    for level in reversed(levels):
        if predicate.passes_with(submodel, {"opt": level}):
            starts = LEVELS[LEVELS.index(level) + 1]
            description = f"a kernel or layout chosen from opt={starts}; disabling passes does not remove it"
            return Cause(description, workaround={"opt": level})
    return Cause()  # opt=none passed by chance, as when a kernel reads memory that it never wrote


def _minimal(names: list[str], suffices: Callable[[list[str]], bool]) -> list[str]:
    """Returns a set that suffices and from which no name can go, given that all of `names` suffice."""
    needed: list[str] = []
    while names and not (needed and suffices(needed)):
        last = _last_needed(needed, names, suffices)
        needed.append(names[last])
        names = names[:last]
    return sorted(needed)


def _last_needed(needed: list[str], names: list[str], suffices: Callable[[list[str]], bool]) -> int:
    """Returns the position at which the shortest run of `names` ends that suffices with `needed`."""
    return bisect_left(range(len(names) - 1), True, key=lambda last: suffices(needed + names[: last + 1]))
