"""Regions run many to a session, and nothing but the time shows it."""

from collections import Counter

import numpy as np
import onnx
import psutil
import pytest
from helpers import ROOT, model, statuses
from onnx import numpy_helper

import onnxcheck
from onnxcheck.backends.batches import start_batch
from onnxcheck.backends.connection import Connection
from onnxcheck.backends.ort import OrtBackend
from onnxcheck.backends.outcome import Outputs
from onnxcheck.backends.pair import run_region
from onnxcheck.backends.spares import end_idle_workers
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.graph.batch import Batch
from onnxcheck.graph.infer import infer
from onnxcheck.graph.load import load
from onnxcheck.graph.region import Region
from onnxcheck.graph.weights import StoredTensor
from onnxcheck.jobs.check import lookahead
from onnxcheck.numerics.distance import identical
from onnxcheck.search import scout
from onnxcheck.testing import assert_runs_correctly, assert_same_model

X = {"t0": np.linspace(-2, 2, 64, dtype=np.float32)}


def row(length, kind="float"):
    ops = ["Sin", "Neg", "Tanh", "Cos"]
    body = "\n".join(f"t{i + 1} = {ops[i % 4]}(t{i})" for i in range(length))
    return model(f"({kind}[64] t0) => ({kind}[64] t{length})", body)


@pytest.fixture
def sessions(monkeypatch):
    """Counts the sessions that each backend is asked for."""
    counts, send = Counter(), Connection.send

    def counting(connection, *requests):
        counts[str(connection._spec)] += sum(request[0] == "load" for request in requests)
        send(connection, *requests)

    monkeypatch.setattr(Connection, "send", counting)
    return counts


@pytest.mark.parametrize("job", [onnxcheck.check, lambda x, **options: onnxcheck.compare(x, x, **options)])
def test_further_steps_load_nothing_though_sessions_share_a_weight(job, sessions, monkeypatch):
    monkeypatch.setattr("onnxcheck.backends.worker.CAPACITY", 2 << 20)
    ops = (f"MatMul (t{i}, w)" if i % 40 == 0 else f"Sin (t{i})" for i in range(120))
    body = " ".join(f"t{i + 1} = {op}" for i, op in enumerate(ops))
    tied = model("(float[1, 1024] x, float[1, 1024] h) => (float[1, 1024] t120)", f"t0 = Add (x, h) {body}")
    tied.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(1024, dtype=np.float32), "w"))
    loads = []
    for steps in (3, 6):
        sessions.clear()
        assert job(tied, feedback={"t120": "h"}, generate=steps).verdict == "pass"
        loads.append(sessions.total())
    assert loads[0] == loads[1]


def test_a_thousand_nodes_take_a_few_sessions_whatever_the_number_of_samples(sessions):
    report = onnxcheck.check(row(1000), [X, {"t0": X["t0"] * 2}, {"t0": X["t0"] * 3}])
    assert report.verdict == "pass" and set(statuses(report).values()) == {"pass"}
    assert sessions == {"cpu:opt=none": 2, "cpu": 3}


def test_the_candidate_has_batches_beside_any_reference(sessions):
    assert onnxcheck.check(row(40), X, reference="onnx-reference").verdict == "pass"
    assert sessions["cpu"] == 2


@pytest.mark.parametrize(
    ("fault", "kind"), [("scale", "value"), ("shape", "shape"), ("crash", "crash"), ("error", "error")]
)
def test_a_fault_in_a_batch_is_traced_to_its_region(fault, kind):
    report = onnxcheck.check(row(30), X, candidate=f"faulty:node=t17,fault={fault}")
    assert [(x.kind, x.nodes) for x in report.findings] == [(kind, ["t17"])]
    assert Counter(statuses(report).values()) == {"pass": 29, "fail": 1}


@pytest.mark.parametrize("fault", ["scale", "crash", "error"])
def test_a_fault_that_only_a_batch_has_is_not_the_models(fault):
    report = onnxcheck.check(row(30), X, candidate=f"faulty:node=t17,fault={fault},inputs=2")
    assert report.verdict == "pass" and set(statuses(report).values()) == {"pass"}
    assert [note.kind for note in report.notes] == ([] if fault == "scale" else ["flaky"])


@pytest.mark.parametrize("period", [3, 4, 7])
def test_a_fault_that_comes_and_goes_is_not_taken_for_the_batchs(period):
    report = onnxcheck.check(row(30), X, candidate=f"faulty:node=t17,every={period}")
    assert [x.nodes for x in report.findings] == [["t17"]]


