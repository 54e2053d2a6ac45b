"""A converted model that is invalid, empty or choosy is one finding, and so is a model that fails on both sides."""

import numpy as np
import onnx
import pytest
from helpers import cli, model, run_plain, statuses
from onnx import TensorProto, helper

import onnxcheck
from onnxcheck.report import html, json, junit, terminal

SIGNATURE = "(float[n, 4] x) => (float[n, 4] y)"
BODY = "a = Tanh (x) b = Mul (a, w) c = Softmax <axis = 1> (b) d = Add (c, a) y = Neg (d)"
WEIGHTS = "float[4] w = {1, 2, 3, 4}"
FEEDS = {"x": np.random.default_rng(0).standard_normal((3, 4), np.float32)}


def chain(was="", now="", *, signature=SIGNATURE, constants=WEIGHTS, **options):
    return model(signature, BODY.replace(was, now), constants=constants, **options)


def edited(edit):
    proto = chain()
    edit(proto)
    return proto


def declaring(proto, **tensors):
    proto.graph.value_info.extend(
        helper.make_tensor_value_info(name, *each) for name, each in tensors.items()
    )
    return proto


def only_finding(report, side="candidate"):
    assert all(renderer.render(report) for renderer in (terminal, html, json, junit))
    [finding] = report.findings
    assert (report.verdict, finding.wrong_side) == ("fail", side)
    assert {name for name, status in statuses(report).items() if status == "fail"} == set(finding.nodes)
    return finding


def assert_refused_by_the_runtime(proto, feeds=FEEDS):
    with pytest.raises(Exception, match=r"ONNXRuntimeError|Required inputs"):
        run_plain(proto, feeds)


INVALID = {
    "dangling input": (chain("b = Mul (a, w)"), ["b", "c"], "nothing produces the tensor 'b'"),
    "lost weight": (chain(constants=""), ["b"], "nothing produces the tensor 'w'"),
    "cycle": (chain("Mul (a, w)", "Mul (d, w)"), ["b"], "cycle"),
    "tensor made twice": (
        chain("d = Add", "[again] b = Abs (c) d = Add"),
        ["b"],
        "'b', which exists already",
    ),
    "node named twice": (chain("d = Add", "[b] d = Add"), ["d"], "two nodes have the name 'b'"),
    "no producer of the output": (chain("y = Neg (d)"), ["y"], "'y', which is an output"),
    "domain not imported": (chain("Mul", "my.Mul"), ["b"], "'my', which is not imported"),
    "no nodes": (edited(lambda x: x.graph.ClearField("node")), ["y"], "no nodes"),
    "no graph": (edited(lambda x: x.ClearField("graph")), ["y"], "no graph"),
    "no opset": (edited(lambda x: x.ClearField("opset_import")), ["y"], "no opset"),
    "no IR version": (edited(lambda x: x.ClearField("ir_version")), ["y"], "no version"),
    "IR version": (edited(lambda x: setattr(x, "ir_version", 99)), ["y"], "IR version is 99"),
    "unknown opset": (chain(opsets='"": 99'), ["y"], "the opset is 99"),
    "unknown op": (chain("Mul", "Times"), ["b"], "ONNX has no op 'Times'"),
    "op of a later opset": (chain("Tanh", "Gelu", opsets='"": 17'), ["a"], "opset 17 does not have Gelu yet"),
    "unknown attribute": (chain("axis", "dim"), ["c"], "has no attribute 'dim'"),
    "type of an attribute": (chain("axis = 1", "axis = 1.0"), ["c"], "'axis' as INT, and not as FLOAT"),
    "axis out of range": (chain("axis = 1", "axis = 5"), ["c"], "axis is 5, and was 1"),
    "too few inputs": (chain("Add (c, a)", "Add (c)"), ["d"], "has at least 2 inputs, and this one has 1"),
    "type mismatch": (chain(constants="float16[4] w = {1, 2, 3, 4}"), ["b"], "float and float16"),
    "shape mismatch": (chain(constants="float[3] w = {1, 2, 3}"), ["b"], "constant"),
    "declared type": (declaring(chain(), b=(TensorProto.FLOAT16, None)), ["b"], "declares 'b' as FLOAT16"),
    "declared type of an output": (
        chain(signature="(float[n, 4] x) => (int64[n, 4] y)"),
        ["y"],
        "declares 'y' as INT64",
    ),
    "invalid node that nothing reads": (
        chain("d = Add", "e = Relu <k = 1> (b) d = Add"),
        ["c"],
        "no attribute 'k'",
    ),
    "invalid node among the constants": (
        chain("b = Mul (a, w)", "v = Abs <k = 1> (w) b = Mul (a, v)"),
        ["b"],
        "no attribute 'k'",
    ),
    "short weight": (edited(lambda x: x.graph.initializer[0].float_data.pop()), ["b"], "does not fit"),
}


