import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DATA, ROOT, live_case, model, real_model, reproduce, statuses

import onnxcheck
from onnxcheck.localize.predicate import Predicate

FAULTS = sorted(
    path.parent.name
    for path in (DATA / "cases").glob("*/case.json")
    if '"culprits": []' not in path.read_text()
)
FOURTH_POWER = ROOT / "models" / "layernorm_fourth_power.onnxtxt"


def chain(length):
    ops = ["Sin", "Neg", "Cos", "Abs"]
    body = " ".join(f"t{i + 1} = {ops[i % 4]} (t{i})" for i in range(length))
    return model(f"(float[16] t0) => (float[16] t{length})", body)


@pytest.mark.parametrize("name", FAULTS)
def test_a_reproducer_fails_alone_and_passes_with_the_workaround(name, tmp_path):
    folder, case = live_case(name)
    backends = {side: case[side] for side in ("reference", "candidate")}
    [finding] = onnxcheck.check(
        folder / "model.onnx", folder / "inputs.npz", **backends, reproducers=tmp_path
    ).findings
    assert finding.remarks == []
    onnx.checker.check_model(Path(finding.reproducer, "model.onnx"))
    done = reproduce(finding.reproducer)
    assert done.returncode != 0
    assert ("FAULT" in done.stderr) == (finding.kind not in ("error", "crash"))
    assert bool(finding.workaround) == bool(case["optimizers"])
    if finding.workaround:
        assert reproduce(finding.reproducer, "--workaround").returncode == 0
        cured = onnxcheck.check(
            folder / "model.onnx", folder / "inputs.npz", candidate=finding.workaround["backend"]
        )
        assert cured.verdict == "pass"
    elif case[case["wrong_side"]].startswith(("cpu", "webgpu")):
        assert "the kernel" in finding.cause


def test_two_distant_culprits_in_200_nodes():
    report = onnxcheck.check(chain(200), candidate="faulty:node=t200,needs=t9")
    assert [finding.nodes for finding in report.findings] == [["t9", "t200"]]


def test_one_cause_in_many_places_is_one_finding_and_separate_causes_are_apart():
    report = onnxcheck.check(chain(12), candidate="faulty-opaque:op=Sin+Cos")
    places = sorted(sorted(finding.places) for finding in report.findings)
    assert places == [[["t1"], ["t5"], ["t9"]], [["t11"], ["t3"], ["t7"]]]
    assert {statuses(report)[f"t{i}"] for i in range(2, 13, 2)} == {"pass"}


def test_a_flaky_fault_is_called_flaky():
    [finding] = onnxcheck.check(chain(4), candidate="faulty:node=t3,every=3").findings
    assert finding.nodes == ["t3"]
    assert "flaky" in finding.remarks[0]


def test_a_workaround_that_came_by_chance_is_not_claimed(monkeypatch):
    answers = iter([True])
    monkeypatch.setattr(Predicate, "passes_with", lambda *_: next(answers, False))
    folder, _ = live_case("layernorm-fourth-power")
    [finding] = onnxcheck.check(folder / "model.onnx", folder / "inputs.npz").findings
    assert (finding.optimizers, finding.workaround) == ([], {})


def test_out_of_time_gives_the_best_so_far():
    [finding] = onnxcheck.check(chain(4), candidate="faulty-opaque:node=t3", shrink_budget=0).findings
    assert finding.nodes == ["t1", "t2", "t3", "t4"]
    assert "--shrink-budget" in finding.remarks[0]


def test_an_anonymous_reproducer_keeps_no_name_and_no_weight(tmp_path):
    live_case("layernorm-fourth-power")
    [finding] = onnxcheck.check(FOURTH_POWER, reproducers=tmp_path, anonymize=True).findings
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not [word for word in (b"centre", b"gain", b"batch", b"fourth") if word in stored]
    assert np.float32([1, 0.5, 2, 1.5]).tobytes() not in stored
    assert "FAULT" in reproduce(finding.reproducer).stderr


def test_hostile_names_stay_text_in_a_reproducer(tmp_path):
    proto = model("(float[4] x) => (float[4] y)", "y = Sin (x)")
    hostile = '../\'"\n```$(touch pwned)"""'
    proto.graph.node[0].name = proto.graph.node[0].output[0] = proto.graph.output[0].name = hostile
    for _ in range(2):
        [finding] = onnxcheck.check(proto, candidate="faulty:op=Sin", reproducers=tmp_path).findings
        assert finding.remarks == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["001-sin", "002-sin"]
    assert "pwned" not in Path(finding.reproducer, "reproduce.py").read_text()


def test_a_fusion_fault_in_every_layer_of_minilm(tmp_path):
    live_case("layernorm-fourth-power")
    path, feeds = real_model("minilm")
    proto = onnx.load(path)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(4), "four"))
    powers = [node for node in proto.graph.node if node.op_type == "Pow"]
    for node in powers:
        node.input[1] = "four"
    [finding] = onnxcheck.check(proto, feeds, reproducers=tmp_path).findings
    assert (finding.optimizers, len(finding.places)) == (["LayerNormFusionL2"], len(powers))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 20_000


def test_a_stored_reproducer_of_format_1_still_runs(tmp_path):
    folder = shutil.copytree(DATA / "formats" / "reproducer-1", tmp_path / "reproducer")
    assert reproduce(folder, "--workaround").returncode == 0
    assert (
        onnxcheck.check(folder / "model.onnx", folder / "test_data_set_0", candidate="cpu:opt=none").verdict
        == "pass"
    )


def test_an_anonymous_reproducer_names_a_sequence_that_it_kept(tmp_path):
    proto = model("(seq(float[2]) s) => (float[4] y)", "y = ConcatFromSequence <axis = 0> (s)")
    feeds, candidate = {"s": [np.float32([12, 34]), np.float32([56, 78])]}, "faulty:op=ConcatFromSequence"
    [finding] = onnxcheck.check(
        proto, feeds, candidate=candidate, reproducers=tmp_path, anonymize=True
    ).findings
    [kept] = onnx.load(Path(finding.reproducer) / "model.onnx").graph.input
    assert any(f"real values of {kept.name}" in remark for remark in finding.remarks)


def test_a_vocabulary_is_not_passed_off_as_anonymous(tmp_path):
    body = """y = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0,
        ngram_counts = [0], ngram_indexes = [0], pool_strings = ["secret"]> (s)"""
    proto, feeds = model("(string[2] s) => (float[1] y)", body), {"s": np.array(["secret", "b"], object)}
    candidate = "faulty:op=TfIdfVectorizer,fault=drift"
    [finding] = onnxcheck.check(
        proto, feeds, candidate=candidate, reproducers=tmp_path, anonymize=True
    ).findings
    assert (finding.reproducer, list(tmp_path.iterdir())) == (None, [])
    assert "a vocabulary cannot be anonymized" in finding.remarks[-1]
