"""A provider that compiles, and needs static shapes: QNN, on its simulator of a Hexagon processor."""

import numpy as np
import onnx
import pytest
from helpers import ROOT, model, need_backend, reproduce, statuses

import onnxcheck
from onnxcheck.backends.static_shapes import make_static

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"
RESHAPING = """s = Shape (x) n = Gather (s, first) to = Concat <axis = 0> (n, rest)
               r = Reshape (x, to) y = MatMul (r, w)"""
CONSTANTS = "int64[1] first = {0}, int64[2] rest = {2, 2}, float[2, 2] w = {1, 2, 3, 4}"


@pytest.fixture
def qnn():
    return need_backend("qnn:backend_type=htp,soc_model=60")


def test_a_model_with_named_dimensions_passes_in_float16_at_every_size(qnn):
    report = onnxcheck.check(CNN, candidate=qnn)
    assert (report.verdict, set(statuses(report).values())) == ("pass", {"pass"})
    assert report.samples > 1
    notes = {note.kind: note.message for note in report.notes}
    assert "in f16" in notes["precision"] and "fix the sizes of image" in notes["backend"]


def test_a_precision_that_is_declared_too_fine_is_one_finding(qnn):
    [finding] = onnxcheck.check(CNN, candidate=f"{qnn},declare=f32", search=False).findings
    assert "computes float32 in f16 without declaring it" in finding.cause


@pytest.mark.parametrize(("rows", "folded"), [("rows", {"s"}), ("3", {"s", "n", "to"})])
def test_a_computed_shape_reaches_the_device_and_what_is_folded_is_no_pass(qnn, rows, folded):
    proto = model(f"(float[{rows}, 4] x) => (float[{rows}, 2, 2] y)", RESHAPING, constants=CONSTANTS)
    samples = [{"x": np.ones((size, 4), np.float32)} for size in ((3, 5) if rows == "rows" else (3,))]
    report = onnxcheck.check(proto, samples, candidate=qnn)
    assert not report.findings
    assert statuses(report) == {name: "fallback" if name in folded else "pass" for name in statuses(report)}


def test_a_model_in_a_file_runs_uncut_on_the_device(qnn, tmp_path):
    onnx.save(onnx.parser.parse_model(CNN.read_text()), tmp_path / "m.onnx")
    [output] = onnxcheck.check(tmp_path / "m.onnx", candidate=qnn, search=False).end_to_end
    assert 1e-5 < output.relative_error < 1e-2  # as only float16 leaves it


def test_a_reproducer_has_the_static_shapes_that_show_the_fault(qnn, tmp_path):
    proto = model("(float[n] x) => (float[n] y)", "y = Exp (x)")
    x = np.linspace(-1, 1, 64, dtype=np.float32)
    report = onnxcheck.check(proto, {"x": x}, candidate=f"{qnn},declare=f32", reproducers=tmp_path)
    [finding] = report.findings
    assert not [remark for remark in finding.remarks if "reproducer" in remark]
    done = reproduce(finding.reproducer)
    assert (done.returncode, "QNNExecutionProvider" in done.stdout, "FAULT" in done.stderr) == (1, True, True)


def test_compare_and_conformance_run_on_it(qnn):
    assert onnxcheck.compare(CNN, CNN, candidate=qnn, search=False).verdict == "pass"
    cases = onnxcheck.conformance(candidate=qnn, cases=["Add-14/float32/plain.*"]).cases
    assert "pass" in {case.status for case in cases} <= {"pass", "fallback"}


def test_only_a_parts_settings_become_constants():
    feeds = {"x": np.ones((3, 4), np.float32), "n": np.array([3]), "k": np.array([7])}
    text = "to = Concat <axis = 0> (n, rest) y = Reshape (x, to) z = Neg (k)"
    signature = "(float[?, 4] x, int64[1] n, int64[1] k) => (float[?, 2, 2] y, int64[1] z)"
    part, whole = (model(signature, text, constants=CONSTANTS) for _ in range(2))
    assert make_static(part, feeds, is_part=True) == ({"n"}, ("to",))
    assert make_static(whole, feeds, is_part=False) == (set(), ())
    assert [dim.dim_value for dim in whole.graph.input[0].type.tensor_type.shape.dim] == [3, 4]
