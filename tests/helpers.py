"""What many tests share."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import onnx.parser
import onnxruntime as ort
import pytest

import onnxcheck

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
