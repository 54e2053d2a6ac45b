"""Backends on another machine, through a real ssh server on 127.0.0.1, and behind wrappers on this one."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from helpers import ROOT, live_case, model, need_target, program, statuses, unavailable

import onnxcheck
from onnxcheck.backends import launch, line
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Job, Worker
from onnxcheck.findings import Symptom
from onnxcheck.localize.script import verify
from onnxcheck.protobuf import leaves_its_folder

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"
CHAIN = model("(float[4] x) => (float[4] y)", "a = Sin (x) b = Cos (a) y = Exp (b)")
SERVER = """ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
DisableForwarding yes
"""
CLIENT = """Host board
HostName 127.0.0.1
Port {port}
User {user}
IdentityFile {folder}/user
IdentitiesOnly yes
HostKeyAlias board
UserKnownHostsFile {folder}/known
BatchMode yes
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """The command that reaches the host `board`."""
    sshd, folder = need_target("SSHD"), tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        facts = {"folder": folder, "port": free.getsockname()[1], "user": getpass.getuser()}
    (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
    (folder / "server").write_text(SERVER.format(**facts))
    (folder / "client").write_text(CLIENT.format(**facts))
    (log := folder / "log").touch()
    with subprocess.Popen([sshd, "-D", "-f", folder / "server", "-E", log]) as server:
        try:
            wait_until(lambda: "listening" in log.read_text())
            yield f"ssh -F {folder / 'client'}"
        finally:
            server.terminate()


@pytest.fixture
def board(ssh, tmp_path, monkeypatch):
    """A far side that has the faulty backend. After the test it must hold no process and no file of ours."""
    (scratch := tmp_path / "far").mkdir()
    sent, client = tmp_path / "sent", tmp_path / "client"
    python = f'echo Welcome; TMPDIR={scratch} PYTHONPATH={ROOT}/tests exec {sys.executable} "$@"'
    where = f"ssh=board,python={program(tmp_path / 'far python', python)}"
    tapped = f'#!/bin/bash\necho $$ > {client}; exec {ssh} "$@" < <(tee -a {sent} 2>/dev/null)'
    program(tmp_path / "ssh", "").write_text(tapped)
    monkeypatch.setenv("ONNXCHECK_SSH", str(tmp_path / "ssh"))
    yield SimpleNamespace(
        where=where, sent=sent, client=lambda: int(client.read_text()), ssh=tmp_path / "ssh"
    )

    def is_ours(process):
        return str(scratch) in (process.info["environ"] or {}).get("TMPDIR", "")

    wait_until(lambda: not any(scratch.iterdir()) and not any(map(is_ours, psutil.process_iter(["environ"]))))


def test_a_fault_is_shrunk_and_reproduced_on_an_arm_board_with_only_its_runtime(ssh, tmp_path, monkeypatch):
    folder, _ = live_case("layernorm-fourth-power")
    monkeypatch.setenv("ONNXCHECK_SSH", ssh)
    candidate = f"cpu:ssh=board,python={need_target('ARM_PYTHON')}"
    report = onnxcheck.check(
        folder / "model.onnx", folder / "inputs.npz", candidate=candidate, reproducers=tmp_path
    )
    [finding] = report.findings
    assert (finding.optimizers[0][:15], finding.remarks) == ("LayerNormFusion", [])
    assert "aarch64" in Path(finding.reproducer, "README.md").read_text()


def test_compare_and_conformance_run_there(board, tmp_path):
    folded = ROOT / "models" / "tiny_cnn_folded.onnxtxt"
    report = onnxcheck.compare(
        CNN, folded, candidate=f"cpu:{board.where}", search=False, reproducers=tmp_path
    )
    [finding] = report.findings
    assert finding.reproducer and not [remark for remark in finding.remarks if "reproducer" in remark]
    faulty = f"faulty:op=Neg,{board.where}"
    report = onnxcheck.conformance(
        candidate=faulty, cases=["Neg-13/float32/plain.*", "Abs-13/float32/plain.*"]
    )
    assert {(case.op_type, case.status) for case in report.cases} == {("Neg", "fail"), ("Abs", "pass")}


@pytest.mark.parametrize("external", [False, True])
def test_weights_cross_once_though_the_worker_crashes(board, tmp_path, external):
    proto = model("(float[1, 600] x) => (float[1, 600] y)", "a = MatMul (x, v) b = Sin (a) y = MatMul (b, w)")
    weights = np.random.default_rng(0).standard_normal((2, 600, 600), np.float32)
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, weights, "vw"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=external)
    report = onnxcheck.check(
        tmp_path / "m.onnx", candidate=f"faulty:op=Sin,fault=crash,{board.where}", search=False
    )
    [finding] = report.findings
    assert (finding.nodes, "SIGSEGV" in finding.message) == (["b"], True)
    assert [board.sent.read_bytes().count(weight[300, :8].tobytes()) for weight in weights] == [1, 1]


