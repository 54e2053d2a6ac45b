"""Races are found and blamed on threads, and results that may depend on the order of writes stay quiet."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import live_case, model, need_backend

import onnxcheck
from onnxcheck import thresholds
from onnxcheck.backends.worker import Worker
from onnxcheck.errors import InputError
from onnxcheck.graph.load import load
from onnxcheck.graph.shared_writes import shared_writes
from onnxcheck.judge.races import BRIEF, THOROUGH
from onnxcheck.localize.predicate import Predicate

RNG = np.random.default_rng(0)
SCATTER = "(float[8, 16] x, int64[n, 1] i, float[n, 16] u) => (float[8, 16] y)"
ADDING = model(SCATTER, 'a = Abs (u) s = ScatterND <reduction = "add"> (x, i, a) y = Neg (s)')
RARE = "faulty:op=ScatterND,split=150"


def feeds(rows=64, *, distinct=False):
    indices = np.arange(rows) if distinct else RNG.integers(8, size=rows)
    return {"x": np.zeros((8, 16), "f"), "i": indices[:, None], "u": RNG.random((rows, 16), "f")}


def compare_with_itself(proto, inputs=None, **options):
    return onnxcheck.compare(proto, proto, inputs, **options)


both_jobs = pytest.mark.parametrize("job", [onnxcheck.check, compare_with_itself])


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """Leaves the number of runs to end a search, so that no test depends on the machine's speed."""
    monkeypatch.setattr("onnxcheck.judge.races.BRIEF", BRIEF._replace(seconds=60))
    for module in ("judge.races", "localize.explain"):
        monkeypatch.setattr(f"onnxcheck.{module}.THOROUGH", THOROUGH._replace(seconds=60))


@pytest.fixture
def repeats(monkeypatch):
    """The numbers of runs that were asked for as repeats."""
    asked, start = [], Worker.start

    def spy(worker, job):
        asked.extend([job.repeats.runs] if job.repeats else [])
        return start(worker, job)

    monkeypatch.setattr(Worker, "start", spy)
    return asked


@both_jobs
def test_a_rare_race_is_one_finding_with_a_workaround_and_a_reproducer(job, tmp_path):
    [finding] = job(ADDING, feeds(), candidate=RARE, reproducers=tmp_path).findings
    assert (finding.nodes, finding.wrong_side, finding.optimizers) == (["s"], "candidate", [])
    assert "a race between threads" in finding.cause
    assert not [remark for remark in finding.remarks if "reproducer" in remark]
    assert job(ADDING, feeds(), candidate=finding.workaround["backend"]).verdict == "pass"
    script = Path(finding.reproducer, "reproduce.py")
    assert run_script(script).returncode == 1
    assert run_script(script, "--workaround").returncode == 0


def run_script(script, *options):
    """The faulty backend needs onnxcheck, which `reproduce` hides."""
    return subprocess.run([sys.executable, script, *options], capture_output=True, check=False)


@both_jobs
def test_a_race_that_the_whole_model_has_too_is_still_one_finding(job):
    for period in (2, 3):
        assert len(job(ADDING, feeds(), candidate=f"faulty:op=ScatterND,split={period}").findings) == 1


def test_a_race_in_every_layer_is_one_finding():
    body = 's = ScatterND <reduction = "add"> (x, i, u) y = ScatterND <reduction = "add"> (s, i, u)'
    [finding] = onnxcheck.check(model(SCATTER, body), feeds(), candidate=RARE).findings
    assert finding.places == [["s"], ["y"]]


def test_a_race_that_crashes_names_threads():
    [finding] = onnxcheck.check(ADDING, feeds(), candidate=f"{RARE},fault=crash").findings
    assert (finding.kind, finding.nodes) == ("crash", ["s"])
    assert "threads" in finding.cause


def test_overlapping_windows_are_repeated():
    proto = model("(float[1, 2, 9] x, float[2, 2, 3] w) => (float[1, 2, n] y)", "y = ConvTranspose (x, w)")
    [finding] = onnxcheck.check(proto, candidate="faulty:op=ConvTranspose,split=40").findings
    assert "a race between threads" in finding.cause


@both_jobs
def test_any_op_that_one_thread_cures_is_shrunk_and_blamed_on_threads(job):
    proto = model("(float[16] x) => (float[16] y)", "a = Sin (x) b = Cos (a) y = Neg (b)")
    [finding] = job(proto, candidate="faulty:node=b,split=1").findings
    assert finding.nodes == ["b"]
    assert "split among threads" in finding.cause
    assert finding.workaround["backend"].endswith("threads=1")


@both_jobs
def test_a_race_in_any_op_is_explained_once_a_whole_model_run_has_it(job):
    proto = model("(float[16] x) => (float[16] y)", "a = Sin (x) b = Cos (a) y = Neg (b)")
    samples = [{"x": RNG.random(16, "f")} for _ in range(4)]
    [finding] = job(proto, samples, candidate="faulty:node=b,split=4").findings
    assert (finding.nodes, finding.sample) == (["b"], 3)
    assert "a race between threads" in finding.cause


