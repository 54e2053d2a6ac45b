"""Thresholds have one home, and each says where it comes from."""

import ast
import re

import pytest
from helpers import ROOT

from onnxcheck import thresholds

PACKAGE = ROOT / "onnxcheck"
NAMES = [name for name in vars(thresholds) if name.isupper()]
DECIDING = [
    path for folder in ("jobs", "judge", "align", "localize") for path in (PACKAGE / folder).rglob("*.py")
]


def comparisons():
    for path in DECIDING:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare):
                yield f"{path.relative_to(ROOT)}:{node.lineno}", node


@pytest.mark.parametrize("name", NAMES)
def test_a_threshold_names_its_source(name):
    comment = re.search(rf"((?:^#.*\n)+){name} = ", (PACKAGE / "thresholds.py").read_text(), re.MULTILINE)[1]
    [(source, script)] = re.findall(r"(Derived:|Tuned[.:]|Measured by (\S+\.py))", comment)
    assert not script or (ROOT / script).is_file(), source


def test_every_threshold_is_in_use():
    code = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    assert [name for name in NAMES if not re.search(rf"thresholds\.{name}\b", code)] == []


def test_no_decision_has_a_fraction_of_its_own():
    def has_fraction(node):
        return any(isinstance(x, ast.Constant) and isinstance(x.value, float) for x in ast.walk(node))

    assert [place for place, node in comparisons() if has_fraction(node)] == []


def test_no_decision_reads_a_message():
    def reads_prose(node):
        sides = [node.left, *node.comparators]
        return any(getattr(x, "attr", getattr(x, "id", "")) in ("message", "reason", "cause") for x in sides)

    assert [place for place, node in comparisons() if reads_prose(node)] == []
