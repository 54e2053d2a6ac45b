import os
import socket
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import ROOT, model, need_backend, statuses, unavailable

import onnxcheck
from onnxcheck.backends import wire
from onnxcheck.backends.spec import Spec

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("CPUExecutionProvider", "cpu"),
        ("cpu:THREADS=1", "cpu:threads=1"),
        ("WebGPU: OPT=None", "webgpu:opt=none"),
        ("openvino:device_type=AUTO:GPU,CPU,Python=/A/b", "openvino:device_type=AUTO:GPU,CPU,python=/A/b"),
    ],
)
def test_spec(text, canonical):
    assert str(Spec.parse(text)) == canonical


@pytest.mark.parametrize(
    ("backend", "cause"),
    [
        ("cuda", "onnxruntime-gpu"),
        ("cpus", "no backend has this name"),
        ("cpu:opt=fast", "none, basic, extended, all"),
        ("cpu:basic", "key=value"),
        ("cpu:level=1", "no option 'level'"),
        ("cpu:python=/absent/python", "cannot start"),
        ("", "NAME"),
    ],
)
def test_a_bad_backend_is_refused_with_its_cause(backend, cause):
    if backend == "cuda" and any(x.name == "cuda" and x.available for x in onnxcheck.list_backends()):
        pytest.skip("CUDA works here")
    with pytest.raises(onnxcheck.InputError, match=cause):
        onnxcheck.check(CNN, candidate=backend)


def test_values_cross_the_wire_unchanged():
    arrays = [
        np.array(1.5),
        np.zeros((0, 3), np.int8),
        np.arange(6).reshape(2, 3).T,
        np.array([-8, 7, 1], ml_dtypes.int4),
        np.array([np.nan, -0.0], ml_dtypes.bfloat16),
        np.array([["é", ""]], object),
    ]
    near, far = socket.socketpair()
    with near, far:
        wire.send(near.makefile("rwb"), {"arrays": arrays, 3: [None, b"\xff", Path("a")]})
        message = wire.receive(far.makefile("rwb"))
    assert message[3] == [None, b"\xff", Path("a")]
    assert list(map(repr, message["arrays"])) == list(map(repr, arrays))


@pytest.mark.parametrize("backend", ["webgpu", "openvino-runtime:precision=f32", "onnx-reference", "oracle"])
def test_real_backends_pass_a_healthy_model(backend):
    report = onnxcheck.check(CNN, candidate=need_backend(backend))
    assert (report.verdict, set(statuses(report).values())) == ("pass", {"pass"})


def test_a_provider_in_another_environment():
    if not (python := os.environ.get("ONNXCHECK_TEST_OPENVINO_PYTHON")):
        unavailable("ONNXCHECK_TEST_OPENVINO_PYTHON names no environment with onnxruntime-openvino")
    report = onnxcheck.check(CNN, candidate=f"openvino:python={python},device_type=CPU")
    assert (report.verdict, statuses(report)["conv"]) == ("pass", "pass")
    assert report.versions["candidate"] != report.versions["reference"]
    # This provider hands everything to the CPU if it does not know the device.
    assert onnxcheck.check(CNN, candidate=f"openvino:python={python},device_type=ABACUS").verdict != "pass"


def test_a_node_that_fell_back_is_never_a_pass():
    mixed = model("(double[4] x, float[4] f) => (double[4] y, float[4] g)", "y = Exp (x) g = Exp (f)")
    report = onnxcheck.check(mixed, candidate=need_backend("webgpu"))
    assert (report.verdict, statuses(report)) == ("pass", {"y": "fallback", "g": "pass"})
    doubles = model("(double[4] x) => (double[4] y)", "y = Exp (x)")
    assert onnxcheck.check(doubles, candidate="webgpu").verdict == "inconclusive"


def test_a_node_folded_on_the_cpu_is_no_pass():
    folded = model(
        "(float[2] x) => (float[2] y)", "e = Exp (k) y = Add (x, e)", constants="float[2] k = {1, 2}"
    )
    assert statuses(onnxcheck.check(folded, candidate=need_backend("webgpu"))) == {
        "e": "fallback",
        "y": "pass",
    }


def test_an_unsupported_op_is_no_finding_and_does_not_hide_its_neighbours():
    body = "g = com.microsoft.QuickGelu (x) y = Sin (g)"
    proto = model("(float[4] x) => (float[4] y)", body, opsets='"": 20, "com.microsoft": 1')
    report = onnxcheck.check(proto, candidate="onnx-reference")
    assert (report.verdict, statuses(report)) == ("inconclusive", {"g": "unsupported", "y": "pass"})


def test_openvinos_default_precision_is_declared_once():
    report = onnxcheck.check(CNN, candidate=need_backend("openvino-runtime"))
    [backend] = [each for each in onnxcheck.list_backends() if each.name == "openvino-runtime"]
    assert not report.findings
    assert sum(note.kind == "precision" for note in report.notes) == ("f16" in backend.detail)


def test_a_provider_of_the_browser_can_be_stored_in_any_case():
    assert Spec.parse_stored("web:Provider=WebGPU").get("provider") == "WebGPU"
    assert Spec.parse("web:provider=WebGPU,browser=/a/b").storable() == Spec.parse("web:provider=WebGPU")


def test_openvino_is_not_blamed_for_keeping_the_default_of_an_input():
    proto = model(
        "(float[2] x, float[2] w) => (float[2] y)", "y = Add (x, w)", constants="float[2] w = {1, 2}"
    )
    backend, feeds = need_backend("openvino-runtime:precision=f32"), {"x": np.float32([3, 4])}
    assert onnxcheck.check(proto, feeds, candidate=backend).verdict == "pass"
    assert not onnxcheck.check(proto, feeds | {"w": np.float32([5, 7])}, candidate=backend).findings
