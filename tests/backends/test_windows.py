"""Windows, under Wine: as a worker of this machine, and as the host of all three jobs."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import onnx
import pytest
from helpers import ROOT, live_case, model, need_target

import onnxcheck


@pytest.fixture(scope="module")
def python():
    return need_target("WINDOWS_PYTHON")


@pytest.fixture(scope="module")
def windows(python, tmp_path_factory):
    """Runs the command line on Windows, and returns its report. The code is the checkout's, the shim the wheel's."""
    folder = tmp_path_factory.mktemp("windows")
    [wheel] = Path(need_target("WHEELS")).glob("*win_amd64.whl")
    zipfile.ZipFile(wheel).extractall(folder)
    shutil.copytree(
        ROOT / "onnxcheck", folder / "onnxcheck", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.so")
    )
    shutil.copytree(ROOT / "tests/faulty-1.dist-info", folder / "faulty-1.dist-info")
    for file in (ROOT / "tests/faulty.py", *(ROOT / "models").glob("*.onnxtxt")):
        shutil.copy(file, folder)
    onnx.save(model("(float[4] x) => (float[4] y)", "a = Sin (x) y = Cos (a)"), folder / "two.onnx")
    (scratch := folder / "temp").mkdir()
    environment = {**os.environ, "PYTHONPATH": f"Z:{folder}", "TMPDIR": str(scratch)}

    def run(*arguments, code):
        command = [python, "-m", "onnxcheck", *arguments, "--json", "report.json"]
        done = subprocess.run(
            command, cwd=folder, env=environment, input=b"", capture_output=True, check=False
        )
        assert done.returncode == code, done.stderr.decode(errors="replace")
        assert not list(scratch.glob("onnxcheck*"))
        return json.loads((folder / "report.json").read_bytes())

    return run


def test_a_worker_on_windows_names_the_pass(python, tmp_path):
    folder, _ = live_case("layernorm-fourth-power")
    options = {"candidate": f"cpu:python={python}", "reproducers": tmp_path}
    [finding] = onnxcheck.check(folder / "model.onnx", folder / "inputs.npz", **options).findings
    assert (finding.optimizers[0][:15], finding.remarks) == ("LayerNormFusion", [])
    assert "Windows" in Path(finding.reproducer, "README.md").read_text()


def test_check(windows):
    live_case("layernorm-fourth-power")
    report = windows(
        "check", "layernorm_fourth_power.onnxtxt", "--reproducers", "r", "--html", "r.html", code=1
    )
    [finding] = report["findings"]
    assert (finding["optimizers"][0][:15], finding.get("remarks", [])) == ("LayerNormFusion", [])


def test_compare(windows):
    report = windows("compare", "tiny_cnn.onnxtxt", "tiny_cnn_folded.onnxtxt", "--no-search", code=1)
    assert [finding["op_types"] for finding in report["findings"]] == [["Conv", "BatchNormalization"]]


def test_conformance_in_two_processes(windows):
    report = windows("conformance", "--ops", "Neg", "--types", "float32", "--jobs", "2", code=0)
    assert "pass" in {case["status"] for case in report["cases"]}


@pytest.mark.parametrize(("fault", "kind"), [("crash", "crash"), ("hang", "timeout")])
def test_a_worker_that_dies_or_hangs_is_replaced(windows, fault, kind):
    options = ["--candidate", f"faulty:node=a,fault={fault}", "--timeout", "3", "--shrink-budget", "0"]
    report = windows("check", "two.onnx", "--no-search", *options, code=1)
    assert [finding["kind"] for finding in report["findings"]] == [kind]
    assert [node["status"] for node in report["nodes"]] == ["fail", "pass"]


def test_each_wheel_holds_the_shim_of_its_own_platform():
    starts = {"manylinux": b"\x7fELF", "win": b"MZ", "macosx": b"\xcf\xfa\xed\xfe"}
    shims = set()
    for wheel in Path(need_target("WHEELS")).glob("*.whl"):
        archive, system = zipfile.ZipFile(wheel), wheel.stem.rpartition("-")[2].partition("_")[0]
        [shim] = [archive.read(name) for name in archive.namelist() if name.endswith((".so", ".pyd"))]
        assert shim.startswith(starts[system]) and "onnxcheck/backends/web/page.js" in archive.namelist()
        shims.add(shim)
    assert len(shims) == 6
