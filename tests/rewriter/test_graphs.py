"""Every kind of graph is checked in full when healthy, and a planted fault in it is found."""
# ruff: noqa: E501

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import model, run_plain, statuses

import onnxcheck

X = np.linspace(-2, 3, 6, dtype=np.float32).reshape(2, 3)

IF = """y = If (c) <
    then_branch = a () => (float[2,3] t) { s = Sin (x)  t = Mul (s, s) },
    else_branch = b () => (float[2,3] e) { e = Cos (x) }>"""
LOOP = """n = Constant <value = int64 {3}> ()
    y, all = Loop (n, "", x) <body = b (int64 i, bool c, float[2,3] v) => (bool d, float[2,3] w, float[2,3] u) {
        d = Identity (c)  s = Sin (v)  w = Add (s, x)  u = Neg (w) }>"""
SCAN = """z = Constant <value = float[3] {0, 1, 2}> ()
    y, all = Scan (z, x) <num_scan_inputs = 1, body = b (float[3] sum, float[3] row) => (float[3] w, float[3] u) {
        s = Sin (row)  w = Add (sum, s)  u = Neg (w) }>"""
FUNCTION = """<domain: "local", opset_import: ["": 20]> Wave <k> (a) => (b) {
    [s] s = Sin (a)  [leak] b = LeakyRelu <alpha: float = @k> (s) }"""

GRAPHS = {
    "omitted optional input": ("(float[2,3] x) => (float[2,3] y)", 's = Sin (x) m = Constant <value = float {0.5}> () y = Clip (s, "", m)'),
    "several outputs": ("(float[2,3] x) => (float[1,3] a, float[1,3] y)", "a, b = Split <num_outputs = 2> (x) s = Sin (b) y = Add (a, s)"),
    "omitted output": ("(float[2,3] x) => (float[2,3] y, float[2,1] r)", 's = Sin (x) g = Constant <value = float[3] {1, 2, 3}> () y, "", r = LayerNormalization (s, g)'),
    "sequence": ("(float[2,3] x) => (float[3,2] y)", "s = Sin (x) q = SplitToSequence (s) r = Identity (q) c = ConcatFromSequence <axis = 0> (r) y = Transpose (c)"),
    "sequence output": ("(float[2,3] x) => (seq(float[2,3]) y)", "s = Sin (x) y = SequenceConstruct (s, x)"),
    "strings": ("(float[2,3] x) => (string[2,3] y)", "s = Sin (x) t = Cast <to = 8> (s) y = StringConcat (t, t)"),
    "dynamic shapes": ("(float[N,M] x) => (float[M,N] y)", "s = Sin (x) t = Transpose (x) h = Shape (t) y = Reshape (s, h)"),
    "float16": ("(float[2,3] x) => (float[2,3] y)", "s = Sin (x) h = Cast <to = 10> (s) e = Exp (h) t = Transpose (e) u = Transpose (t) y = Cast <to = 1> (u)"),
    "bfloat16": ("(float[2,3] x) => (float[3,2] y)", "s = Sin (x) h = Cast <to = 16> (s) t = Transpose (h) y = Cast <to = 1> (t)"),
    "input as output": ("(float[2,3] x) => (float[2,3] x, float[2,3] s)", "s = Sin (x)"),
    "dead node": ("(float[2,3] x) => (float[2,3] y)", "s = Sin (x) y = Neg (x)"),
    "contrib op": ("(float[2,3] x) => (float[2,3] y)", "g = com.microsoft.Gelu (x) s = Sin (g) h = com.microsoft.QuickGelu (s) y = Neg (h)"),
    "loop": ("(float[2,3] x) => (float[2,3] y, float[3,2,3] all)", LOOP),
    "scan": ("(float[2,3] x) => (float[3] y, float[2,3] all)", SCAN),
}  # fmt: skip


def graph(kind):
    return model(*GRAPHS[kind], opsets='"": 20, "com.microsoft": 1')


@pytest.mark.parametrize("kind", GRAPHS)
def test_healthy_graph_passes_in_full(kind):
    report = onnxcheck.check(graph(kind), {"x": X}, regions="node" if "float16" in kind else "auto")
    assert report.verdict == "pass"
    assert set(statuses(report).values()) <= {"pass", "constant"}
    assert report.not_checked == ["sizes other than N = 2, M = 3"] * (kind == "dynamic shapes")