def test_a_fault_that_one_thread_has_too_is_not_blamed_on_threads():
    for options in ("", ",every=3"):
        [finding] = onnxcheck.check(ADDING, feeds(), candidate=f"faulty:op=ScatterND{options}").findings
        assert "thread" not in finding.cause
        assert not finding.workaround


def test_no_optimiser_is_blamed_because_a_flaky_fault_stayed_away(monkeypatch):
    """The fault stays away from every try of the search, and shows in the longer one that confirms it."""
    steady = Predicate.symptom_of
    misses = iter([True])
    monkeypatch.setattr(Predicate, "symptom_of", lambda *x: None if next(misses, False) else steady(*x))
    monkeypatch.setattr(
        Predicate, "passes_with", lambda self, *_: self.attempts <= 2 * thresholds.FLAKY_REPEATS
    )
    folder, _ = live_case("layernorm-fourth-power")
    [finding] = onnxcheck.check(folder / "model.onnx", folder / "inputs.npz").findings
    assert "flaky" in finding.remarks[0]
    assert (finding.optimizers, finding.workaround) == ([], {})


@both_jobs
@pytest.mark.parametrize("period", [1, 3])
def test_a_sum_in_another_order_is_no_fault(job, period, repeats):
    report = job(ADDING, feeds(5000), candidate=f"faulty:op=ScatterND,fault=backwards,split={period}")
    assert report.verdict == "pass"
    assert sum(repeats) == thresholds.RACE_RUNS


@both_jobs
def test_another_winner_among_repeated_indices_is_no_fault(job):
    """The model is too long for the oracle to judge it whole."""
    tail = " ".join(f"t{k + 1} = Neg (t{k})" for k in range(thresholds.ORACLE_MAX_NODES))
    proto = model(SCATTER, f"t0 = ScatterND (x, i, u) {tail} y = Abs (t{thresholds.ORACLE_MAX_NODES})")
    report = job(proto, feeds(), candidate="faulty:op=ScatterND,fault=backwards,split=1")
    assert report.verdict == "pass"
    assert [note for note in report.notes if "order in which threads write" in note.message]


@both_jobs
def test_nothing_is_repeated_without_shared_writes_or_without_threads(job, repeats):
    assert job(ADDING, feeds(8, distinct=True)).verdict == "pass"
    assert job(ADDING, feeds(), candidate="cpu:threads=1").verdict == "pass"
    assert not repeats


def test_further_samples_are_repeated_only_if_far_more_writes_meet(repeats):
    assert onnxcheck.check(ADDING, [feeds(20), feeds(21), feeds(200)], candidate="faulty").verdict == "pass"
    assert sum(repeats) == 2 * thresholds.RACE_RUNS


@pytest.mark.parametrize(
    ("body", "shapes", "indices", "expected"),
    [
        ('ScatterND <reduction = "add"> (x, i, u)', (4, 3), [[1], [-3]], ("indexed", 3)),
        ('ScatterND <reduction = "max"> (x, i, u)', (4, 3), [[1, 0], [1, 1]], None),
        ('ScatterElements <reduction = "mul"> (x, i, u)', (4, 2), [[1, 1]], None),
        ("ScatterElements <axis = -1> (x, i, u)", (4, 2), [[1, 1]], ("open", 1)),
        ("ScatterND (x, i, u)", (4,), [[1, 1, 1]], None),
        ("MaxUnpool <kernel_shape = [2]> (x, i)", (1, 1, 2), [[[1, 1]]], ("open", 1)),
        ("ConvTranspose <strides = [2]> (x, i)", (1, 1, 5), [[[1, 1]]], None),
        ("ConvTranspose <strides = [2]> (x, i)", (1, 1, 5), [[[1, 1, 1]]], ("overlapping", 5)),
    ],
)
def test_which_writes_are_shared(body, shapes, indices, expected):
    [node] = load(model("(float x, int64 i, float u) => (float y)", f"y = {body}")).model.graph
    assert shared_writes(node, {"x": np.zeros(shapes), "i": np.array(indices)}) == expected


def test_conformance_repeats_its_cases():
    options = {"ops": ["ConvTranspose"], "types": ["float32"], "opsets": ["22"], "jobs": 1}
    report = onnxcheck.conformance(candidate="faulty:op=ConvTranspose,split=5", **options)
    assert [finding for finding in report.findings if "a race between threads" in finding.cause]


@pytest.mark.parametrize("backend", ["cpu", "openvino-runtime"])
def test_runtimes_take_the_number_of_threads(backend):
    proto = model("(float[4] x) => (float[4] y)", "y = Sin (x)")
    assert onnxcheck.check(proto, candidate=f"{need_backend(backend)}:threads=1").verdict == "pass"
    with pytest.raises(InputError, match=r"(?i)threads"):
        onnxcheck.check(proto, candidate=f"{backend}:threads=many")
