"""onnxruntime-web in the installed Chromium."""

import http.client
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from helpers import DATA, ROOT, model, need_target, reproduce, statuses

import onnxcheck
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.web.placement import placement_in
from onnxcheck.backends.web.server import PageServer
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.cases.case import Case, CaseData
from onnxcheck.jobs.conformance.case import CaseRun

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"
NEGATE = model("(float[2] x) => (float[2] y)", "y = Neg (x)").SerializeToString
X = {"x": np.array([1, -2], np.float32)}


def web(provider):
    return f"web:provider={provider},package={need_target('WEB_PACKAGE')}"


@pytest.fixture(scope="module")
def wasm():
    with Worker(Spec.parse(web("wasm"))) as worker:
        yield worker


@pytest.mark.parametrize("provider", ["wasm", "webgpu"])
def test_a_healthy_model_passes_and_no_browser_or_file_is_left(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    report = onnxcheck.check(CNN, candidate=web(provider), search=False)
    assert (report.verdict, set(statuses(report).values())) == ("pass", {"pass"})
    assert ("adapter" in report.versions["candidate"]) == (provider == "webgpu")
    left = [x for x in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(x.info["cmdline"] or ())]
    psutil.wait_procs(left, timeout=10)
    assert not [x for x in left if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]
    assert not list(tmp_path.glob("onnxcheck*"))


def test_a_node_that_fell_back_is_never_a_pass():
    mixed = model("(float[4] x) => (float[4] y, float[4] g)", "y = Selu (x) g = Exp (x)")
    report = onnxcheck.check(mixed, candidate=web("webgpu"), search=False)
    assert statuses(report) == {"y": "fallback", "g": "pass"}


def test_a_case_that_fails_on_the_cpu_is_not_webgpus():
    proto = model("(string[1] x, int64 i) => (string y)", "y = Gather (x, i)")
    data = CaseData(proto, {"x": np.array(["a"], object), "i": np.array(5)})
    with Worker(Spec.parse(web("webgpu"))) as worker:
        record = CaseRun(Case("beyond", "Gather", "string", 21, lambda: data), worker).run()
    assert record.result.status == "fallback"


def test_a_type_that_a_bundle_leaves_out_is_no_finding():
    narrow = model("(float[2] x) => (float[2] y)", "n = Cast <to = 19> (x) y = Cast <to = 1> (n)")
    report = onnxcheck.check(narrow, X, candidate=f"{web('webgpu')},opt=none")
    assert (report.verdict, set(statuses(report).values())) == ("inconclusive", {"unsupported"})


def test_a_log_that_names_no_provider_proves_nothing():
    assert placement_in("Initializing session.") == ([], [])


def test_the_pass_is_named_and_the_reproducer_is_a_page(tmp_path):
    folder = DATA / "cases" / "layernorm-fourth-power"
    report = onnxcheck.check(
        folder / "model.onnx", folder / "inputs.npz", candidate=web("wasm"), reproducers=tmp_path
    )
    if not report.findings:
        pytest.skip("onnxruntime-web has fixed this fault")
    [finding] = report.findings
    assert (finding.optimizers[0][:15], finding.remarks) == ("LayerNormFusion", [])
    assert need_target("WEB_PACKAGE") not in Path(finding.reproducer, "index.html").read_text()
    shown, cured = reproduce(finding.reproducer), reproduce(finding.reproducer, "--workaround")
    assert (shown.returncode, "\nFAULT: output 0 at element" in shown.stdout) == (1, True)
    assert (cured.returncode, cured.stdout.count("The fault is gone.")) == (
        0,
        2,
    )  # the page's and the script's


def test_compare_and_conformance_run_in_it(tmp_path):
    folded = ROOT / "models" / "tiny_cnn_folded.onnxtxt"
    [finding] = onnxcheck.compare(
        CNN, folded, candidate=web("wasm"), search=False, reproducers=tmp_path
    ).findings
    assert finding.reproducer and not [remark for remark in finding.remarks if "reproducer" in remark]
    report = onnxcheck.conformance(candidate=web("wasm"), cases=["Identity-21/*/plain.0"], jobs=1)
    by_type = {case.dtype: case.status for case in report.cases}
    assert not report.findings
    assert [by_type[name] for name in ("float16", "int64", "bool", "string")] == ["pass"] * 4


def test_a_type_that_javascript_lacks_is_unsupported(wasm):
    taken = model("(bfloat16[2] x) => (bfloat16[2] y)", "y = Identity (x)")
    given = model("(float[2] x) => (bfloat16[2] y)", "y = Cast <to = 16> (x)")
    listed = model("(float[2] x) => (seq(float[2]) y)", "y = SequenceConstruct (x)")
    for proto, feeds in ((taken, {"x": np.ones(2, ml_dtypes.bfloat16)}), (given, X), (listed, X)):
        assert wasm.run(Job(proto.SerializeToString, feeds)).kind == "unsupported"


def test_a_value_for_an_input_with_a_default_is_unsupported(wasm):
    proto = model("(float[2] x, float[2] w) => (float[2] y)", "y = Add (x, w)")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(X["x"], "w"))
    assert wasm.run(Job(proto.SerializeToString, X | {"w": X["x"]})).kind == "unsupported"