def test_a_library_of_custom_ops_is_sent_along(board, tmp_path):
    compiler, library = shutil.which("cc") or unavailable("there is no C compiler"), tmp_path / "twice.so"
    subprocess.run([compiler, "-shared", "-fPIC", ROOT / "tests/jobs/twice.c", "-o", library], check=True)
    with Worker(Spec.parse(f"cpu:{board.where}"), [str(library)]) as worker:
        assert worker.versions
    assert library.read_bytes()[:2000] in board.sent.read_bytes()


def test_a_hang_is_a_finding_and_its_process_is_ended(board):
    candidate = f"faulty:node=b,fault=hang,{board.where}"
    report = onnxcheck.check(CHAIN, candidate=candidate, timeout=2, search=False, shrink_budget=0)
    assert ([finding.kind for finding in report.findings], statuses(report)["y"]) == (["timeout"], "pass")


@pytest.fixture
def stalled(board, tmp_path):
    """A check whose far worker hangs, once, at its second node."""
    with ThreadPoolExecutor(1) as pool:
        candidate = f"faulty:node=b,fault=hang,marker={tmp_path / 'pid'},{board.where}"
        running = pool.submit(onnxcheck.check, CHAIN, candidate=candidate, search=False)
        wait_until(lambda: (tmp_path / "pid").exists() or running.done())
        yield running


def test_a_dropped_connection_is_made_again_and_no_finding(board, stalled):
    os.kill(board.client(), signal.SIGKILL)
    assert (stalled.result().verdict, set(statuses(stalled.result()).values())) == ("pass", {"pass"})


def test_a_line_that_falls_silent_is_no_hang(board, stalled, monkeypatch):
    monkeypatch.setattr(line, "SILENCE_SECONDS", 8)
    os.kill(board.client(), signal.SIGSTOP)
    assert stalled.result().verdict == "pass"


def test_a_machine_that_stays_away_gives_no_verdict(board, stalled):
    board.ssh.unlink()
    program(board.ssh, "echo 'No route to host' >&2; exit 255")
    os.kill(board.client(), signal.SIGKILL)
    with pytest.raises(onnxcheck.InputError, match=r"not available: .*No route to host"):
        stalled.result()


def test_a_python_that_is_not_there_is_refused_with_the_shells_words(board):
    with pytest.raises(onnxcheck.InputError, match=r"cannot start a worker: .*/absent/python"):
        onnxcheck.check(CHAIN, candidate="cpu:ssh=board,python=/absent/python")


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a b", "a;b"])
def test_a_host_is_only_a_name(host):
    with pytest.raises(onnxcheck.InputError, match="ssh must be a host"):
        Spec.parse(f"cpu:ssh={host}")


def test_a_model_file_names_no_host():
    with pytest.raises(onnxcheck.InputError, match="may only store"):
        Spec.parse_stored("cpu:ssh=board")


@pytest.mark.parametrize(
    ("python", "word"),
    [
        ("", "python3"),
        ("~/my env/python", "~/'my env/python'"),
        (r"C:\Program Files\py.exe", r'"C:\Program Files\py.exe"'),
    ],
)
def test_the_far_shell_gets_the_path_as_one_word(python, word, monkeypatch):
    monkeypatch.delenv("ONNXCHECK_SSH", raising=False)
    *client, remote = launch.command(Spec("cpu", (("ssh", "me@board"), ("python", python))))
    assert (client, remote.partition(" -c ")[0]) == (["ssh", "-T", "me@board"], word)


