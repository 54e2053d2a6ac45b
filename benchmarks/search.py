"""Measures what the search for inputs finds, and what it costs.

python benchmarks/search.py hidden --graphs 200
python benchmarks/search.py cost
"""

import argparse
import sys
import tempfile
from collections import Counter
from copy import deepcopy
from functools import partial
from pathlib import Path

from measure import ONNXCHECK, fetch, median_seconds, seconds, table

# isort: split
import converters
import numpy as np
import onnxruntime as ort
from campaign.graphs import generate, nodes_in
from campaign.mutations import MUTATIONS

import onnxcheck

GUESSES = 300


def outputs_of(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return partial(ort.InferenceSession(model.SerializeToString(), options).run, None)


def hidden_mutants(seed):
    """Yields each mutant of a random model whose outputs on its sample are the original's, bit for bit."""
    (model, feeds), rng = generate(seed), np.random.default_rng(seed)
    right = outputs_of(model)(feeds)
    for index in range(len(nodes_in(model))):
        for mutate in MUTATIONS.values():
            mutant = deepcopy(model)
            name = nodes_in(mutant)[index].name
            try:
                change = mutate(mutant, nodes_in(mutant)[index], rng)
                is_hidden = mutant != model and all(map(np.array_equal, right, outputs_of(mutant)(feeds)))
            except Exception:  # the mutant does not run
                continue
            if is_hidden:
                yield model, mutant, feeds, f"{name}: {change}"


def guessing_shows(model, mutant, x):
    """Tells whether plain ONNX Runtime parts the two on any of many inputs of random scale and offset."""
    rng, runs = np.random.default_rng(0), [outputs_of(each) for each in (model, mutant)]
    for _ in range(GUESSES):
        scale, offset = 10 ** rng.uniform(-3, 2), rng.choice([-1, 0, 1]) * 10 ** rng.uniform(-1, 2)
        feeds = {"x": (scale * rng.standard_normal(x.shape) + offset).astype(x.dtype)}
        right, got = (run(feeds) for run in runs)
        if all(np.isfinite(each).all() for each in right) and not all(
            np.allclose(a, b, 1e-2, 1e-3 * np.abs(b).max()) for a, b in zip(got, right, strict=True)
        ):
            return True
    return False


def outcome(report):
    if report.findings:
        return "found by the search" if report.findings[0].sample else "found on the sample"
    return "named" if any(note.kind == "unexercised" for note in report.notes) else "silent"


def hidden(options):
    counts, columns = Counter(), ["found on the sample", "found by the search", "named", "silent"]
    for seed in range(options.first, options.first + options.graphs):
        mutants = list(hidden_mutants(seed))
        for at in np.random.default_rng(seed).permutation(len(mutants))[:2]:
            model, mutant, feeds, change = mutants[at]
            shows = guessing_shows(model, mutant, feeds["x"])
            result = outcome(onnxcheck.compare(model, mutant, feeds, search=True))
            counts[shows, result] += 1
            if shows and result in columns[2:]:
                print(f"seed {seed}, {change}: {result}", file=sys.stderr)
    rows = [["yes" if shows else "no", *(counts[shows, x] for x in columns)] for shows in (True, False)]
    table([f"one of {GUESSES} guesses shows it", *columns], rows)


def cost(options):
    with tempfile.TemporaryDirectory() as folder:
        converters.float16(fetch("minilm"), halved := Path(folder, "halved.onnx"))
        jobs = {f"`check` of {name}": ["check", fetch(name)] for name in ("silero", "minilm", "resnet")}
        jobs["`compare` of minilm with int8"] = ["compare", fetch("minilm"), fetch("minilm_int8")]
        jobs["`compare` of minilm with float16"] = ["compare", fetch("minilm"), halved]
        rows = []
        for name, words in jobs.items():
            tasks = {
                flag: partial(seconds, [ONNXCHECK, *words, flag]) for flag in ("--no-search", "--search")
            }
            without, with_search = median_seconds(tasks, rounds=3).values()
            rows.append([name, f"{without:.1f}", f"{with_search:.1f}", f"{with_search / without:.1f}"])
    table(["", "seconds without", "with the search", "ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["hidden", "cost"])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--graphs", type=int, default=200, help="the number of seeds")
    arguments = parser.parse_args()
    {"hidden": hidden, "cost": cost}[arguments.what](arguments)
