"""All jobs mean the same by a pass. Each test has a run that is not one, and mostly its twin that is."""

import numpy as np
import onnx
import pytest
from helpers import DATA, ROOT, cli, live_case, model, need_backend, real_model, statuses
from onnx import numpy_helper

import onnxcheck
from onnxcheck import thresholds
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.judgement import Judgement
from onnxcheck.report import html, junit, terminal

CASES = sorted(path.name for path in (DATA / "cases").iterdir())
TIGHT = model("(float[8] x) => (float[8] y)", "a = Exp (x) b = Sqrt (a) c = Reciprocal (b) y = Neg (c)")


def compare_with_itself(source, *arguments, **options):
    return onnxcheck.compare(source, source, *arguments, **options)


both_jobs = pytest.mark.parametrize("job", [onnxcheck.check, compare_with_itself])


def chain(*ops):
    """ONNX Runtime's SampleOp, which copies its input, has no oracle."""
    body = " ".join(
        f"t{i + 1} = {'com.microsoft.' * (op == 'SampleOp')}{op} (t{i})" for i, op in enumerate(ops)
    )
    return model(f"(float[2, 4] t0) => (float[2, 4] t{len(ops)})", body, opsets='"": 20, "com.microsoft": 1')


def assert_inconclusive(report, advice):
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert any(advice in step for step in report.next_steps), report.next_steps


@pytest.mark.parametrize("name", CASES)
def test_compare_of_a_model_with_itself_finds_what_check_finds(name):
    folder, case = live_case(name)
    backends = {side: case[side] for side in ("reference", "candidate")}
    report = compare_with_itself(folder / "model.onnx", folder / "inputs.npz", **backends)
    assert report.verdict == ("fail" if case["culprits"] else "pass")
    for finding in report.findings:
        assert set(finding.nodes) & set(case["culprits"])
        assert set(finding.optimizers) & set(case["optimizers"]) or not finding.optimizers


def test_compare_names_a_faulty_fusion_under_the_originals_names():
    live_case("layernorm-fourth-power")
    original = onnx.parser.parse_model((ROOT / "models/layernorm_fourth_power.onnxtxt").read_text())
    renamed = onnx.compose.add_prefix(original, "new_", rename_inputs=False, rename_outputs=False)
    [finding] = onnxcheck.compare(original, renamed, candidate="cpu").findings
    assert (finding.optimizers, finding.nodes[0], finding.nodes[-1]) == (
        ["LayerNormFusionL1"],
        "mean",
        "shift",
    )
    assert "new_mean" in finding.remarks[0]


def test_compare_finds_a_faulty_fusion_in_a_model_too_large_for_the_oracle():
    live_case("layernorm-fourth-power")
    path, feeds = real_model("minilm")
    proto = onnx.load(path)
    proto.graph.initializer.append(numpy_helper.from_array(np.float32(4), "four"))
    power = [node for node in proto.graph.node if node.op_type == "Pow"][5]
    power.input[1] = "four"
    [finding] = compare_with_itself(proto, feeds, candidate="cpu").findings
    assert power.name in finding.nodes


@both_jobs
@pytest.mark.parametrize("size", [0.5, 1e-4])
def test_a_fault_that_only_the_whole_model_shows_is_found(job, size):
    report = job(TIGHT, candidate=f"faulty:node=y,needs=a,size={size}")
    assert [(x.nodes, x.wrong_side) for x in report.findings] == [(["a", "y"], "candidate")]
    assert report.end_to_end[0].relative_error == pytest.approx(size, rel=0.01)


@both_jobs
def test_a_random_op_does_not_hide_a_fault_of_the_whole_model(job):
    body = "r = RandomNormalLike (x) a = Exp (x) s = Add (a, r) y = Neg (s)"
    noisy = model("(float[8] x) => (float[8] y)", body)
    assert job(noisy, candidate="faulty").verdict == "pass"
    assert job(noisy, candidate="faulty:node=y,needs=a").verdict == "fail"


@both_jobs
def test_a_fault_that_needs_several_threads_is_named_as_that(job):
    [finding] = job(TIGHT, candidate="faulty:node=b,split=1").findings
    assert "split among threads" in finding.cause


