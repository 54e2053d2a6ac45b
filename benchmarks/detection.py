"""How small a fault `check` finds, and whether it raises false alarms. Downloads the models on first use.

python benchmarks/detection.py faults [MODEL...]
python benchmarks/detection.py healthy [MODEL...]
"""

import argparse
from collections import Counter

from measure import fetch, sample_inputs

import onnxcheck
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.graph.region import attribute_values
from onnxcheck.rewriter.divide import NodeSelection, divide

#: See tests/faulty.py. A size is relative: to the damaged elements, or for `truncate` to the largest.
FAULTS = [
    *(f"scale,size={size}" for size in ("1e-6", "3e-6", "1e-5", "1e-4")),
    *(f"peak,size={size}" for size in ("1e-5", "1e-4", "1e-3")),
    "float16",
    *(f"truncate,size={size}" for size in ("1e-6", "1e-5", "1e-4")),
    "window",
]
BACKENDS = ["cpu", "openvino-runtime:precision=f32", "webgpu"]


def rounds_of_victims(path, op_types, *, padded):
    """Every region gets the reference's inputs, so one run can damage one op in each and test them apart."""
    model = load(path).model
    infer(model)
    rounds = {}
    for step in divide(model, None, NodeSelection()).steps:
        victims = [node for node in step.region.nodes if node.op_type in op_types]
        victims = [node for node in victims if not padded or any(attribute_values(node).get("pads", ()))]
        for turn, node in enumerate(victims):
            rounds.setdefault(turn, []).append(node.name)
    return list(rounds.values())


def detection(name, fault, op_types):
    """With an opaque optimiser, the harder case: each op shares its region with up to 15 others."""
    path, missed, total = fetch(name), [], 0
    for victims in rounds_of_victims(path, op_types, padded=fault == "window"):
        candidate = f"faulty-opaque:node={'+'.join(victims)},fault={fault}"
        report = onnxcheck.check(
            path, sample_inputs(name), candidate=candidate, nodes=victims, shrink_budget=0
        )
        blamed = {node for x in report.findings if x.wrong_side == "candidate" for node in x.nodes}
        missed += [victim for victim in victims if victim not in blamed]
        total += len(victims)
    return f"{total - len(missed)} of {total}" if total else "none padded"


def false_alarms(name, backend, seeds):
    samples = [sample_inputs(name, seed) for seed in range(seeds)]
    report = onnxcheck.check(fetch(name), samples, candidate=backend)
    statuses = Counter(node.status for node in report.nodes if node.status != "constant")
    return f"{len(report.findings)} ({', '.join(f'{n} {status}' for status, n in statuses.most_common())})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["faults", "healthy"])
    parser.add_argument("models", nargs="*", default=["minilm", "resnet"], metavar="MODEL")
    parser.add_argument("--ops", default="MatMul,Gemm,Conv", help="the op types to damage")
    parser.add_argument("--only", default="", help="only the rows that contain this text")
    parser.add_argument("--seeds", type=int, default=10, help="samples for each healthy run")
    args = parser.parse_args()

    heading, rows = ("fault", FAULTS) if args.part == "faults" else ("false alarms on", BACKENDS)
    print(f"| {heading} | {' | '.join(args.models)} |\n|{'---|' * (len(args.models) + 1)}")
    for row in (row for row in rows if args.only in row):
        if args.part == "faults":
            cells = [detection(name, row, args.ops.split(",")) for name in args.models]
        else:
            cells = [false_alarms(name, row, args.seeds) for name in args.models]
        print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
