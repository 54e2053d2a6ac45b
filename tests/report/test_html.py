"""The page, in headless Chromium."""

import shutil

import onnx
import pytest
from helpers import ROOT, cli, model, unavailable
from report_samples import HOSTILE_NAMES, failing, named, node, report_of

from onnxcheck.findings import CaseResult, ModuleResult, SiteResult
from onnxcheck.report import html
from onnxcheck.report.words import printable

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or unavailable("chromium is not on PATH")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("playwright is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report or a file. Any other request, and any message on the console, fails the test."""
    requests, messages, opened = [], [], []

    def open_page(source, **settings):
        if not hasattr(source, "as_uri"):
            (tmp_path / "report.html").write_bytes(html.render(source))
            source = tmp_path / "report.html"
        page = browser.new_page(offline=True, **settings)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))  # also what the policy blocked
        page.on("pageerror", messages.append)
        opened.append(source.as_uri())
        page.goto(opened[-1])
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert (requests, messages) == (opened, [])


def column(page, table, number):
    return page.locator(f"#{table} td:nth-child({number})").all_text_contents()


def names(page, table="nodes"):
    return column(page, table, 2)


def sort_by(page, heading):
    page.get_by_role("button", name=heading, exact=True).click()


def test_check_shows_the_verdict_then_the_finding_then_the_rest(visit, tmp_path):
    onnx.save(
        model("(float[4,8] x) => (float[4,8] y)", "a = Cos (x) b = Sin (a) y = Exp (b)"), tmp_path / "m"
    )
    done = cli("check", "m", "--candidate", "faulty:op=Sin,fault=element", "--html", "r.html", cwd=tmp_path)
    assert done.returncode == 1
    page = visit(tmp_path / "r.html")
    assert page.inner_text("h1") == "fail 1 finding 3 of 3 nodes checked"
    headings = ["error[value] wrong values in Sin", "Error along the graph", "Nodes"]
    assert page.locator("h2").all_inner_texts() == headings
    assert page.locator(".subgraph text").all_text_contents() == ["float[4, 8]", "Sin", "wrong output"]
    assert (
        "".join(page.locator(".grid path").evaluate_all("x => x.map(y => y.getAttribute('d'))")).count("M")
        == 1
    )
    assert names(page) == ["b", "a", "y"]
    local, accumulated = (list(map(float, column(page, "nodes", number))) for number in (5, 6))
    assert [error > 0 for error in local] == [True, False, False]
    assert [error > 0 for error in accumulated] == [True, False, True]


def test_run_writes_the_page_of_a_pass(visit, tmp_path):
    assert cli("rewrite", ROOT / "models" / "tiny_cnn.onnxtxt", "-o", tmp_path / "c.onnx").returncode == 0
    assert cli("run", tmp_path / "c.onnx", "--html", tmp_path / "r.html").returncode == 0
    page = visit(tmp_path / "r.html")
    assert page.inner_text("h1") == "pass no findings 7 of 7 nodes checked"
    assert page.locator(".finding").count() == 0
    assert page.get_attribute("#chart .accumulated", "d")


def test_inconclusive_says_what_was_not_checked_and_draws_no_chart(visit):
    page = visit(report_of([node("a", "fallback"), node("k", "constant")], "inconclusive"))
    assert page.inner_text("h1").startswith("inconclusive")
    assert "1 node ran on another provider (Relu)" in page.inner_text("header")
    assert (page.locator("#chart").count(), names(page)) == (0, ["a"])


def test_the_findings_need_no_javascript(visit):
    page = visit(failing(), java_script_enabled=False)
    assert "disabled_optimizers=['LayerNormFusionL1']" in page.inner_text(".finding")