def test_a_wrong_site_is_not_harmless_because_others_err_more(monkeypatch):
    """The int8 sites fill the ranking, so only the float16 site's own fault gets its impact measured."""
    monkeypatch.setattr(thresholds, "MAX_RANKED_SITES", 4)
    quantised = "q{i} = QuantizeLinear (n{i}, scale, zero) t{j} = DequantizeLinear (q{i}, scale, zero)"
    before = " ".join(f"t{i + 1} = Neg (t{i})" for i in range(8))
    after = " ".join(f"n{i} = Neg (t{i}) " + quantised.format(i=i, j=i + 1) for i in range(8))
    signature = "(float[256] t0, float[256] x) => (float[256] t8, float[256] y)"
    weight = np.random.default_rng(0).normal(size=256)

    def with_weight(proto, values):
        proto.graph.initializer.append(numpy_helper.from_array(values, "w"))
        return proto

    def converted(factor):
        body = f"{after} h = Cast <to = 10> (x) m = Mul (h, w) y = Cast <to = 1> (m)"
        proto = model(signature, body, constants="float scale = {0.04}, int8 zero = {0}")
        return with_weight(proto, (weight * factor).astype(np.float16))

    original = with_weight(model(signature, f"{before} y = Mul (x, w)"), weight.astype(np.float32))
    sound = onnxcheck.compare(original, converted(1))
    assert sound.verdict == "pass"
    assert any("the impact of" in line for line in sound.not_checked)
    report = onnxcheck.compare(original, converted(1.004))
    assert [finding.nodes for finding in report.findings] == [["y"]]
    assert not [note for note in report.notes if note.kind == "harmless"]


def test_a_cost_that_no_output_shows_is_harmless_and_another_function_is_not():
    def ending_in_a_sign(factor):
        body = "h = Cast <to = 10> (x) m = Mul (h, w) y = Sign (m)"
        proto = model("(float[64] x) => (float16[64] y)", body)
        proto.graph.initializer.append(numpy_helper.from_array(np.float16([factor]), "w"))
        return proto

    original = model(
        "(float[64] x) => (float[64] y)", "m = Mul (x, w) y = Sign (m)", constants="float[1] w = {11000}"
    )
    clamped = onnxcheck.compare(original, ending_in_a_sign(10000), search=False)
    notes = [(x.kind, x.nodes) for x in clamped.notes if x.kind != "interface"]
    assert (clamped.verdict, notes) == ("pass", [("harmless", ["m"])])
    assert [x.nodes for x in onnxcheck.compare(original, ending_in_a_sign(12000)).findings] == [["m"]]


@both_jobs
@pytest.mark.parametrize("judged", [1, 30])
def test_a_difference_that_nothing_could_judge_is_no_pass(job, judged):
    proto = chain("Tanh", *["Neg"] * (judged - 1), *["SampleOp"] * 20)
    assert job(proto, candidate="faulty").verdict == "pass"
    report = job(proto, candidate="faulty:op=SampleOp,fault=peak,size=9e-3")
    assert_inconclusive(report, "the sides differ in 20 nodes")
    assert list(statuses(report).values()).count("unjudged") == 20
    assert job(proto, candidate="faulty:op=SampleOp,fault=peak,size=9e-3", rtol=0.02).verdict == "pass"


@both_jobs
def test_a_difference_as_small_as_rounding_needs_no_oracle(job):
    assert job(chain("SampleOp"), candidate="faulty:op=SampleOp,size=6e-8").verdict == "pass"


@pytest.mark.parametrize(("judged", "verdict"), [(1, "inconclusive"), (2, "inconclusive"), (3, "pass")])
def test_a_pass_needs_half_of_the_nodes(judged, verdict):
    report = onnxcheck.check(chain(*["Neg"] * judged, *["SampleOp"] * 3), reference="oracle")
    assert report.verdict == verdict
    assert bool(report.next_steps) == (verdict == "inconclusive")


@both_jobs
def test_nodes_that_fell_back_count_against_a_pass(job):
    body = "a = Exp (x) b = Sqrt (a) y = Neg (b) g = Exp (f)"
    mixed = model("(double[4] x, float[4] f) => (double[4] y, float[4] g)", body)
    assert_inconclusive(job(mixed, candidate=need_backend("webgpu")), "1 of 4 nodes were judged")


def test_nodes_that_were_not_asked_for_do_not_count():
    report = onnxcheck.check(TIGHT, nodes=["b"])
    assert (report.verdict, list(statuses(report).values()).count("skipped")) == ("pass", 3)


def test_a_sweep_needs_half_of_its_cases():
    supported, declined = ["Sin-22/float32/plain.0"], ["Sin-22/bfloat16/*"]
    if onnxcheck.conformance(cases=declined).verdict == "pass":
        pytest.skip("the runtime has gained this kernel")
    assert_inconclusive(onnxcheck.conformance(cases=supported + declined), "--types")
    assert onnxcheck.conformance(cases=supported).verdict == "pass"