def test_a_wrapper_in_the_current_folder_may_talk(tmp_path, monkeypatch):
    program(tmp_path / "wrapper", f'printf hello; exec {sys.executable} "$@"')
    monkeypatch.chdir(tmp_path)
    assert onnxcheck.check(CHAIN, candidate="cpu:python=./wrapper", search=False).verdict == "pass"


@pytest.mark.parametrize("backend", ["cpu", f"cpu:python={sys.executable}"], ids=["direct", "relayed"])
def test_a_worker_imports_nothing_from_the_current_folder(backend, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    monkeypatch.chdir(tmp_path)
    with Worker(Spec.parse(backend)) as worker:
        assert worker.versions


def test_external_data_is_stored_within_its_folder_on_windows_too():
    assert all(
        map(leaves_its_folder, ["/w", "../w", "a/../../w", r"..\w", r"C:\w", "C:w", r"\\host\share\w"])
    )
    assert not any(map(leaves_its_folder, ["w", "a/w..bin", "onnx::MatMul_1"]))


def test_a_script_that_breaks_before_it_runs_the_model_verifies_no_error(tmp_path):
    (script := tmp_path / "reproduce.py").write_text(
        "def main():\n    import onnxruntime\n    onnxruntime.newer()"
    )
    with Worker(Spec.parse("cpu")) as worker:
        problem = verify(script, worker, Symptom(kind="error", wrong_side="candidate", message="it fails"))
    assert "could not be verified: AttributeError" in problem


def test_the_oracle_finds_its_ops_in_the_code_that_is_sent():
    assert onnxcheck.check(CNN, candidate=f"oracle:python={sys.executable}", search=False).verdict == "pass"


def test_workers_are_spawned_and_replaced_where_a_fork_is_unsafe(tmp_path):
    """The relay is told that it is on macOS. Its workers are not, since NumPy would believe it."""
    pretend = (
        "import os, sys\nif os.environ.pop('IS_RELAY', ''):\n    import ctypes\n    sys.platform = 'darwin'"
    )
    (tmp_path / "sitecustomize.py").write_text(pretend)
    python = program(
        tmp_path / "python", f'IS_RELAY=1 PYTHONPATH={tmp_path}:{ROOT}/tests exec {sys.executable} "$@"'
    )
    candidate = f"faulty:node=b,fault=crash,python={python}"
    report = onnxcheck.check(CHAIN, candidate=candidate, search=False, shrink_budget=0)
    assert ("SIGSEGV" in report.findings[0].message, statuses(report)["y"]) == (True, "pass")


def test_a_file_that_a_wrapper_cannot_see_is_sent(tmp_path):
    """The file changes its place for the worker, as it does in a container."""
    onnx.save(CHAIN, file := tmp_path / "m.onnx")
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib\nseen = pathlib.Path.is_file\npathlib.Path.is_file = lambda x: x.name != 'm.onnx' and seen(x)"
    )
    python = program(tmp_path / "python", f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    with Worker(Spec.parse(f"cpu:python={python}")) as worker:
        assert worker.versions
        outcome = worker.start(Job(lambda: file, {"x": np.zeros(4, np.float32)}))
        shutil.move(file, tmp_path / "gone")
        np.testing.assert_allclose(outcome().values[0], np.e, rtol=1e-6)


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("int4", ml_dtypes.int4)])
def test_narrow_types_cross_to_a_python_without_ml_dtypes(tmp_path, name, dtype):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['ml_dtypes'] = None")
    python = program(tmp_path / "python", f'PYTHONPATH={tmp_path} exec {sys.executable} "$@"')
    proto = model(f"({name}[1, 3] x) => ({name}[3, 1] y)", "y = Transpose (x)", opsets='"": 21')
    x = np.array([[-8, 7, 1]], dtype)
    with Worker(Spec.parse(f"cpu:python={python}")) as worker:
        [y] = worker.run(Job(proto.SerializeToString, {"x": x})).values
    assert repr(y) == repr(x.T)
