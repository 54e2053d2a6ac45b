"""However a run ends, it leaves nothing behind."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import psutil
import pytest
from helpers import cli, model

CHAIN = model("(float[4] x) => (float[4] y)", "a = Sin (x) b = Cos (a) y = Exp (b)")
# A random op ends a batch, so the node before it is judged before the one after it runs.
PARTED = model(
    "(float[4] x) => (float[4] y)", "a = Sin (x) r = RandomUniformLike (a) b = Cos (r) y = Exp (b)"
)


@pytest.fixture
def hanging(request, tmp_path):
    """A run whose candidate hangs at the node b."""
    onnx.save(getattr(request, "param", CHAIN), tmp_path / "m.onnx")
    (scratch := tmp_path / "tmp").mkdir()
    candidate = f"faulty:node=b,fault=hang,marker={tmp_path / 'pid'}"
    command = [
        sys.executable,
        "-m",
        "onnxcheck",
        "check",
        "m.onnx",
        "--candidate",
        candidate,
        "--json",
        "r.json",
    ]
    environment = os.environ | {"TMPDIR": str(scratch)}
    with psutil.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        while not (tmp_path / "pid").exists():
            assert run.poll() is None, run.stdout.read()
            time.sleep(0.05)
        workers = run.children(recursive=True)
        yield run
        run.wait(60)
        psutil.wait_procs(workers, timeout=10)
        assert not [x for x in workers if x.is_running() and x.status() != psutil.STATUS_ZOMBIE]
        assert not [path for path in scratch.iterdir() if "onnxcheck" in path.name]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("hanging", "statuses"),
    [(CHAIN, ["unreached"] * 3), (PARTED, ["pass", "random", "unreached", "unreached"])],
    indirect=["hanging"],
    ids=["in the first run", "in a later batch"],
)
def test_an_interrupt_reports_what_was_done(hanging, statuses, tmp_path, number):
    hanging.send_signal(number)
    assert hanging.wait(60) == 130
    assert "Traceback" not in hanging.stdout.read()
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["verdict"] == "inconclusive"
    assert [node["status"] for node in report["nodes"]] == statuses


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a hung worker with its parent")
def test_a_killed_parent_takes_a_hung_worker_along(hanging):
    hanging.kill()
    assert hanging.wait(60) == -signal.SIGKILL


def test_a_worker_killed_from_outside_is_replaced_and_no_finding(hanging, tmp_path):
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert hanging.wait(60) == 0
    assert "killed from outside" in hanging.stdout.read()


def limited(limit, value):
    return lambda: resource.setrlimit(limit, (value, value))


def test_few_open_files_suffice(tmp_path):
    nodes = " ".join(f"t{i + 1} = Sin (t{i})" for i in range(200))
    onnx.save(model("(float[4] t0) => (float[4] t200)", nodes), tmp_path / "m.onnx")
    assert cli("check", tmp_path / "m.onnx", preexec_fn=limited(resource.RLIMIT_NOFILE, 32)).returncode == 0


def test_a_full_disk_leaves_no_half_written_file(tmp_path):
    onnx.save(CHAIN, tmp_path / "m.onnx")
    (tmp_path / "r.json").write_text("earlier")
    done = cli(
        "check", "m.onnx", "--json", "r.json", cwd=tmp_path, preexec_fn=limited(resource.RLIMIT_FSIZE, 100)
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot write r.json" in done.stderr
    assert "no findings" in done.stdout
    assert {path.name: path.stat().st_size for path in tmp_path.glob("*[!x]")} == {"r.json": len("earlier")}


def test_a_full_disk_behind_the_standard_output_is_no_bug(tmp_path):
    onnx.save(CHAIN, tmp_path / "m.onnx")
    done = cli(
        "check", "m.onnx", cwd=tmp_path, preexec_fn=lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
    )
    assert (done.returncode, done.stderr) == (
        2,
        "error: cannot write to the standard output: No space left on device\n",
    )


def test_two_runs_at_once_share_their_outputs_whole(tmp_path):
    onnx.save(CHAIN, tmp_path / "m.onnx")
    options = ["--candidate", "faulty:node=b", "--json", "r.json", "--reproducers", "repro"]
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: cli("check", "m.onnx", *options, cwd=tmp_path), range(2)))
    assert [run.returncode for run in runs] == [1, 1]
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "fail"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "r.json", "repro"]
    assert [(folder / "model.onnx").exists() for folder in (tmp_path / "repro").iterdir()] == [True, True]
