"""A sweep blames what is wrong and nothing else, and its report does not depend on how it was run."""

import json
import signal
import subprocess
import sys
import time
from collections import Counter
from xml.etree import ElementTree

import onnx_ir as ir
import psutil
import pytest
from helpers import DATA, cli, need_backend, unavailable

import onnxcheck
from onnxcheck.cases.catalogue import CaseSelection
from onnxcheck.cases.generators import generated_cases
from onnxcheck.cases.near_misses import pattern_cases
from onnxcheck.cases.published import published_cases
from onnxcheck.cases.traits import traits_of
from onnxcheck.report import html, junit

FEW = ["Sin-22/float32/plain.*", "Cos-22/float32/plain.*"]
MANY = [f"{op}-*" for op in ("Abs", "Add", "Cos", "Mul", "Neg", "Sin", "Sub")]
WRONG_SIN = "faulty:op=Sin,size=1e-3"


def counts(report):
    return Counter((case.op_type, case.status) for case in report.cases)


def essence(report):
    return report.verdict, report.cases, report.findings, report.notes


def test_the_catalogue_is_broad_and_every_case_builds():
    cases = [*generated_cases(), *pattern_cases()]
    assert len({case.id for case in cases}) == len(cases) > 10_000
    assert len({case.op_type for case in cases if ":" not in case.op_type}) >= 170
    for case in cases:
        assert case.build().model.graph.output, case.id


def test_an_id_names_the_same_case_in_any_selection():
    [alone] = CaseSelection(ids=["Conv-22/float32/wide.3"]).cases()
    [deeper] = [case for case in CaseSelection(ids=["Conv-*"], depth=2).cases() if case.id == alone.id]
    first, second = alone.build(), deeper.build()
    assert first.model == second.model
    assert all((first.feeds[name] == second.feeds[name]).all() for name in first.feeds)


def test_selection_by_op_type_and_opset():
    cases = CaseSelection(ops=["relu"], types=["half"], opsets=["14-"]).cases()
    assert {(case.op_type, case.dtype, case.opset) for case in cases} == {("Relu", "float16", 14)}
    with pytest.raises(onnxcheck.InputError, match="did you mean Softmax"):
        CaseSelection(ops=["Sofmax"], ids=["S*"]).cases()


def test_a_fault_is_one_finding_with_a_reproducer_and_spares_other_ops(tmp_path):
    report = onnxcheck.conformance(WRONG_SIN, cases=FEW, reproducers=tmp_path)
    assert counts(report) == {("Sin", "fail"): 2, ("Cos", "pass"): 2}
    [finding] = report.findings
    assert sorted(finding.nodes) == ["Sin-22/float32/plain.0", "Sin-22/float32/plain.1"]
    assert [path.parent.name for path in tmp_path.glob("*/model.onnx")] == ["001-sin"]
    suite = ElementTree.fromstring(junit.render(report))
    assert (len(suite.findall(".//testcase")), len(suite.findall(".//failure"))) == (4, 2)
    assert "✗ 0/2" in html.render(report).decode()


@pytest.mark.parametrize(("fault", "status"), [("crash", "crash"), ("hang", "timeout"), ("error", "fail")])
def test_the_sweep_goes_on_after_a_backend_breaks(fault, status):
    cases = ["Cos-22/float32/plain.0", "Sin-22/float32/plain.0"]
    report = onnxcheck.conformance(f"faulty:op=Cos,fault={fault}", cases=cases, timeout=1)
    assert counts(report) == {("Cos", status): 1, ("Sin", "pass"): 1}


@pytest.mark.parametrize("backend", ["cpu", "webgpu"])
def test_an_unsupported_case_is_no_pass_and_no_failure(backend):
    report = onnxcheck.conformance(need_backend(backend), cases=["Sin-22/bfloat16/*"])
    if report.verdict == "pass":
        pytest.skip("the runtime has gained this kernel")
    assert (report.verdict, set(counts(report))) == ("inconclusive", {("Sin", "unsupported")})


def test_a_case_that_fell_back_is_no_pass():
    report = onnxcheck.conformance(
        need_backend("webgpu"), cases=["Sin-7/float32/plain.0", "Det-22/float32/plain.0"]
    )
    assert counts(report) == {("Sin", "pass"): 1, ("Det", "fallback"): 1}


def test_a_result_that_any_backend_would_get_is_mistrusted():
    report = onnxcheck.conformance(cases=["Relu-*/float32/scalar.*"], depth=3)
    assert set(counts(report)) == {("Relu", "pass"), ("Relu", "mistrusted")}
    assert all("all zero" in case.reason for case in report.cases if case.status == "mistrusted")


def test_a_baseline_excuses_what_it_lists_and_reports_what_is_stale(tmp_path):
    baseline = tmp_path / "known.txt"
    assert onnxcheck.conformance(WRONG_SIN, cases=FEW, write_baseline=baseline).verdict == "fail"
    same = onnxcheck.conformance(WRONG_SIN, cases=FEW, baseline=baseline)
    assert (same.verdict, counts(same)["Sin", "known"]) == ("pass", 2)
    wider = onnxcheck.conformance("faulty:op=Sin+Cos", cases=FEW, baseline=baseline)
    assert [finding.op_types for finding in wider.findings] == [["Cos"]]
    worse = onnxcheck.conformance(
        "faulty:op=Sin,fault=crash", cases=FEW[0].replace("*", "0"), baseline=baseline
    )
    assert worse.verdict == "fail"
    [stale] = onnxcheck.conformance(cases=FEW, baseline=baseline).notes
    assert (stale.kind, len(stale.nodes)) == ("stale", 2)