def test_a_session_outlasts_the_page_that_an_error_costs(wasm):
    kept = Job(NEGATE, X, key="kept")
    assert wasm.run(kept).values[0].tolist() == [-1, 2]
    beyond = model("(float[2] x, int64 i) => (float y)", "y = Gather (x, i)")
    assert wasm.run(Job(beyond.SerializeToString, X | {"i": np.array(5)})).kind == "error"
    assert wasm.run(kept).values[0].tolist() == [-1, 2]


def test_a_page_that_dies_is_replaced(wasm):
    assert wasm.versions
    ours = psutil.Process().children(recursive=True)
    for page in [
        x for x in ours if "--type=zygote" in " ".join(x.parent().cmdline())
    ]:  # which starts renderers
        page.kill()
    outcome = wasm.run(Job(NEGATE, X))
    assert (outcome.values[0].tolist(), "page crashed" in outcome.after.message) == ([-1, 2], True)


def test_external_data_is_handed_to_the_page(wasm, tmp_path):
    proto = model("(float[2] x) => (float[2] y)", "y = Add (x, w)")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array([10, 20], np.float32), "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert wasm.run(Job(lambda: tmp_path / "m.onnx", X)).values[0].tolist() == [11, 18]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("package=/absent", "npm install onnxruntime-web"),
        ("provider=webgl", "wasm, webgpu"),
        ("browser=/absent", "is no program"),
        ("browser=false", "does not open its page"),
        ("threads=2", "no option 'threads'"),
    ],
)
def test_what_is_missing_is_named(options, cause):
    with pytest.raises(onnxcheck.InputError, match=cause):
        onnxcheck.check(CNN, candidate=f"{web('wasm')},{options}")


def test_only_its_own_page_can_use_the_server(tmp_path):
    (tmp_path / "ort.mjs").write_text("code")
    (tmp_path / "private.txt").write_text("private")
    server = PageServer(tmp_path)

    def status(path, method="GET", **headers):
        with closing(http.client.HTTPConnection(server.address)) as connection:
            connection.request(method, path, headers=headers)
            return connection.getresponse().status

    try:
        secret, entrance = f"/{server.secret}", f"/{server.key}"
        assert server.server_address[0] == "127.0.0.1"
        assert [status(entrance), status(entrance), status("/")] == [302, 403, 403]
        assert status(f"{secret}/ort.mjs") == 200
        assert status("/guess/ort.mjs") == status("/guess/next", "POST") == 403
        assert status(f"{secret}/next", "POST", Origin="http://site.invalid") == 403
        assert status(f"{secret}/ort.mjs", Host="site.invalid") == 403
        assert status(f"{secret}/private.txt") == status(f"{secret}/../{tmp_path.name}/ort.mjs") == 403
        assert server.answers.empty()
    finally:
        server.shutdown()
        server.server_close()
