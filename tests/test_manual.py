"""The README and the manual tell the truth: their `sh` and `python` blocks run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import pytest
from helpers import ROOT, cli, live_case, unavailable

from onnxcheck.findings import CaseStatus, Status

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh") or blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path):
    for words, fault in (("--workaround", "layernorm-fourth-power"), ("Where", "where-negative-zero")):
        if words in "".join(blocks(page, "sh")):
            live_case(fault)
    (tmp_path / "models").symlink_to(ROOT / "models")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands = [[sys.executable, "-c", code] for code in blocks(page, "python")]
    for script in blocks(page, "sh"):
        commands += [["sh", "-c", line] for line in script.replace("\\\n", "").splitlines()]
    without_torch = [x for x in commands if not re.search(r"import torch|\.py:build", x[-1])]
    for command in commands if find_spec("torch") else without_torch:
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        wanted = int(command[-1].endswith("# exits with 1"))
        assert done.returncode == wanted, f"{command[-1]}\n{done.stdout}\n{done.stderr}"
        assert "Traceback" not in done.stderr
    if commands != without_torch and not find_spec("torch"):
        unavailable("some examples need the extra `torch`")


def test_the_finding_in_the_readme_is_what_its_command_prints():
    live_case("layernorm-fourth-power")
    commands, finding = blocks(PAGES[0], "")[:2]
    done = cli(*commands.splitlines()[0].rpartition("onnxcheck ")[2].split(), cwd=ROOT)
    assert done.returncode == 1
    for line in finding.splitlines():
        # The last digits depend on the processor.
        assert re.sub(r"\.\.\.$|(?<=got \d\.\d{3}).*", "", line) in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not (ROOT / "onnxcheck" / name).is_file()] == []


def test_every_kind_of_note_and_every_status_is_explained():
    code = "".join(path.read_text() for path in (ROOT / "onnxcheck").rglob("*.py"))
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("reports.md", "conformance.md"))
    words = {*re.findall(r'Note\(\s*kind="([\w-]+)"', code), *get_args(Status), *get_args(CaseStatus)}
    assert len(words) > 25
    assert [
        word for word in words if not re.search(rf"^\| (`\w+`, )?`{word}`.* \|.* \|.*\|$", manual, re.M)
    ] == []