@pytest.mark.parametrize("name", HOSTILE_NAMES, ids=range(len(HOSTILE_NAMES)))
def test_hostile_names_stay_text_and_fit_a_phone(visit, name):
    tags = "[...document.querySelectorAll('*')].map(x => [x.tagName, ...x.getAttributeNames()].join())"
    harmless = visit(named("harmless")).evaluate(tags)
    page = visit(named(name), viewport={"width": 360, "height": 700})
    assert page.evaluate(tags) == harmless
    assert page.title() == f"fail: onnxcheck check {printable(name)}"
    assert names(page)[0] == names(page, "sites")[0] == printable(name)
    assert page.text_content(".finding summary code").startswith(printable(name))
    page.click("#chart svg", position={"x": 20, "y": 20})
    assert printable(name) in page.text_content("#pointed")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_table_sorts_and_filters(visit):
    page = visit(
        report_of(
            [
                node("n10", local_error=2e-7),
                node("n9", "fallback", "Conv"),
                node("n2", op_type="Conv", local_error=1e-3),
                node("n1", local_error=0.0),
            ]
        )
    )
    sort_by(page, "local error")
    assert names(page) == ["n2", "n10", "n1", "n9"]
    sort_by(page, "local error")
    assert names(page) == ["n1", "n10", "n2", "n9"]
    sort_by(page, "name")
    assert names(page) == ["n1", "n2", "n9", "n10"]
    sort_by(page, "#")
    assert names(page) == ["n10", "n9", "n2", "n1"]
    page.fill("#nodes input", "CONV n")
    assert names(page) == ["n9", "n2"]
    page.select_option("#nodes [name=status]", "pass")
    assert (names(page), page.inner_text("#nodes output")) == (["n2"], "1 of 4")


def test_one_node_of_6000_can_be_found_in_the_chart_and_the_table(visit):
    nodes = [node(f"n{number}", local_error=1e-7, accumulated_error=1e-6) for number in range(6000)]
    nodes[4500] = node("n", local_error=1e-2)
    page = visit(report_of(nodes))
    assert page.locator("*").count() < 2000
    page.click("#nodes .more")
    assert len(names(page)) == 600
    sort_by(page, "local error")
    assert names(page)[0] == "n"
    sort_by(page, "#")
    page.click(
        "#chart svg", position={"x": 0.75 * page.locator("#chart svg").bounding_box()["width"], "y": 9}
    )
    assert page.inner_text("#pointed") == "Relu n, local error 0.0100"
    assert names(page)[0] == "n"


def test_sites_keep_their_rank_and_show_their_share(visit):
    impacts = {"overflows": None, "worst": 0.08, "slight": 0.02, "exact": 0.0}
    sites = [SiteResult(nodes=[name, "bias"], local_error=0.01, impact=x) for name, x in impacts.items()]
    page = visit(report_of([node("a")], job="compare", sites=sites))
    assert names(page, "sites") == [f"{name}, bias" for name in impacts]
    cells = page.locator("#sites .impact")
    assert cells.all_inner_texts() == ["not finite", "0.0800", "0.0200", "0"]
    shares = cells.evaluate_all("x => x.map(y => y.style.getPropertyValue('--share'))")
    assert shares == ["100%", "100%", "25%", "0%"]


def test_the_page_follows_the_colour_scheme(visit):
    background = "getComputedStyle(document.body).backgroundColor"
    light, dark = (visit(failing(), color_scheme=x).evaluate(background) for x in ("light", "dark"))
    assert light == "rgb(255, 255, 255)" != dark


@pytest.mark.parametrize("op", ["Relu", HOSTILE_NAMES[1]])
def test_a_cell_of_the_matrix_leads_to_its_cases(visit, op):
    kinds = [("Abs", "int8", "pass"), (op, "int8", "pass"), (op, "int8", "crash"), (op, "float16", "pass")]
    cases = [CaseResult(id=f"c{n}", op_type=x, dtype=y, status=z) for n, (x, y, z) in enumerate(kinds)]
    page = visit(report_of(verdict="fail", job="conformance", cases=cases))
    assert page.locator("#matrix tbody th").all_inner_texts() == [op, "Abs"]
    page.get_by_text("✗ 1/2").click()
    assert names(page, "cases") == ["c2", "c1"]


def test_the_module_tree_is_open_down_to_a_wrong_submodule(visit):
    statuses = {"": "fail", "good": "pass", "good.hidden": "pass", "bad": "fail", "bad.<i>inner": "fail"}
    report = report_of()
    report.modules = [ModuleResult(name=name, class_name="Block", status=x) for name, x in statuses.items()]
    shown = visit(report).locator("#modules").inner_text()
    assert "<i>inner" in shown and "good" in shown and "hidden" not in shown