@pytest.mark.parametrize("case", INVALID)
def test_an_invalid_conversion_is_one_finding(case):
    converted, nodes, cause = INVALID[case]
    assert_refused_by_the_runtime(converted)
    finding = only_finding(onnxcheck.compare(chain(), converted, FEEDS))
    assert (finding.kind, finding.nodes) == ("error", nodes)
    assert cause in finding.cause


def test_nodes_go_by_the_originals_names_when_all_were_renamed():
    body = "p = Tanh (x) q = Mul (p, w) r = Softmax <axis = 1> (gone) s = Add (r, p) y = Neg (s)"
    converted = model(SIGNATURE, body.replace("Mul (p, w)", "Mul (lost, w)"), constants=WEIGHTS)
    assert only_finding(onnxcheck.compare(chain(), converted)).nodes == ["b"]


def test_a_dangling_input_inside_a_branch():
    def branching(source):
        branches = f"""then_branch = t () => (float[2] u) {{ u = Abs ({source}) }},
            else_branch = e () => (float[2] v) {{ v = Neg (x) }}"""
        return model("(float[2] x, bool c) => (float[2] y)", f"y = If <{branches}> (c)")

    assert only_finding(onnxcheck.compare(branching("x"), branching("gone"))).nodes == ["u"]


def test_an_opset_that_was_only_relabelled_is_one_finding():
    body = """a = Unsqueeze <axes = [0]> (x) b = Softmax <axis = 1> (a) c = ReduceMean <axes = [0]> (b)
        d = Exp (c) y = Squeeze <axes = [0]> (d)"""
    report = onnxcheck.compare(*(model(SIGNATURE, body, opsets=f'"": {opset}') for opset in (11, 21)))
    finding = only_finding(report)
    assert finding.places == [["a"], ["c"], ["y"]]
    assert "Unsqueeze takes axes as an input, and not as an attribute; the opset was 11" in finding.cause
    assert statuses(report)["b"] == "unjudged"


def test_a_failing_fusion_does_not_make_a_fault_of_what_it_absorbed():
    signature = "(float[1, 2, 2] x) => (float[1, 2, 2] y)"
    constants = """float[2, 2] w = {1, 2, 3, 4}, float[1, 2, 2] k = {5, 6, 7, 8}, int64[2] flat = {2, 2},
        int64[3] back = {1, 2, 2}"""
    original = model(signature, "m = MatMul (x, w) s = Add (m, k) y = Sin (s)", constants=constants)
    fused = "f = Reshape (x, flat) g = Gemm (f, w, k) m = Reshape (g, back) y = Sin (m)"
    converted = model(signature, fused, constants=constants)
    assert_refused_by_the_runtime(converted, {"x": np.ones((1, 2, 2), np.float32)})
    assert only_finding(onnxcheck.compare(original, converted)).nodes == ["m"]


def test_an_op_that_only_needs_its_library_is_no_finding():
    report = onnxcheck.compare(chain(), chain("Mul", "my.Mul", opsets='"": 20, "my": 1'))
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_node_names_that_the_original_shares_too_are_no_finding():
    both = chain("d = Add", "[b] d = Add")
    assert onnxcheck.compare(both, both).verdict == "pass"


