"""Draws the README's chart against vLLM from the table in docs/performance.md.

python -m scripts.draw_chart
"""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "performance.md"
CHART = DOCS / "images" / "against-vllm.svg"
MODEL = "Llama-3.1-8B"
PANELS = {  # each panel's heading, and its label for each workload of the table
    "ms a decode step (lower is better)": {
        "decode 1": "batch 1",
        "decode 8": "batch 8",
        "decode 32": "batch 32",
        "decode 128": "batch 128",
        "decode at 32K": "32K context",
    },
    "ms to the first token, short prompt": {"first token of 512": "512 tokens"},
    "ms to the first token, long prompt": {"first token of 32K": "32K tokens"},
    "tokens a second (higher is better)": {"tokens/s": "256 requests"},
}
WIDTH, HEIGHT = 800, 350
COLUMN, LABEL, LONGEST_BAR, BAR = 390, 100, 220, 16  # widths, and a bar's height
TOP = 90
# The chart has its own background, since a page's theme need not be the one that the browser reports.
STYLE = """\
text { font: 13px system-ui, sans-serif; fill: #1f2430 }
.paper { fill: #fff; stroke: #d8dce3 } .title { font-size: 16px } .title, .heading { font-weight: 600 }
.soar { fill: #2f74d0 } .vllm { fill: #a3abb8 }
@media (prefers-color-scheme: dark) {
  text { fill: #e3e6ec } .paper { fill: #14171c; stroke: #363c48 } .soar { fill: #5c9df5 } .vllm { fill: #6b7483 }
}"""


def read_figures(page: str) -> dict[str, tuple[str, str]]:
    """Returns SOAR's and vLLM's figure for each of the model's workloads, as the table prints them."""
    figures = {}
    model = ""
    for line in _find(r"(?s)## Against vLLM\n\n(.*?)\n\n", page).splitlines()[2:]:
        name, workload, ours, _, theirs = (cell.strip() for cell in line[1:-1].split("|"))
        model = name or model
        if model == MODEL:
            figures[workload] = ours, theirs
    return figures


def draw(page: str) -> str:
    """Returns the chart as SVG. The first panel fills the left column, and the others share the right."""
    card = _find(r"The machine is an (.+?) at", page)
    versions = _find(r"with (driver .+?torch [\d.]*\d)", page)
    rival = _find(r"\| (vLLM [\d.]+) \|", page)
    shapes = [
        f'<rect class="paper" x="0.5" y="0.5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="8"/>',
        f'<text class="title" x="20" y="32">{MODEL} in bfloat16 on an {card}</text>',
        f'<rect class="soar" x="20" y="46" width="12" height="12"/><text x="38" y="57">SOAR ({versions})</text>',
        f'<rect class="vllm" x="410" y="46" width="12" height="12"/><text x="428" y="57">{rival}</text>',
    ]
    figures = read_figures(page)
    places = [(20, TOP), *((20 + COLUMN, TOP + 88 * index) for index in range(len(PANELS) - 1))]
    for (heading, labels), (x, y) in zip(PANELS.items(), places, strict=True):
        shapes += _panel(heading, {label: figures[workload] for workload, label in labels.items()}, x, y)
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}">'
    return "\n".join([opening, f"<style>\n{STYLE}\n</style>", *shapes, "</svg>\n"])


def _panel(heading: str, pairs: dict[str, tuple[str, str]], x: int, y: int) -> list[str]:
    """Returns a pair of bars for each label, all on one scale from zero."""
    largest = max(_number(figure) for pair in pairs.values() for figure in pair)
    shapes = [f'<text class="heading" x="{x}" y="{y}">{heading}</text>']
    for index, (label, pair) in enumerate(pairs.items()):
        top = y + 14 + 44 * index
        shapes.append(f'<text x="{x}" y="{top + BAR + 5}">{label}</text>')
        for engine, figure, bar_y in zip(("soar", "vllm"), pair, (top, top + BAR + 1), strict=True):
            length = round(LONGEST_BAR * _number(figure) / largest)
            shapes.append(f'<rect class="{engine}" x="{x + LABEL}" y="{bar_y}" width="{length}" height="{BAR}"/>')
            shapes.append(f'<text x="{x + LABEL + length + 6}" y="{bar_y + 13}">{figure}</text>')
    return shapes


def _number(figure: str) -> float:
    return float(figure.replace(",", ""))


def _find(pattern: str, page: str) -> str:
    found = re.search(pattern, page)
    assert found, f"nothing in {PAGE.name} matches {pattern}"
    return found[1]


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text("utf-8")), "utf-8")
