"""`compare` passes sound rewrites of random models, and finds single mutations where they are.

`python benchmarks/random_pairs.py --show SEED --kinds KIND` prints a pair that fails here.
"""

from contextlib import suppress
from itertools import islice

import onnx
import pytest
from campaign import trials
from campaign.graphs import generate

PAIRS = 4  # of each kind
SEEDS = 40  # in which to look for them


def pairs_of(kind):
    first = SEEDS * trials.KINDS.index(kind)  # each kind has models of its own, so that few pairs cover many
    for seed in range(first, first + SEEDS):
        with suppress(trials.NoPair):
            yield seed, trials.build(kind, seed)


@pytest.mark.parametrize("kind", trials.KINDS)
def test_compare_is_right_about_random_pairs(kind):
    results = {seed: trials.run(pair) for seed, pair in islice(pairs_of(kind), PAIRS)}
    assert len(results) == PAIRS
    failures = [f"seed {seed}: {trial}" for seed, trial in results.items() if trial.failure]
    assert not failures, "\n".join(failures)


def test_a_seed_gives_one_valid_model():
    for seed in range(SEEDS):
        model, _ = generate(seed)
        onnx.checker.check_model(model, full_check=True)
        assert model == generate(seed)[0]
