"""What many tests share."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest

import onnxcheck
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Job, Worker

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"


def model(signature, body, *, constants="", opsets='"": 20', functions=""):
    """Each node is named after its first output."""
    weights = f"<{constants}>" if constants else ""
    text = f"<ir_version: 10, opset_import: [{opsets}]> test {signature} {weights} {{ {body} }} {functions}"
    proto = onnx.parser.parse_model(text)
    pending = [proto.graph]
    while pending:
        for node in pending.pop().node:
            node.name = node.name or node.output[0]
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return proto


def statuses(report):
    return {node.name: node.status for node in report.nodes}


def cli(*arguments, **settings):
    command = [sys.executable, "-m", "onnxcheck", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)


def reproduce(folder, *options):
    """Runs a reproducer's script where onnxcheck cannot be imported."""
    alone = "import runpy, sys; sys.modules['onnxcheck'] = None; runpy.run_path('reproduce.py', run_name='__main__')"
    return subprocess.run(
        [sys.executable, "-c", alone, *options], cwd=folder, capture_output=True, text=True, check=False
    )


def run_plain(source, feeds, *, optimized=False, custom_ops=False):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if custom_ops:
        options.register_custom_ops_library(onnxcheck.get_library_path())
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return ort.InferenceSession(source, options).run(None, feeds)


def unavailable(reason):
    """Skips for users, and fails in CI, which installs everything."""
    (pytest.fail if os.environ.get("ONNXCHECK_TEST_EVERYTHING") else pytest.skip)(reason)


def need_target(name):
    """The value of ONNXCHECK_TEST_<name>, which `.ci/targets` sets."""
    return os.environ.get(variable := f"ONNXCHECK_TEST_{name}") or unavailable(
        f"{variable} is not set: see .ci/targets"
    )


def program(path, body):
    """Writes a shell script, such as a wrapper for `python=`."""
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def need_backend(spec):
    backend = _backends().get(spec.partition(":")[0])
    if backend and not backend.available:
        unavailable(f"{backend.name}: {backend.detail}")
    return spec


def real_model(name):
    """The path of a pretrained model, and inputs for it."""
    import fetch

    if not os.environ.get("ONNXCHECK_TEST_EVERYTHING") and not any(
        (ROOT / "models/downloads").glob(f"{name}.onnx")
    ):
        pytest.skip(f"{name} is not downloaded: python models/fetch.py {name}")
    return fetch.fetch(name), fetch.sample_inputs(name)


@cache
def _backends():
    return {backend.name: backend for backend in onnxcheck.list_backends()}


def live_case(name):
    """A folder of data/cases and its labels. Skips if this release of the runtime has fixed the fault."""
    folder = DATA / "cases" / name
    case = json.loads((folder / "case.json").read_text())
    need_backend(case["reference"]), need_backend(case["candidate"])
    if case["culprits"]:
        # Whole and in a worker, since some of these faults kill the process.
        with Worker(Spec.parse(case[case["wrong_side"]])) as worker:
            got = worker.run(
                Job(lambda: folder / "model.onnx", dict(np.load(folder / "inputs.npz")), whole=True)
            )
        right = np.load(folder / "right.npz").values()
        if isinstance(got, Outputs) and all(map(_agree, got.values, right)):
            pytest.skip("the runtime has fixed this fault")
    return folder, case


def _agree(got, right):
    if got.shape != right.shape or got.dtype.kind != "f":
        return np.array_equal(got, right)
    return np.allclose(got, right, rtol=1e-4, atol=0) and np.array_equal(np.signbit(got), np.signbit(right))
