"""Shows results as a table, as JSON and as a chart."""

import json
from html import escape
from pathlib import Path
from typing import Any

from soar.runtime.errors import SoarError
from soar.tools.bench.workloads import Measurement

HEADER = f"{'workload':24}{'p50':>10}{'p99':>10}  {'':16}{'of limit':>9}{'req/s':>8}{'GPU busy':>10}{'GPU GB':>8}"
LOAD_HEADER = f"{'workload':24}{'p50':>10}{'p99':>10}{'req/s':>35}"  # a client cannot see the server's GPU
NOTES = (
    ("share_of_limit", 9, ".0%"),
    ("requests_per_second", 8, ".1f"),
    ("gpu_utilisation", 10, ".0%"),
    ("gpu_memory_gb", 8, ".1f"),
)
ROW_HEIGHT, LABEL_WIDTH, BAR_WIDTH = 22, 170, 420


def row(result: Measurement) -> str:
    notes = "".join(
        (format(result.notes[key], style) if key in result.notes else "").rjust(width) for key, width, style in NOTES
    )
    notes += experts_text(result.notes, "  ")
    if "cached_tokens" in result.notes:
        notes += f"  {result.notes['cached_tokens']:,.0f} tokens cached"
    p99 = _figure(result.percentile(99)) if len(result.runs) > 1 else ""
    return f"{result.name:24}{_figure(result.percentile(50)):>10}{p99:>10}  {result.unit:16}{notes}".rstrip()


def experts_text(notes: dict[str, float], lead: str) -> str:
    """Returns how many experts a step touched in a layer, after `lead`; or nothing, if that was not counted."""
    return f"{lead}{notes['experts_touched']:.1f} of {notes['experts']:g} experts" if "experts" in notes else ""


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def check_writable(*files: Path | None) -> None:
    """Refuses a file that could not be written, before anything is measured."""
    for file in files:
        if file and (file.is_dir() or not file.parent.is_dir()):
            raise SoarError(f"Cannot write {file}: give the name of a file in a folder that exists.")


def write_json(file: Path, setting: dict[str, Any], results: list[Measurement]) -> None:
    rows = []
    for each in results:
        figures = {"p50": each.percentile(50), "p99": each.percentile(99), "runs": each.runs}
        rows.append({"name": each.name, "unit": each.unit} | figures | each.notes)
    file.write_text(json.dumps(setting | {"results": rows}, indent=1) + "\n")


def chart(title: str, results: list[Measurement]) -> str:
    """Returns an SVG with a bar for each median. Bars with the same unit share a scale."""
    shapes, y = [f'<text x="8" y="18" font-weight="bold">{escape(title)}</text>'], 18
    for unit in dict.fromkeys(result.unit for result in results):
        medians = {result.name: result.percentile(50) for result in results if result.unit == unit}
        y += ROW_HEIGHT + 10
        shapes.append(f'<text x="{LABEL_WIDTH}" y="{y}" fill="#666">{escape(unit)}</text>')
        for name, median in medians.items():
            y, width = y + ROW_HEIGHT, max(BAR_WIDTH * median / max(medians.values()), 1)
            shapes.append(f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(name)}</text>')
            shapes.append(f'<rect x="{LABEL_WIDTH}" y="{y - 13}" width="{width:.1f}" height="16" fill="#2b6cb0"/>')
            shapes.append(f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{y}">{_figure(median)}</text>')
    size = f'width="{LABEL_WIDTH + BAR_WIDTH + 70}" height="{y + 16}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
