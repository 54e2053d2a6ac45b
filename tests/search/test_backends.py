"""The search of `check` finds a backend's faults that the first sample does not reach."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import cli, model, real_model, statuses
from latent import FAULTY, FIXED, ML, ROWS, SLICE, TOKENS, WEIGHT, tree

from onnxcheck import InputError, check, thresholds

LIMITED = "float low = {-900}, float top = {900}"
BRANCHED = FAULTY["branch in a branch"].models()[0]
FAULTS = {
    "in a branch": (BRANCHED, "node=p,fault=scale,size=1e-3", "p"),
    "at size 1": (model(ROWS, "t = Neg(x) y = Tanh(t)"), "node=t,fault=lone,size=1", "t"),
    "at an odd size": (model("(float[N] x) => (float[N] y)", "y = Neg(x)"), "node=y,fault=tail", "y"),
    "beyond a constant": (
        model(
            "(float[S,4] x) => (float[?,4] y)", "t = Neg(x) y = Slice(t, zero, limit, zero)", constants=SLICE
        ),
        "node=t,fault=lone,size=78",
        "t",
    ),
    "on large values": (model(FIXED, "y = Softplus(x)"), "node=y,fault=beyond,size=88", "y"),
    "at a bound": (
        model(FIXED, "m = MatMul(x, w) y = Clip(m, low, top)", constants=f"{WEIGHT}, {LIMITED}"),
        "node=y,fault=beyond,size=899",
        "y",
    ),
    "at a leaf": (
        model(ROWS, f"y = ai.onnx.ml.TreeEnsembleRegressor {tree()} (x)", opsets=ML),
        "node=y,fault=beyond,size=2.5",
        "y",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_search_finds_a_fault_with_a_witness(name, tmp_path):
    source, fault, culprit = FAULTS[name]
    candidate = f"faulty:{fault}"
    assert check(source, candidate=candidate, search=False).verdict == "pass"
    [finding] = check(source, candidate=candidate, reproducers=tmp_path).findings
    assert (finding.nodes, finding.wrong_side) == ([culprit], "candidate")
    [again] = check(source, Path(finding.reproducer) / "inputs.npz", candidate=candidate).findings
    assert again.nodes == [culprit]


@pytest.mark.parametrize("name", FAULTS)
def test_a_sound_backend_passes_the_search(name):
    report = check(FAULTS[name][0])
    assert report.verdict == "pass" and not report.not_checked
    assert set(statuses(report).values()) == {"pass"}


def test_the_outermost_branch_that_never_ran_is_named():
    report = check(BRANCHED, search=False)
    [note] = [note for note in report.notes if note.kind == "unexercised"]
    assert "else branch of If 'y'" in note.message and {"p", "q"} < set(note.nodes)
    assert report.not_checked == ["the else branch of If 'y'"]


def test_the_body_of_a_loop_is_reached():
    body = "step (int64 i, bool go, float[4,8] v) => (bool on, float[4,8] next) { on = Identity(go) next = Sin(v) }"
    source = model("(float[4,8] x, int64 n) => (float[4,8] y)", f'y = Loop(n, "", x) <body = {body}>')
    feeds = {"x": np.ones((4, 8), np.float32), "n": np.array(0)}
    assert check(source, feeds).not_checked == ["the body of Loop 'y'"]
    assert statuses(check(source, feeds, search=True))["next"] == "pass"


def test_a_model_with_nothing_to_aim_at_gets_no_trial():
    report = check(model(FIXED, "m = MatMul(x, w) y = Relu(m)", constants=WEIGHT))
    assert (report.samples, report.search.trials, report.search.finished) == (1, 0, True)


def test_what_the_reference_rejects_is_discarded():
    # The size of a NonZero cannot be foreseen, so only running shows that the Reshape needs all 8 elements.
    body = "n = NonZero(x) r = Reshape(n, to) f = Cast<to = 1>(r) y = Sqrt(f)"
    report = check(model("(float[N] x) => (float[?,4] y)", body, constants="int64[2] to = {-1, 4}"))
    assert report.verdict == "pass" and report.search.discarded and report.search.finished


def test_sizes_stay_within_the_memory_limit():
    body = (
        "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) m = MatMul(s, x) y = Slice(m, zero, limit, one)"
    )
    report = check(model(TOKENS, body, constants=SLICE.replace("77", "100000")))
    assert report.verdict == "pass"
    assert report.not_checked == [
        f"sizes at which the model's tensors would take more than {thresholds.SEARCH_MAX_BYTES >> 30} GiB"
    ]


def test_values_that_are_sizes_do_not_grow():
    body = """e = Exp(x) t = ReduceSum<keepdims = 0>(e) n = Cast<to = 7>(t) r = Range(zero, n, one)
        f = Cast<to = 1>(r) y = ReduceMax(f)"""
    seen = []
    source = model("(float[4,8] x) => (float[1] y)", body, constants="int64 zero = {0}, int64 one = {1}")
    report = check(source, progress=lambda stage, *_: seen.append(stage))
    assert report.verdict == "pass" and not report.search.discarded
    assert any(stage.startswith("searching") for stage in seen)


def test_a_spent_budget_is_said():
    report = check(BRANCHED, search_budget=0)
    assert report.verdict == "pass" and not report.search.finished
    assert "the rest of the search: --search-budget 0 ran out" in report.not_checked


@pytest.mark.parametrize("budget", [-1, float("nan"), float("inf")])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(InputError, match="--search-budget"):
        check(BRANCHED, search_budget=budget)


def test_fail_fast_ends_the_search():
    report = check(BRANCHED, candidate="faulty:node=p+q,fault=scale,size=1e-3", fail_fast=True)
    assert len(report.findings) == 1 and not report.search.finished


@pytest.mark.parametrize(
    ("options", "code"),
    [([], 1), (["--no-search"], 0), (["--inputs", "x.npz"], 0), (["--inputs", "x.npz", "--search"], 1)],
)
def test_the_options_turn_the_search_on_and_off(options, code, tmp_path):
    source, fault, _ = FAULTS["at size 1"]
    onnx.save(source, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=np.ones((2, 8), np.float32))
    words = ["model.onnx", "--candidate", f"faulty:{fault}", "--json", "report.json", *options]
    result = cli("check", *words, cwd=tmp_path)
    assert result.returncode == code, result.stderr
    assert ("the search found it with N = 1" in result.stdout) == bool(code)
    assert bool(json.loads((tmp_path / "report.json").read_text())["search"]) == bool(code)


def test_both_sample_rates_of_silero_are_checked():
    report = check(real_model("silero")[0], search_budget=600)
    assert report.verdict == "pass" and "unreached" not in statuses(report).values()


def test_a_trial_that_never_ends_is_discarded():
    body = """step (int64 i, bool go, float[4,8] v) => (bool on, float[4,8] next) {
        next = Add(v, v) top = ReduceMax<keepdims = 0>(next) on = Less(top, enough) }"""
    constants = "bool yes = {1}, float enough = {60}"
    report = check(
        model(FIXED, f'y = Loop("", yes, x) <body = {body}>', constants=constants), search_budget=600
    )
    assert report.verdict == "pass" and report.search.finished and report.search.discarded


def test_a_scalar_input_can_be_made_missing():
    body = "s = Mul(x, t) n = IsNaN(s) y = Where(n, x, s)"
    report = check(model("(float[2,3] x, float t) => (float[2,3] y)", body))
    assert report.verdict == "pass" and report.search.trials


def test_indices_of_four_bits_are_searched():
    body, table = "j = Cast<to = 7>(i) y = Gather(w, j)", "float[6] w = {1, 2, 3, 4, 5, 6}"
    report = check(model("(uint4[4] i) => (float[4] y)", body, constants=table, opsets='"": 21'))
    assert report.verdict == "pass" and report.search.trials


def test_splits_that_got_no_rows_count_once_for_all_samples():
    body = f"m = MatMul(x, w) y = ai.onnx.ml.TreeEnsembleRegressor {tree()} (m)"
    source = model(ROWS, body, constants=WEIGHT, opsets=ML)
    samples = [{"x": x} for x in np.random.default_rng(0).standard_normal((3, 4, 8), np.float32)]
    assert "2 splits of the trees" in check(source, samples, search=True).not_checked
