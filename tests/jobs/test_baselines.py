"""The baselines of `check` and `compare` accept what they list, under any names, and hide nothing else."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from helpers import DATA, ROOT, cli, model, statuses

import onnxcheck
from onnxcheck import InputError
from onnxcheck.graph.load import load
from onnxcheck.jobs.baseline.positions import Positions
from onnxcheck.report import html, junit, terminal
from onnxcheck.testing import assert_runs_correctly, assert_same_model

WRONG = "faulty:node=bad+bad2"
REASON = "reported to the vendor"
CNN = [ROOT / "models/tiny_cnn.onnxtxt", ROOT / "models/tiny_cnn_folded.onnxtxt"]


def layers(*names, prefix="t", seed=0, padded=False, factors=()):
    """A MatMul of each name, and a Tanh after it. `factors` scale their weights."""
    lines, weights, last = [], [], "x"
    for at, name in enumerate(names):
        data = np.random.default_rng([seed, at]).normal(size=64) / 3 * dict(factors).get(at, 1)
        weights.append(f"float[8, 8] {prefix}w{at} = {{{', '.join(f'{x:.6f}' for x in data)}}}")
        if padded:
            lines.append(f"{prefix}i{at} = Identity({last})")
            last = f"{prefix}i{at}"
        lines.append(f"{name} = MatMul({last}, {prefix}w{at})  {prefix}{at} = Tanh({name})")
        last = f"{prefix}{at}"
    return model(f"(float[4, 8] x) => (float[4, 8] {last})", " ".join(lines), constants=", ".join(weights))


def scaled(**factors):
    return layers("a", "b", "c", factors={"abc".index(name): x for name, x in factors.items()})


def check(source, candidate=WRONG, inputs=None, **options):
    return onnxcheck.check(source, inputs, candidate=candidate, **{"search": False} | options)


def compare(converted, original=None, **options):
    return onnxcheck.compare(original or scaled(), converted, **{"search": False} | options)


def edit(path, *, error=None, **fields):
    data = json.loads(path.read_text())
    for entry in data["entries"]:
        entry |= fields
        for place in entry["places"] if error else ():
            place["error"] = error
    path.write_text(json.dumps(data))


def entries(path):
    return json.loads(path.read_text())["entries"]


def stale(report):
    return [note for note in report.notes if note.kind == "stale"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "known.json"


@pytest.fixture
def known(path):
    """Accepts a fault in the second of three layers."""
    path.write_bytes((DATA / "formats/baseline-check-1.json").read_bytes())
    return path


def test_what_is_written_is_accepted(path):
    assert check(layers("a", "bad", "c"), write_baseline=path).verdict == "fail"
    edit(path, reason=REASON)
    report = assert_runs_correctly(layers("a", "bad", "c"), candidate=WRONG, baseline=path)
    assert (report.findings, stale(report)) == ([], [])
    assert [(x.nodes, x.reason) for x in report.known] == [(["bad"], REASON)]


@pytest.mark.parametrize(
    "options", [{"seed": 5}, {"shrink_budget": 0}, {"regions": "node"}, {"ops": ["MatMul"]}]
)
def test_a_new_export_is_accepted(known, options):
    export = layers("p", "bad2", "q", prefix="other", seed=1, padded=True)
    report = check(export, baseline=known, **options)
    assert (report.verdict, len(report.known), stale(report)) == ("pass", 1, [])


@pytest.mark.parametrize("budgets", [(0, 60), (60, 0)])
def test_it_does_not_matter_how_far_shrinking_got(path, budgets):
    fused = model(
        "(float[4, 2] x) => (float[4, 2] y)",
        "bad = MatMul(x, w)  y = Add(bad, b)",
        constants="float[2, 2] w = {1, 2, 3, 4}, float[2] b = {1, 2}",
    )
    [first] = check(fused, shrink_budget=budgets[0], write_baseline=path).findings
    [second] = check(fused, shrink_budget=budgets[1], baseline=path).known
    assert first.nodes != second.nodes


def test_a_further_place_fails_and_is_named(known):
    report = check(layers("a", "bad", "bad2"), baseline=known)
    assert (report.verdict, report.known) == ("fail", [])
    assert "not in the baseline: value in MatMul (bad2)" in report.findings[0].remarks


def test_a_fault_that_moved_fails_and_leaves_a_stale_entry(known):
    report = check(layers("a", "b", "bad"), baseline=known)
    assert report.verdict == "fail"
    assert [note.nodes for note in stale(report)] == [[f"value in MatMul (bad): {REASON}"]]


@pytest.mark.parametrize(
    "change", [{"kind": "special"}, {"wrong_side": "reference"}, {"candidate": "cpu"}, {"error": 0.001}]
)
def test_another_symptom_or_backend_or_a_larger_error_fails(known, change):
    edit(known, **change)
    report = check(layers("a", "bad", "c"), baseline=known)
    assert (report.verdict, report.known, stale(report)) == ("fail", [], [])


def test_a_larger_error_on_a_later_sample_and_at_a_later_place_fails(path):
    source = model("(float[4] x, float[4] z) => (float[4] a, float[4] b)", "a = Neg(x)  b = Neg(z)")
    mild, wild = np.float32([2, 1.9, 1.9, 1.9]), np.float32([9, 9, 9, 9])
    candidate, first = "faulty:op=Neg,fault=beyond,size=1.95", {"x": mild, "z": mild}
    [finding] = check(source, candidate, [first], write_baseline=path).findings
    assert len(finding.places) == 2
    edit(path, error=0.2)
    assert check(source, candidate, [first, first], baseline=path).verdict == "pass"
    [finding] = check(source, candidate, [first, {"x": mild, "z": wild}], baseline=path).findings
    assert "the error in Neg (b) was 0.2, and is now 1" in finding.remarks[0]


def test_the_search_goes_on_after_a_known_finding(path):
    def doubled(name):
        """The fault shows in `bad` on any input, and in the Exp only on a large one."""
        body = f"bad = Add(x, shift)  kept = Mul(bad, small)  a = Add(kept, far)  {name} = Exp(x)"
        return model(
            f"(float[2] x) => (float[2] a, float[2] {name})",
            body,
            constants="float[2] shift = {0, 5000}, float small = {0.001}, float far = {1000}",
        )

    candidate = f"{WRONG},fault=beyond,size=1000"
    check(doubled("b"), candidate, search=True, write_baseline=path)
    assert check(doubled("b"), candidate, search=True, baseline=path).verdict == "pass"
    assert check(doubled("bad2"), candidate, baseline=path).verdict == "pass"
    report = check(doubled("bad2"), candidate, search=True, baseline=path)
    assert ([x.nodes for x in report.known], [x.nodes for x in report.findings]) == ([["bad"]], [["bad2"]])


def test_a_fixed_entry_is_stale_only_if_its_nodes_ran(known):
    healthy = layers("a", "b", "c")
    report = check(healthy, baseline=known)
    assert (report.verdict, stale(report)[0].message) == ("pass", "entries of the baseline no longer fail")
    assert stale(check(healthy, baseline=known, ops=["Tanh"])) == []
    assert stale(check(healthy, "cpu", baseline=known)) == []
    assert stale(check(layers("a"), baseline=known))[0].message == "entries of the baseline name no node"


def test_what_only_the_search_shows_is_not_stale_without_it(path):
    source, candidate = (
        model("(float[8] x) => (float[8] y)", "y = Exp(x)"),
        "faulty:op=Exp,fault=beyond,size=1000",
    )
    assert check(source, candidate, search=True, write_baseline=path).verdict == "fail"
    assert check(source, candidate, search=True, baseline=path).verdict == "pass"
    assert stale(check(source, candidate, baseline=path)) == []


def test_an_update_keeps_reasons_and_what_did_not_run(known, tmp_path):
    new = tmp_path / "new.json"
    check(layers("a", "bad", "bad2"), baseline=known, write_baseline=new)
    assert entries(new)[0] == entries(known)[0]
    assert [(x["reason"], len(x["places"])) for x in entries(new)] == [(REASON, 1), ("", 1)]
    assert check(layers("a", "bad", "bad2"), baseline=new).verdict == "pass"
    check(layers("a", "b", "c"), baseline=known, write_baseline=new, ops=["Tanh"])
    assert entries(new) == entries(known)
    check(layers("a", "b", "c"), baseline=known, write_baseline=new)
    assert entries(new) == []
    edit(known, error=0.001)
    check(layers("a", "bad", "c"), baseline=known, write_baseline=new)
    assert [(x["reason"], x["places"][0]["error"]) for x in entries(new)] == [(REASON, 0.01)]


def test_a_known_finding_does_not_excuse_what_it_kept_from_running(known, path):
    source = layers("a", "bad", "c")
    report = check(source, baseline=known, fail_fast=True)
    assert (report.verdict, len(report.known)) == ("inconclusive", 1)
    failing = "faulty:node=bad,fault=error"
    check(source, failing, write_baseline=path)
    report = check(source, failing, baseline=path)
    assert (report.verdict, len(report.known)) == ("inconclusive", 1)
    assert "whole model" in report.next_steps[0]
    assert check(source, failing, baseline=path, ops=["MatMul"]).verdict == "pass"


def test_a_crash_on_both_sides_is_no_pass_even_for_selected_nodes(path):
    crashing = "faulty:node=bad,fault=crash"
    body = "a = Neg(x)  bad = com.microsoft.SampleOp(a)  c = Neg(bad)  y = Abs(c)"  # it has no oracle
    source = model("(float[4] x) => (float[4] y)", body, opsets='"": 20, "com.microsoft": 1')
    options = {"reference": crashing, "ops": ["Neg", "SampleOp"], "shrink_budget": 0}
    check(source, crashing, write_baseline=path, **options)
    report = check(source, crashing, baseline=path, **options)
    assert statuses(report)["c"] == "unreached"
    assert (report.verdict, report.findings) == ("inconclusive", [])


def test_a_fault_of_the_whole_model_is_accepted_and_hides_no_other(path):
    candidate = "faulty:node=bad,needs=first"
    assert check(layers("first", "b", "bad"), candidate, write_baseline=path).verdict == "fail"
    assert check(layers("first", "z", "bad", prefix="u"), candidate, baseline=path).verdict == "pass"
    assert check(layers("first", "bad", "c"), candidate, baseline=path).verdict == "fail"
    assert stale(check(layers("a", "b", "c"), candidate, baseline=path, ops=["MatMul"])) == []


def test_a_conversion(path):
    assert compare(scaled(b=1.01), write_baseline=path).verdict == "fail"
    original = layers("p", "q", "r", prefix="t", seed=2, padded=True)
    assert_same_model(original, layers("k", "l", "m", seed=2, factors={1: 1.01}), baseline=path)
    for converted in (scaled(b=1.1), scaled(c=1.01), scaled(b=1.01, c=1.01)):
        assert compare(converted, baseline=path).verdict == "fail"
    assert stale(compare(scaled(), baseline=path))


def test_a_known_site_does_not_hide_a_fault_of_the_whole_conversion(path):
    candidate = "faulty:node=bad,needs=a,size=0.5"
    compare(scaled(b=1.001), candidate=candidate, write_baseline=path)
    report = compare(layers("a", "b", "bad", factors={1: 1.001}), candidate=candidate, baseline=path)
    assert (report.verdict, len(report.known)) == ("fail", 1)


def test_a_known_site_that_turns_a_branch_is_no_pass(path):
    def branching(op):
        body = f"""m = {op} <keepdims = 0> (x)  c = Greater(m, zero)
            y = If(c) <then_branch = t () => (float[2] p) {{ p = Exp(x) }},
                       else_branch = e () => (float[2] n) {{ n = Sin(x) }}>"""
        return model("(float[2] x) => (float[2] y)", body, constants="float zero = {0}")

    pair, inputs = (branching("ReduceMin"), branching("ReduceMax")), {"x": np.float32([-1, 2])}
    assert len(compare(*pair, inputs=inputs, write_baseline=path).findings) == 1
    report = compare(*pair, inputs=inputs, baseline=path)
    assert (report.verdict, "another branch" in report.next_steps[0]) == ("inconclusive", True)


def test_a_dropped_node_is_accepted_with_its_readers(path):
    signature, readers = "(float[8] x) => (float[8] a, float[8] b)", "a = Sin({0})  b = Exp({0})"
    original, converted = (
        model(signature, "r = Relu(x) " + readers.format("r")),
        model(signature, readers.format("x")),
    )
    assert compare(converted, original, write_baseline=path).verdict == "fail"
    assert compare(converted, original, baseline=path).verdict == "pass"


@pytest.mark.parametrize("body", ["y = Neg(nothing)", "y = Reshape(x, s)"])
def test_a_broken_conversion_never_passes(path, body):
    signature = "(float[4] x) => (float[4] y)"
    original, broken = model(signature, "y = Neg(x)"), model(signature, body, constants="int64[1] s = {3}")
    compare(broken, original, write_baseline=path)
    assert compare(broken, original, baseline=path).verdict == "inconclusive"


@pytest.mark.parametrize("limit", [{"max_error": 1e-4}, {"min_cosine": 0.9999999}])
def test_a_missed_limit_is_accepted_until_it_is_missed_by_more(path, limit):
    compare(scaled(b=1.02), write_baseline=path, **limit)
    report = compare(scaled(b=1.02), baseline=path, **limit)
    assert (report.verdict, len(report.known)) == ("pass", 2)
    [finding] = compare(scaled(b=1.03), baseline=path, **limit).findings
    assert finding.gate or finding.max_error
    assert stale(compare(scaled(b=1.02), baseline=path)) == []
    assert len(stale(compare(scaled(), baseline=path, **limit))[0].nodes) == 2


def test_an_export_of_a_module(path):
    pytest.importorskip("torch")
    module, file = f"{ROOT / 'models/limiter.py'}:build", ROOT / "models/limiter.onnxtxt"
    export = onnx.parser.parse_model(file.read_text())
    weight = next(x for x in export.graph.initializer if x.name == "head.weight")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.001, weight.name))
    assert onnxcheck.compare(module, export, search=False, write_baseline=path).verdict == "fail"
    for number, node in enumerate(export.graph.node):
        node.name = f"n{number}"
    assert onnxcheck.compare(module, export, search=False, baseline=path).verdict == "pass"
    report = onnxcheck.compare(module, export, baseline=path)
    assert report.verdict == "fail", "the missing limiter shows at the same node, on larger inputs"
    assert "on inputs of the search" in report.findings[0].remarks[0]
    onnxcheck.compare(module, export, write_baseline=path)
    assert onnxcheck.compare(module, export, baseline=path).verdict == "pass"
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.05, weight.name))
    assert onnxcheck.compare(module, export, baseline=path).verdict == "fail"


def test_positions_tell_twins_apart_in_any_order_and_in_subgraphs():
    def positions(*lines):
        branches = """y = If(c) <then_branch = t () => (float[2] p) { p = Abs(d) },
                                 else_branch = e () => (float[2] n) { n = Abs(d) }>"""
        source = model("(float[2] x, bool c) => (float[2] y)", " ".join([*lines, branches]))
        found = Positions(load(source).model.graph)
        return [found.of([name]) for name in "qkdpny"]

    plain = positions("q = Neg(x)", "k = Neg(x)", "d = Sub(q, k)")
    assert len(set(plain)) == 6
    assert positions("k = Neg(x)", "q = Neg(x)", "i = Identity(q)", "d = Sub(i, k)") == plain
    assert positions("q = Neg(x)", "k = Neg(x)", "d = Sub(k, q)")[:2] == plain[1::-1]


def test_every_format_shows_the_reason_as_text(known):
    edit(known, reason="<b>[red]\x1b")
    report = check(layers("a", "bad", "c"), baseline=known)
    assert "reason: <b>[red]\\x1b" in terminal.render(report).plain
    assert b"reason: &lt;b&gt;[red]\\x1b" in html.render(report)
    suite = ElementTree.fromstring(junit.render(report))
    assert suite.findall(".//failure") == []
    assert ["<b>[red]\\x1b" in x.get("message") for x in suite.iter("skipped")] == [True, True]


def test_the_commands(path, tmp_path):
    assert cli("compare", *CNN, "--write-baseline", path).returncode == 1
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    done = cli("compare", *CNN, "--baseline", path, "--json", tmp_path / "report.json")
    assert (done.returncode, "known[value]" in done.stdout) == (0, True)
    assert len(onnxcheck.load_report(tmp_path / "report.json").known) == 1
    for command in (["check", CNN[0]], ["conformance", "--ops", "Sin"]):
        done = cli(*command, "--baseline", path)
        assert (done.returncode, "it is a baseline of" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 2, "baseline_of": "check"}', "newer release"),
        ((DATA / "formats/baseline-1.txt").read_text(), "conformance"),
        ((DATA / "formats/report-1.json").read_text(), "no baseline of check"),
        ((DATA / "formats/baseline-check-1.json").read_text().replace('"error"', '"eror"'), "eror"),
        ("{", "no baseline of check"),
    ],
    ids=["newer", "conformance", "report", "misspelt", "truncated"],
)
def test_a_file_that_is_no_baseline_of_the_job_is_refused(path, text, cause):
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        check(CNN[0], baseline=path)


def test_a_baseline_is_not_written_over_an_input_or_from_half_a_run(known, tmp_path):
    onnx.save(layers("a"), source := tmp_path / "model.onnx")
    for target in (source, known):
        with pytest.raises(InputError, match="also an input"):
            check(source, baseline=known, write_baseline=target)
    with pytest.raises(InputError, match="--fail-fast"):
        check(source, write_baseline=tmp_path / "new.json", fail_fast=True)


def test_a_fault_of_the_whole_model_is_worse_if_a_later_sample_shows_that(tmp_path):
    mild, severe = ({"x": np.float32(x)} for x in ([101] + [90] * 63, [200] * 64))
    source = model("(float[64] x) => (float[64] y)", "a = Neg (x) b = Abs (a) y = Neg (b)")
    options = {"candidate": "faulty:node=y,needs=a,fault=beyond,size=100"}
    compare(source, source, inputs=[mild], write_baseline=(path := tmp_path / "known.json"), **options)
    assert compare(source, source, inputs=[mild, mild], baseline=path, **options).verdict == "pass"
    report = compare(source, source, inputs=[mild, severe], baseline=path, **options)
    assert report.verdict == "fail" and "worse" in terminal.render(report).plain


def test_a_known_fault_that_worsens_in_a_later_step_fails(tmp_path):
    signature = "(float[256] x, float[256] state) => (float[256] y, float[256] next)"
    original, converted = (
        model(signature, "y = Add (x, c) next = Sub (x, state)", constants=f"float c = {{{c}}}")
        for c in (0.001, 0.002)
    )
    x = np.random.default_rng(0).standard_normal(256, np.float32)
    steady, fading = ([{"x": x}, {"x": x * factor}] for factor in (1, 0.15))
    options, path = {"feedback": {"next": "state"}}, tmp_path / "known.json"
    compare(converted, original, inputs=steady, write_baseline=path, **options)
    assert compare(converted, original, inputs=steady, baseline=path, **options).verdict == "pass"
    report = compare(converted, original, inputs=fading, baseline=path, **options)
    assert report.verdict == "fail" and "worse" in terminal.render(report).plain
