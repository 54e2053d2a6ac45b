import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcheck
from onnxcheck.jobs.check.range_coders import first_symbol_lost

MODELS = Path(__file__).parents[2] / "models"
FLOAT, INTEGER = ((MODELS / f"codec_{kind}.onnxtxt").read_text() for kind in ("float", "integer"))


def check(text, candidate="onnx-reference", **inputs):
    if "openvino" in candidate and not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is not installed")
    return onnxcheck.check(onnx.parser.parse_model(text), candidate=candidate, inputs=inputs)


@pytest.mark.parametrize("candidate", ["onnx-reference", "openvino-runtime:precision=f32"])
def test_the_float_codec_loses_its_message_and_the_integer_one_survives(candidate):
    report = check(FLOAT, candidate)
    [finding] = report.findings
    assert finding.nodes == ["send"]
    assert f"after {finding.worst.index[0]:,} of 4,096 symbols" in finding.message
    assert {node.status for node in report.nodes if node.op_type != "RangeEncode"} == {"pass"}
    assert check(INTEGER, candidate).verdict == "pass"


def test_the_table_of_a_decoder_is_checked_too():
    coder = "stream = ai.onnxcheck.RangeEncode <precision = 16> (symbols, cdf)"
    decoder = "shape = Shape(x)\n decoded = ai.onnxcheck.RangeDecode <precision = 16> (received, shape, cdf)"
    text = FLOAT.replace(f"[send] {coder}", decoder).replace("uint8[bytes] stream", "int16[4096, 1] decoded")
    received = np.random.default_rng(0).integers(0, 256, 2000, np.uint8)
    [finding] = check(text.replace("1] x)", "1] x, uint8[n] received)"), received=received).findings
    assert finding.op_types == ["RangeDecode"]


def test_side_symbols_that_the_candidate_would_round_otherwise_are_no_finding():
    """Each `side` is within rounding of a tie. It is transmitted, so the receiver never computes it."""
    text = INTEGER.replace("side_scaled = Mul(x,", "squashed = Sigmoid(x)\n side_scaled = Mul(squashed,")
    ties = (np.arange(4096) % 511 + 0.5) / 512
    report = check(text, x=np.log(ties / (1 - ties)).astype(np.float32)[:, None])
    assert report.verdict == "pass"
    assert not [note for note in report.notes if note.kind == "range-coder"]


@pytest.mark.parametrize(
    ("table", "lost"),
    [
        ([0, 8, 12, 16], None),
        ([0, 8, 11, 16], "after 3 of 5"),
        ([0, 8, 9, 10], "after 3 of 5"),  # no symbol fits
        ([0, 8, 7, 16], "decreases"),
    ],
)
def test_the_first_symbol_lost(table, lost):
    symptom = first_symbol_lost(np.int16([0, 0, 0, 1, 2]), np.int32([[0, 8, 12, 16]]), np.int32([table]), 4)
    assert symptom is None if lost is None else lost in symptom.message
