import json
import os
import pty
import subprocess
import sys

import numpy as np
import onnx
import pytest
from helpers import DATA, ROOT, cli, model
from junitparser import JUnitXml

import onnxcheck

CNN = ROOT / "models" / "tiny_cnn.onnxtxt"
PLUGIN = """
import onnxcheck

@onnxcheck.onnx_op(op_type="Scale", domain="my.ops")
def scale(x, *, factor: float):
    return x * factor
"""


def test_a_pass_says_what_was_generated_and_what_was_not_checked():
    done = cli("check", CNN)
    assert (done.returncode, done.stderr) == (0, "")
    assert "generated image float32[" in done.stdout
    assert "not checked: nothing" in done.stdout
    assert "7 of 7 nodes checked" in done.stdout
    assert "\x1b" not in done.stdout


def test_a_terminal_gets_colour():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "onnxcheck", "check", CNN]
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    assert subprocess.run(command, stdout=theirs, env=environment, check=False).returncode == 0
    assert b"\x1b[" in os.read(ours, 10_000)


def test_hostile_names_stay_text_in_every_report(tmp_path):
    proto = model("(float[4] x) => (float[4] y)", "a = Cos (x) y = Sin (a)")
    proto.graph.node[1].name = name = "\x1b[2J[bold]<x>&\x00\n"
    onnx.save(proto, tmp_path / "m.onnx")
    done = cli(
        "check",
        "m.onnx",
        "--candidate",
        "faulty:op=Sin",
        "--json",
        "r.json",
        "--junit",
        "r.xml",
        cwd=tmp_path,
    )
    assert done.returncode == 1
    assert r"\x1b[2J[bold]<x>&\x00\n" in done.stdout
    report = onnxcheck.load_report(tmp_path / "r.json")
    assert report.findings[0].nodes == [name]
    assert report.versions["reference"]["onnxruntime"]
    [suite] = JUnitXml.fromfile(str(tmp_path / "r.xml"))
    assert (suite.tests, suite.failures) == (2, 1)


def test_inconclusive_is_exit_3_and_not_green_in_junit(tmp_path):
    onnx.save(model("(float[4] x) => (float[4] y)", "y = RandomNormalLike (x)"), tmp_path / "m.onnx")
    assert cli("check", "m.onnx", "--junit", "r.xml", cwd=tmp_path).returncode == 3
    assert JUnitXml.fromfile(str(tmp_path / "r.xml")).errors == 1


def test_rewrite_then_run_with_a_plugin(tmp_path):
    body = "a = Sin (x) b = my.ops.Scale <factor = 3.0> (a) file = Neg (b)"
    onnx.save(
        model("(float[2] x) => (float[2] file)", body, opsets='"": 20, "my.ops": 1'), tmp_path / "m.onnx"
    )
    (tmp_path / "kernels.py").write_text(PLUGIN)
    np.save(tmp_path / "x.npy", x := np.float32([1, 2]))
    refused = cli("check", "m.onnx", cwd=tmp_path)
    assert (refused.returncode, "--plugin" in refused.stderr) == (2, True)
    assert cli("rewrite", "m.onnx", "-o", "c.onnx", "--plugin", "kernels", cwd=tmp_path).returncode == 0
    options = ["--plugin", "kernels.py", "--inputs", "x=x.npy", "-o", "out.npz", "--json", "r.json"]
    assert cli("run", "c.onnx", *options, cwd=tmp_path).returncode == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["file"], -3 * np.sin(x), rtol=1e-6)
    report = json.loads((tmp_path / "r.json").read_text())
    assert [node["status"] for node in report["nodes"]] == ["pass", "python", "pass"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "m.onnx", "--json", "m.onnx"], "also an input"),
        (["check", "m.onnx", "--inputs", "samples", "--json", "samples/x.npz"], "also an input"),
        (["rewrite", "m.onnx", "-o", "./m.onnx"], "also an input"),
        (["check", "m.onnx", "--json", "r", "--junit", "r"], "another output"),
        (["check", "m.onnx", "--json", "m.onnx/r.json"], "not a writable folder"),
        (["check", "m.onnx", "--dim", "N"], "NAME=N"),
        (["check", "m.onnx", "--timeout", "0"], "--timeout"),
        (["check", "m.onnx", "--atol", "nan"], "--atol"),
        (["check", "m.onnx", "--plugin", "absent"], "--plugin absent"),
        (["check", "m.onnx", "--custom-ops", "absent.so"], "absent.so"),
        (["run", "m.onnx"], "not instrumented"),
    ],
)
def test_bad_usage_is_exit_2_with_one_message_and_changes_no_file(tmp_path, arguments, cause):
    onnx.save(model("(float[N] x) => (float[N] y)", "y = Sin (x)"), tmp_path / "m.onnx")
    (tmp_path / "samples").mkdir()
    np.savez(tmp_path / "samples" / "x.npz", x=np.float32([1, 2]))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    done = cli(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_backends_lists_what_runs_and_how_to_get_the_rest():
    rows = {line.split()[0]: line for line in cli("backends").stdout.splitlines()}
    assert " yes " in rows["cpu"]
    assert " yes " in rows["faulty"]
    assert "onnxruntime-directml" in rows["dml"]


def test_help_imports_nothing_heavy():
    done = cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "check" in done.stdout
    assert not [name for name in (" numpy\n", " onnx\n", " onnxruntime\n") if name in done.stderr]


def test_a_stored_report_of_format_1_opens_whole():
    path = DATA / "formats" / "report-1.json"
    report, stored = onnxcheck.load_report(path), json.loads(path.read_text())
    assert report.findings[0].optimizers == stored["findings"][0]["optimizers"] == ["LayerNormFusionL1"]
    assert all(hasattr(report, key) for key in stored)
    assert all(hasattr(report.findings[0], key) for key in stored["findings"][0])


def test_a_plugin_can_use_what_start_up_defers(tmp_path):
    (plugin := tmp_path / "symbolic.py").write_text(
        "import onnx_ir, sys\n"
        "assert 'sympy.core' not in sys.modules\n"
        "assert (onnx_ir.SymbolicDim('n') * 2).evaluate({'n': 3}) == 6\n"
        "from sympy.abc import x\n"
    )
    done = cli("check", ROOT / "models/tiny_cnn.onnxtxt", "--plugin", plugin)
    assert done.returncode == 0, done.stderr
