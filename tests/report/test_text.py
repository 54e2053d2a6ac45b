"""The terminal, JSON and JUnit renderers."""

import math
import re
from xml.etree import ElementTree

import msgspec
import pytest
from helpers import ROOT
from msgspec.structs import replace
from report_samples import HOSTILE_NAMES, failing, named, node, report_of

import onnxcheck
from onnxcheck import findings
from onnxcheck.report import json, junit, terminal
from onnxcheck.report.words import printable

hostile = pytest.mark.parametrize("name", HOSTILE_NAMES, ids=range(len(HOSTILE_NAMES)))


def lines(report, **options):
    return terminal.render(report, **options).plain.split("\n")


def results(report):
    cases = ElementTree.fromstring(junit.render(report)).iter("testcase")
    return {case.get("name"): [result.tag for result in case] for case in cases}


def test_a_finding_reads_like_a_diagnostic():
    text = lines(failing())
    start = text.index("error[value]: LayerNormFusionL1 causes wrong values in 9 nodes")
    assert text[start + 1] == "  --> mean .. shift"
    assert "   |  worst        [0, 2]  got 3.0386224, right 0.6823901 +- 3.1e-06" in text
    assert "   = as a backend: cpu:disable=LayerNormFusionL1" in text
    assert text[-1].startswith("fail: 1 finding. 11 of 11 nodes checked.")


def test_every_finding_gets_a_line_and_verbose_shows_all_in_full():
    report = failing(findings=failing().findings * 8)
    for verbose, in_full in ((False, 5), (True, 8)):
        text = "\n".join(lines(report, verbose=verbose))
        assert (text.count("error[value]"), text.count("wrong side")) == (8, in_full)


def test_a_pass_counts_what_was_not_checked_and_verbose_names_it():
    report = report_of(
        [node("a"), node("k", "constant"), node("odd", "unsupported", "Det", reason="no kernel")]
    )
    assert lines(report)[-2:] == [
        "not checked: 1 node not supported (Det) (--verbose lists them)",
        "pass: no findings. 1 of 2 nodes checked. 0.0 s",
    ]
    assert "unsupported Det odd  no kernel" in lines(report, verbose=True)


@hostile
@pytest.mark.parametrize("verbose", [False, True])
def test_hostile_names_cannot_move_the_cursor_or_forge_a_line(name, verbose):
    text = lines(named(name), verbose=verbose)
    assert all(line.isprintable() for line in text)
    assert f"  --> {printable(name)}   (and 1 more like it)" in text


@hostile
def test_json_keeps_hostile_names_exactly(name, tmp_path):
    (tmp_path / "r.json").write_bytes(json.render(named(name)))
    assert onnxcheck.load_report(tmp_path / "r.json") == named(name)


def test_json_takes_a_path_that_is_not_utf8_and_an_infinite_error():
    report = failing(model="m\udcff.onnx", findings=[replace(failing().findings[0], relative_error=math.inf)])
    stored = msgspec.json.decode(json.render(report))
    assert (stored["model"], stored["findings"][0]["relative_error"]) == (r"m\udcff.onnx", None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "cannot read"),
        ('{"verdict": "fine", "findings": [], "notes": []}', "cannot read"),
        ('{"format_version": 99, "verdict": "a new one"}', "newer release"),
    ],
)
def test_a_file_that_is_no_report_of_ours_is_refused(text, cause, tmp_path):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(onnxcheck.InputError, match=cause):
        onnxcheck.load_report(tmp_path / "r.json")


def test_the_manual_names_every_field_of_the_json():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "reports.md").read_text()))
    _, records = msgspec.json.schema_components([findings.Report])
    assert {field for record in records.values() for field in record["properties"]} - documented == set()


def test_junit_has_a_case_for_each_node():
    report = failing(nodes=[node("mean", "fail"), node("a"), node("b", "fallback"), node("k", "constant")])
    assert results(report) == {"mean": ["failure"], "a": [], "b": ["skipped"]}


@pytest.mark.parametrize("blamed", [[], ["k"]])
def test_junit_fails_for_a_finding_that_no_case_of_a_node_shows(blamed):
    finding = replace(failing().findings[0], nodes=blamed, places=[])
    report = failing(findings=[finding], nodes=[node("a"), node("k", "constant")])
    assert results(report) == {"a": [], "finding 1": ["failure"]}


def test_junit_shows_both_findings_of_one_node():
    first = replace(failing().findings[0], nodes=["a"])
    report = failing(findings=[first, replace(first, kind="crash")], nodes=[node("a", "fail")])
    assert results(report) == {"a": ["failure"], "finding 2": ["failure"]}


@hostile
def test_junit_stays_well_formed_with_hostile_names(name):
    assert results(named(name)) == {printable(name): ["failure"], printable(f"{name}2"): ["skipped"]}
