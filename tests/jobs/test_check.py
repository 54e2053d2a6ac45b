from contextlib import suppress

import converters
import numpy as np
import onnx
import pytest
from helpers import DATA, ROOT, live_case, model, need_backend, real_model, run_plain, statuses

import onnxcheck

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"
CASES = sorted(path.name for path in (DATA / "cases").iterdir())
CHAIN = model("(float[8] x) => (float[8] y)", "a = Sin (x) b = Cos (a) c = Exp (b) y = Neg (c)")
# Without Sin and Cos, whose published limits are as loose as float16.
TIGHT = model("(float[8] x) => (float[8] y)", "a = Exp (x) b = Sqrt (a) c = Reciprocal (b) y = Neg (c)")


@pytest.mark.parametrize("backend", ["faulty", "faulty-opaque"])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("scale", "value"),
        ("element", "value"),
        ("nan", "special"),
        ("shape", "shape"),
        ("error", "error"),
        ("crash", "crash"),
    ],
)
def test_exactly_the_damaged_node_is_named_and_the_run_goes_on(backend, fault, kind):
    report = onnxcheck.check(CHAIN, candidate=f"{backend}:node=b,fault={fault}")
    assert [(x.kind, x.nodes, x.wrong_side) for x in report.findings] == [(kind, ["b"], "candidate")]
    assert statuses(report) == {"a": "pass", "b": "fail", "c": "pass", "y": "pass"}


def test_threads_that_move_both_sides_are_no_fault(tmp_path):
    rng = np.random.default_rng(0)
    lstm = model("(float[7, 4, 16] x) => (float[7, 1, 4, 16] y)", "y = LSTM <hidden_size = 16> (x, w, r)")
    weights = {name: rng.normal(0, 0.3, (1, 64, 16)).astype(np.float32) for name in "wr"}
    lstm.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(lstm, tmp_path / "lstm.onnx")
    assert (
        onnxcheck.check(converters.dynamic(tmp_path / "lstm.onnx", tmp_path / "int8.onnx")).verdict == "pass"
    )


def test_a_hang_is_a_finding():
    report = onnxcheck.check(CHAIN, candidate="faulty-opaque:node=b,fault=hang", timeout=2)
    assert [(x.kind, x.nodes) for x in report.findings] == [("timeout", ["b"])]
    assert statuses(report)["y"] == "pass"


@pytest.mark.parametrize("fault", ["scale", "shape", "error", "crash"])
def test_a_faulty_reference_gets_the_blame(fault):
    report = onnxcheck.check(CHAIN, reference=f"faulty:node=b,fault={fault}")
    assert [(x.nodes, x.wrong_side) for x in report.findings] == [(["b"], "reference")]


def test_the_oracle_as_reference_finds_a_fault_that_both_sides_share():
    assert not onnxcheck.check(CHAIN, reference="faulty:node=b", candidate="faulty:node=b").findings
    report = onnxcheck.check(CHAIN, reference="oracle", candidate="faulty:node=b")
    assert [(x.nodes, x.wrong_side) for x in report.findings] == [(["b"], "candidate")]


def test_fixed_tolerances_replace_the_bounds():
    assert onnxcheck.check(CHAIN, candidate="faulty:node=b,size=1e-3", rtol=1e-2).verdict == "pass"
    assert onnxcheck.check(CHAIN, candidate="faulty:node=b,size=1e-3", rtol=1e-4).verdict == "fail"


def test_fail_fast_leaves_the_rest_unreached():
    report = onnxcheck.check(CHAIN, candidate="faulty:node=b+y", fail_fast=True)
    assert statuses(report) == {"a": "pass", "b": "fail", "c": "unreached", "y": "unreached"}


def test_silent_low_precision_is_one_finding_and_declaring_it_passes():
    backend = "faulty:op=Exp+Sqrt+Reciprocal,fault=float16"
    [finding] = onnxcheck.check(TIGHT, candidate=backend).findings
    assert "without declaring it" in finding.cause
    assert finding.nodes == ["a", "b", "c"]
    assert onnxcheck.check(TIGHT, candidate=f"{backend},declare=f16").verdict == "pass"