def test_missing_external_data_is_blamed_on_its_reader(tmp_path):
    converted = chain(constants="")
    converted.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2, 3, 4]), "w"))
    onnx.save(converted, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert onnxcheck.compare(chain(), tmp_path / "m.onnx").verdict == "pass"
    (tmp_path / "data").unlink()
    finding = only_finding(onnxcheck.compare(chain(), tmp_path / "m.onnx"))
    assert finding.nodes == ["b"]
    assert "missing" in finding.cause


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", 1),
        (edited(lambda x: x.graph.ClearField("output")).SerializeToString(), 1),
        (None, 2),
        (b"<html>Not found</html>", 2),
        (onnx.numpy_helper.from_array(FEEDS["x"], "x").SerializeToString(), 2),
    ],
    ids=["zero bytes", "no outputs", "no file", "a web page", "a tensor"],
)
def test_only_a_file_that_is_no_model_is_bad_input(tmp_path, data, code):
    onnx.save(chain(), tmp_path / "original.onnx")
    if data is not None:
        (tmp_path / "converted.onnx").write_bytes(data)
    done = cli("compare", "original.onnx", "converted.onnx", "--json", "report.json", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "report.json").exists()) == (code, code == 1)


@pytest.mark.parametrize("case", ["dangling input", "unknown attribute", "shape mismatch"])
@pytest.mark.parametrize("converted", [chain(), INVALID["cycle"][0]], ids=["sound", "broken"])
def test_an_invalid_original_is_bad_input(case, converted):
    original, nodes, _ = INVALID[case]
    with pytest.raises(onnxcheck.InputError, match=f"node '{nodes[-1]}'"):
        onnxcheck.compare(original, converted, FEEDS)


@pytest.mark.parametrize(
    ("signature", "body", "kind", "nodes", "cause"),
    [
        ("(float[8, 4] x) => (float[8, 4] y)", BODY, "shape", ["a"], "the axis n was frozen at 8"),
        ("(float[1, n, 4] x) => (float[1, n, 4] y)", BODY, "shape", ["a"], "its rank changed"),
        ("(float[n, 5] x) => (float[n, 4] y)", BODY, "shape", ["a"], "its shape changed"),
        ("(int64[n, 4] x) => (float[n, 4] y)", "y = Cast <to = 1> (x)", "dtype", ["a"], "its type changed"),
        (
            "(float[n, 4] x, float[4] v) => (float[n, 4] y)",
            BODY.replace("w", "v"),
            "error",
            ["b"],
            "added an input",
        ),
    ],
    ids=["frozen", "rank", "size", "type", "new input"],
)
def test_inputs_that_only_the_original_takes_are_one_finding(signature, body, kind, nodes, cause):
    converted = model(signature, body, constants=WEIGHTS)
    assert_refused_by_the_runtime(converted)
    finding = only_finding(onnxcheck.compare(chain(), converted, [FEEDS, {"x": FEEDS["x"][:2]}]))
    assert (finding.kind, finding.nodes) == (kind, nodes)
    assert cause in finding.cause


def test_the_samples_that_a_frozen_model_takes_are_still_compared():
    frozen = chain(signature="(float[2, 4] x) => (float[2, 4] y)")
    report = onnxcheck.compare(chain(), frozen, [FEEDS, {"x": FEEDS["x"][:2]}])
    assert (only_finding(report).sample, statuses(report)["y"]) == (0, "pass")


def test_indices_that_a_narrowed_input_cannot_hold():
    original, converted = (
        model(f"({kind}[2] x) => ({kind}[2] y)", "y = Neg (x)") for kind in ("int64", "int32")
    )
    assert onnxcheck.compare(original, converted, {"x": np.array([1, 2])}).verdict == "pass"
    assert only_finding(onnxcheck.compare(original, converted, {"x": np.array([1, 2**40])})).kind == "dtype"


def test_a_map_between_unlike_inputs_is_bad_input():
    original = model("(float[4] a, int64[2] b) => (float[2] y)", "y = Gather (a, b)")
    converted = model("(float[4] p, int64[2] q) => (float[2] y)", "y = Gather (p, q)")
    with pytest.raises(onnxcheck.InputError, match="another type or shape"):
        onnxcheck.compare(original, converted, names={"a": "q"})


def test_lost_outputs_are_one_finding():
    original = chain(signature="(float[n, 4] x) => (float[n, 4] y, float[n, 4] a, float[n, 4] c)")
    assert only_finding(onnxcheck.compare(original, chain())).places == [["a"], ["c"]]
    assert onnxcheck.compare(original, chain(), outputs=["y"]).verdict == "pass"


