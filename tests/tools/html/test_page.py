"""The HTML report, read as text and clicked in a browser."""

import os
import re

import pytest

from layoutopt.cli.main import main
from models import target_file
from target.npu import grouped_block, npu, with_a_flat_output
from tools.explain.models import TO_FIRST, TO_LAST, between_pools, build, looped
from tools.html.browser import CHROMIUM, Browser

MARKUP = "</script><!--<img src=x onerror=alert(1)><b id=planted>$title"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if CHROMIUM is None or os.name != "posix":
        pytest.skip("needs Chromium on PATH")
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def report(tmp_path):
    def write(model, *flags):
        path, page = tmp_path / "model.onnx", tmp_path / "report.html"
        path.write_bytes(model.SerializeToString())
        assert main([str(path), "--dry-run", "-q", "--report", str(page), *flags]) == 0
        return page

    return write


@pytest.fixture
def show(browser, report):
    yield lambda model, *flags: browser.open(report(model, *flags))
    assert browser.reported("Runtime.exceptionThrown") == browser.reported("Log.entryAdded") == []
    assert len(browser.reported("Network.requestWillBeSent")) == 1  # the page itself


def mixed():
    """Of three Transposes, the one at the input stays."""
    return build(f"""g (float[2,5,7,3] x) => (float[2,3,5,7] y) {{
        entry = {TO_FIRST}(x)
        pool = MaxPool <kernel_shape = [1, 1]> (entry)
        there = {TO_LAST}(pool)
        sum = Add(there, there)
        back = {TO_FIRST}(sum)
        y = MaxPool <kernel_shape = [1, 1]> (back) }}""")


def chain(links):
    """Each link is a pair of Transposes round an Add, and then seven pools."""
    lines = []
    for link in range(links):
        lines += [f"a{link} = {TO_LAST}(p{link * 7})", f"b{link} = Add(a{link}, a{link})"]
        lines += [f"c{link} = {TO_FIRST}(b{link})"]
        for pool in range(link * 7, link * 7 + 7):
            read = f"p{pool}" if pool % 7 else f"c{link}"
            lines += [f"p{pool + 1} = MaxPool <kernel_shape = [1, 1]> ({read})"]
    lines += [f"y = {TO_LAST}(p{links * 7})"]
    return build(f"g (float[2,3,5,7] p0) => (float[2,5,7,3] y) {{ {' '.join(lines)} }}")


def test_the_figures_and_ops_are_in_one_file_that_points_nowhere(report):
    html = report(mixed()).read_text()
    assert "<dt>Transposes</dt><dd><span>3</span> &rarr; <b>1</b>" in html
    assert "<td>Transpose</td><td>3</td><td>1</td><td>-2</td>" in html
    assert not re.search(r"https?:|\bsrc=|\bhref=|url\(|@import", html)
    assert report(mixed()).read_text() == html


def test_layers_have_the_colour_of_their_layout(browser, show):
    show(mixed())
    assert browser.texts(".box.before.last b") == ["input", "Add"]
    assert browser.texts(".box.after.last b") == ["input"]
    assert browser.texts(".box.after.first b") == ["MaxPool", "Add", "MaxPool", "output"]


def test_a_click_explains_a_remaining_transpose(browser, show):
    show(mixed())
    assert browser.texts(".box.remains .name") == browser.texts(".box.stays .name") == ["entry"]
    for side in (".box.remains", ".box.stays"):
        browser.click(".box.first")
        assert "--channels-first" not in browser.texts("#detail")[0]
        browser.click(side)
        assert "MaxPool: needs batch and channels first" in browser.texts("#detail")[0]
        assert "--channels-first x" in browser.texts("#detail dd")
        assert browser.texts(".blocking .name") == ["x", "pool"]


def test_a_click_explains_a_removed_transpose(browser, show):
    show(mixed())
    assert browser.texts(".box.removed .name") == ["there", "back"]
    browser.click(".box.removed")
    assert "Add: now writes [2,3,5,7]" in browser.texts("#detail")[0]


