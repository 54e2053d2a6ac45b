"""`compare` names what its samples left unexercised, and its search finds the faults there and no others."""

from pathlib import Path

import converters
import numpy as np
import onnx
import pytest
from helpers import model, run_plain
from latent import FAULTY, FIXED, PROVED, ROWS, SOUND, WEIGHT

from onnxcheck import compare

# Nodes on both sides that differ only in what they assume of an integer input, or of a size.
ONLY_BY_PATTERN = ("mask becomes lengths", "repeated indices overwrite", "window widened")


def notes(report, kind):
    return [note for note in report.notes if note.kind == kind]


def differ_on(models, feeds):
    """Tells whether plain ONNX Runtime gives two results for a pair, or fails on the converted model."""
    [right] = run_plain(models[0], feeds)
    try:
        [got] = run_plain(models[1], feeds)
    except Exception:
        return True
    return got.shape != right.shape or not np.array_equal(got, right)


@pytest.mark.parametrize("name", FAULTY)
def test_the_search_finds_a_fault_with_a_witness(name, tmp_path):
    case = FAULTY[name]
    [finding] = compare(*case.models(), reproducers=tmp_path).findings
    assert case.culprit in finding.nodes and finding.sample > 0
    assert finding.remarks[-1].startswith("the search found it with ")

    witness = Path(finding.reproducer) / "inputs.npz"
    feeds = {key: x.astype(object) if x.dtype.kind == "U" else x for key, x in np.load(witness).items()}
    assert differ_on(case.models(), feeds)
    [again] = compare(*case.models(), witness).findings
    assert again.nodes == finding.nodes


def test_a_faint_fault_that_stands_out_from_rounding_is_a_finding():
    """It moves the output by 5e-6, so the impact of rounding is measured."""
    pair = (
        model("(float[64] x) => (float[64] y)", "y = Min (x, top)", constants=f"float top = {{{top}}}")
        for top in (6.0, 6.00003)
    )
    [finding] = compare(*pair).findings
    assert finding.nodes == ["y"] and finding.sample > 0


@pytest.mark.parametrize("name", [x for x in FAULTY if x not in ONLY_BY_PATTERN])
def test_without_the_search_the_difference_is_named(name):
    case = FAULTY[name]
    report = compare(*case.models(), search=False)
    assert report.verdict == "pass" and report.search is None
    # A branch that only the converted model has is named in the message, since notes list the original's nodes.
    assert any(case.culprit in note.nodes or not note.nodes for note in notes(report, "unexercised"))
    assert report.not_checked


@pytest.mark.parametrize("name", PROVED)
def test_what_the_graphs_prove_harmless_is_not_named(name):
    report = compare(*PROVED[name].models(), search=False)
    assert report.verdict == "pass" and not notes(report, "unexercised")


@pytest.mark.parametrize("name", [*PROVED, *SOUND])
def test_a_sound_rewrite_passes_the_search(name):
    report = compare(*(PROVED | SOUND)[name].models())
    assert report.verdict == "pass" and report.search.finished


def test_a_difference_that_the_search_has_exercised_is_no_longer_named():
    models = SOUND["bound moved across a factor"].models()
    assert notes(compare(*models, search=False), "unexercised")
    report = compare(*models)
    assert not notes(report, "unexercised") and not report.not_checked


def test_a_difference_that_no_input_reaches_stays_named():
    [note] = notes(compare(*SOUND["Relu of a difference that is positive"].models()), "unexercised")
    assert note.nodes == ["y"] and "below 0" in note.message


def test_given_inputs_are_searched_from_only_on_request():
    models, feeds = FAULTY["truncation dropped"].models(), {"x": np.ones((1, 5, 4), np.float32)}
    report = compare(*models, feeds)
    assert report.verdict == "pass" and report.samples == 1
    assert "sizes other than B = 1, S = 5" in report.not_checked
    assert compare(*models, feeds, search=True).verdict == "fail"


def test_a_pinned_size_stays():
    report = compare(*FAULTY["truncation dropped"].models(), dims={"S": 9})
    assert report.verdict == "pass" and "sizes other than S = 9" in report.not_checked


def test_a_seed_repeats_the_search():
    def found(seed):
        [finding] = compare(*FAULTY["bound dropped, behind a layer"].models(), seed=seed).findings
        return finding.worst, finding.remarks

    assert found(3) == found(3) != found(4)


def test_a_second_fault_in_another_branch_is_found_too():
    def both(first, second):
        branches = f"""t () => (float[4,8] a) {{ a = {first}(x) }},
            else_branch = e () => (float[4,8] b) {{ b = {second}(x) }}"""
        return model("(float[4,8] x, bool c) => (float[4,8] y)", f"y = If(c) <then_branch = {branches}>")

    report = compare(both("Sin", "Exp"), both("Cos", "Abs"))
    assert [(finding.nodes, finding.sample) for finding in report.findings] == [(["a"], 0), (["b"], 1)]