@pytest.mark.parametrize(
    ("signature", "body", "told"),
    [
        (SIGNATURE, "y = Relu (x)", []),
        ("(float[n, 4] x) => (float[unk_1, 4] y)", "y = Relu (x)", []),
        (
            "(float[8, 4] x) => (float[8, 4] y)",
            "y = Relu (x)",
            ["input 'x' is now float[8,4], and was float[n,4]: the axis n was frozen at 8", "output 'y'"],
        ),
        ("(float[n, k] x) => (float[n, 4] y)", "y = Relu (x)", ["the axis 1 is free"]),
        ("(float[batch, 4] x) => (float[batch, 4] y)", "y = Relu (x)", ["the axis n was renamed"]),
        (
            "(float[n, 4] p) => (float[n, 4] q)",
            "q = Relu (p)",
            ["'x' is now named 'p'", "'y' is now named 'q'"],
        ),
        (
            "(float[n, 4] x) => (double[n, 4] y)",
            "r = Relu (x) y = Cast <to = 11> (r)",
            ["'y' is now double[n,4], and was float[n,4]: its type"],
        ),
        (
            "(float[n, 4] x) => (float[n, 4] y, float[n, 4] z)",
            "y = Relu (x) z = Neg (x)",
            ["match none of the original's: 'z'"],
        ),
    ],
)
def test_a_changed_interface_gets_a_note(signature, body, told):
    report = onnxcheck.compare(model(SIGNATURE, "y = Relu (x)"), model(signature, body))
    notes = [note.message for note in report.notes if note.kind == "interface"]
    assert (report.verdict, len(notes)) == ("pass", len(told))
    assert all(words in note for words, note in zip(told, notes, strict=True))


def with_cache(**declared):
    signature = "(float[s, 4] new, float[p, 4] past) => (float[t, 4] y)"
    body = (
        "a = Tanh (new) b = Neg (a) all = Concat <axis = 0> (past, b) e = Exp (all) f = Sqrt (e) y = Abs (f)"
    )
    return declaring(model(signature, body), **{name: (TensorProto.FLOAT, x) for name, x in declared.items()})


CACHE = {"new": FEEDS["x"][:1], "past": FEEDS["x"]}


@pytest.mark.parametrize(
    "others", [{}, {"a": ["s", 4], "b": ["s", 4], "f": ["s", 4]}], ids=["alone", "among others"]
)
def test_a_stale_axis_name_is_blamed_on_the_node_that_it_describes(others):
    stale = with_cache(all=["s", 4], **others)
    assert_refused_by_the_runtime(stale, CACHE)
    checked = only_finding(onnxcheck.check(stale, CACHE), "both")
    compared = only_finding(onnxcheck.compare(with_cache(), stale, CACHE))
    for finding in (checked, compared):
        assert finding.nodes == ["all"]
        assert finding.cause == "the model declares 'all' as float[s,4] with s = 1, but it is float[4,4]"


def test_true_declarations_are_no_finding():
    sound = with_cache(a=["s", 4], all=["t", 4])
    assert (
        onnxcheck.check(sound, CACHE).verdict
        == onnxcheck.compare(with_cache(), sound, CACHE).verdict
        == "pass"
    )


def test_a_sample_that_the_reference_rejects_is_bad_input():
    gather = model("(float[4] x, int64[1] i) => (float[1] y)", "g = Gather (x, i) y = Neg (g)")
    with pytest.raises(onnxcheck.InputError, match="Gather node 'g'"):
        onnxcheck.check(gather, {"x": np.ones(4, np.float32), "i": np.array([9])})


def test_a_false_type_that_neither_side_loads_is_a_finding_of_check():
    mistyped = declaring(chain(), a=(TensorProto.FLOAT, ["n", 4]), b=(TensorProto.FLOAT16, ["n", 4]))
    assert_refused_by_the_runtime(mistyped)
    finding = only_finding(onnxcheck.check(mistyped, FEEDS), "both")
    assert (finding.nodes, "declares 'b' as float16" in finding.cause) == (["b"], True)


