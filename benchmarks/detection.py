"""How small a fault is found, and whether there are false alarms. Downloads the models on first use.

The first three parts measure `check`. The last two measure `compare`, and have int8 and 4 bits too.

python benchmarks/detection.py ops [--types ...]
python benchmarks/detection.py faults [MODEL...] [--types ...]
python benchmarks/detection.py healthy [MODEL...] [--types ...]
python benchmarks/detection.py damaged-conversions [MODEL...] [--only TEXT] [--keep FOLDER]
python benchmarks/detection.py sound-conversions [MODEL...] [--only TEXT] [--keep FOLDER]
"""

import argparse
import math
from collections import Counter
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
from measure import fetch, sample_inputs, table

import onnxcheck
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.graph.region import attribute_values
from onnxcheck.numerics.precision import unit_roundoff
from onnxcheck.rewriter.divide import NodeSelection, divide

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
#: The sizes of the faults in single ops, in roundings of the type.
UNITS = {"float32": [4, 16, 170, 1_700, 16_000], "float16": [4, 12, 40], "bfloat16": [4, 12, 40]}
#: See tests/faulty.py. A size is relative: to the damaged elements, or for `truncate` to the largest.
FAULTS = {
    "float32": [
        *(f"scale,size={size}" for size in ("1e-6", "3e-6", "1e-5", "1e-4", "1e-3")),
        *(f"peak,size={size}" for size in ("1e-5", "1e-4", "1e-3")),
        "float16",
        *(f"truncate,size={size}" for size in ("1e-6", "1e-5", "1e-4")),
        "window",
    ],
    "float16": [f"scale,size={size}" for size in ("0.002", "0.005", "0.02")],
    "bfloat16": [f"scale,size={size}" for size in ("0.016", "0.04", "0.16")],
}
#: The CPU provider has few bfloat16 kernels, so for that type OpenVINO computes the float32 model in it.
DAMAGED = {"float32": "on=cpu", "float16": "on=cpu", "bfloat16": "on=openvino-runtime,precision=bf16"}
BACKENDS = {
    "float32": ["cpu", "openvino-runtime:precision=f32", "webgpu"],
    "float16": ["cpu", "openvino-runtime:precision=f32", "webgpu"],
    "bfloat16": ["openvino-runtime:precision=bf16"],
}


def smallest_found(cases, damage, type_name):
    """The size from which a fault of either sign is found in every case, or infinity."""
    smallest, unit = math.inf, unit_roundoff(TYPES[type_name])
    for units in reversed(UNITS[type_name]):
        sizes = (units * unit, -units * unit)
        if not all(case.judge(damage(right, x), right).symptom for case, right in cases for x in sizes):
            break
        smallest = units
    return smallest


def single_ops(type_name, only, seeds):
    """Prints the ops by the smallest fault that is always found in them."""
    from real_sized_ops import OPS, real_sized, scaled, shifted

    dtype, rows = TYPES[type_name], {}
    for op in (op for op in OPS if only in op):
        cases = [real_sized(op, dtype, seed) for seed in range(seeds)]
        for fault, damage in (("factor", scaled), ("offset", shifted)):
            rows.setdefault((fault, smallest_found(cases, damage, type_name)), []).append(op)
    table(
        [f"{type_name} fault", "roundings", "relative size", "ops", "which"],
        [
            [fault, units, f"{units * unit_roundoff(dtype):.1e}", len(ops), ", ".join(ops)]
            for (fault, units), ops in sorted(rows.items())
        ],
    )


def rounds_of_victims(path, op_types, *, padded):
    """Every region gets the reference's inputs, so one run can damage one op in each and test them apart."""
    model = load(path).model
    infer(model)
    rounds = {}
    for step in divide(model, None, NodeSelection()).steps:
        victims = [node for node in step.region.nodes if node.op_type in op_types]
        victims = [node for node in victims if (dtype := node.outputs[0].dtype) and dtype.is_floating_point()]
        victims = [node for node in victims if not padded or any(attribute_values(node).get("pads", ()))]
        for turn, node in enumerate(victims):
            rounds.setdefault(turn, []).append(node.name)
    return list(rounds.values())