def test_a_changed_interface_and_rewritten_ops_are_drawn(browser, show):
    show(mixed(), "--channels-first")
    assert len(browser.texts(".box.removed")) == 3
    assert "input 'x' is now [2,3,5,7]" in browser.texts("#notes")[0]
    show(between_pools("b = LayerNormalization(a, w)", w=(3,)), "--rewrite-ops")
    assert "LayerNormalization" in browser.texts(".box.before b")
    assert "ReduceMean" in browser.texts(".box.after b")


def test_bodies_and_functions_are_drawn(browser, show):
    show(looped())
    assert sorted(browser.texts(".title")) == [
        "function my.Turn",
        "main graph",
        "the else_branch of If 'y'",
        "the then_branch of If 'y'",
    ]
    assert len(browser.texts(".box.remains")) == 2


def test_names_are_text(browser, show):
    model = between_pools("b = my.Odd(a)")
    for index, node in enumerate(model.graph.node):
        node.name = f"{MARKUP}{index}"
    model.graph.node[2].op_type = MARKUP
    show(model, "--keep", MARKUP)
    browser.click(".box.remains")
    for place in ("#detail", "#ops", "#tried", "#notes", "#remaining", "#boxes"):
        assert MARKUP in browser.texts(place)[0]
    assert browser.texts("img, #planted") == []


def test_five_thousand_nodes_fold_and_only_those_in_view_are_drawn(browser, show):
    show(chain(500), "--rewrite-ops")
    assert len(browser.texts(".box")) < 500
    assert browser.texts(".fold")[0] == "5 unchanged layers"
    assert "p3" not in browser.texts(".box .name")
    browser.click(".fold")
    assert "p3" in browser.texts(".box .name")

    assert browser.texts(".box.remains") == []
    browser.click("#remaining button")
    assert len(browser.texts(".box.remains.selected")) == 1

    browser.evaluate("fold.value = 'settled'; fold.dispatchEvent(new Event('change'))")
    assert any("1,000 removed Transposes" in text for text in browser.texts(".fold"))


def test_with_a_target_the_page_tells_the_cancelled_from_the_executed(report, tmp_path):
    html = report(grouped_block(), "--target", str(npu(tmp_path))).read_text()
    assert "<dt>Transposes run by npu (estimate)</dt><dd><span>4</span> &rarr; <b>2</b>" in html
    assert "<li>off the accelerator: Erf &#x27;erf&#x27;: " in html
    assert (html.count('"mark":"cancelled"'), html.count('"mark":"remains"')) == (2, 0)


def test_a_click_explains_a_cancelled_transpose(browser, show, tmp_path):
    show(with_a_flat_output(), "--target", str(npu(tmp_path)))
    assert len(browser.texts(".box.cancelled")) == len(browser.texts(".box.remains")) == 1
    browser.click(".box.cancelled")
    assert "never runs" in browser.texts("#detail")[0]


def test_the_name_of_a_target_is_text(report, tmp_path):
    html = report(mixed(), "--target", str(target_file(tmp_path, "", "a&b"))).read_text()
    assert "<dt>Transposes run by a&amp;b (estimate)</dt>" in html


def test_measured_times_shade_the_layers(browser, show, tmp_path):
    model = between_pools("b = Erf(a)")
    show(model)
    assert not browser.texts(".timed")
    show(model, "--runtime", "onnxruntime")
    assert "MaxPool" in {*browser.texts(".before.timed b")} & {*browser.texts(".after.timed b")}
    page = tmp_path / "profile.html"
    assert main(["profile", str(tmp_path / "model.onnx"), "--report", str(page)]) == 0
    browser.open(page)
    browser.click(".before.timed")
    assert any(text.endswith(" ms") for text in browser.texts("#detail dd"))
    assert not browser.texts(".after.timed")