def test_a_false_shape_that_the_runtime_lets_pass():
    def shaped(shape):
        return declaring(chain(), b=(TensorProto.FLOAT, shape))

    with pytest.raises(onnx.shape_inference.InferenceError):
        onnx.checker.check_model(shaped(["n", 5]), full_check=True)
    finding = only_finding(onnxcheck.compare(chain(), shaped(["n", 5]), FEEDS))
    assert (finding.nodes, finding.cause) == (
        ["b"],
        "the model declares 'b' as float[n,5], but it is float[3,4]",
    )

    only_for_one_batch = onnxcheck.compare(chain(), shaped([1, 4]), FEEDS)
    assert only_for_one_batch.verdict == "pass"
    assert [note.nodes for note in only_for_one_batch.notes if note.kind == "declaration"] == [["b"]]
    inherited = onnxcheck.compare(shaped(["n", 5]), shaped(["n", 5]), FEEDS)
    assert (inherited.verdict, inherited.notes) == ("pass", [])


def test_a_break_in_a_renamed_model_is_not_blamed_on_all_that_follows():
    body = "p = Tanh (x) q = Times (p, w) r = Softmax <axis = 1> (q) s = Add (r, p) y = Neg (s)"
    assert only_finding(onnxcheck.compare(chain(), model(SIGNATURE, body, constants=WEIGHTS))).nodes == ["b"]


CONTROL_FLOW = """i = If <then_branch = t () => (float[4] u) { u = Abs (x) },
                          else_branch = e () => (float[4] v) { v = Neg (x) }> (c)
    y = Loop <body = b (int64 k, bool on, float[4] s) => (bool more, float[4] next) {
        more = Identity (on) next = Tanh (s) }> (three, yes, i)"""


@pytest.mark.parametrize(
    ("was", "now", "node"),
    [
        ("> (c)", "> ()", "i"),
        ("> (c)", "> (x)", "i"),
        ("(float[4] u) { u =", "(float[4] u, float[4] more_u) { more_u = Sin (x) u =", "i"),
        ("v = Neg (x)", "v = Neg <k = 1> (x)", "v"),
        ("(bool more, float[4] next)", "(bool more)", "y"),
        ("(three, yes, i)", "(x, yes, i)", "y"),
    ],
)
def test_invalid_control_flow(was, now, node):
    original, converted = (
        model("(float[4] x, bool c) => (float[4] y)", body, constants="int64 three = {3}, bool yes = {1}")
        for body in (CONTROL_FLOW, CONTROL_FLOW.replace(was, now))
    )
    feeds = {"x": FEEDS["x"][0], "c": np.array(True)}
    assert_refused_by_the_runtime(converted, feeds)
    assert only_finding(onnxcheck.compare(original, converted, feeds)).nodes == [node]


def test_a_lost_zero_point_changes_the_type_that_the_next_node_gets():
    def quantizing(inputs):
        body = f"q = QuantizeLinear ({inputs}) y = DequantizeLinear (q, s, zero)"
        return model(SIGNATURE, body, constants="float s = {0.05}, int8 zero = {0}")

    finding = only_finding(onnxcheck.compare(quantizing("x, s, zero"), quantizing("x, s"), FEEDS))
    assert "gets uint8 and int8" in finding.cause


@pytest.mark.parametrize(
    ("use", "kind"),
    [("y = Reshape (x, s)", "error"), ("t = ReduceSum (s) f = Cast <to = 1> (t) y = Div (a, f)", "value")],
)
def test_a_false_size_that_the_optimiser_folds(use, kind):
    stale = declaring(model(SIGNATURE, f"a = Tanh (x) s = Shape (a) {use}"), a=(TensorProto.FLOAT, [1, 4]))
    finding = only_finding(onnxcheck.check(stale, FEEDS))
    assert (finding.kind, finding.nodes) == (kind, ["a"])
    assert finding.cause == "the model declares 'a' as float[1,4], but it is float[3,4]"
    assert onnxcheck.check(stale, {"x": FEEDS["x"][:1]}).verdict == "pass"


def test_inputs_that_share_an_axis_only_by_name():
    body = """a = Tanh (x) b = Neg (a) c = Abs (b) r = ReduceSum (c) d = Add (z, r)
        e = Exp (z) f = Neg (e) g = Abs (f) y = Concat <axis = 0> (d, g, c)"""
    shared = model("(float[n, 4] x, float[n, 4] z) => (float[k, 4] y)", body)
    feeds = {**FEEDS, "z": FEEDS["x"][:2]}
    assert_refused_by_the_runtime(shared, feeds)
    finding = only_finding(onnxcheck.check(shared, feeds), "both")
    assert len(finding.nodes) == 1
    assert "share the axis n" in finding.cause
