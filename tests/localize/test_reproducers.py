"""The reproducers of `compare`, and the witness in those of both jobs."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DATA, cli, model, reproduce

import onnxcheck
from onnxcheck.testing import assert_same_model

PLAIN = "(float[4, 6] x) => (float[4, 6] y)"
X = np.random.default_rng(0).standard_normal((4, 6), np.float32)
SINE = model(PLAIN, "a = Abs (x) b = Sin (a) y = Neg (b)")
COSINE = model(PLAIN, "a = Abs (x) b = Cos (a) y = Neg (b)")


def branches(then, otherwise):
    return model(
        "(float[4] x, bool c) => (float[4] y)",
        f"""a = Abs (x)
        y = If (c) <then_branch = t () => (float[4] p) {{ p = {then} (a) }},
                    else_branch = e () => (float[4] q) {{ q = {otherwise} (a) }}>""",
    )


def split(op):
    return model("(float[4, 6] x) => (seq(float) y)", f"y = SplitToSequence <axis = {op}> (x)")


def in_float16(op):
    return model(PLAIN, f"h = Cast <to = 10> (x) b = {op} (h) y = Cast <to = 1> (b)")


def channels_last(op):
    return model("(float[1, 4, 5, 3] x) => (float[1, 4, 5, 3] y)", f"y = {op} (x)")


IMAGE = model("(float[1, 3, 4, 5] x) => (float[1, 3, 4, 5] y)", "y = Sin (x)")
SHAPED = "(float[4, 6] x) => (float[n, m] y)"
WRONG = {
    "value": (SINE, COSINE),
    "NaN": (SINE, model(PLAIN, "a = Abs (x) b = Asin (a) y = Neg (b)")),
    "shape": (model(SHAPED, "y = Concat <axis = 0> (x, x)"), model(SHAPED, "y = Concat <axis = 1> (x, x)")),
    "error": (
        model(SHAPED, "y = Gather (x, i)", constants="int64[1] i = {3}"),
        model(SHAPED, "y = Gather (x, i)", constants="int64[1] i = {4}"),
    ),
    "float16": (model(PLAIN, "y = Sin (x)"), in_float16("Tanh")),
    "layout": (IMAGE, channels_last("Cos")),
    "sequence": (split(0), split(1)),
    "branches": (branches("Sin", "Cos"), branches("Cos", "Sin")),
}


def files(finding):
    return {path.name for path in Path(finding.reproducer).iterdir()}


def essence(finding):
    return finding.kind, finding.nodes, finding.message, finding.cause


@pytest.mark.parametrize("name", WRONG)
def test_a_site_gets_a_script_and_a_witness_that_show_it(name, tmp_path):
    [finding] = onnxcheck.compare(*WRONG[name], reproducers=tmp_path).findings
    assert not [remark for remark in finding.remarks if "reproducer" in remark]
    done = reproduce(finding.reproducer)
    assert done.returncode != 0
    assert ("FAULT" in done.stderr) == (name != "error")

    witness = Path(finding.reproducer, "inputs.npz")
    [again] = onnxcheck.compare(*WRONG[name], witness, reproducers=tmp_path).findings
    assert essence(again) == essence(finding)
    assert files(again) == files(finding) - {"inputs.npz"}


def test_the_two_models_hold_only_the_site(tmp_path):
    [finding] = onnxcheck.compare(SINE, COSINE, reproducers=tmp_path).findings
    for side, op in (("original", "Sin"), ("converted", "Cos")):
        path = Path(finding.reproducer, f"{side}.onnx")
        onnx.checker.check_model(path)
        assert [node.op_type for node in onnx.load(path).graph.node] == [op]
        assert onnxcheck.check(path, path.with_name(f"{side}_data")).verdict == "pass"


@pytest.mark.parametrize("name", ["value", "float16", "layout"])
def test_the_script_passes_once_the_conversion_is_repaired(name, tmp_path):
    [finding] = onnxcheck.compare(*WRONG[name], reproducers=tmp_path).findings
    proto = onnx.load(path := Path(finding.reproducer, "converted.onnx"))
    [wrong] = [node for node in proto.graph.node if node.op_type in ("Cos", "Tanh")]
    wrong.op_type = "Sin"
    onnx.save(proto, path)
    assert reproduce(finding.reproducer).returncode == 0


def test_a_right_conversion_writes_nothing(tmp_path):
    assert_same_model(SINE, SINE, reproducers=tmp_path / "repro")
    assert not (tmp_path / "repro").exists()


def test_a_fault_below_the_rounding_of_its_type_says_so(tmp_path):
    original = model(PLAIN, "y = Selu <gamma = 1.0> (x)")
    [finding] = onnxcheck.compare(
        original, in_float16("Selu <gamma = 1.00005>"), reproducers=tmp_path
    ).findings
    assert "more rounding than fault" in finding.remarks[-1]


def test_a_missed_budget_has_a_script_and_a_command_that_show_it(tmp_path):
    onnx.save(model(PLAIN, "y = Sin (x)"), tmp_path / "a b.onnx")
    onnx.save(model(PLAIN.replace("float", "float16"), "y = Sin (x)"), tmp_path / "c.onnx")
    report = onnxcheck.compare(
        tmp_path / "a b.onnx", tmp_path / "c.onnx", max_error=1e-6, reproducers=tmp_path
    )
    [finding] = report.findings
    assert "FAULT: the relative error" in reproduce(finding.reproducer).stderr
    command = shlex.split(Path(finding.reproducer, "README.md").read_text().splitlines()[-1])
    assert cli(*command[1:], "--json", tmp_path / "again.json").returncode == 1
    [again] = json.loads((tmp_path / "again.json").read_text())["findings"]
    assert again["message"] == finding.message


@pytest.mark.parametrize("inputs", [None, {"x": X}], ids=["generated", "given"])
def test_a_missing_output_gets_a_readme(inputs, tmp_path):
    original = model("(float[4, 6] x) => (float[4, 6] y, float[4, 6] z)", "y = Sin (x) z = Cos (x)")
    [finding] = onnxcheck.compare(
        original, model(PLAIN, "y = Sin (x)"), inputs, reproducers=tmp_path
    ).findings
    assert files(finding) == ({"README.md"} if inputs else {"README.md", "inputs.npz"})
    assert "lacks the output 'z'" in Path(finding.reproducer, "README.md").read_text()


def test_a_backends_fault_in_the_whole_model_gets_the_reproducer_of_check(tmp_path):
    [finding] = onnxcheck.compare(
        SINE, SINE, candidate="faulty:node=y,needs=a", reproducers=tmp_path
    ).findings
    assert len(list(tmp_path.iterdir())) == 1
    assert {"reproduce.py", "inputs.npz"} <= files(finding)
    assert not [remark for remark in finding.remarks if "reproducer" in remark]


@pytest.mark.parametrize("job", ["check", "compare"])
def test_the_witness_is_the_sample_that_fails_with_what_was_given(job, tmp_path):
    signature = "(float[4, 6] x, float[4, 6] w) => (float[4, 6] y, float[4, 6] z)"
    original = model(signature, "y = Relu (x) z = Neg (w)")

    def run(inputs, **options):
        if job == "check":
            return onnxcheck.check(original, inputs, candidate="faulty-opaque:op=Relu", **options)
        return onnxcheck.compare(
            original, model(signature, "r = Relu (x) y = Add (r, r) z = Neg (w)"), inputs, **options
        )

    [finding] = run([{"x": -np.abs(X)}, {"x": X}], reproducers=tmp_path).findings
    witness = Path(finding.reproducer, "inputs.npz")
    assert finding.sample == 1
    assert np.array_equal(np.load(witness)["x"], X)
    again = run(witness)
    assert not again.generated
    assert [essence(each) for each in again.findings] == [essence(finding)]


def test_given_inputs_are_no_witness(tmp_path):
    [finding] = onnxcheck.check(SINE, {"x": X}, candidate="faulty:op=Sin", reproducers=tmp_path).findings
    assert files(finding) == {"README.md", "model.onnx", "reproduce.py", "test_data_set_0"}


def test_an_anonymous_reproducer_has_no_witness_and_says_so(tmp_path):
    [finding] = onnxcheck.check(
        SINE, candidate="faulty:op=Sin", reproducers=tmp_path, anonymize=True
    ).findings
    assert "inputs.npz" not in files(finding)
    assert "leaves out the witness" in finding.remarks[-1]


def test_a_stored_reproducer_of_a_conversion_still_runs_and_its_witness_opens():
    folder = DATA / "formats" / "reproducer-1-conversion"
    assert "FAULT" in reproduce(folder).stderr
    original, converted = (
        model("(seq(float[2]) x) => (float[6] y)", f"a = ConcatFromSequence <axis = 0> (x) y = {op} (a)")
        for op in ("Abs", "Neg")
    )
    report = onnxcheck.compare(original, converted, folder / "inputs.npz")
    assert (report.generated, [finding.nodes for finding in report.findings]) == ([], [["y"]])


def test_a_gate_that_several_samples_missed_together_names_none_of_them(tmp_path):
    signature = "(float[1, 4] x) => (float[1, 4] logits)"
    original = model(signature, "logits = Identity (x)")
    converted = model(signature, "h = Cast <to = 10> (x) logits = Cast <to = 1> (h)")
    np.savez(clear := tmp_path / "clear.npz", x=np.float32([[1, 2, 3, 4]]))
    np.savez(tied := tmp_path / "tied.npz", x=np.float32([[1, 1.0001, 0, 0]]))

    def readme(*samples):
        report = onnxcheck.compare(original, converted, samples, min_top1=0.9, reproducers=tmp_path / "out")
        [finding] = report.findings
        return (Path(finding.reproducer) / "README.md").read_text()

    assert "tied.npz" in readme(tied)
    text = readme(clear, tied)
    assert "`INPUTS` stands for" in text and "clear.npz" not in text and "tied.npz" not in text
