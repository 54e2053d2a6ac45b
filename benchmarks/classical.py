"""Runs onnxcheck on the exports of `classical_exports.py`: healthy ones must pass, and changed trees be named.

python benchmarks/classical.py FOLDER [PATTERN]
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import onnxcheck
from onnxcheck.oracle.forest import Forest, Mode, is_tree_op


def optimized(path, scratch):
    settings = ort.SessionOptions()
    settings.log_severity_level = 3
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = str(scratch / "optimized.onnx")
    ort.InferenceSession(path, settings)
    return settings.optimized_model_filepath


def scores(model, rows):
    """What plain ONNX Runtime gives for the last output of the first node, on one thread."""
    part = onnx.ModelProto.FromString(model.SerializeToString())
    del part.graph.node[1:], part.graph.output[:]
    part.graph.output.add(name=part.graph.node[0].output[-1])
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    return ort.InferenceSession(part.SerializeToString(), settings).run(None, {"X": rows})[0]


def changed_trees(path, inputs):
    """Yields copies with one threshold or one leaf of the last tree changed, and what a finding must name."""
    model = onnx.load(path)
    node, rows = ir.from_proto(model).graph[0], dict(np.load(inputs)).get("X")
    if not is_tree_op(node) or rows is None:
        return
    forest, right = Forest.of(node), scores(model, rows)
    root = forest.roots[forest.mode[forest.roots] != Mode.LEAF][-1]
    leaf = forest.leaves(rows[:1])[-1]
    given = {x.name: x for x in model.graph.node[0].attribute}
    prefix = "class" if "class_ids" in given else "target"
    voters = list(zip(given[f"{prefix}_treeids"].ints, given[f"{prefix}_nodeids"].ints, strict=True))
    vote = voters.index(tuple(forest.ids[leaf]))
    for kind, place, values, index, step in (
        ("threshold", root, given["nodes_values"].floats, root, 0.5),
        ("leaf", leaf, given[f"{prefix}_weights"].floats, vote, 1e-3),
    ):
        before = values[index]
        values[index] += step
        if not np.array_equal(scores(model, rows), right):  # the inputs reach the change
            yield kind, model, forest.name_of(place)
        values[index] = before


def trials(folder, scratch):
    """Yields the name of each trial, and what went wrong in it, if anything."""
    model, inputs = folder / "model.onnx", folder / "inputs.npz"
    healthy = {
        "check, generated inputs": lambda: onnxcheck.check(model),
        "check against the oracle": lambda: onnxcheck.check(model, inputs, reference="oracle"),
        "compare with itself": lambda: onnxcheck.compare(model, model, inputs),
        "compare with an optimised copy": lambda: onnxcheck.compare(model, optimized(model, scratch), inputs),
    }
    for name, job in healthy.items():
        try:
            report = job()
        except onnxcheck.InputError as error:
            yield name, str(error)
            continue
        findings = [(x.nodes, x.message, x.cause) for x in report.findings]
        yield name, "" if report.verdict == "pass" else f"{report.verdict}: {findings or report.not_checked}"
    for kind, converted, place in changed_trees(model, inputs):
        causes = [x.cause for x in onnxcheck.compare(model, converted, inputs).findings]
        is_named = len(causes) == 1 and f"at {place}," in causes[0]
        yield f"compare with a changed {kind}", "" if is_named else f"not {place}, but {causes}"


def main(parent, pattern="*"):
    ran, held, slowest = Counter(), Counter(), {}
    for folder in sorted(Path(parent).glob(pattern)):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.monotonic()
            for name, problem in trials(folder, Path(scratch)):
                slowest[name] = max(slowest.get(name, (0, "")), (time.monotonic() - started, folder.name))
                started = time.monotonic()
                ran[name] += 1
                held[name] += not problem
                if problem:
                    print(f"{folder.name}, {name}: {problem[:600]}", flush=True)
    for name, count in ran.items():
        print(
            f"{name}: {held[name]} of {count}; the slowest took {slowest[name][0]:.1f} s ({slowest[name][1]})"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
