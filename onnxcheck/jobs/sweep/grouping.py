"""Sorts failures by cause: the same culprits, symptom and optimiser pass, under the same condition."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from onnxcheck.jobs.sweep.records import Record
from onnxcheck.localize.trial import gist

_MOST_TRAITS = 3
_LEAST_CASES = 3  # fewer have something in common by chance
_LEAST_GAIN = 4.0  # in nats. An op has some 50 traits to choose from, and ln 50 is about 4


@dataclass(frozen=True)
class Group:
    records: list[Record]
    condition: list[str]  # traits that all of them have
    passing: int  # cases that have those traits too, and pass

    @property
    def example(self) -> Record:
        """The smallest case, and one of a lone node if there is any."""
        return min(self.records, key=lambda x: (x.result.op_type.startswith("pattern:"), x.size))


def group_failures(failures: Sequence[Record], passes: Sequence[Record]) -> list[Group]:
    alike: defaultdict[Hashable, list[Record]] = defaultdict(list)
    for record in failures:
        assert record.symptom is not None
        # One pass matches many forms of a pattern.
        culprits = record.optimizers[:1] or sorted(set(record.op_types))
        zero_sign = "wrong sign" in record.symptom.message
        alike[gist(record.symptom), zero_sign, bool(record.traits), *culprits].append(record)
    healthy = defaultdict(list)
    for record in passes:
        healthy[tuple(record.op_types)].append(set(record.traits))
    return [
        x for records in alike.values() for x in _by_condition(records, healthy[tuple(records[0].op_types)])
    ]


def _by_condition(failures: list[Record], passes: list[set[str]]) -> Iterator[Group]:
    """Sequential covering: each condition takes its cases away, and what none explains stays together."""
    while failures:
        group = _best_condition(failures, passes)
        yield group
        taken = {record.result.id for record in group.records}
        failures = [record for record in failures if record.result.id not in taken]


def _best_condition(failures: list[Record], passes: list[set[str]]) -> Group:
    """Adds traits by FOIL's information gain (Quinlan, 1990), while they tell failures from passes."""
    condition: list[str] = []
    while passes and len(condition) < _MOST_TRAITS:
        failing = Counter(trait for record in failures for trait in record.traits)
        passing = Counter(trait for traits in passes for trait in traits)
        before = len(failures) / (len(failures) + len(passes))
        gains = {
            trait: count * math.log(count / (count + passing[trait]) / before)
            for trait, count in failing.items()
            if count >= min(_LEAST_CASES, len(failures))
        }
        best = max(gains, key=gains.__getitem__, default="")
        if len(failures) < 2 or gains.get(best, 0) < _LEAST_GAIN:
            break
        condition.append(best)
        failures = [record for record in failures if best in record.traits]
        passes = [traits for traits in passes if best in traits]
    return Group(failures, condition, len(passes))
