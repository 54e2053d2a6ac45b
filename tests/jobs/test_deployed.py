"""`compare` measures a quantised model as a default session runs it, on this CPU and on one that saturates."""

import platform
import shlex
import shutil
import sys
from pathlib import Path

import converters
import numpy as np
import onnx
import pytest
from helpers import ROOT, model, run_plain, unavailable
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic

import onnxcheck
from onnxcheck.testing import assert_same_model

RNG = np.random.default_rng(0)
SAMPLE = {"x": RNG.random((1, 8, 12, 12), np.float32)}
SHAPES = {"w1": (8, 8, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 32)}
WEIGHTS = {name: RNG.uniform(-0.8, 1, shape).astype(np.float32) for name, shape in SHAPES.items()}
BODY = """
    conv = Conv (x, w1)
    depthwise = Conv <group = 8> (conv, w2)
    squashed = Sigmoid (depthwise)
    y = MatMul (squashed, w3)
"""
U8S8 = {"activation_type": QuantType.QUInt8, "per_channel": True}
SATURATING = {"QDQ": U8S8, "signed QDQ": {}, "QOperator": U8S8 | {"quant_format": QuantFormat.QOperator}}
CURED = {"reduce_range": U8S8 | {"reduce_range": True}, "U8U8": U8S8 | {"weight_type": QuantType.QUInt8}}


def emulated(cpu, folder):
    """A backend with the optimiser off, on another CPU."""
    if platform.machine() != "x86_64":
        pytest.skip("only x86 CPUs saturate")
    if not shutil.which("qemu-x86_64"):
        unavailable("it needs qemu-user")
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec qemu-x86_64 -cpu {cpu} {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    return f"cpu:opt=none,python={python}"


@pytest.fixture
def quantized(tmp_path):
    proto = model("(float[1, 8, 12, 12] x) => (float[1, 8, 8, 32] y)", BODY)
    proto.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in WEIGHTS.items())
    onnx.save(proto, original := tmp_path / "original.onnx")
    return lambda options: (
        original,
        converters.qdq(original, tmp_path / "converted.onnx", [SAMPLE], **options),
    )


def saturation_notes(report):
    return [note for note in report.notes if note.kind == "saturation"]


@pytest.mark.parametrize("options", SATURATING.values(), ids=SATURATING)
def test_saturation_is_one_finding_with_its_cure(quantized, options, tmp_path):
    report = onnxcheck.compare(*quantized(options), SAMPLE, candidate=emulated("Haswell", tmp_path))
    [finding] = report.findings
    assert finding.places == [["conv"], ["y"]]
    assert "saturates" in finding.cause
    assert "reduce_range" in finding.cause


def test_the_reproducer_of_saturation_runs_a_default_session_on_that_cpu(quantized, tmp_path):
    candidate = emulated("Haswell", tmp_path)
    report = onnxcheck.compare(*quantized(U8S8), SAMPLE, candidate=candidate, reproducers=tmp_path / "repro")
    [finding] = report.findings
    assert not [remark for remark in finding.remarks if "reproducer" in remark]
    assert "{'opt': 'all'}" in Path(finding.reproducer, "reproduce.py").read_text()


@pytest.mark.parametrize("options", SATURATING.values(), ids=SATURATING)
def test_a_cpu_that_does_not_saturate_gives_a_note(quantized, options, tmp_path):
    candidate = emulated("Nehalem", tmp_path)
    [note] = saturation_notes(assert_same_model(*quantized(options), SAMPLE, candidate=candidate))
    assert note.nodes == ["conv", "y"]


@pytest.mark.parametrize("cure", [*CURED, "session option"])
def test_each_cure_works(quantized, cure, tmp_path):
    candidate = emulated("Haswell", tmp_path) + ",session.x64quantprecision=1" * (cure not in CURED)
    report = assert_same_model(*quantized(CURED.get(cure, U8S8)), SAMPLE, candidate=candidate)
    assert not saturation_notes(report)