def test_the_first_nan_is_located_inside_its_region():
    proto = model("(float[3] x) => (float[3] y)", "a = Neg (x) b = Log (a) y = Sin (b)")
    report = onnxcheck.check(proto, {"x": np.float32([-1, 2, -3])}, candidate="faulty-opaque")
    assert report.verdict == "pass"
    [note] = [note for note in report.notes if note.kind == "non-finite"]
    assert note.nodes == ["b"]
    assert "1 of 3 elements, from [1]" in note.message


def test_passes_that_prove_nothing_are_inconclusive():
    proto = model("(float[3] x) => (float[3] y)", "y = Relu (x)")
    dead, live = ({"x": np.float32([-1, -2, last])} for last in (-3, 3))
    report = onnxcheck.check(proto, dead)
    assert (report.verdict, [note.kind for note in report.notes]) == ("inconclusive", ["vacuous"])
    report = onnxcheck.check(proto, [dead, live])
    assert (report.verdict, report.notes) == ("pass", [])


def test_inputs_that_the_reference_rejects_are_bad_input():
    proto = model("(float[N] x, int64[2] i) => (float[2] y)", "y = Gather (x, i)")
    with pytest.raises(onnxcheck.InputError, match=r"Gather node 'y'.*generated.*--inputs"):
        onnxcheck.check(proto, {"i": np.array([0, 10**6])}, dims={"N": 3})


@pytest.mark.parametrize("name", CASES)
def test_real_faults_and_healthy_lookalikes(name):
    folder, case = live_case(name)
    report = onnxcheck.check(
        folder / "model.onnx", folder / "inputs.npz", reference=case["reference"], candidate=case["candidate"]
    )
    if not case["culprits"]:
        assert report.verdict == "pass"
        return
    [finding] = report.findings
    assert finding.wrong_side == case["wrong_side"]
    assert set(finding.nodes) & set(case["culprits"])
    assert len(set(finding.nodes) - set(case["culprits"])) <= 2
    assert set(finding.optimizers) & set(case["optimizers"]) or finding.optimizers == case["optimizers"]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("minilm", "cpu"),
        ("minilm", "webgpu"),
        ("minilm_int8", "cpu"),
        ("resnet", "cpu"),
        ("resnet", "openvino-runtime:precision=f32"),
        ("silero", "cpu"),
        ("piper", "cpu"),
    ],
)
def test_real_models_raise_no_alarm(name, backend):
    report = onnxcheck.check(*real_model(name), candidate=need_backend(backend))
    assert report.verdict == "pass"
    assert all(line.startswith(("sizes other than", "the then", "the else")) for line in report.not_checked)
    reached = [x for x in statuses(report).values() if x not in ("constant", "unreached")]
    assert reached.count("pass") > (0.6 if backend == "webgpu" else 0.95) * len(reached)


def test_a_bare_array_is_refused_as_inputs():
    with pytest.raises(onnxcheck.InputError):
        onnxcheck.check(CHAIN, np.ones(8, np.float32))


def test_a_fused_kernel_that_declines_at_run_time_is_a_finding():
    """MatMulIntegerToFloat takes no zero point for each row."""
    body = "p = DequantizeLinear <axis = 0> (a, sa, za) q = DequantizeLinear (b, sb, zb) y = MatMul (p, q)"
    constants = """float[2] sa = {0.1, 0.2}, uint8[2] za = {3, 5}, float sb = {0.1}, uint8 zb = {2},
        uint8[4, 3] b = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}"""
    proto = model("(uint8[2, 4] a) => (float[2, 3] y)", body, constants=constants)
    feeds = {"a": np.arange(8, dtype=np.uint8).reshape(2, 4)}
    assert onnxcheck.check(proto, feeds, candidate="cpu:opt=basic").verdict == "pass"
    with suppress(Exception):
        run_plain(proto, feeds, optimized=True)
        pytest.skip("the runtime has fixed this fault")
    [finding] = onnxcheck.check(proto, feeds).findings
    assert (finding.kind, finding.wrong_side) == ("error", "candidate") and "y" in finding.nodes
