"""Models with state run step by step, and their figures."""

import numpy as np
import onnx
import pytest
from converters import with_weight
from decoders import WORDS, four_bits, fused, greedy, spelled_out
from helpers import cli, model, run_plain, statuses, unavailable
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from scipy.special import rel_entr, softmax

import onnxcheck
from onnxcheck.align.store import Store
from onnxcheck.jobs.steps.tape import Tape

PROMPT = {"input_ids": np.array([[3, 14, 15, 9, 26]])}
FORMS = {
    "genai": fused,
    "a shared buffer": lambda: fused(buffer=True),
    "optimum": spelled_out,
    "merged": lambda: spelled_out(merged=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_decoder_gets_valid_inputs_unasked_and_its_cache_is_read(form):
    report = onnxcheck.check(FORMS[form](), reference="oracle")
    assert report.verdict == "pass" and set(statuses(report).values()) == {"pass"}
    assert report.generation.steps == 2 and report.search.trials


@pytest.mark.parametrize("form", FORMS)
def test_a_decoder_equals_itself_on_every_step(form):
    report = onnxcheck.compare(FORMS[form](), FORMS[form](), PROMPT, generate=6)
    assert (report.verdict, report.samples, report.search) == ("pass", 6, None)
    assert (report.generation.top1_agreement, report.generation.kl) == (1, 0)
    assert report.generation.first_divergence is None


@pytest.mark.parametrize(
    ("original", "converted", "node", "step"),
    [
        (spelled_out(), spelled_out(prepends=True), "present.0.value", 1),
        (spelled_out(merged=True), spelled_out(merged=True, prepends=True), "values", 1),
        (fused(), fused(window=9), "attention", 5),
        (fused(buffer=True), fused(buffer=True, window=9), "attention", 5),
        (fused(), fused(base=9e3), "attention", 0),
        (fused(), four_bits(fused(window=9)), "attention", 5),
    ],
    ids=["order", "order in a branch", "window", "window in a buffer", "rotary base", "window in four bits"],
)
def test_a_fault_in_the_cache_is_one_finding_that_names_its_step(original, converted, node, step):
    [finding] = onnxcheck.compare(original, converted, PROMPT, generate=12).findings
    assert node in finding.nodes and finding.step == step


def test_a_backends_fault_names_its_step():
    candidate = "faulty:op=Concat,fault=scale,size=0.01"
    report = onnxcheck.check(spelled_out(merged=True), PROMPT, generate=3, candidate=candidate)
    assert [finding.step for finding in report.findings] == [1]


def test_the_figures_are_those_of_each_side_on_its_own_cache():
    original, converted = fused(), four_bits(fused())
    right = greedy(original, PROMPT["input_ids"], 24)
    got = greedy(converted, PROMPT["input_ids"], 24, right.argmax(1))
    same = right.argmax(1) == got.argmax(1)
    found = onnxcheck.compare(original, converted, PROMPT, generate=24).generation
    assert (found.steps, found.top1_agreement, found.first_divergence) == (24, same.mean(), same.argmin())
    assert (
        found.kl == pytest.approx(rel_entr(softmax(right, 1), softmax(got, 1)).sum(1).mean())
        and not same.all()
    )


def test_a_gate_on_the_tokens_fails_and_has_a_remedy():
    original, converted = fused(), four_bits(fused())
    kl = onnxcheck.compare(original, converted, PROMPT, generate=8).generation.kl
    assert onnxcheck.compare(original, converted, PROMPT, generate=8, max_kl=1.01 * kl).verdict == "pass"
    report = onnxcheck.compare(original, converted, PROMPT, generate=8, max_kl=kl / 2)
    assert [finding.gate for finding in report.findings] == [f"--max-kl {kl / 2:g}"]
    mended = four_bits(fused(), nodes_to_exclude=report.remedy.nodes)
    again = onnxcheck.compare(original, mended, PROMPT, generate=8, max_kl=kl / 2)
    assert again.verdict == "pass" and again.generation.kl == pytest.approx(
        report.remedy.figures["kl"], abs=1e-4
    )


def test_the_witness_of_a_step_shows_the_fault_without_the_loop(tmp_path):
    [finding] = onnxcheck.compare(fused(), fused(window=9), PROMPT, generate=8, reproducers=tmp_path).findings
    [again] = onnxcheck.compare(fused(), fused(window=9), f"{finding.reproducer}/inputs.npz").findings
    assert again.nodes == finding.nodes and again.step is None


def test_a_prompt_is_read_and_the_text_is_shown(tmp_path):
    try:
        from tokenizers import Tokenizer, models, pre_tokenizers
    except ImportError:
        unavailable("tokenizers is not installed")
    onnx.save(fused(), tmp_path / "a.onnx")
    onnx.save(four_bits(fused()), tmp_path / "b.onnx")
    command = (
        "compare",
        "a.onnx",
        "b.onnx",
        "--prompt",
        "w3 w14 w15 w9 w26",
        "--generate",
        24,
        "--json",
        "r.json",
    )
    assert "needs a tokenizer.json" in cli(*command, cwd=tmp_path).stderr

    tokenizer = Tokenizer(models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    done, found = cli(*command, cwd=tmp_path), onnxcheck.load_report(tmp_path / "r.json").generation
    words = [
        f"w{at}" for at in (*PROMPT["input_ids"][0], *greedy(fused(), PROMPT["input_ids"], 24).argmax(1))
    ]
    assert found.text.split() == words[: 5 + found.first_divergence]
    assert found.reference_token.strip() == words[5 + found.first_divergence] != found.candidate_token.strip()
    assert f"{found.reference_token!r} on the reference" in done.stdout


def test_a_prompt_is_read_token_by_token_where_the_model_takes_only_one():
    single = spelled_out()
    for value in single.graph.input[:2]:
        value.type.tensor_type.shape.dim[1].dim_value = 1
    report = onnxcheck.check(single, PROMPT, generate=3)
    assert (report.verdict, report.samples, report.generation.steps) == ("pass", 7, 3)


def test_a_step_past_the_models_positions_is_refused():
    with pytest.raises(onnxcheck.InputError, match="cannot run step 60"):
        onnxcheck.check(spelled_out(), PROMPT, generate=100)


def recurrent(limit):
    signature = "(float[1, 4] x, float[1, 4] state) => (float[1, 4] y, float[1, 4] next)"
    body = "size = Abs(x) total = Add(size, state) next = Min(total, limit) y = Sqrt(next)"
    return model(signature, body, constants=f"float limit = {{{limit}}}")


def test_feedback_carries_the_state_over_a_stream():
    stream = [{"x": np.full((1, 4), size, "f")} for size in (1, 2, 3, 4, 5)]
    [finding] = onnxcheck.compare(recurrent(100), recurrent(8), stream, feedback={"next": "state"}).findings
    assert (finding.nodes, finding.step) == (["next"], 3)
    report = onnxcheck.check(recurrent(8), feedback={"next": "state"}, generate=5)
    assert (report.verdict, report.generation.steps, report.generation.kl) == ("pass", 5, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generate": 2}, "--feedback OUTPUT=INPUT"),
        ({"generate": 0}, "whole number"),
        ({"feedback": {"z": "state"}}, "outputs are"),
        ({"feedback": {"y": "z"}}, "no input 'z'"),
        ({"max_kl": 1}, "needs a language model"),
        ({"min_top1": 2}, "from 0 to 1"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(onnxcheck.InputError, match=message):
        onnxcheck.check(recurrent(8), **options)


def classifier():
    signature = "(float[n, 32] x) => (float[n, 32] embedding, float[n, 32] scores)"
    proto, rng = (
        model(signature, "embedding = MatMul(x, a) scores = MatMul(embedding, b)"),
        np.random.default_rng(0),
    )
    proto.graph.initializer.extend(
        numpy_helper.from_array(rng.normal(size=(32, 32)).astype("f"), x) for x in "ab"
    )
    return proto


def test_classes_and_embeddings_are_measured_over_all_samples_and_gated():
    samples = [{"x": x} for x in np.random.default_rng(1).normal(size=(3, 40, 32)).astype("f")]
    original, converted = classifier(), four_bits(classifier())
    everything = {"x": np.concatenate([sample["x"] for sample in samples])}
    (vectors, scores), (others, got) = run_plain(original, everything), run_plain(converted, everything)
    top1 = (scores.argmax(1) == got.argmax(1)).mean()
    cosines = (vectors * others).sum(1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(others, axis=1)

    report = onnxcheck.compare(original, converted, samples, min_top1=1, min_top5=0.9, min_cosine=0.5)
    of_vectors, of_scores = report.end_to_end
    assert of_vectors.min_cosine == pytest.approx(cosines.min()) and of_vectors.top1_agreement is None
    assert of_scores.top1_agreement == top1 < of_scores.top5_agreement
    assert [finding.gate for finding in report.findings] == ["--min-top1 1"]
    assert report.remedy.figures["top1_agreement"] == 1


def test_a_gate_that_has_no_figure_is_no_pass():
    total = model("(float[4] x) => (float y)", "y = ReduceSum <keepdims = 0> (x)")
    assert onnxcheck.check(total, min_cosine=0.9, search=False).verdict == "inconclusive"


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["grow", "keep", "shift"]), max_size=8))
def test_the_tape_gives_back_every_step(moves):
    steps = [np.zeros((2, 0))]
    for number, move in enumerate(moves):
        grown = np.c_[steps[-1], [number, -number]]
        steps.append({"grow": grown, "keep": steps[-1], "shift": grown[:, 1:]}[move])
    with Store() as store:
        tape = Tape(store)
        for step in steps:
            tape.append({"cache": step})
        assert all(np.array_equal(tape.read(at)["cache"], step) for at, step in enumerate(steps))
        assert len(store._items) <= moves.count("shift")


def test_a_cache_that_is_given_or_sized_gets_a_mask_to_match():
    cache = {f"past_key_values.0.{part}": np.ones((1, 2, 3, 16), "f") for part in ("key", "value")}
    for options, samples in (
        ({"inputs": PROMPT | cache}, 1),
        ({"inputs": PROMPT | cache, "generate": 3}, 3),
        ({"dims": {"past_length": 3}}, 1),
        ({"shapes": {"input_ids": [1, 2], "attention_mask": [1, 7]}}, 1),
    ):
        report = onnxcheck.check(fused(), search=False, **options)
        assert (report.verdict, report.samples) == ("pass", samples)


def test_a_hidden_state_is_not_taken_for_scores(tmp_path):
    encoder = fused()
    encoder.graph.output[0].name = encoder.graph.node[-1].output[0] = "last_hidden_state"
    onnx.save(encoder, tmp_path / "model.onnx")
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs")
    report = onnxcheck.check(tmp_path / "model.onnx", min_cosine=0.99, search=False)
    assert (report.verdict, report.generation) == ("pass", None) and report.end_to_end[0].min_cosine > 0.99


def test_an_empty_prompt_is_refused():
    with pytest.raises(onnxcheck.InputError, match="has no token"):
        onnxcheck.check(fused(), {"input_ids": np.zeros((1, 0), np.int64)}, generate=2)


STATEFUL = "(float[1, 256] x, float[1, 256] state) => (float[1, 256] y, float[1, 256] next)"
FEEDBACK = {"next": "state"}


def test_a_later_step_clears_the_few_codes_of_a_quiet_first_one():
    original = model(STATEFUL, "y = Tanh(x) next = Add(x, state)")
    body = "t = Tanh(x) q = QuantizeLinear(t, k, z) y = DequantizeLinear(q, k, z) next = Add(x, state)"
    converted = model(STATEFUL, body, constants="float k = {0.008}, int8 z = {0}")
    loud = {"x": np.random.default_rng(0).standard_normal((1, 256), np.float32)}
    quiet = {"x": loud["x"] * 0.006}
    assert onnxcheck.compare(original, converted, [quiet, loud, loud], feedback=FEEDBACK).verdict == "pass"
    assert onnxcheck.compare(original, converted, [quiet, quiet], feedback=FEEDBACK).verdict == "fail"


def test_a_candidate_that_cannot_run_on_its_own_state_is_no_pass():
    """Once it is quantised, 0.9999 becomes an index beyond the table."""
    signature = "(float[4] x, float[4] state) => (float[4] y, float[4] next)"
    original, converted = (
        model(
            signature,
            f"i = Cast <to = 7> (state) y = Gather(table, i) {rest}",
            constants="float[1] table = {3}, float k = {0.0078125}",
        )
        for rest in ("next = Abs(x)", "a = Abs(x) q = QuantizeLinear(a, k) next = DequantizeLinear(q, k)")
    )
    safe, close = ([{"x": np.float32([0.1, 0.2, 0.3, last])}] * 3 for last in (0.4, 0.9999))
    assert onnxcheck.compare(original, converted, safe, feedback=FEEDBACK).verdict == "pass"
    report = onnxcheck.compare(original, converted, close, feedback=FEEDBACK)
    assert (report.verdict, report.generation) == ("inconclusive", None)
    assert any("the loop from step 1" in line for line in report.not_checked)


def test_scores_with_nan_meet_no_gate_on_the_tokens():
    assert onnxcheck.check(fused(), PROMPT, generate=2, min_top1=0.9).verdict == "pass"
    broken = with_weight(fused(), "head", lambda x: np.where(np.arange(WORDS) == 7, np.float32("nan"), x))
    report = onnxcheck.check(broken, PROMPT, generate=2, min_top1=0.9)
    assert (report.verdict, report.generation) == ("inconclusive", None)
    assert any("scores have NaN" in line for line in report.not_checked)


def test_feedback_takes_the_batch_that_the_conversion_froze():
    original, converted = (
        model(STATEFUL.replace("[1,", f"[{batch},"), "next = Add(x, state) y = Tanh(next)") for batch in "B1"
    )
    assert onnxcheck.compare(original, converted, feedback=FEEDBACK, generate=2).verdict == "pass"


def test_feedback_follows_outputs_that_were_renamed_and_reordered():
    original = model(STATEFUL, "next = Add(x, state) y = Cos(next)")
    converted = model(STATEFUL.replace(" y", " a").replace("next", "b"), "a = Add(x, state) b = Cos(a)")
    report = onnxcheck.compare(original, converted, feedback=FEEDBACK, generate=2, min_cosine=0.99)
    assert (report.verdict, report.generation.relative_error) == ("pass", 0)


def test_an_output_is_not_fed_back_to_two_inputs(tmp_path):
    onnx.save(recurrent(8), path := tmp_path / "model.onnx")
    done = cli("check", path, "--feedback", "next=x", "--feedback", "next=state", "--generate", 2)
    assert done.returncode == 2 and "one input only" in done.stderr