@pytest.mark.parametrize("saved", [lambda x: x, lambda x: b"\xef\xbb\xbf" + x.replace(b"\n", b"\r\n")])
def test_a_stored_baseline_opens(saved, tmp_path):
    (path := tmp_path / "known.txt").write_bytes(saved((DATA / "formats/baseline-1.txt").read_bytes()))
    report = onnxcheck.conformance("faulty:op=Sin+Cos", cases=FEW, baseline=path)
    assert counts(report) == {("Sin", "known"): 2, ("Cos", "known"): 2}


@pytest.mark.parametrize(
    ("text", "cause"), [("# onnxcheck baseline, format 2\n", "newer release"), ("{}\n", "line 1")]
)
def test_a_baseline_that_cannot_be_read_is_refused(text, cause, tmp_path):
    (path := tmp_path / "known.txt").write_text(text)
    with pytest.raises(onnxcheck.InputError, match=cause):
        onnxcheck.conformance(cases=FEW, baseline=path)


@pytest.fixture(scope="module")
def in_one_go():
    report = onnxcheck.conformance(WRONG_SIN, cases=MANY, jobs=1)
    assert len(report.cases) > 400 and report.findings
    return essence(report)


def test_several_processes_give_the_same_report(in_one_go):
    assert essence(onnxcheck.conformance(WRONG_SIN, cases=MANY, jobs=2)) == in_one_go


def test_a_killed_sweep_resumes_with_nothing_lost(in_one_go, tmp_path):
    journal = tmp_path / "journal"
    options = ["--candidate", WRONG_SIN, "--cases", ",".join(MANY), "--resume", journal]
    with subprocess.Popen([sys.executable, "-m", "onnxcheck", "conformance", *options]) as run:
        while not journal.exists() or journal.read_bytes().count(b"\n") < 3:
            assert run.poll() is None
            time.sleep(0.01)
        run.kill()
    done = sum(len(json.loads(line)["records"]) for line in journal.read_bytes().split(b"\n")[1:-1])
    with journal.open("ab") as file:
        file.write(b'{"identity":')  # cut short by the kill
    assert "another backend" in cli("conformance", "--cases", FEW[0], "--resume", journal).stderr
    onnxcheck.conformance(WRONG_SIN, cases=FEW[:1], resume=journal)  # and a narrower sweep leaves the rest
    told = []
    report = onnxcheck.conformance(WRONG_SIN, cases=MANY, resume=journal, progress=lambda *x: told.append(x))
    assert essence(report) == in_one_go
    assert next(count for stage, count, _ in told if stage == "cases") > done
    assert not journal.exists()


@pytest.fixture
def cluster(tmp_path):
    """The address of a scheduler, and its two workers."""
    try:
        from distributed import Client
    except ModuleNotFoundError:
        unavailable("Dask is not installed: pip install '.[cluster]'")
    file, processes = tmp_path / "scheduler.json", []

    def start(role, *options):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--scheduler-file", file]
        processes.append(psutil.Popen([*command, *local, *options], cwd=tmp_path))

    try:
        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--no-nanny", "--nthreads", "1", "--local-directory", tmp_path)
        with Client(scheduler_file=file, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            yield client.scheduler.address, processes[1:]
    finally:
        for process in processes:
            if process.poll() is None:
                process.kill()
            process.wait()


def test_a_cluster_gives_the_same_report_though_a_worker_is_killed(in_one_go, cluster):
    address, workers = cluster

    def kill_one(stage, done, total):
        if stage == "cases" and total / 3 < done and workers[0].poll() is None:
            workers[0].kill()

    report = onnxcheck.conformance(WRONG_SIN, cases=MANY, scheduler=address, progress=kill_one)
    assert workers[0].wait(10) == -signal.SIGKILL
    assert essence(report) == in_one_go


def test_a_fault_in_most_ops_is_one_finding():
    ops = ["Abs", "Add", "Div", "Exp", "Log", "Mul", "Neg", "Sin", "Sqrt", "Sub", "Tanh"]
    cases = [f"{op}-7/float64/plain.0" for op in ops]
    [finding] = onnxcheck.conformance(f"faulty:op={'+'.join(ops)},fault=drift", cases=cases).findings
    assert (sorted(finding.nodes), finding.condition) == (cases, "float64, as in most ops")


def test_a_wrong_constant_gets_a_reproducer(tmp_path):
    backend = "faulty:op=Constant,fault=drift"
    [finding] = onnxcheck.conformance(
        backend, cases="Constant-13/float32/plain.0", reproducers=tmp_path
    ).findings
    assert (finding.op_types, bool(finding.reproducer)) == (["Constant"], True)


def test_a_classical_case_has_its_version_as_a_trait():
    case = next(case for case in generated_cases() if case.id.startswith("ai.onnx.ml.LabelEncoder-4"))
    data = case.build()
    assert "version 4" in traits_of(ir.from_proto(data.model).graph[-1], data.feeds, case.opset)


def test_onnxs_own_classical_cases_have_their_opset():
    opsets = {case.id: case.opset for case in published_cases()}
    assert opsets["onnx/test_ai_onnx_ml_binarizer"] == 1
    assert opsets["onnx/test_ai_onnx_ml_label_encoder_string_int"] == 4