def detection(path, inputs, fault, op_types, verbose):
    """With an opaque optimiser, the harder case: each op shares its region with up to 15 others."""
    missed, total = [], 0
    for victims in rounds_of_victims(path, op_types, padded=fault.startswith("window")):
        candidate = f"faulty-opaque:node={'+'.join(victims)},fault={fault}"
        report = onnxcheck.check(path, inputs, candidate=candidate, nodes=victims, shrink_budget=0)
        blamed = {node for x in report.findings if x.wrong_side == "candidate" for node in x.nodes}
        missed += [victim for victim in victims if victim not in blamed]
        total += len(victims)
    found = f"{total - len(missed)} of {total}" if total else "no such op"
    return f"{found}, missing {' '.join(missed)}" if verbose and missed else found


def false_alarms(path, samples, backend):
    report = onnxcheck.check(path, samples, candidate=backend)
    statuses = Counter(node.status for node in report.nodes if node.status != "constant")
    return f"{len(report.findings)} ({', '.join(f'{n} {status}' for status, n in statuses.most_common())})"


def real_models(type_name, args, folder):
    """Prints the faults that are found, or the false alarms, with a column for each model."""
    import converters

    paths = {name: fetch(name) for name in args.models}
    if type_name == "float16":
        paths = {name: converters.float16(path, f"{folder}/{name}.onnx") for name, path in paths.items()}

    def cell(row, name):
        if args.part == "healthy":
            return false_alarms(paths[name], [sample_inputs(name, seed) for seed in range(args.seeds)], row)
        fault = f"{row},{DAMAGED[type_name]}"
        return detection(paths[name], sample_inputs(name), fault, args.ops.split(","), args.verbose)

    heading, rows = ("fault", FAULTS) if args.part == "faults" else ("false alarms on", BACKENDS)
    print(f"| {type_name}: {heading} | {' | '.join(paths)} |\n|{'---|' * (len(paths) + 1)}")
    for row in (row for row in rows[type_name] if args.only in row):
        print(f"| {row} | {' | '.join(cell(row, name) for name in paths)} |", flush=True)
    print()


def converted_models(args, folder):
    import conversions

    if args.part == "sound-conversions":
        rows = conversions.false_alarms(args.models, args.only, folder, args.seeds)
        table(["conversion", "verdict", "findings", "error as written", "deployed"], rows)
    else:
        table(
            ["conversion", *conversions.FAULTS], conversions.smallest_faults(args.models, args.only, folder)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "part", choices=["ops", "faults", "healthy", "damaged-conversions", "sound-conversions"]
    )
    parser.add_argument("models", nargs="*", default=["minilm", "resnet"], metavar="MODEL")
    parser.add_argument("--types", default=",".join(TYPES), help="the types to measure")
    parser.add_argument("--ops", default="MatMul,Gemm,Conv", help="the op types to damage in real models")
    parser.add_argument("--only", default="", help="only the rows, or single ops, that contain this text")
    parser.add_argument("--seeds", type=int, default=3, help="samples for each single op or healthy run")
    parser.add_argument("--verbose", action="store_true", help="name the nodes whose fault was missed")
    parser.add_argument("--keep", metavar="FOLDER", help="where the converted models stay for the next run")
    args = parser.parse_args()

    if args.part.endswith("conversions"):
        with TemporaryDirectory() as folder:
            converted_models(args, args.keep or folder)
        return
    for type_name in args.types.split(","):
        if args.part == "ops":
            single_ops(type_name, args.only, args.seeds)
        else:
            with TemporaryDirectory() as folder:
                real_models(type_name, args, folder)


if __name__ == "__main__":
    main()
