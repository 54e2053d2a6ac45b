"""Sorts failures by cause: the same culprits, symptom and optimiser pass, under the same condition."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from onnxcheck import thresholds
from onnxcheck.cases.traits import large_integers, mentions_type
from onnxcheck.jobs.conformance.records import Record
from onnxcheck.judge.symptoms import is_about_a_zero_sign
from onnxcheck.localize.predicate import gist

# What backends get wrong in op after op, when they compute in a narrower type than they were given.
_BACKEND_WIDE: dict[str, Callable[[Record], bool]] = {
    "float64, as in most ops": lambda x: x.result.dtype == "float64" or mentions_type(x.traits, "float64"),
    f"{large_integers(31)}, as in most ops": lambda x: large_integers(31) in x.traits,
    f"{large_integers(24)}, as in most ops": lambda x: large_integers(24) in x.traits,
}


@dataclass(frozen=True)
class Group:
    """Failing cases that seem to have one cause."""

    records: list[Record]
    condition: list[str]  # traits that all of them have
    passing: int  # cases that have those traits too, and pass

    @property
    def example(self) -> Record:
        """The smallest case, and one of a lone node if there is any."""
        return min(self.records, key=lambda x: (x.result.op_type.startswith("pattern:"), x.size))


def group_failures(failures: Sequence[Record], passes: Sequence[Record]) -> list[Group]:
    """Groups the failures. The cases that pass show which conditions matter."""
    groups = []
    for condition, applies in _BACKEND_WIDE.items():
        if group := _across_ops(condition, applies, failures, passes):
            groups.append(group)
            failures = _without(failures, group)
    alike: defaultdict[Hashable, list[Record]] = defaultdict(list)
    for record in failures:
        assert record.symptom is not None
        # One pass matches many forms of a pattern.
        culprits = record.optimizers[:1] or sorted(set(record.op_types))
        zero_sign = is_about_a_zero_sign(record.symptom)
        alike[gist(record.symptom), zero_sign, bool(record.traits), *culprits].append(record)
    healthy = defaultdict(list)
    for record in passes:
        healthy[tuple(record.op_types)].append(set(record.traits))
    for records in alike.values():
        groups += _by_condition(records, healthy[tuple(records[0].op_types)])
    return groups


def _across_ops(
    condition: str, applies: Callable[[Record], bool], failures: Sequence[Record], passes: Sequence[Record]
) -> Group | None:
    """Returns the wrong values under a condition as one group, if most ops have them."""
    wrong = [x for x in failures if x.symptom and x.symptom.kind in ("value", "special") and applies(x)]
    right = list(filter(applies, passes))
    failing, passing = ({x.result.op_type for x in records} for records in (wrong, right))
    if len(failing) < max(thresholds.BACKEND_WIDE_MIN_OPS, len(failing | passing) / 2):
        return None
    return Group(wrong, [condition], len(right))


def _without(records: Sequence[Record], group: Group) -> list[Record]:
    taken = {record.result.id for record in group.records}
    return [record for record in records if record.result.id not in taken]


def _by_condition(failures: list[Record], passes: list[set[str]]) -> Iterator[Group]:
    """Yields a group for each condition, which takes its cases away. What none explains stays together."""
    while failures:
        group = _best_condition(failures, passes)
        yield group
        failures = _without(failures, group)


def _best_condition(failures: list[Record], passes: list[set[str]]) -> Group:
    """Adds traits by FOIL's information gain (Quinlan, 1990), while they tell failures from passes."""
    condition: list[str] = []
    while passes and len(condition) < thresholds.CONDITION_MAX_TRAITS:
        failing = Counter(trait for record in failures for trait in record.traits)
        passing = Counter(trait for traits in passes for trait in traits)
        before = len(failures) / (len(failures) + len(passes))
        gains = {
            trait: count * math.log(count / (count + passing[trait]) / before)
            for trait, count in failing.items()
            if count >= min(thresholds.CONDITION_MIN_CASES, len(failures))
        }
        best = max(gains, key=gains.__getitem__, default="")
        if len(failures) < 2 or gains.get(best, 0) < thresholds.CONDITION_MIN_GAIN:
            break
        condition.append(best)
        failures = [record for record in failures if best in record.traits]
        passes = [traits for traits in passes if best in traits]
    return Group(failures, condition, len(passes))
