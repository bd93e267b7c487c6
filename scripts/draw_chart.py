"""Draws the README's chart against vLLM from the tables in docs/performance.md.

python -m scripts.draw_chart
"""

import re
from itertools import pairwise
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "performance.md"
CHART = DOCS / "images" / "against-vllm.svg"
MODELS = ("Qwen3.6-35B-A3B, FP8", "Qwen3.5-9B", "Qwen3-30B-A3B", "gpt-oss-20b", "Llama-3.1-8B, FP8")
PANELS = {  # each panel's heading, and its column of the tables
    "ms a token, at batch 1": "decode 1",
    "ms to the first token of 32K": "first token of 32K",
    "tokens a second": "tokens/s",
}
LABEL, COLUMN, LONGEST_BAR, BAR = 180, 225, 160, 16  # widths, and a bar's height
TOP, ROW = 90, 44
WIDTH, HEIGHT = LABEL + COLUMN * len(PANELS) + 10, TOP + ROW * len(MODELS) + 24
# The chart has its own background, since a page's theme need not be the one that the browser reports.
STYLE = """\
text { font: 13px system-ui, sans-serif; fill: #1f2430 }
.paper { fill: #fff; stroke: #d8dce3 } .title { font-size: 16px } .title, .heading { font-weight: 600 }
.soar { fill: #2f74d0 } .vllm { fill: #a3abb8 }
@media (prefers-color-scheme: dark) {
  text { fill: #e3e6ec } .paper { fill: #14171c; stroke: #363c48 } .soar { fill: #5c9df5 } .vllm { fill: #6b7483 }
}"""


def read_figures(page: str, column: str) -> list[tuple[str, str]]:
    """Returns SOAR's and vLLM's figure for each model. They are in its first row and in the one below."""
    section = _find(r"(?s)## Against vLLM\n(.*?)\n## ", page)
    rows = [[cell.strip(" *") for cell in line[1:-1].split("|")] for line in re.findall(r"(?m)^\|.*", section)]
    index = rows[0].index(column)
    pairs = {ours[0]: (ours[index], theirs[index]) for ours, theirs in reversed(list(pairwise(rows)))}
    return [pairs[model] for model in MODELS]


def draw(page: str) -> str:
    """Returns the chart as SVG, with a row for each model."""
    card = _find(r"The machine is an (.+?) at", page)
    versions = _find(r"with (driver .+?torch [\d.]*\d)", page)
    rival = _find(r"(vLLM [\d.]*\d)", page)
    shapes = [
        f'<rect class="paper" x="0.5" y="0.5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="8"/>',
        f'<text class="title" x="20" y="32">On an {card}, with random weights</text>',
        f'<rect class="soar" x="20" y="46" width="12" height="12"/><text x="38" y="57">SOAR ({versions})</text>',
        f'<rect class="vllm" x="410" y="46" width="12" height="12"/><text x="428" y="57">{rival}</text>',
    ]
    shapes += [f'<text x="20" y="{TOP + 19 + BAR + ROW * row}">{model}</text>' for row, model in enumerate(MODELS)]
    for index, (heading, column) in enumerate(PANELS.items()):
        shapes += _panel(heading, read_figures(page, column), LABEL + COLUMN * index)
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}">'
    return "\n".join([opening, f"<style>\n{STYLE}\n</style>", *shapes, "</svg>\n"])


def _panel(heading: str, pairs: list[tuple[str, str]], x: int) -> list[str]:
    """Returns a pair of bars for each model, all on one scale from zero."""
    largest = max(_number(figure) for pair in pairs for figure in pair)
    shapes = [f'<text class="heading" x="{x}" y="{TOP}">{heading}</text>']
    for row, pair in enumerate(pairs):
        top = TOP + 14 + ROW * row
        for engine, figure, y in zip(("soar", "vllm"), pair, (top, top + BAR + 1), strict=True):
            length = round(LONGEST_BAR * _number(figure) / largest)
            shapes.append(f'<rect class="{engine}" x="{x}" y="{y}" width="{length}" height="{BAR}"/>')
            shapes.append(f'<text x="{x + length + 6}" y="{y + 13}">{figure}</text>')
    return shapes


def _number(figure: str) -> float:
    return float(figure.replace(",", ""))


def _find(pattern: str, page: str) -> str:
    found = re.search(pattern, page)
    assert found, f"nothing in {PAGE.name} matches {pattern}"
    return found[1]


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text("utf-8")), "utf-8")
