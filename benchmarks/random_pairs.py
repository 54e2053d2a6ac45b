"""Counts how often `compare` is wrong about sound rewrites and single mutations of random models.

python benchmarks/random_pairs.py --first 1000 --graphs 50
python benchmarks/random_pairs.py --kinds qdq,constant+qdq
python benchmarks/random_pairs.py --kinds constant+qdq --show 7
"""

import argparse
import re
import sys
from collections import Counter

from measure import table

# isort: split
import onnx
from campaign import trials

from onnxcheck.report import terminal


def row(kind, seeds, skipped, search):
    """Runs the pairs of one kind. It logs each failure at once, and counts in `skipped` why seeds had no pair."""
    pairs, failed = 0, {failure: [] for failure in trials.FAILURES}
    for seed in seeds:
        try:
            trial = trials.run(trials.build(kind, seed), search=search)
        except trials.NoPair as reason:
            skipped[str(reason)] += 1
            continue
        except BaseException as error:
            error.add_note(f"with --kinds {kind} --show {seed}")
            raise
        pairs += 1
        if trial.failure:
            failed[trial.failure].append(seed)
            print(f"{kind}, seed {seed}: {trial}", file=sys.stderr)
    return [kind, pairs, *(f"{len(x)} ({', '.join(map(str, x))})" if x else 0 for x in failed.values())]


def show(kind, seed, search):
    try:
        pair = trials.build(kind, seed)
    except trials.NoPair as reason:
        print(f"{kind}, seed {seed}: no pair, since {reason}")
        return
    for model in (pair.original, pair.converted):
        print(without_weights(model))
    trial = trials.run(pair, search=search)
    print(terminal.render(trial.report, verbose=True).plain, f"{kind}, seed {seed}: {trial}", sep="\n")


def without_weights(model):
    return re.sub(r"\{[-+\w.,\s]{80,}\}", "{...}", onnx.printer.to_text(model))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--search", action="store_true", help="search on from each pair's inputs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--graphs", type=int, default=50, help="the number of seeds")
    parser.add_argument("--kinds", default=",".join(trials.KINDS), help="some of: %(default)s")
    parser.add_argument("--show", type=int, metavar="SEED", help="print this seed's models and report")
    options = parser.parse_args()
    kinds = options.kinds.split(",")
    if unknown := [kind for kind in kinds if kind not in trials.KINDS]:
        parser.error(f"no such kind: {', '.join(unknown)}")
    if options.show is not None:
        for kind in kinds:
            show(kind, options.show, options.search)
    else:
        seeds, skipped = range(options.first, options.first + options.graphs), Counter()
        table(
            ["kind", "pairs", *trials.FAILURES], [row(kind, seeds, skipped, options.search) for kind in kinds]
        )
        table(["no pair, since", "times"], skipped.most_common())