def test_a_backend_that_damages_the_first_output_of_any_model_is_found_out_in_the_right_region():
    report = onnxcheck.check(row(30), X, candidate="faulty:node=t17,fault=drift")
    assert ["t17"] in [x.nodes for x in report.findings] and statuses(report)["t1"] == "pass"


def test_later_regions_get_the_right_values_after_the_reference_gave_a_wrong_shape():
    report = onnxcheck.check(row(30), X, reference="faulty:node=t17,fault=shape")
    assert [(x.wrong_side, x.nodes) for x in report.findings] == [("reference", ["t17"])]
    assert Counter(statuses(report).values()) == {"pass": 29, "fail": 1}


@pytest.mark.parametrize(
    "source", [ROOT / "models/tiny_cnn.onnxtxt", row(12, "float16")], ids=["cnn", "float16"]
)
def test_the_report_is_that_of_regions_which_run_alone(source, monkeypatch):
    batched = onnxcheck.check(source, search=False)
    monkeypatch.setattr(lookahead, "_can_be_batched", lambda step: False)
    alone = onnxcheck.check(source, search=False)
    assert (batched.nodes, batched.notes, batched.end_to_end) == (alone.nodes, alone.notes, alone.end_to_end)


def test_regions_that_share_a_node_and_an_input_get_their_own_results():
    shared = "d = Mul(x, w) a = Relu(d) b = Add(d, x) c = Sub(b, w)"
    graph = load(
        model("(float[2] x) => (float[2] a, float[2] c)", shared, constants="float[2] w = {2, -3}")
    ).model
    infer(graph)
    d, a, b, c = graph.graph
    regions = [Region.carve(nodes, nodes[-1].outputs, graph.opset_imports) for nodes in ([d, a], [d, b], [c])]
    inputs = [{"x": np.float32([1, 2])}, {"x": np.float32([3, 4])}, {"b": np.float32([5, 6])}]
    with Worker(Spec.parse("cpu")) as worker:
        shares = start_batch(worker, Batch(regions), inputs, keep=False)()
        alone = [run_region([worker], *each)[0] for each in zip(regions, inputs, strict=True)]
    assert [x.values[0].tolist() for x in shares] == [[2, 0], [9, -8], [3, 9]]
    assert all(
        isinstance(x, Outputs) and identical(x.values, y.values) for x, y in zip(alone, shares, strict=True)
    )


@pytest.mark.parametrize(
    ("node", "constants"),
    [("", 'string[2] s = {"a", "é"}'), ('s = Constant<value_strings = ["a", "b"]>()', "")],
)
def test_an_output_may_be_constant_strings(node, constants):
    source = model("(float[2] x) => (float[2] y, string[2] s)", f"y = Neg(x) {node}", constants=constants)
    assert onnxcheck.check(source, search=False).verdict == "pass"


def test_the_time_that_the_whole_model_takes_to_load_is_not_the_first_regions(tmp_path):
    onnx.save(row(1), path := tmp_path / "model.onnx")
    report = onnxcheck.check(path, X, candidate="faulty:slow=2", timeout=1)
    assert (report.verdict, report.notes) == ("pass", [])


@pytest.fixture
def large(tmp_path):
    """A file with 5 MB of weights, at places that are no multiple of four."""
    proto = model(
        "(float[2, 640] x) => (float[2, 640] y)", "a = MatMul(x, w) b = Tanh(a) y = MatMul(b, second)"
    )
    rng = np.random.default_rng(0)
    for name, rows in (("w", 640), ("second", 640), ("unused", 800)):
        proto.graph.initializer.append(
            numpy_helper.from_array(rng.standard_normal((rows, 640), np.float32) / 25, name)
        )
    proto.doc_string = "odd"
    onnx.save(proto, path := tmp_path / "large.onnx")
    return path


def test_weights_that_stay_in_their_file_are_the_same(large):
    (link := large.parent / "snapshot" / "model.onnx").parent.mkdir()
    link.symlink_to(large)  # as in a model cache
    eager, stored = (load(link, in_place=x).model.graph.initializers for x in (False, True))
    assert all(isinstance(x.const_value, StoredTensor) for x in stored.values())
    assert any(x.const_value.offset % 4 for x in stored.values())
    assert all(
        identical(x.const_value.numpy(), stored[name].const_value.numpy()) for name, x in eager.items()
    )


def test_a_worker_reads_them_there(large, sessions):
    feeds = {"x": np.ones((2, 640), np.float32)}
    assert onnxcheck.check(large, feeds).verdict == "pass"
    assert sessions == {"cpu:opt=none": 1, "cpu": 2}  # none has had to run alone
    [finding] = onnxcheck.check(large, feeds, candidate="faulty:node=y,size=1e-4").findings
    assert finding.nodes == ["y"]


