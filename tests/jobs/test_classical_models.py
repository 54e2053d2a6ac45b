"""Models of ai.onnx.ml, with maps at either end, go through every job."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from classical import ML, NODES, ROWS, forest, on_words
from helpers import cli, model, run_plain, statuses
from onnx import numpy_helper

import onnxcheck
from onnxcheck.align.sameness import same_settings

INPUTS = {"x": np.float32(ROWS)}


@pytest.mark.parametrize("reference", ["cpu:opt=none", "oracle"])
@pytest.mark.parametrize("make", [forest, on_words])
def test_a_healthy_model_passes(make, reference):
    report = onnxcheck.check(make(), reference=reference)
    assert (report.verdict, set(statuses(report).values())) == ("pass", {"pass"})


def test_no_rows_make_no_maps():
    report = onnxcheck.check(forest(), [INPUTS, {"x": np.zeros((0, 2), np.float32)}])
    assert report.verdict == "pass"


@pytest.mark.parametrize("side", ["reference", "candidate"])
@pytest.mark.parametrize("attribute", ["class_weights", "nodes_featureids", "classlabels_strings"])
def test_the_side_with_the_wrong_trees_is_named(attribute, side):
    backend = f"faulty:op=TreeEnsembleClassifier,fault=reverse,attribute={attribute}"
    [finding] = onnxcheck.check(forest(), INPUTS, **{side: backend}).findings
    assert (finding.nodes, finding.wrong_side) == (["top"], side)


NUMBERED = model(
    "(float[N, 3] x) => (seq(map(int64, float)) shares)",
    "scores = Softmax(x) shares = ai.onnx.ml.ZipMap <classlabels_int64s = [5, 3, 4]> (scores)",
    opsets=ML,
)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("reverse,attribute=classlabels_int64s", "value", "4 of 6 elements are wrong"),
        (
            "raise,attribute=classlabels_int64s,size=4",
            "shape",
            "the keys are [8, 3, 5], and should be [4, 3, 5]",
        ),
        ("drift", "value", "6 of 6 elements are wrong"),
    ],
)
@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_wrong_zipmap_is_a_finding(fault, kind, words, side):
    [finding] = onnxcheck.check(NUMBERED, **{side: f"faulty:op=ZipMap,fault={fault}"}).findings
    assert (finding.nodes, finding.kind, finding.wrong_side) == (["shares"], kind, side)
    assert words in finding.message


def test_the_reproducer_of_a_wrong_key_shows_it(tmp_path):
    candidate = "faulty:op=ZipMap,fault=raise,attribute=classlabels_int64s,size=4"
    [finding] = onnxcheck.check(NUMBERED, candidate=candidate, reproducers=tmp_path).findings
    done = subprocess.run(
        [sys.executable, f"{finding.reproducer}/reproduce.py"], capture_output=True, text=True, check=False
    )
    assert "FAULT: output 0 has the keys [3, 5, 8], not [3, 4, 5]" in done.stderr


def test_rounding_before_a_zipmap_is_no_finding():
    report = onnxcheck.check(NUMBERED, dims={"N": 500}, candidate="faulty:op=Softmax,fault=scale,size=1.2e-7")
    assert report.verdict == "pass"
    assert report.end_to_end[0].relative_error > 0


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_wrong_dict_vectorizer_is_a_finding(side):
    backend = "faulty:op=DictVectorizer,fault=reverse,attribute=string_vocabulary"
    [finding] = onnxcheck.check(on_words(), {"x": {"b": 1, "c": 3}}, **{side: backend}).findings
    assert (finding.nodes, finding.wrong_side) == (["row"], side)


def test_a_wrong_zipmap_does_not_hide_behind_wrong_trees():
    candidate = "faulty:op=TreeEnsembleClassifier+ZipMap,fault=reverse,attribute=classlabels_strings"
    findings = onnxcheck.check(forest(), INPUTS, candidate=candidate).findings
    assert sorted(finding.nodes for finding in findings) == [["shares"], ["top"]]


def test_trees_are_not_passed_off_as_anonymous(tmp_path):
    candidate = "faulty:op=TreeEnsembleClassifier,fault=reverse,attribute=class_weights"
    [finding] = onnxcheck.check(
        forest(), INPUTS, candidate=candidate, reproducers=tmp_path, anonymize=True
    ).findings
    assert (finding.reproducer, list(tmp_path.iterdir())) == (None, [])
    assert "cannot be anonymized" in finding.remarks[-1]


@pytest.mark.parametrize(("make", "feeds"), [(forest, INPUTS), (on_words, {"x": {"a": 1.0, "c": 3.0}})])
def test_an_instrumented_model_keeps_its_maps(make, feeds, tmp_path):
    right = run_plain(make(), feeds)[0]
    path = tmp_path / "checked.onnx"
    ir.save(onnxcheck.rewrite(make()), path)
    saved = onnx.load(path).graph
    assert (saved.input[0].type, saved.output[0].type) == (
        make().graph.input[0].type,
        make().graph.output[0].type,
    )
    assert run_plain(path, feeds, custom_ops=True)[0] == right
    report, [outputs] = onnxcheck.run(path, feeds)
    assert (report.verdict, next(iter(outputs.values()))) == ("pass", right)


def test_maps_are_saved_as_a_column_for_each_key(tmp_path):
    onnxcheck.rewrite(forest(), tmp_path / "checked.onnx")
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    done = cli("run", "checked.onnx", "--inputs", "inputs.npz", "--output", "out.npz", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    saved = np.load(tmp_path / "out.npz")
    assert list(saved) == ["shares/no", "shares/yes", "label"]
    np.testing.assert_allclose(saved["shares/yes"], [0.3, 0.65, 0.15, 0.95], 1e-6)


def test_a_map_is_read_from_files(tmp_path):
    np.savez(tmp_path / "x.npz", **{"x/a": 1.0, "x/c": 3})
    (tmp_path / "x.pb").write_bytes(numpy_helper.from_dict({"a": 1.0, "c": 3.0}).SerializeToString())
    checked = onnxcheck.rewrite(on_words())
    for name in ("x.npz", "x.pb"):
        assert onnxcheck.run(checked, tmp_path / name).outputs[0]["y"].item() == -0.5


CAST = model(
    "(map(int64, float) x) => (float[1, 3] y)",
    "row = ai.onnx.ml.CastMap(x) y = Add(row, bias)",
    constants="float[3] bias = {1, 2, 3}",
    opsets=ML,
)


def test_a_dense_map_is_generated_and_given_by_integer_keys():
    assert onnxcheck.check(CAST).verdict == "pass"
    [outputs] = onnxcheck.run(onnxcheck.rewrite(CAST), {"x": {"7": 0.5, 2: 1, np.int64(4): 2.0}}).outputs
    assert outputs["y"].tolist() == [[2, 4, 3.5]]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.ones(3), "is a map"),
        ({}, "at least one key"),
        ({"a": 1.0}, "takes integers"),
        ({1: 1.0, "1": 2.0}, "a key twice"),
        ({1: "text"}, "takes float32"),
        ({1: [1.0, 2.0]}, "has shape"),
    ],
)
def test_a_bad_map_is_refused_by_name(given, words):
    with pytest.raises(onnxcheck.InputError, match=f"input 'x'.*{words}"):
        onnxcheck.check(CAST, {"x": given})


def test_a_map_that_no_runtime_can_be_fed_is_refused():
    body = 'y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a"]> (x)'
    with pytest.raises(onnxcheck.InputError, match="only maps of float32"):
        onnxcheck.check(model("(map(string, int64) x) => (int64[1, 1] y)", body, opsets=ML))


@pytest.mark.parametrize("make", [forest, on_words])
def test_a_copy_compares_equal(make):
    assert onnxcheck.compare(make(), make()).verdict == "pass"
    assert onnxcheck.compare(make(), make(), candidate="cpu:opt=basic").verdict == "pass"


def with_nodes(*changes):
    nodes = NODES
    for was, now in zip(changes[::2], changes[1::2], strict=True):
        nodes = nodes.replace(was, now)
    return forest(nodes=nodes)


@pytest.mark.parametrize(
    ("converted", "node", "cause"),
    [
        (
            with_nodes("2.0", "3.5"),
            "top",
            "at node 2 of tree 1, the test is x[0] <= 3.5, and was x[0] <= 2.0",
        ),
        (  # the first change sends no row another way
            with_nodes("0.5", "0.75", "2.0", "3.5"),
            "top",
            "at node 2 of tree 1, the test is x[0] <= 3.5, and was x[0] <= 2.0",
        ),
        (
            with_nodes("nodes_featureids = [0,", "nodes_featureids = [1,"),
            "top",
            "at node 0 of tree 0, the test is x[1] <= 0.5, and was x[0] <= 0.5",
        ),
        (
            forest([0.1, 0.45, 0.2, 0.0501, 0.5]),
            "top",
            "at node 3 of tree 1, the weight for column 0 is 0.0501, and was 0.05",
        ),
        (
            forest(keys='"yes", "no"'),
            "shares",
            "ZipMap's classlabels_strings is ['yes', 'no'], and was ['no', 'yes']",
        ),
        (
            forest(keys='"no", "Yes"'),
            "shares",
            "ZipMap's classlabels_strings is ['no', 'Yes'], and was ['no', 'yes']",
        ),
    ],
)
def test_compare_names_what_changed(converted, node, cause):
    [finding] = onnxcheck.compare(forest(), converted, INPUTS).findings
    assert (finding.nodes, finding.wrong_side, finding.cause) == ([node], "candidate", cause)


def test_compare_names_one_number_of_a_long_attribute():
    def linear(weights):
        body = f"y = ai.onnx.ml.LinearRegressor <coefficients = {weights}> (x)"
        return model("(float[N, 50] x) => (float[N, 1] y)", body, opsets=ML)

    [finding] = onnxcheck.compare(linear([0.5] * 50), linear([0.5] * 49 + [0.6])).findings
    assert finding.cause == "LinearRegressor's coefficients is 0.6 at [49], and was 0.5"


def test_nan_in_an_attribute_is_no_change():
    def imputer(value):
        body = f"y = ai.onnx.ml.Imputer <imputed_value_floats = [{value}], replaced_value_float = nan> (x)"
        return model("(float[N, 1] x) => (float[N, 1] y)", body, opsets=ML)

    assert same_settings(*(ir.from_proto(imputer(1.5)).graph[0] for _ in range(2)))
    [finding] = onnxcheck.compare(imputer(1.5), imputer(2.5), {"x": [[np.nan]]}).findings
    assert finding.cause == "Imputer's imputed_value_floats is 2.5, and was 1.5"


def test_a_scaler_may_be_spelled_out_with_its_scale_distributed():
    def spelled(shift):
        constants = f"float s = {{0.7}}, float b = {{{shift}}}"
        return model(signature, "t = Mul(x, s) y = Sub(t, b)", constants=constants, opsets=ML)

    signature = "(float[500, 1] x) => (float[500, 1] y)"
    scaler = model(signature, "y = ai.onnx.ml.Scaler <offset = [0.3], scale = [0.7]> (x)", opsets=ML)
    assert [onnxcheck.compare(scaler, spelled(shift)).verdict for shift in (0.21, 0.2101)] == ["pass", "fail"]


def test_a_threshold_that_moves_no_row_is_no_finding():
    assert onnxcheck.compare(forest(), with_nodes("0.5", "0.75"), INPUTS).findings == []


def test_conformance_passes_the_healthy_ops_and_fails_a_damaged_one():
    ops = ["ArrayFeatureExtractor", "Binarizer", "CastMap", "CategoryMapper", "DictVectorizer", "Imputer"]
    ops += ["LinearClassifier", "OneHotEncoder", "SVMClassifier", "Scaler", "ZipMap"]
    healthy = onnxcheck.conformance(ops=ops, types=["float32", "string"])
    assert healthy.findings == []
    assert {case.op_type for case in healthy.cases if case.status == "pass"} == set(ops)
    damaged = onnxcheck.conformance(candidate="faulty:op=ZipMap,fault=drift", cases=["*ZipMap*plain*"])
    assert {case.status for case in damaged.cases} == {"fail"}