@pytest.mark.parametrize("kind", GRAPHS)
def test_planted_fault_is_the_one_finding(kind):
    report = onnxcheck.check(graph(kind), {"x": X}, candidate="faulty-opaque:op=Sin")
    assert [(finding.nodes, finding.wrong_side) for finding in report.findings] == [(["s"], "candidate")]


@pytest.mark.parametrize("kind", GRAPHS)
def test_instrumented_graph_is_valid_and_gives_the_same_outputs(kind):
    original = graph(kind)
    checked = ir.to_proto(onnxcheck.rewrite(original, regions="node"))
    onnx.checker.check_model(checked)
    assert (checked.graph.input, checked.graph.output) == (original.graph.input, original.graph.output)
    report, [outputs] = onnxcheck.run(checked, {"x": X})
    assert report.verdict == "pass"
    stock = run_plain(checked, {"x": X}, custom_ops=True)
    for right, got, ours in zip(run_plain(original, {"x": X}), stock, outputs.values(), strict=True):
        np.testing.assert_equal(got, ours)
        np.testing.assert_allclose(got, right, rtol=1e-3) if kind == "float16" else np.testing.assert_equal(
            got, right
        )


def test_only_the_branch_that_ran_passes():
    branching = model("(float[2,3] x, bool c) => (float[2,3] y)", IF)
    taken = {"x": X, "c": np.array(True)}
    assert statuses(onnxcheck.check(branching, taken)) == {
        "y": "pass",
        "s": "pass",
        "t": "pass",
        "e": "unreached",
    }
    both = onnxcheck.check(branching, [taken, {**taken, "c": np.array(False)}], candidate="faulty:op=Cos")
    assert [(finding.nodes, finding.sample) for finding in both.findings] == [(["e"], 1)]


def test_unnamed_and_duplicate_nodes_get_names_that_displace_no_other():
    proto = model(
        "(float[2,3] x) => (float[2,3] y)", "a = Sin (x) b = Sin (a) c = Cos (b) d = Cos (c) y = Abs (d)"
    )
    for node, name in zip(proto.graph.node, ["", "", "twin", "twin", "Sin_1"], strict=True):
        node.name = name
    report = onnxcheck.check(proto, {"x": X})
    assert statuses(report) == dict.fromkeys(["Sin_2", "Sin_3", "twin", "twin_1", "Sin_1"], "pass")
    assert len(report.end_to_end) == 1


def test_initializer_listed_as_input_is_a_default():
    proto = model("(float[2,3] x, float k) => (float[2,3] y)", "y = Mul (x, k)", constants="float k = {2}")
    checked = onnxcheck.rewrite(proto)
    for feeds, factor in (({}, 2), ({"k": np.float32(5)}, 5)):
        np.testing.assert_equal(onnxcheck.run(checked, {"x": X, **feeds}).outputs[0]["y"], X * factor)


def test_local_functions_are_checked_inside_each_call():
    body = "a = local.Wave <k = 0.1> (x) y = local.Wave <k = 0.3> (a)"
    proto = model("(float[2,3] x) => (float[2,3] y)", body, opsets='"": 20, "local": 1', functions=FUNCTION)
    assert set(statuses(onnxcheck.check(proto, {"x": X})).values()) == {"pass"}
    report = onnxcheck.run(onnxcheck.rewrite(proto), {"x": X}, candidate="faulty:node=a/s").report
    assert [finding.nodes for finding in report.findings] == [["a/s"]]
    assert (statuses(report)["a"], statuses(report)["y"]) == ("fail", "pass")


def test_random_ops_run_once_and_both_sides_get_the_result():
    proto = model("(float[2,3] x) => (float[2,3] y)", "r = RandomNormalLike (x) y = Add (x, r)")
    report = onnxcheck.check(proto, {"x": X})
    assert statuses(report) == {"r": "random", "y": "pass"}
    assert report.end_to_end[0].relative_error == 0