def test_damage_to_such_a_file_is_named_as_in_a_small_one(large):
    proto = onnx.load(large)
    large.write_bytes(large.read_bytes()[:-100_000])
    with pytest.raises(onnxcheck.InputError, match="truncated or corrupt"):
        onnxcheck.check(large)
    proto.graph.initializer[0].dims[0] += 1
    onnx.save(proto, large)
    with pytest.raises(onnxcheck.InputError, match="'w'"):
        onnxcheck.check(large)


def test_what_rewrite_returns_outlasts_the_file(large):
    checked = onnxcheck.rewrite(large)
    large.unlink()
    assert checked.graph.initializers["w"].const_value.numpy().shape == (640, 640)


@pytest.fixture
def workers():
    """Tells which processes have been started since the test began, and still run."""
    end_idle_workers()
    before = set(psutil.Process().children())
    yield lambda: set(psutil.Process().children()) - before
    end_idle_workers()


def test_assertions_share_their_workers_until_one_fails(workers, large):
    assert_runs_correctly(row(3), X)
    first = workers()
    assert_runs_correctly(large, search=False)
    assert len(first) == 2 and workers() == first
    assert_same_model(row(3), row(3), X)
    assert len(workers() - first) == 1  # its candidate has the optimiser off
    with pytest.raises(AssertionError):
        assert_runs_correctly(row(3), X, candidate="faulty:node=t2")
    assert not workers()


def test_an_idle_worker_is_not_used_in_another_environment_or_once_dead(workers, monkeypatch):
    assert_runs_correctly(row(3), X)
    first = workers()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert_runs_correctly(row(3), X)
    assert len(workers() - first) == 2
    for process in workers():
        process.kill()
    assert assert_runs_correctly(row(3), X).notes == []


def test_a_plain_call_leaves_no_worker(workers):
    onnxcheck.check(row(3), X)
    assert not workers()


def test_the_search_keeps_no_session_of_a_very_large_model(monkeypatch, sessions):
    open_size = model("(float[n] x) => (float[n] y)", "y = Mul(x, w)", constants="float[1] w = {3}")
    kept = onnxcheck.check(open_size)
    few = sessions.pop("cpu:opt=none")
    monkeypatch.setattr(scout, "_KEPT_BYTES", 0)
    loaded_anew = onnxcheck.check(open_size)
    assert (kept.verdict, loaded_anew.verdict) == ("pass", "pass")
    assert loaded_anew.search.trials == kept.search.trials > 0
    assert sessions["cpu:opt=none"] == few + kept.search.trials


@pytest.mark.parametrize("rows", [512, 70_000])
def test_large_regions_are_judged_on_threads_as_they_are_in_turn(rows, monkeypatch):
    body = " ".join(f"s{i} = Sigmoid(t{i}) t{i + 1} = Add(s{i}, t{i})" for i in range(3))
    wide = model(f"(float[{rows}, 64] t0) => (float[{rows}, 64] t3)", body)
    feeds = {"t0": np.random.default_rng(0).normal(size=(rows, 64)).astype("f")}
    options = {"candidate": "faulty:node=s1,fault=element,size=1e-4", "shrink_budget": 0}
    threaded = onnxcheck.check(wide, feeds, **options)
    monkeypatch.setattr("onnxcheck.jobs.check.judging._is_large", lambda _: False)
    monkeypatch.setattr("onnxcheck.threads.THREADS", 1)
    in_turn = onnxcheck.check(wide, feeds, **options)
    assert [x.nodes for x in threaded.findings] == [["s1"]]
    assert (threaded.findings, threaded.nodes) == (in_turn.findings, in_turn.nodes)


@pytest.mark.parametrize("is_external", [False, True])
def test_one_session_shows_the_optimised_graph_and_runs_a_light_model(is_external, tmp_path):
    fused = model("(float[4, 64] x) => (float[4, 64] y)", "p = MatMul(x, w) y = Relu(p)")
    fused.graph.initializer.append(numpy_helper.from_array(np.eye(64, dtype="f"), "w"))
    onnx.save(fused, file := tmp_path / "m.onnx", save_as_external_data=is_external)
    backend, feeds = OrtBackend("cpu", {}, []), {"x": np.tile(X["t0"], (4, 1))}
    both = backend.optimize_and_load(file, tmp_path)
    assert (both is None) == is_external
    if both:
        assert both[0] == backend.optimize(file, tmp_path)
        assert identical(list(both[1].run(feeds)), list(backend.load_whole(file).run(feeds)))
