"""An error within published limits is a note, unless it visibly moves an output."""

import numpy as np
import pytest
from helpers import model, need_backend
from judged_regions import normal

import onnxcheck
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Job, Worker

CANCELLING = "faulty:op=Softplus,fault=cancelling"
TAIL = {"x": np.linspace(-28, -11, 64, dtype=np.float32)}


def softplus_then(body, constants="float big = {1e8}"):
    return model("(float[64] x) => (float[64] y)", f"s = Softplus(x) {body}", constants=constants)


def accuracy_notes(report):
    return [note.nodes for note in report.notes if note.kind == "accuracy"]


def test_an_error_that_a_later_node_magnifies_is_a_finding_with_a_reproducer(tmp_path):
    report = onnxcheck.check(
        softplus_then("y = Mul(s, big)"), TAIL, candidate=CANCELLING, reproducers=tmp_path
    )
    [finding] = report.findings
    assert (finding.nodes, finding.wrong_side) == (["s"], "candidate")
    [remark] = finding.remarks
    assert "moves 'y' by" in remark and finding.reproducer


def test_the_same_error_is_a_note_where_it_does_not_show():
    report = onnxcheck.check(softplus_then("y = Add(s, x)"), TAIL, candidate=CANCELLING)
    assert (report.verdict, accuracy_notes(report)) == ("pass", [["s"]])


def test_it_is_a_note_where_rounding_moves_the_output_as_far():
    body = "t = Add(s, x) u = Mul(t, big) y = Sin(u)"
    report = onnxcheck.check(softplus_then(body), TAIL, candidate=CANCELLING)
    assert report.end_to_end[0].relative_error > 0.01
    assert (report.verdict, accuracy_notes(report)) == ("pass", [["s"]])


def test_the_reference_is_blamed_if_it_is_the_inaccurate_side():
    report = onnxcheck.check(softplus_then("y = Mul(s, big)"), TAIL, reference=CANCELLING, candidate="cpu")
    assert [(x.nodes, x.wrong_side) for x in report.findings] == [(["s"], "reference")]


def test_tolerances_replace_this_test_too():
    report = onnxcheck.check(softplus_then("y = Mul(s, big)"), TAIL, candidate=CANCELLING, atol=1e3)
    assert report.verdict == "pass"


def test_another_fault_does_not_make_a_harmless_error_a_finding():
    proto = softplus_then("t = Add(s, x) y = Neg(t)")
    report = onnxcheck.check(
        proto, TAIL, reference=CANCELLING, candidate="faulty:op=Neg,fault=scale,size=0.5"
    )
    assert [x.nodes for x in report.findings] == [["y"]]


@pytest.mark.parametrize(("terms", "verdict"), [(64, "pass"), (8192, "fail")])
def test_a_float16_accumulator_that_moves_an_output_is_named(terms, verdict):
    proto = model(
        f"(float16[8, {terms}] x, float16[{terms}, 16] w) => (float16[8, 16] y)", "y = MatMul(x, w)"
    )
    feeds = {"x": normal(8, terms, dtype=np.float16), "w": normal(terms, 16, scale=0.02, dtype=np.float16)}
    report = onnxcheck.check(proto, feeds, candidate="faulty:op=MatMul,fault=narrow_sum")
    [told] = report.findings or report.notes
    assert report.verdict == verdict and told.message.endswith("as from a float16 accumulator")


def test_openvinos_softplus_is_found():
    candidate, proto = need_backend("openvino-runtime:precision=f32"), softplus_then("y = Mul(s, big)")
    with Worker(Spec.parse(candidate)) as worker:
        [got] = worker.run(Job(proto.SerializeToString, TAIL)).values
    if np.allclose(got, 1e8 * np.logaddexp(TAIL["x"].astype(np.float64), 0), rtol=1e-3):
        pytest.skip("the runtime has fixed this fault")
    assert [x.nodes for x in onnxcheck.check(proto, TAIL, candidate=candidate).findings] == [["s"]]
