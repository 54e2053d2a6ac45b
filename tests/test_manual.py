"""The README and the manual tell the truth: their `sh` and `python` blocks run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli, live_case

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in found if kind == language]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh") or blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path):
    if "--workaround" in page.read_text():
        live_case("layernorm-fourth-power")
    (tmp_path / "models").symlink_to(ROOT / "models")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    commands = [[sys.executable, "-c", code] for code in blocks(page, "python")]
    for script in blocks(page, "sh"):
        commands += [["sh", "-c", line] for line in script.replace("\\\n", "").splitlines()]
    for command in commands:
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        found_a_fault = done.returncode == 1 and "\nfail: " in done.stdout
        assert done.returncode == 0 or found_a_fault, f"{command[-1]}\n{done.stdout}\n{done.stderr}"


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