def test_a_model_that_neither_side_can_run_is_no_pass():
    """The declared length of `longer` is wrong, which shows only when a run of the whole reuses a buffer."""
    body = "a = Neg (x) b = Abs (a) longer = Concat <axis = 0> (b, b) y = Relu (longer)"
    stale = model("(float[n] x) => (float[m] y)", body)
    stale.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n"])
        for name in ("a", "b", "longer")
    )
    [finding] = onnxcheck.check(stale).findings
    assert (finding.nodes, finding.wrong_side) == (["longer"], "both")
    report = compare_with_itself(stale)
    assert_inconclusive(report, "not together")
    assert "neither side can run" in report.not_checked[0]


@both_jobs
def test_a_model_that_the_candidate_declines_is_no_pass(job):
    body = "g = com.microsoft.QuickGelu (x) a = Sin (g) b = Cos (a) y = Neg (b)"
    proto = model("(float[4] x) => (float[4] y)", body, opsets='"": 20, "com.microsoft": 1')
    assert_inconclusive(job(proto, candidate="onnx-reference"), "the candidate cannot run the model")


def test_a_site_too_large_to_align_is_no_pass():
    def scaled(first, factor):
        """The two models agree only at their ends."""
        steps = " ".join(f"{first}{i + 1} = Neg ({first}{i})" for i in range(100))
        body = f"{first}0 = Mul (x, up) {steps} y = Mul ({first}100, down)"
        return model("(float[64] x) => (float[64] y)", body, constants=factor)

    original = scaled("s", "float up = {2}, float down = {0.5}")
    assert (
        onnxcheck.compare(original, model("(float[64] x) => (float[64] y)", "y = Identity (x)")).verdict
        == "pass"
    )
    nearly = model("(float[64] x) => (float[64] y)", "y = Mul (x, k)", constants="float k = {1.001}")
    report = onnxcheck.compare(original, nearly)
    assert_inconclusive(report, "share no tensor")
    assert "not aligned" in report.nodes[0].reason


@pytest.mark.parametrize(
    ("job", "stage", "at"), [(onnxcheck.check, "regions", 9), (compare_with_itself, "samples", 2)]
)
def test_an_interrupted_run_counts_the_samples_that_it_finished(job, stage, at):
    def interrupt(now, done, total):
        if (now, done) == (stage, at):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        job(TIGHT, [{"x": np.full(8, i + 1, np.float32)} for i in range(5)], progress=interrupt)
    assert caught.value.report.samples == 2
    assert_inconclusive(caught.value.report, "let it finish")


def test_every_format_says_what_to_do_next(tmp_path):
    onnx.save(chain("SampleOp"), tmp_path / "m.onnx")
    done = cli(
        "check",
        "m.onnx",
        "--candidate",
        "faulty:op=SampleOp,fault=peak,size=9e-3",
        "--json",
        "r.json",
        cwd=tmp_path,
    )
    report = onnxcheck.load_report(tmp_path / "r.json")
    [step] = report.next_steps
    assert (done.returncode, done.stdout.splitlines()[-2]) == (3, f"next: {step}")
    for text in (terminal.render(report).plain, html.render(report).decode(), junit.render(report).decode()):
        assert step in text


@pytest.mark.parametrize(
    "mask",
    [
        "m = Where (keep, s, minus_infinity)",
        "bias = Where (keep, zero, minus_infinity) m = Add (s, bias)",
        "bias = Where (keep, zero, lowest) twice = Add (bias, bias) m = Add (s, twice)",
        "ones = Cast <to = 1> (keep) bias = Log (ones) m = Add (s, bias)",
    ],
)
def test_the_infinities_of_a_causal_mask_are_no_note_and_hide_no_other(mask):
    def attention(ending):
        constants = "float zero = {0}, float lowest = {-3e38}, float large = {3e38}"
        body = f"keep = Trilu <upper = 0> (all) s = MatMul (x, x) {mask} p = Softmax (m) {ending}"
        proto = model("(float[4, 4] x) => (float[4, 4] y)", body, constants=constants)
        weights = {"all": np.ones((4, 4), bool), "minus_infinity": np.float32(-np.inf)}
        proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
        return proto

    healthy = onnxcheck.check(attention("y = MatMul (p, x)"))
    assert (healthy.verdict, healthy.notes) == ("pass", [])
    overflowing = onnxcheck.check(attention("h = Mul (p, large) over = Add (h, h) y = Tanh (over)"))
    assert [note.nodes for note in overflowing.notes if note.kind == "non-finite"] == [["over"]]


