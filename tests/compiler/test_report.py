"""The HTML report: its markup, and how it behaves in a real browser."""

import sys
from html.parser import HTMLParser
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

import soar
from soar import pipeline
from soar.dump import Dump
from soar.dump.page import DiffLine, model_title, side_by_side
from soar.runtime.artifact.reader import Artifact
from soar.targets import TARGETS
from tests.support.browser import find_chromium, open_browser
from tests.support.small_graphs import as_model, f, norm, project

MARKUP = """</title></pre></svg><script>alert(1)</script><img src=x onerror='alert(1)'>"&lt;"""


class Parsed(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]


@pytest.fixture(scope="module")
def report(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    soar.compile(tiny("qwen3").folder, folder / "artifact", target="cpu", dump=folder / "dump")
    return folder / "dump" / "report.html"


def report_with_text(text, folder, monkeypatch):
    """The text is in the title, module paths, a weight's and a file's name, a line of source, and a rule and reason."""
    folder.mkdir()
    (folder / "model.py").write_text(f"# {text}\n")
    monkeypatch.setitem(sys.modules, "a_model", SimpleNamespace(__file__=str(folder / "model.py")))
    graph, dump = as_model(lambda x: f("exp", norm(project(x, text)))), Dump(folder, text)
    for node in graph.nodes():
        node.module, node.lines = f"layers.0.{text}", ("model.py:1", f"{text}:2")
    see = dump.graph

    def with_a_rule(name, graph, report):
        report.record(text, graph.outputs["logits"], None)
        report.record(text, graph.outputs["logits"], text)
        see(name, graph, report)

    monkeypatch.setattr(dump, "graph", with_a_rule)
    pipeline.plan(pipeline.optimise(graph, dump=dump), TARGETS["cpu"], dump=dump)
    return folder / "report.html"


def test_text_never_becomes_markup(tmp_path, monkeypatch):
    plain = Parsed(report_with_text("plain", tmp_path / "plain", monkeypatch))
    marked = Parsed(report_with_text(MARKUP, tmp_path / "marked", monkeypatch))
    assert [(tag, [*names]) for tag, names in marked.elements] == [(tag, [*names]) for tag, names in plain.elements]
    assert f"# {MARKUP}" in marked.text and f"{MARKUP}:2" in marked.values("id")


def test_it_stands_alone_and_every_link_has_one_target(report):
    page = Parsed(report)
    ids = page.values("id")
    assert len(ids) == len(set(ids))
    assert set(page.values("href")) <= {f"#{each}" for each in ids}
    assert not {tag for tag, _ in page.elements} & {"script", "link", "img", "iframe"}
    assert "url(" not in page.text and sys.prefix not in page.text and str(report.parent) not in page.text


def test_it_holds_every_kernel_whole(report):
    text, kernels = Parsed(report).text, list((report.parent / "kernels").iterdir())
    assert kernels and [file.name for file in kernels if file.read_text() not in text] == []


def test_it_is_titled_by_its_model(tiny, report):
    name = tiny("qwen3").folder.name
    assert f"<title>{name} · " in report.read_text("utf-8") and f"<h1>{name}</h1>" in report.read_text("utf-8")


def test_a_title_names_any_kind_of_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models = ["Qwen/Qwen3-0.6B", tmp_path, ".", torch.nn.SiLU(), torch.sigmoid]
    assert [*map(model_title, models)] == ["Qwen/Qwen3-0.6B", tmp_path.name, tmp_path.name, "SiLU", "sigmoid"]


def test_it_shows_the_buckets_kernels_and_buffers_of_the_stored_plan(report):
    plan = Artifact(report.parent.parent / "artifact").plan("cpu")
    page = Parsed(report)
    launched = {f"#{launch.kernel}" for program in plan.programs for launch in program.launches}
    assert launched <= set(page.values("href"))
    assert "mixed" + ", ".join(str(each.rows) for each in plan.programs if each.stage == "mixed") in page.text
    assert f"arena{plan.buffers['arena']:,}" in page.text


def test_each_target_has_its_own_plan(tmp_path):
    dump = Dump(tmp_path)
    graph = pipeline.optimise(as_model(lambda x: norm(project(x, "w"))), dump=dump)
    for target in ("cpu", "sm90"):
        pipeline.plan(graph, TARGETS[target], dump=dump)
    page = Parsed(tmp_path / "report.html")
    assert [each for each in page.values("id") if each.startswith("plan-")] == ["plan-cpu", "plan-sm90"]
    assert set(page.values("href")) <= {f"#{each}" for each in page.values("id")}


def test_a_rebuild_names_source_lines_but_does_not_quote_them(report, tmp_path):
    soar.compile(report.parent.parent / "artifact", tmp_path / "artifact", target="cpu", dump=tmp_path / "dump")
    text = Parsed(tmp_path / "dump" / "report.html").text
    assert "modeling_qwen3.py" in text and "After fusion" in text
    assert "self.q_proj" not in text and "self.q_proj" in Parsed(report).text


def test_it_is_written_with_every_optional_pass_disabled(tiny, tmp_path):
    options = {"target": "cpu", "dump": tmp_path / "dump", "disable_pass": pipeline.OPTIONAL_PASSES}
    soar.compile(tiny("qwen3").folder, tmp_path / "artifact", **options)
    page = Parsed(tmp_path / "dump" / "report.html")
    assert page.values("class").count("band") > 40 and "After fusion" in page.text


def test_side_by_side_pairs_lines_and_leaves_out_long_equal_runs():
    rows = list(side_by_side("a123456b", "A123456"))
    same = [[DiffLine("same", each, each) for each in part] for part in ("12", "56")]
    assert rows == [DiffLine("changed", "a", "A"), *same[0], DiffLine("gap"), *same[1], DiffLine("changed", "b", None)]


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not find_chromium():
        pytest.skip("needs Chromium on PATH")
    with open_browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def target(tab):
    """The text of what the last link led to, which must be in sight below the menu."""
    (top,), (menu,) = tab.each(":target", "e.getBoundingClientRect().top"), tab.each("nav", "e.offsetHeight")
    assert menu <= top < tab.evaluate("innerHeight")
    return tab.each(":target", "e.innerText")[0]


@pytest.mark.parametrize("width", [1400, 420])
def test_it_opens_offline_and_fits_the_window(width, tab, report):
    tab.open(report, width)
    assert [each["request"]["url"] for each in tab.heard("Network.requestWillBeSent")] == [report.as_uri()]
    assert tab.heard("Log.entryAdded") == []
    assert tab.each("nav", "getComputedStyle(e).position") == ["sticky"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_the_drawings_show_each_op_apart_and_inside_its_kernel(tab, report):
    tab.open(report)
    corners = "(({left, top, right, bottom}) => [left, top, right, bottom])(e.getBoundingClientRect())"
    boxes, bands = tab.each(".node rect", corners), tab.each(".band", corners)
    assert not any(a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for a, b in combinations(boxes, 2))
    fused = tab.each("figure:last-child .node:not(.outside) rect", corners)
    inside = [sum(band[1] < box[1] and box[3] < band[3] for box in fused) for band in bands]
    assert inside == [7, 7, 1, 2, 7, 2] and len(boxes) > 2 * len(fused)


def test_clicks_lead_from_the_drawing_to_a_kernel_to_the_model_and_back(tab, report):
    tab.open(report)
    tab.click("svg .kernel")
    kernel = target(tab)
    assert "def norm_matvec_cache(" in kernel and "self.q_proj" in kernel
    tab.click("article:target .line")
    assert "hidden_states.pow(2)" in target(tab)
    tab.click("tr:target a")
    assert target(tab) == kernel


def test_a_pass_opens_side_by_side(tab, report):
    tab.open(report)
    tab.click(".pass:nth-of-type(3) summary")
    cells = tab.each("[open] .changed td", "[e.innerText, e.getBoundingClientRect().left < innerWidth / 3]")
    assert any("= rsqrt(" in text and is_left for text, is_left in cells)
    assert any("= norm(" in text and not is_left for text, is_left in cells)


def test_clicks_lead_from_the_summary_to_a_plan_to_a_kernel(tab, report):
    tab.open(report)
    tab.click("#summary tr:last-child a")
    assert target(tab).startswith("Buckets for cpu")
    tab.click(".selection[open] a:nth-child(3)")
    assert "@triton.jit" in target(tab)


def test_markup_in_a_model_is_shown_as_text(tab, tmp_path, monkeypatch):
    tab.open(report_with_text(MARKUP, tmp_path / "marked", monkeypatch))
    assert tab.each("script, img", "e.tagName") == [] and tab.heard("Log.entryAdded") == []
    assert f"# {MARKUP}" in tab.each(".code pre", "e.innerText.trim()")
