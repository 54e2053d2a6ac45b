"""The speed of a sweep, and the share of planted faults that it catches.

python benchmarks/conformance.py [speed] [runner] [planted]
"""

import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import onnx
from measure import ONNXCHECK, median_seconds, seconds, table

import onnxcheck
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.cases.catalogue import CaseSelection
from onnxcheck.jobs.conformance.case import CaseRun

# onnx's runner on ONNX Runtime, for the cases named as arguments. It prints those that do not pass.
ONNX_RUNNER = """
import sys, unittest, onnx.backend.test, onnxruntime.backend
[cases] = [x for x in onnx.backend.test.BackendTest(onnxruntime.backend).test_cases.values() if "Node" in x.__name__]
result = unittest.TextTestRunner().run(unittest.TestSuite(cases(f"{name}_cpu") for name in sys.argv[1:]))
for test, _ in result.skipped + result.errors + result.failures:
    print("onnx/" + test.id().rpartition(".")[2].removesuffix("_cpu"))
"""
# A backend that ignores these is still right: they repeat a shape, allow a shortcut, or ask for no more than
# float32, which is the default.
NO_FAULT = {"kernel_shape", "seed", "sorted", "chunk_size", "stash_type", "softmax_precision", "precision"}


def speed():
    everything = len(CaseSelection().cases())
    whole = seconds([ONNXCHECK, "conformance"], codes=(0, 1))
    table(
        ["whole sweep", "seconds", "a second"],
        [[f"{everything:,} cases", f"{whole:.0f}", f"{everything / whole:.0f}"]],
    )


def runner():
    """On the cases that both pass. Each spends its first seconds on onnx's making of all its cases."""
    shared = {x.id for x in onnxcheck.conformance(cases=["onnx/*"]).cases if x.status == "pass"}
    theirs = [sys.executable, "-c", ONNX_RUNNER]
    done = subprocess.run(
        [*theirs, *(Path(x).name for x in shared)], capture_output=True, text=True, check=True
    )
    shared = sorted(shared - set(done.stdout.split()))
    commands = {
        "`onnxcheck conformance`": [ONNXCHECK, "conformance", *(f"--cases={x}" for x in shared)],
        "onnx's backend runner": [*theirs, *(Path(x).name for x in shared)],
    }
    times = median_seconds({name: partial(seconds, command) for name, command in commands.items()}, rounds=3)
    rows = [[name, f"{x:.1f}", f"{1000 * x / len(shared):.1f}"] for name, x in times.items()]
    table([f"{len(shared):,} of onnx's node cases", "seconds", "ms a case"], rows)


def faults_of(op_type, opset):
    """The attributes come from the schema, so one that no case varies is a miss."""
    yield "all results drift", {"fault": "drift"}
    yield "only a vector's tail drifts", {"fault": "tail"}
    for name, attribute in onnx.defs.get_schema(op_type, opset).attributes.items():
        if not attribute.required and name not in NO_FAULT:
            yield "an attribute is ignored", {"fault": "ignore", "attribute": name}


def planted():
    """A fault is caught if a case that passes without it fails with it."""
    by_op, caught, missed = defaultdict(list), defaultdict(int), defaultdict(list)
    for case in CaseSelection().cases():
        if onnx.defs.has(case.op_type) and not case.id.startswith("com."):
            by_op[case.op_type].append(case)
    with Worker(Spec.parse("faulty")) as worker:
        for op_type, cases in by_op.items():
            sound = [x for case in cases if (x := CaseRun(case, worker)).run().result.status == "pass"]
            for kind, options in faults_of(op_type, max(x.case.opset for x in sound)) if sound else ():
                with worker.configured({"op": op_type, **options}):
                    if any(each.run().symptom for each in sound):
                        caught[kind] += 1
                    else:
                        missed[kind].append(f"{op_type} {options.get('attribute', '')}".strip())
    rows = [
        [kind, count, count + len(missed[kind]), ", ".join(missed[kind])] for kind, count in caught.items()
    ]
    found, total = (sum(row[column] for row in rows) for column in (1, 2))
    table(["fault", "caught", "of", "missed"], [*rows, ["all", found, total, f"{1 - found / total:.1%}"]])


if __name__ == "__main__":
    for part in sys.argv[1:] or ["speed", "runner", "planted"]:
        {"speed": speed, "runner": runner, "planted": planted}[part]()