@both_jobs
@pytest.mark.parametrize(("ending", "verdict"), [("y = Add (z, x)", "pass"), ("y = Reciprocal (z)", "fail")])
def test_the_sign_of_a_zero_matters_only_if_it_changes_an_output(job, ending, verdict):
    proto = model("(float[4] x, float[4] k) => (float[4] y)", f"z = Mul (x, k) {ending}")
    feeds = {"x": np.float32([-1, 2, 3, 4]), "k": np.float32([0, 1, 1, 1])}
    report = job(proto, feeds, candidate="faulty:node=z,fault=unsigned_zero")
    assert report.verdict == verdict
    assert [finding.nodes for finding in report.findings] == [["z"]] * (verdict == "fail")
    assert not [note for note in report.notes if note.kind == "zero-sign"]


RANDOM_LOOP = model(
    "(float[4] x) => (float[4] y)",
    """e = Exp (x) t = Tanh (e) y = Loop (n, "", t) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
        d = Identity (c) r = RandomNormalLike (v) w = Add (v, r) }>""",
    constants="int64 n = {3}",
)


@both_jobs
def test_a_loop_that_draws_is_no_pass(job):
    report = job(RANDOM_LOOP)
    assert (report.verdict, len(report.next_steps)) == ("inconclusive", 1)


def test_a_selection_asks_for_neither_random_ops_nor_the_whole_model():
    assert onnxcheck.check(RANDOM_LOOP, nodes=["*"]).verdict == "pass"
    noisy = model(
        "(float[4] x) => (float[4] y)", "r = RandomNormalLike (x) s = RandomUniformLike (x) y = Add (r, s)"
    )
    assert (onnxcheck.check(noisy).verdict, onnxcheck.check(noisy, nodes=["y"]).verdict) == (
        "inconclusive",
        "pass",
    )


def test_trivial_results_count_against_a_pass_only_if_the_outputs_are_trivial_too():
    zeros = "e = Exp (x) z = Sub (e, e) a = Neg (z) b = Abs (a) c = Relu (b)"
    masked, dead = (
        model("(float[4] x) => (float[4] y)", f"{zeros} y = {op} (c, x)") for op in ("Add", "Mul")
    )
    assert onnxcheck.check(masked).verdict == "pass"
    assert_inconclusive(onnxcheck.check(dead), "1 of 6 nodes were judged")


def test_a_float16_original_is_right_wherever_its_trace_is_cut():
    original, swapped = (
        model(
            "(float16[4, 64] x, float16[4, 64] w) => (float16[4, 64] y)",
            f"m = Mul (x, w) y = Add ({operands})",
        )
        for operands in ("m, x", "x, m")
    )
    assert onnxcheck.compare(original, swapped).verdict == "pass"
    report = compare_with_itself(original, candidate="cpu")
    assert (report.verdict, report.end_to_end[0].relative_error) == ("pass", 0)


def test_a_backend_on_both_sides_does_not_vouch_for_the_converted_model():
    original, renamed = (model("(float[8] x) => (float[8] y)", f"{x} = Tanh (x) y = Exp ({x})") for x in "ba")
    backend = "faulty:node=y,needs=a,size=0.5"
    assert onnxcheck.compare(original, renamed, reference=backend, candidate=backend).verdict == "fail"


def test_an_overflow_in_a_masked_row_excuses_nothing_in_the_others():
    signature = "(float[2, 8] x, int64[2] mask) => (float[2, 8] y)"
    original = model(signature, "m = Mul (x, x) a = Abs (m) y = Neg (a)")
    narrow = model(
        signature, "h = Cast <to = 10> (x) p = Mul (h, h) m = Cast <to = 1> (p) a = Abs (m) y = Neg (a)"
    )
    feeds = {"x": np.float32([np.linspace(1, 2, 8), [300] * 8]), "mask": np.array([1, 0])}
    assert onnxcheck.compare(original, narrow, feeds, mask="mask", candidate="faulty").verdict == "pass"
    damaged = onnxcheck.compare(
        original, narrow, feeds, mask="mask", candidate="faulty:node=y,needs=a,size=0.5"
    )
    assert damaged.verdict == "fail"


@both_jobs
def test_tolerances_hold_for_a_whole_model_of_any_size(job):
    long, backend = chain(*["Neg"] * 60), "faulty:node=t60,needs=t1,size=1e-4"
    assert job(long, candidate=backend, atol=0.1).verdict == "pass"


@pytest.mark.parametrize(("helper", "verdict"), [("Shape (x)", "pass"), ("ArgMax (x)", "inconclusive")])
def test_lengths_that_fall_back_do_not_count_against_a_pass(helper, verdict):
    body = f"a = {helper} b = {helper} c = {helper} d = Add (a, b) e = Add (d, c) y = Expand (x, e)"
    loaded = load(model("(float[1] x) => (float[3] y)", body))
    infer(loaded.model)
    ledger = Ledger(loaded)
    ledger.record(list("abcdey"), Judgement(fallback=frozenset("abcde")))
    assert ledger.decide([]).verdict == verdict