def test_sequence_carried_through_a_loop():
    body = """n = Constant <value = int64 {3}> ()  e = SequenceEmpty <dtype = 1> ()
        q = Loop (n, "", e) <body = b (int64 i, bool c, seq(float) p) => (bool d, seq(float) r) {
            d = Identity (c)  s = Sin (x)  r = SequenceInsert (p, s) }>
        y = ConcatFromSequence <axis = 0> (q)"""
    proto = model("(float[2,3] x) => (float[6,3] y)", body)
    assert set(statuses(onnxcheck.check(proto, {"x": X})).values()) == {"pass", "constant"}
    report = onnxcheck.check(proto, {"x": X}, candidate="faulty:op=ConcatFromSequence")
    assert [finding.nodes for finding in report.findings] == [["y"]]


def test_the_body_of_a_sequence_map_is_checked_through_its_result():
    body = """s = SplitToSequence (x)
        t = SequenceMap (s) <body = b (float[1,3] a) => (float[1,3] e) { e = Exp (a) }>
        y = ConcatFromSequence <axis = 0> (t)"""
    proto = model("(float[2,3] x) => (float[2,3] y)", body)
    assert statuses(onnxcheck.check(proto, {"x": X})) == {
        "s": "pass",
        "t": "pass",
        "e": "skipped",
        "y": "pass",
    }
    [finding] = onnxcheck.check(proto, {"x": X}, candidate="faulty:op=Exp").findings
    assert "t" in finding.nodes


def test_narrow_types_as_inputs_and_outputs():
    proto = model(
        "(int4[3] q, bfloat16[3] x) => (float[3] f, bfloat16[3] y)",
        "f = DequantizeLinear (q, k) y = Identity (x)",
        constants="float k = {0.5}",
        opsets='"": 21',
    )
    feeds = {"q": np.array([-8, 1, 7], ml_dtypes.int4), "x": np.array([1, 2, 3], ml_dtypes.bfloat16)}
    report, [outputs] = onnxcheck.run(onnxcheck.rewrite(proto), feeds)
    assert report.verdict == "pass"
    assert (outputs["f"].tolist(), outputs["y"].tolist()) == ([-4, 0.5, 3.5], [1, 2, 3])


def test_stale_shape_annotations_do_not_matter():
    proto = model("(float[N,3] x) => (float[N,3] y)", "s = Sin (x) y = Cos (s)", constants="float[1,3] s")
    assert onnxcheck.check(proto, {"x": X}).verdict == "pass"


def test_external_data_is_copied_into_a_model_written_elsewhere(tmp_path):
    proto = model("(float[2,3] x) => (float[2,400] y)", "y = MatMul (x, w)")
    weight = np.random.default_rng(0).normal(size=(3, 400)).astype(np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    assert onnxcheck.check(tmp_path / "m.onnx", {"x": X}).verdict == "pass"
    onnxcheck.rewrite(tmp_path / "m.onnx", tmp_path / "out" / "checked.onnx")
    (tmp_path / "m.data").unlink()
    [y] = run_plain(tmp_path / "out" / "checked.onnx", {"x": X}, custom_ops=True)
    np.testing.assert_allclose(y, X @ weight, atol=1e-5)


def test_weights_past_the_protobuf_limit_go_through_files(tmp_path, monkeypatch):
    for module in ("graph.save", "backends.program"):
        monkeypatch.setattr(f"onnxcheck.{module}.INLINE_BYTES", 100)
    proto = model("(float[2,3] x) => (float[2,400] y)", "y = MatMul (x, w)")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((3, 400), np.float32), "w"))
    onnxcheck.rewrite(proto, tmp_path / "checked.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checked.onnx", "checked.onnx.data"]
    report = onnxcheck.run(tmp_path / "checked.onnx", {"x": X}).report
    assert (report.verdict, report.not_checked) == ("pass", [])


def test_the_callers_model_is_left_as_it_was():
    proto, given = graph("loop"), ir.from_proto(graph("loop"))
    assert [onnxcheck.check(each, {"x": X}).verdict for each in (proto, given)] == ["pass", "pass"]
    assert proto == graph("loop")
    assert ir.to_proto(given) == ir.to_proto(ir.from_proto(graph("loop")))