def test_saturation_that_the_rounding_of_other_sites_drowns_is_a_note(tmp_path):
    body = "near = MatMul (x, w) faint = Mul (near, k) far = MatMul (x, v) y = Add (far, faint)"
    proto = model("(float[64, 32] x) => (float[64, 32] y)", body, constants="float k = {0.02}")
    rng = np.random.default_rng(0)
    for name, weight in (("w", rng.uniform(-1, 1, (32, 32))), ("v", rng.normal(size=(32, 32)))):
        proto.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), name))
    onnx.save(proto, original := tmp_path / "original.onnx")
    sample = {"x": rng.random((64, 32), np.float32)}
    converted = converters.qdq(original, tmp_path / "converted.onnx", [sample])
    report = assert_same_model(original, converted, sample, candidate=emulated("Haswell", tmp_path))
    [note] = [note for note in report.notes if note.kind == "deployed"]
    assert (note.nodes, "saturates" in note.message) == (["near"], True)


def test_saturation_is_named_in_an_op_that_the_oracle_lacks(tmp_path):
    proto = model("(float[4, 2, 32] x) => (float[4, 1, 2, 16] y)", "y = LSTM <hidden_size = 16> (x, w, r)")
    rng = np.random.default_rng(0)
    for name, width in (("w", 32), ("r", 16)):
        weight = rng.uniform(-0.2, 0.2, (1, 64, width)).astype(np.float32)
        proto.graph.initializer.append(numpy_helper.from_array(weight, name))
    onnx.save(proto, original := tmp_path / "original.onnx")
    converted = converters.dynamic(original, tmp_path / "converted.onnx")
    sample = {"x": rng.random((4, 2, 32), np.float32)}
    [finding] = onnxcheck.compare(
        original, converted, sample, candidate=emulated("Haswell", tmp_path)
    ).findings
    assert "saturates" in finding.cause


def test_the_ranking_and_the_budget_go_by_the_default_session(quantized, tmp_path):
    models = quantized(U8S8)
    [right], [written] = (run_plain(each, SAMPLE) for each in models)
    error = np.linalg.norm(written - right) / np.linalg.norm(right)
    report = onnxcheck.compare(*models, SAMPLE, candidate=emulated("Haswell", tmp_path), max_error=2 * error)
    assert report.end_to_end[0].relative_error == pytest.approx(error, rel=0.2)
    assert min(report.end_to_end[0].deployed_error, report.sites[0].impact) > 2 * error
    assert "in a default session" in report.findings[-1].message


def test_the_deployed_error_is_that_of_a_default_session(quantized):
    original, converted = quantized(CURED["reduce_range"])
    [right], [got] = run_plain(original, SAMPLE), run_plain(converted, SAMPLE, optimized=True)
    [error] = assert_same_model(original, converted, SAMPLE).end_to_end
    assert error.deployed_error == pytest.approx(
        np.linalg.norm(got - right) / np.linalg.norm(right), rel=1e-3
    )


def test_a_faulty_fusion_in_a_default_session_is_a_finding_unless_the_original_has_it_too(tmp_path):
    text = (ROOT / "models/layernorm_fourth_power.onnxtxt").read_text()
    fusing = onnx.parser.parse_model(text)
    plain = onnx.parser.parse_model(
        text.replace("Pow (centred, four)", "Mul (centred, centred) fourth = Mul (power, power)").replace(
            "(power)", "(fourth)"
        )
    )
    sample = {"x": np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)}
    if np.allclose(run_plain(fusing, sample, optimized=True), run_plain(fusing, sample), atol=1e-3):
        pytest.skip("the runtime has fixed this fault")
    onnx.save(fusing, source := tmp_path / "source.onnx")
    quantize_dynamic(source, converted := tmp_path / "converted.onnx", weight_type=QuantType.QUInt8)

    [finding] = onnxcheck.compare(plain, converted, sample).findings
    assert finding.optimizers[0].startswith("LayerNormFusion")
    assert "deployed" in {note.kind for note in assert_same_model(fusing, converted, sample).notes}
