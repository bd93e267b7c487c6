"""The docs' links resolve, and what they copy from elsewhere is current."""

import re

import pytest

from scripts import draw_chart
from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_anchor_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[`x`](#a-b-c) [x](page.md#d) ![x](gone.png) [x](https://example.com) `f[0](y)`")
    assert broken_links(page) == ["page.md#d", "gone.png"]


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/**/*.md") if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_chart_is_current():
    drawn = draw_chart.draw(draw_chart.PAGE.read_text("utf-8"))
    assert draw_chart.CHART.read_text("utf-8") == drawn, "run: python -m scripts.draw_chart"


def test_the_guide_quotes_the_example_of_a_pass():
    guide = (ROOT / "docs/guides/extending.md").read_text("utf-8")
    (quoted,) = re.findall(r"(?s)```python\n(@rule.*?)```", guide)
    assert quoted in (ROOT / "examples/tanh_as_sigmoid.py").read_text("utf-8")