def converted(convert, original, tmp_path, samples=()):
    onnx.save(original, tmp_path / "original.onnx")
    convert(tmp_path / "original.onnx", tmp_path / "converted.onnx", samples)
    return original, tmp_path / "converted.onnx"


def test_the_range_of_float16_is_a_note_with_its_scale(tmp_path):
    original = model(FIXED, "s = Mul(x, x) t = Add(s, x) y = Tanh(t)")
    feeds = {"x": np.linspace(-3, 3, 32, dtype=np.float32).reshape(4, 8)}
    report = compare(*converted(converters.float16, original, tmp_path), feeds, search=True)
    assert report.verdict == "pass"
    # (3 * 64) ** 2 fits float16, and (3 * 128) ** 2 does not.
    [note] = [note for note in notes(report, "range") if "128 times" in note.message]
    assert note.nodes == ["s"]


def test_the_range_of_codes_is_a_note_and_no_part_of_the_error(tmp_path):
    original = model(ROWS, "m = MatMul(x, w) y = Relu(m)", constants=WEIGHT)
    feeds = {"x": np.random.default_rng(0).standard_normal((64, 8), np.float32)}
    models = converted(converters.qdq, original, tmp_path, [feeds])
    report = compare(*models, feeds, search=True, max_error=0.05)
    assert report.verdict == "pass" and notes(report, "range")
    assert report.end_to_end == compare(*models, feeds).end_to_end


def halves(epsilon, limit):
    body = """m = ReduceMean(x, last) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s, last) e = Add(v, epsilon)
        r = Sqrt(e) n = Div(d, r) a = Add(n, x) y = Min(a, limit)"""
    original = model(
        ROWS, body, constants="int64[1] last = {-1}, float epsilon = {1e-8}, float limit = {30000}"
    )
    narrow = model(ROWS.replace("float", "float16"), body, constants="int64[1] last = {-1}")
    for name, number in {"epsilon": epsilon, "limit": limit}.items():
        narrow.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(number), name))
    return original, narrow


@pytest.mark.parametrize(
    ("epsilon", "limit", "culprits"), [(1e-7, 30000, []), (0, 30000, [["e"]]), (1e-7, 10000, [["y"]])]
)
def test_a_constant_that_float16_could_have_served_is_a_fault(epsilon, limit, culprits):
    assert [finding.nodes for finding in compare(*halves(epsilon, limit)).findings] == culprits


def test_a_frozen_axis_without_a_name_keeps_its_size_beside_a_free_one():
    original = model("(float[?,?] x) => (float[?,?] y)", "y = Tanh(x)")
    report = compare(original, model("(float[5,?] x) => (float[5,?] y)", "y = Tanh(x)"))
    assert report.verdict == "pass" and notes(report, "interface")
    assert report.not_checked == ["sizes other than axis 0 of x = 5"]


def test_a_difference_that_the_outputs_never_show_is_a_note():
    report = compare(*SOUND["bound lowered where a Tanh is flat"].models())
    assert [note.nodes for note in notes(report, "harmless")] == [["c"]]


def test_results_at_padding_that_the_search_made_up_do_not_count(tmp_path):
    # Padded at the start, a causal row has no token left, and its result depends on the size of the fill.
    body = """s = Shape(x) n = Gather(s, at) r = Range(zero, n, at) u = Unsqueeze(r, one) c = LessOrEqual(r, u)
        k = Cast<to = 9>(attention_mask) m = Unsqueeze(k, one) seen = And(c, m) bias = Where(seen, nil, fill)
        t = Transpose<perm = [0, 2, 1]>(x) a = MatMul(x, t) b = Add(a, bias) p = Softmax(b) y = MatMul(p, x)"""
    constants = (
        "int64 zero = {0}, int64 at = {1}, int64[1] one = {1}, float nil = {0}, float fill = {-3.4e38}"
    )
    original = model(
        "(float[B,S,8] x, int64[B,S] attention_mask) => (float[B,S,8] y)", body, constants=constants
    )
    assert compare(*converted(converters.float16, original, tmp_path)).verdict == "pass"


def test_sizes_that_follow_an_op_without_shape_inference_still_load(tmp_path):
    body = """g = Sigmoid(x) m = Mul(x, g) s = Shape(m) l = Slice(s, zero, two)
        k = Concat<axis = 0>(l, side) y = Resize(m, "", "", k)"""
    constants = "int64[1] zero = {0}, int64[1] two = {2}, int64[2] side = {8, 8}"
    original = model("(float[B,2,H,W] x) => (float[B,2,?,?] y)", body, constants=constants)
    assert compare(*converted(converters.optimized, original, tmp_path)).verdict == "pass"


def test_a_dropped_string_normalizer_is_not_taken_for_a_norm():
    original = model("(string[4] x) => (string[N] y)", 'y = StringNormalizer<locale = "C">(x)')
    report = compare(original, model("(string[4] x) => (string[4] y)", "y = Identity(x)"))
    assert report.verdict == "pass" and report.search.finished
